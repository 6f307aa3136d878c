"""A name for an unnamed metric that is the same on every rank, whatever else some ranks have built."""

import sys
from collections import Counter
from os.path import basename
from types import FrameType
from typing import Final
from weakref import WeakKeyDictionary

import torch.distributed as dist

from ddp_metrics.sync.groups import is_distributed

_PLUMBING: Final = ("ddp_metrics.metrics.", "ddp_metrics.sync.", "torchmetrics.", "torch.", "copy.")

_built_alone: Counter[tuple[str, object]] = Counter()
# Counted anew in each default group, because the next one may join processes with different pasts.
_built_in: WeakKeyDictionary[object, Counter[tuple[str, object]]] = WeakKeyDictionary()


def new_identity(metric: object, group: object, *, syncs: bool, copy_of: str | None = None) -> str:
    """The line that is building or copying `metric`, and how many that sync over `group` came from there before."""
    site = _creation_site(metric)
    identity = f"built at {site}" if copy_of is None else f"{copy_of}, copied at {site}"
    if not syncs:
        return identity
    built = _built_in.setdefault(dist.group.WORLD, Counter()) if is_distributed() else _built_alone
    origin = identity, getattr(group, "group_name", None)
    built[origin] += 1
    return identity if built[origin] == 1 else f"{identity} (number {built[origin]})"


def _creation_site(metric: object) -> str:
    frame: FrameType = sys._getframe()
    while frame.f_back is not None and _is_plumbing(frame, metric):
        frame = frame.f_back
    # Nodes may keep the same code in different folders.
    return f"{basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _is_plumbing(frame: FrameType, metric: object) -> bool:
    if f"{frame.f_globals.get('__name__')}.".startswith(_PLUMBING):
        return True
    return frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is metric
