"""Each token's statistics in one pass over its logits. An output that is None is not worked out."""

import sys
from functools import partial
from typing import Final

import triton
import triton.language as tl
from torch import Tensor

from ddp_metrics.kernels import checks, reference
from ddp_metrics.kernels.logit_moments import LOG2_E, Columns
from ddp_metrics.kernels.strides import three_dimensions
from ddp_metrics.kernels.triton_launch import Launcher, dtype_of, unspecialised

MAX_LANES: Final = 2048
# In the order of the kernel's arguments.
OUTPUTS: Final = ("mask", "losses", "entropy", "label_rank", "log_partition", "shift", "total", "weighted", "beating")

_BAD_LABEL_BITS = tl.constexpr(reference.BAD_LABEL_BITS)
_LOG2_E = tl.constexpr(LOG2_E)


@triton.jit
def _block(row: tl.tensor, columns: tl.tensor, end: tl.tensor, stride: tl.tensor) -> tl.tensor:
    loaded = tl.load(row + columns.to(tl.int64) * stride, mask=columns < end, other=float("-inf"))
    return loaded.to(tl.float32)


@triton.jit
def _larger(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.maximum(first, second, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _exp(difference: tl.tensor) -> tl.tensor:
    # `tl.exp` spends three more instructions on results below 1e-38, which cannot matter beside the maximum's 1.
    # Scaling the logits before the subtraction would save another, but loses the digits of large ones.
    return tl.exp2(difference * _LOG2_E)


@triton.jit
def _exp_times(difference: tl.tensor) -> tl.tensor:
    # The floor avoids 0 * -inf, which is NaN. The compiler shares the exponential with the plain sum.
    return _exp(difference) * tl.maximum(difference, -200.0)


@triton.jit
def _next_up(value: tl.tensor) -> tl.tensor:
    """The least float32 that is greater. After inf that is a NaN, which nothing reaches either."""
    bits = tl.where(value == 0, 0, value.to(tl.int32, bitcast=True))
    return (bits + tl.where(bits < 0, -1, 1)).to(tl.float32, bitcast=True)


@triton.jit
def _beats(values: tl.tensor, wins_ties: tl.tensor, label_logit: tl.tensor, above_label: tl.tensor) -> tl.tensor:
    # As a float, the comparison and the count are one instruction each.
    return tl.where(values >= tl.where(wins_ties, label_logit, above_label), 1.0, 0.0)


@triton.jit
def _moments(
    row: tl.tensor,
    classes: tl.tensor,
    stride: tl.tensor,
    label: tl.tensor,
    label_logit: tl.tensor,
    TOTAL: tl.constexpr,
    WEIGHTED: tl.constexpr,
    BEATING: tl.constexpr,
    NAN_IN_SHIFT: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Those of `logit_moments`, in float64. The ones that are not asked for are 0."""
    # Wide loads need a start and a length that are multiples of 16, which rows of 50,257 do not have. So the loop
    # takes the aligned body of the row, and the ends follow it.
    if CONTIGUOUS:
        head = (-(row.to(tl.int64) * 8 // row.dtype.element_ty.primitive_bitwidth) & 15).to(tl.int32)
        body = tl.multiple_of(row + head, 16)
    else:
        head, body = 0, row
    length = tl.maximum(classes - head, 0) // 16 * 16
    # Past the body, the loop's padding would tie with a label of -inf.
    label_in_body = tl.minimum(tl.maximum(label - head, 0), length)
    # The loop grants ties up to a multiple of 16, so that a thread chooses once for all the logits of a load.
    ties_end = label_in_body // 16 * 16
    above_label = _next_up(label_logit) if BEATING else label_logit
    # Each lane keeps its own running maximum, so threads meet only after the loop. Four blocks share one
    # rescaling: at two exponentials for each logit, arithmetic would be the limit rather than memory.
    peaks = tl.full([LANES], float("-inf"), tl.float32)
    sums = tl.full([LANES], 0.0, tl.float32)
    products, counts = sums, sums
    # Not a `for`, which the interpreter of Triton 3.6 cannot run under a recent NumPy.
    start = 0
    while start < length:
        columns = start + tl.arange(0, LANES)
        first = _block(body, columns, length, stride)
        second = _block(body, columns + LANES, length, stride)
        third = _block(body, columns + 2 * LANES, length, stride)
        fourth = _block(body, columns + 3 * LANES, length, stride)
        highest = _larger(peaks, _larger(_larger(first, second), _larger(third, fourth)))
        # A lane that has seen only -inf must not compute -inf - -inf.
        shift = tl.where(highest == float("-inf"), 0.0, highest)
        if WEIGHTED:
            products = products * _exp(peaks - shift) + sums * _exp_times(peaks - shift)
            fresh = _exp_times(first - shift) + _exp_times(second - shift)
            products += fresh + _exp_times(third - shift) + _exp_times(fourth - shift)
        if TOTAL:
            fresh = _exp(first - shift) + _exp(second - shift) + _exp(third - shift) + _exp(fourth - shift)
            sums = sums * _exp(peaks - shift) + fresh
        if BEATING:
            counts += _beats(first, columns < ties_end, label_logit, above_label)
            counts += _beats(second, columns + LANES < ties_end, label_logit, above_label)
            counts += _beats(third, columns + 2 * LANES < ties_end, label_logit, above_label)
            counts += _beats(fourth, columns + 3 * LANES < ties_end, label_logit, above_label)
        peaks = highest
        start += 4 * LANES

    # The 16 columns from the row's start, then the 16 from the body's end. Unused places point past the row.
    places = tl.arange(0, 32)
    end_columns = tl.where(places < 16, tl.where(places < head, places, classes), head + length + places - 16)
    ends = _block(row, end_columns, classes, stride)
    peak = tl.maximum(tl.max(peaks), tl.max(ends))
    if NAN_IN_SHIFT:
        # `tl.max` passes over a NaN.
        nans = tl.max((peaks != peaks).to(tl.int32)) + tl.max((ends != ends).to(tl.int32))
        peak = tl.where(nans > 0, float("nan"), peak)
    total = tl.full([], 0.0, tl.float64)
    weighted, beating = total, total
    if TOTAL:
        total = tl.sum(sums * _exp(peaks - peak)).to(tl.float64) + tl.sum(_exp(ends - peak))
    if WEIGHTED:
        products = products * _exp(peaks - peak) + sums * _exp_times(peaks - peak)
        weighted = tl.sum(products).to(tl.float64) + tl.sum(_exp_times(ends - peak))
    if BEATING:
        near = ties_end + places
        near_ties = (near < label_in_body) & (_block(body, near, label_in_body, stride) == label_logit)
        beyond_loop = _beats(ends, end_columns < label, label_logit, above_label).to(tl.int32) + near_ties.to(tl.int32)
        beating = (tl.sum(counts.to(tl.int32)) + tl.sum(beyond_loop)).to(tl.float64)
    return peak.to(tl.float64), total, weighted, beating


@triton.jit
def _store(output: tl.tensor, token: tl.tensor, value: tl.tensor) -> None:
    if output is not None:
        tl.store(output + token, value)


@unspecialised
def token_statistics_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    label_logits: tl.tensor,
    mask: tl.tensor,
    losses: tl.tensor,
    entropy: tl.tensor,
    label_rank: tl.tensor,
    log_partition: tl.tensor,
    shifts: tl.tensor,
    totals: tl.tensor,
    weighteds: tl.tensor,
    beatings: tl.tensor,
    vocabulary: tl.int64,
    class_stride: tl.int64,
    ignore_index: tl.int64,
    inner_size: tl.int64,
    middle_size: tl.int64,
    logit_inner: tl.int64,
    logit_middle: tl.int64,
    logit_outer: tl.int64,
    target_inner: tl.int64,
    target_middle: tl.int64,
    target_outer: tl.int64,
    IGNORE: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    LANES: tl.constexpr,
    TOTAL: tl.constexpr,
    WEIGHTED: tl.constexpr,
    BEATING: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    # A grid has under 2**31 programs, and dividing in 32 bits is much faster.
    inner, rest = token % inner_size.to(tl.int32), token // inner_size.to(tl.int32)
    middle, outer = rest % middle_size.to(tl.int32), rest // middle_size.to(tl.int32)
    inner, middle, outer = inner.to(tl.int64), middle.to(tl.int64), outer.to(tl.int64)
    label = tl.load(targets + inner * target_inner + middle * target_middle + outer * target_outer).to(tl.int64)
    scored = label != ignore_index if IGNORE else label == label
    _store(mask, token, scored)
    if scored & (label >= 0) & (label < vocabulary) if label_logits is None else scored:
        row = logits + inner * logit_inner + middle * logit_middle + outer * logit_outer
        stride = 1 if CONTIGUOUS else class_stride
        label_logit = tl.load(row + label * stride if label_logits is None else label_logits + token).to(tl.float32)
        classes, column = vocabulary.to(tl.int32), label.to(tl.int32)
        # A NaN reaches the losses and the entropy through the total.
        NAN_IN_SHIFT: tl.constexpr = (label_rank is not None or log_partition is not None) or shifts is not None
        shift, total, weighted, beating = _moments(
            row, classes, stride, column, label_logit, TOTAL, WEIGHTED, BEATING, NAN_IN_SHIFT, CONTIGUOUS, LANES
        )
        _store(shifts, token, shift)
        _store(totals, token, total)
        _store(weighteds, token, weighted)
        _store(beatings, token, beating)
        _store(label_rank, token, tl.where(shift != shift, shift, beating))
        if TOTAL:
            log_total = tl.log(total)
            _store(losses, token, log_total + (shift - label_logit.to(tl.float64)))
            _store(entropy, token, log_total - weighted / total)
            _store(log_partition, token, tl.where(tl.abs(shift) == float("inf"), shift, shift + log_total))
    else:
        blank = tl.where(scored, tl.full([], _BAD_LABEL_BITS, tl.int64), 0).to(tl.float64, bitcast=True)
        _store(losses, token, blank)
        _store(entropy, token, blank)
        _store(label_rank, token, blank)
        _store(log_partition, token, blank)
        _store(shifts, token, blank)
        _store(totals, token, blank)
        _store(weighteds, token, blank)
        _store(beatings, token, blank)


TOKEN_STATISTICS: Final = Launcher(
    token_statistics_kernel, partial(checks.check_logits, sys.modules[__name__]), fuse=True
)


def write_columns(
    logits: Tensor, target: Tensor, ignore_index: int | None, label_logits: Tensor | None, out: Columns
) -> None:
    """Fill the contiguous tensors of `out`, which are statistics or moments.

    With the contiguous `label_logits` of a shard, `target` only tells how many of its classes win a tie.
    """
    if (walk := three_dimensions(target.shape, logits.stride()[:-1], target.stride())) is None:
        for index in range(len(target)):
            given = None if label_logits is None else label_logits[index]
            write_columns(logits[index], target[index], ignore_index, given, {name: out[name][index] for name in out})
        return
    vocabulary, stride = logits.shape[-1], logits.stride(-1)
    lanes = min(MAX_LANES, max(32, (1 << (vocabulary - 1).bit_length()) // 4))
    total = "losses" in out or "entropy" in out or "log_partition" in out or "total" in out
    weighted, beating = "entropy" in out or "weighted" in out, "label_rank" in out or "beating" in out
    constants = ignore_index is not None, stride == 1, lanes, total, weighted, beating
    tensors = logits, target, label_logits, *map(out.get, OUTPUTS)
    arguments = *tensors, vocabulary, stride, ignore_index or 0, *walk, *constants
    variant = logits.dtype, target.dtype, dtype_of(label_logits), tuple(out), constants
    TOKEN_STATISTICS(logits.device, variant, target.numel(), max(1, lanes // 256), *arguments)
