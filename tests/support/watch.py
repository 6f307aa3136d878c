"""Instruments that observe the code under test from outside."""

import logging
from contextlib import contextmanager

import torch
import torch.distributed as dist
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


@contextmanager
def no_host_sync(device):
    if torch.device(device).type != "cuda":
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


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
