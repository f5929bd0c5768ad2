"""Families beyond Llama's close kin, against transformers: plain, with drafts, and on a second turn."""

import functools
import shutil
import zipfile

import numpy as np
import pytest
import torch

import families
import ovspec
import recorded
import support
import synthetic
from ovspec import DeviceError, InputError, ModelError
from ovspec.backends.runner import SequenceInput
from ovspec.utils.core import core
from ovspec.utils.files import read_json, write_json
from ovspec.utils.logit_error import logit_error

ANSWER = 2 * families.WINDOW


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    root = tmp_path_factory.mktemp("families")

    @functools.cache
    def make(kind):
        source = families.write_family(root / kind, kind)
        return (
            source,
            families.reference(source, kind),
            ovspec.convert(source, root / f"{kind}-b", weight_format="fp32"),
        )

    return make


def answer(engine, prompt, count, propose=lambda _: []):
    return support.drive(engine, engine.add_request(prompt, max_new_tokens=count), propose)


def check_against_transformers(engine, reference, prompt, wanted, takes_drafts=True):
    assert answer(engine, prompt, len(wanted)).token_ids == wanted
    for wrong_from, least in ((None, 4), (0, 1), (2, 2.5)) if takes_drafts else ():
        result = answer(engine, prompt, len(wanted), support.scripted(wanted, 5, wrong_from))
        assert result.token_ids == wanted and result.stats.tokens_per_pass >= least
    for kept in (len(wanted), 15):  # the next turn goes on from the answer, or from the middle of it
        turn = [*prompt, *wanted[:kept], 7, 8, 9]
        assert answer(engine, turn, 6).token_ids == support.reference_greedy(reference, turn, 6)


@pytest.mark.parametrize("runner", ["stateful", "paged", "npu"])
@pytest.mark.parametrize("kind", families.ALL)
def test_a_family_gives_transformers_tokens(family, kind, runner):
    _, reference, bundle = family(kind)
    options = support.RUNNERS[runner] | {"exact": True, "drafter": "none"}
    prompt, wanted = support.without_near_ties(reference, ANSWER, prompt_length=45)
    engine = ovspec.Engine(bundle, **options)
    takes_drafts = runner != "stateful" or kind not in families.HYBRID
    check_against_transformers(engine, reference, prompt, wanted, takes_drafts)
    if kind not in families.HYBRID:
        trees = ovspec.Engine(bundle, **options | {"draft_shape": "tree", "draft_tokens": 7})
        assert answer(trees, prompt, ANSWER, support.scripted_trees(wanted, 0)).token_ids == wanted


@pytest.mark.parametrize("kind", families.HYBRID)
def test_a_recurrent_state_is_reused_only_where_it_was_kept(family, kind):
    _, reference, bundle = family(kind)
    engine = ovspec.Engine(bundle, exact=True)
    text = np.random.default_rng(0).integers(3, support.VOCAB - 1, 150).tolist()
    first = answer(engine, text[:110], 20)
    cached = []
    prompts = [text[:110] + first.token_ids + [5], [*text[:110], 6], text[:70] + [7] * 40, text[:110], text]
    for request, prompt in [(engine.add_request(prompt, max_new_tokens=8), prompt) for prompt in prompts]:
        assert request.result().token_ids == support.reference_greedy(reference, prompt, 8)
        cached.append(request.result().stats.cached_prompt_tokens)
    assert min(cached[:2]) >= 96 and cached[2] == 0


@pytest.mark.parametrize("runner", ["paged", "npu"])
@pytest.mark.parametrize("kind", families.HYBRID)
def test_a_recurrent_model_drafts_too(family, kind, runner, tmp_path):
    _, reference, bundle = family(kind)
    paired = ovspec.convert(bundle, tmp_path / "b", draft_model=bundle)
    pipe = ovspec.Pipeline(paired, exact=True, drafter="model", draft_tokens=3, **support.RUNNERS[runner])
    prompt, wanted = support.without_near_ties(reference, 25, prompt_length=90)
    for prediction in (None, "a wrong one, which displaces some drafts"):
        result = pipe.generate(prompt, max_new_tokens=25, prediction=prediction)
        assert result.token_ids == wanted and result.stats.tokens_per_pass > 3


@pytest.mark.parametrize("kind", families.ALL)
def test_a_family_takes_a_head(family, kind, tmp_path):
    _, reference, bundle = family(kind)
    with_head = ovspec.convert(bundle, tmp_path / "b", eagle3=support.write_head(tmp_path / "head"))
    prompt, wanted = support.without_near_ties(reference, 12)
    result = ovspec.Pipeline(with_head, exact=True, drafter="eagle3", draft_tokens=3).generate(
        prompt, max_new_tokens=12
    )
    assert result.token_ids == wanted and result.stats.drafted


@pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_the_kernels_run_a_vision_models_text_part(family, kind, tmp_path):
    source = shutil.copytree(family(kind)[0], tmp_path / "source")
    families.reference(source, kind).bfloat16().save_pretrained(source)
    bundle = ovspec.convert(source, tmp_path / "b")
    text = list(range(10, 10 + 3 * families.WINDOW))
    logits = []
    for options in ({"kernels": "ovspec"}, {"exact": True}):
        runner = ovspec.Engine(bundle, drafter="none", **options)._core.runner
        cache = runner.open([], prompt_length=len(text))
        assert runner.reserve(cache, len(text))
        logits.append(runner.forward([SequenceInput(cache, text, len(text), True)])[0].logits.copy())
    assert logit_error(*logits) < 0.1


