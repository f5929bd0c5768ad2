"""What the arguments of `convert` stand for. Nothing is converted here."""

from ovspec.bundles import catalog
from ovspec.conversion.options import ConvertOptions
from ovspec.conversion.settings import Conversion


def test_a_catalog_name_may_name_a_draft():
    starter = catalog.starter()
    assert Conversion.plan("owner/large", ConvertOptions(draft_model=starter.name)).draft.name == starter.target
    assert Conversion.plan("owner/large", ConvertOptions(eagle3=starter.name)).draft.name == starter.head
