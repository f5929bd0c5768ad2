"""Fits a model's int4 weights to text, one layer at a time."""
