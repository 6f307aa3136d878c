"""Sums of deviations from a center near the mean. Unlike plain squares, they do not cancel when the mean is large.

A row of moments is a tally's sum, count and nonfinite, and then `OF_ELEMENTS` or `OF_ROWS`. The center is a rounded
mean, and the residual makes up for that rounding. So two rows merge with an error in proportion to the spread alone.
"""

from array import array
from collections.abc import Sequence
from functools import reduce
from math import isfinite
from typing import Final, TypeVar

import torch
from torch import Tensor

from ddp_metrics.inputs import Operand, joint_shape
from ddp_metrics.kernels import cpu, reference
from ddp_metrics.kernels.devices import CPU, transfer, widen
from ddp_metrics.kernels.strides import BLOCK_ELEMENTS, blocks

# With the weights w and the deviations e from the center, the last two are the sums of w * e and of w * e * e.
OF_ELEMENTS: Final = ("center", "residual", "squares")
# With each row's sum d of w * e and its count c, the last five are the sums of d, d * d, d * c, c * c and c > 0.
OF_ROWS: Final = (*OF_ELEMENTS, "cross", "count_squares", "rows")
CENTER: Final = 3
ROW_FIELDS: Final = CENTER + len(OF_ROWS)

Number = TypeVar("Number", float, Tensor)


def recentered(moments: Sequence[Number], center: Number) -> list[Number]:
    """The same data, measured from another center."""
    total, count, nonfinite, old_center, residual, squares, *of_rows = moments
    cross, count_squares = of_rows[:2] or (residual, count)
    shift = old_center - center
    new_cross = cross + shift * count_squares
    squares = squares + shift * (cross + new_cross)
    if of_rows:
        return [total, count, nonfinite, center, residual + shift * count, squares, new_cross, *of_rows[1:]]
    return [total, count, nonfinite, center, new_cross, squares]


def center_of(total: Tensor, count: Tensor) -> Tensor:
    return torch.where(count > 0, total / count, 0.0)


def merged(moments: Tensor) -> Tensor:
    """``[parts, ..., fields]`` as one part."""
    center = center_of(*moments[..., :2].sum(0).unbind(-1))
    joint = torch.stack(recentered(moments.unbind(-1), center.expand(moments.shape[:-1])), -1).sum(0)
    joint[..., CENTER].copy_(center)
    return joint


def merge_into(table: Tensor, ids: Tensor, moments: Tensor) -> None:
    """Merge each of `moments` into the row of `table` that its id names. It touches no other row."""
    # Unlike `index_add_`, `index_put_` adds in a fixed order on a GPU.
    if table.shape[1] == CENTER:
        table.index_put_((ids,), moments, accumulate=True)
        return
    before = table[ids]
    table.index_put_((ids,), moments, accumulate=True)
    center = center_of(*table[ids][:, :2].unbind(1))
    # An id that is repeated writes the same row each time.
    table.index_put_((ids,), torch.stack(recentered(before.unbind(1), center), 1))
    added = torch.stack(recentered(moments.unbind(1), center), 1)
    added[:, CENTER].zero_()
    table.index_put_((ids,), added, accumulate=True)


def of_elements(value: Operand, weight: Operand, skip: bool, device: torch.device, shape: Sequence[int] = ()) -> Tensor:
    """``[parts, 6]``. The parts have `shape`, which spreads over the input as a weight does."""
    values = widen(value, device)
    terms = reference.terms(values, weight, skip, device)
    shape = shape or [1] * (terms.ndim - 1)
    totals, weights = terms.sum_to_size(3, *shape), terms[1]
    center = center_of(totals[0], totals[1])
    deviations = torch.where(weights != 0, values - center, 0.0)
    weighted = weights * deviations
    sums = torch.stack([weighted, weighted * deviations]).sum_to_size(2, *shape)
    return torch.cat([totals, center[None], sums]).reshape(6, center.numel()).T


def of_rows(value: Operand, weight: Operand, skip: bool, device: torch.device) -> Tensor:
    """``[1, 9]``. The rows lie along the first dimension of `value`, so one number is one row whatever its weights."""
    values = widen(value, device)
    terms = reference.terms(values, weight, skip, device)
    totals, weights = terms.unsqueeze(-1).flatten(1).sum(1), terms[1]
    center = center_of(totals[0], totals[1])
    by_element = torch.stack([torch.where(weights != 0, weights * (values - center), 0.0), weights])
    by_row = (by_element[:, None] if values.numel() == 1 else by_element).unsqueeze(-1).flatten(2).sum(2)
    residuals, counts = by_row.unbind()
    sums = torch.stack([residuals, residuals * residuals, residuals * counts, counts * counts, counts.sign()]).sum(1)
    return torch.cat([totals, center[None], sums])[None]


def add(data: Tensor, value: Operand, weight: Operand, skip: bool) -> None:
    """Update `data`, which holds the moments of all updates and then those of the latest."""
    fields = len(data) // 2
    step = (of_rows if fields == ROW_FIELDS else of_elements)(value, weight, skip, data.device)
    data.copy_(torch.cat([merged(torch.cat([data[None, :fields], step])), step[0]]))


