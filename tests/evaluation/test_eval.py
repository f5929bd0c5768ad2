"""`ovspec eval`, and its short form at the end of an int4 conversion."""

import json

import numpy as np
import pytest
import torch

import gguf_files
import ovspec
import support
from ovspec import InputError, ModelError
from ovspec.evaluation.run import evaluate
from ovspec.pipelines.options import RunOptions
from ovspec.text.passages import read_passages
from ovspec.text.prompt_file import evaluation_prompts, read_prompts
from ovspec.text.tokenizer import Tokenizer
from ovspec.utils.intervals import interval

EXACT = RunOptions(drafter="none", exact=True)
PROSE = "The river rose in the night, and by morning the bridge was closed to all traffic. "


def run(model, reference, entries, options=EXACT):
    return evaluate(model, reference, entries, options, lambda *_: None)


def test_the_figures_agree_with_pytorch(zoo, tmp_path):
    other = support.write_model(tmp_path / "other", seed=1)
    conversation = [*support.HELLO, {"role": "assistant", "content": PROSE}]
    lines = [{"messages": conversation}, {"prompt": "Why?"}]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, lines)), encoding="utf-16")
    arguments = "-m", zoo.target("llama", "fp32"), "--reference", other, "--prompt-file", tmp_path / "own.jsonl"
    found = json.loads(support.run_command("eval", *arguments, "--json").stdout)

    tokenizer, models = Tokenizer(other), (zoo.reference("llama"), support.reference_model(other))
    question = tokenizer.encode_chat([{"role": "user", "content": "Why?"}])
    written = models[1].generate(torch.tensor([question]), max_new_tokens=128, do_sample=False, pad_token_id=0)
    texts = [
        (tokenizer.encode_chat(conversation, ending="closed_turn"), len(tokenizer.encode_chat(support.HELLO))),
        (written[0].tolist(), len(question)),
    ]
    own, theirs = (
        torch.cat([model(torch.tensor([tokens])).logits[0, start - 1 : -1] for tokens, start in texts]).log_softmax(-1)
        for model in models
    )
    actual = torch.tensor([token for tokens, start in texts for token in tokens[start:]])
    wanted = {
        "kl_divergence": torch.nn.functional.kl_div(own, theirs, reduction="batchmean", log_target=True),
        "top1_agreement": (own.argmax(-1) == theirs.argmax(-1)).float().mean(),
        "perplexity": torch.nn.functional.nll_loss(own, actual).exp(),
        "reference_perplexity": torch.nn.functional.nll_loss(theirs, actual).exp(),
        "tokens": len(actual),
    }
    assert {name: found[name] for name in wanted} == pytest.approx({k: float(v) for k, v in wanted.items()}, rel=1e-3)
    assert found["partings"][0]["reference"] != found["partings"][0]["model"]


@pytest.mark.parametrize("options", [EXACT, RunOptions(drafter="none"), RunOptions.parse({"emulate_npu": True})])
def test_a_model_against_itself_is_perfect(zoo, options):
    bundle = zoo.target("llama", "int8")
    evaluation = run(bundle, bundle, evaluation_prompts()[:2], options)
    assert (evaluation.figures["kl_divergence"], evaluation.figures["top1_agreement"]) == (0, 1)
    assert not evaluation.partings


def test_the_original_is_found_beside_its_bundle_and_int4_is_further_from_it(zoo):
    fp32, int8, int4 = (
        run(zoo.target("llama", weights), None, evaluation_prompts()[:2]).figures["kl_divergence"]
        for weights in ("fp32", "int8", "int4")
    )
    assert fp32 < 1e-6 < int8 < int4


def test_its_memory_does_not_grow_with_the_text(zoo, tmp_path):
    bundle = zoo.target("llama", "fp32")

    def peak_for(repeats):
        (tmp_path / "text.txt").write_text(PROSE * repeats, encoding="utf-8")
        entries = read_prompts(tmp_path / "text.txt")

        def evaluate():
            assert run(bundle, bundle, entries).figures["tokens"] > 25 * repeats

        return support.peak_bytes(evaluate)

    assert peak_for(500) < 1.2 * peak_for(100)


def test_a_reference_that_is_missing_or_unlike_is_refused(zoo):
    bundle = zoo.target("llama", "fp32")
    with pytest.raises(InputError, match="with --reference"):
        run(bundle / "target", None, evaluation_prompts())
    with pytest.raises(ModelError, match="another tokenizer"):
        run(bundle, zoo.source("qwen3"), evaluation_prompts())


def test_an_int4_conversion_ends_with_its_loss_and_fits_to_a_dataset(zoo, tmp_path, logged):
    weights = []
    for name, text in (("prose", PROSE * 30), ("digits", "1 + 2 = 3; " * 200)):
        (tmp_path / f"{name}.txt").write_text(text, encoding="utf-8")
        options = {"weight_format": "int4", "scale_estimation": True, "dataset": tmp_path / f"{name}.txt"}
        bundle = ovspec.convert(zoo.source("llama"), tmp_path / name, **options)
        weights.append((bundle / "target" / "openvino_model.bin").read_bytes())
    assert weights[0] != weights[1]
    assert "KL divergence" in logged.messages[-1] and "try leaving out --awq" in logged.messages[-1]


@pytest.mark.parametrize(("model", "reference"), [("file", "bundle"), ("bundle", "file")])
def test_either_side_may_be_a_gguf_file_or_a_bundle(model, reference, zoo, tmp_path):
    sides = {"file": gguf_files.write_gguf(zoo.source("llama"), tmp_path / "m.gguf", "Q8_0")}
    sides["bundle"] = zoo.target("llama", "fp32")
    bits = {"file": 8.5, "bundle": 32}
    evaluation = run(sides[model], sides[reference], evaluation_prompts()[:4])
    figures = evaluation.figures
    assert (figures["bits_per_weight"], figures["reference_bits_per_weight"]) == (bits[model], bits[reference])
    low, high = evaluation.intervals["kl_divergence"]
    assert 0 < low < figures["kl_divergence"] < high < 0.05


def test_an_interval_holds_the_true_mean_95_times_in_100():
    random = np.random.default_rng(0)
    ends = [
        interval(np.c_[random.normal(3, 1, 6), np.ones(6)], lambda sums: sums[:, 0] / sums[:, 1]) for _ in range(2000)
    ]
    assert np.mean([low < 3 < high for low, high in ends]) == pytest.approx(0.95, abs=0.015)


def test_a_ready_made_export_is_not_its_own_original(zoo, tmp_path, monkeypatch):
    export = zoo.target("llama", "int8") / "target"
    monkeypatch.setattr("ovspec.bundles.hub.HubRepo.fetch", lambda *_, **__: ["config.json"])
    monkeypatch.setattr("ovspec.bundles.hub.HubRepo.folder", export)
    with pytest.raises(InputError, match="Name its original with --reference"):
        run(ovspec.convert("owner/llama-int8-ov", tmp_path / "b"), None, evaluation_prompts())


def test_a_datasets_text_and_completions_are_what_is_measured(zoo, tmp_path):
    lines = [{"text": PROSE}, {"prompt": "Why?", "completion": PROSE}]
    (tmp_path / "own.jsonl").write_text("\n".join(map(json.dumps, lines)), encoding="utf-8")
    tokenizer = Tokenizer(zoo.source("llama"))
    passages = list(read_passages(read_prompts(tmp_path / "own.jsonl"), tokenizer, 512))
    assert ["bridge was closed" in tokenizer.decode(one.tokens[one.start :]) for one in passages] == [True, True]
