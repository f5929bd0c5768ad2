"""Requests, the scheduler, the one engine loop, and the session front end."""
