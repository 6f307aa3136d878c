"""An update of moments or of groups in two Triton launches."""

import sys
from functools import lru_cache, partial
from math import prod
from typing import Final

import torch
from torch import Tensor

from ddp_metrics.inputs import Operand
from ddp_metrics.kernels import checks
from ddp_metrics.kernels.moments import ROW_FIELDS
from ddp_metrics.kernels.paths import DeclinedError
from ddp_metrics.kernels.strides import Layout, broadcast, layout_of, three_dimensions
from ddp_metrics.kernels.triton_launch import Launcher, dtype_of, pointer_and_bits
from ddp_metrics.kernels.triton_segments_kernels import merge_segments_kernel, reduce_segments_kernel

LANES: Final = 1024
# A program takes HEIGHT segments if they have at most SHORT elements each, and else one.
SHORT: Final = 64
HEIGHT: Final = 128
# Where the input has neither rows nor groups, it is cut into segments of this size.
CUT: Final = 4 * LANES
MAX_MERGING_PROGRAMS: Final = 1024

REDUCE_SEGMENTS: Final = Launcher(
    reduce_segments_kernel, partial(checks.check_segments, sys.modules[__name__]), fuse=False
)
MERGE_SEGMENTS: Final = Launcher(merge_segments_kernel, None, fuse=False)


def add_moments(data: Tensor, value: Operand, weight: Operand, skip: bool, device: torch.device) -> None:
    """`moments.add` for operands that are Python floats or on `device`."""
    fields, values = data.numel() // 2, layout_of(value)
    # The rows lie along the first dimension of `value`, so one number is one row whatever its weights.
    is_by_row = fields == ROW_FIELDS and prod(values[0]) != 1
    rows = (values[0][0], *(1,) * (len(values[0]) - 1)) if is_by_row else ()
    across, within = _walks(values, layout_of(weight), (rows, (0,) * len(rows)))
    cut = 0 if fields == ROW_FIELDS else CUT
    number = max(1, -(-within[0] // cut)) if cut else across[0]
    segments = data.new_empty((1 + fields) * number)
    _reduce(segments, value, weight, 0, 1, (cut, number, *across[1:], *within), (skip, fields, False), device)
    MERGE_SEGMENTS(device, (fields, False), 1, 8, data, segments, number, False, fields, LANES)


def add_groups(
    data: Tensor, segments: Tensor, value: Operand, weight: Operand, ids: Tensor | int, skip: bool, device: torch.device
) -> None:
    """`moments.add_groups` for operands that are Python numbers or on `device`."""
    height, number = segments.shape
    fields, rows = height - 1, data.numel() // (height - 1)
    across, within = _walks(layout_of(value), layout_of(weight), layout_of(ids))
    _reduce(segments, value, weight, ids, rows - 1, (0, *across, *within), (skip, fields, True), device)
    programs = max(1, min(rows, number, MAX_MERGING_PROGRAMS))
    MERGE_SEGMENTS(device, (fields, True), programs, 8, data, segments, number, True, fields, LANES)


def _reduce(
    segments: Tensor,
    value: Operand,
    weight: Operand,
    ids: Tensor | int,
    groups: int,
    geometry: tuple[int, ...],
    options: tuple[bool, int, bool],
    device: torch.device,
) -> None:
    (values, value_bits), (weights, weight_bits) = pointer_and_bits(value), pointer_and_bits(weight)
    id_tensor, only_id = (None, ids) if isinstance(ids, int) else (ids, 0)
    number, length = geometry[1], geometry[-9]
    programs = max(1, -(-number // HEIGHT) if length <= SHORT else number)
    operands = values, weights, id_tensor, value_bits, weight_bits, only_id, groups
    variant = dtype_of(values), dtype_of(weights), dtype_of(id_tensor), options
    REDUCE_SEGMENTS(device, variant, programs, 8, segments, *operands, *geometry, *options[:2], SHORT, HEIGHT, LANES)


@lru_cache(maxsize=1024)
def _walks(value: Layout, weight: Layout, ids: Layout) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The walk across the segments, one for each of the `ids`, and the walk within one. Each begins with its size."""
    shape, strides = broadcast(value, weight, ids)
    across = [1] * (len(shape) - len(ids[0])) + list(ids[0])
    within = [size if part == 1 else 1 for size, part in zip(shape, across, strict=True)]
    outer, inner = three_dimensions(across, *strides), three_dimensions(within, *strides[:2])
    if outer is None or inner is None:
        raise DeclinedError
    return (prod(across), *outer), (prod(within), *inner)
