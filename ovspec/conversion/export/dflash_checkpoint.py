"""Reads a DFlash checkpoint, or optimum-intel's export of one. None of its own code is run."""

from collections.abc import Sequence
from pathlib import Path

from ovspec.architectures.dflash import DFlashConfig
from ovspec.bundles.config import ModelConfig
from ovspec.bundles.layout import is_exported
from ovspec.conversion.export.checkpoint import check_tensors, draft_vocabulary, read_tensors
from ovspec.conversion.export.dflash import DFlash, DFlashCheckpoint
from ovspec.conversion.export.exported_head import read_weights
from ovspec.errors import InputError, ModelError
from ovspec.loaders.heads.dflash_config import parse_dflash_config
from ovspec.transforms.reading import read_graph
from ovspec.transforms.tap_layers import check_taps
from ovspec.utils.files import read_json

# speculators' copies of the target's weights, which only its training loss reads.
_FOR_TRAINING = ("verifier_lm_head.weight", "verifier_norm.weight")


def read_dflash(folder: Path, target: ModelConfig, hidden_layers: Sequence[int] | None) -> DFlashCheckpoint:
    """Use every stored tensor, or refuse it by name."""
    config = parse_dflash_config(read_json(folder / "config.json"))
    taps = _taps_for(config, target, hidden_layers)
    stored = read_weights(read_graph(folder)) if is_exported(folder) else read_tensors(folder)
    tensors = {name.removeprefix("model."): value for name, value in stored.items() if name not in _FOR_TRAINING}
    layer = config.layer
    target_ids = draft_vocabulary(layer, tensors.pop("d2t", None), tensors.pop("t2d", None))
    model = DFlash(config, len(taps))
    shapes = {name: tuple(value.shape) for name, value in model.state_dict().items()}
    if "embed_tokens.weight" in tensors:
        shapes["embed_tokens.weight"] = (layer.vocab_size, layer.hidden_size)
    if "lm_head.weight" in tensors or layer.draft_vocab_size != layer.vocab_size:
        shapes["lm_head.weight"] = (layer.draft_vocab_size, layer.hidden_size)
    check_tensors(tensors, shapes, "DFlash draft without further modules")
    embedding, lm_head = tensors.pop("embed_tokens.weight", None), tensors.pop("lm_head.weight", None)
    model.load_state_dict(tensors)
    return DFlashCheckpoint(model.eval(), taps, embedding, lm_head, target_ids)


def _taps_for(config: DFlashConfig, target: ModelConfig, hidden_layers: Sequence[int] | None) -> tuple[int, ...]:
    """Once the draft's sizes are known to fit the target."""
    sizes = {
        "width": (config.layer.hidden_size, target.hidden_size),
        "vocabulary": (config.layer.vocab_size, target.vocab_size),
        "layer count": (config.target_layers or target.layers, target.layers),
    }
    for name, (wanted, found) in sizes.items():
        if wanted != found:
            raise ModelError(
                f"The draft is for a target whose {name} is {wanted}, not {found}. "
                "Use the draft that was trained for this target."
            )
    stated = config.taps or config.default_taps(target.layers)
    if hidden_layers and len(hidden_layers) != len(stated):
        raise InputError(f"The draft reads {len(stated)} layers, and hidden_layers names {len(hidden_layers)}.")
    taps = tuple(hidden_layers or stated)
    check_taps(taps, target.layers)
    return taps
