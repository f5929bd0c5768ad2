"""Exports a decoder of a family that ovspec does not build itself, through optimum-intel."""

import gc
from pathlib import Path
from typing import Any

import openvino as ov

from ovspec.bundles.config import ModelConfig
from ovspec.bundles.layout import GRAPH
from ovspec.conversion.export.exportable import TEXT_TASK, export_task
from ovspec.errors import ModelError, last_line
from ovspec.transforms.reading import read_graph
from ovspec.utils.quiet import quietly


def export_decoder(source: Path, output: Path, *, fp32: bool, trust_remote_code: bool) -> None:
    """An ordinary stateful export, in fp32 or fp16."""
    config = ModelConfig(source)
    task = export_task(config, source)
    with quietly():
        import torch
        import transformers
        from optimum.exporters.openvino import main_export
        from optimum.intel import OVConfig

        transformers.logging.set_verbosity_error()
        loading: dict[str, Any] = {"torch_dtype": torch.float32} if fp32 else {}
        try:
            main_export(
                str(source),
                output,
                task=task,
                library_name="transformers",
                ov_config=OVConfig(dtype="fp32" if fp32 else "fp16"),
                model_loading_kwargs=loading,
                trust_remote_code=trust_remote_code,
                convert_tokenizer=False,
            )
        except (OSError, MemoryError):
            raise
        except Exception as error:  # transformers and optimum raise many kinds
            raise ModelError(f"{source} could not be exported: {last_line(error.__context__ or error)}") from error
    if task != TEXT_TASK:
        _keep_text_part(output)
    gc.collect()


def _keep_text_part(folder: Path) -> None:
    """Of a vision-language export, as one graph that takes token ids."""
    parts = list(folder.glob("openvino_*_model.*"))
    ov.save_model(read_graph(folder), folder / GRAPH, compress_to_fp16=False)
    gc.collect()  # Windows cannot delete a file that is still mapped
    for file in parts:
        file.unlink()
