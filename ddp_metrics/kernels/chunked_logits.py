"""Cross-entropy of each token in plain torch, a few rows at a time through one reused buffer."""

from collections.abc import Iterator
from math import e, exp, log2
from typing import Final

import torch
from torch import Tensor

from ddp_metrics.kernels.reference import bad_label_pattern

SCRATCH_SHARE: Final = 16
SCRATCH_FLOOR_BYTES: Final = 64 << 10
CPU_CACHE_BYTES: Final = 4 << 20
LOG2_E: Final = log2(e)
# Beyond a loss of 24, rounding the exponents to float32 would cost more than 5e-6.
LARGEST_EXACT_SUM: Final = exp(24)


def write_token_losses(logits: Tensor, target: Tensor, ignore_index: int | None, losses: Tensor, mask: Tensor) -> None:
    """Fill the contiguous `losses` and `mask`. Only on the CPU does it read a tensor."""
    vocabulary = logits.shape[-1]
    labels = target.long()
    if ignore_index is None:
        mask.fill_(True)
    else:
        torch.ne(labels, ignore_index, out=mask)
    out_of_range = mask & ((labels < 0) | (labels >= vocabulary))
    if logits.is_cpu and out_of_range.any():
        raise ValueError(
            f"`target` holds the label {labels[out_of_range][0].item()}, which is neither in [0, {vocabulary}) nor "
            f"ignore_index={ignore_index}. Logits that are sharded over the vocabulary must be gathered first."
        )

    chosen = logits.gather(-1, labels.clamp(0, vocabulary - 1).unsqueeze(-1)).squeeze(-1)
    # The label's logit is as good a shift as the maximum unless the loss is huge, and spares a pass over the logits.
    # Only the CPU can see without a sync which tokens need a second try.
    shifts = chosen if logits.is_cpu else logits.amax(-1)
    scratch = _scratch_for(logits)
    sums = _sums_of_exps(logits, shifts, mask, scratch)
    if logits.is_cpu and (retry := mask & ~(sums < LARGEST_EXACT_SUM)).any():
        shifts = torch.where(retry, logits.amax(-1), chosen)
        sums = torch.where(retry, _sums_of_exps(logits, shifts, retry, scratch), sums)

    losses.copy_(shifts).sub_(chosen).add_(sums.to(losses.dtype).log_()).masked_fill_(~mask, 0.0)
    integers, bits = bad_label_pattern(losses.dtype)
    losses.view(integers).masked_fill_(out_of_range, bits)


def _scratch_for(logits: Tensor) -> Tensor:
    """Room for a few rows, in float32 or better."""
    dtype, vocabulary = torch.promote_types(logits.dtype, torch.float32), logits.shape[-1]
    budget = max(logits.numel() * logits.element_size() // SCRATCH_SHARE, SCRATCH_FLOOR_BYTES)
    if logits.is_cpu:
        budget = min(budget, CPU_CACHE_BYTES)
    return logits.new_empty(max(1, budget // (vocabulary * dtype.itemsize)), vocabulary, dtype=dtype)


def _sums_of_exps(logits: Tensor, shifts: Tensor, wanted: Tensor, scratch: Tensor) -> Tensor:
    """``exp(logits - shifts).sum(-1)``, at least for the `wanted` tokens."""
    dtype = scratch.dtype
    sums = logits.new_ones(wanted.shape, dtype=dtype)
    for chunk, shift, scored, total in _chunks(len(scratch), logits, shifts.to(dtype), wanted, sums):
        if logits.is_cpu and not scored.any():
            continue
        shifted = scratch[: shift.numel()].view(chunk.shape)
        torch.sub(chunk if chunk.dtype is dtype else shifted.copy_(chunk), shift.unsqueeze(-1), out=shifted)
        # On AMD CPUs, `exp` takes three times as long as this. `log_softmax` is as fast, but its running float32 sum
        # is off by 4e-4 over 256k classes, where `sum` adds pairwise.
        torch.sum(shifted.mul_(LOG2_E).exp2_(), -1, out=total)
    return sums


def _chunks(rows: int, logits: Tensor, *per_token: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of at most `rows` tokens each. Flattening instead would copy a view such as ``logits[:, :-1]``."""
    tensors = (logits, *per_token)
    if per_token[0].numel() <= rows:
        yield tensors
    elif (inner := per_token[0][0].numel()) <= rows:
        yield from zip(*(each.split(rows // inner) for each in tensors), strict=True)
    else:
        for views in zip(*tensors, strict=True):
            yield from _chunks(rows, *views)
