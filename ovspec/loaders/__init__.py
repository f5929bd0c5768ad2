"""From files to a config and named, lazily read weights, both in transformers' words. None knows a model's maths."""
