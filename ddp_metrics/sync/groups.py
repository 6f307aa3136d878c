"""What a reduction needs to know about a process group."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from typing import Any, Final
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from ddp_metrics.kernels.devices import CPU
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.mailbox import Mailbox
from ddp_metrics.sync.own_device import own_device
from ddp_metrics.sync.rendezvous import Rendezvous

_BLOCKING_WAIT_VARIABLES: Final = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")
_TRUE: Final = ("1", "y", "yes", "t", "true")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def global_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def resolve(group: Any) -> dist.ProcessGroup:
    """The group that a `process_group` argument stands for, given that torch.distributed is set up."""
    if group is None:
        group = dist.group.WORLD
    elif isinstance(group, GroupReference):
        group = group.find()
    if not isinstance(group, dist.ProcessGroup):
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise SyncError(
                f"Rank {dist.get_rank()} is not a member of the `process_group` that it was given. Give each rank "
                "the group that it belongs to, or compute on the members only."
            )
        raise TypeError(f"`process_group` must be a ProcessGroup, such as `mesh.get_group('dp')`, got {group!r}.")
    return group


def group_to_reduce_over(group: Any) -> dist.ProcessGroup | None:
    """None where this process is alone: with no group, or on the "fake" backend of a dry run, which sends nothing."""
    if not is_distributed():
        return None
    resolved = resolve(group)
    if group is not None and is_destroyed(resolved):
        raise SyncError(
            "This `process_group` has been destroyed. Pass one that was made since, or for a metric set "
            "`metric.process_group` to it."
        )
    return None if ranks_of(resolved).is_fake else resolved


def is_destroyed(group: dist.ProcessGroup | None) -> bool:
    # torch has no public list of the groups.
    return group not in dist.distributed_c10d._world.pg_map  # noqa: SLF001


def global_ranks_of(group: Any) -> list[int]:
    return ranks_of(resolve(group)).global_ranks if is_distributed() else [0]


def rank_and_size(group: Any) -> tuple[int, int]:
    """This rank's place in the group. A process with no group is one rank."""
    if not is_distributed():
        return 0, 1
    group = resolve(group)
    return group.rank(), group.size()


@dataclass(frozen=True)
class GroupReference:
    """Stands in for a process group in a pickle, which cannot hold a live one."""

    name: str
    ranks: tuple[int, ...]

    @classmethod
    def to(cls, group: Any) -> Any:
        if not is_distributed() or not isinstance(group, dist.ProcessGroup):
            return group
        return cls(group.group_name, tuple(dist.get_process_group_ranks(group)))

    def find(self) -> dist.ProcessGroup:
        # torch has no public list of the groups.
        for group, name in dist.distributed_c10d._world.pg_names.items():  # noqa: SLF001
            if name == self.name and tuple(dist.get_process_group_ranks(group)) == self.ranks:
                return group
        raise SyncError(
            f"This metric was pickled with a process group of ranks {list(self.ranks)}, which this process does not "
            "have. Set `metric.process_group` to the group to use."
        )


class GroupRanks:
    """Facts about one group, worked out once. It holds no reference to the group, so that can be destroyed."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
        self.is_fake = "fake" in backends.values()
        self.global_ranks = dist.get_process_group_ranks(group)
        self._rank = group.rank()
        # `group.get_group_store()` is newer than the oldest torch that is supported.
        store = dist.distributed_c10d._get_process_group_store(group)  # noqa: SLF001
        # A group's keys go by its name, which torch may also give to a group of other ranks.
        members = blake2b(str(self.global_ranks).encode(), digest_size=4).hexdigest()
        self.store = dist.PrefixStore(f"ddp_metrics/{members}", store)  # type: ignore[attr-defined]
        self._accelerator = next((kind for kind, name in backends.items() if kind != "cpu" and name != "gloo"), None)
        if backends.get("cpu", "gloo") != "gloo":
            self._accelerator = None
        self._takes_cuda = backends.get("cuda") == "gloo"
        self._device = group.bound_device_id
        self.is_warm = False
        self.occasions: Counter[str] = Counter()
        """How often this rank has had an `Attendance` of each name."""
        self.has_blocking_waits = any(os.environ.get(name, "").lower() in _TRUE for name in _BLOCKING_WAIT_VARIABLES)
        # Only the backend's options tell the group's timeout.
        backend = None if self.is_fake else group._get_backend(torch.device(self._accelerator or "cpu"))  # noqa: SLF001
        options = getattr(backend, "options", None)
        self.timeout: float = getattr(options, "_timeout", dist.default_pg_timeout).total_seconds()

    @cached_property
    def rendezvous(self) -> Rendezvous:
        return Rendezvous(self.store, self._rank, len(self.global_ranks))

    @cached_property
    def mailbox(self) -> Mailbox:
        return Mailbox(self.store, self._rank, len(self.global_ranks))

    @property
    def reduces_on_host(self) -> bool:
        return self._accelerator is None

    def payload_device(self, preferred: torch.device) -> torch.device:
        """Where a payload must be. The backend may not depend on the state's device: an idle rank's is the CPU."""
        if self._accelerator is None:
            return preferred if preferred.type == "cuda" and self._takes_cuda else CPU
        # The device is chosen once, since another device would need another communicator on every rank.
        if self._device is None:
            self._device = preferred if preferred.type == self._accelerator else own_device(self._accelerator)
        return self._device


_KNOWN: WeakKeyDictionary[dist.ProcessGroup, GroupRanks] = WeakKeyDictionary()
# A forked loader worker crashes if it frees a process group, whose threads it lacks. It would do so when it collects
# garbage that held one, such as a metric of a destroyed group. So a worker holds on to all that we know of.
_INHERITED: Final[list[dist.ProcessGroup]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _INHERITED.extend(_KNOWN))


def ranks_of(group: dist.ProcessGroup) -> GroupRanks:
    if (ranks := _KNOWN.get(group)) is None:
        ranks = _KNOWN[group] = GroupRanks(group)
    return ranks
