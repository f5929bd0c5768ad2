"""Heads that llama.cpp's converter wrote, against the checkpoints that they were made from."""

import zipfile
from pathlib import Path

import pytest

import families
import ovspec
import recorded
from drafting import DraftSpy
from ovspec.bundles.manifest import PUBLISHED_HEADS
from ovspec.loaders.gguf.parts import choose_model
from ovspec.utils.logit_error import logit_error


def head_file(folder, kind):
    with zipfile.ZipFile(recorded.GGUF_HEADS) as archive:
        return Path(archive.extract(f"{kind}.gguf", folder))


@pytest.mark.parametrize("kind", PUBLISHED_HEADS)
def test_it_drafts_as_its_checkpoint_does(kind, tmp_path):
    target, checkpoint = families.write_pair(tmp_path, kind)
    logits = []
    for name, head in {"original": checkpoint, "gguf": head_file(tmp_path, kind)}.items():
        bundle = ovspec.convert(target, tmp_path / name, weight_format="fp32", **{kind: head})
        engine = ovspec.Engine(bundle, exact=True, drafter=kind, draft_tokens=2)
        logits.append(DraftSpy(engine, recorded.TEXT[:50], 1).calls[0][2])
    assert logit_error(*logits) < 0.02


def test_a_head_is_no_model(tmp_path):
    with pytest.raises(ovspec.ModelError, match="MODEL --eagle3 HEAD"):
        ovspec.convert(head_file(tmp_path, "eagle3"), tmp_path / "b")


def test_a_head_beside_its_model_is_fetched_by_its_whole_name():
    names = ["model-Q4_K_M.gguf", "eagle3-model-Q8_0.gguf"]
    assert choose_model(names, "Q8_0") == [] and choose_model(names, names[1]) == names[1:]
