"""Gemma 4's assistant: against transformers' recorded logits, and its drafts on every route."""

import numpy as np
import pytest

import families
import ovspec
import recorded
import support
import synthetic
from drafting import DraftSpy
from ovspec.bundles.description import read_model
from ovspec.graph.reference import Reference, Rows
from ovspec.utils.files import read_json, write_json
from ovspec.utils.logit_error import logit_error

ROUTES = {name: options | {"exact": True} for name, options in support.RUNNERS.items()}
ROUTES["npu 4000"] = ROUTES["npu"] | {"ov_config": {"NPU_PLATFORM": "4000"}}  # whose plugin transposes the values
ROUTES["kernels"] = {"kernels": "ovspec"}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    root = tmp_path_factory.mktemp("assistant")
    assistant = recorded.write_checkpoint(root / "assistant", "gemma4-assistant")

    def convert(target="gemma4", weight_format="fp32"):
        bundle = root / f"{target}-{weight_format}"
        source = families.write_variant(root / target, target)
        return (
            bundle
            if bundle.exists()
            else ovspec.convert(source, bundle, assistant=assistant, weight_format=weight_format)
        )

    return convert


def reference_logits(bundle, tokens, drafts):
    """After the newest token, and then after each draft."""
    target, head = read_model(bundle / "target"), read_model(bundle / "draft")
    features = np.hstack(Reference(target).run(Rows.of_texts([tokens[:-1]]), [target.normed, *target.lent_kv]))
    found = []
    for token in [tokens[-1], *drafts]:
        rows = Rows.of_texts([[*tokens[1:-1], token]])
        reference = Reference(head, {"embedding": target.embedding})
        logits, states = reference.run(rows, [head.logits, head.streams[-1]], {head.head.features: features})
        features[-1, : states.shape[1]] = states[-1]
        found.append(logits[-1])
    return np.array(found)


def test_it_gives_transformers_logits(pair):
    length = recorded.ASSISTANT_PROMPT
    found = reference_logits(pair(), recorded.TEXT[:length], recorded.TEXT[length : length + 2])
    assert logit_error(found, recorded.logits("gemma4-assistant")) < 1e-3
    assert read_json(pair() / "ovspec.json")["format_version"] == 3


@pytest.mark.parametrize("shape", ["chain", "tree"])
@pytest.mark.parametrize("route", ROUTES)
def test_its_drafts_are_the_references_and_change_no_token(pair, route, shape):
    if route == "kernels" and not synthetic.libraries():
        pytest.skip("the kernels do not run here")
    bundle = pair(weight_format="int8" if route == "kernels" else "fp32")
    options = ROUTES[route]
    engine = ovspec.Engine(bundle, drafter="assistant", draft_tokens=7, draft_shape=shape, **options)
    prompt = recorded.TEXT[:70]  # longer than its window
    spy = DraftSpy(engine, prompt, 6)
    errors = [logit_error(found, reference_logits(bundle, text, drafts)[-1]) for text, drafts, found in spy.calls[::2]]
    assert any(drafts for _, drafts, _ in spy.calls[::2])
    assert np.median(errors) < 0.15 if route == "kernels" else max(errors) < 5e-3
    plain = ovspec.Engine(bundle, drafter="none", **options).add_request(prompt, max_new_tokens=10, ignore_eos=True)
    assert spy.result.token_ids == plain.result().token_ids


def test_one_that_does_not_fit_is_refused_before_any_weight_is_converted(pair, zoo, tmp_path):
    assistant = recorded.write_checkpoint(tmp_path / "assistant", "gemma4-assistant")
    for target in (zoo.source("llama"), families.write_variant(tmp_path / "other", "gemma4-experts")):
        with pytest.raises(ovspec.ModelError, match="the assistant of another model"):
            ovspec.convert(target, tmp_path / "b", assistant=assistant)
    with pytest.raises(ovspec.ModelError, match="MODEL --assistant HEAD"):
        ovspec.convert(assistant, tmp_path / "b")
    write_json(assistant / "config.json", read_json(assistant / "config.json") | {"text_config": None})
    with pytest.raises(ovspec.ModelError, match="not a Gemma 4 assistant"):
        ovspec.convert(pair() / "target", tmp_path / "b", assistant=assistant)
