"""A reduction from start to end: copy the states, check the ranks, pack, reduce, unpack, and apply each formula."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Final, NamedTuple, TypeVar

import torch
from torch import Tensor

from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.member import Member
from ddp_metrics.core.results import Snapshot, map_tensors, next_serial
from ddp_metrics.kernels.devices import CPU, stacked
from ddp_metrics.kernels.rows import TOTAL
from ddp_metrics.state.keyed_part import KeyedPart, Roster
from ddp_metrics.state.parts import NumberPart, Packed, Part
from ddp_metrics.state.tally import RowsPart, rows_with_data
from ddp_metrics.sync.ended_groups import ended_group
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.groups import ranks_of
from ddp_metrics.sync.payload import Payload, Route, reduce_with_function
from ddp_metrics.sync.rank_check import Agenda, agree, excerpt
from ddp_metrics.sync.streams import Bookmark
from ddp_metrics.sync.waiting import Wait

T = TypeVar("T")

_KEYS_IN_TITLE: Final = 4


def uncompiled(function: Callable[[], T]) -> T:
    """Call `function` outside any compiled region. As a decorator, `disable` would import Triton with this package."""
    return torch.compiler.disable(function)() if torch.compiler.is_compiling() else function()


class SyncSettings(NamedTuple):
    """How the ranks of one group come together."""

    route: Route | None
    agenda: Agenda
    check_ranks: bool = False
    timeout: float | None = None


class ForReport(NamedTuple):
    """What a report adds to the reduction of its members. With it, an error in a user's formula is not raised."""

    step: int
    extras: Sequence[tuple[Route | None, Snapshot]] = ()
    """These travel in the same collective as the members of their route."""
    rosters: Mapping[str, Roster] | None = None
    """By member's key. With these, members that learn keys from their input need no meeting."""


class MemberSet(NamedTuple):
    """Members by key. There is one reduction for each process group among them."""

    members: Mapping[str, Member]
    agenda: Callable[[str, Mapping[str, Member]], Agenda]
    """What the ranks compare, from the name of the user's call and the members that travel together."""
    check_ranks: bool = True
    sync_timeout: float | None = None
    """These two hold where no member has a say."""

    def values(self) -> dict[str, Any]:
        return uncompiled(lambda: self.start(blocks=True).values())

    def values_later(self, report: ForReport | None = None, *, blocks: bool = False) -> Pending:
        """With `blocks` the caller is about to wait, so the ranks may as well be checked."""
        pending = self.start(report, blocks=blocks)
        pending.mark_streams()
        return pending

    def start(self, report: ForReport | None = None, *, blocks: bool) -> Pending:
        """Take the members' snapshots, and start one reduction for each process group among them."""
        self._check_reach("compute()")
        pending, by_route = Pending(self.members, obeys_resets=blocks and report is None), self._by_route()
        for route, _ in () if report is None else report.extras:
            by_route.setdefault(route, {})
        for route, members in by_route.items():
            snapshots = pending.take_snapshots(members, route, report)
            at_once = [key for key, member in members.items() if member.from_mean is None and member.computes_at_once]
            # What blocks in any case may as well be checked first.
            if report is None or members:
                settings = self.sync_settings("compute()", route, members, blocks=blocks or bool(at_once))
            else:
                agenda = Agenda(f"The report of logged values at step {report.step}")
                settings = SyncSettings(route, agenda, False, self.sync_timeout)
            pending.send(snapshots, settings)
            for key in at_once:
                pending.evaluate_now(key)
        return pending

    def global_snapshots(self, call: str) -> dict[str, Snapshot]:
        self._check_reach(call)
        return self.reduced(call, {key: member.snapshot() for key, member in self.members.items()})

    def snapshots_to_save(self, more: Mapping[str, Part]) -> dict[str, Snapshot]:
        self._check_reach("The global state")
        snapshots = {key: member.snapshot() for key, member in self.members.items()}
        for part in (part for snapshot in snapshots.values() for part in snapshot.parts):
            part.keep_items()
        for key, part in more.items():
            snapshots[key].parts.append(part)
        return self.reduced("The global state", snapshots)

    def remember_step_values(self) -> None:
        snapshots = {key: step for key, member in self.members.items() if (step := member.step_snapshot())}
        for key, snapshot in self.reduced("The step value", snapshots, on_step=True).items():
            self.members[key].evaluate_step(snapshot)

    def reduced(self, call: str, snapshots: dict[str, Snapshot], *, on_step: bool = False) -> dict[str, Snapshot]:
        """Turn the members' snapshots into those of all ranks, and return them."""

        def reduce() -> None:
            for route, members in self._by_route(on_step=on_step).items():
                reduce_now([snapshots[key] for key in members], self.sync_settings(call, route, members))

        uncompiled(reduce)
        return snapshots

    def sync_settings(
        self, call: str, route: Route | None, members: Mapping[str, Member], *, blocks: bool = True
    ) -> SyncSettings:
        if route is None:
            return SyncSettings(None, Agenda(call))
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


