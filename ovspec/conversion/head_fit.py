"""How a head behaves on its target's own text: how much of it the head predicts, and how large its values get."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ovspec.architectures.dflash import DFlashConfig
from ovspec.architectures.eagle3 import HeadConfig
from ovspec.bundles.manifest import Fp16Scales
from ovspec.conversion.acceptance import Tally
from ovspec.conversion.trial import Sample
from ovspec.graph import ops
from ovspec.graph.reference import Reference, Rows
from ovspec.graph.weights import Weight
from ovspec.loaders.heads.checkpoints import HeadCheckpoint
from ovspec.transforms.fp16_scaling import FP16_MAX, fitting_scale, scales_for_peaks

_DEEPEST_DRAFT = 7
_CHECKED_DEPTH = 3


@dataclass(frozen=True)
class Target:
    """What a head needs of its target."""

    embedding: Weight
    samples: Sequence[Sample]


def tokens_per_pass(head: HeadCheckpoint[HeadConfig], target: Target) -> float:
    model = head.build()
    assert model.head is not None and model.head.target_ids is not None
    reference = Reference(model, {"embedding": target.embedding}, keeps_cache=True)
    drafts = []
    for normed in _unroll(reference, head.config, target.samples, _CHECKED_DEPTH):
        (logits,) = reference.run(None, [model.logits], {model.normed: normed})
        drafts.append(model.head.target_ids[logits.argmax(-1)])
    tally = Tally(_CHECKED_DEPTH)
    start = 0
    for sample in target.samples:
        tally.walk([step[start:].tolist() for step in drafts], sample.tokens, sample.answer_start)
        start += len(sample.features)
    return tally.result().tokens_per_pass


def eagle3_scales(head: HeadCheckpoint[HeadConfig], target: Target) -> Fp16Scales:
    model = head.build()
    sums = model.ops_of(ops.Add)
    streams = {model.streams[0], *(op.output for op in sums)}
    projections = {model.streams[0], *(op.branch for op in sums)}  # that write to the stream
    values: list[float] = []
    lengths: list[float] = []

    def watch(op: ops.Op, output: np.ndarray) -> None:
        if op.output in projections:
            values.append(_peak(output))
        if op.output in streams:
            lengths.append(_longest_row(output))

    reference = Reference(model, {"embedding": target.embedding}, keeps_cache=True, watch=watch)
    list(_unroll(reference, head.config, target.samples, _DEEPEST_DRAFT))
    feature_length = max(_longest_row(sample.features) for sample in target.samples)
    return scales_for_peaks(feature_length, max(values), max(lengths))


def fit_dflash_to_fp16(head: HeadCheckpoint[DFlashConfig], target: Target) -> HeadCheckpoint[DFlashConfig]:
    """With a block at the end of each sample. GPUs keep a norm's sum of squares in f32."""
    model = head.build()
    assert model.head is not None
    hidden = model.head.hidden
    context_peaks: list[float] = []
    stream_peaks: list[float] = []

    def watch(op: ops.Op, output: np.ndarray) -> None:
        if op.output == hidden:
            context_peaks.append(_peak(output))
        elif isinstance(op, ops.Embed | ops.Add | ops.Gate):
            stream_peaks.append(_peak(output))

    reference = Reference(model, {"embedding": target.embedding}, watch=watch)
    for sample in target.samples:
        anchor = len(sample.features) - 1
        block = [sample.tokens[anchor], *[head.config.mask_token_id] * (head.config.block_size - 1)]
        positions = np.arange(anchor + len(block))
        rows = Rows(block, positions, np.ones((len(positions), len(positions)), bool))
        reference.run(rows, [model.normed], {model.head.features: sample.features[:anchor]})
    return head.with_config(
        feature_scale=fitting_scale(max(context_peaks), FP16_MAX),
        stream_scale=fitting_scale(max(stream_peaks), FP16_MAX),
    )


def _unroll(reference: Reference, config: HeadConfig, samples: Sequence[Sample], steps: int) -> Iterator[np.ndarray]:
    """Draft from every position at once, on the true tokens and the head's own states. Yields what the LM head reads.

    At step s, row j predicts token j+2+s. It sees the first step's rows up to j and its own chain, as in drafting.
    """
    model = reference.model
    assert model.head is not None
    first = Rows.of_texts([sample.tokens[1:] for sample in samples])
    visible = first.visible & (first.positions <= first.positions[:, None])
    given = {model.head.features: np.concatenate([sample.features for sample in samples])}
    state = model.normed if config.feed_normed_state else model.streams[-1]
    for step in range(steps):
        # Past a text's end, its last token stands in.
        tokens = [token for sample in samples for token in (sample.tokens + sample.tokens[-1:] * step)[step + 1 :]]
        normed, hidden = reference.run(Rows(tokens, first.positions + step, visible), [model.normed, state], given)
        yield normed
        given = {model.head.hidden: hidden}
        visible = np.concatenate([visible, np.eye(len(visible), dtype=bool)], 1)


def _peak(values: np.ndarray) -> float:
    return float(np.abs(values).max())


def _longest_row(values: np.ndarray) -> float:
    return float(np.linalg.norm(values, axis=-1).max())
