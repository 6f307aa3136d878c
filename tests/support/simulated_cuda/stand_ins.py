"""The functions of `torch.cuda`, and the profiler's view of the device."""

from contextlib import contextmanager
from inspect import isfunction
from types import SimpleNamespace

import torch

from tests.support.simulated_cuda import DEVICE_NAME, graphs, runtime, timeline
from tests.support.simulated_cuda.operators import generator, hidden_from_dynamo
from tests.support.simulated_cuda.timeline import index_of

PROPERTIES = SimpleNamespace(
    name=DEVICE_NAME,
    major=9,
    minor=0,
    multi_processor_count=4,
    total_memory=1 << 32,
    warp_size=32,
    gcnArchName=DEVICE_NAME,
)
SYNC_DEBUG_MODES = {"default": 0, "warn": 1, "error": 2}


def _exchange_device(index):
    previous = index_of()
    runtime.library().set_device(index_of(index))
    return previous if index >= 0 else -1


def _set_device(device):
    _exchange_device(index_of(device))


def _set_sync_debug_mode(mode):
    timeline.state.sync_debug_mode = SYNC_DEBUG_MODES[mode] if isinstance(mode, str) else mode


def _manual_seed_all(seed):
    for index in range(runtime.device_count().value):
        generator(index).manual_seed(seed)


def _reset_peak_memory_stats(device=None):
    runtime.byte_counts("peak")[index_of(device)] = torch.cuda.memory_allocated(device)


def _empty_cache():
    runtime.byte_counts("reserved")[:] = runtime.byte_counts("allocated")


CUDA = {
    "_lazy_init": lambda: None,
    "_exchange_device": _exchange_device,
    "_maybe_exchange_device": lambda index: _exchange_device(index),
    "is_initialized": lambda: True,
    "is_available": lambda: runtime.device_count().value > 0,
    "device_count": lambda: runtime.device_count().value,
    "current_device": lambda: index_of(),
    "set_device": _set_device,
    "get_device_properties": lambda device=None: PROPERTIES,
    "is_bf16_supported": lambda including_emulation=True: True,
    "Stream": timeline.Stream,
    "Event": timeline.Event,
    "current_stream": timeline.current_stream,
    "default_stream": timeline.default_stream,
    "set_stream": timeline.set_stream,
    "stream": timeline.stream,
    "synchronize": timeline.synchronize,
    "_sleep": timeline.sleep,
    "set_sync_debug_mode": _set_sync_debug_mode,
    "get_sync_debug_mode": lambda: timeline.state.sync_debug_mode,
    "CUDAGraph": graphs.CUDAGraph,
    "graph": graphs.graph,
    "is_current_stream_capturing": lambda: timeline.state.capture is not None,
    "empty_cache": _empty_cache,
    "memory_allocated": lambda device=None: runtime.byte_counts("allocated")[index_of(device)],
    "memory_reserved": lambda device=None: runtime.byte_counts("reserved")[index_of(device)],
    "max_memory_allocated": lambda device=None: runtime.byte_counts("peak")[index_of(device)],
    "reset_peak_memory_stats": _reset_peak_memory_stats,
    "manual_seed": lambda seed: generator(index_of()).manual_seed(seed),
    "manual_seed_all": _manual_seed_all,
    "get_rng_state": lambda device="cuda": generator(index_of(device)).get_state(),
    "set_rng_state": lambda state, device="cuda": generator(index_of(device)).set_state(state),
    "get_rng_state_all": lambda: [torch.cuda.get_rng_state(each) for each in range(torch.cuda.device_count())],
    "set_rng_state_all": lambda states: [torch.cuda.set_rng_state(each, at) for at, each in enumerate(states)],
}


@contextmanager
def _profile_device():
    kind = torch.autograd.DeviceType.CUDA
    with timeline.recording() as entries:
        yield SimpleNamespace(
            events=lambda: [SimpleNamespace(name=at.what, device_type=kind) for at in entries if at.kind == "launch"]
        )


def _new_storage(cls, *args, device=None, **options):
    if device is not None and torch.device(device).type == "cuda":
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *args, **options, **({} if device is None else {"device": device}))


def install():
    torch.UntypedStorage.__new__ = _new_storage
    for name, stand_in in CUDA.items():
        setattr(torch.cuda, name, hidden_from_dynamo(stand_in) if isfunction(stand_in) else stand_in)
    torch._C._accelerator_getStream = timeline.current_stream
    torch._C._accelerator_setStream = timeline.set_stream
    torch._C._accelerator_synchronizeDevice = timeline.synchronize
    real_profile = torch.profiler.profile

    class Profile(real_profile):
        def __new__(cls, *, activities=(), **options):
            on_device = list(activities or ()) == [torch.profiler.ProfilerActivity.CUDA]
            return _profile_device() if on_device else super().__new__(cls)

    torch.profiler.profile = Profile
