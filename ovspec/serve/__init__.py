"""The HTTP server. `dialects/` has the protocols, and the modules here have all that they share."""
