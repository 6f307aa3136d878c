"""Many metrics, one read of the input and one collective."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any, Final

import torch
import torchmetrics
from torch.nn import Module
from torchmetrics import Metric

from ddp_metrics.kernels.dispatch import accumulate
from ddp_metrics.kernels.table import Table, note_updates
from ddp_metrics.metrics import saved, stock
from ddp_metrics.metrics.base import ExactMetric
from ddp_metrics.metrics.options import check_sync_options
from ddp_metrics.metrics.plots import with_all_keys, with_literal_legend
from ddp_metrics.metrics.reduction import PendingResult, Reduction, Request, route_of, uncompiled
from ddp_metrics.metrics.results import Latest, Purpose
from ddp_metrics.metrics.weighted import WeightedMetric
from ddp_metrics.metrics.windowed_mean import WindowedMean
from ddp_metrics.sync.groups import GroupReference
from ddp_metrics.sync.payload import Route

if TYPE_CHECKING:
    from typing_extensions import Self

_SAVED_CLASS: Final = "MetricCollection"
_KEYS_IN_TITLE: Final = 4
_IS_SYNCED: Final = attrgetter("_is_synced")


class MetricCollection(torchmetrics.MetricCollection):
    """A torchmetrics collection that reduces all its members' sums, stock metrics' included, in one collective.

    `process_group`, `check_ranks` and `sync_timeout` are handed on to the members; left out, the members' own hold.
    `compute_groups` is accepted and has no effect: members never share states.

    >>> from ddp_metrics import LastValue, MeanLoss
    >>> metrics = MetricCollection({"loss": MeanLoss(), "last": LastValue()}, prefix="train/")
    >>> metrics.update(1.0, 1)
    >>> metrics.update(3.0, 3)
    >>> {name: value.item() for name, value in metrics.compute().items()}
    {'train/last': 3.0, 'train/loss': 2.5}
    """

    _plan: _Plan | None = None

    def __init__(
        self,
        metrics: Any,
        *additional_metrics: Metric,
        prefix: str | None = None,
        postfix: str | None = None,
        compute_groups: bool | list[list[str]] = False,
        process_group: Any = None,
        check_ranks: bool | None = None,
        sync_timeout: float | None = None,
        name: str | None = None,
    ) -> None:
        check_sync_options(check_ranks is None or check_ranks, sync_timeout, name)
        super().__init__({}, prefix=prefix, postfix=postfix, compute_groups=False)
        # Private, because a module refuses a member whose key is one of its attributes.
        self._name, self._group = name, process_group
        self._check_ranks, self._sync_timeout = check_ranks, sync_timeout
        self._latest_of_stock: defaultdict[str, Latest] = defaultdict(Latest)
        self.add_metrics(metrics, *additional_metrics)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a member. It takes the collection's options, so they also hold when Lightning computes it alone."""
        if not isinstance(module, Metric):
            raise TypeError(f"Member {name!r} must be a torchmetrics.Metric, got {type(module).__name__}.")
        nested = [] if self._group is None else [each for each in module.modules() if isinstance(each, Metric)]
        if any(each.process_group not in (None, self._group) for each in nested):
            raise ValueError(f"Member {name!r} has another `process_group` than its collection. Give only one of them.")
        super().add_module(name, module)
        for each in nested:
            each.process_group = self._group
        if isinstance(module, ExactMetric):
            module.check_ranks = module.check_ranks if self._check_ranks is None else self._check_ranks
            module.sync_timeout = self._sync_timeout or module.sync_timeout

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Feed every member: all get the positional arguments, and each gets the keywords that it takes."""
        self._feed(args, kwargs, "update")

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Feed every member, and return this batch's values."""
        values = self._feed(args, kwargs, "__call__")
        synced = {}
        for key, metric in self._modules.items():
            if isinstance(metric, ExactMetric):
                if metric.dist_sync_on_step:
                    synced[key] = metric
                else:
                    values[key] = metric._step_value()
        if synced:
            values.update(self._reduce(synced, "step"))
            for key, metric in synced.items():
                metric._remember("step", values[key])
        return self._flatten(values)

    def compute(self) -> dict[str, Any]:
        """Every member's value over all ranks. Every rank must call it."""
        return self._flatten(self._reduce(self._modules, "value"))

    def compute_async(self) -> PendingResult:
        """Take a snapshot and start reducing it. The caller may update or reset at once."""
        return PendingResult(self._start(self._modules, "value", blocking=False), self._flatten)

    def compute_local(self) -> dict[str, Any]:
        """Every member's value on this rank, with no collective."""
        return self._flatten(
            {
                key: metric.compute_local() if isinstance(metric, ExactMetric) else stock.compute_local(metric)
                for key, metric in self._modules.items()
            }
        )

    @property
    def last_computed(self) -> dict[str, Any] | None:
        """The latest global result of each member that has one, or None if none has."""
        latest = {
            key: metric.last_computed if isinstance(metric, ExactMetric) else self._latest_of_stock[key].value
            for key, metric in self._modules.items()
        }
        known = {key: value for key, value in latest.items() if value is not None}
        return self._flatten(known) if known else None

    def global_state_dict(self) -> dict[str, Any]:
        """The members' states over all ranks, as a plain dict that can be loaded at any world size."""
        for key, metric in self._modules.items():
            stock.require_savable(key, metric)
        states = self._reduce(self._modules, "state")
        members = {
            key: saved.encode(metric, metric._shape() if isinstance(metric, ExactMetric) else {}, states[key])
            for key, metric in self._modules.items()
        }
        return {**saved.header(_SAVED_CLASS), "members": members}

    def load_global_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace all members' states with saved ones, or none of them. Call it on every rank."""
        saved.check_header(state, _SAVED_CLASS)
        members = state.get("members")
        if not isinstance(members, Mapping) or members.keys() != self._modules.keys():
            found = sorted(members) if isinstance(members, Mapping) else members
            raise ValueError(f"The saved collection has the members {found}, and this one {sorted(self._modules)}.")
        loads: list[Callable[[], None]] = []
        for key, metric in self._modules.items():
            try:
                if isinstance(metric, ExactMetric):
                    loads.append(metric._prepare_load(members[key]))
                else:
                    loads.append(stock.prepare_load(metric, members[key], shared=route_of(metric, "state") is not None))
            except ValueError as error:
                raise ValueError(f"Member {key!r}: {error}") from None
        for load in loads:
            load()

    def plot(self, val: Any = None, ax: Any = None, together: bool = False) -> Any:
        """Plot each member, or all `together`, from one result or a list; by default from `compute`."""
        val = with_all_keys(val or self.compute())
        if together:
            plot: Any = super().plot(val, ax, together)
            return with_literal_legend(plot)
        val = self._regroup(val) if isinstance(val, dict) else [self._regroup(each) for each in val]
        return super().plot(val, ax)

    def _regroup(self, flat: dict[str, Any]) -> dict[str, Any]:
        """Undo `_flatten` for dict results, which their members plot whole."""
        grouped = {}
        for key in self._modules:
            name, stem = self._set_name(key), f"{self.prefix or ''}{key}/"
            parts = {
                part.removeprefix(stem).removesuffix(self.postfix or ""): value
                for part, value in flat.items()
                if part.startswith(stem)
            }
            grouped[name] = flat.get(name, parts)
        return grouped

    def _flatten(self, values: Mapping[str, Any]) -> dict[str, Any]:
        flat = {}
        for key in self._modules:
            if isinstance(value := values.get(key), dict):
                flat.update({self._set_name(f"{key}/{part}"): each for part, each in value.items()})
            elif key in values:
                flat[self._set_name(key)] = value
        return flat

    def _feed(self, args: tuple[Any, ...], kwargs: dict[str, Any], stock_method: str) -> dict[str, Any]:
        """Check the input for all our members before changing any. Returns what the stock members return."""
        members = self._modules.values()
        plan: _Plan | None
        if torch.compiler.is_compiling():
            plan = _Plan(self._modules)
        elif (
            (plan := self._plan) is None
            or not all(map(is_, plan.members, members))
            or len(plan.members) != len(members)
        ):
            plan = self._plan = _Plan(self._modules)
        foreign = [(key, metric, metric._filter_kwargs(**kwargs) if kwargs else {}) for key, metric in plan.foreign]
        used = {name for _, _, taken in foreign for name in taken}
        checked = {}
        if torch.compiler.is_compiling() or any(map(_IS_SYNCED, plan.ours)):
            for metric in plan.ours:
                metric._require_unsynced()
        for key, metric in plan.checked:
            taken = {name: each for name, each in kwargs.items() if name in metric._keywords} if kwargs else {}
            checked[key] = _check(key, metric, args, taken)
            used.update(taken)
        if unused := [name for name in kwargs if name not in used]:
            raise TypeError(f"No member of the collection takes the argument {unused[0]!r}.")

        returned = {key: getattr(metric, stock_method)(*args, **taken) for key, metric, taken in foreign}
        for key, metric in plan.checked:
            if not isinstance(metric, WeightedMetric):
                metric._add(*checked[key])
                metric._table.note_update()
                continue
            for window in plan.windows:
                window._make_room()
            for skip, tables in plan.tables.items():
                accumulate(tables, checked[key][0], checked[key][1], skip)
                note_updates(tables)
        return returned

    def _reduce(self, members: Mapping[str, Metric], purpose: Purpose) -> dict[str, Any]:
        return uncompiled(
            lambda: {key: value for each in self._start(members, purpose) for key, value in each.finish().items()}
        )

    def _start(self, members: Mapping[str, Metric], purpose: Purpose, *, blocking: bool = True) -> list[Reduction]:
        """One reduction for each process group, and one for the members that keep to themselves."""
        by_route: dict[Route | None, dict[str, Metric]] = {}
        for key in sorted(members):
            by_route.setdefault(route_of(members[key], purpose), {})[key] = members[key]
        reductions = []
        for route, together in by_route.items():
            ours = [metric for metric in together.values() if isinstance(metric, ExactMetric)]
            check = any(metric.check_ranks for metric in ours) if ours else self._check_ranks is not False
            timeout = min((metric.sync_timeout for metric in ours if metric.sync_timeout), default=self._sync_timeout)
            request = Request(purpose, blocking, check, timeout)
            reductions.append(
                Reduction(together, route, request, self._title(list(together)), self._latest_of_stock.__getitem__)
            )
        return reductions

    def _title(self, keys: Sequence[str]) -> str:
        shown = [repr(self._set_name(key)) for key in keys[:_KEYS_IN_TITLE]] + ["..."] * (len(keys) > _KEYS_IN_TITLE)
        return f"MetricCollection({', '.join(shown)})" + ("" if self._name is None else f" {self._name!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_group": GroupReference.to(self._group), "_plan": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A process group cannot be copied, so the copy shares it. Stock members do not see to that themselves.
        groups = [self._group, *(each.process_group for each in self.modules() if isinstance(each, Metric))]
        memo.update({id(group): group for group in groups})
        copy = memo[id(self)] = type(self).__new__(type(self))
        vars(copy).update(deepcopy(vars(self), memo))
        return copy


class _Plan:
    """How the members take an update, worked out once for as long as they stay the same."""

    def __init__(self, members: Mapping[str, Metric]) -> None:
        self.members = list(members.values())
        self.foreign: list[tuple[str, Metric]] = []
        self.ours: list[ExactMetric] = []
        # One of the members that share a launch stands for them all.
        self.checked: list[tuple[str, ExactMetric]] = []
        self.windows: list[WindowedMean] = []
        self.tables: dict[bool, list[Table]] = {}
        for key, metric in members.items():
            if not isinstance(metric, ExactMetric) or stock.overrides(metric, "update"):
                self.foreign.append((key, metric))
                continue
            self.ours.append(metric)
            if not isinstance(metric, WeightedMetric) or not self.tables:
                self.checked.append((key, metric))
            if isinstance(metric, WeightedMetric):
                self.tables.setdefault(metric._skip, []).append(metric._table)
            if isinstance(metric, WindowedMean):
                self.windows.append(metric)


def _check(key: str, metric: ExactMetric, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    try:
        return metric._check(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise type(error)(f"Member {key!r}: {str(error).replace('._check()', '.update()')}") from None
