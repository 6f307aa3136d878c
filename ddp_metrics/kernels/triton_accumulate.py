"""The whole update, for any number of metrics, in one Triton launch."""

from collections.abc import Sequence
from typing import Final

import torch
import triton
import triton.language as tl
from torch import Tensor

from ddp_metrics.kernels import reference, table
from ddp_metrics.kernels.address_lists import address_list
from ddp_metrics.kernels.inputs import Operand
from ddp_metrics.kernels.strides import three_dimensions
from ddp_metrics.kernels.triton_launch import Launcher, unspecialised

BLOCK: Final = 1024
BLOCKS_PER_PROGRAM: Final = 4
MAX_PROGRAMS: Final = 512
# Up to this many tables are arguments of the kernel, each of which costs time to compile. More go by a list.
FEW_TABLES: Final = 8
MAX_SLOTS: Final = 256

_TOTAL = tl.constexpr(table.TOTAL.start)
_KEEP = tl.constexpr(table.KEEP)
_TICKET = tl.constexpr(table.TICKET)
_BAD_LABEL_BITS = tl.constexpr(reference.BAD_LABEL_BITS)


@triton.jit
def _read(pointer: tl.tensor, bits: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A block of an operand as float64. A Python number comes as its bits: Triton would narrow a float to 32."""
    if pointer is None:
        block = (offsets * 0 + bits).to(tl.float64, bitcast=True)
    else:
        loaded = tl.load(pointer + offsets, mask=inside)
        if loaded.dtype == tl.bfloat16:
            loaded = loaded.to(tl.float32)
        block = loaded.to(tl.float64)
    return block


@triton.jit
def _terms(value: tl.tensor, weight: tl.tensor, inside: tl.tensor, SKIP: tl.constexpr) -> tl.tuple:
    """What each element adds to the sum, the count and the number of non-finite values."""
    valid = (weight >= 0) & (tl.abs(weight) < float("inf"))
    finite = tl.abs(value) < float("inf")
    present = inside & valid & (weight > 0)
    kept = present
    if SKIP:
        kept = present & (finite | (value.to(tl.int64, bitcast=True) == _BAD_LABEL_BITS))
    poison = tl.where(inside & ~valid, float("nan"), 0.0)
    return tl.where(kept, value * weight, poison), tl.where(kept, weight, poison), tl.where(present & ~finite, 1.0, 0.0)


@triton.jit
def _fold_rows(row: tl.tensor, used: tl.tensor, total: tl.tensor, count: tl.tensor, nonfinite: tl.tensor) -> None:
    keep = tl.load(row + _KEEP, mask=used)
    old_total = tl.where(keep > 0, tl.load(row + _TOTAL, mask=used) * keep, 0.0)
    old_count = tl.where(keep > 0, tl.load(row + _TOTAL + 1, mask=used) * keep, 0.0)
    old_nonfinite = tl.where(keep > 0, tl.load(row + _TOTAL + 2, mask=used), 0.0)
    tl.store(row, total, mask=used)
    tl.store(row + 1, count, mask=used)
    tl.store(row + 2, nonfinite, mask=used)
    tl.store(row + _TOTAL, old_total + total, mask=used)
    tl.store(row + _TOTAL + 1, old_count + count, mask=used)
    tl.store(row + _TOTAL + 2, old_nonfinite + nonfinite, mask=used)


@triton.jit
def _fold(
    tables: tl.tuple,
    listed: tl.tensor,
    number: tl.tensor,
    total: tl.tensor,
    count: tl.tensor,
    nonfinite: tl.tensor,
    SLOTS: tl.constexpr,
) -> None:
    """Each lane folds the update into one table: of those whose addresses are `listed`, or else of `tables`."""
    lane = tl.arange(0, SLOTS)
    if listed is None:
        row = tables[0] + lane * 0
        for position in tl.static_range(1, len(tables)):
            row = tl.where(lane == position, tables[position], row)
        _fold_rows(row, lane < number, total, count, nonfinite)
    else:
        start = 0
        while start < number:
            used = start + lane < number
            row = tl.load(listed + start + lane, mask=used).to(tl.pointer_type(tl.float64))
            _fold_rows(row, used, total, count, nonfinite)
            start += SLOTS


@unspecialised
def add_scalars_kernel(
    tables: tl.tuple,
    listed: tl.tensor,
    number: tl.int64,
    values: tl.tensor,
    weights: tl.tensor,
    value_bits: tl.int64,
    weight_bits: tl.int64,
    SKIP: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    first = tl.zeros([SLOTS], tl.int64)
    value, weight = _read(values, value_bits, first, first == 0), _read(weights, weight_bits, first, first == 0)
    total, count, nonfinite = _terms(value, weight, first == 0, SKIP)
    _fold(tables, listed, number, total, count, nonfinite, SLOTS)


@unspecialised
def add_elements_kernel(
    tables: tl.tuple,
    listed: tl.tensor,
    number: tl.int64,
    values: tl.tensor,
    weights: tl.tensor,
    value_bits: tl.int64,
    weight_bits: tl.int64,
    partials: tl.tensor,
    numel: tl.int64,
    inner_size: tl.int64,
    middle_size: tl.int64,
    value_inner: tl.int64,
    value_middle: tl.int64,
    value_outer: tl.int64,
    weight_inner: tl.int64,
    weight_middle: tl.int64,
    weight_outer: tl.int64,
    SKIP: tl.constexpr,
    SLOTS: tl.constexpr,
    LANES: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    program, programs = tl.program_id(0), tl.num_programs(0)
    totals = tl.zeros([LANES], tl.float64)
    counts = tl.zeros([LANES], tl.float64)
    nonfinites = tl.zeros([LANES], tl.float64)
    start = program.to(tl.int64) * LANES
    while start < numel:
        index = start + tl.arange(0, LANES)
        inside = index < numel
        value_at, weight_at = index * value_inner, index * weight_inner
        # Division is slow, and one dimension needs none.
        if inner_size < numel:
            inner, rest = index % inner_size, index // inner_size
            middle, outer = rest % middle_size, rest // middle_size
            value_at = inner * value_inner + middle * value_middle + outer * value_outer
            weight_at = inner * weight_inner + middle * weight_middle + outer * weight_outer
        value, weight = _read(values, value_bits, value_at, inside), _read(weights, weight_bits, weight_at, inside)
        added_totals, added_counts, added_nonfinites = _terms(value, weight, inside, SKIP)
        totals += added_totals
        counts += added_counts
        nonfinites += added_nonfinites
        start += programs * LANES

    total, count, nonfinite = tl.sum(totals), tl.sum(counts), tl.sum(nonfinites)
    is_last = programs == 1
    if programs > 1:
        # Float atomics would add in another order at each run. Instead each program leaves its sums, and the one
        # that draws the last ticket adds them up in a fixed order.
        tl.store(partials + program, total)
        tl.store(partials + PROGRAMS + program, count)
        tl.store(partials + 2 * PROGRAMS + program, nonfinite)
        tl.debug_barrier()
        is_last = tl.atomic_add(tables[0] + _TICKET, 1.0, sem="acq_rel") == programs - 1
        if is_last:
            slots = tl.arange(0, PROGRAMS)
            filled = slots < programs
            total = tl.sum(tl.load(partials + slots, mask=filled, other=0.0, volatile=True))
            count = tl.sum(tl.load(partials + PROGRAMS + slots, mask=filled, other=0.0, volatile=True))
            nonfinite = tl.sum(tl.load(partials + 2 * PROGRAMS + slots, mask=filled, other=0.0, volatile=True))
            tl.store(tables[0] + _TICKET, 0.0)
    if is_last:
        _fold(tables, listed, number, total, count, nonfinite, SLOTS)


# Without fused multiply-adds, the bits are those of the other paths.
ADD_SCALARS: Final = Launcher(add_scalars_kernel, fuse=False)
ADD_ELEMENTS: Final = Launcher(add_elements_kernel, fuse=False)


def accumulate(
    tables: Sequence[Tensor], value: Operand, weight: Operand, skip: bool, device: torch.device, is_eager: bool
) -> None:
    """`reference.accumulate` for operands that are Python floats or on `device`, where the tables are."""
    number, listed = len(tables), None
    # In a compiled step, a list might be allocated in the pool of a CUDA graph, where nothing may stay behind. And the
    # interpreter can follow an address only on the CPU.
    if number > FEW_TABLES and is_eager and (ADD_SCALARS.is_compiled or device.type == "cpu"):
        named, listed, slots = (tables[0],), address_list(tables, device), MAX_SLOTS
    elif number > MAX_SLOTS:
        for start in range(0, number, MAX_SLOTS):
            accumulate(tables[start : start + MAX_SLOTS], value, weight, skip, device, is_eager)
        return
    else:
        named, slots = tuple(tables), 1 << (number - 1).bit_length()  # type: ignore[assignment]

    values = weights = value_dtype = weight_dtype = None
    value_bits = weight_bits = dimensions = 0
    if isinstance(value, float):
        value_bits = reference.float_bits(value)
    else:
        values, value_dtype, dimensions = value, value.dtype, value.ndim
    if isinstance(weight, float):
        weight_bits = reference.float_bits(weight)
    else:
        weights, weight_dtype, dimensions = weight, weight.dtype, dimensions or weight.ndim
    variant = value_dtype, weight_dtype, skip, len(named), slots
    if not dimensions:
        warps = (slots + 31) // 32
        ADD_SCALARS(
            device, variant, 1, warps, named, listed, number, values, weights, value_bits, weight_bits, skip, slots
        )
        return

    values, weights, numel, walk = _walk(values, weights)
    programs = min(-(-numel // (BLOCK * BLOCKS_PER_PROGRAM)), MAX_PROGRAMS) or 1
    # One program leaves no partial sums, but another type of argument would be another variant.
    partials = tables[0].new_empty(3 * MAX_PROGRAMS) if programs > 1 else tables[0]
    operands = named, listed, number, values, weights, value_bits, weight_bits
    ADD_ELEMENTS(device, variant, programs, 8, *operands, partials, numel, *walk, skip, slots, BLOCK, MAX_PROGRAMS)


def relaunch_scalars(data: Tensor, value: Tensor, weight: Operand, skip: bool, device: torch.device) -> bool:
    """`accumulate` for one table and scalars, if `device` has had such an update. So it need not check their dtypes."""
    if isinstance(weight, float):
        weights, dtype, bits = None, None, reference.float_bits(weight)
    else:
        weights, dtype, bits = weight, weight.dtype, 0
    arguments = (data.data_ptr(),), None, 1, value, weights, 0, bits, skip, 1
    return ADD_SCALARS.relaunch(device, (value.dtype, dtype, skip, 1, 1), 1, arguments)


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
