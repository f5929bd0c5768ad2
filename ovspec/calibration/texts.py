"""The text that weights are fitted to: the user's, or conversations that the model writes itself."""

import heapq
import itertools
import random
from collections.abc import Iterable
from contextlib import suppress

from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.sequence import Sequence
from ovspec.text import openings
from ovspec.text.conversations import Conversations, Script, Writing
from ovspec.text.passages import read_passages
from ovspec.text.prompt_file import FilePrompt
from ovspec.utils import progress

Text = list[int]

_LONGEST_TEXT = 512
_AT_ONCE = 16  # as many rows as are nearly free

_ANSWER_TOKENS = 160
_USUAL_TEXT = 200  # tokens, to judge how many more texts to start
_SHORT_TEXT = 16
_PLAIN_TOKENS = 32
_PLAIN_TEMPERATURE = 0.9
_SEED = 0


def write_texts(engine: EngineCore, dataset: list[FilePrompt] | None, tokens: int) -> list[Text]:
    """About so many `tokens`, or all that a short `dataset` has. The same model gives the same texts."""
    longest = min(engine.max_context, _LONGEST_TEXT)
    conversations = Conversations(engine.tokenizer, _SEED, longest, answer=_ANSWER_TOKENS)
    scripts = (conversations.script() for _ in range(tokens // _SHORT_TEXT))
    if dataset is None:
        # These come first, among the tokens whose effect is measured: every later token attends to a text's first.
        starts = (engine.tokenizer.encode(opening)[: longest // 2] for opening in openings.PLAIN)
        continued = (_answer(start, longest, _PLAIN_TOKENS, _PLAIN_TEMPERATURE) for start in starts)
        plain = _run_scripts(engine, continued, tokens // 2)
        return plain + _run_scripts(engine, scripts, tokens - _count(plain))
    # A dataset of plain text lacks the start of a chat, whose tokens matter most. So one conversation comes first.
    return _run_scripts(engine, scripts, 1) + _from_dataset(engine, dataset, longest, tokens)


def _from_dataset(engine: EngineCore, dataset: list[FilePrompt], longest: int, tokens: int) -> list[Text]:
    """Passages from all over it. The model answers those that are prompts."""
    order = random.Random(_SEED)
    passages = read_passages(dataset, engine.tokenizer, longest)
    spread = heapq.nsmallest(tokens // _SHORT_TEXT, passages, key=lambda _: order.random())
    chosen = []
    room = tokens
    for passage in spread:
        if room > 0:
            chosen.append(passage)
            room -= len(passage.tokens) + (0 if passage.has_answer else _ANSWER_TOKENS)
    texts = [passage.tokens for passage in chosen if passage.has_answer]
    answers = (_answer(passage.tokens, longest) for passage in chosen if not passage.has_answer)
    return texts + _run_scripts(engine, answers, tokens)


def _answer(prompt: Text, longest: int, limit: int = _ANSWER_TOKENS, temperature: float = 0.0) -> Script:
    yield Writing(prompt, min(limit, longest - len(prompt)), temperature=temperature, is_answer=True)


def _run_scripts(engine: EngineCore, scripts: Iterable[Script], tokens: int) -> list[Text]:
    unstarted = iter(scripts)
    seeds = itertools.count()
    active: dict[Sequence, tuple[Script, Writing]] = {}
    texts: dict[Script, Text] = {}  # a conversation's later answer holds its earlier ones

    def submit(script: Script, writing: Writing) -> None:
        options = {"max_new_tokens": writing.limit, "temperature": writing.temperature, "seed": next(seeds)}
        active[engine.add(writing.prompt, **options)] = script, writing

    while (written := _count(texts.values())) < tokens:
        progress.report(written / tokens)
        wanted = min(_AT_ONCE, (tokens - written) // _USUAL_TEXT + 1)
        for script in itertools.islice(unstarted, max(wanted - len(active), 0)):
            submit(script, next(script))
        if not active:
            break
        engine.step()
        for sequence in [sequence for sequence in active if sequence.finish_reason]:
            script, writing = active.pop(sequence)
            if writing.is_answer:
                texts[script] = sequence.tokens
            with suppress(StopIteration):
                submit(script, script.send(engine.result(sequence).token_ids))
    return list(texts.values())


def _count(texts: Iterable[Text]) -> int:
    return sum(map(len, texts))