def add_groups(data: Tensor, fields: int, value: Operand, weight: Operand, ids: Tensor | int, skip: bool) -> Tensor:
    """Update `data`, which holds a row of `fields` for each group, and a last one for ids out of range.

    Returns the update's segments. Each of the `ids` has a column: the row that it names, then its elements' moments.
    """
    table, device = data.view(-1, fields), data.device
    ids = torch.full((), ids, device=device) if isinstance(ids, int) else transfer(ids, device).long()
    # The elements of one id are added up first, since scattering them one by one is slow on a GPU.
    if fields == CENTER:
        terms = reference.terms(value, weight, skip, device)
        rows = terms.sum_to_size(3, *(ids.shape or [1] * (terms.ndim - 1))).reshape(3, ids.numel()).T
    else:
        rows = of_elements(value, weight, skip, device, ids.shape)
    ids = ids.masked_fill((ids < 0) | (ids >= len(table)), len(table) - 1).flatten()
    merge_into(table, ids, rows)
    return torch.cat([ids[None], rows.T])


def add_on_host(cells: "memoryview[float]", value: Operand, weight: Operand, skip: bool) -> None:
    """`add` on the CPU."""
    fields = len(cells) // 2
    latest = _on_host(value, weight, skip, by_row=fields == ROW_FIELDS)
    cells[:] = memoryview(array("d", _merged_on_host(cells[:fields], latest) + latest))


def add_groups_on_host(
    data: Tensor, fields: int, value: Operand, weight: Operand, ids: Tensor | int, skip: bool
) -> Tensor:
    """`add_groups` on the CPU. It reads a large input in blocks, to need little memory beside it."""
    rows = len(data) // fields
    if joint_shape(value, weight).numel() <= max(BLOCK_ELEMENTS, rows):
        return add_groups(data, fields, value, weight, ids, skip)
    # A column for each group records the update in less room than one for each id.
    step = torch.zeros_like(data)
    for values, weights, part in blocks(value, weight, ids, most=BLOCK_ELEMENTS // 4):
        add_groups(step, fields, values, weights, part, skip)
    all_ids = torch.arange(rows, device=CPU)
    merge_into(data.view(rows, fields), all_ids, step.view(rows, fields))
    return torch.cat([all_ids[None], step.view(rows, fields).T])


def _on_host(value: Operand, weight: Operand, skip: bool, by_row: bool) -> list[float]:
    """`of_rows` or `of_elements` on the CPU. It reads a large input in blocks, to need little memory beside it."""
    size = joint_shape(value, weight).numel()
    if size <= BLOCK_ELEMENTS:
        return _of_block(value, weight, skip, by_row)
    rows = len(value) if isinstance(value, Tensor) and value.numel() > 1 else 1
    if not by_row or size // rows <= BLOCK_ELEMENTS:
        parts = (_of_block(values, weights, skip, by_row) for values, weights in blocks(value, weight))
        return reduce(_merged_on_host, parts)
    long_rows = (_on_host(row, weights, skip, False) for row, weights in blocks(value, weight, most=size // rows))
    return reduce(_merged_on_host, map(_as_one_row, long_rows))


def _as_one_row(moments: Sequence[float]) -> list[float]:
    total, count, nonfinite, center, residual, _ = moments
    return [total, count, nonfinite, center, residual, residual * residual, residual * count, count * count, count > 0]


def _of_block(value: Operand, weight: Operand, skip: bool, by_row: bool) -> list[float]:
    """The moments of one block. The fast path assumes healthy input, and anything else goes to plain torch."""
    total, count, nonfinite = cpu.reduce(value, weight, skip)
    if count > 0 and not nonfinite:
        if isinstance(value, float) or value.numel() == 1:
            center = value if isinstance(value, float) else float(value.item())
            sums = [0.0, 0.0, 0.0, count * count, 1.0] if by_row else [0.0, 0.0]
        else:
            center = total / count
            sums = _sums_about(center, value, weight, by_row)
        if isfinite(total + sum(sums)):
            return [total, count, nonfinite, center, *sums]
    return (of_rows if by_row else of_elements)(value, weight, skip, CPU)[0].tolist()


def _sums_about(center: float, value: Tensor, weight: Operand, by_row: bool) -> list[float]:
    deviations = value.detach().to(torch.float64, copy=True).sub_(center)
    # `weighted` allows a number as the weight of many values only if it is 1.
    weights = None if isinstance(weight, float) else widen(weight, CPU).expand(value.shape)
    if not by_row:
        weighted = deviations if weights is None else deviations * weights
        return [weighted.sum().item(), torch.dot(weighted.reshape(-1), deviations.reshape(-1)).item()]
    residuals = (deviations if weights is None else deviations.mul_(weights)).reshape(len(value), -1).sum(1)
    counts = torch.full_like(residuals, value[0].numel()) if weights is None else weights.reshape(len(value), -1).sum(1)
    sums = [residuals.sum(), residuals @ residuals, residuals @ counts, counts @ counts, counts.count_nonzero()]
    return [float(total) for total in sums]


def _merged_on_host(first: Sequence[float], second: Sequence[float]) -> list[float]:
    count = first[1] + second[1]
    center = (first[0] + second[0]) / count if count > 0 else 0.0
    joint = [left + right for left, right in zip(recentered(first, center), recentered(second, center), strict=True)]
    joint[CENTER] = center
    return joint
