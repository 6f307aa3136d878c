"""How the Triton kernels read a value and its weight."""

import triton
import triton.language as tl

from ddp_metrics.kernels import reference

_BAD_LABEL_BITS = tl.constexpr(reference.BAD_LABEL_BITS)


@triton.jit
def place(index: tl.tensor, count: tl.tensor, inner_size: tl.tensor, middle_size: tl.tensor) -> tl.tuple:
    """Where each `index` lies in the dimensions that `strides.three_dimensions` found for `count` elements."""
    inner, middle, outer = index, index * 0, index * 0
    # Division is slow, and one dimension needs none.
    if inner_size < count:
        inner, rest = index % inner_size, index // inner_size
        middle, outer = rest % middle_size, rest // middle_size
    return inner, middle, outer


@triton.jit
def offset(at: tl.tuple, inner_stride: tl.tensor, middle_stride: tl.tensor, outer_stride: tl.tensor) -> tl.tensor:
    return at[0] * inner_stride + at[1] * middle_stride + at[2] * outer_stride


@triton.jit
def read(pointer: tl.tensor, bits: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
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
def terms(value: tl.tensor, weight: tl.tensor, inside: tl.tensor, SKIP: tl.constexpr) -> tl.tuple:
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
