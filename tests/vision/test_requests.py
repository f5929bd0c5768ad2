"""Images in the engine, the library and the command line."""

import json
import shutil
import threading
import zipfile

import pytest
import torch
from safetensors.torch import load_file, save_file

import ovspec
import seeing
import support
import synthetic
from ovspec import InputError, ModelError
from ovspec.backends.image_encoder import ImageEncoder
from ovspec.errors import InferenceError
from seeing import picture, question

ANSWER = {"max_new_tokens": 6, "logprobs": 0, "temperature": 0, "ignore_eos": True}
RED, BLUE = picture(1, (60, 60)), picture(2, (60, 60))
needs_kernels = pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")


def said(result):
    return [(entry.token_id, entry.logprob) for entry in result.logprobs]


def encoded(loaded):
    return loaded._core.image_encoder.num_encoded


@pytest.fixture(scope="module")
def pipe(source):
    return ovspec.Pipeline(source("idefics3"))


def test_every_way_to_give_a_picture_is_one_picture(pipe, tmp_path):
    RED.save(file := tmp_path / "red.png")
    url = seeing.data_url(RED)
    pipe.clear_cache()
    wanted = pipe.generate(question(RED, "What?"), **ANSWER)
    before = encoded(pipe)
    parts = [{"type": "image", "image": one} for one in (file, str(file), file.read_bytes(), url)]
    parts += [{"type": "image_url", "image_url": {"url": url}}, {"type": "input_image", "image_url": url}]
    for part in parts:
        messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
        assert pipe.generate(messages, **ANSWER).token_ids == wanted.token_ids
    assert encoded(pipe) == before


def test_low_detail_takes_fewer_tokens(pipe, monkeypatch):
    monkeypatch.setattr("ovspec.pipelines.images.LOW_DETAIL_TOKENS", 20)
    part = {"type": "image_url", "image_url": {"url": seeing.data_url(RED), "detail": "low"}}
    assert pipe.encode([{"role": "user", "content": [part]}]).images[0].layout.num_tiles == 1
    assert pipe.encode(question(RED)).images[0].layout.num_tiles == 10


def test_ids_bring_their_images_along_or_are_refused(pipe):
    wanted = pipe.generate(question(RED, "What?"), **ANSWER).token_ids
    ids = pipe.encode(question(RED, "What?"))
    assert pipe.generate(ids, **ANSWER).token_ids == wanted
    with pipe.session(**ANSWER) as session:
        session.prefill(ids)
        assert [session.decode_one().token_id for _ in wanted] == wanted
        session.prefill(pipe.encode(question(BLUE)))
        so_far = session.token_ids
        assert len(so_far.images) == 2 and session.decode_one().token_id == pipe.generate(so_far, **ANSWER).token_ids[0]
    with pytest.raises(InputError, match="and not the image"):
        pipe.generate(list(ids))
    ids.insert(0, 40)
    with pytest.raises(InputError, match="changed around their images"):
        pipe.generate(ids)


def test_a_typed_placeholder_stays_text(pipe):
    typed = "<image><fake_token_around_image><row_1_col_1>"
    special = range(len(seeing.SPECIAL_TOKENS))
    for parts in ([], [RED]):
        plain, with_marks = (pipe.encode(question(*parts, text)) for text in ("x", typed))
        assert [one for one in plain if one in special] == [one for one in with_marks if one in special]
        assert typed in pipe.tokenizer.decode(with_marks)


def test_a_tools_pictures_stay_with_their_results(pipe):
    """Results are sorted into the order of their calls."""
    calls = [{"id": name, "function": {"name": "look", "arguments": {}}} for name in "ab"]
    start = [*support.HELLO, {"role": "assistant", "tool_calls": calls}]
    results = [
        {**question(image)[0], "role": "tool", "tool_call_id": name}
        for name, image in (("a", RED), ("b", picture(3, (90, 9))))
    ]
    in_order, swapped = pipe.encode(start + results), pipe.encode(start + results[::-1])
    assert in_order == swapped and [image.picture.size for image in swapped.images] == [(60, 60), (90, 9)]


def test_refusals(pipe, tiny, source):
    with pytest.raises(InputError, match="at most 64 images"):
        pipe.encode(question(*[b"never opened"] * 65))
    with pytest.raises(ovspec.ContextLengthError, match="max-image-tokens"):
        pipe.generate(question(*[RED] * 4))
    with pytest.raises(InputError, match="only a user's or a tool's"):
        pipe.generate([{**question(RED)[0], "role": "system"}, *support.HELLO])
    with pytest.raises(ModelError, match="llama cannot see images"):
        ovspec.Pipeline(tiny, drafter="none").generate(question(RED))
    with pytest.raises(ModelError, match="cannot see images"):
        ovspec.Pipeline(tiny, max_image_tokens=64)
    with pytest.raises(InputError, match="needs 36 tokens"):
        ovspec.Pipeline(source("gemma3"), max_image_tokens=35)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl"])
