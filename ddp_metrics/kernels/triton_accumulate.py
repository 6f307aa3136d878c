"""The whole update, for any number of metrics, in one Triton launch."""

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ddp_metrics.inputs import Operand
from ddp_metrics.kernels.address_lists import address_list, keep_for_graphs
from ddp_metrics.kernels.reference import Mode, float_bits
from ddp_metrics.kernels.strides import three_dimensions
from ddp_metrics.kernels.triton_accumulate_kernels import add_elements_kernel, add_scalars_kernel
from ddp_metrics.kernels.triton_launch import Launcher

BLOCK: Final = 1024
BLOCKS_PER_PROGRAM: Final = 4
MAX_PROGRAMS: Final = 512
# Up to this many tables are arguments of the kernel, each of which costs time to compile. More go by a list.
FEW_TABLES: Final = 8
MAX_SLOTS: Final = 256

# Without fused multiply-adds, the bits are those of the other paths.
ADD_SCALARS: Final = Launcher(add_scalars_kernel, fuse=False)
ADD_ELEMENTS: Final = Launcher(add_elements_kernel, fuse=False)


class _Destination(NamedTuple):
    """How one launch finds its tables. Each takes one of a program's `slots` lanes."""

    named: tuple[Tensor, ...]
    listed: Tensor | None
    number: int
    slots: int

    @property
    def programs(self) -> int:
        return -(-self.number // self.slots)


def _destinations(tables: Sequence[Tensor], device: torch.device, is_eager: bool) -> list[_Destination]:
    # In a compiled step, a list might be allocated in the pool of a CUDA graph, where nothing may stay behind. And the
    # interpreter can follow an address only on the CPU.
    if len(tables) > FEW_TABLES and is_eager and (ADD_SCALARS.is_compiled or device.type == "cpu"):
        return [_Destination((tables[0],), address_list(tables, device), len(tables), MAX_SLOTS)]
    runs = [tuple(tables[start : start + MAX_SLOTS]) for start in range(0, len(tables), MAX_SLOTS)]
    # Padded with a table that no lane uses, so that a few variants serve every number.
    slots = [1 if len(run) == 1 else max(FEW_TABLES, 1 << (len(run) - 1).bit_length()) for run in runs]
    return [
        _Destination(run + run[:1] * (size - len(run)), None, len(run), size)
        for run, size in zip(runs, slots, strict=True)
    ]


def accumulate(
    tables: Sequence[Tensor], value: Operand, weight: Operand, mode: Mode, device: torch.device, is_eager: bool
) -> None:
    """`reference.accumulate` for operands that are Python floats or on `device`, where the tables are."""
    values, value_bits = (None, float_bits(value)) if isinstance(value, float) else (value, 0)
    weights, weight_bits = (None, float_bits(weight)) if isinstance(weight, float) else (weight, 0)
    if (values is None or not values.ndim) and (weights is None or not weights.ndim):
        for each in _destinations(tables, device, is_eager):
            _add_scalars(each, values, weights, (value_bits, weight_bits, 0), mode, device)
        return

    values, weights, numel, walk = _walk(values, weights)
    programs = min(-(-numel // (BLOCK * BLOCKS_PER_PROGRAM)), MAX_PROGRAMS) or 1
    # One program leaves no partial sums, but another type of argument would be another variant.
    partials = tables[0].new_empty(6 * MAX_PROGRAMS) if programs > 1 else tables[0]
    operands = values, weights, value_bits, weight_bits, partials, numel, *walk
    for each in _destinations(tables, device, is_eager):
        arguments = *each[:3], *operands, *mode, each.slots, BLOCK, MAX_PROGRAMS
        ADD_ELEMENTS(device, _variant(each, values, weights, mode), programs, 8, *arguments)


def accumulate_each(
    tables: Sequence[Tensor], values: Tensor, weights: Tensor, mode: Mode, device: torch.device
) -> None:
    """Give each table its own element of the contiguous `values` and `weights`."""
    for index, each in enumerate(_destinations(tables, device, is_eager=True)):
        _add_scalars(each, values[index * MAX_SLOTS :], weights[index * MAX_SLOTS :], (0, 0, 1), mode, device)


def scalar_shortcut(tables: Sequence[Tensor], mode: Mode, device: torch.device) -> Callable[[Any, Any], bool] | None:
    """`accumulate` for unchecked scalars, with all else worked out beforehand. It takes only dtypes seen before."""
    if not ADD_SCALARS.is_compiled:
        return None
    ((named, listed, number, slots),) = (destination,) = _destinations(tables, device, is_eager=True)
    addresses, list_address = tuple(map(Tensor.data_ptr, named)), listed if listed is None else listed.data_ptr()
    relaunch, programs, (skip, peaks) = ADD_SCALARS.relaunch, destination.programs, mode
    layout = _variant(destination, None, None, mode)[2]

    def launch(value: Any, weight: Any) -> bool:
        if type(value) is not Tensor or value.ndim or value.device != device or value.layout is not torch.strided:
            return False
        if type(weight) is Tensor:
            if weight.ndim or weight.device != device or weight.layout is not torch.strided:
                return False
            weights, dtype, bits = weight, weight.dtype, 0
        elif weight is None or (type(weight) is int and 0 <= weight < 2**63):
            weights, dtype, bits = None, None, float_bits(1 if weight is None else weight)
        else:
            return False
        if listed is not None:
            keep_for_graphs(listed, device)
        arguments = addresses, list_address, number, value, weights, 0, bits, 0, skip, peaks, slots
        return relaunch(device, (value.dtype, dtype, layout), programs, arguments)

    return launch


def _variant(destination: _Destination, values: Tensor | None, weights: Tensor | None, mode: Mode) -> tuple[Any, ...]:
    layout = len(destination.named), destination.slots, *mode
    return None if values is None else values.dtype, None if weights is None else weights.dtype, layout


def _add_scalars(
    destination: _Destination,
    values: Tensor | None,
    weights: Tensor | None,
    bits_and_stride: tuple[int, int, int],
    mode: Mode,
    device: torch.device,
) -> None:
    arguments = *destination[:3], values, weights, *bits_and_stride, *mode, destination.slots
    warps = (destination.slots + 31) // 32
    ADD_SCALARS(device, _variant(destination, values, weights, mode), destination.programs, warps, *arguments)


def _walk(values: Tensor | None, weights: Tensor | None) -> tuple[Tensor | None, Tensor | None, int, tuple[int, ...]]:
    """The operands, their number of elements after broadcasting, and the sizes and strides that lead through them."""
    first, second = weights if values is None else values, values if weights is None else weights
    assert first is not None
    assert second is not None
    numel = first.numel()
    if numel == second.numel() and first.is_contiguous() and second.is_contiguous():
        return values, weights, numel, (numel, 1, 1, 0, 0, 1, 0, 0)
    first, second = torch.broadcast_tensors(first, second)
    if (walk := three_dimensions(first.shape, first.stride(), second.stride())) is None:
        return _walk(None if values is None else first.contiguous(), None if weights is None else second.contiguous())
    return values, weights, first.numel(), walk
