"""`/embeddings`: a vector for each text."""

import base64
from typing import Any

import numpy as np

from ovspec.serve import retrieval
from ovspec.serve.errors import ApiError
from ovspec.serve.interface import Incoming, Json, Retrieval
from ovspec.serve.models import EmbeddingModel
from ovspec.utils.validation import check_choice, is_integer

# The model's prompt for each `input_type` of Voyage's, NVIDIA's and Cohere's.
_PROMPT_NAMES = {
    "query": "query",
    "search_query": "query",
    "document": "document",
    "passage": "document",
    "search_document": "document",
}


def read_embeddings(incoming: Incoming) -> Retrieval:
    fields = incoming.fields
    model = incoming.catalog.find(incoming.body.get("model"), EmbeddingModel)
    given = fields.take("input")
    is_one = isinstance(given, str) or (isinstance(given, list) and given and is_integer(given[0]))
    inputs = retrieval.checked_texts([given] if is_one else given, "input")
    encoding = fields.take("encoding_format", default="float")
    check_choice("encoding_format", encoding, ("float", "base64"))
    input_type = fields.take("input_type", kind=str)
    check_choice("input_type", input_type, _PROMPT_NAMES)
    options = {
        "prompt_name": fields.take("prompt_name", default=_PROMPT_NAMES.get(input_type)),
        "prompt": fields.take("prompt", kind=str),
        "dimensions": fields.take("dimensions"),
        "truncate_to": retrieval.take_truncation(fields, model),
    }
    normalize = fields.take("normalize", kind=bool)
    if normalize is False and model.processor.normalises:
        fields.refuse("normalize as false, for a model that normalises")
    retrieval.finish(fields)
    retrieval.check_repeated(options["prompt"] or "", len(inputs), "prompt")
    _check_own_ids(model, inputs)
    job = model.processor.embed(inputs, normalize=bool(normalize), **options)

    def write(vectors: np.ndarray) -> Json:
        rows = vectors.tolist() if encoding == "float" else map(_in_base64, vectors)
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return {"object": "list", "data": data, "model": model.name, "usage": retrieval.usage(job.num_tokens)}

    return Retrieval(model, job, write)


def _check_own_ids(model: EmbeddingModel, inputs: list[Any]) -> None:
    """LangChain sends the ids of OpenAI's tokenizer unless told not to, and their vectors here would mean nothing."""
    opening, closing = model.processor.encoder.special_ids()
    for index, ids in enumerate(inputs):
        if isinstance(ids, list) and (ids[: len(opening)], ids[len(ids) - len(closing) :]) != (opening, closing):
            raise ApiError(
                400,
                f"Input {index} is not from this model's tokenizer, which puts {opening} before a text and {closing} "
                "after it. Send texts. In LangChain, set check_embedding_ctx_length=False.",
                "input",
            )


def _in_base64(vector: np.ndarray) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode("ascii")
