"""The whole update, for any number of metrics, in one Triton launch."""

import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import prod
from typing import Any, Final, NamedTuple

import torch
from torch import Tensor

from ddp_metrics.inputs import Operand, joint_shape
from ddp_metrics.kernels import checks
from ddp_metrics.kernels.address_lists import address_list, keep_for_graphs
from ddp_metrics.kernels.paths import DeclinedError
from ddp_metrics.kernels.reference import Mode, byte_rule, float_bits
from ddp_metrics.kernels.rows import STEP_HISTOGRAM
from ddp_metrics.kernels.strides import Layout, broadcast, layout_of, three_dimensions
from ddp_metrics.kernels.triton_accumulate_kernels import add_elements_kernel, add_scalars_kernel, shift_window_kernel
from ddp_metrics.kernels.triton_launch import Launcher, dtype_of, pointer_and_bits

BLOCK: Final = 1024
BLOCKS_PER_PROGRAM: Final = 4
MAX_PROGRAMS: Final = 512
# A program leaves at most this many partial sums.
PARTIALS: Final = 7
# Up to this many tables are arguments of the kernel, each of which costs time to compile. More go by a list.
FEW_TABLES: Final = 8
MAX_SLOTS: Final = 256

_THIS: Final = sys.modules[__name__]
# Without fused multiply-adds, the bits are those of the other paths.
ADD_SCALARS: Final = Launcher(add_scalars_kernel, partial(checks.check_scalars, _THIS), fuse=False)
ADD_ELEMENTS: Final = Launcher(add_elements_kernel, partial(checks.check_elements, _THIS), fuse=False)
SHIFT_WINDOW: Final = Launcher(shift_window_kernel, partial(checks.check_shift_window, _THIS), fuse=False)


