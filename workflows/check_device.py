"""Check ovspec on a real NPU or GPU, and print a report to paste into a bug.

python workflows/check_device.py --device NPU
"""

import argparse
import logging
import platform
import sys
from dataclasses import dataclass
from typing import Any

import ovspec
from ovspec import Pipeline, Result
from ovspec.pipelines.stats import pooled_tokens_per_pass
from ovspec.text.prompt_file import built_in_prompts
from ovspec.utils.files import PathLike

NEAR_TIE = 0.25


@dataclass(frozen=True)
class Finding:
    name: str
    passed: bool
    detail: str


def check(
    model: PathLike | None, options: dict[str, Any], new_tokens: int = 64, reference: PathLike | None = None
) -> list[Finding]:
    """The device with drafts, against itself without them and against the CPU on the same weights."""
    prompts = [entry.prompt for entry in built_in_prompts() if len(entry.prompt) < 300]
    speculating = Pipeline(model, **options)
    bundle = speculating.model_path
    plain = Pipeline(
        bundle, drafter="none", **{name: value for name, value in options.items() if name != "draft_device"}
    )

    def answers(pipe: Pipeline, **decoding: Any) -> list[Result]:
        return [pipe.generate(prompt, max_new_tokens=new_tokens, **decoding) for prompt in prompts]

    # The first round warms up; the second is timed, in turns.
    texts, scored = answers(speculating), answers(plain, logprobs=5)
    timed = [[pipe.generate(p, max_new_tokens=new_tokens) for pipe in (speculating, plain)] for p in prompts]
    fast, slow = (sum(pair[side].stats.decode_tokens_per_s for pair in timed) / len(timed) for side in (0, 1))
    del speculating, plain
    on_cpu = answers(Pipeline(reference or bundle, draft_tokens=3, exact=True), logprobs=5)
    on_device = answers(Pipeline(bundle, draft_tokens=3, **options))
    here, there = (pooled_tokens_per_pass([result.stats for result in side]) for side in (on_device, on_cpu))
    return [
        _compare("text", texts, scored, NEAR_TIE),
        _compare("agreement with the CPU", texts, on_cpu, 2 * NEAR_TIE),
        Finding(
            "acceptance", here >= 0.9 * there, f"{here:.2f} tokens per pass with 3 drafts; the CPU has {there:.2f}"
        ),
        Finding("speed", fast >= 0.97 * slow, f"{fast:.1f} tokens/s, against {slow:.1f} without drafts"),
    ]


def _compare(name: str, results: list[Result], references: list[Result], tolerance: float) -> Finding:
    gaps = []
    for result, wanted in zip(results, references, strict=True):
        pairs = zip(result.token_ids, wanted.logprobs or (), strict=False)
        if first := next(((token, entry) for token, entry in pairs if token != entry.token_id), None):
            gaps.append(first[1].logprob - dict(first[1].top).get(first[0], -float("inf")))
    detail = f"{len(results) - len(gaps)} of {len(results)} answers identical"
    detail += f"; the others part at logit gaps up to {max(gaps):.3f} (limit {tolerance})" if gaps else ""
    return Finding(name, all(gap <= tolerance for gap in gaps), detail)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-d", "--device", required=True, help="NPU, GPU or GPU.1")
    parser.add_argument("-m", "--model", help="default: the starter pair")
    parser.add_argument("--draft-device")
    parser.add_argument("--emulate-npu", action="store_true")
    options = vars(parser.parse_args())
    model = options.pop("model")
    logging.getLogger("ovspec").addHandler(logging.StreamHandler())
    logging.getLogger("ovspec").setLevel(logging.INFO)
    try:
        findings = check(model, options)
    except ovspec.OvspecError as error:
        findings = [Finding("running", False, str(error))]

    import openvino

    from ovspec.backends.devices import available_devices

    print(f"ovspec {ovspec.__version__}, OpenVINO {openvino.get_version()}, Python {platform.python_version()}")
    print(f"{platform.platform()}\nDevices: {available_devices()}\nModel: {model or 'the starter pair'}, {options}")
    for finding in findings:
        print(f"{'PASS' if finding.passed else 'FAIL'}  {finding.name}: {finding.detail}")
    return 0 if all(finding.passed for finding in findings) else 1


if __name__ == "__main__":
    sys.exit(main())
