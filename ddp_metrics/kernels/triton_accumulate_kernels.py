"""The Triton kernels that fold an update into any number of rows. They must agree with `reference.py`."""

import triton
import triton.language as tl

from ddp_metrics.kernels import reference, rows
from ddp_metrics.kernels.triton_launch import unspecialised

_KEEP, _SIGN, _TICKET = tl.constexpr(rows.KEEP), tl.constexpr(rows.SIGN), tl.constexpr(rows.TICKET)
_FADE, _AGE = tl.constexpr(rows.FADE), tl.constexpr(rows.AGE)
_STEP_NANS, _STEP_PEAK = tl.constexpr(rows.STEP_NANS), tl.constexpr(rows.STEP_PEAK)
_NANS, _PEAK = tl.constexpr(rows.NANS), tl.constexpr(rows.PEAK)
_STEP, _TOTAL = tl.constexpr(rows.STEP.start), tl.constexpr(rows.TOTAL.start)
_BAD_LABEL_BITS = tl.constexpr(reference.BAD_LABEL_BITS)


@triton.jit
def _read(pointer: tl.tensor, bits: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A block of an operand as float64. A Python number comes as its bits: Triton would narrow a float to 32."""
    if pointer is None:
        block = (offsets.to(tl.int64) * 0 + bits).to(tl.float64, bitcast=True)
    else:
        loaded = tl.load(pointer + offsets, mask=inside)
        if loaded.dtype == tl.bfloat16:
            loaded = loaded.to(tl.float32)
        block = loaded.to(tl.float64)
    return block


@triton.jit
def _terms(value: tl.tensor, weight: tl.tensor, inside: tl.tensor, SKIP: tl.constexpr) -> tl.tuple:
    """For each element, `reference.terms` and then `reference.extremes`. The compiler drops what is not used."""
    valid = (weight >= 0) & (tl.abs(weight) < float("inf"))
    finite = tl.abs(value) < float("inf")
    present = inside & valid & (weight > 0)
    kept = present
    if SKIP:
        kept = present & (finite | (value.to(tl.int64, bitcast=True) == _BAD_LABEL_BITS))
    poison = tl.where(inside & ~valid, float("nan"), 0.0)
    total, count = tl.where(kept, value * weight, poison), tl.where(kept, weight, poison)
    nonfinite = tl.where(present & ~finite, 1.0, 0.0)
    ranked = kept & (tl.abs(value) <= float("inf"))
    highest, negated_lowest = tl.where(ranked, value, float("-inf")), tl.where(ranked, -value, float("-inf"))
    return total, count, nonfinite, tl.where(kept & ~ranked, 1.0, 0.0), highest, negated_lowest


@triton.jit
def _rows_of(tables: tl.tuple, listed: tl.tensor, lane: tl.tensor, used: tl.tensor) -> tl.tensor:
    """A row for each lane: of those whose addresses are `listed`, or else of `tables`."""
    if listed is None:
        row = tables[0] + lane * 0
        for position in tl.static_range(1, len(tables)):
            row = tl.where(lane == position, tables[position], row)
    else:
        row = tl.load(listed + lane, mask=used).to(tl.pointer_type(tl.float64))
    return row


@triton.jit
def _fold(row: tl.tensor, used: tl.tensor, total: tl.tensor, count: tl.tensor, nonfinite: tl.tensor) -> None:
    keep, age = tl.load(row + _KEEP, mask=used), tl.load(row + _AGE, mask=used)
    owed = tl.where(age > 0, tl.load(row + _FADE, mask=used) * keep, keep)
    decay = tl.where(count == 0, 1.0, owed)
    old_total = tl.where(keep > 0, tl.load(row + _TOTAL, mask=used) * decay, 0.0)
    old_count = tl.where(keep > 0, tl.load(row + _TOTAL + 1, mask=used) * decay, 0.0)
    old_nonfinite = tl.where(keep > 0, tl.load(row + _TOTAL + 2, mask=used), 0.0)
    tl.store(row + _FADE, owed, mask=used)
    tl.store(row + _AGE, tl.where(count == 0, age + 1, 0.0), mask=used)
    tl.store(row + _STEP, total, mask=used)
    tl.store(row + _STEP + 1, count, mask=used)
    tl.store(row + _STEP + 2, nonfinite, mask=used)
    tl.store(row + _TOTAL, old_total + total, mask=used)
    tl.store(row + _TOTAL + 1, old_count + count, mask=used)
    tl.store(row + _TOTAL + 2, old_nonfinite + nonfinite, mask=used)


@triton.jit
def _fold_extremes(
    row: tl.tensor, used: tl.tensor, nans: tl.tensor, highest: tl.tensor, negated_lowest: tl.tensor
) -> None:
    peak = tl.where(tl.load(row + _SIGN, mask=used) > 0, highest, negated_lowest)
    old_nans, old_peak = tl.load(row + _NANS, mask=used), tl.load(row + _PEAK, mask=used)
    tl.store(row + _STEP_NANS, nans, mask=used)
    tl.store(row + _STEP_PEAK, peak, mask=used)
    tl.store(row + _NANS, old_nans + nans, mask=used)
    tl.store(row + _PEAK, tl.maximum(old_peak, peak), mask=used)


@unspecialised
def add_scalars_kernel(
    tables: tl.tuple,
    listed: tl.tensor,
    number: tl.int64,
    values: tl.tensor,
    weights: tl.tensor,
    value_bits: tl.int64,
    weight_bits: tl.int64,
    stride: tl.int64,
    SKIP: tl.constexpr,
    PEAKS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """With a `stride` of 0 all rows take the same scalars, and with 1 each takes its own."""
    lane = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    used = lane < number
    value, weight = _read(values, value_bits, lane * stride, used), _read(weights, weight_bits, lane * stride, used)
    total, count, nonfinite, nans, highest, negated_lowest = _terms(value, weight, used, SKIP)
    row = _rows_of(tables, listed, lane, used)
    _fold(row, used, total, count, nonfinite)
    if PEAKS:
        _fold_extremes(row, used, nans, highest, negated_lowest)


@triton.jit
def _partial_sums(partials: tl.tensor, programs: tl.tensor, other: tl.constexpr, PROGRAMS: tl.constexpr) -> tl.tensor:
    slots = tl.arange(0, PROGRAMS)
    return tl.load(partials + slots, mask=slots < programs, other=other, volatile=True)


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
    PEAKS: tl.constexpr,
    SLOTS: tl.constexpr,
    LANES: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    program, programs = tl.program_id(0), tl.num_programs(0)
    zeros, lowest = tl.zeros([LANES], tl.float64), tl.full([LANES], float("-inf"), tl.float64)
    totals, counts, nonfinites, nan_counts, highs, negated_lows = zeros, zeros, zeros, zeros, lowest, lowest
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
        terms = _terms(value, weight, inside, SKIP)
        totals, counts, nonfinites = totals + terms[0], counts + terms[1], nonfinites + terms[2]
        if PEAKS:
            nan_counts += terms[3]
            highs, negated_lows = tl.maximum(highs, terms[4]), tl.maximum(negated_lows, terms[5])
        start += programs * LANES

    total, count, nonfinite = tl.sum(totals), tl.sum(counts), tl.sum(nonfinites)
    if PEAKS:
        nans, highest, negated_lowest = tl.sum(nan_counts), tl.max(highs), tl.max(negated_lows)
    is_last = programs == 1
    if programs > 1:
        # Float atomics would add in another order at each run. Instead each program leaves its sums, and the one
        # that draws the last ticket adds them up in a fixed order.
        tl.store(partials + program, total)
        tl.store(partials + PROGRAMS + program, count)
        tl.store(partials + 2 * PROGRAMS + program, nonfinite)
        if PEAKS:
            tl.store(partials + 3 * PROGRAMS + program, nans)
            tl.store(partials + 4 * PROGRAMS + program, highest)
            tl.store(partials + 5 * PROGRAMS + program, negated_lowest)
        tl.debug_barrier()
        is_last = tl.atomic_add(tables[0] + _TICKET, 1.0, sem="acq_rel") == programs - 1
        if is_last:
            total = tl.sum(_partial_sums(partials, programs, 0.0, PROGRAMS))
            count = tl.sum(_partial_sums(partials + PROGRAMS, programs, 0.0, PROGRAMS))
            nonfinite = tl.sum(_partial_sums(partials + 2 * PROGRAMS, programs, 0.0, PROGRAMS))
            if PEAKS:
                nans = tl.sum(_partial_sums(partials + 3 * PROGRAMS, programs, 0.0, PROGRAMS))
                highest = tl.max(_partial_sums(partials + 4 * PROGRAMS, programs, float("-inf"), PROGRAMS))
                negated_lowest = tl.max(_partial_sums(partials + 5 * PROGRAMS, programs, float("-inf"), PROGRAMS))
            tl.store(tables[0] + _TICKET, 0.0)
    if is_last:
        first = 0
        while first < number:
            lane = first + tl.arange(0, SLOTS)
            used = lane < number
            row = _rows_of(tables, listed, lane, used)
            _fold(row, used, total, count, nonfinite)
            if PEAKS:
                _fold_extremes(row, used, nans, highest, negated_lowest)
            first += SLOTS
