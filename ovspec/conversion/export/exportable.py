"""Whether optimum-intel can export a model here. Its config shows that, so it is asked before the weights download."""

import sys
from importlib.metadata import version
from pathlib import Path

from ovspec.bundles.config import ModelConfig
from ovspec.errors import ModelError
from ovspec.utils.quiet import quietly

TEXT_TASK = "text-generation-with-past"
_VISION_TASK = "image-text-to-text"

# Their stated limit is 5.0, and the tests show that they still export rightly.
_WRONGLY_LIMITED = ("gemma3_text", "gemma3")


def export_task(config: ModelConfig, name: str | Path) -> str:
    """optimum-intel's name for the export that has this model's decoder."""
    with quietly():
        import optimum.exporters.openvino.model_configs  # noqa: F401 (it registers the families)
        import transformers
        from optimum.exporters.tasks import TasksManager
        from packaging.version import Version

        try:
            tasks = TasksManager.get_supported_tasks_for_model_type(
                config.model_type, "openvino", library_name="transformers"
            )
        except KeyError:
            tasks = {}
    task = next((task for task in (TEXT_TASK, _VISION_TASK) if task in tasks), None)
    if task is None:
        raise ModelError(
            f"{name} is a {config.model_type} model, which optimum-intel does not export as a text decoder. "
            "Choose another model, or an OpenVINO export of this one."
        )
    family = tasks[task].func
    if config.model_type in _WRONGLY_LIMITED:
        family.MAX_TRANSFORMERS_VERSION = None
    oldest, newest = (getattr(family, f"{end}_TRANSFORMERS_VERSION", None) for end in ("MIN", "MAX"))
    installed = Version(transformers.__version__)
    if newest and installed > Version(str(newest)):
        raise ModelError(_own_environment(name, config, task, f"transformers<={newest}"))
    if oldest and installed < Version(str(oldest)):
        wanted = f"transformers>={oldest}" + (f",<={newest}" if newest else "")
        raise ModelError(_own_environment(name, config, task, wanted))
    return task


def _own_environment(name: str | Path, config: ModelConfig, task: str, requirement: str) -> str:
    programs = "exporter\\Scripts\\" if sys.platform == "win32" else "exporter/bin/"
    # The requirement is this release's, and another release has other limits.
    exporter = f"optimum-intel[openvino]=={version('optimum-intel')}"
    return (
        f"optimum-intel exports {config.model_type} models only with {requirement}, and ovspec has another version. "
        "Export it in an environment of its own, and run the result here:\n"
        "  python -m venv exporter\n"
        f'  {programs}python -m pip install "{exporter}" "{requirement}"\n'
        f'  {programs}optimum-cli export openvino -m "{name}" --task {task} --weight-format int8 exported\n'
        '  ovspec generate -m exported "Why is the sky blue?"'
    )