def test_max_image_tokens_holds_for_any_shape(source, name):
    family = ovspec.Pipeline(source(name), drafter="none")._core.bundle.vision().family
    for limit in (16, 40, 90):
        for seed in range(40):
            layout = family.layout(*picture(seed).size, limit)
            assert 0 < layout.num_tiles * layout.tile_tokens <= limit


@pytest.mark.parametrize("route", [{}, {"pipeline": "stateful"}], ids=["blocks", "one sequence"])
def test_two_pictures_share_only_what_comes_before_them(source, route):
    pipe = ovspec.Pipeline(source("idefics3"), **route)
    words = "x" * 70
    cold = pipe.generate(question(words, BLUE, "What?"), **ANSWER)
    pipe.clear_cache()
    red = pipe.generate(question(words, RED, "What?"), **ANSWER)
    blue = pipe.generate(question(words, BLUE, "What?"), **ANSWER)
    start = pipe.encode(question(words, BLUE)).images[0].starts[0]
    assert 64 <= blue.stats.cached_prompt_tokens <= start
    assert blue.token_ids == cold.token_ids and said(blue) != said(red)
    assert pipe.generate(question(words, BLUE, "Why?"), **ANSWER).stats.cached_prompt_tokens > start + 100
    assert encoded(pipe) == 3
    pipe.generate(question(words, BLUE, "Why?"), cache_salt="another client", **ANSWER)
    assert encoded(pipe) == 4


@needs_kernels
def test_the_prompt_cache_spares_another_process_the_encoding(source, tmp_path):
    first, second = (ovspec.Pipeline(source("qwen3_vl"), prompt_cache=tmp_path) for _ in range(2))
    wanted = first.generate(question(RED, "What?"), **ANSWER)
    again = second.generate(question(RED, "What?"), **ANSWER)
    assert said(again) == said(wanted) and again.stats.cached_prompt_tokens >= 64 and encoded(second) == 0
    assert second.generate(question(BLUE, "What?"), **ANSWER).stats.cached_prompt_tokens == 0


@needs_kernels
def test_a_request_that_is_preempted_reads_its_image_again(source):
    options = ANSWER | {"max_new_tokens": 60}
    engine = ovspec.Engine(source("qwen3_vl"), cache_tokens=224)
    wanted = [said(engine.add_request(question(image), **options).result()) for image in (RED, BLUE)]
    requests = [engine.add_request(question(image), **options) for image in (RED, BLUE)]
    was_preempted = False
    while engine.has_pending_requests():
        engine.step()
        was_preempted |= any(sequence.num_generated for sequence in engine._core.scheduler.waiting)
    assert was_preempted and [said(request.result()) for request in requests] == wanted
    assert encoded(engine) == 2 and engine.blocks_in_use == 0


def test_others_decode_while_an_image_is_encoded_and_its_failure_is_its_own(source, monkeypatch):
    engine = ovspec.Engine(source("idefics3"))
    assert engine.add_request("Hi", **ANSWER).result() and engine._core.image_encoder is None
    may_go_on = threading.Event()
    infer = ImageEncoder._infer
    monkeypatch.setattr(ImageEncoder, "_infer", lambda *arguments: may_go_on.wait() and infer(*arguments))
    try:
        dropped, looking = (engine.add_request(question(image), **ANSWER) for image in (BLUE, RED))
        assert len(engine.add_request("Hi", **ANSWER).result().token_ids) == 6 and not looking.token_ids
        dropped.cancel()
    finally:
        may_go_on.set()
    assert len(looking.result().token_ids) == 6 and encoded(engine) == 1

    monkeypatch.setattr(ImageEncoder, "_infer", lambda *_: 1 / 0)
    failing, other = engine.add_request(question(BLUE), **ANSWER), engine.add_request("Hi", **ANSWER)
    with pytest.raises(InferenceError, match="vision tower failed"):
        failing.result()
    monkeypatch.undo()
    assert other.result().token_ids and engine.add_request(question(BLUE), **ANSWER).result().token_ids


EMULATED_NPU = pytest.param({"device": "NPU", "emulate_npu": True, "exact": True}, marks=pytest.mark.slow)


