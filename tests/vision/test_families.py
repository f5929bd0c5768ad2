"""Each family against what transformers gave, on every route."""

import shutil
import zipfile

import numpy as np
import pytest

import ovspec
import seeing
import support
import synthetic
from ovspec.bundles.bundle import Bundle
from ovspec.pipelines.processor import Processor
from ovspec.sampling.options import DecodingOptions
from ovspec.utils.logit_error import logit_error

ANSWER = {"max_new_tokens": seeing.ANSWER_LENGTH, "logprobs": 0, "temperature": 0}
# One of each way in which a decoder takes images. The others add a family's tower, and no more.
WIRINGS = ("qwen3_vl", "qwen3_5", "gemma3", "gemma4-large")
needs_kernels = pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")


def logprobs(result):
    return [entry.logprob for entry in result.logprobs]


def logits_along(engine, question, answer):
    rows = []

    def force(tokens, logits):
        rows.append(logits.copy())
        logits[answer[len(rows) - 1]] += 100
        return logits

    engine.add_request(question, max_new_tokens=len(answer), max_draft_tokens=0, logit_processors=[force]).result()
    return np.array(rows)


def names_of(tokenizer, token_ids):
    names = {token: name for name, token in tokenizer.vocabulary().items()}
    return seeing.in_short(names[token] for token in token_ids)


@pytest.mark.parametrize("name", seeing.PROCESSORS)
def test_pixels_and_tokens_are_transformers(source, name):
    bundle = Bundle.described_by(source(name))
    processor = Processor(bundle, 512, 512, takes_drafts=False)
    for seed, wanted in enumerate(seeing.recording()[name]["processed"]):
        prompt = processor.encode(seeing.question(seeing.picture(seed), "What?"), DecodingOptions())
        assert names_of(bundle.tokenizer, prompt) == wanted["tokens"]
        (image,) = prompt.images
        tiles = np.array(list(bundle.vision().family.tiles(image.picture.pixels(), image.layout)))
        assert list(tiles.shape) == wanted["shape"]
        assert seeing.fingerprint(tiles) == pytest.approx(wanted["pixels"], abs=2e-3)  # one level is twice that


@pytest.mark.parametrize(
    ("name", "route"),
    [
        *((name, "paged") for name in seeing.MODELS),
        *((name, route) for name in WIRINGS for route in ("stateful", "npu")),
    ],
)
def test_the_answer_is_transformers(floats, name, route):
    wanted = seeing.recording()[name]["answer"]
    question = seeing.two_pictures(wanted["seed"])
    rolls_back = (name, route) != ("qwen3_5", "stateful")
    options = support.RUNNERS[route] | ({"draft_tokens": 3} if rolls_back else {})
    with ovspec.Engine(floats(name), exact=True, max_image_tokens=70 if "gemma" in name else 999, **options) as engine:
        request = engine.add_request(question, **ANSWER)
        assert names_of(engine.tokenizer, request.prompt_token_ids) == wanted["prompt"]
        result = request.result()
        assert result.token_ids == wanted["tokens"]
        assert logprobs(result) == pytest.approx(wanted["logprobs"], abs=2e-3)
        if rolls_back:  # and from the cache, with a drafter that is right twice and then wrong
            again = support.drive(
                engine, engine.add_request(question, **ANSWER), support.scripted(result.token_ids, 3, 2)
            )
            assert again.stats.accepted > 0 and again.stats.cached_prompt_tokens > 0
            assert logprobs(again) == pytest.approx(wanted["logprobs"], abs=2e-3)


@needs_kernels
@pytest.mark.parametrize("name", (*WIRINGS, "gemma4"))
def test_the_kernels_give_the_same_bits_however_an_image_is_read(source, name):
    recorded = seeing.recording()[name]["answer"]
    question = seeing.two_pictures(recorded["seed"])
    other = seeing.two_pictures(recorded["seed"] + 1)
    engine = ovspec.Engine(source(name), kernels="ovspec", draft_tokens=7, draft_shape="tree", cache_tokens=512)
    options = ANSWER | {"max_draft_tokens": 0}
    plain = engine.add_request(question, **options).result()
    others = engine.add_request(other, **options).result()
    assert logprobs(others) != logprobs(plain)
    exact = ovspec.Engine(source(name), exact=True, drafter="none")  # the same weights on OpenVINO
    assert logit_error(*(logits_along(one, question, recorded["tokens"]) for one in (engine, exact))) < 0.05

    for budget in (288, 23):  # in chunks that end inside the images, and with more requests than there is room for
        engine.clear_cache()
        engine._core.scheduler.token_budget = budget
        beside = [engine.add_request(other, **ANSWER), engine.add_request([40, 41], max_new_tokens=30)]
        trees = support.drive(
            engine, engine.add_request(question, **ANSWER), support.scripted_trees(plain.token_ids, 0)
        )
        assert logprobs(trees) == logprobs(plain) and trees.stats.accepted > 0
        assert logprobs(beside[0].result()) == logprobs(others)
        beside[1].cancel()
    cached = engine.add_request(question, **ANSWER).result()
    assert logprobs(cached) == logprobs(plain) and cached.stats.cached_prompt_tokens > 0


@pytest.mark.parametrize("name", seeing.MODELS)
def test_a_gguf_file_with_its_mmproj_answers_as_its_original(floats, tmp_path, name):
    """llama.cpp's converter wrote them. Each lies beside the other models' files."""
    with zipfile.ZipFile(seeing.GGUF_FILES) as archive:
        archive.extractall(tmp_path)
    options = {"exact": True, "drafter": "none", "max_image_tokens": 70 if "gemma" in name else 64}
    question = seeing.question(seeing.picture(0, (400, 260)), "What?")
    wanted = ovspec.Pipeline(floats(name), **options).generate(question, **ANSWER)
    found = ovspec.Pipeline(tmp_path / f"{name}-F16.gguf", weight_format="fp32", **options).generate(question, **ANSWER)
    assert (found.prompt_tokens, found.token_ids) == (wanted.prompt_tokens, wanted.token_ids)
    assert logprobs(found) == pytest.approx(logprobs(wanted), abs=2e-3)


@pytest.mark.parametrize("name", ["idefics3", *WIRINGS])
def test_a_ready_made_export_answers_as_its_original(tmp_path, name):
    """optimum-intel wrote it. Its decoder is loaded again at the first image."""
    original = seeing.write_checkpoint(tmp_path / "original", seeing.exportable(name))
    export = shutil.copytree(original, tmp_path / "export", ignore=shutil.ignore_patterns("*.safetensors"))
    with zipfile.ZipFile(seeing.export_of(name)) as archive:
        archive.extractall(export)
    options = {"exact": True, "drafter": "none"}
    engines = [ovspec.Engine(original, weight_format="fp32", **options), ovspec.Engine(export, **options)]
    wanted, found = (logits_along(engine, seeing.two_pictures(0), range(50, 54)) for engine in engines)
    assert np.abs(found - wanted).max() < 1e-3
