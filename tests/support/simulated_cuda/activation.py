"""Puts the simulation in place as torch and Triton are imported. A process that needs neither pays nothing."""

import gc
import os
import sys
from functools import partial
from importlib.machinery import PathFinder

from tests.support.simulated_cuda import DEVICES_VARIABLE, runtime


def _load_runtime():
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    runtime.device_count().value = 0 if is_hidden else int(os.environ[DEVICES_VARIABLE])


def _patch_torch(torch):
    from tests.support.simulated_cuda import collectives, operators, stand_ins

    for part in (operators, collectives, stand_ins):
        part.install()
    # The engine's own threads would not see the current stream, and do not survive a fork.
    torch.autograd.set_multithreading_enabled(False)


def _patch_compiler(patch, module):
    from tests.support.simulated_cuda import compilers

    getattr(compilers, patch)(module)


PATCHES = {
    "torch": _patch_torch,
    "torch._inductor.compile_fx": partial(_patch_compiler, "patch_inductor"),
    "triton.runtime.interpreter": partial(_patch_compiler, "patch_interpreter"),
}


class _Patcher:
    def find_spec(self, name, path, target=None):
        if name not in PATCHES or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            if name == "torch":
                _load_runtime()
            execute(module)
            PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


def activate():
    if DEVICES_VARIABLE in os.environ:
        os.environ["TRITON_INTERPRET"] = "1"
        # A rehearsal is many short processes, which would spend much of their lives collecting no garbage.
        gc.set_threshold(100_000)
        sys.meta_path.insert(0, _Patcher())
