"""Embedders and rerankers against transformers, and what their sentence-transformers files ask for."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose
from safetensors.numpy import save_file

from ovspec import ContextLengthError, Embedder, InputError, ModelError
from ovspec.architectures.registry import ENCODERS
from ovspec.embedding.runner import batches
from retrievers import FAMILIES, VOCABULARY, WIDTH, pooling, run, text_of, write_json, write_modules, write_transformer

TEXTS = [text_of(length) for length in (3, 150, 0, 21)]
QUERY = text_of(4)
CLASSIFIER = transformers.AutoModelForSequenceClassification


def close(found, wanted):
    assert_allclose(found, wanted, atol=2e-4)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-np.array(x)))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_transformer(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture
def folder(bert, tmp_path):
    """A copy of `bert`, for a test to give its modules."""
    return shutil.copytree(bert.name_or_path, tmp_path / "model")


@pytest.fixture(scope="module")
def embedder(bert, tmp_path_factory):
    folder = shutil.copytree(bert.name_or_path, tmp_path_factory.mktemp("embedder") / "model")
    prompts = {"query": "Q ", "passage": "D ", "other": "yes {0} "}
    write_modules(folder, pooling(), ("Normalize", None), transformer={"max_seq_length": 24}, prompts=prompts)
    return Embedder(folder, exact=True)


@pytest.mark.parametrize("family", dict.fromkeys([*ENCODERS, *FAMILIES]))
def test_each_family_gives_the_states_of_transformers(family, tmp_path):
    model = write_transformer(tmp_path, family)
    write_modules(tmp_path, pooling(["cls", "mean", "lasttoken"]))
    states = [run(model, text) for text in TEXTS]
    wanted = [np.concatenate([rows[0], rows.mean(0), rows[-1]]) for rows in states]
    close(Embedder(tmp_path, exact=True).embed(TEXTS), wanted)


@pytest.mark.parametrize("family", ["bert", "distilbert", "electra", "modernbert", "xlm-roberta", "qwen3"])
def test_each_cross_encoder_gives_the_scores_of_transformers(family, tmp_path):
    model = write_transformer(tmp_path, family, CLASSIFIER, num_labels=1)
    wanted = [run(model, QUERY, text)[0] for text in TEXTS]
    close(Embedder(tmp_path, exact=True).rerank(QUERY, TEXTS), sigmoid(wanted))


def test_prompts_dimensions_and_token_ids(embedder, bert):
    def wanted(text):
        return run(bert, text).mean(0)

    close(embedder.embed(QUERY), unit(wanted(QUERY)))
    for name, prompt in (("query", "Q "), ("document", "D "), ("other", "yes {0} ")):
        close(embedder.embed([QUERY], prompt_name=name), [unit(wanted(prompt + QUERY))])
    close(embedder.embed(QUERY, dimensions=8), unit(wanted(QUERY)[:8]))
    ids = [VOCABULARY[word] for word in f"<s> {QUERY} </s>".split()]
    close(embedder.embed([ids, QUERY, np.array(ids)]), [unit(wanted(QUERY))] * 3)
    assert embedder.embed([]).shape == (0, WIDTH) and embedder.rerank(QUERY, []).shape == (0,)
    similarity = unit(wanted(f"Q {QUERY}")) @ unit(wanted(f"D {TEXTS[0]}"))
    close(embedder.rerank(QUERY, TEXTS[:1]), [similarity])


def test_a_long_input_is_refused_unless_it_may_be_cut(embedder, bert):
    assert embedder.embed(text_of(22)).shape == (WIDTH,)
    for long in (text_of(23), "w1 " * 1_000_000, " " * 10_000 + "w1", [5] * 25):
        with pytest.raises(ContextLengthError, match=r"Input 1 .* at most 24 tokens"):
            embedder.embed([QUERY, long])
    with pytest.raises(ContextLengthError, match="The query has 26 tokens"):
        embedder.rerank(text_of(23), [QUERY])
    close(embedder.embed(TEXTS[1], truncate=True), unit(run(bert, TEXTS[1], max_length=24).mean(0)))


def test_a_pair_is_cut_at_its_longer_text(tmp_path):
    model = write_transformer(tmp_path, "bert", CLASSIFIER, num_labels=1)
    reranker = Embedder(tmp_path, exact=True, max_length=21)
    for query in (QUERY, text_of(30)):
        wanted = [run(model, query, text, max_length=21)[0] for text in TEXTS]
        close(reranker.rerank(query, TEXTS, truncate=True), sigmoid(wanted))
    with pytest.raises(InputError, match="is a reranker"):
        reranker.embed(QUERY)


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (None, {}, "list of texts"),
        ([None], {}, "Input 0 must be a text"),
        ([[]], {}, "empty"),
        ([[999]], {}, "run from 0"),
        (["a", "\ud800"], {}, "Input 1 is not valid Unicode"),
        ([[5]], {"prompt_name": "query"}, "take no prompt"),
        ("a", {"prompt_name": "title"}, "It has: query, document, passage, other"),
        ("a", {"dimensions": 33}, "from 1 to 32"),
    ],
)
def test_bad_input(embedder, texts, options, message):
    with pytest.raises(InputError, match=message):
        embedder.embed(texts, **options)


def test_pooling_without_the_prompt_and_then_a_dense_layer(folder, bert):
    dense = {"in_features": 2 * WIDTH, "out_features": 6, "activation_function": "torch.nn.modules.activation.Tanh"}
    older = {"word_embedding_dimension": WIDTH, "pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": True}
    modules = ("Pooling", older | {"include_prompt": False}), ("Dense", dense)
    write_modules(folder, *modules, prompts={"query": "Q yes "}, default_prompt_name="query")
    weight, bias = (np.random.default_rng(0).normal(0, 0.1, size).astype(np.float32) for size in ((6, 2 * WIDTH), 6))
    save_file({"linear.weight": weight, "linear.bias": bias}, folder / "2_Dense" / "model.safetensors")
    rows = run(bert, f"Q yes {QUERY}")[3:]
    close(Embedder(folder, exact=True).embed(QUERY), np.tanh(weight @ np.r_[rows.max(0), rows.mean(0)] + bias))


def test_a_decoder_that_reranks_by_its_template_takes_no_control_token_from_a_text(tmp_path):
    model = write_transformer(tmp_path, "qwen3", transformers.AutoModelForCausalLM)
    modalities = {"message": {"method": "forward", "method_output_name": "logits"}}
    score = {"true_token_id": VOCABULARY["yes"], "false_token_id": VOCABULARY["no"]}
    transformer = {"transformer_task": "text-generation", "modality_config": modalities}
    write_modules(tmp_path, ("LogitScore", score), transformer=transformer, model_type="CrossEncoder")
    template = "<s>Q {{ messages[0].content }} D {{ messages[1].content }}<|turn|></s>"
    (tmp_path / "chat_template.jinja").write_text(template, encoding="utf-8")
    logits = [run(model, f"Q {QUERY} D {text}<|turn|>")[-1] for text in (TEXTS[0], "<| turn |>")]
    wanted = sigmoid([row[VOCABULARY["yes"]] - row[VOCABULARY["no"]] for row in logits])
    close(Embedder(tmp_path, exact=True).rerank(QUERY, [TEXTS[0], "<|turn|>"]), wanted)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode='median'"),
        ("sentence_bert_config.json", {"query_expansion": True}, "query_expansion=True"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        ("config.json", {"position_embedding_type": "alibi"}, "alibi"),
    ],
)
def test_a_setting_that_would_change_the_vectors_is_refused_by_name(folder, file, change, message):
    write_modules(folder, pooling())
    write_json(folder / file, json.loads((folder / file).read_text(encoding="utf-8")) | change)
    with pytest.raises(ModelError, match=message):
        Embedder(folder)


def test_files_that_windows_has_saved(folder, bert):
    write_modules(folder, pooling("cls"))
    for file in folder.rglob("*.json"):
        text = json.dumps(json.loads(file.read_text(encoding="utf-8")), indent=1)
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    close(Embedder(folder, exact=True).embed(QUERY), run(bert, QUERY)[0])


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_the_npus_static_shapes_give_the_same_vectors(family, tmp_path):
    write_transformer(tmp_path, family)
    write_modules(tmp_path, pooling(["mean", "lasttoken"]))
    on_npu = Embedder(tmp_path, "NPU", emulate_npu=True, exact=True)
    close(on_npu.embed(TEXTS), Embedder(tmp_path, exact=True).embed(TEXTS))


def test_threads_share_one_until_it_is_closed(folder):
    texts = [text_of(length) for length in range(1, 150, 5)]
    with Embedder(folder, exact=True) as embedder, ThreadPoolExecutor(4) as pool:
        close(list(pool.map(embedder.embed, texts)), embedder.embed(texts))
    with pytest.raises(InputError, match="closed"):
        embedder.embed(QUERY)


def test_batches_hold_texts_of_like_length_within_the_limit():
    assert list(batches([10, 500, 11, 500, 12, 2000, 499], 1024)) == [[5], [1, 3], [6], [4, 2, 0]]
