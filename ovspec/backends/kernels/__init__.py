"""The CPU route of ovspec's own: a graph is read into a plan, its weights are packed, and `native/` runs the pass."""
