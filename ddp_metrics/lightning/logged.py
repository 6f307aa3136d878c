"""What one key of `self.log` has been given on this rank."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from typing import Any, Final

from ddp_metrics.core.member import Member
from ddp_metrics.core.results import Snapshot
from ddp_metrics.core.step_states import StepStates, StockStepStates
from ddp_metrics.ledger.entry import Entry, Group, Row, Sums, key_of
from ddp_metrics.ledger.sheet import applied, copy_of, sums_in
from ddp_metrics.reporting.report import flat_values

NEVER: Final = -1
STEP, EPOCH = "step", "epoch"
_ARGUMENTS: Final = {
    "loader": "the dataloader's index",
    "reduction": "`reduce_fx`",
    "has_transform": "having a `transform`",
    "metric_path": "the metric",
}


@dataclass(frozen=True)
class Key:
    """All that tells one logged thing from another. It is plain data, for other ranks and for checkpoints."""

    hook: str
    name: str
    loader: int | None
    suffix: str
    on_step: bool
    on_epoch: bool
    prog_bar: bool = field(compare=False)
    logger: bool = field(compare=False)
    """Where a value is shown may differ between ranks, and after a resume."""
    reduction: str
    """One of "mean", "sum", "max", "min", or "metric" for a metric object."""
    has_transform: bool
    ranks: tuple[int, ...] | None
    """The global ranks of its `sync_dist_group`."""
    metric_path: str | None

    @property
    def place(self) -> tuple[Any, ...]:
        """Two calls with the same must agree in all the rest."""
        return self.hook, self.name, self.suffix, self.ranks

    def differences(self, other: Key) -> str:
        """In the words of `self.log`'s arguments."""
        pairs = {
            item.name: (getattr(self, item.name), getattr(other, item.name)) for item in fields(self) if item.compare
        }
        return ", and ".join(
            f"{_ARGUMENTS.get(name, f'`{name}`')} is {mine!r} in one and {theirs!r} in another"
            for name, (mine, theirs) in pairs.items()
            if mine != theirs
        )

    def forked_name(self, *, on_step: bool) -> str:
        """As in Lightning, it tells step from epoch only where both are logged."""
        return self.name + ("_step" if on_step else "_epoch") * (self.on_step and self.on_epoch)

    @property
    def label(self) -> str:
        """The same on every rank that logs this key."""
        return json.dumps([getattr(self, item.name) for item in fields(self) if item.compare])

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> Key:
        """Undo `asdict`, also after a way through JSON."""
        key = cls(*(data[item.name] for item in fields(cls)))
        return replace(key, ranks=None if key.ranks is None else tuple(key.ranks))


Parts = dict[str, float | None]
"""A key's value over all ranks, by what follows its name: "" or such as "/code". None is a number without weight."""


class Logged(Entry, ABC):
    def __init__(self, key: Key) -> None:
        super().__init__(key.name, key.reduction, key.label, [STEP] * key.on_step + [EPOCH] * key.on_epoch)
        self.key, self.needs_transform = key, key.has_transform
        self.reduced_parts: set[str] = set()
        """Those of its step value that have been reduced at least once in this run."""
        self.clear()

    def clear(self) -> None:
        self.step = NEVER
        """The latest step in which this rank logged it."""
        self.written_step = NEVER
        self.is_in_epoch = self.has_news = False
        """Whether this rank has logged it in this epoch, and since the epoch's value was last reduced."""
        self.step_value: tuple[int, Parts] | None = None
        self.epoch_value: Parts | None = None
        """These two are as of the latest reduction."""

    def drop_step(self) -> None:
        """Another rank has logged it in a later step."""
        self.step = NEVER

    @abstractmethod
    def own_value(self, span: str) -> Parts:
        """Its value for the latest step, or for the epoch so far, on this rank alone."""

    @abstractmethod
    def lacks_a_reduced_step(self) -> bool: ...


