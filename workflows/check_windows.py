"""Check ovspec under Windows Python, and its NPU graphs on Intel's real compiler, from Linux and with no NPU.

    python workflows/check_windows.py FOLDER

OpenVINO's Windows wheel has the NPU compiler, which needs no device, and Wine runs it. FOLDER keeps Wine, Python and
the bundles for the next time. Run this after any change to the NPU's graphs or to native code.
It needs the `native` extra.
"""

import argparse
import http.client
import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
from wine import ROOT, Wine

import ovspec
from ovspec.bundles import catalog

PLATFORMS = ("3720", "4000", "5010")  # Meteor and Arrow Lake, Lunar Lake, Panther Lake
_SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUESTION, _ANSWER = "What is the capital of France?", "Paris"

# The NPU's back end, up to where it would need the device.
_COMPILE = """
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
import logging
import ovspec
from ovspec.backends.base import ModelSpec
from ovspec.backends.devices import Device
from ovspec.backends.graphs import Graphs
from ovspec.backends.options import BackendOptions
from ovspec.backends.registry import choose_backend
from ovspec.bundles.bundle import Bundle

logging.basicConfig(level=logging.INFO)
folder, platform, context, drafts, shape, drafter = sys.argv[1:]
bundle, uses_head = Bundle.open(Path(folder)), drafter == "head"
npu = Device("NPU", overrides={"NPU_COMPILER_TYPE": "PLUGIN", "NPU_PLATFORM": platform})
context = min(int(context), bundle.config.max_context)
spec = ModelSpec(bundle, BackendOptions(), npu, context, int(drafts), uses_draft=uses_head)
if "images" in Path(folder).name:
    spec = replace(spec, image_family=bundle.vision().family)
target = choose_backend(spec)
backends = [choose_backend(replace(spec, target=target)), target] if uses_head else [target]
graphs = Graphs(bundle, uses_draft=uses_head, in_fp16=True)
with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
    os.environ["OVSPEC_CACHE"] = cache  # to read a blob back, the plugin would need the device
    for backend in backends:
        for model in backend.prepare(graphs, with_trees=shape == "trees"):
            backend.compile(model, backend.properties(model))
"""
# A bundle, the drafts, their shape, and who makes them.
_NPU_CASES = (
    ("starter-int4", 7, "trees", "head"),
    ("starter-int8", 15, "trees", "head"),
    ("tiny-qwen3", 7, "trees", "head"),
    ("tiny-qwen3", 7, "chains", "head"),
    ("tiny-qwen3", 7, "trees", "lookup"),
    ("tiny-mistral", 7, "trees", "head"),  # which has a sliding window
    ("tiny-mistral", 0, "chains", "lookup"),
    ("tiny-smollm3", 7, "trees", "head"),
    ("tiny-granite", 7, "trees", "head"),
    ("tiny-gemma3_text", 7, "trees", "head"),
    ("tiny-gemma4", 7, "trees", "head"),
    ("tiny-gemma4-experts", 7, "trees", "lookup"),
    ("tiny-gemma2", 7, "trees", "lookup"),
    ("tiny-qwen3_moe", 7, "trees", "head"),
    ("tiny-mixtral", 7, "trees", "head"),
    ("tiny-granitemoe", 7, "trees", "head"),
    ("tiny-gpt_oss", 7, "trees", "head"),
    ("tiny-lfm2", 7, "chains", "head"),
    ("tiny-lfm2_moe", 7, "chains", "head"),
    ("tiny-qwen3_5", 7, "chains", "head"),  # its MTP head
    ("tiny-qwen3_5", 0, "chains", "lookup"),
    ("tiny-qwen3_5_moe_text", 7, "chains", "head"),
    # These take an image's rows.
    ("images-smolvlm", 7, "trees", "lookup"),
    ("tiny-images-qwen3_vl", 7, "trees", "head"),
    ("tiny-images-qwen3_vl_moe", 7, "trees", "lookup"),
    ("tiny-images-qwen3_5", 7, "chains", "lookup"),
    ("tiny-images-gemma3", 7, "trees", "lookup"),
    ("tiny-images-gemma4", 7, "trees", "lookup"),
    ("tiny-images-gemma4-large", 7, "trees", "lookup"),
)
_SELF_CHECK = """
from ovspec.backends.kernels import checks, library
for isa in library.runnable_isas():
    checks.check_instruction_set(library.load_library(isa))
"""

Finding = tuple[str, bool, str]  # what was checked, whether it passed, and its output


def make_bundles(folder: Path, only: str) -> dict[str, Path]:
    """Converted on Linux, as users convert on a larger machine."""
    bundles = {name: folder / name for name in dict.fromkeys(case[0] for case in _NPU_CASES if only in case[0])}
    for name, bundle in bundles.items():
        if bundle.exists():
            continue
        if name.startswith("tiny-"):
            _convert_tiny_model(name.removeprefix("tiny-"), bundle)
        elif name == "images-smolvlm":
            ovspec.convert(_SMOLVLM, bundle, device="NPU", calibration=False)
        else:
            ovspec.convert(catalog.starter().target, bundle, eagle3=True, device="NPU" if "int4" in name else "CPU")
    return bundles


