"""From a model name to a bundle on disk: finding, checking, exporting and caching."""
