"""OpenVINO GenAI as a case, on the same target, head and prompt ids, at its defaults and at its best."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov

from ovspec.bench.cases import Timing
from ovspec.bundles import staging
from ovspec.bundles.bundle import Bundle
from ovspec.bundles.description import ensure_graph, linked_identity
from ovspec.bundles.layout import GRAPH
from ovspec.conversion.tokenizer_files import add_openvino_tokenizer
from ovspec.errors import InferenceError, InputError, last_line
from ovspec.transforms import graph
from ovspec.transforms.reading import read_graph
from ovspec.transforms.share_embedding import needs_embedding, share_embedding
from ovspec.utils import progress
from ovspec.utils.files import read_json, write_json

log = logging.getLogger("ovspec")

_SDPA = {"ATTENTION_BACKEND": "SDPA"}
_F16 = {"KV_CACHE_PRECISION": "f16"}
PLAIN_SETTINGS = {"f16 cache": _F16, "SDPA": _SDPA, "SDPA, f16 cache": _SDPA | _F16}  # beside its defaults
_LOOKUPS = [{"num_assistant_tokens": k, "max_ngram_size": n} for k, n in ((5, 3), (3, 3), (3, 2), (7, 4), (2, 3))]
_CHAINS = [{"num_assistant_tokens": k} for k in (1, 2, 3, 4, 5)]
_TREES = [{"num_assistant_tokens": k, "branching_factor": 2, "tree_depth": d} for k, d in ((3, 2), (5, 2), (7, 3))]


def eagle3_chains(device: str) -> list[dict[str, int]]:
    """On the NPU, the peer drafts a tree of its own default shape unless it is given one."""
    if not device.startswith("NPU"):
        return _CHAINS
    return [chain | {"branching_factor": 1, "tree_depth": chain["num_assistant_tokens"]} for chain in _CHAINS]


def require_genai() -> Any:
    try:
        import openvino_genai
    except ImportError:
        raise InputError("--against genai needs the peer. Install it with `pip install openvino-genai`.") from None
    return openvino_genai


def complete_exports(bundle: Bundle) -> None:
    """A bundle that was made on the fly has neither a graph nor OpenVINO's tokenizer yet, and the peer needs both."""
    for folder in filter(None, (bundle.target, bundle.draft)):
        if linked_identity(folder):
            ensure_graph(folder)
            if folder == bundle.target or not bundle.has_head:
                add_openvino_tokenizer(folder)


def write_peer_head(bundle: Bundle, output: Path, *, right_taps: bool) -> Path:
    """The bundle's head as the peer reads it. Left to itself, the peer taps each layer one too late."""
    assert bundle.draft is not None
    head = read_graph(bundle.draft)
    if needs_embedding(head):
        share_embedding(read_graph(bundle.target), head)
    graph.parameter(head, graph.HIDDEN_IN).set_partial_shape(ov.PartialShape([-1, -1, -1]))  # the peer narrows it
    head.validate_nodes_and_infer_types()
    graph.result(head, "d2t").input_value(0).get_node().set_friendly_name("d2t")  # or the peer silently goes without
    head.set_rt_info("True", "eagle3_mode")
    if right_taps:
        head.set_rt_info(" ".join(str(tap - 1) for tap in bundle.manifest.taps), "hidden_layers_list")
    output.mkdir(parents=True, exist_ok=True)
    ov.save_model(head, output / GRAPH, compress_to_fp16=False)
    write_json(output / "config.json", read_json(bundle.draft / "config.json"))
    write_json(output / "generation_config.json", {"eos_token_id": min(bundle.tokenizer.eos_ids, default=0)})
    return output


def open_pipeline(target: Path, device: str, draft: Path | None = None, **properties: Any) -> Any:
    genai = require_genai()
    if draft:
        properties["draft_model"] = genai.draft_model(str(draft), device)
    if "ATTENTION_BACKEND" not in properties and not device.startswith("NPU"):
        # Its defaults for one user, less the prefix cache, from which a second iteration would profit.
        properties["scheduler_config"] = scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 2**31, False
    return genai.LLMPipeline(str(target), device, **properties)


