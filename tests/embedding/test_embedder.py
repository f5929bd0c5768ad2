import shutil

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose

from ovspec import Embedder
from ovspec.architectures.registry import ENCODERS
from retrievers import (
    FAMILIES,
    pooling,
    run,
    text_of,
    write_modules,
    write_transformer,
)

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
