"""Graph passes. Each edits an `ov.Model` in place, and raises `PatternError` when its pattern is missing."""
