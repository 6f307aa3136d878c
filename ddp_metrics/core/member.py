"""The few questions that a collection, a reduction or a report asks of any metric."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import Parameter
from operator import is_not
from typing import Any, Final

import torch
from torch import Tensor
from torchmetrics import Metric

from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.method_code import code_of
from ddp_metrics.core.results import Latest, Snapshot
from ddp_metrics.kernels.devices import CPU, leading_device, transfer, widen
from ddp_metrics.state.parts import Declared, Keys, NumberPart
from ddp_metrics.state.tally import Commit, Tally
from ddp_metrics.sync.ended_groups import ended_group
from ddp_metrics.sync.groups import group_to_reduce_over, rank_and_size
from ddp_metrics.sync.payload import Route

_SIGNS_OF_DATA: Final = Declared("signs_of_data", "sum", torch.Size(), is_floating=True)


class Mismatch(ValueError):
    """A saved state is undamaged, but belongs to another metric."""


class Member(ABC):
    """One metric, ours or not, as the rest of this package sees it. The defaults are those of a plain stock metric."""

    # Updating.
    checks_first = False
    """Whether it has `prepare_update`, so that a collection can refuse an input before any member has changed."""
    bundled: Tally | None = None
    """Its tally, if an update does no more than add ``(value, weight)`` to that."""

    # Computing.
    from_mean: Callable[[Tensor], Any] | None = None
    """The result from the mean of `mean_row`, if that is known to be all that `compute` does."""
    layout: str
    """All that the ranks must agree on, as text for messages."""

    # Reporting.
    spans_reports = False
    """Whether it spans reports and epochs, and so is not reset with them."""
    skips_nonfinite = False
    counts_an_interval = False
    """Whether its state `count` is the weight of all updates since the last reset."""
    data_in: Callable[[Snapshot], Any] | None = None
    """Whether reduced states hold any data, for the whole result or for each of its parts; None if they do not tell."""

    @property
    def given_name(self) -> str | None:
        return None

    def __init__(self, metric: Metric) -> None:
        self.metric, self.latest = metric, Latest()
        self.reads_update_count = code_of(type(metric), "compute").reads_update_count
        self.known_ended_group = ended_group()
        """A destroyed process group that we need not warn about."""

    def read_signature(self) -> None:
        parameters = internals.update_signature(self.metric).parameters.values()
        self.positionals = [
            parameter.name for parameter in parameters if parameter.kind <= Parameter.POSITIONAL_OR_KEYWORD
        ]
        kinds = Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY
        self._keywords = {parameter.name for parameter in parameters if parameter.kind in kinds}
        self._takes_any_keyword = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)

    def keywords_among(self, given: dict[str, Any]) -> dict[str, Any]:
        if self._takes_any_keyword or not given:
            return given
        return {name: value for name, value in given.items() if name in self._keywords}

    @property
    def fed_members(self) -> list[Member]:
        """The members that must be updated in order to update this member."""
        return [self]

    @property
    def inner_metrics(self) -> list[Metric]:
        return internals.inner_metrics(self.metric)

    def prepare_update(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Commit:
        raise TypeError(f"{self.layout} cannot check an input apart from its update.")

    def plan_update(self, args: Sequence[Any], kwargs: Mapping[str, Any], shared: list[Any]) -> Callable[[], Commit]:
        """`prepare_update` in two steps, so that members can do common work once.

        All members of one update get the same `shared`, where each may leave work or join another's. The functions
        that they return are called after that.
        """
        return lambda: self.prepare_update(args, kwargs)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        # The stock `forward` sets the states aside, and loses them if the update raises.
        with internals.unchanged_if_it_raises([self.metric, *self.inner_metrics]):
            return self.metric(*args, **kwargs)

    def step_snapshot(self) -> Snapshot | None:
        """The states as if there had been no update but the latest, or None if they were not kept."""
        return None

    def evaluate_step(self, snapshot: Snapshot) -> Any:
        return self.evaluate(snapshot)

    def step_value(self) -> Any:
        """The latest batch's value, or None if that is not known."""
        return internals.step_value(self.metric)

    def step_from(self, value_of: Callable[[Member], Any]) -> Any:
        """Its value for a batch, given those of its `fed_members`."""
        return value_of(self)

    def take_options(self, check_ranks: bool | None, sync_timeout: float | None) -> None:  # noqa: B027 - optional
        """Take a collection's options, so that they also hold when Lightning computes it alone."""

    @property
    def options(self) -> tuple[bool | None, float | None]:
        """`check_ranks` and `sync_timeout`, with None for an option that the metric does not have."""
        return None, None

    def route(self, *, on_step: bool = False) -> Route | None:
        """The ranks that the metric reduces with, or None if it does not sync."""
        if not internals.wants_sync(self.metric, on_step=on_step):
            return None
        return route_through(self.metric.process_group, self.metric.dist_sync_fn)

    @property
    def computes_at_once(self) -> bool:
        """Whether its result rests on more than its snapshot, so that even `compute_async` must work it out now."""
        return False

    @abstractmethod
    def snapshot(self) -> Snapshot: ...

    def mean_row(self) -> Tensor:
        raise TypeError(f"{self.layout} is no plain mean.")

    @abstractmethod
    def evaluate(self, snapshot: Snapshot) -> Any:
        """What `compute` makes of a reduced snapshot."""

    @abstractmethod
    def compute_local(self) -> Any: ...

    def signs_of_data(self) -> NumberPart:
        """A number to add up over the ranks, which is above 0 if this rank has had data. It takes no host sync."""
        metrics = [self.metric, *self.inner_metrics]
        signs = [torch.tensor(any(metric.update_called for metric in metrics), device=CPU)]
        if not signs[0]:
            # Loaded data, and the replays of a CUDA graph, show only in the states.
            for metric in metrics:
                states = metric.metric_state
                signs += [_differs(states[name], default) for name, (default, _) in internals.states_of(metric).items()]
        device = leading_device(signs)
        return NumberPart(_SIGNS_OF_DATA, torch.stack([widen(sign, device) for sign in signs]).sum())

    def end_interval(self) -> None:
        """Reset what belongs to one report."""
        if not self.spans_reports:
            self.metric.reset()

    # Saving.

    @property
    def holds_data(self) -> bool:
        """Whether it has been updated or loaded on this rank since its last reset."""
        return self.metric.update_called

    @property
    def saved_shape(self) -> dict[str, Any]:
        return {}

    @property
    def declared_shapes(self) -> dict[str, torch.Size]:
        """The shapes of the tensors that `add_state` was given."""
        return {}

    @property
    @abstractmethod
    def obstacle_to_saving(self) -> str | None:
        """Why the reduced states, loaded on one rank, could not replace each rank's own states; None if they can."""

    @abstractmethod
    def checked_states(self, states: Mapping[str, Any], keys: Any, subject: str) -> tuple[dict[str, Any], Keys]:
        """The saved states that it needs. Raises `Mismatch` for another metric's, and `ValueError` if damaged."""

    def adapted(self, saved: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[str]]:
        """As much of a saved state of another shape as fits, and a phrase for each part that does not."""
        return saved, []

    @abstractmethod
    def restore(self, values: Mapping[str, Any], keys: Keys) -> None: ...

    loaded_alone_at: int | None
    """Its update count when it was loaded with no process group, so that every process took the totals."""

    def claim_loaded_totals(self) -> None:
        """Keep totals that every process loaded on the first rank only, if a group exists now and no update came."""
        if self._has_met_ranks() and not self.is_updated_since_loading:
            self.loaded_alone_at = None
            if rank_and_size(self.metric.process_group)[0] != 0:
                self.metric.reset()

    def require_totals_count_once(self) -> None:
        self.claim_loaded_totals()
        if self._has_met_ranks():
            raise ValueError(
                f"{self.layout} was loaded before `init_process_group`, so every rank holds the saved totals, and it "
                "has been updated since. Call `load_global_state_dict` once the process group exists."
            )

    @property
    def is_updated_since_loading(self) -> bool:
        return self.metric.update_count != self.loaded_alone_at

    def _has_met_ranks(self) -> bool:
        if self.loaded_alone_at is None or self.route() is None:
            return False
        return rank_and_size(self.metric.process_group)[1] > 1


