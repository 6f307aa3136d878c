"""The moments of each token's logits on the CPU, where a look at a value costs no sync and the cache sets the pace."""

from collections.abc import Sequence
from itertools import product
from math import exp
from typing import Final

import numpy as np
import torch
from torch import Tensor

from ddp_metrics.kernels.chunked_logits import chunks, count_beating, scratch_for, widened
from ddp_metrics.kernels.logit_moments import LOG2_E, Columns, Labels

CACHE_BYTES_A_THREAD: Final = 2 << 20
# Beyond a loss of 24, rounding the exponents to float32 would cost more than 5e-6.
LARGEST_EXACT_TOTAL: Final = exp(24)
# For rows at least this wide, a few calls for each row cost less than the passes that they spare.
WIDE_ROW: Final = 4096


def moments(logits: Tensor, labels: Labels, names: Sequence[str], *, holds_labels: bool) -> Columns:
    """The moments of these `names`. Those of a token that is not scored mean nothing.

    Args:
        holds_labels: Whether each label's logit is in its row, as it need not be in a shard's.
    """
    buffers = 1 + ("weighted" in names or ("beating" in names and logits.shape[-1] < WIDE_ROW))
    scratch = scratch_for(logits, buffers, most_bytes=CACHE_BYTES_A_THREAD * torch.get_num_threads())
    if not holds_labels or "weighted" in names or "beating" in names:
        return widened(_one_pass(logits, labels, names, scratch, shifts_by_label=False))
    # For the total alone, the label's logit is as good a shift as the maximum unless the loss is huge.
    found = _one_pass(logits, labels, names, scratch, shifts_by_label=True)
    if (retry := labels.is_scored & ~(found["total"] < LARGEST_EXACT_TOTAL)).any():
        again = _one_pass(logits, labels._replace(is_scored=retry), names, scratch, shifts_by_label=False)
        found = {name: torch.where(retry, again[name], found[name]) for name in names}
    return widened(found)


def _one_pass(
    logits: Tensor, labels: Labels, names: Sequence[str], scratch: Tensor, *, shifts_by_label: bool
) -> Columns:
    """Each chunk comes from memory once, and all further work finds it in the cache."""
    label_logits = labels.logit.to(scratch.dtype)
    found = {name: torch.ones_like(label_logits) for name in names}
    if shifts_by_label:
        found["shift"] = label_logits
    per_token = [labels.is_scored, *found.values(), *([labels.column, label_logits] if "beating" in names else [])]
    # A Python number would be made a tensor again for each chunk.
    log2_e, may_skip, shape = scratch.new_full((), LOG2_E), not labels.is_scored.all(), None
    for chunk, is_scored, *rest in chunks(scratch.shape[1], logits, *(tensor.unsqueeze(-1) for tensor in per_token)):
        if may_skip and not is_scored.any():
            continue
        out = dict(zip(names, rest, strict=False))
        if chunk.shape != shape:
            shape = chunk.shape
            work, spare = (scratch[at, : is_scored.numel()].view(shape) for at in (0, -1))
        is_narrow = shape[-1] < WIDE_ROW
        if "beating" in out and is_narrow:
            count_beating(chunk, rest[-2], rest[-1], work, spare, out["beating"])
        values = chunk if chunk.dtype is work.dtype else work.copy_(chunk)
        if not shifts_by_label:
            torch.amax(values, -1, keepdim=True, out=out["shift"])
        if "beating" in out and not is_narrow:
            _count_row_by_row(values, rest[-2], rest[-1], out["beating"])
        if "total" in out:
            # On AMD CPUs, `exp` takes three times as long as this. `log_softmax` is as fast, but its running float32
            # sum is off by 4e-4 over 256k classes, where `sum` adds pairwise.
            torch.exp2(torch.sub(values, out["shift"], out=work).mul_(log2_e), out=spare)
            torch.sum(spare, -1, keepdim=True, out=out["total"])
        if "weighted" in out:
            # A logit of -inf makes 0 * -inf here. A NaN that matters is in the total too.
            torch.nansum(work.mul_(spare), -1, keepdim=True, out=out["weighted"])
    return found


def _count_row_by_row(values: Tensor, columns: Tensor, label_logits: Tensor, out: Tensor) -> None:
    """One comparison for each logit, into bools. torch has no fast kernel for that, nor for counting them."""
    rows, counts = values.numpy(), out.numpy()
    tokens = product(*map(range, rows.shape[:-1]))
    for token, column, logit in zip(tokens, columns.numpy().flat, label_logits.numpy().flat, strict=True):
        row = rows[token]
        counts[token] = np.count_nonzero(row[:column] >= logit) + np.count_nonzero(row[column:] > logit)
