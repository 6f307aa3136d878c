"""One reduction of what a loop has logged: a collective for all numbers and metrics together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Final, NamedTuple

import torch

from ddp_metrics.core.reduction import SyncSettings, reduce_now
from ddp_metrics.core.results import Snapshot, next_serial
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.ledger.entry import Group, Sums, key_of
from ddp_metrics.ledger.sheet import Reduced, Sheet, Untransformed, transformed
from ddp_metrics.lightning.logged import EPOCH, NEVER, STEP, Logged, LoggedMetric, LoggedNumber, Parts
from ddp_metrics.reporting.report import flat_values
from ddp_metrics.state.keyed_part import Roster
from ddp_metrics.state.parts import Declared, NumberPart
from ddp_metrics.sync.payload import Route
from ddp_metrics.sync.rank_check import Agenda

AGENDA: Final = Agenda("`self.log`")
_FLAGS: Final = Declared("flags", "sum", torch.Size([2]), is_floating=True)


class Wanted(NamedTuple):
    """Which values a round is for. All ranks agree on it."""

    steps_from: int | None
    """The earliest step that may have been logged since the last round, or None for no step values."""
    epoch_loaders: tuple[int | None, ...]
    """The loaders whose epoch values are wanted."""


class _Remarks(NamedTuple):
    """What a rank says of a key. Their sums over the ranks show whether all have logged it in the same step."""

    has_news: float = 0
    is_in_epoch: float = 0
    has_step: float = 0
    step: float = 0
    """Counted from `Wanted.steps_from`, so that the sum of the squares stays exact."""
    step_squared: float = 0
    lacks_states: float = 0
    has_own_mean: float = 0
    own_mean: float = 0
    """This rank's value of a mean that has no weights to combine the ranks by."""
    own_mean_squared: float = 0

    @property
    def is_of_one_step(self) -> bool:
        return int(self.has_step) * int(self.step_squared) == int(self.step) ** 2

    @property
    def do_own_means_differ(self) -> bool:
        """By more than about a millionth."""
        return self.has_own_mean * self.own_mean_squared > self.own_mean * self.own_mean * (1 + 1e-12)


