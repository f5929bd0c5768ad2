"""Makes the MTP head that optimum-intel exported beside a target into the bundle's draft."""

import gc
from pathlib import Path

import openvino as ov

from ovspec.bundles.config import ModelConfig
from ovspec.bundles.layout import GRAPH, MTP_GRAPH, is_exported, mtp_graph
from ovspec.bundles.sources import Source
from ovspec.conversion.nncf_compression import compress_graph
from ovspec.errors import ModelError
from ovspec.quantisation.compression import Compression
from ovspec.transforms.move_fc import find_fc
from ovspec.transforms.reading import read_graph, read_stored_weights


def check_has_mtp(source: Source) -> None:
    """As far as its small files show."""
    folder = source.small_files()
    if not ((folder / MTP_GRAPH).is_file() if is_exported(folder) else ModelConfig(folder).lists_mtp_head):
        raise no_mtp_head(source)


def no_mtp_head(source: Source) -> ModelError:
    return ModelError(
        f"{source.name} has no MTP head. Qwen3.5's original checkpoints have one, which fine-tunes and bundles drop. "
        "Convert such an original, or leave --mtp out."
    )


def move_mtp(target: Path, output: Path, weight_format: str) -> None:
    file = target / MTP_GRAPH
    output.mkdir()
    if weight_format == "fp32" or read_stored_weights(file).name.startswith("int"):
        for suffix in (".xml", ".bin"):
            file.with_suffix(suffix).rename((output / GRAPH).with_suffix(suffix))
        return
    _compress(file, output / GRAPH)
    drop_mtp(target)


def _compress(file: Path, output: Path) -> None:
    """`fc` stays in floats: its inputs have outliers."""
    model = read_graph(file)
    fc = find_fc(model).get_friendly_name()
    ov.save_model(compress_graph(model, Compression("int8", sym=True), skipped=[fc]), output)


def drop_mtp(target: Path) -> None:
    if file := mtp_graph(target):
        gc.collect()  # Windows cannot delete a file that is still mapped
        file.unlink()
        file.with_suffix(".bin").unlink()
