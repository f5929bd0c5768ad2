"""Adds up the bit planes of five- and six-bit weights, so that other passes and the plugins see one constant."""

import numpy as np
import openvino as ov

from ovspec.graph.weights import unpack_nibbles
from ovspec.transforms import graph


def join_bit_planes(model: ov.Model) -> None:
    """Each such weight then takes a byte."""
    for add in graph.nodes_of(model, "Add"):  # a weight's lower plane comes first
        if add.get_output_element_type(0) != ov.Type.u8 or not graph.is_weight(add.output(0)):
            continue
        low, high = add.input_values()
        plane, factor = (graph.before_converts(source).get_node() for source in graph.sources(high))
        codes = graph.before_converts(low).get_node().data.reshape(-1)
        if graph.kind(low) == "Convert":
            codes = unpack_nibbles(codes)
        joined = ov.Tensor(ov.Type.u8, add.get_output_shape(0))
        np.add(codes, np.unpackbits(plane.data) * factor.data, out=joined.data.reshape(-1))
        graph.reroute(add.output(0).get_target_inputs(), ov.op.Constant(joined).output(0))
