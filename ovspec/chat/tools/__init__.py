"""Tool calls: how a model is told of its tools, how it writes a call, and how that is read back."""
