"""OpenAI's Responses API."""

from functools import partial

from ovspec.serve.dialects.openai.answers import error_body
from ovspec.serve.dialects.responses.requests import delete_response, get_response, read_response
from ovspec.serve.dialects.responses.store import Store
from ovspec.serve.interface import Dialect, Route


def dialect() -> Dialect:
    store = Store()
    routes = [
        Route("POST", "/responses", partial(read_response, store)),
        Route("GET", "/responses/{id}", partial(get_response, store)),
        Route("DELETE", "/responses/{id}", partial(delete_response, store)),
    ]
    return Dialect(routes, error_body)
