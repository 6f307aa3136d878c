"""Takes one report's values from some metrics and a ledger: starts their reduction, and later reads it."""

from collections.abc import Mapping, Sequence
from math import isnan, nan
from numbers import Real
from typing import Any, Final, NamedTuple

import torchmetrics
from torch import Tensor
from torchmetrics import Metric

from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.collection import MetricCollection, flattened, full_name, member_set_of
from ddp_metrics.core.member import Member, route_through
from ddp_metrics.core.reduction import ForReport
from ddp_metrics.core.results import Snapshot, map_tensors
from ddp_metrics.inputs import describe
from ddp_metrics.ledger.ledger import Ledger
from ddp_metrics.ledger.sheet import Sheet
from ddp_metrics.reporting.report import flat_values, joined
from ddp_metrics.state.keyed_part import Roster
from ddp_metrics.sync.attendance import Attendance
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.payload import Route

# Pickles of 0.1.0 and 0.2.0 look for `WarnOnce` and `Reading` in this module.
from ddp_metrics.warn_once import WarnOnce

_BARE: Final = "metric"


class Reading(NamedTuple):
    """One float for each name."""

    values: dict[str, float]
    with_data: dict[str, float]
    """The same, less the members and groups that had no data."""
    scalar_names: set[str]
    """Those that are a whole result, and not a part of a dict or a vector, nor a group."""
    has_new_data: bool
    """Whether anything that starts anew with each report had any."""
    has_any_data: bool
    logged_counts: dict[str, float]
    """The weight of each logged mean."""
    skipped: dict[str, float]
    """By member's name, how many non-finite values it has left out."""


class ReportedMetrics:
    """A collection, one metric that goes by its own name, or none."""

    def __init__(self, metrics: Metric | MetricCollection | None) -> None:
        if metrics is None or isinstance(metrics, MetricCollection):
            self._collection, self._bare_name = MetricCollection({}) if metrics is None else metrics, None
        elif isinstance(metrics, Metric):
            self._bare_name = member_for(metrics).given_name or type(metrics).__name__
            self._collection = MetricCollection({_BARE: metrics}, name=self._bare_name)
        elif isinstance(metrics, torchmetrics.MetricCollection):
            raise TypeError(
                "`metrics` is torchmetrics' own MetricCollection, which cannot reduce in the background. Use "
                "ddp_metrics.MetricCollection, which takes the same arguments."
            )
        else:
            raise TypeError(f"`metrics` must be a metric or a ddp_metrics.MetricCollection, got {describe(metrics)}.")

    @property
    def collection(self) -> MetricCollection:
        return self._collection

    @property
    def members(self) -> dict[str, Member]:
        members = dict(member_set_of(self._collection).members)
        return members if self._bare_name is None else {self._bare_name: members[_BARE]}

    @property
    def members_by_full_name(self) -> dict[str, Member]:
        return {full_name(self._collection, key): member for key, member in self.members.items()}

    def __contains__(self, name: object) -> bool:
        """Whether a member is reported under this name."""
        return name in self.members_by_full_name

    def name_of(self, key: str) -> str:
        return full_name(self._collection, key) if self._bare_name is None else self._bare_name

    def flat(self, key: str, result: Any) -> dict[str, float]:
        """One member's result under the names that it is reported by."""
        return flat_values(
            flattened(self._collection, {key: result}) if self._bare_name is None else {self._bare_name: result}
        )


class Logged:
    """A ledger, and the ranks that it is reduced over. Create it on each rank where its values begin.

    Those are all ranks of the job. But while nothing is logged, the ranks of the metrics' groups may report alone.
    """

    def __init__(self, ledger: Ledger, metrics: ReportedMetrics, occasion: str) -> None:
        self.ledger, world = ledger, route_through(None, None)
        self._world = None if world is None or world.group.size() == 1 else world
        routes = [route for _, member in sorted(metrics.members.items()) if (route := member.route()) is not None]
        self._are_metrics_local = bool(metrics.members) and not routes
        self._attendance: Attendance | None = None
        if self._world is None or not routes or self._world in routes:
            return
        # Another group of all ranks will do as well, and saves a collective.
        size = self._world.group.size()
        if of_all := [route for route in routes if route.gather is None and route.group.size() == size]:
            self._world = of_all[0]
        else:
            self._attendance = Attendance(self._world.group, occasion)

    @property
    def certain_route(self) -> Route | None:
        """The route, if it is known from the start that all ranks take part."""
        return None if self._are_metrics_local or self._attendance is not None else self._world

    def route(self) -> Route | None:
        if self._attendance is None:
            return None if self._are_metrics_local and not self.ledger else self._world
        if self._attendance.is_full(needs_all=bool(self.ledger)):
            return self._world
        if self.ledger:
            raise SyncError(
                "Logged values span all ranks, but some had not entered this Reporter, or this evaluation, by its "
                "first report. Enter it on every rank, with the same `every` and `start`. For a value of the metrics' "
                "group alone, use a metric with that `process_group`."
            )
        return None


