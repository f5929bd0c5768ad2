"""Runners: the only code that calls an infer request."""