class Round:
    """Creating it is the collective. Only the keys on the `rosters` travel, and `needs_meeting` tells of any others.

    Args:
        logged: All keys that this rank knows of, by label.
        rosters: Those of the sheet's parts.
        route: The ranks that the numbers are reduced over.
        wanted: Which values to reduce.
        has_batches: Whether this rank holds step values of an evaluation. Afterwards it says whether any rank does.
    """

    def __init__(
        self,
        logged: Mapping[str, Logged],
        rosters: Sequence[Roster],
        route: Route | None,
        wanted: Wanted,
        *,
        has_batches: bool,
    ) -> None:
        self._route, self._wanted = route, wanted
        self.sheet = Sheet(
            {entry: self._remarks_on(entry) for entry in logged.values()},
            [row for entry in logged.values() if isinstance(entry, LoggedNumber) for row in self._rows_of(entry)],
            len(_Remarks._fields),
        )
        for part, roster in zip(self.sheet.parts, rosters, strict=True):
            part.travel_by(roster)
        self.new_labels = [[] if route is None else part.notes() for part in self.sheet.parts]
        """For each roster, what this rank has beyond it."""
        self._entries = [logged[label] for label in (logged if route is None else rosters[0].keys)]
        metrics = [entry for entry in self._entries if isinstance(entry, LoggedMetric)]
        self._step_states = {entry: states for entry in metrics if (states := self._states_of_step(entry))}
        self._epoch_states = {entry: _states_of_epoch(entry) for entry in metrics if self._wants_epoch(entry)}
        flags = NumberPart(_FLAGS, torch.tensor([any(self.new_labels), has_batches], dtype=torch.float64, device=CPU))
        self._reduce(Snapshot([*self.sheet.parts, flags]))

        self._reduced = self.sheet.read()
        has_new_keys, self.has_batches = map(bool, flags.tensor.tolist())
        self.needs_meeting = has_new_keys or not all(self._said(entry).is_of_one_step for entry in self._entries)
        """Whether some rank has a new key, or an earlier step of a key than another rank. Then the values are void."""

    def has_step(self, entry: Logged) -> bool:
        """Whether this rank has a step to send."""
        steps_from, is_local = self._wanted.steps_from, isinstance(entry, LoggedMetric) and entry.step_states is None
        return steps_from is not None and entry.key.on_step and entry.step >= max(steps_from, 0) and not is_local

    def _wants_epoch(self, entry: Logged) -> bool:
        return entry.key.on_epoch and entry.key.loader in self._wanted.epoch_loaders

    def _remarks_on(self, entry: Logged) -> _Remarks:
        of_epoch = (entry.has_news, entry.is_in_epoch) if self._wants_epoch(entry) else (0, 0)
        if of_epoch[0] and isinstance(entry, LoggedNumber) and entry.is_of_no_batch and None in entry.rows:
            mean = entry.own_sums(EPOCH)[None].value("mean")
            return _Remarks(*of_epoch, has_own_mean=1, own_mean=mean, own_mean_squared=mean * mean)
        if not self.has_step(entry):
            return _Remarks(*of_epoch)
        step = entry.step - (self._wanted.steps_from or 0)
        return _Remarks(*of_epoch, 1, step, step**2, isinstance(entry, LoggedMetric) and entry.snapshot is None)

    def _rows_of(self, entry: LoggedNumber) -> list[Any]:
        rows = [(row, STEP) for row in entry.rows_of_step().values()] if self.has_step(entry) else []
        return rows + [(row, EPOCH) for row in entry.rows.values()] if self._wants_epoch(entry) else rows

    def _states_of_step(self, entry: LoggedMetric) -> Snapshot | None:
        if self._wanted.steps_from is None or not entry.key.on_step or entry.step_states is None:
            return None
        if entry.snapshot is None or not self.has_step(entry):
            return entry.step_states.empty()
        # A copy, since the step may go on after this reduction.
        return Snapshot(deepcopy(entry.snapshot.parts), entry.snapshot.attributes)

    def _reduce(self, numbers: Snapshot) -> None:
        """Metrics travel with the numbers, unless they have a group of their own."""
        by_route = {self._route: [numbers]}
        for entry, snapshot in (*self._step_states.items(), *self._epoch_states.items()):
            by_route.setdefault(entry.member.route(), []).append(snapshot)
        for route, snapshots in by_route.items():
            # Lightning keeps the ranks in step, and the fingerprint shows if it has not.
            reduce_now(snapshots, SyncSettings(route, AGENDA), verifies=True)

    def _said(self, entry: Logged) -> _Remarks:
        return _Remarks(*self._reduced[entry.label].remarks)

    def values(self) -> tuple[dict[Logged, tuple[int, Parts]], dict[Logged, Parts]]:
        """The step values with their steps, and the epoch values that have changed. Every rank must call it."""
        steps: list[tuple[Logged, int, Any]] = []
        epochs: list[tuple[Logged, Any]] = []
        for entry in self._entries:
            said, spans = self._said(entry), self._reduced[entry.label].spans
            step = (self._wanted.steps_from or 0) + int(said.step / max(said.has_step, 1))
            if not isinstance(entry, LoggedMetric):
                # A group that this step has not named keeps its last value, as a key does.
                named = {group: sums for group, sums in spans.get(STEP, {}).items() if group is None or sums.has_weight}
                steps += [(entry, step, named)] if said.has_step else []
                epochs += [(entry, spans.get(EPOCH, {}))] if said.has_news else []
                continue
            if entry.step_states is None:
                is_wanted = self._wanted.steps_from is not None and entry.step != NEVER
                steps += [(entry, entry.step, entry.local_value)] if is_wanted else []
            elif said.has_step and not said.lacks_states:
                steps.append((entry, step, entry.step_states.value_of(self._step_states[entry])))
            if said.has_news:
                epochs.append((entry, value := entry.member.evaluate(self._epoch_states[entry])))
                entry.member.latest.offer(value, next_serial())
        final = self.as_parts([*((entry, value) for entry, _, value in steps), *epochs])
        return (
            {entry: (step, parts) for (entry, step, _), parts in zip(steps, final, strict=False)},
            {entry: parts for (entry, _), parts in zip(epochs, final[len(steps) :], strict=True)},
        )

    def means_that_differ(self) -> list[Logged]:
        return [entry for entry in self._entries if self._said(entry).do_own_means_differ]

    def epoch_sums(self) -> list[tuple[Logged, Group, Sums]]:
        return [
            (entry, group, sums)
            for entry in self._entries
            if self._said(entry).is_in_epoch
            for group, sums in self._reduced[entry.label].spans.get(EPOCH, {}).items()
        ]

    def as_parts(self, values: Sequence[tuple[Logged, Any]]) -> list[Parts]:
        """The final form of metrics' results, and of numbers' `Sums` by group. Every rank must call it alike."""
        found: list[Parts] = []
        places: list[tuple[Parts, str]] = []
        plain: list[Untransformed] = []
        for entry, value in values:
            if isinstance(entry, LoggedMetric):
                found.append(dict(flat_values({"": value})))
                continue
            reduced: Reduced = self._reduced[entry.label]
            found.append({key_of("", group): None for group, sums in value.items() if not sums.has_weight})
            for group, sums in sorted(value.items(), key=lambda item: (item[0] is not None, item[0])):
                if sums.has_weight:
                    places.append((found[-1], key_of("", group)))
                    number = sums.value(entry.reduction)
                    plain.append(Untransformed(key_of(entry.name, group), number, entry.transform, reduced))
        for (parts, part), result in zip(places, transformed(plain, self._route, may_share=True), strict=True):
            if result is not None:
                parts[part] = result
        return found


def _states_of_epoch(entry: LoggedMetric) -> Snapshot:
    entry.member.require_totals_count_once()
    return entry.member.snapshot()
