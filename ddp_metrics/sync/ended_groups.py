"""Notices that this process was one of several ranks, and is now alone."""

import os
from typing import Final
from weakref import ref

import torch
import torch.distributed as dist

from ddp_metrics.sync.groups import is_distributed


class _DefaultGroups:
    """What is known of the default groups so far. torch tells nobody when it makes or destroys one."""

    def __init__(self) -> None:
        self.seen = 0
        self.latest: ref[dist.ProcessGroup] | None = None
        self.had_peers = False


_GROUPS: Final = _DefaultGroups()


def ended_group() -> int | None:
    """A number that stands for the default group, if that had several ranks and has been destroyed; else None."""
    if torch.compiler.is_compiling() or not dist.is_available():
        return None
    if is_distributed():
        world = dist.group.WORLD
        if world is not None and (_GROUPS.latest is None or _GROUPS.latest() is not world):
            _GROUPS.seen, _GROUPS.latest = _GROUPS.seen + 1, ref(world)
            _GROUPS.had_peers = world.size() > 1 and dist.get_backend(world) != "fake"
        return None
    if _GROUPS.seen:
        return _GROUPS.seen if _GROUPS.had_peers else None
    # A group may have come and gone with no call of ours in between. This is the only trace that torch keeps of it.
    backend = getattr(dist.distributed_c10d, "_backend", None)
    return 0 if backend not in (None, dist.Backend.UNDEFINED, "fake") and os.environ.get("WORLD_SIZE") != "1" else None
