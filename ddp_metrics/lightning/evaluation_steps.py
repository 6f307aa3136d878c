"""The step values of an evaluation. They wait for the loader's end, since some ranks may run more batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import reduce
from typing import Any

from torch import Tensor

from ddp_metrics.core.results import Snapshot, map_tensors
from ddp_metrics.lightning.logged import Key, Logged, LoggedMetric, LoggedNumber, Sums, stacked_rows, sums_of
from ddp_metrics.state.parts import Part
from ddp_metrics.sync.collectives import gather_objects
from ddp_metrics.sync.groups import global_rank, global_ranks_of

Pairs = list[tuple[Logged, Any]]


class EvaluationSteps:
    def __init__(self) -> None:
        self._first_step: int | None = None
        self._numbers: dict[int, tuple[list[Key], Tensor]] = {}
        self._states: dict[int, dict[Key, Snapshot]] = {}
        self._local_values: dict[int, Pairs] = {}
        """These three are by the batch's index."""

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def keep(self, step: int, logged: Sequence[Logged]) -> None:
        """Called after each batch, with what that has logged on step."""
        if self._first_step is None:
            self._first_step = step
        if not logged:
            return
        index = step - self._first_step
        numbers = [each for each in logged if isinstance(each, LoggedNumber)]
        metrics = [each for each in logged if isinstance(each, LoggedMetric)]
        self._numbers[index] = [each.key for each in numbers], stacked_rows([each.step_tally for each in numbers])
        self._states[index] = {each.key: each.snapshot for each in metrics if each.snapshot is not None}
        self._local_values[index] = [(each, each.local_value) for each in metrics if each.snapshot is None]

    def reduced(
        self, logged: Mapping[Key, Logged], transformed: Callable[[Pairs], list[Any]]
    ) -> list[tuple[int, Pairs]]:
        """Each batch's step on this rank's axis, and its values over all ranks. Every rank must call it."""
        mine: dict[tuple[int, Key], Any] = {}
        for index, (keys, rows) in self._numbers.items():
            mine |= {(index, key): sums for key, sums in zip(keys, sums_of(rows), strict=True)}
            mine |= {(index, key): _on_host(states) for key, states in self._states[index].items()}
        shares: dict[tuple[int, Key], dict[int, Any]] = {}
        for rank, theirs in enumerate(gather_objects(mine)):
            for place, share in theirs.items():
                shares.setdefault(place, {})[rank] = share
        values = [(logged[key], _value(logged[key], by_rank)) for (_, key), by_rank in shares.items()]
        batches = {index: list(pairs) for index, pairs in self._local_values.items()}
        for (index, key), value in zip(shares, transformed(values), strict=True):
            batches.setdefault(index, []).append((logged[key], value))
        return [((self._first_step or 0) + index, batches[index]) for index in sorted(batches)]


def _on_host(snapshot: Snapshot) -> Snapshot:
    parts: list[Part] = [copy(part) for part in snapshot.parts]
    for part in parts:
        vars(part).update(map_tensors(vars(part), Tensor.cpu))
    return Snapshot(parts)


def _value(logged: Logged, by_rank: dict[int, Any]) -> Any:
    if not isinstance(logged, LoggedMetric):
        return reduce(Sums.merged, by_rank.values()).value(logged.key.reduction)
    member = logged.member
    ranks = [global_rank()] if member.route() is None else global_ranks_of(member.metric.process_group)
    if not (snapshots := [by_rank[rank] for rank in ranks if rank in by_rank]):
        return None
    for other in snapshots[1:]:
        snapshots[0].absorb(other)
    return member.value_of(snapshots[0])
