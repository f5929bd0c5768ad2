"""Keeps the head inside FP16's range by running its whole residual stream at a smaller scale.

RMSNorm does not see a scale, once its epsilon is scaled too, so nothing has to be scaled back up.
Powers of two round nothing.
"""

import math

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.bundles.manifest import Fp16Scales
from ovspec.transforms import graph
from ovspec.transforms.move_fc import find_fc

FP16_MAX = 65504.0
_FP16_TINY = 2.0**-24
_HEADROOM = 4.0


def scales_for_peaks(feature_length: float, projection_value: float, stream_length: float) -> Fp16Scales:
    """From the largest values measured. A norm sums squares, so it is a row's length that must fit."""
    longest = math.sqrt(FP16_MAX)
    return Fp16Scales(
        features=fitting_scale(feature_length, longest),
        projection=fitting_scale(projection_value, FP16_MAX),
        stream=fitting_scale(stream_length, longest),
    )


def fitting_scale(peak: float, limit: float) -> float:
    return min(1.0, 2.0 ** math.floor(math.log2(limit / _HEADROOM / max(peak, 1.0))))


def scale_for_fp16(draft: ov.Model, scales: Fp16Scales) -> None:
    """Apply to a head that still has its `fc`, and whose state is already exposed."""
    fc, head, norms = find_fc(draft), graph.lm_head(draft), graph.norms(draft)
    output = graph.final_stream(draft)
    middle, mlp = graph.split_residual(output)
    residual, attention = graph.split_residual(middle.get_source_output())
    stream = {graph.identity(value) for value in (fc.output(0), middle.get_source_output(), output)}
    stream_norms = [norm for norm in norms if graph.identity(norm.source) in stream]
    if len(stream_norms) < 2:
        raise graph.PatternError("the norms on the head's residual stream")

    before_fc = {node.get_instance_id() for node in ov.Model([fc.output(0)], draft.get_parameters()).get_ops()}
    if tap_norms := [norm for norm in norms if norm.result.get_node().get_instance_id() in before_fc]:
        _scale_all_readers(graph.parameter(draft, graph.HIDDEN_IN).output(0), scales.features)
        for norm in tap_norms:
            _scale_epsilon(norm, scales.features)
    for norm in stream_norms:
        _scale_epsilon(norm, scales.stream)
    # Some heads put a normalised value back on the stream, and some have no last norm to undo the scale.
    for port in (residual, graph.result(draft, graph.HIDDEN_OUT).input(0)):
        if graph.identity(port.get_source_output()) not in stream:
            _scale(port, scales.stream)
    if graph.identity(head.input_value(0)) in stream:
        _scale_all_readers(head.output(0), 1 / scales.stream)
    for branch in (attention, mlp):
        if graph.kind(branch.get_source_output()) == "Add":
            _scale(branch.get_source_output().get_node().input(1), scales.stream)  # the bias
    for projection in (fc, graph.projection_of(attention), graph.projection_of(mlp)):
        _scale(projection.input(0), scales.projection)
        _scale_all_readers(projection.output(0), scales.stream / scales.projection)
    draft.validate_nodes_and_infer_types()


def _scale(port: ov.Input, factor: float) -> None:
    if factor != 1:
        graph.rewire(port, lambda value: ops.multiply(value, np.float32(factor)))


def _scale_all_readers(value: ov.Output, factor: float) -> None:
    if factor != 1:
        ports = value.get_target_inputs()
        graph.reroute(ports, ops.multiply(value, np.float32(factor)).output(0))


def _scale_epsilon(norm: graph.Norm, factor: float) -> None:
    # It must not round to 0, or a row of padding would give 0/0.
    epsilon = np.maximum(graph.read_weight(norm.epsilon.get_source_output()) * factor**2, _FP16_TINY)
    norm.epsilon.replace_source_output(ops.constant(np.asarray(epsilon, np.float32)).output(0))
