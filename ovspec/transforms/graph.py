"""What the passes share: finding parts of a decoder by structure, and rewiring them."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from ovspec.errors import ModelError

# The NPU plugin knows these two by name.
HIDDEN_IN, HIDDEN_OUT = "hidden_states", "last_hidden_state"

ATTENTION = ("ScaledDotProductAttention", "PagedAttentionExtension")
MASK_INPUT = 3  # of ScaledDotProductAttention
_DECOMPRESSION = frozenset({"Convert", "Add", "Subtract", "Multiply", "Reshape", "Transpose"})


class PatternError(ModelError):
    def __init__(self, missing: str) -> None:
        super().__init__(
            f"Cannot find {missing} in the model's graph, which these options need. "
            "The table of model families in docs/models.md says what each can do."
        )


class Norm(NamedTuple):
    source: ov.Output
    epsilon: ov.Input
    result: ov.Output


def kind(value: ov.Output) -> str:
    return value.get_node().get_type_name()


def identity(value: ov.Output) -> tuple[int, int]:
    return value.get_node().get_instance_id(), value.get_index()


def sources(value: ov.Output) -> list[ov.Output]:
    return value.get_node().input_values()


def readers(value: ov.Output) -> list[ov.Node]:
    return [port.get_node() for port in value.get_target_inputs() if port.get_node().get_type_name() != "ShapeOf"]


def nodes_of(model: ov.Model, *kinds: str) -> list[ov.Node]:
    return [node for node in model.get_ordered_ops() if node.get_type_name() in kinds]


def width(value: ov.Output) -> int:
    return value.get_partial_shape()[-1].get_length()


def before_converts(value: ov.Output) -> ov.Output:
    while kind(value) == "Convert":
        value = sources(value)[0]
    return value


def is_weight(value: ov.Output) -> bool:
    """A constant, or the decompression of one."""
    return kind(value) == "Constant" or (kind(value) in _DECOMPRESSION and all(map(is_weight, sources(value))))


def is_projection(value: ov.Output) -> bool:
    return kind(value) == "MatMul" and is_weight(sources(value)[1])


def projection_behind(value: ov.Output) -> ov.Node | None:
    """The weight MatMul that gives `value`, looking through a bias, a constant factor or a soft cap."""
    while kind(value) in ("Add", "Multiply", "Divide", "Tanh", "Convert") and all(map(is_weight, sources(value)[1:])):
        value = sources(value)[0]
    return value.get_node() if is_projection(value) else None


def projection_of(port: ov.Input) -> ov.Node:
    if (node := projection_behind(port.get_source_output())) is None:
        raise PatternError(f"the projection before {port.get_node().get_friendly_name()}")
    return node


def parameter(model: ov.Model, name: str) -> ov.op.Parameter:
    for candidate in model.get_parameters():
        if name in candidate.output(0).get_names():
            return candidate
    raise PatternError(f"the input {name!r}")


def result(model: ov.Model, name: str) -> ov.op.Result:
    for candidate in model.get_results():
        if name in candidate.output(0).get_names():
            return candidate
    raise PatternError(f"the output {name!r}")


def has_input(model: ov.Model, name: str) -> bool:
    return any(name in port.get_names() for port in model.inputs)


def has_output(model: ov.Model, name: str) -> bool:
    return any(name in port.get_names() for port in model.outputs)


def lm_head(model: ov.Model) -> ov.Node:
    return projection_of(result(model, "logits").input(0))


def lm_head_weights(model: ov.Model) -> np.ndarray:
    """With any constant factor on the logits, such as Granite's."""
    weights = read_weight(lm_head(model).input_value(1))
    value = result(model, "logits").input_value(0)
    while kind(value) != "MatMul":
        if kind(value) in ("Multiply", "Divide"):
            factor = float(read_weight(sources(value)[1]).ravel()[0])
            weights *= factor if kind(value) == "Multiply" else 1 / factor
        value = sources(value)[0]
    return weights


def angle_product(cosine: ov.Node) -> ov.Node | None:
    """The MatMul of a rotary embedding's frequencies with the positions."""
    value = cosine.input_value(0)
    while kind(value) in ("Concat", "Transpose"):
        value = sources(value)[0]
    return value.get_node() if kind(value) == "MatMul" else None