def _convert_tiny_model(kind: str, bundle: Path) -> None:
    """With its drafter, if the tests can make one."""
    sys.path.insert(0, str(ROOT / "tests"))
    import block_drafts
    import families
    import seeing
    import support

    source = bundle.with_name(f"{bundle.name}-source")
    if (name := kind.removeprefix("images-")) != kind:
        seeing.write_checkpoint(source, seeing.recording()[name])
        head = support.write_head(bundle.with_name("head")) if name == "qwen3_vl" else None
        ovspec.convert(source, bundle, eagle3=head, hidden_layers=head and [0, 1, 2], device="NPU", calibration=False)
    elif kind == "gemma4":
        source.mkdir()
        target, assistant = families.write_pair(source, "assistant")
        ovspec.convert(target, bundle, assistant=assistant, device="NPU")
    elif kind in families.RECORDED:
        ovspec.convert(families.write_variant(source, kind), bundle, device="NPU")
    elif kind == "qwen3_5":
        families.write_family(source, kind)
        block_drafts.add_fitted_mtp(source, families.reference(source, kind), [list(range(3, 99))])
        ovspec.convert(source, bundle, mtp=True, device="NPU")
    else:
        settings = families.TEXT_MODELS.get(kind) or dict(families.VARIANTS.values()).get(kind, {})
        if layer_types := settings.get("layer_types"):
            settings = settings | {"layer_types": (layer_types * support.LAYERS)[: support.LAYERS]}
        support.write_model(source, kind, **settings)
        head = None if kind == "gemma2" else support.write_head(bundle.with_name("head"))
        ovspec.convert(source, bundle, eagle3=head, device="NPU")


def check_cpu(wine: Wine, bundle: Path) -> Iterator[Finding]:
    status, output = wine.run("-c", _SELF_CHECK)
    yield "the kernels' self-check", status == 0, output
    model = ("-m", wine.path(bundle))
    for route in (["--kernels", "ovspec"], ["--kernels", "openvino"], ["--emulate-npu", "--max-context", "256"]):
        trees = ("--draft-tokens", 7, "--draft-shape", "tree")
        status, output = wine.run("-m", "ovspec", "generate", *model, *route, *trees, _QUESTION)
        yield f"generate {' '.join(route)}", status == 0 and _ANSWER in output and "eagle3" in output, output
    yield check_server(wine, bundle)


def check_server(wine: Wine, bundle: Path) -> Finding:
    log = ""
    with wine.start("-m", "ovspec", "serve", "-m", wine.path(bundle), "--kernels", "ovspec", "--port", 0) as server:
        assert server.stdout is not None
        try:
            for line in server.stdout:
                log += line
                if address := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    connection = http.client.HTTPConnection("127.0.0.1", int(address[1]), timeout=120)
                    body = {"messages": [{"role": "user", "content": _QUESTION}], "temperature": 0, "max_tokens": 20}
                    connection.request("POST", "/v1/chat/completions", json.dumps(body))
                    log += connection.getresponse().read().decode("utf-8")
                    break
        finally:
            for child in psutil.Process(server.pid).children(recursive=True):
                child.kill()
            server.kill()
    return "serve", _ANSWER in log, log


def check_npu(wine: Wine, bundles: dict[str, Path], platforms: list[str], context: int) -> Iterator[Finding]:
    for name, drafts, shape, drafter in _NPU_CASES:
        for platform in platforms if name in bundles else ():
            status, output = wine.run(
                "-c", _COMPILE, wine.path(bundles[name]), platform, context, drafts, shape, drafter
            )
            how = " at its second try" if "Compiling it again" in output else ""
            yield (
                f"{name} compiles{how} for {platform}, with {shape} of {drafts} from its {drafter}",
                status == 0,
                output,
            )


def check_cache(wine: Wine) -> Iterator[Finding]:
    status, output = wine.run("-m", "ovspec", "cache", "remove", "compiled")
    yield "cache remove compiled", status == 0 and not any((wine.folder / "cache").glob("*compiled*")), output


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--platforms", nargs="*", choices=PLATFORMS, default=list(PLATFORMS))
    parser.add_argument("--max-context", type=int, default=4096)
    parser.add_argument("--only", default="", help="check only the NPU's models whose names contain this")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    wine, bundles = Wine(args.folder.resolve()), make_bundles(args.folder.resolve(), args.only)
    npu = check_npu(wine, bundles, args.platforms, args.max_context)
    checks = [npu] if args.only else [check_cpu(wine, bundles["starter-int8"]), npu, check_cache(wine)]
    failures, started = 0, time.monotonic()
    for findings in checks:
        for name, has_passed, output in findings:
            print(f"{'PASS' if has_passed else 'FAIL'}  {name} ({time.monotonic() - started:.0f} s)", flush=True)
            if not has_passed:
                failures += 1
                print(output[-2000:])
            started = time.monotonic()
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
