"""The base class of every metric here, and of yours."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError

from ddp_metrics.core import old_pickles, pickles, saved
from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.exact_member import ATTRIBUTE, ExactMember, exact_member_of
from ddp_metrics.core.method_code import is_from_torchmetrics
from ddp_metrics.core.options import check_sync_options
from ddp_metrics.core.reduction import PendingResult
from ddp_metrics.core.results import map_tensors
from ddp_metrics.core.torchmetrics_hooks import MetricHooks, NeverEqual
from ddp_metrics.inputs import describe
from ddp_metrics.kernels.devices import widest_dtype
from ddp_metrics.state.base import State
from ddp_metrics.state.declared import declared_state
from ddp_metrics.sync.identity import new_identity

if TYPE_CHECKING:
    from typing_extensions import Self


class ExactMetric(MetricHooks):
    """A `torchmetrics.Metric` whose result is what one process would have computed on all ranks' data.

    Write a subclass as for torchmetrics: declare the states, add to them in `update`, and give the formula in
    `compute`. That formula then holds on every route, from a call to a report.

    Args:
        transform: A function applied last, to each tensor of the result.
        check_ranks: Whether a blocking compute first checks that all ranks are there with the same metric.
        sync_timeout: Seconds to wait for the other ranks; None is the process group's timeout.
        name: Identifies the metric across ranks and in messages.
        kwargs: The options of `torchmetrics.Metric`, such as `process_group` and `dist_sync_on_step`.

    >>> class WordErrorRate(ExactMetric):
    ...     def __init__(self, **options):
    ...         super().__init__(**options)
    ...         self.add_state("errors", torch.tensor(0.0), dist_reduce_fx="sum")
    ...         self.add_state("words", torch.tensor(0.0), dist_reduce_fx="sum")
    ...
    ...     def update(self, errors, words):
    ...         self.errors += errors
    ...         self.words += words
    ...
    ...     def compute(self):
    ...         return self.errors / self.words
    >>> rate = WordErrorRate()
    >>> rate.update(1, 2)
    >>> rate(0, 6).item(), rate.compute().item()  # this batch's value, and that of all batches on all ranks
    (0.0, 0.125)
    """

    is_differentiable = False
    _exact_member_class: ClassVar[type[ExactMember]] = ExactMember

    if TYPE_CHECKING:
        name: str | None
        transform: Callable[[Tensor], Tensor] | None

    def __init__(
        self,
        *,
        transform: Callable[[Tensor], Tensor] | None = None,
        check_ranks: bool = True,
        sync_timeout: float | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        if transform is not None and not callable(transform):
            raise TypeError(f"`transform` must be a function or None, got {describe(transform)}.")
        check_sync_options(check_ranks, sync_timeout, name)
        member = vars(self)[ATTRIBUTE] = self._exact_member_class(self)
        # With a cache, a rank that has had no new update would skip the collective and leave its peers waiting.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self.check_ranks, self.sync_timeout, member.transform = check_ranks, sync_timeout, transform
        # A subclass may use these two names for things of its own.
        for option, given in [("name", name), ("transform", transform)]:
            if given is not None or not hasattr(type(self), option):
                setattr(self, option, given)
        member.identity = new_identity(self, self.process_group, syncs=member.needs_identity)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if is_from_torchmetrics(cls.__new__):
            raise TypeError(
                f"{cls.__name__} is built on a class that only picks another by its arguments, so no instance would be "
                "an ExactMetric. Build on the class for your task, such as BinaryAccuracy rather than Accuracy."
            )

    def add_state(
        self,
        name: str,
        default: Tensor | list[Any] | State,
        dist_reduce_fx: str | Callable[..., Any] | None = None,
        persistent: bool = False,
    ) -> None:
        """Declare a state, as in torchmetrics. A tensor becomes float64 or int64.

        Args:
            name: The attribute that holds it.
            default: A tensor, or an empty list.
            dist_reduce_fx: "sum", "max" and "min" travel in the one collective. "cat", None and a function mean what
                they do in torchmetrics, and cost a gather. "mean" is refused.
            persistent: Whether `state_dict` holds this rank's value.
        """
        if internals.is_mean(dist_reduce_fx):
            raise ValueError(
                f'The state {name!r} has `dist_reduce_fx="mean"`, which weighs each rank alike however much data it '
                'has seen. Keep a sum and a count, and divide in `compute`. For a constant, use "max".'
            )
        if isinstance(default, State):
            state = vars(self)[name] = default
        else:
            if hasattr(ExactMetric, name) or name in ("check_ranks", "sync_timeout", ATTRIBUTE):
                raise ValueError(f"A state cannot be called {name!r}, which is a member of ExactMetric.")
            state = declared_state(name, default, internals.reduction_name(dist_reduce_fx))
        self._exact_member.declare(state)
        for field, reduction in state.reductions.items():
            vars(self).pop(field, None)
            internals.register_state(self, field, state.default(field), reduction, persistent)

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Accumulate, and return this batch's value: this rank's, or with `dist_sync_on_step` the global one."""
        member = self._exact_member
        if member.checks_first:
            self.update(*args, **kwargs)
        else:
            member.update_as_step(lambda: self.update(*args, **kwargs))
        return member.step_value()

    def compute_async(self) -> PendingResult:
        """Take a snapshot and start reducing it. The caller may update or reset at once."""
        member = self._exact_member
        if member.view is not None:
            return PendingResult(None, lambda _: member.inherited_formula())
        return PendingResult(member.as_member_set().values_later(), lambda values: values[""])

    def compute_local(self) -> Any:
        """This rank's value, with no collective."""
        return self._exact_member.value_on_this_rank()

    @property
    def last_computed(self) -> Any:
        """The latest global result, or None. It survives `reset`, and reading it involves no other rank."""
        return self._exact_member.latest.value

    def reset(self) -> None:
        """Clear all that was accumulated."""
        member = self._exact_member
        member.reset()
        # Another metric class may follow this one among a subclass's bases, with more to clear than its states.
        if member.view is None and getattr(super().reset, "__func__", None) is not Metric.reset:
            super().reset()

    def global_state_dict(self) -> dict[str, Any]:
        """The states reduced over all ranks, as a plain dict that can be loaded at any world size."""
        return saved.save(self._exact_member.as_member_set())[""]

    def load_global_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Replace the states with saved ones. Call it on every rank: one takes the totals, so they count once.

        Args:
            state: What `global_state_dict` returned.
            strict: If False, whatever does not match starts empty, with a warning, rather than raise.
        """
        saved.load({"": self._exact_member}, {"": state}, strict=strict)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot one result or a list of them; by default that of `compute`, which every rank must then call."""
        return self._plot(val, ax)

    def merge_state(self, incoming_state: dict[str, Any] | Metric) -> None:
        """Take in another metric's states, or its `metric_state`, as those of another rank."""
        member = self._exact_member
        other = exact_member_of(incoming_state) if isinstance(incoming_state, Metric) else None
        if isinstance(incoming_state, dict) and member.states.snapshot().keys is None:
            member.states.absorb_values(member.checked_states(incoming_state, None, "The incoming state")[0])
        elif other is not None and isinstance(incoming_state, type(self)) and member.can_merge(other):
            member.merge(other)
        else:
            theirs = type(incoming_state).__name__ if other is None else other.layout
            raise ValueError(f"Cannot merge {theirs} into {member.layout}: pass a metric of the same kind and shape.")

    def sync(
        self,
        dist_sync_fn: Callable[..., Any] | None = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Callable[..., Any] | None = None,
    ) -> None:
        """Replace the states with their global values until `unsync`, in one collective."""
        member = self._exact_member
        # Inside `compute`, the metric already shows the states that the result needs.
        if not should_sync or member.view is not None:
            return
        if member.unsynced is not None:
            raise TorchMetricsUserError("The metric has already been synced.")
        if (distributed_available or self.distributed_available_fn)():
            member.sync(
                self.process_group if process_group is None else process_group, dist_sync_fn or self.dist_sync_fn
            )

    def unsync(self, should_unsync: bool = True) -> None:
        """Go back to this rank's own states."""
        if should_unsync and self._exact_member.view is None:
            self._exact_member.unsync()

    @property
    def metric_state(self) -> dict[str, Any]:
        """Copies of this rank's states."""
        member = self._exact_member
        values = member.states.snapshot().values() if member.view is None else member.view.values
        copies: dict[str, Any] = map_tensors(values, lambda tensor: tensor.clone(memory_format=torch.contiguous_format))
        return copies

    @property
    def device(self) -> torch.device:
        return self._exact_member.device

    @property
    def dtype(self) -> torch.dtype:
        return widest_dtype(self.device)

    @property
    def update_called(self) -> bool:
        return self._exact_member.states.log.has_traced_update or self.update_count > 0

    def extra_repr(self) -> str:
        name = self._exact_member.given_name
        shown = {**self._exact_member.settings, **({} if name is None else {"name": name})}
        return ", ".join(f"{key}={value!r}" for key, value in shown.items())

    def __getstate__(self) -> dict[str, Any]:
        return pickles.state_of(self._exact_member, super().__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, ours = pickles.split(old_pickles.converted_metric(state))
        member = vars(self)[ATTRIBUTE] = self._exact_member_class(self)
        super().__setstate__({**attributes, "_defaults": NeverEqual(), "_reductions": {}, "_persistent": {}})
        pickles.revive(member, ours)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copy = memo[id(self)] = type(self).__new__(type(self))
        copy.__setstate__(deepcopy(self.__getstate__(), memo))
        copy.process_group = self.process_group
        member = vars(copy)[ATTRIBUTE]
        member.identity = new_identity(copy, self.process_group, syncs=member.needs_identity, original=member.identity)
        return copy