def _differs(state: Any, default: Any) -> Tensor:
    if isinstance(state, Tensor) and isinstance(default, Tensor) and state.shape == default.shape:
        return (state != transfer(default, state.device)).any()
    return torch.tensor(isinstance(state, Tensor) or len(state) > 0, device=CPU)


def route_through(group: Any, gather: Callable[..., list[Tensor]] | None) -> Route | None:
    if gather is not None:
        return Route(group, gather)
    resolved = group_to_reduce_over(group)
    return None if resolved is None else Route(resolved)


def unsavable_state(name: str, is_list: bool, reduction: Any) -> str | None:
    if reduction in (("cat", None) if is_list else ("sum", "max", "min", "cat")):
        return None
    return f"reduces its state {name!r} by {'None' if reduction is None else 'a function of its own'}"


@contextmanager
def with_attributes(metric: Metric, attributes: dict[str, Any] | None, *, keep_changes: bool) -> Iterator[None]:
    """Let `compute` see these attributes in place of the metric's own. What it assigns is kept, or else dropped."""
    if attributes is None or torch.compiler.is_compiling():
        yield
        return
    own, lent = vars(metric), dict(attributes)
    object.__setattr__(metric, "__dict__", lent)
    try:
        yield
    finally:
        object.__setattr__(metric, "__dict__", own)
    if keep_changes and (len(lent) != len(attributes) or any(map(is_not, lent.values(), attributes.values()))):
        own.update({name: value for name, value in lent.items() if attributes.get(name, lent) is not value})