def collection_agenda(
    shown: Callable[[str], str], name: str | None, call: str, members: Mapping[str, Member]
) -> Agenda:
    """A collection goes by its name, and by its members' keys as `shown`, their layouts and their names."""
    keys = [repr(shown(key)) for key in list(members)[:_KEYS_IN_TITLE]] + ["..."] * (len(members) > _KEYS_IN_TITLE)
    title = f"{call} of MetricCollection({', '.join(keys)})" + ("" if name is None else f" {name!r}")
    return Agenda(title, [f"{key!r} = {_described(member)}" for key, member in members.items()])


def _described(member: Member) -> str:
    return member.layout if (name := member.given_name) is None else f"{member.layout} {name!r}"


def reduce_now(snapshots: Iterable[Snapshot], settings: SyncSettings, *, verifies: bool = False) -> None:
    """Turn the snapshots into those of all ranks. On a GPU, it `verifies` the fingerprint at the price of a sync."""
    pending = Pending({})
    pending.send(snapshots, settings)
    if verifies:
        pending.verify()
    pending.receive()


class Pending:
    """A reduction under way. Once it has been received, its snapshots are those of all ranks.

    Args:
        members: Those whose formulas wait for it.
        obeys_resets: Whether a formula may reset its metric. If the caller has gone on since, that would lose data.
    """

    def __init__(self, members: Mapping[str, Member], *, obeys_resets: bool = False) -> None:
        self._members, self._obeys_resets, self._serial = members, obeys_resets, next_serial()
        self._means: list[tuple[list[str], RowsPart]] = []
        self._snapshots: dict[str, Snapshot] = {}
        self._signs_of_data: dict[str, NumberPart] = {}
        self._payloads: list[tuple[Payload, list[Part]]] = []
        self._devices: set[torch.device] = set()
        self._queued: Bookmark | None = None
        self._values: dict[str, Any] = {}
        self.failures: dict[str, Exception] = {}
        """In a report, the error of each formula that has raised one. Its value is NaN."""

    # Starting.

    def take_snapshots(
        self, members: Mapping[str, Member], route: Route | None, report: ForReport | None
    ) -> list[Snapshot]:
        """All that travels by this route."""
        snapshots = {key: member.snapshot() for key, member in members.items() if member.from_mean is None}
        self._snapshots.update(snapshots)
        travelling = list(snapshots.values())
        if means := [key for key in members if key not in snapshots]:
            # All plain means share one part, so that 256 of them cost one copy and one division.
            self._means.append((means, RowsPart(stacked([members[key].mean_row() for key in means])[:, TOTAL])))
            travelling.append(Snapshot([self._means[-1][1]]))
        if report is None:
            return travelling
        for key, snapshot in snapshots.items():
            # The states of a metric that is not built in do not tell whether it has had data.
            if members[key].data_in is None:
                self._signs_of_data[key] = members[key].signs_of_data()
                travelling.append(Snapshot([self._signs_of_data[key]]))
            if report.rosters is not None and route is not None and route.gather is None and snapshot.keys is not None:
                assert isinstance(snapshot.parts[0], KeyedPart)
                snapshot.parts[0].travel_by(report.rosters[key])
        extras = [snapshot for its_route, snapshot in report.extras if its_route == route]
        self._devices.update(
            part.rows.device for extra in extras for part in extra.parts if isinstance(part, KeyedPart)
        )
        return travelling + extras

    def send(self, snapshots: Iterable[Snapshot], settings: SyncSettings) -> None:
        """Start the collectives of one group."""
        if (route := settings.route) is None:
            return
        parts = []
        for snapshot in snapshots:
            snapshot.is_of_several_ranks = route.gather is not None or route.group.size() > 1
            parts += snapshot.parts
        if route.gather is not None:
            # The function takes tensors as they are, so there is nothing to agree on but this rank's own shapes.
            for part in parts:
                part.agree(part.notes())
            packed = [part.pack() for part in parts]
            with Wait(f"The `dist_sync_fn` of {excerpt(settings.agenda.title)}"):
                reduced = reduce_with_function(packed, route.gather, route.group)
            _unpack(parts, reduced)
            return
        if settings.check_ranks or any(part.needs_meeting for part in parts):
            notes = {str(index): notes for index, part in enumerate(parts) if (notes := part.notes())}
            agreed = agree(ranks_of(route.group), settings.agenda, notes, settings.timeout)
            for index, part in enumerate(parts):
                part.agree(agreed.get(str(index), []))
        if parts:
            payload = Payload([part.pack() for part in parts], settings.agenda, route.group, settings.timeout)
            self._payloads.append((payload, parts))
            self._devices.add(payload.device)

    def evaluate_now(self, key: str) -> None:
        """For a member whose result rests on more than its snapshot."""
        if self._snapshots[key].parts:
            self.receive()
        self._values[key] = self._evaluated(key)

    def mark_streams(self) -> None:
        """Call it last, so that a later read can wait for all that has been queued on the GPUs, and for no more."""
        devices = self._devices | {member.metric.device for member in self._members.values()}
        map_tensors(self._values, lambda tensor: devices.add(tensor.device))
        self._queued = Bookmark(devices)

    # Waiting.

    def done(self) -> bool:
        is_queued = self._queued is not None and not self._queued.is_reached()
        return not is_queued and all(payload.done() for payload, _ in self._payloads)

    def verify(self) -> None:
        for payload, _ in self._payloads:
            payload.verify()

    def receive(self) -> None:
        """Wait for the collectives, and unpack them. It starts none."""
        while self._payloads:
            payload, parts = self._payloads[0]
            packed = payload.unpack()
            del self._payloads[0]
            _unpack(parts, packed)

    def beside_training(self) -> AbstractContextManager[None]:
        """A context in which reading the results waits for no work that was queued after `mark_streams`."""
        assert self._queued is not None
        return self._queued.beside_training()

    # The results.

    def values(self) -> dict[str, Any]:
        if self._queued is not None:
            with self.beside_training():
                self.verify()
            self._queued.order_current_streams()
        self.receive()
        values, members = self._values, self._members
        for keys, means in self._means:
            for key, mean in zip(keys, (means.rows[:, 0] / means.rows[:, 1]).unbind(), strict=True):
                values[key] = members[key].from_mean(mean)  # type: ignore[misc]
        for key, snapshot in self._snapshots.items():
            if key not in values:
                values[key] = self._evaluated(key)
            if snapshot.wants_reset and self._obeys_resets:
                members[key].metric.reset()
        for key, member in members.items():
            if not internals.is_kept_local(member.metric):
                member.latest.offer(values[key], self._serial)
        return values

    def which_have_data(self) -> dict[str, Any]:
        """After `values`, in a report: a bool for each member, or one for each part of its result."""
        found: dict[str, Any] = {key: bool(signs.tensor != 0) for key, signs in self._signs_of_data.items()}
        for keys, means in self._means:
            found.update(zip(keys, rows_with_data(means.values()).tolist(), strict=True))
        for key, snapshot in self._snapshots.items():
            if (data_in := self._members[key].data_in) is not None:
                found[key] = map_tensors(data_in(snapshot), Tensor.tolist)
        return found

    def skipped_values(self) -> dict[str, float]:
        """After `values`: how many NaN and inf each member with ``nonfinite="skip"`` has left out."""
        counts = {
            key: means.values()["nonfinite"][row]
            for keys, means in self._means
            for row, key in enumerate(keys)
            if self._members[key].skips_nonfinite
        }
        for key, snapshot in self._snapshots.items():
            if self._members[key].skips_nonfinite:
                counts[key] = snapshot.values()["nonfinite"].sum()
        return {key: float(count) for key, count in counts.items()}

    def _evaluated(self, key: str) -> Any:
        try:
            return self._members[key].evaluate(self._snapshots[key])
        except Exception as error:
            if key not in self._signs_of_data or isinstance(error, SyncError):
                raise
            self.failures[key] = error
            return torch.tensor(torch.nan, dtype=torch.float64, device=CPU)


def _unpack(parts: list[Part], packed: list[Packed]) -> None:
    for part, reduced in zip(parts, packed, strict=True):
        part.unpack(reduced)


class PendingResult:
    """What `compute_async` returns."""

    def __init__(self, pending: Pending | None, assemble: Callable[[dict[str, Any]], Any]) -> None:
        self._pending, self._assemble = pending, assemble
        self._result = assemble({}) if pending is None else None

    def done(self) -> bool:
        """Whether `result` would return without waiting."""
        return self._pending is None or self._pending.done()

    def result(self) -> Any:
        """Wait for the reduction and return the value, as of the snapshot. It never starts a collective."""
        if self._pending is not None:
            self._result, self._pending = self._assemble(self._pending.values()), None
        return self._result
