"""The base class of all metrics here, and the only place that overrides torchmetrics' private hooks."""

from __future__ import annotations

import sys
from collections.abc import Callable, KeysView, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from ddp_metrics.kernels.devices import CPU, transfer, widen
from ddp_metrics.kernels.inputs import describe
from ddp_metrics.kernels.table import STEP, TOTAL, Table
from ddp_metrics.metrics import saved
from ddp_metrics.metrics.options import check_sync_options
from ddp_metrics.metrics.plots import with_all_keys, with_literal_legend
from ddp_metrics.metrics.reduction import PendingResult, Reduction, Request, route_of, uncompiled
from ddp_metrics.metrics.results import Keys, Latest, Purpose, Result, States, Totals
from ddp_metrics.sync.groups import GroupReference, group_to_reduce_over, rank_and_size
from ddp_metrics.sync.identity import new_identity
from ddp_metrics.sync.payload import Route

if TYPE_CHECKING:
    from typing_extensions import Self


class Cell(NamedTuple):
    """Where a named state lies among a table's ``[rows, 3]`` totals, and how ranks combine it."""

    rows: slice
    column: int
    reduction: Literal["sum", "max"] = "sum"


def tally_cells(rows: slice) -> dict[str, Cell]:
    return {name: Cell(rows, column) for column, name in enumerate(Totals._fields)}


