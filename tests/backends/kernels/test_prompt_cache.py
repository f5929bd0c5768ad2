"""The prompt cache on disk. A new engine stands for a new process."""

import os
import random

import pytest

import families
import ovspec
import support
import synthetic
from ovspec.backends.prompt_cache import FOLDER

pytestmark = pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")

PROMPT = random.Random(0).choices(range(3, support.VOCAB - 1), k=330)
BLOCKS = len(PROMPT) // 32


@pytest.fixture(scope="module")
def with_head(zoo, tmp_path_factory):
    return ovspec.convert(zoo.target("llama", "int8"), tmp_path_factory.mktemp("head") / "bundle", eagle3=zoo.head())


def run(bundle, folder=None, prompt=PROMPT, request=None, **options):
    """The logits that its tokens were picked from, and its stats."""
    rows = []

    def record(_, logits):
        rows.append(logits.tobytes())
        return logits

    engine = ovspec.Engine(bundle, prompt_cache=folder, draft_tokens=3, **options)
    request = {"max_new_tokens": 6, "logit_processors": [record], "ignore_eos": True} | (request or {})
    return rows, engine.add_request(prompt, **request).result().stats


def files(folder):
    return sorted((folder / FOLDER).iterdir(), key=lambda file: file.stat().st_mtime_ns)


@pytest.mark.parametrize("variant", ["gemma3", "mistral", "lfm2", "qwen3.5"])
def test_windows_and_recurrent_states_come_back_with_the_same_bits(variant, tmp_path, monkeypatch):
    monkeypatch.setattr("ovspec.backends.kernels.recurrent._STATE_SPACING", 256)
    bundle = ovspec.convert(families.write_variant(tmp_path / "source", variant), tmp_path / "bundle")
    run(bundle, tmp_path)
    for prompt, cached in ((PROMPT, 320), ([*PROMPT[:300], 5, 6], 288)):
        rows, stats = run(bundle, tmp_path, prompt)
        assert stats.cached_prompt_tokens == cached and rows == run(bundle, None, prompt)[0]


def test_a_heads_blocks_and_its_features_come_back_too(with_head, tmp_path):
    cold_rows, cold = run(with_head, tmp_path, drafter="eagle3")
    assert len(files(tmp_path)) == 2 * BLOCKS
    rows, stats = run(with_head, tmp_path, drafter="eagle3")
    assert rows == cold_rows and stats.cached_prompt_tokens == 320
    assert (stats.drafted, stats.accepted) == (cold.drafted, cold.accepted)
    if os.name == "posix":
        assert not any(path.stat().st_mode & 0o077 for path in [tmp_path / FOLDER, *files(tmp_path)])


def test_another_scope_or_cache_type_finds_nothing(with_head, tmp_path):
    run(with_head, tmp_path, request={"cache_salt": "mine"})
    assert run(with_head, tmp_path, request={"cache_salt": "yours"})[1].cached_prompt_tokens == 0
    assert run(with_head, tmp_path, request={"cache_salt": "mine"}, kv_cache="int8")[1].cached_prompt_tokens == 0


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:99] + b"?!" + data[101:], lambda _: b""])
def test_a_damaged_block_is_a_miss_and_is_written_again(with_head, tmp_path, damage):
    cold_rows, _ = run(with_head, tmp_path, drafter="none")
    for file in files(tmp_path):
        file.write_bytes(damage(file.read_bytes()))
    for cached in (0, 320):
        rows, stats = run(with_head, tmp_path, drafter="none")
        assert rows == cold_rows and stats.cached_prompt_tokens == cached


def test_it_stays_within_its_limit_and_deletes_nothing_else(with_head, tmp_path):
    (tmp_path / "notes.txt").write_text("mine", encoding="utf-8")
    run(with_head, tmp_path, drafter="none")
    limit = 15 * files(tmp_path)[0].stat().st_size
    run(with_head, tmp_path, PROMPT[::-1], drafter="none", prompt_cache_gb=limit / 1e9)
    assert sum(file.stat().st_size for file in files(tmp_path)) <= limit and (tmp_path / "notes.txt").exists()
    assert run(with_head, tmp_path, PROMPT[::-1], drafter="none")[1].cached_prompt_tokens == 320


def test_where_it_cannot_work_it_is_refused(with_head, tiny, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ovspec.InputError, match="Cannot keep a prompt cache"):
        run(with_head, tmp_path / "file")
    with pytest.raises(ovspec.InputError, match="on ovspec's kernels"):
        run(with_head, tmp_path, exact=True)
    with pytest.raises(ovspec.DeviceError, match="not int8 or int4"):
        run(tiny, tmp_path)
