"""Takes snapshots from one rank's to all ranks': check the ranks, pack, reduce, unpack."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from ddp_metrics.core.results import Snapshot
from ddp_metrics.state.parts import Packed, Part
from ddp_metrics.sync.groups import ranks_of
from ddp_metrics.sync.payload import Payload, Route, reduce_with_function
from ddp_metrics.sync.rank_check import Agenda, agree, excerpt
from ddp_metrics.sync.waiting import Wait


class SyncSettings(NamedTuple):
    """How the ranks come together for one reduction."""

    route: Route | None
    agenda: Agenda
    check_ranks: bool
    timeout: float | None


class Reduction:
    """A reduction under way. Once it has finished, its snapshots are those of all ranks."""

    def __init__(self, parts: list[Part], payload: Payload | None = None) -> None:
        self._parts, self._payload = parts, payload

    @property
    def devices(self) -> set[torch.device]:
        return set() if self._payload is None else {self._payload.device}

    def done(self) -> bool:
        return self._payload is None or self._payload.done()

    def verify(self) -> None:
        if self._payload is not None:
            self._payload.verify()

    def finish(self) -> None:
        """It waits for the payload, and starts no collective."""
        if self._payload is not None:
            packed, self._payload = self._payload.unpack(), None
            _unpack(self._parts, packed)


def start_reduction(snapshots: Iterable[Snapshot], settings: SyncSettings) -> Reduction:
    snapshots = list(snapshots)
    parts, route = [part for snapshot in snapshots for part in snapshot.parts], settings.route
    if route is None:
        return Reduction(parts)
    for snapshot in snapshots:
        snapshot.is_of_several_ranks = route.gather is not None or route.group.size() > 1
    if route.gather is not None:
        # The function takes tensors as they are, so there is nothing to agree on but this rank's own shapes.
        for part in parts:
            part.agree(part.notes())
        packed = [part.pack() for part in parts]
        with Wait(f"The `dist_sync_fn` of {excerpt(settings.agenda.title)}"):
            reduced = reduce_with_function(packed, route.gather, route.group)
        _unpack(parts, reduced)
        return Reduction(parts)

    if settings.check_ranks or any(part.needs_meeting for part in parts):
        notes = {str(index): notes for index, part in enumerate(parts) if (notes := part.notes())}
        agreed = agree(ranks_of(route.group), settings.agenda, notes, settings.timeout)
        for index, part in enumerate(parts):
            part.agree(agreed.get(str(index), []))
    if not parts:
        return Reduction(parts)
    return Reduction(parts, Payload([part.pack() for part in parts], settings.agenda, route.group, settings.timeout))


def _unpack(parts: list[Part], packed: list[Packed]) -> None:
    for part, reduced in zip(parts, packed, strict=True):
        part.unpack(reduced)
