import json
import warnings

import pytest
import torch

from ddp_metrics import LogitsPerplexity, MeanLoss
from ddp_metrics.kernels import dispatch, logits, table, triton_loader
from tests.support.programs import python


def test_the_kernels_compile_for_sm_80_and_sm_90(tmp_path):
    pytest.importorskip("triton")
    output = python("-m", "tests.kernels.compile_for_gpus", env={"TRITON_CACHE_DIR": str(tmp_path)}).stdout
    built = [json.loads(line) for line in output.splitlines()]
    assert [each["sm"] for each in built] == [80] * 7 + [90] * 7
    assert all(each["cubin"] > 0 for each in built)
    # The only atomic is the ticket of the launch with several programs, and 16-bit logits load 16 bytes at once.
    assert [each["atomics"] for each in built[:7]] == [0, 0, 1, 0, 0, 0, 0]
    assert [each["wide_loads"] for each in built[4:6]] == [4, 4]


@pytest.fixture
def untried_kernels(monkeypatch):
    """Kernels that have not been loaded yet, for CPU tensors, and that fail as they do with no C compiler."""
    attempts = []

    def cannot_build(*args):
        attempts.append(args)
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(table, "cells_of", lambda data: None)
    monkeypatch.setattr(triton_loader, "find_spec", lambda name: True)
    monkeypatch.setattr(triton_loader.LazyKernel, "_has_warned", False)
    for kernel in (dispatch.KERNEL, logits.KERNEL):
        for name, value in {"device_type": "cpu", "_usable": None, "_launch": cannot_build}.items():
            monkeypatch.setattr(kernel, name, value)
    return attempts


def warnings_of_a_short_run():
    loss, perplexity = MeanLoss(), LogitsPerplexity()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for value in (1.0, 3.0):
            loss.update(torch.tensor(value))
            perplexity.update(torch.zeros(1, 4), torch.tensor([0]))
    assert (loss.compute(), perplexity.compute().item()) == (2, pytest.approx(4))
    return [str(each.message) for each in caught]


def test_a_kernel_that_cannot_build_warns_once_and_plain_torch_takes_over(untried_kernels):
    (message,) = warnings_of_a_short_run()
    assert "Failed to find C compiler" in message
    assert len(untried_kernels) == 2


def test_the_environment_variable_forces_plain_torch(untried_kernels, monkeypatch):
    monkeypatch.setenv("DDP_METRICS_PLAIN_TORCH", "1")
    assert warnings_of_a_short_run() == untried_kernels == []


def test_a_missing_triton_is_no_cause_for_a_warning(untried_kernels, monkeypatch):
    monkeypatch.setattr(triton_loader, "find_spec", lambda name: None)
    assert warnings_of_a_short_run() == untried_kernels == []
