import itertools
import json
import shutil
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

import ovspec
import support
from ovspec import InputError
from ovspec.bundles.bundle import Bundle
from ovspec.text.conversations import Conversations
from ovspec.training import trainer, writer
from ovspec.utils.files import shipped


@pytest.fixture
def counted_time(monkeypatch):
    """Training's clocks advance at each reading, so that a run does the same work on any machine."""
    for module, tick in ((writer, 0.04), (trainer, 0.15)):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=itertools.count(0, tick).__next__))


@pytest.fixture
def predictable_target(tmp_path):
    """A token mostly decides the next, and clearly. In the usual random model a short run finds nothing to learn."""
    source = support.write_model(tmp_path / "source")
    tensors = {name: tensor.clone() for name, tensor in load_file(source / "model.safetensors").items()}
    for name in tensors:
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensors[name] *= 0.003
    save_file(tensors, source / "model.safetensors", {"format": "pt"})
    # In int8, the kernels write each answer the same in training and in the engine.
    return ovspec.convert(source, tmp_path / "target", weight_format="int8")


def read(file):
    return json.loads(file.read_text(encoding="utf-8"))


def engine_acceptance(bundle, head):
    """Tokens per pass and first-draft acceptance in the engine, on the conversations that training held out."""
    engine = ovspec.Engine(bundle, drafter="eagle3", draft_tokens=3, draft_shape="chain")
    held_out = read(head / "training" / "held-out.json")["conversations"]
    stats = [engine.add_request(c["prompt"], max_new_tokens=len(c["answer"])).result().stats for c in held_out]
    return sum(sum(s.accepted_by_depth[:1]) for s in stats) / sum(sum(s.tried_by_depth[:1]) for s in stats)


def test_a_short_run_is_stopped_resumed_and_converted(predictable_target, tmp_path, counted_time):
    target, head, shares = predictable_target, tmp_path / "head", []

    def stop_at(limit):
        def watch(share, _text):
            shares.append(share)
            if share > limit:
                raise KeyboardInterrupt

        return watch

    with pytest.raises(KeyboardInterrupt):
        ovspec.train(target, head, minutes=0.5, on_progress=stop_at(0.7))
    with pytest.raises(InputError, match="--resume"):
        ovspec.train(target, head)
    shares.clear()
    ovspec.train(target, head, resume=True, on_progress=stop_at(2))
    assert shares[0] > 0.7
    assert {"config.json", "model.safetensors", "README.md", "learning-curve.png"} < {
        path.name for path in head.iterdir()
    }
    assert read(head / "config.json")["eagle_config"]["eagle_aux_hidden_state_layer_ids"] == [1, 2, 2]
    learned = read(head / "training" / "run.json")["curve"][-1]["by_depth"][0]
    bundle = ovspec.convert(target, tmp_path / "bundle", eagle3=head)
    measured = engine_acceptance(bundle, head)
    assert learned > 0.5
    assert measured == pytest.approx(learned, abs=0.03)


@pytest.mark.slow
def test_continuing_at_learning_rate_0_changes_nothing(starter, tmp_path, counted_time):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("".join(f'{{"prompt": "Name {n} rivers."}}\n' for n in range(2, 9)), encoding="utf-8")
    head = ovspec.train(starter, tmp_path / "head", from_head="starter", learning_rate=0, minutes=0.02, prompts=prompts)
    assert read(head / "training" / "run.json")["curve"][-1]["tokens"] > 0
    before, after = (load_file(folder / "model.safetensors") for folder in (shipped("starter-head"), head))
    torch.testing.assert_close(after, before, atol=1e-7, rtol=1e-3)
    bundle = Bundle.open(ovspec.convert(starter, tmp_path / "bundle", eagle3=head))
    assert bundle.manifest.draft.tokens_per_pass == pytest.approx(
        Bundle.open(starter).manifest.draft.tokens_per_pass, abs=0.03
    )


def test_too_little_disk_is_refused_before_anything_is_written(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(10**6))
    with pytest.raises(InputError, match=r"needs about .* of disk"):
        ovspec.train(tiny, tmp_path / "head")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("layers", [5, ["2"], [-1]])
def test_bad_layers_are_refused_by_name(tiny, tmp_path, layers):
    with pytest.raises(ovspec.InputError, match="hidden_layers"):
        ovspec.train(tiny, tmp_path / "head", hidden_layers=layers)


def test_an_occupied_or_missing_run_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="no training run"):
        ovspec.train(tiny, tmp_path, resume=True)
    (tmp_path / "mine.txt").touch()
    with pytest.raises(InputError, match="not empty"):
        ovspec.train(tiny, tmp_path)
    (tmp_path / "training").mkdir()
    (tmp_path / "training" / "run.json").write_text('{"format_version": 1, "options": []}', encoding="utf-8")
    with pytest.raises(InputError, match="damaged"):
        ovspec.train(tiny, tmp_path, resume=True)


def test_the_openings_reach_long_contexts_and_many_kinds(tiny):
    tokenizer = Bundle.open(tiny).tokenizer
    scripts, filler, prompts = Conversations(tokenizer, 0, 1536), tokenizer.encode(" The river is long." * 40), []
    for _ in range(300):
        script = scripts.script()
        writing = next(script)
        while not writing.is_answer:
            writing = script.send(filler[: writing.limit])
        prompts.append(writing.prompt)
    text = tokenizer.decode([token for prompt in prompts for token in prompt]).lower()
    assert max(map(len, prompts)) > 1000 and all(
        word in text for word in ("translat", "summar", "python", "passage", "solve")
    )
