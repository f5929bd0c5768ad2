"""Measure how far the kernels' logits are from `--exact`, after short prompts and after long ones.

    python workflows/measure_accuracy.py --prompts PROMPTS.jsonl [-m MODEL]

A long prompt is the file's prompts one after another, with a number planted near its start, which it then asks for.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import numpy as np

import ovspec

_SHORT_PROMPTS = 12
_NEW_TOKENS = 64
_FACT = "Remember this: the code of the green door is {}.\n\n"
_QUESTION = "\n\nWhat is the code of the green door?\nThe code of the green door is"


def answer(engine: ovspec.Engine, prompt: Any, forced: list[int] | None = None) -> tuple[list[int], np.ndarray]:
    """Its tokens, which may be forced, and the log-probabilities that each was picked from."""
    rows: list[np.ndarray] = []

    def record(_: object, logits: np.ndarray) -> np.ndarray:
        rows.append(logits - np.logaddexp.reduce(logits.astype(np.float64)))
        return logits if forced is None else (np.arange(len(logits)) == forced[len(rows) - 1]).astype(np.float32)

    request = engine.add_request(prompt, max_new_tokens=_NEW_TOKENS, ignore_eos=True, logit_processors=[record])
    return request.result().token_ids, np.array(rows)


def long_prompt(engine: ovspec.Engine, texts: list[str], length: int, seed: int) -> tuple[list[int], str]:
    """And the number that it holds."""
    rng = random.Random(seed)
    code = str(rng.randrange(1000, 10_000))
    tokens = engine.tokenizer.encode(_FACT.format(code) + "\n\n".join(rng.sample(texts, len(texts))))
    question = engine.tokenizer.encode(_QUESTION)
    return tokens[: length - len(question)] + question, code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-m", "--model", help="default: the starter")
    parser.add_argument("--prompts", type=Path, required=True, help="JSON Lines, each with a `prompt`")
    parser.add_argument("--length", type=int, default=7000)
    parser.add_argument("--long-prompts", type=int, default=3)
    args = parser.parse_args()
    texts = [json.loads(line)["prompt"] for line in args.prompts.read_text(encoding="utf-8").splitlines()]
    exact = ovspec.Engine(args.model, drafter="none", exact=True)
    engines = {kind: ovspec.Engine(args.model, drafter="none", kv_cache=kind) for kind in ("auto", "int8")}
    cases: dict[str, list[tuple[Any, str | None]]] = {
        "Short": [(text, None) for text in sorted(texts, key=len)[:_SHORT_PROMPTS]],
        f"{args.length} tokens": [long_prompt(exact, texts, args.length, seed) for seed in range(args.long_prompts)],
    }

    print("| Prompts | `--kv-cache` | Mean KL divergence | Same top token | Numbers found (`--exact`) |")
    print("|---|---|---|---|---|")
    for name, prompts in cases.items():
        answers = [answer(exact, prompt) for prompt, _ in prompts]
        wanted = np.array([rows for _, rows in answers])
        for kind, engine in engines.items():
            found = np.array([answer(engine, one, own)[1] for (one, _), (own, _) in zip(prompts, answers, strict=True)])
            divergence = (np.exp(wanted) * (wanted - found)).sum(-1).mean()
            agreement = (found.argmax(-1) == wanted.argmax(-1)).mean()
            ours, theirs = (count_found(one, prompts) for one in (engine, exact))
            print(f"| {name} | {kind} | {divergence:.5f} | {agreement:.1%} | {ours} ({theirs}) |", flush=True)


def count_found(engine: ovspec.Engine, prompts: Any) -> int:
    asked = [(prompt, code) for prompt, code in prompts if code]
    return sum(code in engine.add_request(prompt, max_new_tokens=8).result().text for prompt, code in asked)


if __name__ == "__main__":
    main()
