import gc
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from tests.support.interpreter import set_up_once_a_launch

# Triton reads this when it is first imported. With no GPU, its interpreter runs the real kernels on CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    # Accelerate imports DeepSpeed, which would say on stdout that it has found no GPU.
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
os.environ["MPLBACKEND"] = "Agg"
# TRL would report each Trainer that a test builds.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# The package is imported only where it is used, so that the process which hands out the tests starts at once.


def pytest_collectstart():
    # The tests for a GPU also run where Lightning is not installed.
    with suppress(ModuleNotFoundError):
        import tests.support.warm_start  # noqa: F401


def pytest_collection_finish():
    if not torch.cuda.is_available() and find_spec("triton"):
        set_up_once_a_launch(import_module("triton.runtime.interpreter"))
    gc.freeze()


def pytest_unconfigure():
    # Or else Triton reports its frozen objects as leaks.
    gc.unfreeze()


def is_slow(item):
    """Whether it belongs to the sweep for what it uses, beside the tests that are marked so one by one."""
    backend = getattr(item, "callspec", None) and item.callspec.params.get("backend")
    if backend == "interpreter":
        return not item.get_closest_marker("quick_in_the_interpreter")
    # These start processes of their own, which takes as long as a hundred other tests.
    return bool({"stub", "three_ranks"} & {*item.fixturenames}) or item.name == "ddp_metrics.testing.check_metric"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_slow, items):
        item.add_marker(pytest.mark.sweep)
    # The longest test goes first, so that the others run beside it.
    items.sort(key=lambda item: not item.name.startswith("test_a_rehearsal_of_all"))
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session")
def ranks():
    from tests.support.ranks import Ranks

    pool = Ranks()
    yield pool
    pool.close()


@dataclass
class Backend:
    device: str
    uses_kernels: bool
    is_cpu_path: bool

    def tensor(self, data, dtype=None):
        return torch.as_tensor(data, dtype=dtype).to(self.device)

    def no_sync(self, *, reads_on_cpu=False):
        from tests.support.watch import no_host_sync

        # The CPU path works in Python floats, so it reads its input on purpose.
        return no_host_sync(self.device, reads_on_cpu=reads_on_cpu or self.is_cpu_path)


@pytest.fixture(
    params=[
        "cpu",
        "plain",
        "interpreter",
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("cuda-plain", marks=pytest.mark.gpu),
    ]
)
def backend(request, monkeypatch):
    """Each way to run an update: the CPU path, plain torch and the Triton kernels, on the CPU and on CUDA."""
    from ddp_metrics.kernels import paths

    kind = request.param
    uses_kernels = kind in ("interpreter", "cuda")
    if uses_kernels:
        pytest.importorskip("triton")
    if kind == "interpreter" and "TRITON_INTERPRET" not in os.environ:
        pytest.skip("the kernels run on the GPU instead")
    if kind in ("plain", "interpreter"):
        monkeypatch.setattr(paths, "has_cpu_path", False)
    monkeypatch.setattr(paths, "kernel_device_type", {"interpreter": "cpu", "cuda": "cuda"}.get(kind))
    yield Backend("cuda" if kind.startswith("cuda") else "cpu", uses_kernels, kind == "cpu")
    if uses_kernels:
        path = paths.describe_path(torch.device(paths.kernel_device_type))
        assert path == "Triton kernels", "a kernel failed, and plain torch stood in"
