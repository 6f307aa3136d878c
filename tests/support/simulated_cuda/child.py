"""Lets an ordinary test run a function on the simulated device, in a process that all tests share.

The function must be defined at the top of a module. Tensors in its result come back as numbers and lists.
"""

import atexit
import os
import pickle
import signal
import sys
import traceback
from contextlib import suppress
from functools import cache
from importlib import import_module
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from subprocess import DEVNULL

import pytest
import torch

from tests.support import programs
from tests.support.ranks import Ranks, _plain
from tests.support.simulated_cuda import environment, obstacle, runtime

DEADLINE_SECONDS = 120


def simulation(devices=1):
    """The variables for a program that is to run on the simulated device. It skips the test where none can."""
    if reason := obstacle():
        pytest.skip(reason)
    return environment(devices)


def on_simulated_cuda(function, *args, devices=1):
    """Return ``function(*args)``, from a process that sees that many GPUs."""
    _, pipe = _child()
    try:
        pipe.send_bytes(pickle.dumps((devices, function, *args)))
        assert pipe.poll(DEADLINE_SECONDS), f"{function.__name__} missed the deadline"
        succeeded, result = pipe.recv()
        assert succeeded, f"{function.__name__} failed on the simulated device:\n{result}"
    except BaseException:
        _close()
        raise
    return result


def on_simulated_ranks(size, function, *args, backend="nccl", devices=None):
    """Return ``function(rank, *args)`` of each rank. They see a GPU for each rank, and none has chosen its own."""
    return on_simulated_cuda(_run_ranks, size, backend, devices or size, function, *args)


@cache
def _child():
    ours, theirs = Pipe()
    streams = {"stdin": DEVNULL, "pass_fds": [theirs.fileno()]}
    process = programs.start("-m", __name__, theirs.fileno(), env=simulation(), **streams)
    theirs.close()
    return process, ours


@atexit.register
def _close():
    if _child.cache_info().currsize:
        process, _ = _child()
        _child.cache_clear()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _with_devices(devices, function, *args):
    runtime.device_count().value = devices
    torch.cuda.set_device(0)
    torch.cuda.empty_cache()
    try:
        return function(*args)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def _on_rank(rank, devices, function, *args):
    return _with_devices(devices, function, rank, *args)


_pool = cache(Ranks)


def _run_ranks(size, backend, devices, function, *args):
    return _pool()(size, _on_rank, devices, function, *args, backend=backend)


def _serve(pipe):
    with suppress(EOFError):
        while task := pipe.recv_bytes():
            try:
                pipe.send((True, _plain(_with_devices(*pickle.loads(task)))))
            except BaseException:
                pipe.send((False, traceback.format_exc()))
    if _pool.cache_info().currsize:
        _pool().close()


if __name__ == "__main__":
    # Under its own name, which is the one that the tasks refer to.
    import_module(__spec__.name)._serve(Connection(int(sys.argv[1])))
