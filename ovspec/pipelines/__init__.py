"""The engine, its scheduler and its record of a request, and what callers see of them."""
