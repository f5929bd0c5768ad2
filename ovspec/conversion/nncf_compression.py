"""Compresses a whole OpenVINO graph with NNCF: optimum-intel's exports, and whatever plain rounding cannot do."""

import gc
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovspec.bundles.layout import DESCRIPTION, GRAPH
from ovspec.quantisation.compression import Compression
from ovspec.transforms import graph
from ovspec.utils.quiet import quietly


def compress_export(floats: Path, output: Path, compression: Compression, samples: Sequence[list[int]]) -> None:
    """From one folder to another, with the tokenizer and whatever else lies beside the graph."""
    shutil.copytree(floats, output, ignore=shutil.ignore_patterns(f"{Path(GRAPH).stem}.*", DESCRIPTION))
    model = compress_graph(ov.Core().read_model(floats / GRAPH), compression, samples)
    _drop_cache_precision(model)
    ov.save_model(model, output / GRAPH, compress_to_fp16=False)
    del model
    gc.collect()  # Windows cannot delete a file that is still mapped


def compress_graph(
    model: ov.Model, compression: Compression, samples: Sequence[list[int]] = (), skipped: Sequence[str] = ()
) -> ov.Model:
    """`samples` are token ids for AWQ and scale estimation to calibrate on; `skipped` names nodes to leave."""
    with quietly():
        import nncf

    mode = nncf.CompressWeightsMode[f"{compression.weight_format}_{'sym' if compression.sym else 'asym'}".upper()]
    options: dict[str, Any] = {"ignored_scope": nncf.IgnoredScope(names=list(skipped))}
    if compression.weight_format == "int4":
        options |= {"group_size": compression.group_size, "ratio": compression.ratio or 1.0}
        # A family may have a width that its config does not state.
        fallback = nncf.GroupSizeFallbackMode.ADJUST
        options["advanced_parameters"] = nncf.AdvancedCompressionParameters(group_size_fallback_mode=fallback)
        if compression.sym:  # for the embedding, the LM head and whatever the ratio leaves in int8
            options["backup_mode"] = nncf.BackupMode.INT8_SYM
    if samples:
        options |= {"awq": compression.awq, "scale_estimation": compression.scale_estimation}
        options |= {"dataset": nncf.Dataset([_inputs(model, tokens) for tokens in samples])}
        options["subset_size"] = len(samples)
    with quietly():
        return nncf.compress_weights(model, mode=mode, **options)


def _inputs(model: ov.Model, tokens: list[int]) -> dict[str, np.ndarray]:
    ids = np.array([tokens])
    positions = np.arange(len(tokens))[None]
    inputs = {
        "input_ids": ids,
        "attention_mask": ids * 0 + 1,
        "position_ids": positions,
        "beam_idx": np.zeros(1, np.int32),
    }
    return {name: values for name, values in inputs.items() if graph.has_input(model, name)}


def _drop_cache_precision(model: ov.Model) -> None:
    """optimum-intel sets it for float weights alone."""
    if not model.has_rt_info(["runtime_options", "KV_CACHE_PRECISION"]):
        return
    kept = ["runtime_options", "ACTIVATIONS_SCALE_FACTOR"]
    scale = model.get_rt_info(kept).astype(str) if model.has_rt_info(kept) else None
    del model.get_rt_info()["runtime_options"]
    if scale:
        model.set_rt_info(scale, kept)
