"""The routes of llama.cpp's server that OpenAI's API has nothing for."""

from ovspec.serve.dialects.llama_cpp.infill import read_infill
from ovspec.serve.dialects.llama_cpp.rerank import read_rerank
from ovspec.serve.dialects.llama_cpp.tokenizing import detokenize, tokenize
from ovspec.serve.dialects.openai.answers import error_body
from ovspec.serve.interface import PREFIXES, Dialect, Route


def dialect() -> Dialect:
    prefixes = ("", *PREFIXES)
    routes = [
        Route("POST", "/infill", read_infill, prefixes),
        Route("POST", "/rerank", read_rerank, (*prefixes, "/v2")),  # the last is where Cohere's client asks
        Route("POST", "/reranking", read_rerank, prefixes),
        Route("POST", "/tokenize", tokenize, prefixes),
        Route("POST", "/detokenize", detokenize, prefixes),
    ]
    return Dialect(routes, error_body)
