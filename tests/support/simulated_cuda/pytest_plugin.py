"""Says in pytest's output that the device is simulated, and skips what would repeat other tests."""

import re

import pytest

from tests.support.simulated_cuda import DEVICE_NAME

FOR_HARDWARE = {
    "test_a_sound_kernel_passes_for_every_dtype",
    "test_large_inputs_agree_with_numpy",
    "test_sums_of_floats_repeat_bit_for_bit",
}
"""These take minutes in the interpreter, and look for faults that only a real card can have."""


def pytest_collection_modifyitems(items):
    """Here the kernels run in the interpreter, which is slow, and for which most tests have a case of its own."""
    names = {item.nodeid for item in items}
    for item in items:
        has_kernels = hasattr(item, "callspec") and item.callspec.params.get("backend") == "cuda"
        twin = re.sub(r"(?<=[\[-])cuda(?=[\]-])", "cuda-plain", item.nodeid)
        if item.get_closest_marker("gpu") and item.originalname in FOR_HARDWARE:
            item.add_marker(pytest.mark.skip(reason="needs hardware"))
        elif has_kernels and twin in names and not item.get_closest_marker("quick_in_the_interpreter"):
            item.add_marker(pytest.mark.skip(reason="its cases `interpreter` and `cuda-plain` cover the same"))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_sep("!", f"These tests ran on a {DEVICE_NAME}", yellow=True)
