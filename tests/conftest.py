import functools
import gc
import logging
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from hypothesis import HealthCheck, settings

import block_drafts
import families
import ovspec
import scripted
import support
from serving import serving

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# A run in the background inherits an ignored Ctrl-C, and would pass that on to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _own_cores(worker_id):
    """Inference threads wait for work by spinning, so two workers that share cores are slower than one."""
    if worker_id != "master" and hasattr(psutil.Process, "cpu_affinity"):
        cores = psutil.Process().cpu_affinity()
        own = cores[int(worker_id.removeprefix("gw")) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])] or cores
        psutil.Process().cpu_affinity(own)
        torch.set_num_threads(len(own))


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    shared_by_workers = (base if worker_id == "master" else base.parent) / "cache"
    os.environ["OVSPEC_CACHE"] = os.environ.get("OVSPEC_TEST_CACHE") or str(shared_by_workers)
    os.environ.pop("OVSPEC_WATERMARK_KEY", None)
    os.environ.pop("OVSPEC_API_KEY", None)


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Converting collects garbage several times, and each time would walk all of PyTorch and transformers."""
    gc.collect()
    gc.freeze()


class Zoo:
    """Tiny models, each made once when first asked for."""

    def __init__(self, root):
        self.root = root
        for name in ("source", "reference", "target", "head", "bundle", "engine", "dflash", "mtp"):
            setattr(self, name, functools.cache(getattr(self, f"_{name}")))

    def _source(self, kind):
        return support.write_model(self.root / kind, kind)

    def _reference(self, kind):
        return support.reference_model(self.source(kind))

    def _target(self, kind, weights):
        rounded = {"calibration": False} if weights == "int4" else {}  # so that every matrix has four bits
        return ovspec.convert(self.source(kind), self.root / f"{kind}-{weights}", weight_format=weights, **rounded)

    def _head(self):
        return support.write_head(self.root / "head")

    def _bundle(self, kind):
        return ovspec.convert(self.target(kind, "fp32"), self.root / f"{kind}-eagle3", eagle3=self.head())

    def _dflash(self):
        """Fitted to `texts` of the Qwen3 target."""
        model = self.reference("qwen3")
        texts = block_drafts.texts_of(model)
        tensors = block_drafts.fit_dflash(model, texts)
        source = support.write_head(self.root / "dflash", block_drafts.zlab_config(), tensors)
        bundle = ovspec.convert(self.target("qwen3", "fp32"), self.root / "qwen3-dflash", dflash=source)
        return SimpleNamespace(model=model, texts=texts, tensors=tensors, source=source, bundle=bundle)

    def _mtp(self):
        """A Qwen3.5 checkpoint, with a head that is fitted to `texts`."""
        source = families.write_family(self.root / "qwen3_5", "qwen3_5")
        block_drafts.strengthen_last_layer(source)
        model = families.reference(source, "qwen3_5")
        texts = block_drafts.texts_of(model)
        block_drafts.add_fitted_mtp(source, model, texts)
        bundle = ovspec.convert(source, self.root / "qwen3_5-mtp", mtp=True, weight_format="fp32")
        return SimpleNamespace(model=model, texts=texts, source=source, bundle=bundle)

    def _engine(self, kind, runner, **options):
        return ovspec.Engine(self.bundle(kind), exact=True, **support.RUNNERS[runner], **options)


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="session")
def tiny(zoo):
    return zoo.bundle("llama")


@pytest.fixture(scope="session")
def starter() -> Path:
    """SmolLM2-135M-Instruct in int8, with the shipped head. The first run downloads it."""
    return ovspec.convert(support.STARTER, eagle3=True)


@pytest.fixture(scope="session")
def scripted_bundle(tmp_path_factory):
    return scripted.write_bundle(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def scripted_server(scripted_bundle):
    with serving(scripted_bundle, "--api-key", "second", "--max-context", 4096) as running:
        yield running


@pytest.fixture(params=list(support.RUNNERS))
def runner(request):
    return request.param


@pytest.fixture
def logged(caplog, monkeypatch):
    logger = logging.getLogger("ovspec")
    monkeypatch.setattr(logger, "propagate", True)
    caplog.set_level(logging.INFO, "ovspec")
    return caplog
