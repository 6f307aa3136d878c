"""One reduction of what has been logged: a collective for all numbers and metrics together."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Final

import torch
from torch import Tensor

from ddp_metrics.core.member import Member, route_through
from ddp_metrics.core.reduction import SyncSettings, start_reduction
from ddp_metrics.core.results import Snapshot, next_serial
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.lightning.logged import NEVER, Key, Logged, LoggedMetric, LoggedNumber, Sums, stacked_rows, sums_of
from ddp_metrics.state.parts import Packed, Part
from ddp_metrics.sync.collectives import sum_over_ranks
from ddp_metrics.sync.groups import rank_and_size
from ddp_metrics.sync.payload import Route
from ddp_metrics.sync.rank_check import Agenda

# What a rank says of a key's epoch.
_ABSENT, _UNCHANGED, _NEWS = 0.0, 1.0, 2.0
_AGENDA: Final = Agenda("`self.log`")


class _EachRank(Part):
    """``[1, rows, 4]`` of this rank, which becomes ``[ranks, rows, 4]``."""

    def __init__(self, rows: Sequence[Sequence[float]]) -> None:
        self.ranks = torch.tensor([rows], dtype=torch.float64, device=CPU)

    def pack(self) -> Packed:
        return Packed(each=self.ranks.flatten())

    def unpack(self, packed: Packed) -> None:
        assert packed.each is not None
        self.ranks = packed.each.cpu().view(len(packed.each), -1, 4)

    def absorb(self, other: _EachRank) -> None:
        self.ranks = torch.cat([self.ranks, other.ranks])

    def values(self) -> dict[str, Any]:
        return {"ranks": self.ranks}


class Round:
    """Every rank must make one with the same keys in the same order, and call `exchange`.

    Each rank sends a row for each key: its latest step or its word on the epoch, and then its `Sums`. The rows stay
    apart, because a step's value is that of the ranks which logged it last.
    """

    def __init__(self, agreed: list[Logged], on_step: list[Logged], on_epoch: list[Logged]) -> None:
        self._on_step, self._on_epoch = on_step, on_epoch
        self._transforms = [each for each in agreed if each.key.has_transform]

    def exchange(self, *, has_new_keys: bool, has_batches: bool) -> None:
        """The collective. Afterwards, the attributes of these two names say whether they hold on any rank."""
        on_step, on_epoch, transforms = self._on_step, self._on_epoch, self._transforms
        flags = [has_new_keys, has_batches, *(each.transform is not None for each in transforms)]
        tallies = [each.step_tally for each in on_step if isinstance(each, LoggedNumber)]
        tallies += [each.epoch_tally for each in on_epoch if isinstance(each, LoggedNumber)]
        sums = iter(sums_of(stacked_rows(tallies)))
        words = [*(each.step for each in on_step), *map(_word_on_epoch, on_epoch)]
        rows = [
            (word, *(next(sums) if isinstance(each, LoggedNumber) else Sums()))
            for word, each in zip(words, (*on_step, *on_epoch), strict=True)
        ]
        table = _EachRank([*rows, *((float(flag), *Sums()) for flag in flags)])
        self._step_states = {each: states for each in on_step if (states := _step_states(each))}
        self._epoch_states = {each: _epoch_states(each.member) for each in on_epoch if isinstance(each, LoggedMetric)}
        _reduce(Snapshot([table]), [*self._step_states.items(), *self._epoch_states.items()])

        steps, epochs, flag_rows = table.ranks.split([len(on_step), len(on_epoch), len(flags)], 1)
        self._steps, self._epochs = _merged(steps, only_latest=True), _merged(epochs, only_latest=False)
        self._drop_earlier_steps(steps[:, :, 0].T.tolist())
        by_flag = flag_rows[:, :, 0].T.tolist()
        self.has_new_keys, self.has_batches = any(by_flag[0]), any(by_flag[1])
        self._has_transform = dict(zip(transforms, by_flag[2:], strict=True))

    def _drop_earlier_steps(self, steps_by_key: list[list[float]]) -> None:
        """A rank that sat a metric's latest step out has sent an earlier one. Only the reduction could show that."""
        again: dict[Logged, Snapshot] = {}
        for each, steps in zip(self._on_step, steps_by_key, strict=True):
            is_mixed = each in self._step_states and len(set(steps) - {NEVER}) > 1
            if is_mixed and isinstance(each, LoggedMetric) and not each.member.shows_totals_on_step:
                again[each] = (each.step == max(steps) and _step_states(each)) or each.member.empty_step()
        if again:
            _reduce(Snapshot([]), list(again.items()))
            self._step_states.update(again)

    def values(self) -> tuple[dict[Logged, tuple[int, Any]], dict[Logged, Any]]:
        """The step values with their steps, and the epoch values that have changed. Every rank must call it."""
        steps: list[tuple[Logged, int, Any]] = []
        for each, (step, sums) in zip(self._on_step, self._steps, strict=True):
            if not isinstance(each, LoggedMetric):
                steps += [] if step == NEVER else [(each, int(step), sums.value(each.key.reduction))]
            elif each not in self._step_states:
                steps += [] if each.step == NEVER else [(each, each.step, each.local_value)]
            elif step != NEVER:
                steps.append((each, int(step), each.member.value_of(self._step_states[each])))
        epochs: list[tuple[Logged, Any]] = []
        for each, (word, sums) in zip(self._on_epoch, self._epochs, strict=True):
            if word == _NEWS and isinstance(each, LoggedMetric):
                epochs.append((each, value := each.member.evaluate(self._epoch_states[each])))
                each.member.latest.offer(value, next_serial())
            elif word == _NEWS and isinstance(each, LoggedNumber):
                epochs.append((each, sums.merged(each.restored or Sums()).value(each.key.reduction)))
        final = self.transformed([*((each, value) for each, _, value in steps), *epochs])
        return (
            {each: (step, value) for (each, step, _), value in zip(steps, final, strict=False)},
            {each: value for (each, _), value in zip(epochs, final[len(steps) :], strict=True)},
        )

    def epoch_sums(self) -> dict[Key, Sums]:
        return {
            each.key: sums.merged(each.restored or Sums())
            for each, (word, sums) in zip(self._on_epoch, self._epochs, strict=True)
            if isinstance(each, LoggedNumber) and word != _ABSENT
        }

    def transformed(self, values: Sequence[tuple[Logged, Any]]) -> list[Any]:
        """Where some rank lacks a key's transform, the first that has it tells the others. None if no rank has it."""
        results, shared, rank = [value for _, value in values], [], rank_and_size(None)[0]
        for index, (each, value) in enumerate(values):
            if (holders := self._has_transform.get(each)) is None:
                continue
            if not any(holders):
                results[index] = None
            elif all(holders):
                results[index] = _applied(each, value)
            else:
                results[index] = _applied(each, value) if holders.index(1.0) == rank else 0.0
                shared.append(index)
        if shared:
            mine = torch.tensor([results[index] for index in shared], dtype=torch.float64, device=CPU)
            for index, value in zip(shared, sum_over_ranks(mine, None).tolist(), strict=True):
                results[index] = value
        return results


