"""Computes any number of metrics together: snapshot the states, reduce them, apply each formula."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, NamedTuple, TypeVar

import torch
from torch import Tensor

from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.member import Member
from ddp_metrics.core.reduction import Reduction, SyncSettings, start_reduction
from ddp_metrics.core.results import Snapshot, map_tensors, next_serial
from ddp_metrics.kernels.devices import CPU, leading_device, widen
from ddp_metrics.kernels.rows import TOTAL
from ddp_metrics.state.tally import RowsPart, rows_with_data
from ddp_metrics.sync.ended_groups import ended_group
from ddp_metrics.sync.payload import Route
from ddp_metrics.sync.rank_check import Agenda, excerpt
from ddp_metrics.sync.streams import Bookmark

T = TypeVar("T")

_KEYS_IN_TITLE: Final = 4


def uncompiled(function: Callable[[], T]) -> T:
    """Call `function` outside any compiled region. As a decorator, `disable` would import Triton with this package."""
    return torch.compiler.disable(function)() if torch.compiler.is_compiling() else function()


class MemberSet(NamedTuple):
    """Members by key. There is one reduction for each process group among them."""

    members: Mapping[str, Member]
    agenda: Callable[[str, Mapping[str, Member]], Agenda]
    """What the ranks compare, from the name of the user's call and the members that travel together."""
    check_ranks: bool = True
    sync_timeout: float | None = None
    """These two hold where no member has a say."""

    def values(self) -> dict[str, Any]:
        return uncompiled(lambda: self._start_values(blocks=True).finish())

    def values_later(self, *, checks_ranks: bool = False) -> PendingValues:
        return PendingValues(self._start_values(blocks=checks_ranks))

    def global_snapshots(self, call: str) -> dict[str, Snapshot]:
        self._check_reach(call)
        return self.reduced(call, {key: member.snapshot() for key, member in self.members.items()})

    def snapshots_to_save(self) -> dict[str, Snapshot]:
        self._check_reach("The global state")
        snapshots = {key: member.snapshot() for key, member in self.members.items()}
        for part in (part for snapshot in snapshots.values() for part in snapshot.parts):
            part.keep_items()
        return self.reduced("The global state", snapshots)

    def remember_step_values(self) -> None:
        snapshots = {key: each for key, member in self.members.items() if (each := member.step_snapshot())}
        for key, snapshot in self.reduced("The step value", snapshots, on_step=True).items():
            self.members[key].evaluate_step(snapshot)

    def reduced(self, call: str, snapshots: dict[str, Snapshot], *, on_step: bool = False) -> dict[str, Snapshot]:
        """Turn the members' snapshots into those of all ranks, and return them."""

        def reduce() -> None:
            for route, members in self._by_route(on_step=on_step).items():
                start_reduction([snapshots[key] for key in members], self.sync_settings(call, route, members)).finish()

        uncompiled(reduce)
        return snapshots

    def sync_settings(
        self, call: str, route: Route | None, members: Mapping[str, Member], *, blocks: bool = True
    ) -> SyncSettings:
        if route is None:
            return SyncSettings(None, Agenda(call), False, None)
        checks, timeouts = zip(*(member.options for member in members.values()), strict=True)
        check = True in checks or (False not in checks and self.check_ranks)
        timeout = min(filter(None, timeouts), default=self.sync_timeout)
        return SyncSettings(route, self.agenda(call, members), check and blocks, timeout)

    def _check_reach(self, call: str) -> None:
        """See that the result will count the data of every rank, and count it once."""
        for member in self.members.values():
            if member.loaded_alone_at is not None:
                member.require_totals_count_once()
        if (ended := ended_group()) is not None:
            self._warn_of_ended_group(call, ended)

    def _warn_of_ended_group(self, call: str, ended: int) -> None:
        cut_off = {
            key: member
            for key, member in self.members.items()
            if member.known_ended_group != ended
            and member.metric.sync_on_compute
            and not internals.is_kept_local(member.metric)
            and member.route() is None
        }
        for member in cut_off.values():
            member.known_ended_group = ended
        if cut_off:
            warnings.warn(
                f"{excerpt(self.agenda(call, cut_off).title)} covers this rank's data alone, because the process group "
                "has been destroyed. Call it before `destroy_process_group()`, and read `last_computed` afterwards. "
                "If this rank's value is what you want, call `compute_local()`.",
                stacklevel=1,
            )

    def _by_route(self, *, on_step: bool = False) -> dict[Route | None, dict[str, Member]]:
        by_route: dict[Route | None, dict[str, Member]] = {}
        # Sorted, because ranks may have listed the members in different orders.
        for key in sorted(self.members):
            by_route.setdefault(self.members[key].route(on_step=on_step), {})[key] = self.members[key]
        return by_route

    def _start_values(self, *, blocks: bool) -> _Computation:
        self._check_reach("compute()")
        computation = _Computation(self.members, blocks=blocks)
        for route, members in self._by_route().items():
            means = {key: member for key, member in members.items() if member.from_mean is not None}
            snapshots = {key: member.snapshot() for key, member in members.items() if key not in means}
            at_once = [key for key in snapshots if members[key].computes_at_once]
            all_means = _snapshot_of_means(list(means.values()))
            # What blocks in any case may as well be checked first.
            settings = self.sync_settings("compute()", route, members, blocks=blocks or bool(at_once))
            reduction = start_reduction([all_means, *snapshots.values()], settings)
            computation.add(reduction, list(means), all_means, snapshots, at_once)
        return computation


