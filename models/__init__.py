"""Data only: the catalog of known pairs, the built-in prompts and the starter head."""
