"""The Triton kernels that fold an update into any number of rows. They must agree with `reference.py`."""

import triton
import triton.language as tl

from ddp_metrics.kernels import buckets, rows
from ddp_metrics.kernels.reference import ByteRule
from ddp_metrics.kernels.triton_launch import unspecialised
from ddp_metrics.kernels.triton_operands import offset, place, read, terms

_KEEP, _SIGN, _TICKET = tl.constexpr(rows.KEEP), tl.constexpr(rows.SIGN), tl.constexpr(rows.TICKET)
_FADE, _AGE = tl.constexpr(rows.FADE), tl.constexpr(rows.AGE)
_STEP_NANS, _STEP_PEAK = tl.constexpr(rows.STEP_NANS), tl.constexpr(rows.STEP_PEAK)
_NANS, _PEAK = tl.constexpr(rows.NANS), tl.constexpr(rows.PEAK)
_STEP, _TOTAL = tl.constexpr(rows.STEP.start), tl.constexpr(rows.TOTAL.start)
_ROW, _STEP_BYTES, _BYTES = tl.constexpr(rows.ROW), tl.constexpr(rows.STEP_BYTES), tl.constexpr(rows.BYTES)
_OF_BATCH, _WEIGHTED = tl.constexpr(int(ByteRule.OF_BATCH)), tl.constexpr(int(ByteRule.WEIGHTED))
_STEP_HISTOGRAM, _HISTOGRAM = tl.constexpr(rows.STEP_HISTOGRAM.start), tl.constexpr(rows.HISTOGRAM.start)
_BUCKETS, _ZERO, _NAN = tl.constexpr(buckets.BUCKETS), tl.constexpr(buckets.ZERO), tl.constexpr(buckets.NAN)
_FINE_STEPS, _STEPS = tl.constexpr(buckets.FINE_STEPS), tl.constexpr(buckets.STEPS)
_POWERS, _INFINITE = tl.constexpr(buckets.POWERS), tl.constexpr(buckets.INFINITE)


@triton.jit
def _rows_of(tables: tl.tuple, listed: tl.tensor, lane: tl.tensor, used: tl.tensor) -> tl.tensor:
    """A row for each lane: of those whose addresses are `listed`, or else of `tables`."""
    if listed is None:
        # As integers, because Triton 3.6 to 3.8 cannot select among pointers for AMD's cards.
        address = tables[0].to(tl.int64) + lane * 0
        for position in tl.static_range(1, len(tables)):
            address = tl.where(lane == position, tables[position].to(tl.int64), address)
    else:
        address = tl.load(listed + lane, mask=used)
    return address.to(tl.pointer_type(tl.float64))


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
    value_step: tl.int64,
    weight_step: tl.int64,
    SKIP: tl.constexpr,
    PEAKS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """With a step of 0 all rows take the same scalar, and with 1 each takes its own."""
    lane = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    used = lane < number
    value = read(values, value_bits, lane * value_step, used)
    weight = read(weights, weight_bits, lane * weight_step, used)
    total, count, nonfinite, nans, highest, negated_lowest = terms(value, weight, used, SKIP)
    row = _rows_of(tables, listed, lane, used)
    _fold(row, used, total, count, nonfinite)
    if PEAKS:
        _fold_extremes(row, used, nans, highest, negated_lowest)


@triton.jit
def _bucket_of(value: tl.tensor) -> tl.tensor:
    """`buckets.bucket_of` for float64."""
    bits = value.to(tl.int64, bitcast=True)
    leading = (bits >> 45).to(tl.int32)
    exponent, halves = (leading >> 7) & 2047, leading & 127
    step = tl.minimum((halves + 1) >> 1, (halves + (2 * _FINE_STEPS + 2)) >> 2)
    magnitude = tl.minimum(tl.maximum(step + (exponent - (1023 - _POWERS)) * _STEPS + 1, 0), _INFINITE)
    return tl.where(value != value, _NAN, tl.where(bits < 0, -magnitude, magnitude) + _ZERO)


@triton.jit
def _fold_histogram(table: tl.tensor, LANES: tl.constexpr) -> None:
    # Other threads of this program may not have finished adding.
    tl.debug_barrier()
    start = 0
    while start < _BUCKETS:
        bucket = start + tl.arange(0, LANES)
        inside = bucket < _BUCKETS
        step = tl.load(table + _STEP_HISTOGRAM + bucket, mask=inside, volatile=True)
        tl.store(table + _HISTOGRAM + bucket, tl.load(table + _HISTOGRAM + bucket, mask=inside) + step, mask=inside)
        start += LANES


