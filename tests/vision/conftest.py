import functools

import pytest

import ovspec
import seeing


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """Gives a tiny model's checkpoint."""
    root = tmp_path_factory.mktemp("seeing")
    return functools.cache(lambda name: seeing.write_checkpoint(root / name, seeing.recording()[name]))


@pytest.fixture(scope="session")
def floats(source):
    """Gives its bundle in fp32."""
    return functools.cache(lambda name: ovspec.convert(source(name), f"{source(name)}-fp32", weight_format="fp32"))
