"""Copies of states, which know how to combine with those of other ranks."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple, TypeAlias

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from ddp_metrics.kernels.devices import transfer, widest_dtype

Keys: TypeAlias = list[str] | None
"""The keys of a metric that learns them from its input; None for every other metric."""

_WORD: Final = 2**32
_HIGHEST: Final = 2**63 - 1


class Packed(NamedTuple):
    """What a part sends, and in the same form what it gets back. All but the last two are flat and of a fixed size."""

    sums: Tensor | None = None
    """Floats to add up over the ranks."""
    peaks: Tensor | None = None
    """int64 to take the maximum of."""
    each: Tensor | None = None
    """Floats that come back as ``[ranks, size]``."""
    gathered: list[Any] | None = None
    """Items of any number and size, at the price of a blocking gather. Each rank's list comes back."""
    outgrown: list[Tensor] | None = None
    """What has no room above, and usually is nothing. Those of all ranks come back."""


class Part(ABC):
    needs_meeting = False
    """Whether it cannot be packed until the ranks have exchanged their `notes`."""

    def notes(self) -> list[str]:
        """What the other ranks should know before packing."""
        return []

    def agree(self, notes: list[str]) -> None:  # noqa: B027 - most parts have nothing to agree on
        """Take in all ranks' notes."""

    @abstractmethod
    def pack(self) -> Packed: ...

    @abstractmethod
    def unpack(self, packed: Packed) -> None:
        """Become the copy of all ranks together."""

    @abstractmethod
    def absorb(self, other: Any) -> None:
        """Take in the same part of one other rank or batch."""

    @abstractmethod
    def values(self) -> dict[str, Any]: ...

    def exact_values(self) -> dict[str, Any]:
        """With whatever else `State.restore` needs to bring this rank's state back to the bit."""
        return self.values()

    def keep_items(self) -> None:  # noqa: B027 - most parts have none
        """Let a list stay the list that one process would have, as it must to be saved."""

    @property
    def keys(self) -> Keys:
        return None


class Declared(NamedTuple):
    """A tensor state as `add_state` describes it. Every rank knows this much, also one with no data."""

    name: str
    reduction: str
    """ "sum", "max" or "min"."""
    shape: torch.Size
    is_floating: bool
    start: Tensor | None = None
    """The default of a sum, unless that is 0. It must count once, and not once for each rank."""

    @classmethod
    def of(cls, name: str, reduction: str, default: Tensor) -> Declared:
        has_start = reduction == "sum" and not default.is_meta and bool(default.any())
        return cls(name, reduction, default.shape, default.is_floating_point(), default.cpu() if has_start else None)

    def __str__(self) -> str:
        return f"{self.name}: {self.reduction} of {'float' if self.is_floating else 'int'}{list(self.shape)}"