@triton.jit
def _valid_amount(amount: tl.tensor) -> tl.tensor:
    return tl.where((amount >= 0) & (amount < float("inf")), amount, float("nan"))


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
    value_step: tl.int64,
    weight_step: tl.int64,
    thirds: tl.tensor,
    third_bits: tl.int64,
    byte_rule: tl.int64,
    partials: tl.tensor,
    programs: tl.int64,
    numel: tl.int64,
    inner_size: tl.int64,
    middle_size: tl.int64,
    value_inner: tl.int64,
    value_middle: tl.int64,
    value_outer: tl.int64,
    weight_inner: tl.int64,
    weight_middle: tl.int64,
    weight_outer: tl.int64,
    third_inner: tl.int64,
    third_middle: tl.int64,
    third_outer: tl.int64,
    SKIP: tl.constexpr,
    PEAKS: tl.constexpr,
    EXTRA: tl.constexpr,
    SLOTS: tl.constexpr,
    LANES: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    """An input of `numel` elements takes `programs` programs.

    In a grid of that many, all rows take the one input. In a larger grid each row takes its own, and the inputs lie
    `value_step` and `weight_step` apart.
    """
    source, program = tl.program_id(0) // programs, tl.program_id(0) % programs
    zeros, lowest = tl.zeros([LANES], tl.float64), tl.full([LANES], float("-inf"), tl.float64)
    totals, counts, nonfinites, nan_counts, highs, negated_lows, sizes = (
        zeros,
        zeros,
        zeros,
        zeros,
        lowest,
        lowest,
        zeros,
    )
    start = program * LANES
    while start < numel:
        index = start + tl.arange(0, LANES)
        inside, at = index < numel, place(index, numel, inner_size, middle_size)
        value_at = source * value_step + offset(at, value_inner, value_middle, value_outer)
        weight_at = source * weight_step + offset(at, weight_inner, weight_middle, weight_outer)
        value, weight = read(values, value_bits, value_at, inside), read(weights, weight_bits, weight_at, inside)
        third = read(thirds, third_bits, offset(at, third_inner, third_middle, third_outer), inside)
        if EXTRA == "hits":
            value = tl.where(value != value, value, tl.where(value < third, 1.0, 0.0).to(tl.float64))
        found = terms(value, weight, inside, SKIP)
        totals, counts, nonfinites = totals + found[0], counts + found[1], nonfinites + found[2]
        if PEAKS:
            nan_counts += found[3]
            highs, negated_lows = tl.maximum(highs, found[4]), tl.maximum(negated_lows, found[5])
        if EXTRA == "bytes":
            size = _valid_amount(third)
            # Bad bytes are kept even beside a skipped value, so that they are seen.
            kept = (found[1] > 0) | ((found[2] > 0) & (size != size))
            sizes += tl.where(kept, tl.where(byte_rule == _WEIGHTED, size * weight, size), 0.0)
        if EXTRA == "histogram":
            tl.atomic_add(tables[0] + _STEP_HISTOGRAM + _bucket_of(value), weight, mask=found[1] > 0, sem="relaxed")
        start += programs * LANES

    total, count, nonfinite = tl.sum(totals), tl.sum(counts), tl.sum(nonfinites)
    if PEAKS:
        nans, highest, negated_lowest = tl.sum(nan_counts), tl.max(highs), tl.max(negated_lows)
    if EXTRA == "bytes":
        num_bytes = tl.sum(sizes)
    is_last = programs == 1
    if programs > 1:
        # Float atomics would add in another order at each run. Instead each program leaves its sums, and the one
        # that draws the last ticket adds them up in a fixed order.
        mine, field = partials + source * programs, tl.num_programs(0).to(tl.int64)
        tl.store(mine + program, total)
        tl.store(mine + field + program, count)
        tl.store(mine + 2 * field + program, nonfinite)
        if PEAKS:
            tl.store(mine + 3 * field + program, nans)
            tl.store(mine + 4 * field + program, highest)
            tl.store(mine + 5 * field + program, negated_lowest)
        if EXTRA == "bytes":
            tl.store(mine + 6 * field + program, num_bytes)
        tl.debug_barrier()
        ticket = _rows_of(tables, listed, source, source < number) + _TICKET
        is_last = tl.atomic_add(ticket, 1.0, sem="acq_rel") == programs - 1
        if is_last:
            total = tl.sum(_partial_sums(mine, programs, 0.0, PROGRAMS))
            count = tl.sum(_partial_sums(mine + field, programs, 0.0, PROGRAMS))
            nonfinite = tl.sum(_partial_sums(mine + 2 * field, programs, 0.0, PROGRAMS))
            if PEAKS:
                nans = tl.sum(_partial_sums(mine + 3 * field, programs, 0.0, PROGRAMS))
                highest = tl.max(_partial_sums(mine + 4 * field, programs, float("-inf"), PROGRAMS))
                negated_lowest = tl.max(_partial_sums(mine + 5 * field, programs, float("-inf"), PROGRAMS))
            if EXTRA == "bytes":
                num_bytes = tl.sum(_partial_sums(mine + 6 * field, programs, 0.0, PROGRAMS))
            tl.store(ticket, 0.0)
    if is_last:
        first, end = source, tl.where(tl.num_programs(0) > programs, source + 1, number)
        while first < end:
            lane = first + tl.arange(0, SLOTS)
            used = lane < end
            row = _rows_of(tables, listed, lane, used)
            _fold(row, used, total, count, nonfinite)
            if PEAKS:
                _fold_extremes(row, used, nans, highest, negated_lowest)
            first += SLOTS
        if EXTRA == "bytes":
            if byte_rule == _OF_BATCH:
                of_batch = _valid_amount(read(thirds, third_bits, source, is_last))
                num_bytes = tl.where((count > 0) | (of_batch != of_batch), of_batch, 0.0)
            tl.store(tables[0] + _STEP_BYTES, num_bytes)
            tl.store(tables[0] + _BYTES, tl.load(tables[0] + _BYTES) + num_bytes)
        if EXTRA == "histogram":
            _fold_histogram(tables[0], LANES)


@unspecialised
def shift_window_kernel(window: tl.tensor, cells: tl.int64, LANES: tl.constexpr) -> None:
    """`reference.shift_window`, from the oldest totals on, so that none is overwritten before it has moved."""
    end = cells
    while end > _ROW:
        target = end - 1 - tl.arange(0, LANES)
        moved = tl.load(window + target - 3, mask=target >= _ROW)
        tl.debug_barrier()
        tl.store(window + target, moved, mask=target >= _ROW)
        end -= LANES
