"""Deep and long schemas, regexes and grammars. It runs as a process of its own, since a stack overflow would end it."""

import json
import random
import sys
import threading
from pathlib import Path

import numpy as np

from ovspec import InputError
from ovspec.sampling.grammar import Grammars
from ovspec.sampling.options import DecodingOptions
from ovspec.text.tokenizer import Tokenizer

LINKS = [
    lambda to: {"items": to},
    lambda to: {"anyOf": [to, {"type": "null"}]},
    lambda to: {"allOf": [to]},
    lambda to: {"type": "object", "properties": {"a": to}, "required": ["a"]},
    lambda to: to,
]
BRACKETS = [("(", ")"), ("(", ")*"), ("(", ")?"), ("(", ")+")]


def schema(chance, size):
    link, is_anchored = chance.choice(LINKS), chance.random() < 0.3
    name = (lambda i: f"#d{i}") if is_anchored else (lambda i: f"#/$defs/d{i}")
    links = [link({"$ref": name(i + 1)}) for i in range(size)] + [{"type": "null"}]
    links = [entry | {"$anchor": f"d{i}"} if is_anchored else entry for i, entry in enumerate(links)]
    return {"$ref": name(0), "$defs": {f"d{i}": entry for i, entry in enumerate(links)}}


def regex(chance, size):
    opening, closing = chance.choice(BRACKETS)
    shapes = [opening * size + "a" + closing * size, "a?" * size, "(a|b)" * size, "a" + "{1,2}" * size, "a*b*" * size]
    return chance.choice(
        [*shapes, "|".join("a" * (i % 50) + str(i) for i in range(size)), "[^" * size + "a" + "]" * size]
    )


def lark(chance, size):
    opening, closing = chance.choice(BRACKETS)
    name, tail = chance.choice(["r", "T"]), chance.choice(["", ' "a"', ' | "a"', "?"])
    rules = "".join(f"{name}{i}: {name}{i + 1}{tail}\n" for i in range(size))
    return chance.choice(
        [
            f'start: {name}0\n{rules}{name}{size}: "a"',
            "start: " + opening * size + '"a"' + closing * size,
            "start: " + '"a"? ' * size,
            "start: T\nT: " + '"a"? ' * size,
            "start: %json " + json.dumps(schema(chance, size)),
            f"start: /{regex(chance, size)}/",
        ]
    )


def fuzz(rounds):
    chance, grammars = random.Random(0), Grammars(Tokenizer(Path(sys.argv[1])), 400)
    for _ in range(rounds):
        kind, make = chance.choice([("json_schema", schema), ("regex", regex), ("grammar", lark)])
        size = chance.choice([3, 60, 95, 190, 1100, 4000, 30000])
        constraint = make(chance, size)
        print(kind, size, repr(str(constraint)[:90]), end=" ", flush=True)
        try:
            guide = grammars.start(DecodingOptions(**{kind: constraint}), [])
            for _ in range(4):
                guide.forced()
                guide.advance(int(np.flatnonzero(guide.allowed())[-1]))
            print("taken")
        except InputError:
            print("refused")


if __name__ == "__main__":
    failures = []
    threading.excepthook = failures.append
    threading.stack_size(2**20)  # as on Windows
    thread = threading.Thread(target=fuzz, args=[int(sys.argv[2]) if sys.argv[2:] else 45])
    thread.start()
    thread.join()
    assert not failures, failures
