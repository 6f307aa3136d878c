"""A name for an unnamed metric that is the same on every rank, whatever else some ranks have built."""

import copy
import os
import sys
from collections import Counter
from os.path import basename, dirname
from types import FrameType
from typing import Final, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torchmetrics

from ddp_metrics.sync.groups import is_distributed

_PACKAGE: Final = dirname(dirname(__file__))
_LIBRARIES: Final = tuple(dirname(module.__file__ or "") + os.sep for module in (torch, torchmetrics))

_built_alone: Counter[tuple[str, object]] = Counter()
# Metrics are counted anew in each default group, because the next group may join processes with different pasts.
_built_in: WeakKeyDictionary[object, Counter[tuple[str, object]]] = WeakKeyDictionary()


class Identity(NamedTuple):
    built: str
    """Where the metric was built, or the first of the originals that it is a copy of."""
    copied: str = ""
    """Where it was copied. Only the latest copy is named, so that a long chain of them does not grow."""

    def __str__(self) -> str:
        return f"{self.built}, {self.copied}" if self.copied else self.built


def new_identity(metric: object, group: object, *, syncs: bool, original: Identity | None = None) -> Identity:
    """The line that is building or copying `metric`, and how many that sync over `group` came from there before."""
    text = f"{'built' if original is None else 'copied'} at {_creation_site(metric)}"
    if syncs:
        built = _built_in.setdefault(dist.group.WORLD, Counter()) if is_distributed() else _built_alone
        origin = text if original is None else f"{original.built}, {text}", getattr(group, "group_name", None)
        built[origin] += 1
        text = text if built[origin] == 1 else f"{text} (number {built[origin]})"
    return Identity(text) if original is None else Identity(original.built, text)


def _creation_site(metric: object) -> str:
    frame: FrameType = sys._getframe()  # noqa: SLF001 - Python's documented way, and `inspect.stack` reads every file
    while frame.f_back is not None and _is_plumbing(frame, metric):
        frame = frame.f_back
    # Nodes may keep the same code in different folders.
    return f"{basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _is_plumbing(frame: FrameType, metric: object) -> bool:
    file = frame.f_globals.get("__file__") or ""
    # The programs at the top of this package are users of it.
    if dirname(dirname(file)) == _PACKAGE or file.startswith(_LIBRARIES) or file == copy.__file__:
        return True
    return frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is metric
