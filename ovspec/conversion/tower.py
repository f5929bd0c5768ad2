"""Adds a model's vision tower to a bundle that is to stand alone."""

from pathlib import Path

from ovspec.bundles.description import linked_identity
from ovspec.bundles.layout import VISION
from ovspec.bundles.vision import BlindModelError, read_vision, vision_of
from ovspec.conversion.decoder_plan import DecoderPlan
from ovspec.errors import ModelError
from ovspec.utils import progress


def add_tower(plan: DecoderPlan, target: Path) -> None:
    """A target that links to its original files finds its tower there. A tower that fails leaves the text."""
    if plan.route == "export" or linked_identity(target) or (target / VISION).is_file():
        return
    source = plan.origin.source
    try:
        if plan.route == "copy":
            vision = read_vision(source.weights(), source.name)
        else:
            vision = vision_of(plan.origin, target, fp32=plan.compression.weight_format == "fp32")
        if vision.write:
            vision.write(target)
    except BlindModelError:
        pass
    except ModelError as error:
        progress.log.warning("The bundle will take text alone, and no images. %s", error)
