"""A model as a short list of coarse ops over lazily read weights. It knows no file format and no back end."""
