"""Keeps a schema, regex or grammar from overflowing the stack in llguidance, which would end the whole process."""

import re
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from ovspec.chat.tools.references import DEFINITIONS

MAX_CHARACTERS = 256_000
MAX_DEPTH = 200  # of objects and lists through every $ref, of rules within rules, or of brackets
MAX_PROPERTIES = 1000  # optional ones, in one object of an answer. The parser's work grows with their square
NO_FORCING = '%llguidance {"no_forcing": true}'
# The stack is for what the depth check cannot see, such as a schema inside a Lark grammar. Only the part in use takes
# memory, but all of it counts against `ulimit` and Windows's commit limit. So a short grammar gets a small one.
_LEAST_STACK_MB = 16
_MOST_STACK_MB = 200
_CHARACTERS_PER_STACK_MB = 300
_STACKS_AT_ONCE = 2  # so that one slow grammar holds up no other

_LARK_RULE = re.compile(r"^[ \t]*[?!]?([\w-]+)[^\n:]{0,200}:", re.MULTILINE)
_LARK_LITERAL = re.compile(r'"(?:[^"\\\n]|\\.)*"?')

_Result = TypeVar("_Result")
_stack_size_lock = threading.Lock()
_stacks = threading.BoundedSemaphore(_STACKS_AT_ONCE)


def check_size(text: str) -> None:
    """These checks raise `ValueError`, with a message that goes on from "The grammar cannot be used:"."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it has {len(text)} characters, and the limit is {MAX_CHARACTERS}.")


def check_schema_depth(schema: dict[str, Any]) -> None:
    """Of a schema with plain references."""
    nodes: dict[Hashable, Any] = {id(schema): schema}

    def children(key: Hashable) -> Iterable[Hashable]:
        node = nodes[key]
        values = node
        if isinstance(node, dict):
            reference = str(node.get("$ref")).removeprefix(DEFINITIONS)
            values = [*node.values(), schema.get("$defs", {}).get(reference)]
        found = {id(value): value for value in values if isinstance(value, dict | list)}
        nodes.update(found.items())
        return found

    _check_depth(id(schema), children)


def lark_rules(grammar: str) -> dict[str, str]:
    """The bodies of its rules and terminals, by name."""
    _, *parts = _LARK_RULE.split(grammar)
    return dict(zip(parts[0::2], parts[1::2], strict=True))


def check_lark_depth(grammar: str) -> None:
    bare = _LARK_LITERAL.sub('""', grammar)
    bodies = lark_rules(bare)
    _check_depth("start", lambda rule: bodies.keys() & re.findall(r"[\w-]+", bodies.get(str(rule), "")))
    depth = 0
    for bracket in re.findall(r"\\.|[][(){}]", bare):
        depth = depth + 1 if bracket in "([{" else max(depth - (bracket in ")]}"), 0)
        if depth > MAX_DEPTH:
            raise _too_deep()


def _check_depth(root: Hashable, children: Callable[[Hashable], Iterable[Hashable]]) -> None:
    heights: dict[Hashable, int] = {}

    def visit(node: Hashable, depth: int) -> int:
        if node not in heights and depth <= MAX_DEPTH:
            heights[node] = 0  # so that recursion back to it ends here
            for child in children(node):
                heights[node] = max(heights[node], 1 + visit(child, depth + 1))
        if depth + heights.get(node, 0) > MAX_DEPTH:
            raise _too_deep()
        return heights[node]

    visit(root, 1)


def _too_deep() -> ValueError:
    return ValueError(f"with its references followed, it is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def on_a_deep_stack(work: Callable[[], _Result], num_characters: int) -> _Result:
    """`num_characters` is the length of all that `work` parses."""
    megabytes = min(_LEAST_STACK_MB + num_characters // _CHARACTERS_PER_STACK_MB, _MOST_STACK_MB)
    with _stacks, ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:  # the size is the process's, for whichever thread starts next
            usual = threading.stack_size(megabytes * 2**20)
            try:
                result = thread.submit(work)
            finally:
                threading.stack_size(usual)
        return result.result()
