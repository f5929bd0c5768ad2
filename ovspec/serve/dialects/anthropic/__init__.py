"""Anthropic's Messages API."""

from ovspec.serve.dialects.anthropic.answers import error_body
from ovspec.serve.dialects.anthropic.requests import count_tokens, read_message
from ovspec.serve.interface import Dialect, Route


def dialect() -> Dialect:
    routes = [Route("POST", "/messages", read_message), Route("POST", "/messages/count_tokens", count_tokens)]
    return Dialect(routes, error_body)
