import os
import sys
from dataclasses import dataclass

import pytest
import torch

# Triton reads this when it is first imported. With no GPU, its interpreter runs the real kernels on CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
os.environ["MPLBACKEND"] = "Agg"

from ddp_metrics.kernels import dispatch, logits, table
from tests.support.ranks import Ranks
from tests.support.watch import no_host_sync


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks()
    yield pool
    pool.close()


@dataclass
class Backend:
    device: str
    uses_kernels: bool

    def tensor(self, data, dtype=None):
        return torch.as_tensor(data, dtype=dtype).to(self.device)

    def no_sync(self):
        return no_host_sync(self.device)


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
    kind = request.param
    kernels = dispatch.KERNEL, logits.KERNEL
    uses_kernels = kind in ("interpreter", "cuda")
    if uses_kernels:
        pytest.importorskip("triton")
    if kind == "interpreter" and "TRITON_INTERPRET" not in os.environ:
        pytest.skip("the kernels run on the GPU instead")
    if kind in ("plain", "interpreter"):
        monkeypatch.setattr(table, "cells_of", lambda data: None)
        for kernel in kernels:
            monkeypatch.setattr(kernel, "device_type", "cpu")
    for kernel in kernels:
        monkeypatch.setattr(kernel, "_usable", uses_kernels)
    yield Backend("cuda" if kind.startswith("cuda") else "cpu", uses_kernels)
    assert all(kernel._usable is uses_kernels for kernel in kernels), "a kernel failed, and plain torch stood in"