def embedding(model: ov.Model) -> ov.Node:
    """The Gather that looks `input_ids` up in a table."""
    frontier = readers(parameter(model, "input_ids").output(0))
    found = []
    while frontier:
        node = frontier.pop()
        if node.get_type_name() == "Gather" and is_weight(node.input_value(0)):
            found.append(node)
        elif node.get_type_name() in ("Convert", "Reshape", "Unsqueeze"):
            frontier += readers(node.output(0))
    if len(found) > 1:  # Gemma 4 has a second table, with a part for each layer
        found = [node for node in found if width(node.output(0)) == width(lm_head(model).input_value(0))]
        found.sort(key=lambda node: node.get_friendly_name() != "embed:0")  # ovspec's own, if they are equally wide
    if not found:
        raise PatternError("the token embedding")
    return found[0]


def norms(model: ov.Model) -> list[Norm]:
    """Every RMSNorm: weight * (x / sqrt(mean(x^2) + epsilon)). Export drops a weight that is all ones."""
    found = []
    for mean in nodes_of(model, "ReduceMean"):
        chain = [mean]
        while len(chain) < 9 and len(following := readers(chain[-1].output(0))) == 1:
            chain += following
        steps = [node.get_type_name() for node in chain]
        if kind(mean.input_value(0)) != "Power" or steps[1:3] != ["Add", "Sqrt"] or "Multiply" not in steps:
            continue
        last = chain[steps.index("Multiply")]
        weighted = next(
            (node for node in chain[steps.index("Multiply") + 1 :] if node.get_type_name() != "Convert"), None
        )
        if (
            weighted is not None
            and weighted.get_type_name() == "Multiply"
            and any(map(is_weight, weighted.input_values()))
        ):
            last = weighted
        found.append(Norm(before_converts(sources(mean.input_value(0))[0]), chain[1].input(1), last.output(0)))
    return found


def final_stream(model: ov.Model) -> ov.Output:
    """The last layer's output, before the norm that the LM head may have in front of it."""
    normed = before_converts(lm_head(model).input_value(0))
    return next((norm.source for norm in norms(model) if identity(norm.result) == identity(normed)), normed)


def split_residual(total: ov.Output) -> tuple[ov.Input, ov.Input]:
    """The two operands of a residual sum: the stream, and the branch that ends in a projection."""
    if kind(total) == "Add":
        stream, branch = total.get_node().inputs()
        if projection_behind(branch.get_source_output()):
            return stream, branch
        if projection_behind(stream.get_source_output()):
            return branch, stream
    raise PatternError("the residual sums of a decoder layer")


def rewire(port: ov.Input, change: Callable[[ov.Output], ov.Node]) -> None:
    """Put `change` on one edge."""
    port.replace_source_output(change(port.get_source_output()).output(0))


def reroute(ports: Iterable[ov.Input], source: ov.Output) -> None:
    for port in ports:
        port.replace_source_output(source)


def new_input(name: str, element: ov.Type, shape: list[int]) -> ov.op.Parameter:
    created = ops.parameter(ov.PartialShape(shape), element, name=name)
    created.output(0).set_names({name})
    return created


def add_output(model: ov.Model, value: ov.Output, name: str) -> None:
    added = ops.result(value, name=name)
    added.output(0).set_names({name})
    # Without this mark the NPU plugin can mistake the MatMul before it for the LM head.
    added.get_rt_info()["manually_added_output"] = True
    model.add_results([added])


def read_weight(value: ov.Output) -> np.ndarray:
    """A weight's values in float32, decompressed."""
    model = ov.Model([ops.convert(value, ov.Type.f32).output(0)], []).clone()
    output = ov.Tensor(ov.Type.f32, value.get_shape())
    if not model.evaluate([output], []):
        raise PatternError("weights in a format that can be read back")
    return output.data.copy()


def evaluate_at(model: ov.Model, value: ov.Output, position: int) -> np.ndarray:
    """A value that depends on no state, such as the rope's frequencies, for one token at `position`. Flattened."""
    inputs = []
    for port in model.inputs:
        shape = [axis.get_length() if axis.is_static else 1 for axis in port.get_partial_shape()]
        inputs.append(ov.Tensor(port.get_element_type(), shape))
        inputs[-1].data[...] = position if "position_ids" in port.get_names() else 0
    outputs = [ov.Tensor(value.get_element_type(), [0])]
    if not ov.Model([value], model.get_parameters()).clone().evaluate(outputs, inputs):
        raise PatternError("a rotary embedding that can be read back")
    return outputs[0].data.astype(np.float32).ravel()