class ExactMetric(Metric):
    """A metric whose result is what one process would have computed on all ranks' data.

    A subclass supplies `update`, split into `_check` and `_add` so that a collection can check every member's input
    before it changes any, and `_evaluate`, its formula.

    Args:
        nonfinite: "propagate" lets a NaN or inf of positive weight reach the result; "skip" leaves it out.
        transform: A function applied last, to the reduced tensor.
        check_ranks: Whether a blocking compute first checks that all ranks are there with the same metric.
        sync_timeout: Seconds to wait for the other ranks; None is the process group's timeout.
        name: Identifies the metric across ranks and in messages.
        kwargs: The options of `torchmetrics.Metric`, such as `process_group` and `dist_sync_on_step`.
    """

    is_differentiable = False
    full_state_update = False

    # The named states. One that is reduced by "max" must be alone in the last row.
    _cells: ClassVar[dict[str, Cell]] = tally_cells(slice(None))
    # Whether the result is `_from_mean` of the only row's mean, which allows faster paths.
    _is_plain_mean: ClassVar[bool] = False
    # Whether periodic reports leave the metric running, rather than reset it.
    _is_running: ClassVar[bool] = False

    def __init__(
        self,
        *,
        nonfinite: Literal["propagate", "skip"] = "propagate",
        transform: Callable[[Tensor], Tensor] | None = None,
        check_ranks: bool = True,
        sync_timeout: float | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        if nonfinite not in ("propagate", "skip"):
            raise ValueError(f'`nonfinite` must be "propagate" or "skip", got {describe(nonfinite)}.')
        if transform is not None and not callable(transform):
            raise TypeError(f"`transform` must be a function or None, got {describe(transform)}.")
        check_sync_options(check_ranks, sync_timeout, name)
        # With a cache, a rank that has had no new update would skip the collective and leave its peers waiting.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self._drop_wrappers()
        self.transform = transform
        self.check_ranks = check_ranks
        self.sync_timeout = sync_timeout
        self.name = name
        self._skip = nonfinite == "skip"
        self._latest = Latest()
        self._identity = self._new_identity()
        self._keywords = frozenset(self._update_signature.parameters)
        self._unsynced: States | None = None
        self._table = self._new_table()
        self._layout_text = self._describe_layout()
        self._defaults = _NeverEqual()
        for state, cell in self._cells.items():
            blank = torch.zeros(len(self._state(state)), dtype=torch.float64, device=CPU)
            super().add_state(state, blank.fill_(-torch.inf) if cell.reduction == "max" else blank, cell.reduction)

    # What a subclass supplies.

    def _new_table(self) -> Table:
        return Table(rows=1)

    # `_check` takes the arguments of `update` and raises for bad ones, changing nothing. `_add` takes what it returns.
    _check: Callable[..., tuple[Any, ...]]
    _add: Callable[..., None]

    def _evaluate(self, rows: Tensor) -> Tensor:
        """The result, from reduced ``[rows, 3]``."""
        return self._from_mean(rows[0, 0] / rows[0, 1])

    def _from_mean(self, mean: Tensor) -> Tensor:
        return mean

    def _arrange(self, numbers: Tensor, keys: Keys) -> Result:
        """Give numbers that are shaped like `_evaluate`'s their final form."""
        return numbers

    def _tallies(self, rows: Tensor) -> Tensor:
        """The fields of `Totals`, along the last dimension."""
        return rows[0]

    def _shape(self) -> dict[str, Any]:
        """The arguments that decide what the states mean. A saved or merged state must have the same."""
        return {}

    def _settings(self) -> dict[str, Any]:
        """The arguments on which all ranks must agree."""
        return self._shape()

    def _keys(self, purpose: Purpose) -> Keys:
        return None

    def _rows(self, purpose: Purpose, keys: Keys) -> Tensor:
        """This rank's ``[rows, 3]`` share of a reduction; it may be a view of the live state."""
        return self._table.data[:, STEP if purpose == "step" else TOTAL]

    def _restore(self, states: States) -> None:
        for name, tensor in states.tensors.items():
            setattr(self, name, tensor)

    # The public interface.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Accumulate, and return this batch's value: this rank's, or with `dist_sync_on_step` the global one."""
        # The inherited one resets and restores the states around the update: slow, and lossy if that raises.
        self.update(*args, **kwargs)
        return self._step_value()

    def compute(self) -> Any:
        """The value over all ranks, in one collective. Every rank must call it."""
        if self.compute_with_cache and (cached := (self._table.cache or {}).get("value")) is not None:
            return cached
        value = self._reduce("value")
        if self.compute_with_cache:
            self._remember("value", value)
        return value

    def compute_async(self) -> PendingResult:
        """Take a snapshot and start reducing it. The caller may update or reset at once."""
        return PendingResult([self._start("value", blocking=False)], lambda values: values[""])

    def compute_local(self) -> Any:
        """This rank's value, with no collective."""
        return self._local("value")

    @property
    def last_computed(self) -> Any:
        """The latest global result, or None. It survives `reset`, and reading it involves no other rank."""
        return self._latest.value

    def totals(self) -> Totals:
        """The sum, the count and the number of non-finite values over all ranks, in one collective."""
        totals: Totals = self._reduce("totals")
        return totals

    def reset(self) -> None:
        """Clear all that was accumulated."""
        self._table.clear()
        if self._is_synced:
            self._is_synced, self._unsynced = False, None

    def global_state_dict(self) -> dict[str, Any]:
        """The states summed over all ranks, as a plain dict that can be loaded at any world size."""
        return saved.encode(self, self._shape(), self._reduce("state"))

    def load_global_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the states with saved ones. Call it on every rank: one takes the totals, so they count once."""
        self._prepare_load(state)()

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result or a list of them; by default that of `compute`, which every rank must then call."""
        return with_literal_legend(self._plot(with_all_keys(val), ax))

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Take in another metric's states, or its `metric_state`, as those of another rank."""
        keys = self._keys("state")
        if isinstance(incoming_state, dict) and keys is None:
            theirs = self._checked_states(incoming_state, None, "The incoming state").tensors
        elif isinstance(incoming_state, type(self)) and incoming_state._shape() == self._shape():
            keys = None if keys is None else sorted({*keys, *(incoming_state._keys("state") or ())})
            theirs = incoming_state._states(keys)
        else:
            other = getattr(incoming_state, "_layout_text", type(incoming_state).__name__)
            raise ValueError(
                f"Cannot merge {other} into {self._layout_text}: pass a metric of the same kind and shape."
            )
        merged = {}
        for name, mine in self._states(keys).items():
            combine = torch.maximum if self._cells[name].reduction == "max" else torch.add
            merged[name] = combine(mine, widen(theirs[name], mine.device))
        self._restore(States(merged, keys))

    def sync(
        self,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable[..., Any] | None = None,
    ) -> None:
        """Replace the states with their global values until `unsync`, in one collective."""
        if self._is_synced and should_sync:
            raise TorchMetricsUserError("The metric has already been synced.")
        if should_sync and (distributed_available or self.distributed_available_fn)():
            group = self.process_group if process_group is None else process_group
            gather = dist_sync_fn or self.dist_sync_fn
            group = group if gather else group_to_reduce_over(group)
            route = Route(group, gather) if gather or group else None
            reduction = Reduction({"": self}, route, self._request("state", True), self._title())
            states, self._unsynced = reduction.finish()[""], self._local("state")
            self._restore(states)
            self._is_synced = True

    def unsync(self, should_unsync: bool = True) -> None:
        """Go back to this rank's own states."""
        if should_unsync:
            if self._unsynced is None:
                raise TorchMetricsUserError("The metric has already been un-synced.")
            self._restore(self._unsynced)
            self._is_synced, self._unsynced = False, None

    def add_state(self, name: str, *_: Any, **__: Any) -> None:
        raise TypeError(
            f"{type(self).__name__} would not reduce the extra state {name!r}. Put it in a metric of its own, and "
            "both in a MetricCollection."
        )

    @property
    def device(self) -> torch.device:
        return self._table.data.device

    @property
    def dtype(self) -> torch.dtype:
        return self._table.data.dtype

    @property
    def update_called(self) -> bool:
        return self._table.has_step

    def extra_repr(self) -> str:
        shown = self._settings() if self.name is None else {**self._settings(), "name": self.name}
        return ", ".join(f"{key}={value!r}" for key, value in shown.items())

    # From states to results.

    def _update(self, *args: Any, **kwargs: Any) -> None:
        self._require_unsynced()
        self._add(*self._check(*args, **kwargs))
        self._table.note_update()

    def _require_unsynced(self) -> None:
        if self._is_synced:
            raise TorchMetricsUserError("The metric is synced, so an update would be lost. Call `unsync()` first.")

    def _step_value(self) -> Any:
        table = self._table
        table.gave_step_value = True
        if self.dist_sync_on_step:
            # Lightning reads the step value again after the call, and that must not cost a second collective.
            if (cached := (table.cache or {}).get("step")) is None:
                self._remember("step", cached := self._reduce("step"))
            return cached
        if self._is_plain_mean and not torch.compiler.is_compiling() and (cells := table.cells) and cells[1]:
            return self._transformed(
                self._from_mean(torch.scalar_tensor(cells[0] / cells[1], dtype=torch.float64, device=CPU))
            )
        if self._is_plain_mean:
            return self._transformed(self._from_mean(table.data[0, 0] / table.data[0, 1]))
        return self._local("step")

    def _remember(self, purpose: Purpose, value: Result) -> None:
        self._table.cache = {**(self._table.cache or {}), purpose: value}

    def _local(self, purpose: Purpose) -> Any:
        keys = self._keys(purpose)
        return self._finish(purpose, self._rows(purpose, keys).clone(), keys)

    def _finish(self, purpose: Purpose, rows: Tensor, keys: Keys) -> Any:
        """What the caller asked for, from reduced rows."""
        if purpose == "state":
            return States({name: rows[cell.rows, cell.column] for name, cell in self._cells.items()}, keys)
        if purpose == "totals":
            return Totals(*(self._arrange(field, keys) for field in self._tallies(rows).unbind(-1)))
        return self._arrange(self._transformed(self._evaluate(rows)), keys)

    def _transformed(self, numbers: Tensor) -> Tensor:
        if self.transform is None:
            return numbers
        return torch.as_tensor(self.transform(numbers), dtype=numbers.dtype).detach()

    def _reduce(self, purpose: Purpose) -> Any:
        return uncompiled(lambda: self._start(purpose).finish()[""])

    def _start(self, purpose: Purpose, *, blocking: bool = True) -> Reduction:
        return Reduction({"": self}, route_of(self, purpose), self._request(purpose, blocking), self._title())

    def _request(self, purpose: Purpose, blocking: bool) -> Request:
        return Request(purpose, blocking, self.check_ranks, self.sync_timeout)

    def _title(self) -> str:
        return f"{self._layout_text} {self._identity if self.name is None else repr(self.name)}"

    def _states(self, keys: Keys) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = self._finish("state", self._rows("state", keys), keys).tensors
        return tensors

    def _checked_states(self, given: object, keys: Keys, subject: str) -> States:
        return States(saved.checked_tensors(given, self._states(keys), subject), keys)

    def _prepare_load(self, state: Mapping[str, Any]) -> Callable[[], None]:
        keys = saved.checked_keys(state, self, self._shape(), has_keys=self._keys("state") is not None)
        states = self._checked_states(state.get("states"), keys, f"The saved {type(self).__name__}")
        takes_totals = route_of(self, "state") is None or rank_and_size(self.process_group)[0] == 0

        def load() -> None:
            self.reset()
            if takes_totals:
                self._restore(states)

        return load

    def _describe_layout(self) -> str:
        settings = {**self._settings(), "nonfinite": "skip"} if self._skip else self._settings()
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in settings.items())})"

    def _new_identity(self, copy_of: str | None = None) -> str:
        syncs = self.name is None and (self.sync_on_compute or self.dist_sync_on_step)
        return new_identity(self, self.process_group, syncs=syncs, copy_of=copy_of)

    def _state(self, name: str) -> Tensor:
        table = self._table
        if name not in table.views:
            cell = self._cells[name]
            table.views[name] = table.data[cell.rows, TOTAL.start + cell.column]
        return table.views[name]

    # torchmetrics' private hooks.

    def _drop_wrappers(self) -> None:
        # The stock wrappers cost more than a whole update, and count updates in a way that recompiles each step.
        del self.update, self.compute

    @property
    def _forward_cache(self) -> Any:
        # Lightning logs this on step. Working it out on demand makes it right after a plain `update` too.
        return self._step_value() if self._table.has_step and _reader_wants_step_value() else None

    @_forward_cache.setter
    def _forward_cache(self, _: Any) -> None:
        """Derived from the table, so there is nothing to store."""

    @property
    def _update_count(self) -> int:
        return self._table.updates

    @_update_count.setter
    def _update_count(self, count: int) -> None:
        if "_table" in vars(self):
            self._table.updates = count

    def _apply(self, fn: Callable[[Tensor], Tensor], *_: Any, **__: Any) -> Self:
        # Follow a move, never a cast or `to_empty`: a bfloat16 count sticks at 256. `self.log` calls this each time.
        device = fn(torch.empty(0, device=self.device)).device
        if device != self.device:
            self._table.move(device)
            self._table.cache = None
            self._latest.value = apply_to_collection(
                self._latest.value, Tensor, lambda each: each if each.is_meta else transfer(each, device)
            )
        for child in self.children():
            child._apply(fn)
        return self

    def __getattr__(self, name: str) -> Any:
        return self._state(name) if name in self._cells else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Loading and compute groups rebind states. Copying instead keeps the dtype, aliases nobody's tensor, and
        # leaves captured CUDA graphs valid.
        if name not in self._cells:
            super().__setattr__(name, value)
            return
        incoming = torch.as_tensor(value).detach()
        if self._table.data.is_meta and name in self._defaults:
            self._table.move(incoming.device)
        self._table.settle()
        state = self._state(name)
        if incoming.numel() != state.numel():
            raise ValueError(
                f"State {name!r} of {self._layout_text} has {state.numel()} elements, got shape {list(incoming.shape)}."
            )
        state.copy_(widen(incoming, state.device).reshape(-1))
        self._table.cache = None

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> dict[str, Any]:  # type: ignore[override]
        """This rank's states if `persistent(True)` was called, else nothing. To resume, use `global_state_dict`."""
        state = super().state_dict(destination, prefix, keep_vars)
        if any(self._persistent.values()):
            # The stock entries are views of the whole table, in the order in which keys happened to turn up.
            local = self._local("state")
            state.update({prefix + name: each.clone() for name, each in local.tensors.items()})
            if local.keys is not None:
                state[prefix + "keys"] = local.keys
        return state

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # All states or none, and with their keys.
        if given := {name: state_dict.pop(prefix + name) for name in self._cells if prefix + name in state_dict}:
            keys = state_dict.pop(prefix + "keys", None)
            self._restore(self._checked_states(given, keys, f"The state dict of {self._layout_text}"))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __hash__(self) -> int:
        # The stock hash includes the state tensors, and so changes when the metric moves.
        return id(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "process_group": GroupReference.to(self.process_group)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._drop_wrappers()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = memo[id(self)] = type(self).__new__(type(self))
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        copy.process_group = self.process_group
        copy._identity = copy._new_identity(copy_of=self._identity)
        return copy


def _reader_wants_step_value() -> bool:
    """False if Lightning is reading `_forward_cache` for a key that it logs on epoch alone."""
    reader = sys._getframe(2)
    if reader.f_code.co_name != "update":
        return True
    return getattr(getattr(reader.f_locals.get("self"), "meta", None), "on_step", True) is not False


class _NeverEqual(dict[str, Any]):
    """State defaults whose names equal no others.

    A stock collection merges members whose state names and values are equal after the first update, and from then on
    updates only one of them. A last value and a mean always look alike at that point.
    """

    class _Keys(KeysView[str]):
        def __eq__(self, other: object) -> bool:
            return not isinstance(other, type(self)) and super().__eq__(other)

    def keys(self) -> Any:
        return self._Keys(self)
