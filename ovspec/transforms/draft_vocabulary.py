"""Turns the head's `d2t` output into the table that maps draft ids to the target's."""

import numpy as np
import openvino as ov

from ovspec.transforms import graph


def read_target_ids(draft: ov.Model) -> np.ndarray:
    """The target's id for each draft id. The `d2t` output holds the offsets between the two."""
    offsets = graph.before_converts(graph.result(draft, "d2t").input_value(0))
    if graph.kind(offsets) != "Constant":
        raise graph.PatternError("a constant d2t")
    target_ids = offsets.get_node().get_data().astype(np.int64).ravel()
    return target_ids + np.arange(len(target_ids))


def take_target_ids(draft: ov.Model) -> np.ndarray:
    """As `read_target_ids`, and removes the output."""
    target_ids = read_target_ids(draft)
    draft.remove_result(graph.result(draft, "d2t"))
    return target_ids