@pytest.mark.parametrize("route", [{}, EMULATED_NPU], ids=["CPU", "NPU"])
def test_a_head_drafts_beside_images_and_its_bundle_stands_alone(source, tmp_path, route):
    original = shutil.copytree(source("qwen3_vl"), tmp_path / "original")
    on_the_fly = ovspec.Pipeline(original, drafter="none", **route)
    wanted = on_the_fly.generate(question(RED, "What?"), **ANSWER)
    head = support.write_head(tmp_path / "head")
    bundle = ovspec.convert(on_the_fly.model_path, tmp_path / "bundle", eagle3=head, hidden_layers=[0, 1, 2])
    shutil.rmtree(original)
    engine = ovspec.Engine(bundle, draft_tokens=3, draft_shape="tree", drafter="eagle3", **route)
    earlier = engine.add_request("Hi", **ANSWER)  # on the NPU, the model is loaded again in the middle of this
    engine.step()
    result = engine.add_request(question(RED, "What?"), **ANSWER).result()
    assert result.token_ids == wanted.token_ids and result.stats.drafted > 0
    assert earlier.result().token_ids == on_the_fly.generate("Hi", **ANSWER).token_ids

    weights = bundle / "target" / "ovspec_vision.bin"
    engine.close()
    if not route:
        shutil.copytree(bundle, tmp_path / "damaged")
        (tmp_path / "damaged" / "target" / weights.name).write_bytes(weights.read_bytes()[::-1])
        with pytest.raises(ModelError, match="checksum"):
            ovspec.Pipeline(tmp_path / "damaged", drafter="none").generate(question(RED))


def test_an_adapter_changes_the_tower_too(source, tmp_path):
    module = "model.connector.modality_projection.proj"
    torch.manual_seed(0)
    factors = {"A": torch.randn(2, 128) / 4, "B": torch.randn(64, 2) / 4}
    (adapter := tmp_path / "adapter").mkdir()
    tensors = {f"base_model.model.{module}.lora_{name}.weight": one for name, one in factors.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2}
    (adapter / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    merged = shutil.copytree(source("idefics3"), tmp_path / "merged")
    weights = load_file(source("idefics3") / "model.safetensors")
    weights[f"{module}.weight"] = weights[f"{module}.weight"] + factors["B"] @ factors["A"]
    save_file(weights, merged / "model.safetensors")

    def logprobs(model, **options):
        result = ovspec.Pipeline(model, exact=True, drafter="none", **options).generate(question(RED), **ANSWER)
        return pytest.approx([entry.logprob for entry in result.logprobs], abs=2e-3)

    wanted = logprobs(merged).expected
    assert logprobs(source("idefics3"), lora=adapter) == wanted != logprobs(source("idefics3"))


def test_an_mmproj_file_may_come_after_the_model_was_loaded(tmp_path):
    with zipfile.ZipFile(seeing.GGUF_FILES) as archive:
        pipe = ovspec.Pipeline(archive.extract("gemma3-F16.gguf", tmp_path), drafter="none")
        with pytest.raises(ModelError, match="no mmproj file"):
            pipe.generate(question(RED))
        archive.extract("mmproj-idefics3-F16.gguf", tmp_path)
        with pytest.raises(ModelError, match="belongs to another model"):
            pipe.generate(question(RED))
        archive.extract("mmproj-gemma3-F16.gguf", tmp_path)
    found = pipe.generate(question(RED), **ANSWER)
    assert said(found) == said(
        ovspec.Pipeline(tmp_path / "gemma3-F16.gguf", drafter="none").generate(question(RED), **ANSWER)
    )


def test_the_command_line(pipe, source, tmp_path):
    RED.save(red := tmp_path / "a red.png")
    BLUE.save(blue := tmp_path / "blue.png")
    options = ["-m", source("idefics3"), "--max-new-tokens", 6, "--temperature", 0]
    wanted = pipe.generate(question(RED, BLUE, "What?"), max_new_tokens=6)
    done = support.run_command("generate", *options, "--image", red, "--image", blue, "--json", "What?")
    assert json.loads(done.stdout)["token_ids"] == wanted.token_ids
    done = support.run_command("chat", *options, stdin=f'/image none.png\n/image "{red}"\n/image {blue}\nWhat?\n')
    assert "Cannot read none.png" in done.stderr and f"{len(wanted.token_ids)} tokens" in done.stderr
    assert "".join(filter(str.isalnum, wanted.text)) in "".join(filter(str.isalnum, done.stdout))
