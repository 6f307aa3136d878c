"""Takes one report's values from some metrics: starts their reduction, and later reads it."""

import warnings
from collections.abc import Mapping
from math import isnan, nan
from numbers import Real
from typing import Any, Final, NamedTuple

import numpy as np
import torchmetrics
from torchmetrics import Metric

from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.collection import MetricCollection, flattened, full_name, member_set_of
from ddp_metrics.core.member import Member
from ddp_metrics.core.member_set import PendingValues
from ddp_metrics.inputs import describe
from ddp_metrics.reporting.guarded_member import GuardedMember
from ddp_metrics.reporting.report import flat_values
from ddp_metrics.sync.groups import global_rank

_BARE: Final = "metric"


class Reading(NamedTuple):
    """One float for each name."""

    values: dict[str, float]
    with_data: dict[str, float]
    """The same, less the members and groups that had no data."""
    scalar_names: set[str]
    """Those that are a member's whole result, and not a part of a dict or a vector."""
    has_new_data: bool
    """Whether a member that is reset with each report had any."""
    has_any_data: bool
    extras: dict[str, Any]


class ReportedMetrics:
    """A collection, or one metric that goes by its own name."""

    def __init__(self, metrics: Metric | MetricCollection) -> None:
        if isinstance(metrics, MetricCollection):
            self._collection, self._bare_name = metrics, None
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
    def members(self) -> dict[str, Member]:
        members = dict(member_set_of(self._collection).members)
        return members if self._bare_name is None else {self._bare_name: members[_BARE]}

    @property
    def members_by_full_name(self) -> dict[str, Member]:
        return {full_name(self._collection, key): member for key, member in self.members.items()}

    def start_reading(self, extras: Mapping[str, Member], *, checks_ranks: bool = False) -> "PendingReading":
        """Every rank must call it. `extras` travel in the same collective."""
        member_set = member_set_of(self._collection)
        guards = {key: GuardedMember(each) for key, each in member_set.members.items() if each.data_in is None}
        together = member_set._replace(members={**member_set.members, **guards, **extras})
        return PendingReading(self, dict(member_set.members), guards, together.values_later(checks_ranks=checks_ranks))

    def name_of(self, key: str) -> str:
        return full_name(self._collection, key) if self._bare_name is None else self._bare_name

    def flat(self, by_key: Mapping[str, Any]) -> dict[str, float]:
        named = flattened(self._collection, by_key) if self._bare_name is None else {self._bare_name: by_key[_BARE]}
        return flat_values(named)


class PendingReading(NamedTuple):
    metrics: ReportedMetrics
    members: dict[str, Member]
    guards: dict[str, GuardedMember]
    pending: PendingValues

    def read(self, warn: "WarnOnce") -> Reading:
        """Wait for the reduction, but not for later work on the GPU."""
        results, data = self.pending.wait_on_host(), self.pending.data_on_host()
        idle = {key for key in self.members if not any(flat_values({key: data[key]}).values())}
        for key, guard in self.guards.items():
            if guard.failure is not None and key not in idle:
                name = self.metrics.name_of(key)
                warn(name, f"The metric {name!r} cannot be computed, so it is reported as NaN. {guard.failure}")
        # With no data, a stock metric may well give 0. A running one keeps its value.
        for key in idle:
            results[key] = results[key] if self.members[key].spans_reports else _filled(results[key], nan)
        has_data = self.metrics.flat(
            {
                key: _filled(results[key], data[key]) if isinstance(data[key], bool) else data[key]
                for key in self.members
            }
        )
        values = self.metrics.flat(results)
        return Reading(
            values,
            {name: value for name, value in values.items() if not isnan(value) or has_data.get(name, True)},
            {self.metrics.name_of(key) for key in self.members if isinstance(results[key], Real)},
            any(not member.spans_reports and key not in idle for key, member in self.members.items()),
            len(idle) < len(self.members),
            {key: each for key, each in results.items() if key not in self.members},
        )


def _filled(result: Any, number: float) -> Any:
    """The same dicts and lists, with `number` for every number."""
    if isinstance(result, Mapping):
        return {key: _filled(each, number) for key, each in result.items()}
    if isinstance(result, np.ndarray):
        return _filled(result.tolist(), number)
    if isinstance(result, (list, tuple)):
        return [_filled(each, number) for each in result]
    return number if isinstance(result, Real) else result


class WarnOnce:
    """Warns on global rank 0, once for each subject."""

    def __init__(self) -> None:
        self._subjects: set[object] = set()

    def __call__(self, subject: object, message: str) -> None:
        if subject not in self._subjects and global_rank() == 0:
            self._subjects.add(subject)
            warnings.warn(message, stacklevel=2)
