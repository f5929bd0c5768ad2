"""OpenAI's chat completions, completions, embeddings and list of models."""

from ovspec.serve.dialects.openai.answers import error_body
from ovspec.serve.dialects.openai.embeddings import read_embeddings
from ovspec.serve.dialects.openai.requests import get_model, list_models, read_chat, read_completion
from ovspec.serve.interface import Dialect, Route


def dialect() -> Dialect:
    routes = [
        Route("POST", "/chat/completions", read_chat),
        Route("POST", "/completions", read_completion),
        Route("POST", "/embeddings", read_embeddings),
        Route("GET", "/models", list_models),
        Route("GET", "/models/{name:path}", get_model),
    ]
    return Dialect(routes, error_body)
