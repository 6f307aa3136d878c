"""What the built-in metrics have beyond a user's: a tally, `totals`, and shortcuts for their own functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Final, Literal, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.core import saved
from ddp_metrics.core.exact_member import ATTRIBUTE, ExactMember
from ddp_metrics.core.metric import ExactMetric
from ddp_metrics.core.results import Snapshot, Totals, map_tensors
from ddp_metrics.inputs import Value, describe
from ddp_metrics.kernels.cpu import STEP_COUNT, STEP_SUM
from ddp_metrics.kernels.devices import CPU, has_float64, transfer, widen
from ddp_metrics.state.base import State
from ddp_metrics.state.bundle import Bundle
from ddp_metrics.state.parts import Keys
from ddp_metrics.state.tally import FIELDS, Commit, Tally, rows_with_data

M = TypeVar("M", bound="BuiltInMetric")
P = ParamSpec("P")

# These are keyed by function, so that a subclass's own `update` or `compute` is never mistaken for the built-in one.
_PREPARES: Final[dict[Any, Callable[..., Commit]]] = {}
_OF_MEAN: Final[dict[Any, Callable[[Tensor], Tensor] | None]] = {}
# These options are read at each use. The others decide what the states mean, or are worked into them.
_ASSIGNABLE: Final = ("ignore_index", "correction")


def checked_first(prepare: Callable[Concatenate[M, P], Commit]) -> Callable[Concatenate[M, P], None]:
    """Wrap an `update` that checks its input and returns the change, so a collection can check all members first."""

    @wraps(prepare)
    def update(self: M, /, *args: P.args, **kwargs: P.kwargs) -> None:
        prepare(self, *args, **kwargs)()

    _PREPARES[update] = prepare
    return update


def formula(
    *, untransformed: Sequence[str] = ()
) -> Callable[[Callable[[M], Tensor | dict[str, Tensor]]], Callable[[M], Any]]:
    """Decorate a built-in `compute` to add the `transform` and the names, so that `super().compute()` has them too.

    Args:
        untransformed: The keys of a dict result that the `transform` leaves alone.
    """

    def decorate(bare: Callable[[M], Tensor | dict[str, Tensor]]) -> Callable[[M], Any]:
        @wraps(bare)
        def compute(self: M) -> Any:
            member = self._exact_member
            if member.view is None:
                # When another method of a subclass calls `compute`, the value must still cover all ranks.
                return member.over_all_ranks("compute()", lambda: compute(self))
            if isinstance(result := bare(self), dict):
                return {
                    key: (member.placed if key in untransformed else member.transformed)(part)
                    for key, part in result.items()
                }
            return member.named(member.transformed(result))

        _OF_MEAN[compute] = None
        return compute

    return decorate


def formula_of_mean(function: Callable[[Tensor], Tensor] = lambda mean: mean) -> Callable[[BuiltInMetric], Any]:
    """A `compute` that is a function of sum / count alone. A reduction works out many such at once."""

    @formula()
    def compute(self: BuiltInMetric) -> Tensor:
        return function(self.sum.sum() / self.count.sum())

    _OF_MEAN[compute] = function
    return compute


class BuiltInMember(ExactMember):
    tally: Tally

    def __init__(self, metric: BuiltInMetric) -> None:
        super().__init__(metric)
        kind = type(metric)
        self.built_in_class = [base for base in kind.__mro__ if vars(base).get("compute") in _OF_MEAN][-1]
        self.checks_first = kind.update in _PREPARES or kind.update is WeightedMetric.update
        self._of_mean = _OF_MEAN.get(kind.compute)
        self.from_mean = None if self._of_mean is None else self._from_mean
        self._has_own_formula = kind.compute not in _OF_MEAN
        self.data_in = None if self._has_own_formula else self._data_in
        self.skips_nonfinite = False

    def declare(self, state: State) -> None:
        if isinstance(state, Tally):
            self.tally, self.bundle = state, Bundle([state])
            state.skips_nonfinite, self.states.log = self.skips_nonfinite, state.log
            self.bundled = state if type(self.metric).update is WeightedMetric.update else None
            self.spans_reports, self.counts_an_interval = (
                state.spans_reports,
                state.counts_an_interval and not state.spans_reports,
            )
            self.shows_totals_on_step = state.spans_reports or state.keep != 1
            arguments = self.settings or {name: getattr(self.metric, name) for name in self._argument_names()}
            self.settings = {**arguments, **state.shape}
        elif self.tally.reductions.keys() & state.reductions.keys():
            raise ValueError(f"{self.built_in_class.__name__} has the states {list(self.tally.reductions)} already.")
        super().declare(state)

    def _argument_names(self) -> list[str]:
        """The built-in class keeps each of its own arguments as an attribute."""
        parameters = inspect.signature(vars(self.built_in_class)["__init__"]).parameters.values()
        return [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][1:]

    def describe(self) -> list[str]:
        settings = {**self.settings, "nonfinite": "skip"} if self.skips_nonfinite else self.settings
        return [*(f"{key}={value!r}" for key, value in settings.items()), *super().describe()]

    def before_assigning(self, name: str, value: Any) -> None:
        is_fixed = name in self.settings and name not in _ASSIGNABLE and name in vars(self.metric)
        if is_fixed and not np.array_equal(np.array(value, object), np.array(getattr(self.metric, name), object)):
            raise AttributeError(f"The `{name}` of a {self.built_in_class.__name__} is fixed. Build another metric.")

    def construction(self) -> dict[str, Any]:
        return {**self.settings, "nonfinite": "skip" if self.skips_nonfinite else "propagate"}

    def construct(self, arguments: dict[str, Any]) -> None:
        # An old pickle does not tell the built-in class's arguments from a subclass's attributes.
        taken = {name: value for name, value in arguments.items() if name in ("nonfinite", *self._argument_names())}
        blank: BuiltInMember = vars(self.built_in_class(**taken, name="blank"))[ATTRIBUTE]
        self.settings, self.skips_nonfinite = blank.settings, blank.skips_nonfinite
        self.metric.add_state("_tally", blank.tally)

    @property
    def device(self) -> torch.device:
        return self.tally.placed_on

    def move_to_input(self, device: torch.device) -> None:
        # A tally never leaves an accelerator for the CPU, since that is a host sync.
        super().move_to_input(self.device if device == CPU and self.device.type != "meta" else device)

    # Updating.

    def keywords_among(self, given: dict[str, Any]) -> dict[str, Any]:
        taken = super().keywords_among(given)
        if taken and self.checks_first and self.tally.unused_keywords:
            return {name: value for name, value in taken.items() if name not in self.tally.unused_keywords}
        return taken

    def prepare_update(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Commit:
        if self.bundled is not None:
            return self.bundle.prepare(*args, **kwargs)
        return _PREPARES[type(self.metric).update](self.metric, *args, **kwargs)

    def states_to_split(self) -> Sequence[State]:
        # A subclass's update may add to the tally many times or never. If the tally forgets old data (`keep` < 1),
        # only the last addition is a step.
        return self.states.all if self.tally.keep == 1 else self.states.declared

    def step_snapshot(self) -> Snapshot | None:
        batch, declared = self.own_update.batch, self.states.declared
        if batch is not None and len(batch.parts) == len(declared):
            batch.parts[:0] = self.tally.step_snapshot()
        if not self.checks_first and ((snapshot := super().step_snapshot()) is not None or declared):
            return snapshot
        # A built-in update leaves a subclass's further states alone, so their current values hold for any batch.
        return self.with_attributes_now(
            Snapshot([*self.tally.step_snapshot(), *self.states.snapshot(declared).parts]), 1
        )

    def step_value(self) -> Any:
        if self._of_mean is None or not self.checks_first or self.metric.dist_sync_on_step:
            return super().step_value()
        self.has_shown_a_step, tally = True, self.tally
        if not is_compiling() and (cells := tally.cells) is not None and cells[STEP_COUNT]:
            return self._from_mean(
                torch.scalar_tensor(cells[STEP_SUM] / cells[STEP_COUNT], dtype=torch.float64, device=CPU)
            )
        return self._from_mean(tally.data[STEP_SUM] / tally.data[STEP_COUNT])

    # Computing.

    def formula(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_own_formula:
            return type(self.metric).compute(self.metric)
        # A tally stays where it was reduced, but a subclass's code expects all its tensors in one place.
        assert self.view is not None
        self.view.values.update({name: transfer(self.view.values[name], self.device) for name in self.tally.reductions})
        return map_tensors(type(self.metric).compute(self.metric, *args, **kwargs), Tensor.detach)

    def inherited_formula(self) -> Any:
        return self.built_in_class.compute(self.metric)  # type: ignore[attr-defined]

    def mean_row(self) -> Tensor:
        if self.tally.data.is_meta:
            self.states.leave_meta()
        return self.tally.mean_row()

    def _from_mean(self, mean: Tensor) -> Tensor:
        assert self._of_mean is not None
        return self.transformed(self._of_mean(mean))

    def placed(self, numbers: Tensor) -> Tensor:
        """The result on the metric's device. For a device without float64, it has been worked out on the CPU."""
        return numbers if has_float64(self.device) else widen(numbers, self.device)

    def transformed(self, numbers: Tensor) -> Tensor:
        numbers = self.placed(numbers)
        if (transform := self.metric.transform) is None:
            return numbers
        return torch.as_tensor(transform(numbers), dtype=numbers.dtype).detach()

    def named(self, numbers: Tensor) -> Any:
        """The numbers as a dict if the rows being computed have names, and otherwise unchanged."""
        assert self.view is not None
        if (names := self.tally.labels if self.view.keys is None else self.view.keys) is None:
            return numbers
        if numbers.shape[:1] != (len(names),):
            raise ValueError(
                f"The `transform` of {type(self.metric).__name__} must keep the shape of its input, which has a value "
                f"for each of {len(names)} names. It gave {describe(numbers)}."
            )
        return dict(zip(names, numbers.unbind(), strict=True))

    def _data_in(self, snapshot: Snapshot) -> Any:
        has_data = rows_with_data(snapshot.values())
        if not self.tally.is_vector:
            return has_data.any()
        names = self.tally.labels if snapshot.keys is None else snapshot.keys
        return has_data if names is None else dict(zip(names, has_data.unbind(), strict=True))

    def totals(self) -> Totals:
        if self.view is None:
            totals: Totals = self.over_all_ranks("totals()", self.totals)
            return totals
        fields = (self.view.values[name] for name in FIELDS)
        return Totals(*(self.named(field) if self.tally.is_vector else field.sum() for field in fields))

    # Saving.

    @property
    def obstacle_to_merging_batches(self) -> str | None:
        return self.tally.obstacle_to_adding_up or super().obstacle_to_merging_batches

    @property
    def obstacle_to_saving(self) -> str | None:
        """Inner metrics are no obstacle here: if a subclass holds any, the user must save them."""
        return self.unsavable_state()

    @property
    def saved_shape(self) -> dict[str, Any]:
        return self.tally.shape

    def checked_states(self, states: Mapping[str, Any], keys: Any, subject: str) -> tuple[dict[str, Any], Keys]:
        if not self.tally.has_keys:
            keys = None
        elif not isinstance(keys, list) or not all(isinstance(key, str) for key in keys) or len(set(keys)) != len(keys):
            raise ValueError(f'{subject} needs a list of distinct strings as "keys", got {describe(keys)}.')
        lengths = {name: self.tally.saved_length(name, keys) for name in self.tally.reductions}
        values = {name: saved.checked_vector(states, name, subject, length) for name, length in lengths.items()}
        return {**values, **super().checked_states(states, keys, subject)[0]}, keys

    def adapted(self, state: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[str]]:
        mine, theirs = self.tally.labels, state["shape"].get("groups")
        if mine is None or not isinstance(theirs, list) or list(mine) == theirs:
            return state, []
        subject, row_of = f"The saved {type(self.metric).__name__}", {name: row for row, name in enumerate(theirs, 1)}
        rows = torch.tensor([row_of.get(name, 0) for name in mine], device=CPU)
        fields = {
            name: saved.checked_vector(state["states"], name, subject, len(theirs)) for name in self.tally.reductions
        }
        by_name = {name: torch.nn.functional.pad(field.cpu(), (1, 0))[rows] for name, field in fields.items()}
        new, gone = [name for name in mine if name not in row_of], sorted(row_of.keys() - set(mine))
        remarks = [f"the groups {new!r:.500} start empty"] * bool(new)
        remarks += [f"the saved groups {gone!r:.500} have no place"] * bool(gone)
        return {**state, "shape": self.saved_shape, "states": {**state["states"], **by_name}}, remarks


