"""Training an Eagle3 head on conversations that the target writes itself."""
