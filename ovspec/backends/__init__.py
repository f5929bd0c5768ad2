"""The ways to run a model. Each has a `Backend`, which loads it, and a `Runner`, which runs its passes."""
