"""Many metrics, one read of the input and one collective."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Final

import torch
import torchmetrics
from torch.nn import Module
from torchmetrics import Metric

from ddp_metrics.core import collection_pickles, old_pickles, pickles, saved
from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.feeding import Feeding
from ddp_metrics.core.member import Member
from ddp_metrics.core.options import check_sync_options
from ddp_metrics.core.plots import with_all_keys, with_literal_legend
from ddp_metrics.core.reduction import MemberSet, PendingResult, collection_agenda
from ddp_metrics.inputs import describe

if TYPE_CHECKING:
    from typing_extensions import Self

_SAVED_CLASS: Final = "MetricCollection"


class MetricCollection(torchmetrics.MetricCollection):
    """A torchmetrics collection that reduces all its members' sums, stock metrics' included, in one collective.

    Args:
        metrics: A metric, a list of them, or a dict of them by name.
        additional_metrics: More of them, unless `metrics` is a dict.
        prefix: Goes before each name in a result.
        postfix: Goes after it.
        compute_groups: Accepted, and has no effect. Stock members share an update wherever that is provably safe.
        process_group: The ranks to reduce over. This and the next two are handed on to the members; left out, the
            members' own hold.
        check_ranks: Whether a blocking compute first checks that all ranks are there with the same members.
        sync_timeout: Seconds to wait for the other ranks.
        name: Identifies the collection across ranks and in messages.

    >>> from ddp_metrics import LastValue, MeanLoss
    >>> metrics = MetricCollection({"loss": MeanLoss(), "last": LastValue()}, prefix="train/")
    >>> metrics.update(1.0, 1)
    >>> metrics.update(3.0, 3)
    >>> {name: value.item() for name, value in metrics.compute().items()}
    {'train/last': 3.0, 'train/loss': 2.5}
    """

    # TorchScript compiles every property that is not listed.
    __jit_unused_properties__: ClassVar[list[str]] = ["metric_state", "compute_groups", "last_computed"]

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
        # These names are private, because a module refuses a member whose key is one of its attributes.
        self._name, self._group = name, process_group
        self._check_ranks, self._sync_timeout = check_ranks, sync_timeout
        self._members: dict[str, Member] = {}
        self._feeding: Feeding | None = None
        self.add_metrics(metrics, *additional_metrics)

    def add_module(self, name: str, module: Module | None) -> None:
        """Add a member. It takes the collection's options, so they also hold when Lightning computes it alone."""
        if not isinstance(module, Metric):
            raise TypeError(f"Member {name!r} must be a torchmetrics.Metric, got {type(module).__name__}.")
        nested = [] if self._group is None else [inner for inner in module.modules() if isinstance(inner, Metric)]
        if any(inner.process_group not in (None, self._group) for inner in nested):
            raise ValueError(f"Member {name!r} has another `process_group` than its collection. Give only one of them.")
        super().add_module(name, module)
        for inner in nested:
            inner.process_group = self._group
        self._members[name], self._feeding = member_for(module), None
        for member in self._members[name].fed_members:
            member.take_options(self._check_ranks, self._sync_timeout)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            self.add_module(name, value)
        else:
            super().__setattr__(name, value)

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)
        self._forget_removed()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._forget_removed()

    def clear(self) -> None:
        super().clear()
        self._forget_removed()

    def _forget_removed(self) -> None:
        self._members, self._feeding = {key: self._members[key] for key in self._modules}, None

    def update(self, *args: Any, **kwargs: Any) -> None:
        """Feed every member: all get the positional arguments, and each gets the keywords that it takes."""
        (self._feeding or self._new_feeding()).update(args, kwargs)

    def update_each(self, inputs: Mapping[str, Any], /, **keywords: Any) -> None:
        """Feed some members, each with an input of its own.

        Args:
            inputs: By member's name, a tuple of its arguments, or anything else as its only one.
            keywords: Each goes to every named member that takes it.

        >>> from ddp_metrics import Maximum, MeanLoss
        >>> metrics = MetricCollection({"loss": MeanLoss(), "grad_norm": Maximum()})
        >>> metrics.update_each({"loss": (2.0, 100), "grad_norm": 0.5})
        >>> {name: value.item() for name, value in metrics.compute().items()}
        {'grad_norm': 0.5, 'loss': 2.0}
        """
        if not isinstance(inputs, Mapping):
            raise TypeError(f"`update_each` needs a dict of inputs by member's name, got {describe(inputs)}.")
        by_key = {self._key_of(name): given for name, given in inputs.items()}
        if len(by_key) < len(inputs):
            raise ValueError(f"The names {list(inputs)} hold one member twice, with its prefix and without.")
        (self._feeding or self._new_feeding()).update_each(by_key, keywords)

    def _key_of(self, name: str) -> str:
        if name in self._members:
            return name
        if (key := {self._set_name(key): key for key in self._members}.get(name)) is None:
            raise ValueError(f"The collection has no member {name!r}. It has {list(self._members)!r:.500}.")
        return key

    def _new_feeding(self) -> Feeding:
        feeding = Feeding(self._members)
        # Storing the feeding inside a compiled step would make that step compile again.
        if not torch.compiler.is_compiling():
            self._feeding = feeding
        return feeding

    @torch.jit.unused
    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Feed every member, and return this batch's values."""
        return flattened(self, (self._feeding or self._new_feeding()).call(args, kwargs, member_set_of(self)))

    def compute(self) -> dict[str, Any]:
        """Every member's value over all ranks. Every rank must call it."""
        return flattened(self, member_set_of(self).values())

    def compute_async(self) -> PendingResult:
        """Take a snapshot and start reducing it. The caller may update or reset at once."""
        return PendingResult(member_set_of(self).values_later(), partial(flattened, self))

    def compute_local(self) -> dict[str, Any]:
        """Every member's value on this rank, with no collective."""
        return flattened(self, {key: member.compute_local() for key, member in self._members.items()})

    @property
    def last_computed(self) -> dict[str, Any] | None:
        """The latest global result of each member that has one, or None if none has."""
        known = {key: member.latest.value for key, member in self._members.items() if member.latest.value is not None}
        return flattened(self, known) if known else None

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """This rank's persistent states, which by default are none. To resume, use `GlobalState`."""
        state = super().state_dict(*args, **kwargs)
        if not args and kwargs.get("destination") is None and not kwargs.get("keep_vars"):
            saved.warn_of_empty_state_dict(self, state, self._members.values())
        return state

    def global_state_dict(self) -> dict[str, Any]:
        """The members' states over all ranks, as a plain dict that can be loaded at any world size."""
        return {**saved.header(_SAVED_CLASS), "members": saved.save(member_set_of(self))}

    def load_global_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Replace all members' states with saved ones, or on an error none of them. Call it on every rank.

        Args:
            state: What `global_state_dict` returned.
            strict: If False, the members that do not match start empty, with a warning, rather than raise.
        """
        saved.check_header(state, _SAVED_CLASS)
        if not isinstance(members := state.get("members"), Mapping):
            raise ValueError(f'The saved collection needs a dict as its "members", got {describe(members)}.')
        saved.load(self._members, members, strict=strict)

    def plot(self, val: Any = None, ax: Any = None, together: bool = False) -> Any:
        """Plot each member, or all `together`, from one result or a list; by default from `compute`."""
        val = with_all_keys(val or self.compute())
        if together:
            plot: Any = super().plot(val, ax, together)
            return with_literal_legend(plot)
        val = self._regroup(val) if isinstance(val, dict) else [self._regroup(result) for result in val]
        return super().plot(val, ax)

    def _regroup(self, flat: dict[str, Any]) -> dict[str, Any]:
        """Undo `flattened` for dict results, which their members plot whole."""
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

    def __getstate__(self) -> dict[str, Any]:
        return collection_pickles.state_of(vars(self), self._members)

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, ours = pickles.split(old_pickles.converted_collection(state))
        super().__setstate__({**attributes, "_feeding": None})  # type: ignore[no-untyped-call]
        self._members = {key: member_for(metric) for key, metric in self._modules.items()}
        collection_pickles.revive(vars(self), self._members, ours)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A process group cannot be copied, so the copy shares it. Stock members do not see to that themselves.
        groups = [self._group, *(module.process_group for module in self.modules() if isinstance(module, Metric))]
        memo.update({id(group): group for group in groups})
        copy = memo[id(self)] = type(self).__new__(type(self))
        copy.__setstate__(deepcopy(collection_pickles.state_to_copy(vars(self), self._members), memo))
        return copy


def member_set_of(collection: MetricCollection) -> MemberSet:
    # Dynamo in torch 2.7 cannot trace `vars`.
    own = collection.__dict__
    agenda = partial(collection_agenda, partial(full_name, collection), own["_name"])
    return MemberSet(own["_members"], agenda, own["_check_ranks"] is not False, own["_sync_timeout"])


def full_name(collection: MetricCollection, key: str) -> str:
    return f"{collection.prefix or ''}{key}{collection.postfix or ''}"


def flattened(collection: MetricCollection, values: Mapping[str, Any]) -> dict[str, Any]:
    """Results by member's key, under their full names, with a dict's parts as ``member/key``."""
    flat: dict[str, Any] = {}
    owners: dict[object, object] = {}
    prefix, postfix = collection.prefix or "", collection.postfix or ""
    for key in collection.keys(keep_base=True):
        if key not in values:
            continue
        value = values[key]  # type: ignore[index]
        parts = {f"{key}/{part}": item for part, item in value.items()} if isinstance(value, dict) else {key: value}
        for part, item in parts.items():
            if (name := f"{prefix}{part}{postfix}") in flat:
                raise ValueError(f"The members {owners[name]!r} and {key!r} both have a result {name!r}. Rename one.")
            flat[name], owners[name] = item, key
    return flat
