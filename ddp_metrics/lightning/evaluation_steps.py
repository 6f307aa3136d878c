"""The step values of an evaluation. They wait for the loader's end, since some ranks may run more batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any

from torch import Tensor

from ddp_metrics.core.results import Snapshot, map_tensors
from ddp_metrics.ledger.entry import Group, Sums
from ddp_metrics.ledger.sheet import copy_of, sums_in
from ddp_metrics.lightning.logged import STEP, Logged, LoggedMetric, LoggedNumber, Parts
from ddp_metrics.reporting.report import flat_values
from ddp_metrics.state.parts import Part
from ddp_metrics.sync.collectives import gather_objects
from ddp_metrics.sync.groups import global_rank, global_ranks_of
from ddp_metrics.sync.payload import Route

Pairs = list[tuple[Logged, Any]]


class EvaluationSteps:
    def __init__(self) -> None:
        self._first_step: int | None = None
        self._numbers: dict[int, tuple[list[tuple[str, Group]], Tensor]] = {}
        self._states: dict[int, dict[str, Snapshot | None]] = {}
        self._local_values: dict[int, Pairs] = {}
        """These three are by the batch's index. A key goes by its label."""

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def keep(self, step: int, logged: Sequence[Logged]) -> None:
        """Called after each batch, with what that has logged on step."""
        if self._first_step is None:
            self._first_step = step
        if not logged:
            return
        index = step - self._first_step
        numbers = [entry for entry in logged if isinstance(entry, LoggedNumber)]
        rows = {(entry.label, group): row for entry in numbers for group, row in entry.rows_of_step().items()}
        self._numbers[index] = list(rows), copy_of(row.tallies[STEP] for row in rows.values())
        metrics = [entry for entry in logged if isinstance(entry, LoggedMetric)]
        self._states[index] = {entry.label: entry.snapshot for entry in metrics if entry.step_states is not None}
        self._local_values[index] = [(entry, entry.local_value) for entry in metrics if entry.step_states is None]

    def reduced(
        self, logged: Mapping[str, Logged], route: Route | None, as_parts: Callable[[Pairs], list[Parts]]
    ) -> list[tuple[int, Pairs]]:
        """Each batch's step on this rank's axis, and its values over all ranks. Every rank must call it."""
        mine: dict[tuple[int, str], Any] = {}
        for index, (keys, copied) in self._numbers.items():
            for (label, group), sums in zip(keys, sums_in(copied), strict=True):
                mine.setdefault((index, label), {})[group] = sums
            mine |= {(index, label): states and _on_host(states) for label, states in self._states[index].items()}
        shares: dict[tuple[int, str], dict[int, Any]] = {}
        for rank, theirs in [(global_rank(), mine)] if route is None else enumerate(gather_objects(mine)):
            for place, share in theirs.items():
                shares.setdefault(place, {})[rank] = share
        values = [(logged[label], _merged(logged[label], by_rank)) for (_, label), by_rank in shares.items()]
        batches: dict[int, Pairs] = {
            index: [(entry, flat_values({"": value})) for entry, value in pairs]
            for index, pairs in self._local_values.items()
        }
        for (index, label), parts in zip(shares, as_parts(values), strict=True):
            batches.setdefault(index, []).append((logged[label], parts))
        return [((self._first_step or 0) + index, batches[index]) for index in sorted(batches)]


def _on_host(snapshot: Snapshot) -> Snapshot:
    parts: list[Part] = [copy(part) for part in snapshot.parts]
    for part in parts:
        vars(part).update(map_tensors(vars(part), Tensor.cpu))
    return Snapshot(parts)


def _merged(logged: Logged, by_rank: dict[int, Any]) -> Any:
    """A number's sums by group, or a metric's result."""
    if not isinstance(logged, LoggedMetric):
        by_group: dict[Group, Sums] = {}
        for group, sums in (item for share in by_rank.values() for item in share.items()):
            by_group[group] = by_group.get(group, Sums()).merged(sums)
        return by_group
    member = logged.member
    ranks = [global_rank()] if member.route() is None else global_ranks_of(member.metric.process_group)
    snapshots = [by_rank[rank] for rank in ranks if rank in by_rank]
    if not snapshots or None in snapshots or logged.step_states is None:
        return None
    for other in snapshots[1:]:
        snapshots[0].absorb(other)
    return logged.step_states.value_of(snapshots[0])
