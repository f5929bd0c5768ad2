"""`/rerank`: documents in the order of how well they answer a query. llama.cpp takes Jina's shape, and TEI's."""

import numpy as np

from ovspec.serve import retrieval
from ovspec.serve.errors import ApiError
from ovspec.serve.fields import member
from ovspec.serve.interface import Incoming, Json, Retrieval, new_id
from ovspec.serve.models import Reranker
from ovspec.utils.validation import check_integer


def read_rerank(incoming: Incoming) -> Retrieval:
    fields = incoming.fields
    model = incoming.catalog.find_to_rerank(incoming.body.get("model"))
    query = fields.take("query", kind=str)
    if query is None:
        raise ApiError(400, "Give a query, and a list of documents.", "query")
    is_tei = incoming.body.get("texts") is not None
    given = retrieval.checked_texts(fields.take("documents", "texts", kind=list), "documents")
    texts = [member(entry, "text", str) if isinstance(entry, dict) else entry for entry in given]
    top_n = fields.take("top_n", "top_k")
    check_integer("top_n", top_n, 0)  # 0 is all, as in vLLM
    returns_texts = fields.take("return_documents", "return_text", kind=bool)
    prompt = fields.take("prompt", "instruction", kind=str)
    truncate_to = retrieval.take_truncation(fields, model)
    retrieval.finish(fields)
    if isinstance(model, Reranker):
        retrieval.check_repeated(query + (prompt or ""), len(texts), "query")
    job = model.processor.rerank(query, texts, prompt=prompt, truncate_to=truncate_to)

    def result(index: int, score: float) -> Json:
        text = {"text": texts[index]} if returns_texts else {}
        if is_tei:
            return {"index": index, "score": score} | text
        return {"index": index, "relevance_score": score} | ({"document": text} if text else {})

    def write(scores: np.ndarray) -> Json | list[Json]:
        best = np.argsort(-scores, kind="stable")[: top_n or None].tolist()
        results = [result(index, float(scores[index])) for index in best]
        envelope = {"id": new_id("rerank-"), "object": "list", "model": model.name}
        return results if is_tei else envelope | {"results": results, "usage": retrieval.usage(job.num_tokens)}

    return Retrieval(model, job, write)
