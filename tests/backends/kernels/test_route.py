"""Which route runs, what the user is told, and the cache of packed weights."""

import dataclasses
import json
import shutil
import threading

import numpy as np
import openvino as ov
import pytest
from openvino import opset13 as ops

import ovspec
import support
import synthetic
from ovspec import DeviceError, InputError
from ovspec.backends.kernels import backend, checks, library
from ovspec.backends.kernels.threads import cpu_quota
from ovspec.bundles import cache
from ovspec.bundles.layout import DESCRIPTION
from ovspec.graph.ops import Rotation
from ovspec.importing import translator
from ovspec.transforms import graph
from ovspec.transforms.reading import read_graph

pytestmark = pytest.mark.skipif(not synthetic.libraries(), reason="the kernels do not run here")


@pytest.fixture
def model(zoo, tmp_path, monkeypatch):
    bundle = zoo.target("llama", "int8")
    monkeypatch.setenv("OVSPEC_CACHE", str(tmp_path / "cache"))
    backend._warn_once.cache_clear()
    return bundle


def answer(model, **options):
    pipe = ovspec.Pipeline(model, drafter="none", **options)
    return pipe.description.partition("; ")[2], pipe.generate([5, 6, 7], max_new_tokens=8).token_ids


def test_the_kernels_are_the_default_and_other_routes_say_why(zoo, model):
    assert answer(model)[0] == f"ovspec kernels ({library.forced_isa() or library.runnable_isas()[0]})"
    assert answer(zoo.target("llama", "fp32"))[0] == "OpenVINO, since its weights are not int8 or int4"
    asking = {"kernels": "openvino", "exact": True, "pipeline": "stateful", "ov_config": {"NUM_STREAMS": 1}}
    for name, value in asking.items():
        assert answer(model, **{name: value})[0].startswith(f"OpenVINO, since --{name.replace('_', '-')}")


def test_inspect_names_the_route(zoo, model):
    def kernels(*arguments):
        return json.loads(support.run_command("inspect", *arguments, "--json").stdout)["cpu_route"]

    assert kernels() == kernels(model) == answer(model)[0]
    assert "not int8" in kernels(zoo.target("llama", "fp32"))


def test_what_cannot_take_effect_is_refused(zoo, model, monkeypatch):
    with pytest.raises(DeviceError, match="not int8 or int4"):
        answer(zoo.target("llama", "fp32"), kernels="ovspec")
    clashes = [{"exact": True}, {"pipeline": "stateful"}, {"ov_config": {"A": 1}}, {"emulate_npu": True}]
    bad = [clash | {"kernels": "ovspec"} for clash in clashes] + [{"threads": 0}, {"threads": 999}, {"kernels": "x"}]
    bad += [{"threads": 1, "device": "GPU"}, {"threads": 1, "ov_config": {"INFERENCE_NUM_THREADS": 2}}]
    for options in bad:
        with pytest.raises(InputError, match=r"kernels|threads"):
            ovspec.Pipeline("no such model", **options)
    monkeypatch.setenv("OVSPEC_ISA", "sve")
    with pytest.raises(DeviceError, match="must be one of"):
        ovspec.Pipeline("no such model")
    monkeypatch.setenv("OVSPEC_ISA", "avx2")
    monkeypatch.setattr(library, "runnable_isas", lambda: ["portable"])
    with pytest.raises(DeviceError, match="cannot run avx2"):
        answer(model)


def test_threads_take_effect_on_both_routes(model):
    before = set(threading.enumerate())
    engine = ovspec.Engine(model, drafter="none", threads=np.int8(3))
    assert sum(thread.name.startswith("ovspec") for thread in set(threading.enumerate()) - before) >= 2
    engine = ovspec.Engine(model, drafter="none", threads=1, kernels="openvino")
    assert engine._core.runner._call.compiled.get_property("INFERENCE_NUM_THREADS") == 1


def test_a_containers_quota_is_found_in_both_versions_of_cgroups(tmp_path):
    files = {"member": "0::/a/b\n", "2/a/cpu.max": "150000 100000\n", "2/a/b/cpu.max": "max 100000\n"}
    files |= {"1/cpu/cpu.cfs_quota_us": "300000\n", "1/cpu/cpu.cfs_period_us": "100000\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text, encoding="utf-8")
    assert [cpu_quota(tmp_path / version, tmp_path / "member") for version in "213"] == [1.5, 3, float("inf")]


def test_without_the_library_a_run_says_so_once(model, tmp_path, monkeypatch, logged):
    monkeypatch.setattr(library, "load_library", lambda isa: library.Library.open(isa, tmp_path / "missing"))
    assert answer(model)[0] == answer(model)[0] == "OpenVINO, since the native library is not built"
    assert logged.text.count("slower") == 1


def test_a_misread_graph_is_caught_by_openvinos_logits(model, tmp_path, monkeypatch, logged):
    model = shutil.copytree(model / "target", tmp_path / "export", ignore=shutil.ignore_patterns(DESCRIPTION))
    monkeypatch.setattr(translator, "read_rotation", lambda *_: Rotation(tuple(np.geomspace(1, 1e-6, 8)), 1.0))
    assert answer(model)[1] == answer(model, kernels="openvino")[1]
    assert "did not give OpenVINO's logits" in logged.text and not list(cache.compiled().glob("*.packed"))


def test_a_faulty_instruction_set_is_caught_by_the_portable_one():
    fastest = next(iter(synthetic.libraries().values()))
    faulty = dataclasses.replace(fastest, tile=2 * fastest.tile)
    with pytest.raises(checks.MismatchError):
        checks.check_instruction_set(faulty)


def test_a_graph_with_an_unknown_node_runs_on_openvino(model, tmp_path):
    changed = shutil.copytree(model / "target", tmp_path / "changed")
    original = read_graph(model / "target")
    graph.rewire(graph.nodes_of(original, "Swish")[3].input(0), ops.tanh)
    ov.save_model(original, changed / "openvino_model.xml", compress_to_fp16=False)
    assert answer(changed)[0] == "OpenVINO, since its graph has a Tanh in an unknown role"
