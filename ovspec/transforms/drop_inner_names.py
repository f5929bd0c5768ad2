"""Leaves names only on a graph's inputs and outputs.

The NPU plugin turns new keys and values into outputs, and packs an accepted path only in those that it then finds by
name. One that has a second name from the export may be missed, with no error, and keep a rejected row.
"""

import openvino as ov


def drop_inner_names(model: ov.Model) -> None:
    outer = {name for port in (*model.inputs, *model.outputs) for name in port.get_names()}
    for node in model.get_ops():
        for output in node.outputs():
            if not output.get_names() & outer:
                output.set_names(set())
