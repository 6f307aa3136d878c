"""Cross-entropy of each token in one pass over its logits."""

from typing import Final

import triton
import triton.language as tl
from torch import Tensor

from ddp_metrics.kernels import reference
from ddp_metrics.kernels.strides import collapse
from ddp_metrics.kernels.triton_accumulate import offset_of

MAX_LANES: Final = 2048

_BAD_LABEL_BITS = tl.constexpr(reference.BAD_LABEL_BITS)


@triton.jit
def _block(row: tl.tensor, columns: tl.tensor, end: tl.tensor, stride: tl.tensor) -> tl.tensor:
    loaded = tl.load(row + columns.to(tl.int64) * stride, mask=columns < end, other=float("-inf"))
    return loaded.to(tl.float32)


@triton.jit(do_not_specialize=["ignore_index"])
def token_losses_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    mask: tl.tensor,
    vocabulary: tl.tensor,
    stride: tl.tensor,
    ignore_index: tl.int64,
    sizes: tl.tuple,
    logit_strides: tl.tuple,
    target_strides: tl.tuple,
    DIMS: tl.constexpr,
    IGNORE: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    label = tl.load(targets + offset_of(token, sizes, target_strides, DIMS)).to(tl.int64)
    scored = label != ignore_index if IGNORE else label == label
    tl.store(mask + token, scored)
    if scored & (label >= 0) & (label < vocabulary):
        offset = offset_of(token, sizes, logit_strides, DIMS)
        # Wide loads need a start and a length that are multiples of 16, which rows of 50,257 do not have. So the loop
        # takes the aligned middle of the row, and the ends follow it.
        aligned = (offset + 15) // 16 * 16 if CONTIGUOUS else offset
        head = (aligned - offset).to(tl.int32)
        length = tl.maximum(vocabulary - head, 0) // 16 * 16
        row, middle = logits + offset, logits + aligned
        # Each lane keeps its own running maximum, so threads meet only after the loop. Four blocks share one
        # rescaling: at two exponentials for each logit, arithmetic would be the limit rather than memory.
        peaks = tl.full([LANES], float("-inf"), tl.float32)
        sums = tl.zeros([LANES], tl.float32)
        # Not a `for`, which the interpreter of Triton 3.6 cannot run under a recent NumPy.
        start = 0
        while start < length:
            columns = start + tl.arange(0, LANES)
            first = _block(middle, columns, length, stride)
            second = _block(middle, columns + LANES, length, stride)
            third = _block(middle, columns + 2 * LANES, length, stride)
            fourth = _block(middle, columns + 3 * LANES, length, stride)
            highest = tl.maximum(peaks, tl.maximum(tl.maximum(first, second), tl.maximum(third, fourth)))
            # A lane that has seen only -inf must not compute -inf - -inf.
            shift = tl.where(highest == float("-inf"), 0.0, highest)
            fresh = tl.exp(first - shift) + tl.exp(second - shift) + tl.exp(third - shift) + tl.exp(fourth - shift)
            sums = sums * tl.exp(peaks - shift) + fresh
            peaks = highest
            start += 4 * LANES
        before = _block(row, tl.arange(0, 16), tl.minimum(head, vocabulary), stride)
        after = _block(row, head + length + tl.arange(0, 16), vocabulary, stride)
        peak = tl.maximum(tl.max(peaks), tl.max(tl.maximum(before, after)))
        total = tl.sum(sums * tl.exp(peaks - peak)) + tl.sum(tl.exp(before - peak) + tl.exp(after - peak))
        chosen = tl.load(row + label * stride).to(tl.float32)
        tl.store(losses + token, tl.log(total.to(tl.float64)) + (peak.to(tl.float64) - chosen.to(tl.float64)))
    else:
        bits = tl.where(scored, tl.full([], _BAD_LABEL_BITS, tl.int64), 0)
        tl.store(losses + token, bits.to(tl.float64, bitcast=True))


def write_token_losses(logits: Tensor, target: Tensor, ignore_index: int | None, losses: Tensor, mask: Tensor) -> None:
    """Fill the contiguous `losses` and `mask`."""
    vocabulary = logits.shape[-1]
    sizes, logit_strides, target_strides = collapse(target.shape, logits.stride()[:-1], target.stride())
    lanes = min(MAX_LANES, max(32, triton.next_power_of_2(vocabulary) // 4))
    token_losses_kernel[(target.numel(),)](
        logits,
        target,
        losses,
        mask,
        vocabulary,
        logits.stride(-1),
        ignore_index or 0,
        sizes,
        logit_strides,
        target_strides,
        len(sizes),
        ignore_index is not None,
        logits.stride(-1) == 1,
        lanes,
        num_warps=max(1, lanes // 256),
        enable_fp_fusion=True,
    )