@pytest.mark.parametrize("variant", ["mixtral", "gpt-oss", "lfm2, experts", "qwen3.5, experts, odd sizes"])
def test_openvino_runs_only_the_experts_that_were_chosen(variant, tmp_path):
    bundle = ovspec.convert(families.write_variant(tmp_path / "source", variant), tmp_path / "b", weight_format="int4")
    compiled = core().compile_model(bundle / "target" / "openvino_model.xml", "CPU")
    kinds = {node.get_rt_info()["layerType"].astype(str) for node in compiled.get_runtime_model().get_ops()}
    assert "GatherMatmul" in kinds


def test_a_ready_made_vision_export_runs_its_text_part(family, tmp_path):
    source, reference, _ = family("gemma3")
    families.export_with_optimum(source, tmp_path, "image-text-to-text")
    prompt, wanted = support.without_near_ties(reference, 10)
    pipe = ovspec.Pipeline(tmp_path, exact=True)
    assert pipe.generate(prompt, max_new_tokens=10).token_ids == wanted
    with pytest.raises(InputError, match="has no preprocessor_config"):
        pipe.generate([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}])


@pytest.mark.parametrize("runner", ["stateful", "paged", "npu"])
def test_a_ready_made_export_of_gemma4_gives_the_built_models_tokens(runner, tmp_path):
    with zipfile.ZipFile(recorded.GEMMA4_EXPORT) as archive:
        archive.extractall(tmp_path / "export")
    support.write_tokenizer(tmp_path / "export", thinking=False)
    built = ovspec.Engine(families.write_variant(tmp_path / "source", "gemma4"), exact=True, weight_format="fp32")
    prompt = recorded.TEXT[:45]
    wanted = answer(built, prompt, 30).token_ids
    engine = ovspec.Engine(tmp_path / "export", exact=True, **support.RUNNERS[runner])
    assert answer(engine, prompt, 30).token_ids == wanted
    assert answer(engine, prompt, 30, support.scripted(wanted, 5, 2)).token_ids == wanted
    if ", trees" in engine.description:
        assert answer(engine, prompt, 30, support.scripted_trees(wanted, 0)).token_ids == wanted


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model_type": "gemma"}, {}, r'pip install "optimum-intel\[openvino\]==[\d.]+" "transformers<=5\.0'),
        ({"model_type": "albert"}, {}, "does not export as a text decoder"),
        ({"model_type": "distilbert"}, {}, "is an embedding model, which cannot generate"),
        ({"model_type": "t5", "is_encoder_decoder": True}, {}, "encoder-decoder"),
        ({"model_type": "mamba", "conv_kernel": 4}, {"device": "NPU"}, "recurrent layers"),
        ({"model_type": "qwen2_moe", "num_experts": 4}, {"device": "NPU"}, "mixture of experts"),
        ({"model_type": "vaultgemma", "attn_logit_softcapping": 50.0}, {"device": "NPU"}, "softcap"),
    ],
)
def test_a_model_that_cannot_work_is_refused_from_its_config(zoo, tmp_path, changes, options, message):
    source = shutil.copytree(zoo.source("llama"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    write_json(source / "config.json", read_json(source / "config.json") | changes)
    with pytest.raises((ModelError, DeviceError), match=message):
        ovspec.convert(source, tmp_path / "out", **options)


@pytest.mark.parametrize(("kind", "changes"), [("olmo2", {}), ("mpt", {"max_seq_len": 384}), ("mamba", {})])
def test_what_a_graph_lacks_costs_speed_and_never_the_text(kind, changes, tmp_path):
    """A mask of booleans, ALiBi in place of positions, and no attention at all."""
    source = support.write_model(tmp_path / "source", kind, num_hidden_layers=2, **changes)
    bundle, reference = ovspec.convert(source, tmp_path / "b", weight_format="fp32"), support.reference_model(source)
    prompt = list(range(10, 55))
    wanted = support.reference_greedy(reference, prompt, 25)
    for pipeline in ("auto", "stateful"):
        engine = ovspec.Engine(bundle, exact=True, pipeline=pipeline)
        check_against_transformers(engine, reference, prompt, wanted, takes_drafts=kind != "mamba")
        if ", trees" in engine.description:
            assert answer(engine, prompt, 25, support.scripted_trees(wanted, 0)).token_ids == wanted


def test_softcapped_attention_runs_stateful_with_chains_on_openvino(tmp_path):
    reference = families.eager_model(families.write_variant(tmp_path / "source", "gemma2"))
    bundle = ovspec.convert(tmp_path / "source", tmp_path / "b", weight_format="fp32")
    prompt, wanted = support.without_near_ties(reference, 25, prompt_length=45)
    engine = ovspec.Engine(bundle, exact=True)
    assert "stateful" in engine.description and "chains" in engine.description
    check_against_transformers(engine, reference, prompt, wanted)


def test_a_mistyped_name_gets_a_suggestion():
    with pytest.raises(ModelError, match=r"Did you mean qwen3-8b\?"):
        ovspec.Pipeline("qwen3-8bb")


def test_distilgpt2_gives_transformers_tokens(runner):
    reference = support.reference_model("distilbert/distilgpt2")
    options = support.RUNNERS[runner] | {"exact": True, "weight_format": "fp32", "drafter": "none", "max_context": 128}
    engine = ovspec.Engine("distilbert/distilgpt2", **options)
    prompt = engine.tokenizer.encode("The old lighthouse keeper opened the door and saw")
    with torch.no_grad():
        check_against_transformers(engine, reference, prompt, support.reference_greedy(reference, prompt, 25))
