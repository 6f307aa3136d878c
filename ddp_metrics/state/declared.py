"""The states that `add_state` declares: tensors and lists that a metric's own code works on."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from ddp_metrics.inputs import describe, replicated_value
from ddp_metrics.kernels.devices import CPU, transfer
from ddp_metrics.state.base import BufferedState, State
from ddp_metrics.state.parts import Declared, GatheredPart, GrowingPart, Keys, Part, neutral

Reduction: TypeAlias = str | Callable[..., Any] | None

PACKED_REDUCTIONS = ("sum", "max", "min")
FLOAT_ADVICE = "To hold floats, declare it with `torch.tensor(0.0)` rather than `torch.tensor(0)`."


def declared_state(name: str, default: object, reduction: Reduction) -> State:
    if not (reduction is None or callable(reduction) or reduction in (*PACKED_REDUCTIONS, "cat")):
        raise ValueError(f'`dist_reduce_fx` must be "sum", "max", "min", "cat", a function or None, got {reduction!r}.')
    if isinstance(default, Tensor):
        return TensorState(name, default, reduction)
    if not isinstance(default, list) or default:
        raise ValueError(
            f"The default of the state {name!r} must be a tensor or an empty list, got {describe(default)}."
        )
    if reduction in PACKED_REDUCTIONS:
        raise ValueError(f'The state {name!r} is a list, so its `dist_reduce_fx` must be "cat", a function or None.')
    return ListState(name, reduction)


class TensorState(BufferedState):
    """A float64 or int64 tensor. To its metric it behaves as a plain attribute does, whatever is assigned to it."""

    _live: Tensor
    """What a read hands out: the data in its shape."""

    def __init__(self, name: str, default: Tensor, reduction: Reduction) -> None:
        self.name, self.reductions = name, {name: reduction}
        is_packed = reduction in PACKED_REDUCTIONS and not default.is_complex()
        device = default.device
        if default.is_meta and default.dtype is torch.bool:
            default = torch.full(default.shape, reduction == "min", device=CPU)
        elif default.is_meta:
            # Its values are unknown, so it gets the usual ones.
            default = neutral(str(reduction) if is_packed else "sum", default.shape, default.is_floating_point(), CPU)
        kind = (
            torch.complex128 if default.is_complex() else torch.float64 if default.is_floating_point() else torch.int64
        )
        # As integers, a mask would index.
        kind = torch.bool if default.dtype is torch.bool and reduction != "sum" else kind
        with torch.inference_mode(False):
            self._default = default.detach().cpu().to(kind, copy=True)
        self._default_here = self._default
        self.packed_as = Declared.of(name, str(reduction), self._default) if is_packed else None
        self._in_trace: Tensor | None = None
        self.bind(self.blank(device))

    def blank(self, device: torch.device) -> Tensor:
        self._shape = self._default.shape
        return transfer(self._default, device).reshape(-1)

    def bind(self, data: Tensor) -> None:
        super().bind(data.reshape(-1))
        self._dtype_on_cpu = None
        if not is_compiling():
            self._dtype_on_cpu = data.dtype if data.is_cpu else None
            self._default_here = transfer(self._default, data.device)
            self._hand_out_anew()

    @property
    def holds_integers(self) -> bool:
        return self._default.dtype is torch.int64

    def default(self, name: str) -> Tensor:
        return self._default.clone()

    def reset(self) -> None:
        self._assign(transfer(self._default if is_compiling() else self._default_here, self.data.device))

    def read(self, name: str) -> Tensor:
        # This is `is_compiling`, in a third of its time.
        if is_dynamo_compiling() or self._in_trace is not None:
            return self.data.view(self._shape) if self._in_trace is None else self._in_trace
        if self.is_from_trace:
            self.settle()
        return self._live

    read_in_update = read

    def write(self, name: str, value: Any) -> None:
        # `+=` has done its work by now.
        if is_compiling() or value is not self._live:
            self._assign(self._converted(value))

    def write_in_update(self, name: str, value: Any, inputs: tuple[Any, ...]) -> None:
        """An update mostly assigns a new tensor, which on the CPU needs no copy."""
        if self._in_trace is not None:
            self._in_trace = self._converted(value).clone()
        # No trace is open if it is `update` itself that was compiled.
        elif is_dynamo_compiling() or type(value) is not Tensor:
            self.write(name, value)
        elif value is not self._live:
            # torch has no public way to tell a view.
            is_ours = value.dtype is self._dtype_on_cpu and value.is_cpu and value._base is None  # noqa: SLF001
            for given in inputs:
                is_ours = is_ours and value is not given
            if is_ours and not value.requires_grad and not value.is_inference():
                self.data, self._live, self._shape = value, value, value.shape
            else:
                self.write(name, value)

    def open_trace(self) -> None:
        """Until `close_trace`, a compiled update works on a copy, which it may change or replace at will."""
        self._in_trace = self.data.view(self._shape).clone()

    def close_trace(self) -> None:
        value, self._in_trace = self._in_trace, None
        assert value is not None
        self._assign(value)

    def snapshot(self) -> list[Part]:
        copy = self.read(self.name).clone()
        if self.packed_as is not None:
            return [GrowingPart(self.packed_as, copy)]
        reduction = self.reductions[self.name]
        return [GatheredPart(self.name, _sum_over_ranks if reduction == "sum" else reduction, copy, copy.device)]

    def _converted(self, value: Any) -> Tensor:
        if type(value) is Tensor and value.dtype is self.data.dtype and not value.requires_grad:
            return transfer(value, self.data.device)
        try:
            # By way of NumPy, since torch would round Python's floats to float32.
            tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
        except (TypeError, ValueError):
            raise TypeError(f"The state {self.name!r} holds a tensor, and was assigned {describe(value)}.") from None
        if self.data.dtype is torch.bool and tensor.dtype is not torch.bool:
            raise TypeError(f"The state {self.name!r} holds bools, and was assigned {tensor.dtype}.")
        if self.holds_integers and (tensor.is_floating_point() or tensor.is_complex()):
            raise TypeError(f"The state {self.name!r} holds integers, and was assigned {tensor.dtype}. {FLOAT_ADVICE}")
        return transfer(replicated_value(tensor, self.name).detach(), self.data.device).to(self.data.dtype)

    def _assign(self, value: Tensor) -> None:
        """Take a copy of `value`. Whoever holds the tensor that was read before keeps its old value."""
        # `write_in_update` may have left data that is not flat.
        fits = value.shape == self._shape and self.data.ndim == 1
        if is_compiling() and fits:
            self.data.copy_(value.reshape(-1))
        elif not is_compiling() and self.data.is_cpu and not torch.is_inference_mode_enabled():
            self._live = value.clone(memory_format=torch.contiguous_format)
            self.data, self._shape, self.is_from_trace = self._live.flatten(), value.shape, False
        elif is_compiling() or not fits or self.data.is_cpu or self.is_from_trace:
            self._shape = value.shape
            self.bind(value.reshape(-1).clone())
        else:
            # In place, so that a captured CUDA graph stays valid.
            with torch.inference_mode(False):
                self._live.data = self._live.clone()
            self.data.copy_(value.reshape(-1))
            self._hand_out_anew()

    def _hand_out_anew(self) -> None:
        with torch.inference_mode(False):
            self._live = self.data.view(self._shape).detach()


def _sum_over_ranks(stacked: Tensor) -> Tensor:
    return stacked.sum(0)


class ListState(State):
    def __init__(self, name: str, reduction: Reduction) -> None:
        self.name, self.reductions = name, {name: reduction}
        self._items: Any = []
        self.packed_as: Declared | None = None
        self._device = CPU

    @property
    def device(self) -> torch.device:
        return self._device

    def move(self, device: torch.device) -> None:
        if device != self._device:
            self._device, self._items = device, apply_to_collection(self._items, Tensor, transfer, device)

    def default(self, name: str) -> list[Any]:
        return []

    def reset(self) -> None:
        self._items = []

    def read(self, name: str) -> Any:
        return self._items

    def write(self, name: str, value: Any) -> None:
        if value is not self._items:
            self._items = list(value) if isinstance(value, list) else value

    def restore(self, values: Mapping[str, Any], keys: Keys) -> None:
        items = values[self.name]
        is_elsewhere = isinstance(items, list) and items and getattr(items[0], "device", self._device) != self._device
        self.write(self.name, apply_to_collection(items, Tensor, transfer, self._device) if is_elsewhere else items)

    def detach_from(self, start: int, *, to_cpu: bool) -> None:
        """Free the items that an update has appended of their autograd graphs."""
        for index in range(start, len(self._items) if isinstance(self._items, list) else 0):
            self._items[index] = apply_to_collection(self._items[index], Tensor, Tensor.detach)
            if to_cpu:
                self._items[index] = apply_to_collection(self._items[index], Tensor, Tensor.cpu)

    def snapshot(self) -> list[Part]:
        copy = list(self._items) if isinstance(self._items, list) else self._items
        return [GatheredPart(self.name, self.reductions[self.name], copy, self._device)]