class NumberPart(Part):
    """A tensor that is summed, or of which an extreme is taken. It may have outgrown its declaration."""

    def __init__(self, declared: Declared, tensor: Tensor, *, may_grow: bool = True) -> None:
        self._declared, self._tensor, self._may_grow = declared, tensor, may_grow
        self._shape, self._is_floating = declared.shape, declared.is_floating

    def notes(self) -> list[str]:
        return [] if self._fits() else [json.dumps([self._tensor.shape, self._tensor.is_floating_point()])]

    def agree(self, notes: list[str]) -> None:
        self._may_grow = False
        if notes:
            shapes, floating = zip(*map(json.loads, notes), strict=True)
            self._shape = self._common_shape([self._shape, *shapes])
            self._is_floating |= any(floating)
            self._tensor = self._tensor.expand(self._shape)
            if self._is_floating and not self._tensor.is_floating_point():
                self._tensor = self._tensor.to(torch.get_default_dtype())

    def pack(self) -> Packed:
        mine, reduction = self._without_start(), self._declared.reduction
        outgrown: list[Tensor] | None = [] if self._may_grow else None
        if self._may_grow and not self._fits():
            outgrown, mine = [mine], neutral(reduction, self._shape, self._is_floating, mine.device)
        # A device without float64 would round the counts, so those go by way of the CPU.
        flat = (mine if widest_dtype(mine.device) is torch.float64 else mine.cpu()).reshape(-1)
        if reduction != "sum":
            return Packed(peaks=_ordered(flat, reduction), outgrown=outgrown)
        if not self._is_floating:
            # In two halves, since float64 holds integers exactly only up to 2**53.
            flat = torch.cat([flat.long() // _WORD, flat.long() % _WORD])
        return Packed(sums=flat, outgrown=outgrown)

    def unpack(self, packed: Packed) -> None:
        like = self._tensor
        if packed.peaks is not None:
            flat = _unordered(packed.peaks, self._declared.reduction, self._is_floating)
        else:
            assert packed.sums is not None
            flat = packed.sums
            if not self._is_floating:
                high, low = flat.long().view(2, len(flat) // 2).unbind()
                flat = high * _WORD + low
        self._tensor = transfer(flat, like.device).view(self._shape)
        for each in packed.outgrown or ():
            self._common_shape([self._tensor.shape, each.shape])
            self._combine(each)
        if self._declared.start is not None:
            self._combine(self._declared.start)
        if like.is_floating_point() and self._tensor.dtype is not like.dtype:
            self._tensor = self._tensor.to(like.dtype)

    def absorb(self, other: NumberPart) -> None:
        self._combine(other._without_start())

    def values(self) -> dict[str, Any]:
        return {self._declared.name: self._tensor}

    def _fits(self) -> bool:
        return self._tensor.shape == self._shape and self._tensor.is_floating_point() == self._is_floating

    def _without_start(self) -> Tensor:
        start = self._declared.start
        return self._tensor if start is None else self._tensor - transfer(start, self._tensor.device)

    def _combine(self, other: Tensor) -> None:
        combine = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}[self._declared.reduction]
        self._tensor = combine(self._tensor, transfer(other, self._tensor.device))  # type: ignore[operator]

    def _common_shape(self, shapes: Sequence[Sequence[int]]) -> torch.Size:
        try:
            return torch.Size(torch.broadcast_shapes(*shapes))
        except RuntimeError:
            raise ValueError(
                f"The state {self._declared.name!r} has shapes that do not broadcast on different ranks: "
                f"{[list(shape) for shape in shapes]}. Declare it in its full shape, or keep a list."
            ) from None


def neutral(reduction: str, shape: torch.Size, is_floating: bool, device: torch.device) -> Tensor:
    """What changes no sum, maximum or minimum."""
    highest = torch.inf if is_floating else _HIGHEST
    fill = {"sum": 0, "max": -highest - 1, "min": highest}[reduction]
    return torch.full(shape, fill, dtype=widest_dtype(device) if is_floating else torch.int64, device=device)


def _ordered(flat: Tensor, reduction: str) -> Tensor:
    """int64 whose maximum is the maximum or the minimum of the numbers, or NaN if any is.

    So one collective serves both, loses no bit of an integer, and does not rest on gloo's MAX of floats, which hands a
    NaN to some ranks and not to others.
    """
    keys = _flip_negatives(flat.double().contiguous().view(torch.int64)) if flat.is_floating_point() else flat.long()
    keys = keys if reduction == "max" else ~keys
    return keys.masked_fill(flat.isnan(), _HIGHEST) if flat.is_floating_point() else keys


def _unordered(keys: Tensor, reduction: str, is_floating: bool) -> Tensor:
    # The key of a NaN turns back into a NaN either way.
    keys = keys if reduction == "max" else ~keys
    return _flip_negatives(keys).view(torch.float64) if is_floating else keys


def _flip_negatives(bits: Tensor) -> Tensor:
    """Negative floats count the other way from negative integers, so this inverts all their bits but the sign."""
    return torch.where(bits < 0, ~bits - _HIGHEST - 1, bits)


class GatheredPart(Part):
    """A list, or a tensor with a reduction of its own, of which every rank needs all ranks' copies."""

    def __init__(self, name: str, reduction: str | Callable[..., Any] | None, value: Any, device: torch.device) -> None:
        self._name, self._reduction, self._value, self._device = name, reduction, value, device

    def keep_items(self) -> None:
        if isinstance(self._value, list):
            self._reduction = None

    def pack(self) -> Packed:
        items = self._value if isinstance(self._value, list) else [self._value]
        # One tensor travels much faster than many.
        if self._reduction == "cat" and len(items) > 1 and all(isinstance(each, Tensor) for each in items):
            rows = [torch.atleast_1d(each) for each in items]
            if len({(each.shape[1:], each.device) for each in rows}) == 1:
                items = [torch.cat(rows)]
        return Packed(gathered=items)

    def unpack(self, packed: Packed) -> None:
        items = [item for rank in packed.gathered or () for item in rank]
        self._value = self._reduced(apply_to_collection(items, Tensor, transfer, self._device))

    def absorb(self, other: GatheredPart) -> None:
        theirs = apply_to_collection(other.values()[self._name], Tensor, transfer, self._device)
        self._value = self._value + theirs if isinstance(self._value, list) else self._reduced([self._value, theirs])

    def values(self) -> dict[str, Any]:
        return {self._name: self._value}

    def _reduced(self, items: list[Any]) -> Any:
        # As in torchmetrics, a list that is reduced by "cat" becomes one tensor.
        if self._reduction == "cat" and items and all(isinstance(each, Tensor) for each in items):
            return torch.cat([torch.atleast_1d(each) for each in items])
        if isinstance(self._value, list):
            return self._reduction(items) if callable(self._reduction) and items else items
        # An idle rank still has the default, which the others may have outgrown.
        stacked = torch.stack(torch.broadcast_tensors(*items))
        return self._reduction(stacked) if callable(self._reduction) else stacked
