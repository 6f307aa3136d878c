"""The Triton kernels for moments and groups. They must agree with `moments.py`.

The first reduces each segment of the input, such as a row, to its moments. The second merges those into the rows of a
table in a fixed order, so the sums repeat bit for bit. Between them lies a tensor of ``[1 + FIELDS, segments]``, whose
first row holds each segment's group. `FIELDS` is 3 for a plain mean, 6 with `OF_ELEMENTS` and 9 with `OF_ROWS`.
"""

import triton
import triton.language as tl

from ddp_metrics.kernels.triton_launch import unspecialised
from ddp_metrics.kernels.triton_operands import offset, place, read, terms


@triton.jit
def _center_of(total: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where(count > 0, total / tl.where(count > 0, count, 1.0), 0.0)


@triton.jit
def _read_tile(
    pointer: tl.tensor, bits: tl.tensor, strides: tl.tuple, across: tl.tuple, within: tl.tuple, inside: tl.tensor
) -> tl.tensor:
    start = offset(across, strides[0], strides[1], strides[2])[:, None]
    return read(pointer, bits, start + offset(within, strides[3], strides[4], strides[5]), inside)


@triton.jit
def _reduce(
    segments: tl.tensor,
    values: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    numbers: tl.tuple,
    sizes: tl.tuple,
    value_strides: tl.tuple,
    weight_strides: tl.tuple,
    id_strides: tl.tuple,
    SKIP: tl.constexpr,
    FIELDS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Reduce `HEIGHT` segments, `WIDTH` elements of each at a time."""
    value_bits, weight_bits, only_id, groups, cut = numbers
    number, across_inner, across_middle, length, within_inner, within_middle = sizes
    segment = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)
    exists = segment < number
    across = place(tl.where(cut > 0, 0, segment), number, across_inner, across_middle)
    first = tl.program_id(0).to(tl.int64) * cut
    end = tl.where(cut > 0, tl.minimum(first + cut, length), length)

    zeros = tl.zeros([HEIGHT, WIDTH], tl.float64)
    totals, counts, nonfinites = zeros, zeros, zeros
    start = first
    while start < end:
        index = start + tl.arange(0, WIDTH)[None, :]
        inside, within = exists[:, None] & (index < end), place(index, length, within_inner, within_middle)
        value = _read_tile(values, value_bits, value_strides, across, within, inside)
        found = terms(value, _read_tile(weights, weight_bits, weight_strides, across, within, inside), inside, SKIP)
        totals, counts, nonfinites = totals + found[0], counts + found[1], nonfinites + found[2]
        start += WIDTH
    total, count = tl.sum(totals, 1), tl.sum(counts, 1)

    if ids is None:
        group = segment * 0 + only_id
    else:
        group = tl.load(ids + offset(across, id_strides[0], id_strides[1], id_strides[2]), mask=exists).to(tl.int64)
    out = segments + segment
    # The table's last row takes in the ids out of range.
    tl.store(out, tl.where((group < 0) | (group >= groups), groups, group).to(tl.float64), mask=exists)
    tl.store(out + number, total, mask=exists)
    tl.store(out + 2 * number, count, mask=exists)
    tl.store(out + 3 * number, tl.sum(nonfinites, 1), mask=exists)

    if FIELDS > 3:
        # A second pass, since the deviations need the center. It finds the segment in the cache.
        center, residuals, squares = _center_of(total, count), zeros, zeros
        start = first
        while start < end:
            index = start + tl.arange(0, WIDTH)[None, :]
            inside, within = exists[:, None] & (index < end), place(index, length, within_inner, within_middle)
            value = _read_tile(values, value_bits, value_strides, across, within, inside)
            weight = _read_tile(weights, weight_bits, weight_strides, across, within, inside)
            weight = terms(value, weight, inside, SKIP)[1]
            deviation = tl.where(weight == 0, 0.0, value - center[:, None])
            residuals, squares = residuals + weight * deviation, squares + weight * deviation * deviation
            start += WIDTH
        residual = tl.sum(residuals, 1)
        tl.store(out + 4 * number, center, mask=exists)
        tl.store(out + 5 * number, residual, mask=exists)
        if FIELDS == 6:
            tl.store(out + 6 * number, tl.sum(squares, 1), mask=exists)
        else:
            tl.store(out + 6 * number, residual * residual, mask=exists)
            tl.store(out + 7 * number, residual * count, mask=exists)
            tl.store(out + 8 * number, count * count, mask=exists)
            tl.store(out + 9 * number, tl.where(count > 0, 1.0, 0.0).to(tl.float64), mask=exists)


@unspecialised
def reduce_segments_kernel(
    segments: tl.tensor,
    values: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    value_bits: tl.int64,
    weight_bits: tl.int64,
    only_id: tl.int64,
    groups: tl.int64,
    cut: tl.int64,
    number: tl.int64,
    across_inner: tl.int64,
    across_middle: tl.int64,
    value_across_inner: tl.int64,
    value_across_middle: tl.int64,
    value_across_outer: tl.int64,
    weight_across_inner: tl.int64,
    weight_across_middle: tl.int64,
    weight_across_outer: tl.int64,
    id_inner: tl.int64,
    id_middle: tl.int64,
    id_outer: tl.int64,
    length: tl.int64,
    within_inner: tl.int64,
    within_middle: tl.int64,
    value_inner: tl.int64,
    value_middle: tl.int64,
    value_outer: tl.int64,
    weight_inner: tl.int64,
    weight_middle: tl.int64,
    weight_outer: tl.int64,
    SKIP: tl.constexpr,
    FIELDS: tl.constexpr,
    SHORT: tl.constexpr,
    HEIGHT: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """There are `number` segments of `length` elements. With a `cut`, one such run is cut into segments of that size.

    A program takes one long segment, or `HEIGHT` segments of at most `SHORT` elements. That is a branch and not a
    variant, so that no batch of a new shape waits for the compiler.
    """
    numbers = value_bits, weight_bits, only_id, groups, cut
    sizes = number, across_inner, across_middle, length, within_inner, within_middle
    of_value = value_across_inner, value_across_middle, value_across_outer, value_inner, value_middle, value_outer
    of_weight = (
        weight_across_inner,
        weight_across_middle,
        weight_across_outer,
        weight_inner,
        weight_middle,
        weight_outer,
    )
    of_id = id_inner, id_middle, id_outer
    WIDTH: tl.constexpr = LANES // HEIGHT
    if length <= SHORT:
        _reduce(segments, values, weights, ids, numbers, sizes, of_value, of_weight, of_id, SKIP, FIELDS, HEIGHT, WIDTH)
    else:
        _reduce(segments, values, weights, ids, numbers, sizes, of_value, of_weight, of_id, SKIP, FIELDS, 1, LANES)


@triton.jit
def _field(parts: tl.tensor, stride: tl.tensor, chosen: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(parts + field * stride, mask=chosen, other=0.0, volatile=True)


@triton.jit
def _recentered(
    parts: tl.tensor, stride: tl.tensor, chosen: tl.tensor, center: tl.tensor, FIELDS: tl.constexpr
) -> tl.tuple:
    """The residual, the squares and the cross of `moments.recentered`."""
    count, residual = _field(parts, stride, chosen, 1), _field(parts, stride, chosen, 4)
    cross, count_squares = residual, count
    if FIELDS == 9:
        cross, count_squares = _field(parts, stride, chosen, 6), _field(parts, stride, chosen, 7)
    shift = _field(parts, stride, chosen, 3) - center
    new_cross = cross + shift * count_squares
    return residual + shift * count, _field(parts, stride, chosen, 5) + shift * (cross + new_cross), new_cross


@triton.jit
def _merge(row: tl.tensor, parts: tl.tensor, stride: tl.tensor, chosen: tl.tensor, FIELDS: tl.constexpr) -> None:
    """Merge the `chosen` lanes of `parts`, whose fields lie `stride` apart, into one row of moments."""
    always = stride > 0
    total = _field(row, 1, always, 0) + tl.sum(_field(parts, stride, chosen, 0))
    count = _field(row, 1, always, 1) + tl.sum(_field(parts, stride, chosen, 1))
    nonfinite = _field(row, 1, always, 2) + tl.sum(_field(parts, stride, chosen, 2))
    if FIELDS > 3:
        center = _center_of(total, count)
        old, new = _recentered(row, 1, always, center, FIELDS), _recentered(parts, stride, chosen, center, FIELDS)
        residual, squares = old[0] + tl.sum(new[0]), old[1] + tl.sum(new[1])
    if FIELDS == 9:
        cross = old[2] + tl.sum(new[2])
        count_squares = _field(row, 1, always, 7) + tl.sum(_field(parts, stride, chosen, 7))
        rows = _field(row, 1, always, 8) + tl.sum(_field(parts, stride, chosen, 8))
    # Every thread reads the row and one writes it. So all must have read it first, and none may go on until then.
    tl.debug_barrier()
    tl.store(row, total)
    tl.store(row + 1, count)
    tl.store(row + 2, nonfinite)
    if FIELDS > 3:
        tl.store(row + 3, center)
        tl.store(row + 4, residual)
        tl.store(row + 5, squares)
    if FIELDS == 9:
        tl.store(row + 6, cross)
        tl.store(row + 7, count_squares)
        tl.store(row + 8, rows)
    tl.debug_barrier()


@unspecialised
def merge_segments_kernel(
    table: tl.tensor,
    segments: tl.tensor,
    number: tl.int64,
    GROUPED: tl.constexpr,
    FIELDS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """With groups, each program looks at all segments, and merges those of the groups that are its own.

    Without, the table has two rows and one program. It merges all segments into the second, and that into the first.
    """
    lanes = tl.arange(0, LANES)
    if not GROUPED:
        tl.store(table + FIELDS + lanes, 0.0, mask=lanes < FIELDS)
        tl.debug_barrier()
    start = number * 0
    while start < number:
        index = start + lanes
        pending, parts = index < number, segments + number + index
        if GROUPED:
            group = tl.load(segments + index, mask=pending, other=0.0).to(tl.int32)
            pending = pending & (group % tl.num_programs(0) == tl.program_id(0))
            chosen = tl.max(tl.where(pending, group, -1))
            while chosen >= 0:
                _merge(table + chosen * FIELDS, parts, number, pending & (group == chosen), FIELDS)
                chosen = tl.max(tl.where(pending & (group < chosen), group, -1))
        else:
            _merge(table + FIELDS, parts, number, pending, FIELDS)
        start += LANES
    if not GROUPED:
        _merge(table, table + FIELDS + lanes * 0, number * 0 + 1, lanes == 0, FIELDS)
