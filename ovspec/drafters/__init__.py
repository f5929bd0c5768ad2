"""The drafters, and the policy that picks how much of their work to verify."""
