"""Says in pytest's output that the device is simulated, and skips what only hardware can do."""

import pytest

from tests.support.simulated_cuda import DEVICE_NAME

NEED_HARDWARE = {}
"""Why each test function cannot run here, by its name."""


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and (reason := NEED_HARDWARE.get(item.originalname)):
            item.add_marker(pytest.mark.skip(reason=f"needs hardware: {reason}"))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_sep("!", f"These tests ran on a {DEVICE_NAME}", yellow=True)