class PendingReading:
    """Creating it starts the reduction, so every rank must.

    Args:
        metrics: The metrics to read.
        logged: The logged values to read with them, if any.
        step: The report's step, on which the ranks must agree.
        rosters: With these, no rank waits for another. They go by a member's key, or by the index of a sheet's part.
        extras: More snapshots to reduce in the same collectives.
    """

    def __init__(
        self,
        metrics: ReportedMetrics,
        logged: Logged | None,
        step: int,
        rosters: Mapping[Any, Roster] | None = None,
        extras: Sequence[tuple[Route | None, Snapshot]] = (),
    ) -> None:
        member_set = member_set_of(metrics.collection)
        self._metrics, self._members, self._may_wait = metrics, dict(member_set.members), rosters is None
        self._logged: tuple[Ledger, Sheet, Route | None] | None = None
        if logged is not None:
            self._logged = _, sheet, route = logged.ledger, logged.ledger.sheet(), logged.route()
            if rosters is not None and route is not None:
                for index, part in enumerate(sheet.parts):
                    part.travel_by(rosters[index])
            extras = [*extras, (route, sheet.snapshot)]
        self.pending = member_set.values_later(ForReport(step, extras, rosters), blocks=self._may_wait)

    def read(self, warn: WarnOnce) -> Reading:
        """Wait for the reduction, but not for later work on the GPU."""
        with self.pending.beside_training():
            results = {key: map_tensors(value, Tensor.tolist) for key, value in self.pending.values().items()}
            data = self.pending.which_have_data()
            skipped = {self._metrics.name_of(key): count for key, count in self.pending.skipped_values().items()}
            logged = None
            if self._logged is not None:
                ledger, sheet, route = self._logged
                logged = ledger.values_in(sheet, route, may_wait=self._may_wait)
        numbers: dict[str, dict[str, float]] = {}
        without_data: set[str] = set()
        busy = [key for key in self._members if self._add_member(key, results[key], data[key], numbers, without_data)]
        for key, error in self.pending.failures.items():
            if key in busy:
                name = self._metrics.name_of(key)
                cause = f"{type(error).__name__}: {error}"
                warn(name, f"The metric {name!r} cannot be computed, so it is reported as NaN. {cause}")
        scalar_names = {self._metrics.name_of(key) for key in self._members if isinstance(results[key], Real)}
        has_logged = logged is not None and bool(logged.values or logged.left_out)
        if logged is not None:
            for name in [name for of_member in numbers.values() for name in logged.values.keys() & of_member.keys()]:
                warn(("taken", name), f"A metric is reported as {name!r}, so what is logged as that is left out.")
                del logged.values[name]
            numbers |= {"log(...)": logged.values} if logged.values else {}
            scalar_names |= logged.ungrouped
            for name in logged.left_out:
                warn(
                    ("transform", name),
                    f"{name!r} is left out of the report, because some ranks have not logged it with its `transform` "
                    "in this run. Log it on every rank, with weight 0 where there is no data.",
                )
        values = joined(numbers)
        with_data = values.copy()
        for name in without_data:
            del with_data[name]
        return Reading(
            values,
            with_data,
            scalar_names,
            has_logged or any(not self._members[key].spans_reports for key in busy),
            has_logged or bool(busy),
            {} if logged is None else logged.counts,
            skipped,
        )

    def _add_member(
        self, key: str, result: Any, data: Any, found: dict[str, dict[str, float]], without_data: set[str]
    ) -> bool:
        """Returns whether the member had any data. `data` says so for the whole result, or for each of its parts."""
        numbers = self._metrics.flat(key, result)
        parts_with_data = {} if isinstance(data, bool) else self._metrics.flat(key, data)
        has_data = data is True or any(parts_with_data.values())
        # With no data, a stock metric may well give 0. A running one keeps its value.
        if not has_data and not self._members[key].spans_reports:
            numbers = dict.fromkeys(numbers, nan)
        if data is not True:
            without_data.update(
                name for name, number in numbers.items() if isnan(number) and not parts_with_data.get(name, has_data)
            )
        found[self._metrics.name_of(key)] = numbers
        return has_data
