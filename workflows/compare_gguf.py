"""Run GGUF files on the kernels and on llama.cpp, without drafts, and print the table of docs/files.md.

    python workflows/compare_gguf.py MODEL.gguf [MODEL.gguf ...]

It needs llama-cpp-python, compiled for this CPU. The two sides take turns, and llama.cpp counts at the better of
flash attention on and off. Logits are compared with those of the file's dequantised weights, in float32.
"""

import argparse
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from llama_cpp_peer import LlamaCpp, all_logits
from measure_kernels import beside_a_read, passes

from ovspec.api import open_engine
from ovspec.backends.kernels.library import choose_library
from ovspec.backends.kernels.loading import load_decoder
from ovspec.backends.runner import SequenceInput
from ovspec.bench.cases import Case, OvspecCase
from ovspec.bundles.description import read_model
from ovspec.graph.reference import Reference, Rows
from ovspec.loaders.gguf.file import GgufFile
from ovspec.pipelines.engine import EngineCore
from ovspec.sampling.options import DecodingOptions
from ovspec.text.prompt_file import built_in_prompts
from ovspec.text.prompts import encode_prompt

PARTS = ("logits", "speed", "passes")
_ANSWER_TOKENS = 64
_SHORT_PROMPT = 32  # which decoding follows
_LONG_PROMPT = 256  # whose prefill is timed


def encoded_prompts(engine: EngineCore) -> list[list[int]]:
    bundle = engine.bundle
    return [
        encode_prompt(entry.prompt, DecodingOptions(**entry.options), bundle.tokenizer, bundle.config.vocab_size)
        for entry in built_in_prompts()
    ]


def our_logits(engine: EngineCore, text: list[int]) -> np.ndarray:
    runner = engine.runner
    cache = runner.open([], prompt_length=len(text))
    assert cache is not None and runner.reserve(cache, len(text))
    logits = np.array(runner.forward([SequenceInput(cache, text, len(text), wants_logits=True)])[0].logits)
    runner.release(cache)
    return logits


def log_probabilities(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def print_logits(file: Path, engine: EngineCore, count: int) -> None:
    """At each position of the model's own answers."""
    prompts = sorted(encoded_prompts(engine), key=len)[:count]
    answers = OvspecCase("ovspec", engine).run(prompts, _ANSWER_TOKENS, ignore_eos=False).tokens
    texts = [prompt + answer[:-1] for prompt, answer in zip(prompts, answers, strict=True)]
    is_scored = np.concatenate(
        [np.arange(len(text)) >= len(prompt) - 1 for prompt, text in zip(prompts, texts, strict=True)]
    )
    model = read_model(engine.bundle.target)
    assert model is not None
    (exact,) = Reference(model).run(Rows.of_texts(texts), [model.logits])
    wanted = log_probabilities(exact[is_scored])

    sides = {"ovspec": [our_logits(engine, text) for text in texts]}
    for name, flash_attention in (("off", False), ("on", True)):
        sides[f"llama.cpp, flash attention {name}"] = all_logits(str(file), texts, flash_attention)
    print(f"| Against the dequantised model, {len(wanted)} tokens | Mean KL divergence | Same top token |")
    print("|---|---|---|")
    for name, logits in sides.items():
        found = log_probabilities(np.concatenate(logits)[is_scored])
        divergence = (np.exp(wanted) * (wanted - found)).sum(-1).mean()
        print(f"| {name} | {divergence:.6f} | {(found.argmax(-1) == wanted.argmax(-1)).mean():.1%} |")
    print()


def speeds_of(case: Case, text: list[int]) -> tuple[float, float]:
    """Tokens a second, of decoding and of prefill."""
    (arrivals,) = case.run([text[:_SHORT_PROMPT]], _ANSWER_TOKENS, ignore_eos=True).arrivals
    ((first_token,),) = case.run([text[:_LONG_PROMPT]], 1, ignore_eos=True).arrivals
    return (len(arrivals) - 1) / (arrivals[-1] - arrivals[0]), _LONG_PROMPT / first_token


def print_speeds(file: Path, engine: EngineCore, rounds: int) -> None:
    text = [token for prompt in encoded_prompts(engine) for token in prompt] * _LONG_PROMPT
    cases: Sequence[Case] = [
        OvspecCase("ovspec", engine),
        *(LlamaCpp(str(file), frozenset(), flash_attention) for flash_attention in (False, True)),
    ]
    for case in cases:  # so that the weights are in memory
        case.run([text[:1]], 2, ignore_eos=True)
    speeds = np.array([[speeds_of(case, text) for case in cases] for _ in range(rounds)])

    print("| Tokens/s | ovspec | llama.cpp | Median ratio (range) |\n|---|---|---|---|")
    for index, name in enumerate(("Decoding", f"Prefill of {_LONG_PROMPT}")):
        ours, *peers = speeds[:, :, index].T
        theirs = max(peers, key=statistics.median)
        ratios = ours / theirs
        spread = f"{np.median(ratios):.2f}x ({ratios.min():.2f}-{ratios.max():.2f})"
        print(f"| {name} | {np.median(ours):.1f} | {np.median(theirs):.1f} | {spread} |")
    print()


def bytes_for_one_token(file: GgufFile) -> float:
    """Of an embedding it takes one row, unless that is the LM head too. Of the experts it takes some."""
    sizes: dict[str, float] = {name: tensor.total_bytes for name, tensor in file.tensors.items()}
    sizes.pop("per_layer_token_embd.weight", None)
    if "output.weight" in sizes:
        del sizes["token_embd.weight"]
    used, experts = (file.get(f"{file.architecture}.{key}", 1) for key in ("expert_used_count", "expert_count"))
    return sum(size * used / experts if "_exps." in name else size for name, size in sizes.items())


def print_passes(file: Path, engine: EngineCore, weights: np.ndarray) -> None:
    seconds, read_seconds = beside_a_read(passes(engine, "ovspec", (1, 4)), weights)
    one, four = seconds["ovspec", 1], seconds["ovspec", 4]
    limit = read_seconds * bytes_for_one_token(GgufFile(file)) / weights.nbytes
    print(f"One row takes {1000 * one:.1f} ms, at {limit / one:.0%} of the limit. Four take {four / one:.2f}x that.\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS)
    parser.add_argument("--prompts", type=int, default=6, help="of the built-in ones, for the logits")
    parser.add_argument("--rounds", type=int, default=5, help="for the speeds")
    args = parser.parse_args()
    for file in args.files:
        engine = open_engine(file, {"drafter": "none", "kernels": "ovspec"}, one_user=False)
        library = choose_library()
        weights = load_decoder(engine.bundle.target, library).data
        size = weights.nbytes / file.stat().st_size
        print(f"{file.name} with {library.isa}: its packed weights are {size:.3f}x the file.\n")
        if "logits" in args.parts:
            print_logits(file, engine, args.prompts)
        if "speed" in args.parts:
            print_speeds(file, engine, args.rounds)
        if "passes" in args.parts:
            print_passes(file, engine, weights)


if __name__ == "__main__":
    main()
