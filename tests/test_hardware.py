"""The checks of workflows/check_device.py. Real devices are skipped where they are absent."""

import pytest
from check_device import check

from ovspec.utils.core import core


@pytest.mark.parametrize("device", ["NPU", "GPU"])
def test_real_device(device):
    if not any(name.startswith(device) for name in core().available_devices):
        pytest.skip(f"there is no {device}")
    assert all(finding.passed for finding in check(None, {"device": device}) if finding.name != "speed")


def test_the_check_passes_on_the_emulated_npu_and_fails_on_other_text(zoo, tiny):
    findings = check(tiny, {"emulate_npu": True}, new_tokens=8)
    assert [finding.name for finding in findings] == ["text", "agreement with the CPU", "acceptance", "speed"]
    assert findings[0].passed and findings[1].passed
    assert not check(tiny, {}, new_tokens=8, reference=zoo.bundle("qwen2"))[1].passed
