"""The moments of each token's logits in plain torch, a few rows at a time through reused buffers, with no sync."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Final

import torch
from torch import Tensor

from ddp_metrics.kernels.devices import widest_dtype
from ddp_metrics.kernels.logit_moments import LOG2_E, Columns, Labels

SCRATCH_SHARE: Final = 16
SCRATCH_FLOOR_BYTES: Final = 64 << 10
LARGEST_FLOAT32_COUNT: Final = 2**24
# Two to this power is 0 in any float. It stands in for -inf, which would make that 0 a NaN in a product.
LOWEST_EXPONENT: Final = -1100.0


def moments(logits: Tensor, labels: Labels, names: Sequence[str]) -> Columns:
    """The moments of these `names`. Those of a token that is not scored mean nothing."""
    scratch = scratch_for(logits, buffers=1 + ("weighted" in names or "beating" in names))
    found = {name: scratch.new_empty(labels.column.shape) for name in names}
    per_token = [tensor.unsqueeze(-1) for tensor in (labels.column, labels.logit.to(scratch.dtype), *found.values())]
    for chunk, column, label_logit, *results in chunks(scratch.shape[1], logits, *per_token):
        out = dict(zip(names, results, strict=True))
        work, spare = (scratch[at, : column.numel()].view(chunk.shape) for at in (0, -1))
        shift = out["shift"].copy_(chunk.amax(-1, keepdim=True))
        if "beating" in out:
            count_beating(chunk, column, label_logit, work, spare, out["beating"])
        if "total" in out:
            torch.sub(chunk if chunk.dtype is work.dtype else work.copy_(chunk), shift, out=work).mul_(LOG2_E)
            torch.sum(torch.exp2(work, out=spare), -1, keepdim=True, out=out["total"])
        if "weighted" in out:
            torch.sum(work.clamp_(min=LOWEST_EXPONENT).mul_(spare), -1, keepdim=True, out=out["weighted"])
    return widened(found)


def count_beating(chunk: Tensor, column: Tensor, label_logit: Tensor, work: Tensor, spare: Tensor, out: Tensor) -> None:
    """Count in floats, since a sum of bools would first copy them to 64 bits. It overwrites `work` and `spare`."""
    classes = torch.arange(chunk.shape[-1], out=spare.view(-1)[: chunk.shape[-1]])
    wins_ties = torch.lt(classes, column.to(work.dtype), out=work)
    wins_ties.mul_(spare.copy_(chunk).eq_(label_logit))
    torch.sum(wins_ties.add_(spare.copy_(chunk).gt_(label_logit)), -1, keepdim=True, out=out)


def widened(found: Columns) -> Columns:
    """Moments in the device's widest float, from those whose exponents were to base 2."""
    wide = {name: moment.to(widest_dtype(moment.device)) for name, moment in found.items()}
    if "weighted" in wide:
        wide["weighted"] /= LOG2_E
    return wide


def scratch_for(logits: Tensor, buffers: int, most_bytes: float = inf) -> Tensor:
    """Room for a few rows in each of some buffers, as ``[buffers, rows, vocabulary]``."""
    vocabulary = logits.shape[-1]
    needs_float64 = logits.dtype is torch.float64 or vocabulary > LARGEST_FLOAT32_COUNT
    dtype = widest_dtype(logits.device) if needs_float64 else torch.float32
    budget = min(max(logits.numel() * logits.element_size() // SCRATCH_SHARE, SCRATCH_FLOOR_BYTES), most_bytes)
    rows = max(1, int(budget) // (buffers * vocabulary * dtype.itemsize))
    return logits.new_empty(buffers, rows, vocabulary, dtype=dtype)


def chunks(rows: int, logits: Tensor, *per_token: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of at most `rows` tokens each. Flattening instead would copy a view such as ``logits[:, :-1]``."""
    tensors = (logits, *per_token)
    if per_token[0].numel() <= rows:
        yield tensors
    elif (inner := per_token[0][0].numel()) <= rows:
        yield from zip(*(tensor.split(rows // inner) for tensor in tensors), strict=True)
    else:
        for views in zip(*tensors, strict=True):
            yield from chunks(rows, *views)
