"""Has the target write conversations through the batching engine, which yields their features in the same pass."""

import time
from collections.abc import Callable

from ovspec.errors import InputError
from ovspec.pipelines.engine import EngineCore
from ovspec.pipelines.sequence import Sequence
from ovspec.text.conversations import Conversations, Script, Writing
from ovspec.training.shards import Shards

_AT_ONCE = 48
_SHARD_SECONDS, _SHARD_BYTES = 60, 250_000_000
_FEWEST_CONVERSATIONS, _SHORTEST_CUT_ANSWER = 8, 16
_STORED_FEATURE_BYTES = 2
_GIVE_UP_AFTER = 2000  # answers that were all repeats, or too short to use


def write_conversations(
    engine: EngineCore,
    scripts: Conversations,
    shards: Shards,
    seconds: float,
    budget: float,
    report: Callable[[float], None],
) -> None:
    """Until `seconds` in all have been spent, or the features take `budget` bytes. `report` gets the share done."""
    active: dict[Sequence, tuple[Script, Writing]] = {}
    started = time.monotonic() - shards.seconds
    answers = 0

    def submit(script: Script, writing: Writing) -> None:
        sequence = engine.add(writing.prompt, max_new_tokens=writing.limit, temperature=writing.temperature)
        sequence.wants_features = writing.is_answer
        active[sequence] = script, writing

    def keep(sequence: Sequence, writing: Writing) -> None:
        features = sequence.features
        if features is not None and shards.size + features.size * _STORED_FEATURE_BYTES <= budget:
            shards.add(sequence.tokens, sequence.prompt_length, writing.temperature == 0, features)

    def share_done() -> float:
        # The last tenth of the budget is for the answers that are under way.
        return max((time.monotonic() - started) / seconds, shards.size / budget / 0.9)

    while share_done() < 1 or len(shards.conversations) < _FEWEST_CONVERSATIONS:
        if answers > _GIVE_UP_AFTER and len(shards.conversations) < _FEWEST_CONVERSATIONS:
            raise InputError("The model wrote too little to train on. Give longer --prompts, or a larger --disk-gb.")
        while len(active) < _AT_ONCE:
            script = scripts.script()
            submit(script, next(script))
        engine.step()
        for sequence in [sequence for sequence in active if sequence.finish_reason]:
            script, writing = active.pop(sequence)
            keep(sequence, writing)
            answers += writing.is_answer
            try:
                submit(script, script.send(engine.result(sequence).token_ids))
            except StopIteration:
                continue
        spent = time.monotonic() - started
        if spent - shards.seconds > _SHARD_SECONDS or shards.unsaved_bytes > _SHARD_BYTES:
            shards.save(spent)
        report(min(share_done(), 1.0))
    for sequence, (_, writing) in active.items():
        if writing.is_answer and sequence.num_generated >= _SHORTEST_CUT_ANSWER:
            sequence.max_new_tokens = sequence.num_generated + 1
        else:
            engine.cancel(sequence)
    while engine.has_work:
        engine.step()
    for sequence, (_, writing) in active.items():
        keep(sequence, writing)
    shards.save(time.monotonic() - started)
