"""Cross-entropy of each token in one pass over its logits."""

from math import e, log2
from typing import Final

import triton
import triton.language as tl
from torch import Tensor

from ddp_metrics.kernels import reference
from ddp_metrics.kernels.strides import three_dimensions
from ddp_metrics.kernels.triton_launch import Launcher, unspecialised

MAX_LANES: Final = 2048

_BAD_LABEL_BITS = tl.constexpr(reference.BAD_LABEL_BITS)
_LOG2_E = tl.constexpr(log2(e))


@triton.jit
def _block(row: tl.tensor, columns: tl.tensor, end: tl.tensor, stride: tl.tensor) -> tl.tensor:
    loaded = tl.load(row + columns.to(tl.int64) * stride, mask=columns < end, other=float("-inf"))
    return loaded.to(tl.float32)


@triton.jit
def _exp(difference: tl.tensor) -> tl.tensor:
    # `tl.exp` spends three more instructions on results below 1e-38, which cannot matter beside the maximum's 1.
    # Scaling the logits before the subtraction would save another, but loses the digits of large ones.
    return tl.exp2(difference * _LOG2_E)


@unspecialised
def token_losses_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    mask: tl.tensor,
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
) -> None:
    token = tl.program_id(0)
    # A grid has under 2**31 programs, and dividing in 32 bits is much faster.
    inner, rest = token % inner_size.to(tl.int32), token // inner_size.to(tl.int32)
    middle, outer = rest % middle_size.to(tl.int32), rest // middle_size.to(tl.int32)
    inner, middle, outer = inner.to(tl.int64), middle.to(tl.int64), outer.to(tl.int64)
    label = tl.load(targets + inner * target_inner + middle * target_middle + outer * target_outer).to(tl.int64)
    scored = label != ignore_index if IGNORE else label == label
    tl.store(mask + token, scored)
    if scored & (label >= 0) & (label < vocabulary):
        row = logits + inner * logit_inner + middle * logit_middle + outer * logit_outer
        classes = vocabulary.to(tl.int32)
        # Wide loads need a start and a length that are multiples of 16, which rows of 50,257 do not have. So the loop
        # takes the aligned body of the row, and the ends follow it.
        if CONTIGUOUS:
            stride = 1
            element_bytes = logits.dtype.element_ty.primitive_bitwidth // 8
            head = (-(row.to(tl.int64) // element_bytes) & 15).to(tl.int32)
            body = tl.multiple_of(row + head, 16)
        else:
            stride, head, body = class_stride, 0, row
        length = tl.maximum(classes - head, 0) // 16 * 16
        # Each lane keeps its own running maximum, so threads meet only after the loop. Four blocks share one
        # rescaling: at two exponentials for each logit, arithmetic would be the limit rather than memory.
        peaks = tl.full([LANES], float("-inf"), tl.float32)
        sums = tl.zeros([LANES], tl.float32)
        # Not a `for`, which the interpreter of Triton 3.6 cannot run under a recent NumPy.
        start = 0
        while start < length:
            columns = start + tl.arange(0, LANES)
            first = _block(body, columns, length, stride)
            second = _block(body, columns + LANES, length, stride)
            third = _block(body, columns + 2 * LANES, length, stride)
            fourth = _block(body, columns + 3 * LANES, length, stride)
            highest = tl.maximum(peaks, tl.maximum(tl.maximum(first, second), tl.maximum(third, fourth)))
            # A lane that has seen only -inf must not compute -inf - -inf.
            shift = tl.where(highest == float("-inf"), 0.0, highest)
            fresh = _exp(first - shift) + _exp(second - shift) + _exp(third - shift) + _exp(fourth - shift)
            sums = sums * _exp(peaks - shift) + fresh
            peaks = highest
            start += 4 * LANES
        before = _block(row, tl.arange(0, 16), tl.minimum(head, classes), stride)
        after = _block(row, head + length + tl.arange(0, 16), classes, stride)
        peak = tl.maximum(tl.max(peaks), tl.max(tl.maximum(before, after)))
        total = tl.sum(sums * _exp(peaks - peak)) + tl.sum(_exp(before - peak) + _exp(after - peak))
        chosen = tl.load(row + label * stride).to(tl.float32)
        tl.store(losses + token, tl.log(total.to(tl.float64)) + (peak.to(tl.float64) - chosen.to(tl.float64)))
    else:
        bits = tl.where(scored, tl.full([], _BAD_LABEL_BITS, tl.int64), 0)
        tl.store(losses + token, bits.to(tl.float64, bitcast=True))


TOKEN_LOSSES: Final = Launcher(token_losses_kernel, fuse=True)


def write_token_losses(logits: Tensor, target: Tensor, ignore_index: int | None, losses: Tensor, mask: Tensor) -> None:
    """Fill the contiguous `losses` and `mask`."""
    if (walk := three_dimensions(target.shape, logits.stride()[:-1], target.stride())) is None:
        for part in zip(logits, target, losses, mask, strict=True):
            write_token_losses(part[0], part[1], ignore_index, part[2], part[3])
        return
    vocabulary, stride = logits.shape[-1], logits.stride(-1)
    lanes = min(MAX_LANES, max(32, (1 << (vocabulary - 1).bit_length()) // 4))
    constants = ignore_index is not None, stride == 1, lanes
    arguments = logits, target, losses, mask, vocabulary, stride, ignore_index or 0, *walk, *constants
    variant = logits.dtype, target.dtype, constants
    TOKEN_LOSSES(logits.device, variant, target.numel(), max(1, lanes // 256), *arguments)