class BuiltInMetric(ExactMetric):
    """A metric whose main state is a `Tally`, with the fields `sum`, `count` and `nonfinite`.

    Args:
        nonfinite: "propagate" lets a NaN or inf of positive weight reach the result; "skip" leaves it out.
        options: Those of `ExactMetric`.
    """

    full_state_update = False
    _exact_member_class: ClassVar[type[ExactMember]] = BuiltInMember

    if TYPE_CHECKING:
        _exact_member: BuiltInMember
        sum: Tensor
        count: Tensor
        nonfinite: Tensor

    def __init__(self, *, nonfinite: Literal["propagate", "skip"] = "propagate", **options: Any) -> None:
        if nonfinite not in ("propagate", "skip"):
            raise ValueError(f'`nonfinite` must be "propagate" or "skip", got {describe(nonfinite)}.')
        super().__init__(**options)
        self._exact_member.skips_nonfinite = nonfinite == "skip"

    def totals(self) -> Totals:
        """The sum, the count and the number of non-finite values over all ranks, in one collective."""
        return self._exact_member.totals()


class WeightedMetric(BuiltInMetric):
    """A metric that takes just ``(value, weight)``. A collection reads an input once for all such members."""

    def update(self, value: Value, weight: Value | None = None) -> None:
        """Add ``value * weight`` to the sum and `weight` to the count. An element of weight 0 is not there.

        Pass a mean loss with its count or its mask, per-element values with a mask or weights, or values alone.
        """
        self._exact_member.bundle.add(value, weight)
