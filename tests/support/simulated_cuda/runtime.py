"""Builds and loads runtime.cpp. It imports no torch, which looks for CUDA only once, as it loads."""

import ctypes
import fcntl
import subprocess
import sys
from functools import cache
from hashlib import sha256
from importlib.machinery import PathFinder
from pathlib import Path

SOURCE = Path(__file__).with_name("runtime.cpp")


def torch_folder():
    return Path(PathFinder.find_spec("torch").origin).parent


def build():
    torch = torch_folder()
    digest = sha256(SOURCE.read_bytes() + bytes(torch) + (torch / "version.py").read_bytes()).hexdigest()[:16]
    built = SOURCE.parent / "__pycache__" / f"runtime-{digest}.so"
    if not built.exists():
        built.parent.mkdir(exist_ok=True)
        with SOURCE.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not built.exists():
                partial = built.with_suffix(".part")
                command = ["c++", "-std=c++20", "-shared", "-fPIC", "-DNDEBUG", f"-I{torch}/include", SOURCE]
                # A conda environment has a C++ library of its own, which may be newer than the compiler's.
                linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib:{sys.prefix}/lib", "-lc10", "-ltorch_cpu"]
                subprocess.run([*command, *linking, "-o", partial], check=True)
                partial.rename(built)
    return built


@cache
def library():
    ctypes.CDLL(torch_folder() / "lib" / "libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
    loaded = ctypes.PyDLL(str(build()))
    loaded.move_to_device.argtypes = ctypes.c_void_p, ctypes.c_int, ctypes.c_bool
    loaded.move_to_device.restype = ctypes.c_bool
    return loaded


def device_count():
    return ctypes.c_int.in_dll(library(), "device_count")


def byte_counts(kind):
    """For each device, its "allocated", "peak" or "reserved" bytes."""
    return (ctypes.c_int64 * 128).in_dll(library(), f"{kind}_bytes")
