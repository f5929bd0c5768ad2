"""`/v1/embeddings` and `/v1/rerank`, from a real server that has a chat model too."""

import asyncio
import json
import subprocess

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose
from openai.types import CreateEmbeddingResponse

import support
from ovspec import Embedder
from ovspec.serve.metrics import Metrics
from ovspec.serve.models import Catalog
from ovspec.serve.worker import Worker
from retrievers import VOCABULARY, pooling, text_of, write_modules, write_transformer
from serving import serving
from support import HELLO

QUERY = text_of(4)
TEXTS = [text_of(length) for length in (3, 20, 0, 9)]
LONG = text_of(200)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("retrieval")
    write_transformer(root / "vectors", "bert")
    write_modules(root / "vectors", pooling(), ("Normalize", None), prompts={"query": "Q "})
    write_transformer(root / "scores", "bert", transformers.AutoModelForSequenceClassification, num_labels=1)
    return root / "vectors", root / "scores"


@pytest.fixture(scope="module")
def embedder(folders):
    return Embedder(folders[0], exact=True)


@pytest.fixture(scope="module")
def server(folders, scripted_bundle):
    with serving(*folders, scripted_bundle, "--exact", "--drafter", "none", "--max-models", 2) as running:
        yield running


def post(server, path, body, **headers):
    status, text = server.send(path, body, **headers)
    return status, json.loads(text)


def vectors(server, texts, **fields):
    response = server.client.embeddings.create(model="text-embedding-3-small", input=texts, **fields)
    return [entry.embedding for entry in response.data]


def close(found, wanted):
    assert_allclose(found, wanted, atol=1e-5)


def test_vectors_are_the_librarys(server, embedder):
    close(vectors(server, TEXTS), embedder.embed(TEXTS))  # the client asks for base64
    close(vectors(server, QUERY, encoding_format="float", dimensions=8), embedder.embed([QUERY], dimensions=8))
    close(vectors(server, QUERY, extra_body={"input_type": "query"}), embedder.embed([f"Q {QUERY}"]))
    ids = [VOCABULARY[word] for word in f"<s> {QUERY} </s>".split()]
    close(vectors(server, ids), embedder.embed([QUERY]))
    response = CreateEmbeddingResponse.model_validate(post(server, "/v3/embeddings", {"input": TEXTS})[1])
    assert (response.model, response.usage.prompt_tokens) == ("vectors", 32 + 2 * len(TEXTS))
    assert server.logged(r"/v3/embeddings 200 .* 4 texts, 40 tokens in \(vectors\)")


def test_a_long_input_needs_the_client_to_ask_for_truncation(server, embedder):
    for path, body in (("/v1/embeddings", {"input": LONG}), ("/v1/rerank", {"query": QUERY, "documents": [LONG]})):
        status, refusal = post(server, path, body)
        assert (status, refusal["error"]["code"]) == (400, "context_length_exceeded")
        assert post(server, path, body | {"truncate": True})[1]["usage"]["total_tokens"] == 160
        assert post(server, path, body | {"truncate_prompt_tokens": 12})[1]["usage"]["total_tokens"] == 12
    close(vectors(server, LONG, extra_body={"truncate_prompt_tokens": -1}), embedder.embed([LONG], truncate=True))


def test_documents_come_best_first(server, folders, embedder):
    scores = Embedder(folders[1], exact=True).rerank(QUERY, TEXTS)
    order = np.argsort(-scores).tolist()
    body = {"query": QUERY, "documents": [{"text": text} for text in TEXTS], "top_n": 3, "return_documents": True}
    results = post(server, "/v1/rerank", body | {"model": "any"})[1]["results"]
    assert [(entry["index"], entry["document"]["text"]) for entry in results] == [(i, TEXTS[i]) for i in order[:3]]
    close([entry["relevance_score"] for entry in results], scores[order[:3]])
    close([entry["score"] for entry in post(server, "/rerank", {"query": QUERY, "texts": TEXTS})[1]], scores[order])
    by_similarity = post(server, "/v2/rerank", body | {"model": "vectors"})[1]["results"]
    close(by_similarity[0]["relevance_score"], embedder.rerank(QUERY, TEXTS).max())


def test_each_route_finds_its_kind_of_model(server):
    assert [model.id for model in server.client.models.list()] == ["vectors", "scores", "scripted"]
    assert server.chat(max_tokens=1).model == "scripted"
    assert "is no chat model" in server.send("/v1/chat/completions", {"model": "vectors", "messages": HELLO})[1]
    assert "Ask for vectors" in server.send("/v1/embeddings", {"model": "scores", "input": "a"})[1]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("embeddings", {}, "at least one text"),
        ("embeddings", {"input": ["a"] * 2049}, "limit is 2048"),
        ("embeddings", {"input": [[9, 8, 7]]}, "check_embedding_ctx_length"),
        ("embeddings", {"input": [{"image": "a"}]}, "must be a text"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "float, base64"),
        ("embeddings", {"input": "a", "normalize": False, "embed_dtype": "float16"}, "normalises, embed_dtype"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "no room"),
        ("embeddings", {"input": ["a"] * 500, "prompt": "a" * 10_000, "truncate": True}, "prompt is read with each"),
        ("rerank", {"documents": ["a"]}, "Give a query"),
        ("rerank", {"query": "a", "documents": [7]}, "no int"),
        ("rerank", {"query": "a" * 10_000, "documents": ["a"] * 500, "truncate": True}, "with each document"),
    ],
)
def test_refusals(server, path, body, message):
    status, text = server.send(f"/v1/{path}", body)
    assert status == 400 and message in text


@pytest.mark.parametrize("path", ["/v1/embeddings", "/v1/rerank", "/infill", "/v1/messages/count_tokens"])
def test_the_guards_of_chat_hold(server, path):
    headers = {"Authorization": "Bearer no"}, {"Origin": "http://page.invalid"}, {"Content-Length": "5000000"}
    assert [server.send(path, b"", **header)[0] for header in headers] == [401, 403, 413]


def test_an_option_for_chat_is_refused_without_a_chat_model(folders):
    command = support.command("serve", folders[0], "--drafter", "lookup", "--sampling", "greedy", "--threads", 1)
    ended = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120)
    assert ended.returncode and "takes --drafter, --sampling, and" in " ".join(ended.stderr.split())


def test_a_short_task_passes_an_endless_one_which_ends_when_its_client_leaves():
    async def scenario():
        worker = Worker(Metrics(Catalog([]), lambda: 0))
        worker.start()
        endless = asyncio.create_task(worker.run(iter(int, 1), lane="model"))
        await asyncio.sleep(0)
        assert await worker.run(iter("abc"), lane="model") == "c"
        endless.cancel()
        await asyncio.wait([endless])
        await worker.run(iter("abc"), lane="model")
        assert worker.num_pending == 0
        worker.stop()

    asyncio.run(asyncio.wait_for(scenario(), 60))
