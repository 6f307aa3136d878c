"""Triton's real compiler and launcher on a CUDA driver that runs nothing.

CPU tensors stand in for a GPU's. That shows host time, kernel variants and arguments, but no result and no device time.
"""

import ctypes
import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

from ddp_metrics.kernels import checks, paths
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.kernels.trial import Trial, WrongResultError

LIBRARY = "libcuda.so.1"


def build(folder: Path) -> dict[str, str]:
    """Compile the driver into `folder`. Returns the environment of a new process that is to use it."""
    source = Path(__file__).with_suffix(".c")
    command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", source]
    subprocess.run([*command, "-o", folder / LIBRARY], check=True)
    # Triton 3.4 links against this name.
    (folder / "libcuda.so").symlink_to(LIBRARY)
    return {
        "TRITON_LIBCUDA_PATH": str(folder),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "0",
    }


class Launch(NamedTuple):
    """All that the driver is told."""

    function: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    stream: int
    arguments: tuple[bytes, ...]


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_size_t),
    )


_Observer = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Config), ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p))


class StubDriver:
    """Make one in a process with the environment from `build`. From then on, updates on the CPU launch the kernels."""

    def __init__(self) -> None:
        import triton
        from triton.backends.nvidia.driver import CudaDriver
        from triton.compiler import CompiledKernel

        self.device, self.stream = 0, 0
        self.capabilities = {0: (9, 0), 1: (8, 0)}
        self.loaded: dict[int, Any] = {}
        """Each compiled kernel that has been loaded, by its function's handle."""
        self._library = ctypes.CDLL(os.path.join(os.environ["TRITON_LIBCUDA_PATH"], LIBRARY), ctypes.RTLD_GLOBAL)

        driver = CudaDriver()
        driver.get_current_device = lambda: self.device
        driver.get_current_stream = lambda device: self.stream
        driver.get_device_capability = self.capabilities.__getitem__
        triton.runtime.driver.set_active(driver)
        load = CompiledKernel._init_handles

        def load_and_note(kernel: Any) -> None:
            load(kernel)
            self.loaded[kernel.function] = kernel

        CompiledKernel._init_handles = load_and_note
        paths.treat_cpu_as_accelerator()
        # No kernel that runs nothing can pass its check. The checks still do all their work, but cannot fail.
        checks.compare = partial(_ignoring_wrong_results, checks.compare)

    @property
    def launches(self) -> int:
        return ctypes.c_uint64.in_dll(self._library, "stub_launches").value

    def fail_next(self, call: str, status: int) -> None:
        """Make the next "load" or "launch" return a CUDA error: 2 is out of memory."""
        ctypes.c_int.in_dll(self._library, f"stub_{call}_status").value = status

    @contextmanager
    def ordinary_launches(self) -> Iterator[None]:
        """Launch as on a version of Triton that the package does not know."""
        with ExitStack() as patches:
            patches.enter_context(patch("ddp_metrics.kernels.triton_launch.IS_DIRECT", False))
            for launcher in _launchers():
                patches.enter_context(patch.object(launcher, "_built", {}))
            yield

    @contextmanager
    def nothing_in_memory(self) -> Iterator[None]:
        """As in a new process: no variant has been loaded or checked."""
        with self.nothing_checked(), ExitStack() as patches:
            for launcher in _launchers():
                patches.enter_context(patch.dict(launcher.kernel.device_caches, clear=True))
            yield

    @contextmanager
    def nothing_compiled(self) -> Iterator[None]:
        """Hide the cache on disk too."""
        with TemporaryDirectory() as folder, patch.dict(os.environ, TRITON_CACHE_DIR=folder), self.nothing_in_memory():
            yield

    @contextmanager
    def nothing_checked(self) -> Iterator[None]:
        """Every variant must pass its check again, but none is compiled again."""
        with ExitStack() as patches:
            for launcher in _launchers():
                patches.enter_context(patch.multiple(launcher, passed=set(), _built={}))
            yield

    @contextmanager
    def recording(self) -> Iterator[list[Launch]]:
        """The launches of updates, without those of the kernels' checks."""
        launches: list[Launch] = []

        def record(config: Any, function: int, parameters: Any) -> None:
            if Trial.current() is not None:
                return
            config = config.contents
            sizes = _parameter_sizes(self.loaded[function])
            arguments = tuple(ctypes.string_at(parameters[index], size) for index, size in enumerate(sizes))
            launches.append(
                Launch(function, tuple(config.grid), tuple(config.block), config.shared_bytes, config.stream, arguments)
            )

        observer, slot = _Observer(record), ctypes.c_void_p.in_dll(self._library, "stub_observer")
        slot.value = ctypes.cast(observer, ctypes.c_void_p).value
        try:
            yield launches
        finally:
            slot.value = None


def _ignoring_wrong_results(compare: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with suppress(WrongResultError):
        compare(*args, **kwargs)


def _launchers() -> list[Any]:
    from ddp_metrics.kernels.triton_launch import Launcher

    modules = [vars(module.on(CPU)) for module in paths.MODULES]
    return [each for module in modules for each in module.values() if isinstance(each, Launcher)]


def _parameter_sizes(kernel: Any) -> list[int]:
    declarations = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.S)[1]
    return [max(int(bits) // 8, 1) for bits in re.findall(r"\.param \.[a-z](\d+)", declarations)]


def loop_instructions(kernel: Any) -> list[str]:
    """The machine instructions of a compiled kernel's longest loop."""
    from triton import knobs

    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        path = os.path.dirname(knobs.nvidia.nvdisasm.path) + os.pathsep + os.environ["PATH"]
        listing = subprocess.check_output(
            [knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True, env={**os.environ, "PATH": path}
        )
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?) ?;", listing)}
    jumps = [(int(jump[1], 16), at) for at, text in code.items() if (jump := re.search(r"BRA.* 0x(\w+)", text))]
    start, end = max(jumps, key=lambda jump: jump[1] - jump[0])
    return [text for at, text in code.items() if start <= at <= end]
