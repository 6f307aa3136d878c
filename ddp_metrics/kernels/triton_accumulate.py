"""The whole update, for any number of metrics, in one Triton launch."""

from collections.abc import Sequence
from typing import Any, Final

import torch
import triton
import triton.language as tl
from torch import Tensor

from ddp_metrics.kernels import reference, table
from ddp_metrics.kernels.inputs import Operand
from ddp_metrics.kernels.strides import collapse

BLOCK: Final = 1024
BLOCKS_PER_PROGRAM: Final = 4
MAX_PROGRAMS: Final = 512

_TOTAL = tl.constexpr(table.TOTAL.start)
_KEEP = tl.constexpr(table.KEEP)
_TICKET = tl.constexpr(table.TICKET)
_BAD_LABEL_BITS = tl.constexpr(reference.BAD_LABEL_BITS)


@triton.jit
def offset_of(index: tl.tensor, sizes: tl.tuple, strides: tl.tuple, DIMS: tl.constexpr) -> tl.tensor:
    """Where the element with the flat int64 `index` lies in a view that `collapse` describes."""
    offset = index * 0
    for dim in tl.static_range(DIMS - 1):
        offset += (index % sizes[dim]) * strides[dim]
        index = index // sizes[dim]
    return offset + index * strides[DIMS - 1]


@triton.jit
def _read(
    pointer: tl.tensor,
    bits: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    DIMS: tl.constexpr,
) -> tl.tensor:
    """A block of an operand as float64. A Python number comes as its bits: Triton would narrow a float to 32."""
    if pointer is None:
        block = (index * 0 + bits).to(tl.float64, bitcast=True)
    else:
        offset = index if DIMS == 0 else offset_of(index, sizes, strides, DIMS)
        loaded = tl.load(pointer + offset, mask=inside)
        if loaded.dtype == tl.bfloat16:
            loaded = loaded.to(tl.float32)
        block = loaded.to(tl.float64)
    return block


@triton.jit
def _fold(tables: tl.tuple, total: tl.tensor, count: tl.tensor, nonfinite: tl.tensor, TABLES: tl.constexpr) -> None:
    for position in tl.static_range(TABLES):
        row = tables[position]
        keep = tl.load(row + _KEEP)
        old_total = tl.where(keep > 0, tl.load(row + _TOTAL) * keep, 0.0)
        old_count = tl.where(keep > 0, tl.load(row + _TOTAL + 1) * keep, 0.0)
        old_nonfinite = tl.where(keep > 0, tl.load(row + _TOTAL + 2), 0.0)
        tl.store(row, total)
        tl.store(row + 1, count)
        tl.store(row + 2, nonfinite)
        tl.store(row + _TOTAL, old_total + total)
        tl.store(row + _TOTAL + 1, old_count + count)
        tl.store(row + _TOTAL + 2, old_nonfinite + nonfinite)


@triton.jit(do_not_specialize=["value_bits", "weight_bits", "numel"])
def accumulate_kernel(
    tables: tl.tuple,
    partials: tl.tensor,
    values: tl.tensor,
    weights: tl.tensor,
    value_bits: tl.int64,
    weight_bits: tl.int64,
    numel: tl.int64,
    sizes: tl.tuple,
    value_strides: tl.tuple,
    weight_strides: tl.tuple,
    TABLES: tl.constexpr,
    DIMS: tl.constexpr,
    SKIP: tl.constexpr,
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
        value = _read(values, value_bits, index, inside, sizes, value_strides, DIMS)
        weight = _read(weights, weight_bits, index, inside, sizes, weight_strides, DIMS)
        valid = (weight >= 0) & (tl.abs(weight) < float("inf"))
        finite = tl.abs(value) < float("inf")
        present = inside & valid & (weight > 0)
        kept = present
        if SKIP:
            kept = present & (finite | (value.to(tl.int64, bitcast=True) == _BAD_LABEL_BITS))
        poison = tl.where(inside & ~valid, float("nan"), 0.0)
        totals += tl.where(kept, value * weight, poison)
        counts += tl.where(kept, weight, poison)
        nonfinites += tl.where(present & ~finite, 1.0, 0.0)
        start += programs * LANES

    if partials is None:
        _fold(tables, tl.sum(totals), tl.sum(counts), tl.sum(nonfinites), TABLES)
    else:
        # Float atomics would add in another order at each run. Instead each program leaves its sums, and the one
        # that draws the last ticket adds them up in a fixed order.
        tl.store(partials + program, tl.sum(totals))
        tl.store(partials + PROGRAMS + program, tl.sum(counts))
        tl.store(partials + 2 * PROGRAMS + program, tl.sum(nonfinites))
        tl.debug_barrier()
        ticket = tl.atomic_add(tables[0] + _TICKET, 1.0, sem="acq_rel")
        if ticket == programs - 1:
            slots = tl.arange(0, PROGRAMS)
            used = slots < programs
            total = tl.sum(tl.load(partials + slots, mask=used, other=0.0, volatile=True))
            count = tl.sum(tl.load(partials + PROGRAMS + slots, mask=used, other=0.0, volatile=True))
            nonfinite = tl.sum(tl.load(partials + 2 * PROGRAMS + slots, mask=used, other=0.0, volatile=True))
            _fold(tables, total, count, nonfinite, TABLES)
            tl.store(tables[0] + _TICKET, 0.0)


def accumulate(tables: Sequence[Tensor], value: Operand, weight: Operand, skip: bool) -> None:
    """`reference.accumulate` for operands that are Python floats or on the tables' device."""
    values, value_bits = (None, reference.float_bits(value)) if isinstance(value, float) else (value, 0)
    weights, weight_bits = (None, reference.float_bits(weight)) if isinstance(weight, float) else (weight, 0)
    numel, sizes, value_strides, weight_strides = _walk(values, weights)
    programs = min(-(-numel // (BLOCK * BLOCKS_PER_PROGRAM)), MAX_PROGRAMS) or 1
    partials = tables[0].new_empty(3 * MAX_PROGRAMS) if programs > 1 else None
    scalar = numel == 1
    accumulate_kernel[(programs,)](
        tuple(tables),
        partials,
        values,
        weights,
        value_bits,
        weight_bits,
        numel,
        sizes,
        value_strides,
        weight_strides,
        len(tables),
        len(sizes or ()),
        skip,
        1 if scalar else BLOCK,
        MAX_PROGRAMS,
        num_warps=1 if scalar else 8,
        enable_fp_fusion=False,
    )


def _walk(values: Tensor | None, weights: Tensor | None) -> tuple[int, Any, Any, Any]:
    """The number of elements, then sizes and both strides; None for these where the memory order will do."""
    if values is None:
        values = weights
    elif weights is None:
        weights = values
    if values is None or weights is None:
        return 1, None, None, None
    numel = values.numel()
    if numel == weights.numel() and values.is_contiguous() and weights.is_contiguous():
        return numel, None, None, None
    values, weights = torch.broadcast_tensors(values, weights)
    sizes, value_strides, weight_strides = collapse(values.shape, values.stride(), weights.stride())
    return values.numel(), sizes, value_strides, weight_strides
