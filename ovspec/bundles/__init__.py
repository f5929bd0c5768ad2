"""Converted models on disk: the format, the cache and the catalog."""
