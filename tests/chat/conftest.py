import functools

import pytest

from tool_models import FAMILIES, Family, write_tokenizer


@pytest.fixture(scope="session")
def family_of(tmp_path_factory):
    return functools.cache(lambda name: Family(write_tokenizer(tmp_path_factory.mktemp(name), *FAMILIES[name])))


@pytest.fixture(scope="session", params=list(FAMILIES))
def family(request, family_of):
    family = family_of(request.param)
    assert family.format.name == request.param
    return family
