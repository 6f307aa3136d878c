import gc
import os
from unittest.mock import patch

import pytest
from accelerate.state import AcceleratorState, GradientState

pytest.register_assert_rewrite("tests.huggingface.setups")


def _forget_accelerate():
    """It keeps its process group and precision for the life of a process."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def _on_a_rank(rank, check, *arguments):
    # Or else Accelerate chooses a number of threads. The pool restores the environment.
    os.environ["OMP_NUM_THREADS"] = "1"
    try:
        return check(*arguments)
    finally:
        _forget_accelerate()


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    with patch.dict(os.environ):
        yield
    _forget_accelerate()
    # A Trainer collects garbage at each run, which would walk through every model's module that has been imported.
    gc.collect()
    gc.freeze()


@pytest.fixture
def run_on(ranks, tmp_path):
    """`run_on(size, check, *arguments)` calls `check(folder, *arguments)` in this process, or on that many ranks."""

    def run(size, check, *arguments):
        if size == 1:
            return [check(tmp_path, *arguments)]
        return ranks(size, _on_a_rank, check, tmp_path, *arguments, deadline=240)

    return run


@pytest.fixture(params=[1, pytest.param(2, marks=pytest.mark.sweep)], ids=["alone", "2 ranks"])
def everywhere(request, run_on):
    return lambda check, *arguments: run_on(request.param, check, *arguments)