def _applied(logged: Logged, value: float) -> float:
    assert logged.transform is not None
    result = torch.as_tensor(
        logged.transform(torch.scalar_tensor(value, dtype=torch.float64, device=CPU)), dtype=torch.float64
    )
    if result.numel() != 1:
        raise ValueError(
            f"The `transform` of {logged.key.name!r} must give one number, got the shape {list(result.shape)}."
        )
    return result.item()


def _word_on_epoch(logged: Logged) -> float:
    return _NEWS if logged.has_news else _UNCHANGED if logged.is_in_epoch else _ABSENT


def _step_states(logged: Logged) -> Snapshot | None:
    if not isinstance(logged, LoggedMetric) or not logged.member.has_global_steps:
        return None
    if logged.snapshot is None:
        return logged.member.empty_step()
    # A copy, since the step may go on after this reduction.
    return Snapshot(deepcopy(logged.snapshot.parts), logged.snapshot.attributes)


def _epoch_states(member: Member) -> Snapshot:
    member.require_totals_count_once()
    return member.snapshot()


def _reduce(table: Snapshot, states: Sequence[tuple[Any, Snapshot]]) -> None:
    """Metrics travel with the table, unless they have a group of their own."""
    by_route: dict[Route | None, list[Snapshot]] = {route_through(None, None): [table]}
    for logged, snapshot in states:
        by_route.setdefault(logged.member.route(), []).append(snapshot)
    for route, snapshots in by_route.items():
        # Lightning keeps the ranks in step, and the fingerprint shows if it has not.
        reduction = start_reduction(snapshots, SyncSettings(route, _AGENDA, check_ranks=False, timeout=None))
        reduction.verify()
        reduction.finish()


def _merged(ranks: Tensor, *, only_latest: bool) -> list[tuple[float, Sums]]:
    """For each key the highest of the ranks' first numbers, and their sums: all, or those that go with the highest."""
    first = ranks[:, :, 0].amax(0)
    counts = ranks[:, :, 0] == first if only_latest else torch.ones_like(first, dtype=torch.bool)
    sums = torch.where(counts[..., None], ranks[:, :, 1:3], 0.0).sum(0)
    peaks = torch.where(counts, ranks[:, :, 3], -torch.inf).amax(0)
    return [(row[0], Sums(*row[1:])) for row in torch.cat([first[:, None], sums, peaks[:, None]], 1).tolist()]
