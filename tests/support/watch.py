"""Instruments that observe the code under test from outside."""

import logging
import sys
from contextlib import contextmanager
from traceback import walk_stack

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


@contextmanager
def collectives(group=None):
    """Yields a function that gives the number of collectives so far, by the group's own counter."""
    group = group or dist.group.WORLD
    start = group._get_sequence_number_for_group()
    yield lambda: group._get_sequence_number_for_group() - start


class Operations(TorchDispatchMode):
    """Records the operators that run, views aside."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


class _ReadingOperators(TorchDispatchMode):
    """Records the operators whose number or shape the host must wait for."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if name == "index":
            # It is tagged as having a dynamic shape, which is true only with a mask.
            is_read = any(index is not None and index.dtype is torch.bool for index in args[1])
        else:
            is_read = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if is_read:
            _record(self.reads, name)
        return operator(*args, **(kwargs or {}))


class _ReadingMethods(TorchFunctionMode):
    """Records the reads that run no operator when the tensor is on the CPU already."""

    def __init__(self, reads):
        super().__init__()
        self.reads = reads

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.cpu):
            _record(self.reads, function.__name__)
        return function(*args, **(kwargs or {}))


def _record(reads, name):
    stack = [(frame.f_globals.get("__name__", ""), line) for frame, line in walk_stack(sys._getframe(2))]
    # Triton's interpreter plays the GPU, and copies the kernel's arguments to do so.
    if all(module != "triton.runtime.interpreter" for module, _ in stack):
        module, line = next(each for each in stack if each[0] != __name__ and not each[0].startswith("torch."))
        reads.append(f"{name} at {module}:{line}")


@contextmanager
def no_host_sync(device, *, reads_on_cpu=False):
    """Fails if the block waits for a CUDA `device`. On the CPU, it fails for each read that would wait on a GPU.

    `reads_on_cpu` is for code that sees that its tensors are on the CPU, and reads them on purpose.
    """
    if torch.device(device).type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    elif reads_on_cpu:
        yield
    else:
        # Raised afterwards, since the code under test falls back to plain torch on any error in a kernel's launch.
        reads = []
        with _ReadingMethods(reads), _ReadingOperators(reads):
            yield
        assert not reads, f"on a GPU, the host would wait for {reads}"


@contextmanager
def log_lines():
    """Yields the list of messages that reach the package's logger."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("ddp_metrics")
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


def read_scalars(folder):
    """``{tag: [(step, value), ...]}`` from the TensorBoard event files in `folder`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
