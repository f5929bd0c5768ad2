"""Turns the head's `d2t` output into the table that maps draft ids to the target's."""

import numpy as np
import openvino as ov

from ovspec.transforms import graph


def take_target_ids(draft: ov.Model) -> np.ndarray:
    """Remove the `d2t` output, which holds offsets, and return the target's id for each draft id."""
    output = graph.result(draft, "d2t")
    offsets = graph.before_converts(output.input_value(0))
    if graph.kind(offsets) != "Constant":
        raise graph.PatternError("a constant d2t")
    target_ids = offsets.get_node().get_data().astype(np.int64).ravel()
    draft.remove_result(output)
    return target_ids + np.arange(len(target_ids))