def collection_agenda(
    shown: Callable[[str], str], name: str | None, call: str, members: Mapping[str, Member]
) -> Agenda:
    """A collection goes by its name, and by its members' keys as `shown`, their layouts and their names."""
    keys = [repr(shown(key)) for key in list(members)[:_KEYS_IN_TITLE]] + ["..."] * (len(members) > _KEYS_IN_TITLE)
    title = f"{call} of MetricCollection({', '.join(keys)})" + ("" if name is None else f" {name!r}")
    return Agenda(title, [f"{key!r} = {_described(member)}" for key, member in members.items()])


def _described(member: Member) -> str:
    return member.layout if (name := member.given_name) is None else f"{member.layout} {name!r}"


def _snapshot_of_means(members: Sequence[Member]) -> Snapshot:
    """All plain means together, so that 256 of them cost one copy and one division."""
    if not members:
        return Snapshot([])
    rows = [member.mean_row() for member in members]
    if (device := leading_device(rows)) != CPU:
        rows = [row if row.device == device else widen(row, device) for row in rows]
    return Snapshot([RowsPart(torch.stack(rows)[:, TOTAL])])


class _Computation:
    """The reductions of one `compute`, and the formulas that wait for them."""

    def __init__(self, members: Mapping[str, Member], *, blocks: bool) -> None:
        self._members, self._blocks, self._serial = members, blocks, next_serial()
        self.reductions: list[Reduction] = []
        self.devices: set[torch.device] = set()
        self._means: list[tuple[list[str], Snapshot]] = []
        self._snapshots: dict[str, Snapshot] = {}
        self._values: dict[str, Any] = {}

    def add(
        self,
        reduction: Reduction,
        means: list[str],
        all_means: Snapshot,
        others: dict[str, Snapshot],
        at_once: list[str],
    ) -> None:
        self.reductions.append(reduction)
        self.devices |= reduction.devices
        self._means += [(means, all_means)] if means else []
        self._snapshots.update(others)
        for key in at_once:
            if others[key].parts:
                reduction.finish()
            self._values[key] = self._members[key].evaluate(others[key])

    def gpus_in_use(self) -> set[torch.device]:
        devices = self.devices | {member.metric.device for member in self._members.values()}
        map_tensors(self._values, lambda each: devices.add(each.device))
        return devices

    def finish(self) -> dict[str, Any]:
        for reduction in self.reductions:
            reduction.finish()
        values, members = self._values, self._members
        for keys, all_means in self._means:
            fields = all_means.values()
            for key, mean in zip(keys, (fields["sum"] / fields["count"]).unbind(), strict=True):
                values[key] = members[key].from_mean(mean)  # type: ignore[misc]
        for key, snapshot in self._snapshots.items():
            if key not in values:
                values[key] = members[key].evaluate(snapshot)
            if snapshot.wants_reset and self._blocks:
                members[key].metric.reset()
        for key, member in members.items():
            if not internals.is_kept_local(member.metric):
                member.latest.offer(values[key], self._serial)
        return values

    def data(self) -> dict[str, Any]:
        """Each member's `data_in`, once the reductions have finished."""
        data: dict[str, Any] = {}
        for keys, all_means in self._means:
            data.update(zip(keys, rows_with_data(all_means.values()).tolist(), strict=True))
        for key, snapshot in self._snapshots.items():
            if (data_in := self._members[key].data_in) is not None:
                data[key] = map_tensors(data_in(snapshot), Tensor.tolist)
        return data


class PendingValues:
    """The values of a set of members, as of a snapshot, on their way."""

    def __init__(self, computation: _Computation) -> None:
        self._computation = computation
        # Last of all, so that it comes after whatever members that sync by themselves have queued.
        self._queued = Bookmark(computation.gpus_in_use())

    def done(self) -> bool:
        return self._queued.is_reached() and all(each.done() for each in self._computation.reductions)

    def wait(self) -> dict[str, Any]:
        with self._queued.beside_training():
            for reduction in self._computation.reductions:
                reduction.verify()
        self._queued.order_current_streams()
        return self._computation.finish()

    def wait_on_host(self) -> dict[str, Any]:
        """With lists and floats for tensors, read without waiting for later work on the GPU."""
        with self._queued.beside_training():
            values: dict[str, Any] = map_tensors(self.wait(), Tensor.tolist)
        return values

    def data_on_host(self) -> dict[str, Any]:
        """After `wait_on_host`, bools that say which members, or which of their parts, had data."""
        with self._queued.beside_training():
            return self._computation.data()


class PendingResult:
    """What `compute_async` returns."""

    def __init__(self, values: PendingValues | None, assemble: Callable[[dict[str, Any]], Any]) -> None:
        self._values, self._assemble = values, assemble
        self._result = assemble({}) if values is None else None

    def done(self) -> bool:
        """Whether `result` would return without waiting."""
        return self._values is None or self._values.done()

    def result(self) -> Any:
        """Wait for the reduction and return the value, as of the snapshot. It never starts a collective."""
        if self._values is not None:
            self._result, self._values = self._assemble(self._values.wait()), None
        return self._result
