"""Copies of states, which know how to combine with those of other ranks."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Final, NamedTuple, NoReturn, TypeAlias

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
    outgrown: list[Any] | None = None
    """Values that no longer fit the fixed-size fields, usually none. Every rank's values come back."""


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
        """`values`, and whatever else `State.restore` needs to bring this rank's state back bit for bit."""
        return self.values()

    def saved_values(self) -> dict[str, Any]:
        """What a run on any number of ranks may resume from."""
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
    """A tensor of its declared shape that is summed, or of which an extreme is taken. It stays where it was reduced."""

    def __init__(self, declared: Declared, tensor: Tensor) -> None:
        self.declared, self.tensor = declared, tensor

    def pack(self) -> Packed:
        return self.packed(self.without_start())

    def packed(self, tensor: Tensor) -> Packed:
        # A device without float64 would round the counts, so those go by way of the CPU.
        flat = (tensor if widest_dtype(tensor.device) is torch.float64 else tensor.cpu()).reshape(-1)
        if self.declared.reduction != "sum":
            return Packed(peaks=ordered(flat, self.declared.reduction))
        # Integers travel in two halves, since float64 holds integers exactly only up to 2**53.
        return Packed(sums=flat if flat.is_floating_point() else torch.cat([flat.long() // _WORD, flat.long() % _WORD]))

    def unpack(self, packed: Packed) -> None:
        self.tensor = self.unpacked(packed, self.declared.is_floating).view(self.declared.shape)

    def unpacked(self, packed: Packed, is_floating: bool) -> Tensor:
        if packed.peaks is not None:
            return unordered(packed.peaks, self.declared.reduction, is_floating)
        assert packed.sums is not None
        if is_floating:
            return packed.sums
        high, low = packed.sums.long().view(2, len(packed.sums) // 2).unbind()
        return high * _WORD + low

    def absorb(self, other: NumberPart) -> None:
        self.combine(other.without_start())

    def values(self) -> dict[str, Any]:
        return {self.declared.name: self.tensor}

    def without_start(self) -> Tensor:
        start = self.declared.start
        return self.tensor if start is None else self.tensor - transfer(start, self.tensor.device)

    def combine(self, other: Tensor) -> None:
        other = transfer(other, self.tensor.device)
        if self.tensor.numel() and other.numel():
            function = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}[self.declared.reduction]
            self.tensor = function(self.tensor, other)  # type: ignore[operator]
        elif other.numel():
            self.tensor = other


class GrowingPart(NumberPart):
    """A tensor state that a metric's own code works on. It may have changed shape, and it returns to its device.

    A rank with a scalar, or with no data, takes the others' shape. Any other difference is refused: a histogram that
    has grown by padding would broadcast to a wrong number.
    """

    def __init__(self, declared: Declared, tensor: Tensor) -> None:
        super().__init__(declared, tensor)
        self._is_agreed = False
        self._sent_shape, self._sends_floats = declared.shape, declared.is_floating
        self._could_stretch = 1 in declared.shape

    def notes(self) -> list[str]:
        return [] if self._fits() else [json.dumps([self.tensor.shape, self.tensor.is_floating_point()])]

    def agree(self, notes: list[str]) -> None:
        self._is_agreed = True
        if notes:
            shapes, floating = zip(*map(json.loads, notes), strict=True)
            self._sent_shape, self._sends_floats = self._common_shape(shapes), self._sends_floats or any(floating)

    def pack(self) -> Packed:
        sent = mine = self.without_start()
        outgrown: list[Tensor] | None = None if self._is_agreed else []
        if not self._fits():
            if not self._is_agreed:
                outgrown = [mine]
            if outgrown or not mine.numel():
                sent = neutral(self.declared.reduction, self._sent_shape, self._sends_floats, mine.device)
            else:
                sent = (mine if mine.is_floating_point() or not self._sends_floats else mine.double()).expand(
                    self._sent_shape
                )
        packed = self.packed(sent)._replace(outgrown=outgrown)
        if not self._could_stretch:
            return packed
        # Whether this rank has data in the declared shape. All ranks learn it, so that all can refuse.
        nothing = neutral(self.declared.reduction, torch.Size(), mine.is_floating_point(), mine.device)
        return packed._replace(each=((mine != nothing).any() & (mine.shape == self.declared.shape)).reshape(1))

    def unpack(self, packed: Packed) -> None:
        like = self.tensor
        self.tensor = transfer(self.unpacked(packed, self._sends_floats), like.device).view(self._sent_shape)
        if packed.outgrown:
            self._common_shape([tensor.shape for tensor in packed.outgrown])
            for tensor in packed.outgrown:
                self.combine(tensor)
        if self.tensor.shape != self.declared.shape and packed.each is not None and packed.each.any():
            self._refuse([self.declared.shape, self.tensor.shape])
        if self.declared.start is not None:
            self.combine(self.declared.start)
        if self.tensor.dtype is like.dtype:
            return
        if like.is_floating_point() or (like.dtype is torch.bool and self.declared.reduction != "sum"):
            self.tensor = self.tensor.to(like.dtype)
        elif self.tensor.is_floating_point():
            self.tensor = self.tensor.to(torch.get_default_dtype())

    def _fits(self) -> bool:
        return self.tensor.shape == self._sent_shape and self.tensor.is_floating_point() == self._sends_floats

    def _common_shape(self, shapes: Sequence[Sequence[int]]) -> torch.Size:
        """The one shape that the changed states have taken, broadcast with the declared shape."""
        grown, declared = {tuple(shape) for shape in shapes if shape}, self.declared.shape
        if len(grown) <= 1:
            with suppress(RuntimeError):
                return torch.Size(torch.broadcast_shapes(*grown, declared if declared.numel() else ()))
        self._refuse([declared, *sorted(grown)])

    def _refuse(self, shapes: Sequence[Sequence[int]]) -> NoReturn:
        raise ValueError(
            f"The state {self.declared.name!r} has different shapes on different ranks, among "
            f"{[list(shape) for shape in shapes]}. Declare it in its full shape, or keep a list."
        )


def neutral(reduction: str, shape: torch.Size, is_floating: bool, device: torch.device) -> Tensor:
    """A tensor that leaves the sum, the maximum or the minimum unchanged."""
    highest = torch.inf if is_floating else _HIGHEST
    fill = {"sum": 0, "max": -highest - 1, "min": highest}[reduction]
    return torch.full(shape, fill, dtype=widest_dtype(device) if is_floating else torch.int64, device=device)


def ordered(flat: Tensor, reduction: str) -> Tensor:
    """int64 whose maximum is the maximum or the minimum of the numbers, or NaN if any is.

    So one collective serves both, loses no bit of an integer, and does not rest on gloo's MAX of floats, which hands a
    NaN to some ranks and not to others.
    """
    keys = _flip_negatives(flat.double().contiguous().view(torch.int64)) if flat.is_floating_point() else flat.long()
    keys = keys if reduction == "max" else ~keys
    return keys.masked_fill(flat.isnan(), _HIGHEST) if flat.is_floating_point() else keys


def unordered(keys: Tensor, reduction: str, is_floating: bool) -> Tensor:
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
        if self._reduction == "cat" and len(items) > 1 and all(isinstance(item, Tensor) for item in items):
            rows = [torch.atleast_1d(item) for item in items]
            if len({(row.shape[1:], row.device) for row in rows}) == 1:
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
        if self._reduction == "cat" and items and all(isinstance(item, Tensor) for item in items):
            return torch.cat([torch.atleast_1d(item) for item in items])
        if isinstance(self._value, list):
            return self._reduction(items) if callable(self._reduction) and items else items
        # An idle rank still has the default, which the others may have outgrown.
        stacked = torch.stack(torch.broadcast_tensors(*items))
        return self._reduction(stacked) if callable(self._reduction) else stacked
