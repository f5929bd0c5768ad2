"""The backward pass against finite differences, for every architecture."""

import numpy as np
import pytest

import families
import support
from ovspec.architectures.registry import build_decoder
from ovspec.calibration.sensitivity import backpropagate
from ovspec.graph import ops
from ovspec.graph.gradients import backward
from ovspec.graph.reference import Reference, Rows

TEXTS = np.random.default_rng(0).integers(3, support.VOCAB - 1, (2, 30)).tolist()


@pytest.mark.parametrize("variant", families.BUILT)
def test_each_ops_gradient_predicts_what_a_small_change_does(variant, tmp_path):
    checkpoint = families.built(families.write_variant(tmp_path, variant))
    model = build_decoder(checkpoint.config, checkpoint.tensors)
    reference, rows, random = Reference(model), Rows.of_texts(TEXTS), np.random.default_rng(0)
    values = dict(
        zip((op.output for op in model.ops), reference.run(rows, [op.output for op in model.ops]), strict=True)
    )
    for op in model.ops:
        if isinstance(op, ops.Embed) or getattr(op, "softcap", None):
            continue
        inputs = [values[value] for value in op.inputs]
        gradient = random.standard_normal(values[op.output].shape, np.float32)
        for index, found in enumerate(backward(op, inputs, gradient, rows, lambda *_: None)):
            # Along the gradient, with noise, so that both a wrong direction and a wrong length show.
            change = found / found.std() + random.standard_normal(found.shape, np.float32)
            change *= 2e-3 * inputs[index].std()
            up, down = (
                reference.apply(op, [*inputs[:index], inputs[index] + step, *inputs[index + 1 :]], rows)
                for step in (change, -change)
            )
            assert (found * change).sum() == pytest.approx(((up - down) * gradient).sum() / 2, rel=0.03), op.output.name

    reached = set()
    backpropagate(model, rows, lambda weight, _, __, gradient: gradient.any() and reached.add(weight))
    wide = {op.weight for op in model.ops_of(ops.Linear) if op.least_bits > 4}
    assert reached >= set(model.matrices()) - wide - {op.table for op in model.ops_of(ops.Embed)} - {
        model.lm_head.weight
    }
