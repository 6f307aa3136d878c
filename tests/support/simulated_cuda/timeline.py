"""Streams and events. Work runs at once, but the order that a GPU would promise is tracked and enforced.

A clock maps each stream to the number of its launches that are certain to have ended.
"""

import threading
import time
import warnings
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import torch

from tests.support.simulated_cuda.runtime import device_count, library

CYCLES_PER_SECOND = 2e9


class Entry(NamedTuple):
    kind: str
    """"launch", "record", "wait" or "host sync"."""
    what: object
    """The name of the operator or kernel, or the event."""
    stream: "Stream"
    operands: tuple = ()
    """A launch's ``(place, dtype, shape)`` for each tensor. A place is "cuda:N", "pinned" or "pageable"."""


class StreamOrderError(AssertionError):
    """On a GPU, this would have met memory that another stream may still be writing."""


class _State:
    sync_debug_mode = 0
    capture = None
    """The graph that is being captured."""


state = _State()
_recordings = []
_host_clock = {}
_streams = {}
_stream_ids = count(1)
_thread = threading.local()


@contextmanager
def recording():
    """Yields a list that gains an `Entry` for all that is queued, recorded and waited for in the block."""
    _recordings.append(entries := [])
    try:
        yield entries
    finally:
        _recordings.pop()


def _note(kind, what, stream, tensors=()):
    # A kernel's check runs once, beside its compilation. Were it recorded, each test would depend on those before it.
    if threading.current_thread().name == "ddp_metrics kernel check":
        return
    for entries in _recordings:
        operands = tuple((_place(each), each.dtype, tuple(each.shape)) for each in tensors)
        entries.append(Entry(kind, what, stream, operands))


def _place(tensor):
    return str(tensor.device) if tensor.is_cuda else "pinned" if tensor.is_pinned() else "pageable"


def _merge(clock, other):
    for stream, launches in list(other.items()):
        clock[stream] = max(clock.get(stream, 0), launches)


def index_of(device=None):
    if isinstance(device, (str, torch.device)):
        if torch.device(device).type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = torch.device(device).index
    if device is None or device < 0:
        return library().get_device()
    if device >= device_count().value:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._is_timed, self._stream, self._clock, self._ready_at = enable_timing, None, {}, 0.0

    def record(self, stream=None):
        self._take(stream or current_stream())
        _note("record", self, self._stream)

    def _take(self, stream):
        self._stream, self._clock = stream, dict(stream._clock)
        self._ready_at = max(stream._busy_until, time.monotonic())
        return self

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        is_ready = time.monotonic() >= self._ready_at
        if is_ready:
            _merge(_host_clock, self._clock)
        return is_ready

    def synchronize(self):
        _note("host sync", self, self._stream)
        self._block()

    def _block(self):
        if state.capture is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        while not self.query():
            time.sleep(0.001)

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed and self._stream and end._stream and self.query() and end.query()):
            raise RuntimeError("Both events must have been made with enable_timing=True, recorded and completed.")
        return 1000 * (end._ready_at - self._ready_at)


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, *, stream_id=None):
        stream_id = next(_stream_ids) if stream_id is None else stream_id
        kind = int(torch.autograd.DeviceType.CUDA)
        self = super().__new__(cls, stream_id=stream_id, device_index=index_of(device), device_type=kind)
        self._clock, self._busy_until, self.cuda_stream = {}, 0.0, stream_id
        _streams[self.device_index, stream_id] = self
        return self

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        _note("wait", event, self)
        _merge(self._clock, event._clock)
        self._busy_until = max(self._busy_until, event._ready_at)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def query(self):
        return Event()._take(self).query()

    def synchronize(self):
        host_sync("Stream.synchronize", self)


def default_stream(device=None):
    return _streams.get((index_of(device), 0)) or Stream(device, stream_id=0)


def current_stream(device=None):
    return vars(_thread).get(f"stream{index_of(device)}") or default_stream(device)


def set_stream(chosen):
    library().set_device(chosen.device_index)
    vars(_thread)[f"stream{chosen.device_index}"] = chosen


@contextmanager
def stream(chosen):
    previous = [] if chosen is None else [current_stream(chosen.device), current_stream()]
    if chosen is not None:
        set_stream(chosen)
    try:
        yield
    finally:
        for each in previous:
            set_stream(each)


def synchronize(device=None):
    """As in torch, the sync debug mode does not see this."""
    _note("host sync", "synchronize", current_stream(device))
    for each in list(_streams.values()):
        if each.device_index == index_of(device):
            Event()._take(each)._block()


def sleep(cycles):
    """Keep the current stream busy. It is the only work that takes simulated time."""
    busy = current_stream()
    launch("sleep", busy, [], [])
    busy._busy_until = max(busy._busy_until, time.monotonic()) + cycles / CYCLES_PER_SECOND


def host_sync(cause, awaited):
    if state.sync_debug_mode == 2:
        raise RuntimeError("called a synchronizing CUDA operation")
    if state.sync_debug_mode == 1:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
    _note("host sync", cause, awaited)
    Event()._take(awaited)._block()


def launch(name, queue, operands, written):
    """Queue work, and raise unless the latest write to each operand is certain to have ended by then."""
    _note("launch", name, queue, operands)
    clock = queue._clock
    _merge(clock, _host_clock)
    for tensor in operands:
        if write := getattr(tensor.untyped_storage(), "last_write", None):
            writer, other, launches = write
            if clock.get(other, 0) < launches:
                raise StreamOrderError(f"{name} on {queue} has not waited for {writer} on {other}.")
    clock[queue] = clock.get(queue, 0) + 1
    mark_written(name, queue, written)


def mark_written(name, queue, tensors):
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.untyped_storage().last_write = name, queue, queue._clock[queue]
