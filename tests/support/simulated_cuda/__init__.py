"""A simulated CUDA device on the CPU build of torch, to rehearse code that is meant for a GPU.

    python -m tests.support.simulated_cuda [--devices N] COMMAND ...

Tensors on it are plain tensors with real values, kept in host memory. It raises where CUDA would: for mixed devices,
a forbidden host sync, or two NCCL ranks on one GPU. It also raises for a read that has not waited for the stream that
wrote. It shows no speed, no race within a kernel, and nothing of Triton's compiler, of Inductor or of NCCL itself.

`child.py` runs single functions on it, and `timeline.recording()` shows what they queue.
"""

import os
import shutil
import sys
from pathlib import Path

from tests.support.simulated_cuda import runtime

DEVICE_NAME = "SIMULATED CUDA device (on the CPU: no result on hardware)"
DEVICES_VARIABLE = "SIMULATED_CUDA_DEVICES"


def obstacle():
    """Why the simulation cannot run here, or None."""
    if sys.platform != "linux" or shutil.which("c++") is None:
        return "the simulated CUDA device needs Linux and a C++ compiler"
    if any((runtime.torch_folder() / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip", "xpu")):
        return "the simulated CUDA device needs a CPU build of torch"
    return None


def environment(devices=1):
    """The variables that switch the simulation on, for a process and all its children."""
    runtime.build()
    here = Path(__file__).parent
    paths = [str(here / "startup"), str(here.parents[2]), os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTEST_PLUGINS": f"{__name__}.pytest_plugin",
        DEVICES_VARIABLE: str(devices),
    }