class LoggedNumber(Logged):
    def __init__(self, key: Key) -> None:
        super().__init__(key)
        self.is_mean = key.reduction == "mean"
        self.is_of_no_batch = False
        """Whether it is a mean that was logged outside a batch, with nothing to weigh it by."""
        # Lightning takes the key "step" as the loggers' axis.
        self._keeps_only_latest = key.name == "step"

    def clear(self) -> None:
        super().clear()
        for row in self.rows.values():
            row.step = None
            for span in self.spans:
                row.clear(span)

    def row(self, group: Group) -> Row:
        if group not in self.rows:
            self.rows[group] = Row(self, group)
        return self.rows[group]

    def add(self, group: Group, value: Any, weight: Any, step: int) -> None:
        """The input has been checked, so that a bad one does not cost the step before its value."""
        # At once, though a launch shared by all keys would be cheaper: torch does not tell of every later change in
        # place, such as an all-reduce.
        row = self.rows.get(group) or self.row(group)
        if self.key.on_step and (row.step != step or self._keeps_only_latest):
            row.clear(STEP)
        row.add(value, weight)
        row.step = self.step = step
        self.is_in_epoch = self.has_news = True

    def rows_of_step(self) -> dict[Group, Row]:
        """Those that this rank's latest step has named."""
        return {group: row for group, row in self.rows.items() if row.step == self.step}

    def own_sums(self, span: str) -> dict[Group, Sums]:
        """This rank's. On a GPU it is a host sync."""
        rows = self.rows_of_step() if span == STEP else self.rows
        return dict(zip(rows, sums_in(copy_of(row.tallies[span] for row in rows.values())), strict=True))

    def own_value(self, span: str) -> Parts:
        found: Parts = {}
        for group, sums in self.own_sums(span).items():
            number = sums.value(self.reduction) if sums.has_weight else None
            has_transform = number is not None and self.transform is not None
            found[key_of("", group)] = applied(self.name, self.transform, number) if has_transform else number  # type: ignore[arg-type]
        return found

    def lacks_a_reduced_step(self) -> bool:
        return any(key_of("", group) not in self.reduced_parts for group in self.rows_of_step())


class LoggedMetric(Logged):
    def __init__(self, key: Key, member: Member, step_states: StepStates | StockStepStates | None) -> None:
        self.member, self.step_states = member, step_states
        """The latter is None for a metric whose value on step can only be this rank's."""
        super().__init__(key)

    def clear(self) -> None:
        super().clear()
        self.snapshot: Snapshot | None = None
        """The states of this rank's part of its latest step. None if that step's are not known."""
        self.local_value: Any = None
        """For a metric that has no step states, its latest call's value."""
        self._wanted_step = NEVER
        self._updates_seen = 0

    def drop_step(self) -> None:
        self.step, self.snapshot = NEVER, None

    def add(self, step: int) -> None:
        self.is_in_epoch = self.has_news = True
        if not self.key.on_step:
            return
        if self.step_states is not None:
            self._wanted_step = step
            self._take_step(self.step_states)
        else:
            self.local_value = self.member.step_value()
            self.step = self.step if self.local_value is None else step

    def catch_up(self, step: int) -> None:
        """Updates count towards their step whether they come before `self.log` or after it."""
        is_behind = self._wanted_step == step and self.member.metric.update_count > self._updates_seen
        if is_behind and self.step_states is not None:
            self._take_step(self.step_states)

    def own_value(self, span: str) -> Parts:
        if span == EPOCH:
            value = self.member.compute_local()
        elif self.step_states is None or self.snapshot is None:
            value = self.member.step_value()
        else:
            value = self.step_states.value_of(Snapshot(deepcopy(self.snapshot.parts), self.snapshot.attributes))
        return dict(flat_values({"": value}))

    def lacks_a_reduced_step(self) -> bool:
        return not self.reduced_parts

    def _take_step(self, states: StepStates | StockStepStates) -> None:
        self.snapshot, self._updates_seen = states.so_far(), self.member.metric.update_count
        self.step = NEVER if self.snapshot is None and states.is_whole else self._wanted_step