class GenAICase:
    def __init__(self, label: str, pipeline: Any, eos_ids: frozenset[int], settings: Mapping[str, int]) -> None:
        self.label, self._pipeline, self._eos_ids, self._settings = label, pipeline, eos_ids, settings

    def run(self, prompts: Sequence[list[int]], new_tokens: int, ignore_eos: bool) -> Timing:
        genai, arrivals = require_genai(), []

        class Clock(genai.StreamerBase):  # type: ignore[name-defined]
            def write(self, tokens: int | list[int]) -> Any:
                arrivals.extend([time.perf_counter() - started] * (len(tokens) if isinstance(tokens, list) else 1))
                return genai.StreamingStatus.RUNNING

            def end(self) -> None:
                pass

        config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=ignore_eos, **self._settings)
        config.stop_token_ids, config.eos_token_id = set(self._eos_ids), min(self._eos_ids, default=-1)
        width = max(map(len, prompts))
        ids = np.array([[0] * (width - len(prompt)) + prompt for prompt in prompts], np.int64)
        mask = np.array([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], np.int64)
        inputs, clock = genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor(mask)), Clock() if len(prompts) == 1 else None
        started = time.perf_counter()
        try:
            tokens = self._pipeline.generate(inputs, config, clock).tokens
        except RuntimeError as error:
            raise InferenceError(f"{self.label} failed: {last_line(error)}") from None
        return Timing([list(row) for row in tokens], [arrivals] if clock else [], time.perf_counter() - started)


def peers(
    bundle: Bundle, device: str, speed: Callable[[GenAICase], float], threads: int | None = None
) -> list[GenAICase]:
    """Each of the peer's modes at its defaults, and at the best of several settings as `speed` finds them."""
    eos = bundle.tokenizer.eos_ids
    found: list[GenAICase] = []

    def entries(mode: str, note: str, choices: Sequence[Mapping[str, int]], **properties: Any) -> Iterator[GenAICase]:
        if threads:
            properties["INFERENCE_NUM_THREADS"] = threads
        try:
            pipeline = open_pipeline(bundle.target, device, **properties)
        except RuntimeError as error:
            log.warning("openvino-genai cannot run its %s mode here: %s", mode, last_line(error))
            return
        for settings in choices:
            details = ", ".join(filter(None, [note, *(f"{_SHORT[name]} {value}" for name, value in settings.items())]))
            yield GenAICase(f"genai {mode} ({details})", pipeline, eos, settings)

    def best(candidates: Sequence[GenAICase]) -> list[GenAICase]:
        speeds: dict[GenAICase, float] = {}
        for _ in range(2):  # in turns, and the better of two, since the machine's speed drifts
            for peer in candidates:
                try:
                    speeds[peer] = max(speeds.get(peer, 0.0), speed(peer))
                except InferenceError as error:
                    log.info("%s", error)
        return [max(speeds, key=speeds.__getitem__)] if speeds else []

    with (
        progress.stage("Finding openvino-genai's best settings"),
        staging.scratch() as scratch,
    ):
        found += entries("plain", "defaults", [{}])
        found += best(
            [peer for note, chosen in PLAIN_SETTINGS.items() for peer in entries("plain", note, [{}], **chosen)]
        )
        lookups = list(entries("lookup", "", _LOOKUPS, prompt_lookup=True))
        found += lookups[:1] + best(
            [*lookups[1:], *entries("lookup", "f16 cache", _LOOKUPS[:2], prompt_lookup=True, **_F16)]
        )
        if bundle.draft_kind == "eagle3":
            found += entries(
                "eagle3", "defaults", [{}], draft=write_peer_head(bundle, Path(scratch, "a"), right_taps=False)
            )
            head = write_peer_head(bundle, Path(scratch, "b"), right_taps=True)
            chains = eagle3_chains(device)
            tuned = list(entries("eagle3", "right taps", chains + _TREES, draft=head))
            found += best([*tuned, *entries("eagle3", "right taps, f16 cache", chains[1:], draft=head, **_F16)])
        elif bundle.draft_kind == "model":
            found += best(list(entries("draft model", "", _CHAINS, draft=bundle.draft)))
    return found


_SHORT = {
    "num_assistant_tokens": "drafts",
    "max_ngram_size": "n-gram",
    "branching_factor": "branches",
    "tree_depth": "depth",
}