class _Destination(NamedTuple):
    """How one launch finds its tables. Each takes one of a program's `slots` lanes."""

    named: tuple[Tensor, ...]
    listed: Tensor | None
    number: int
    slots: int

    @property
    def programs(self) -> int:
        return -(-self.number // self.slots)

    def variant(self, values: Tensor | None, weights: Tensor | None, thirds: Tensor | None, mode: Mode) -> Any:
        """All that the compiled code depends on. The check makes its inputs from this."""
        return dtype_of(values), dtype_of(weights), dtype_of(thirds), (self.slots, self.listed is not None, mode)


def _destinations(tables: Sequence[Tensor], device: torch.device, is_eager: bool) -> list[_Destination]:
    if len(tables) == 1:
        return [_Destination((tables[0],), None, 1, 1)]
    # In a compiled step, a list might be allocated in the pool of a CUDA graph, where nothing may stay behind. And the
    # interpreter can follow an address only on the CPU.
    if len(tables) > FEW_TABLES and is_eager and (ADD_SCALARS.is_compiled or device.type == "cpu"):
        return [_Destination((tables[0],), address_list(tables, device), len(tables), MAX_SLOTS)]
    # Each run is padded with a table that no lane uses, so that a few variants serve every number. All runs take the
    # same variant: if a later run's variant failed its check, plain torch would add to the earlier tables again.
    slots = min(max(FEW_TABLES, 1 << (len(tables) - 1).bit_length()), MAX_SLOTS)
    runs = [tuple(tables[start : start + slots]) for start in range(0, len(tables), slots)]
    return [_Destination(run + run[:1] * (slots - len(run)), None, len(run), slots) for run in runs]


def accumulate(
    tables: Sequence[Tensor],
    value: Operand,
    weight: Operand,
    mode: Mode,
    device: torch.device,
    is_eager: bool,
    third: Operand = 0.0,
) -> None:
    """`reference.accumulate` for operands that are Python floats or on `device`, where the tables are."""
    layouts = layout_of(value), layout_of(weight), layout_of(third)
    if (walk := _walk(*layouts)) is None:
        value, weight, third = _contiguous(value, weight, third)
        walk = _walk(layout_of(value), layout_of(weight), layout_of(third))
    if mode.extra == "histogram":
        tables[0][STEP_HISTOGRAM].zero_()
    is_scalar = not (layouts[0][0] or layouts[1][0] or mode.extra)
    for destination in _destinations(tables, device, is_eager):
        _launch(destination, value, weight, (0, 0), third, None if is_scalar else walk, mode, device)


def accumulate_each(
    tables: Sequence[Tensor],
    values: Tensor,
    weights: Any,
    is_weight_shared: bool,
    mode: Mode,
    device: torch.device,
    is_eager: bool,
) -> None:
    """Give each table its own row of `values`, and of `weights` unless all share those."""
    value_row, weight_row = (values.shape[1:], values.stride()[1:]), layout_of(weights)
    steps = values.stride(0), 0 if is_weight_shared else weights.stride(0)
    if not is_weight_shared:
        weight_row = weight_row[0][1:], weight_row[1][1:]
    if (walk := _walk(value_row, weight_row, layout_of(0.0))) is None:
        raise DeclinedError
    is_scalar = not (value_row[0] or weight_row[0])
    for index, destination in enumerate(_destinations(tables, device, is_eager)):
        if index:
            values, weights = values[MAX_SLOTS:], weights if is_weight_shared else weights[MAX_SLOTS:]
        _launch(destination, values, weights, steps, 0.0, None if is_scalar else walk, mode, device)


def shift_window(window: Tensor, device: torch.device) -> None:
    SHIFT_WINDOW(device, None, 1, 8, window, window.numel(), BLOCK)


def scalar_shortcut(tables: Sequence[Tensor], mode: Mode, device: torch.device) -> Callable[[Any, Any], bool] | None:
    """`accumulate` for unchecked scalars, with all else worked out beforehand. It takes only dtypes seen before."""
    if not ADD_SCALARS.is_compiled:
        return None
    ((named, listed, number, slots),) = (destination,) = _destinations(tables, device, is_eager=True)
    addresses, list_address = tuple(map(Tensor.data_ptr, named)), listed if listed is None else listed.data_ptr()
    relaunch, programs, (skip, peaks, _) = ADD_SCALARS.relaunch, destination.programs, mode
    layout = destination.variant(None, None, None, mode)[-1]

    def launch(value: Any, weight: Any) -> bool:
        if type(value) is not Tensor or value.ndim or value.device != device or value.layout is not torch.strided:
            return False
        # The memory of a lazily negated tensor holds the number with the other sign.
        if value.is_neg():
            return False
        if type(weight) is Tensor:
            if weight.ndim or weight.device != device or weight.layout is not torch.strided or weight.is_neg():
                return False
            weights, dtype, bits = weight, weight.dtype, 0
        elif weight is None or (type(weight) is int and 0 <= weight < 2**63):
            weights, dtype, bits = None, None, float_bits(1 if weight is None else weight)
        else:
            return False
        if listed is not None:
            keep_for_graphs(listed, device)
        arguments = addresses, list_address, number, value, weights, 0, bits, 0, 0, skip, peaks, slots
        return relaunch(device, (value.dtype, dtype, None, layout), programs, arguments)

    return launch


def _launch(
    destination: _Destination,
    value: Operand,
    weight: Operand,
    steps: tuple[int, ...],
    third: Operand,
    walk: tuple[int, ...] | None,
    mode: Mode,
    device: torch.device,
) -> None:
    """`steps` lead from one table's input to the next one's. Scalars have no `walk`."""
    (values, value_bits), (weights, weight_bits) = pointer_and_bits(value), pointer_and_bits(weight)
    thirds, third_bits = pointer_and_bits(third)
    variant, slots = destination.variant(values, weights, thirds, mode), destination.slots
    arguments = *destination[:3], values, weights, value_bits, weight_bits, *steps
    if walk is None:
        ADD_SCALARS(device, variant, destination.programs, (slots + 31) // 32, *arguments, mode.skip, mode.peaks, slots)
        return
    grid, table = walk[0] * (destination.number if steps[0] else 1), destination.named[0]
    # One program leaves no partial sums, but another type of argument would be another variant.
    partials = table.new_empty(PARTIALS * grid) if walk[0] > 1 else table
    of_elements = thirds, third_bits, int(byte_rule(value, third)), partials, *walk
    ADD_ELEMENTS(device, variant, grid, 8, *arguments, *of_elements, *mode, slots, BLOCK, MAX_PROGRAMS)


@lru_cache(maxsize=1024)
def _elements(*layouts: Layout) -> tuple[int, ...] | None:
    shape, strides = broadcast(*layouts)
    return None if (walk := three_dimensions(shape, *strides)) is None else (prod(shape), *walk)


def _walk(*layouts: Layout) -> tuple[int, ...] | None:
    """The programs for an input, its elements, and the sizes and strides that lead through them, if three do."""
    if (found := _elements(*layouts)) is None:
        return None
    return min(-(-found[0] // (BLOCK * BLOCKS_PER_PROGRAM)), MAX_PROGRAMS) or 1, *found


def _contiguous(*operands: Operand) -> list[Operand]:
    shape = joint_shape(*operands)
    return [
        operand.expand(shape).contiguous() if isinstance(operand, Tensor) and operand.numel() > 1 else operand
        for operand in operands
    ]
