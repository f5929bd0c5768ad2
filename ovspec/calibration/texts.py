"""The text that weights are fitted to: the user's, or conversations that the model writes itself."""

import heapq
import itertools
import random
from collections.abc import Iterable
from contextlib import suppress

from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.sequence import Sequence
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
_SEED = 0


def write_texts(engine: EngineCore, dataset: list[FilePrompt] | None, tokens: int) -> list[Text]:
    """About so many `tokens`, or all that a short `dataset` has. The same model gives the same texts."""
    longest = min(engine.max_context, _LONGEST_TEXT)
    if dataset is None:
        conversations = Conversations(engine.tokenizer, _SEED, longest, answer=_ANSWER_TOKENS)
        return _run_scripts(engine, (conversations.script() for _ in range(tokens // _SHORT_TEXT)), tokens)

    order = random.Random(_SEED)
    passages = read_passages(dataset, engine.tokenizer, longest)
    spread = heapq.nsmallest(tokens // _SHORT_TEXT, passages, key=lambda _: order.random())
    texts: list[Text] = []
    prompts: list[Text] = []
    for passage in spread:
        if _count(texts) + _count(prompts) < tokens:
            (texts if passage.has_answer else prompts).append(passage.tokens)
    share_of_prompts = len(prompts) / (len(prompts) + len(texts))
    texts = _take(texts, round(tokens * (1 - share_of_prompts)) or tokens)
    return texts + _run_scripts(engine, (_answer(prompt, longest) for prompt in prompts), tokens - _count(texts))


def _answer(prompt: Text, longest: int) -> Script:
    yield Writing(prompt, min(_ANSWER_TOKENS, longest - len(prompt)), temperature=0.0, is_answer=True)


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


def _take(texts: list[Text], tokens: int) -> list[Text]:
    starts = itertools.accumulate(map(len, texts), initial=0)
    return [text for text, start in zip(texts, starts, strict=False) if start < tokens]


def _count(texts: Iterable[Text]) -> int:
    return sum(map(len, texts))
