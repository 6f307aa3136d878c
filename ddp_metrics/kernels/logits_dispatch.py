"""Sends a pass over logits to the Triton kernel, the CPU path or plain torch."""

from collections.abc import Sequence
from typing import Final

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.kernels import chunked_logits, cpu_logits, paths
from ddp_metrics.kernels.logit_moments import (
    STATISTICS,
    Columns,
    Labels,
    empty_columns,
    mask_of,
    moments_for,
    out_of_range,
    statistics_from,
)
from ddp_metrics.kernels.paths import LOGITS

KERNEL_DTYPES: Final = (torch.float16, torch.bfloat16, torch.float32)


def statistics(logits: Tensor, target: Tensor, ignore_index: int | None, wanted: Sequence[str]) -> Columns:
    """The `wanted` statistics of checked input, and the mask."""
    if not is_compiling():
        return _statistics(logits, target, ignore_index, wanted)
    flags = [name in wanted for name in STATISTICS]
    return dict(zip([*_named(flags), "mask"], _statistics_op(logits, target, ignore_index, flags), strict=True))


def shard_moments(logits: Tensor, labels: Labels, wanted: Sequence[str]) -> Columns:
    """The moments behind the `wanted` statistics, for a part of the vocabulary that need not hold the label."""
    if not is_compiling():
        return _shard_moments(logits, labels, moments_for(wanted))
    flags = [name in wanted for name in STATISTICS]
    return dict(zip(moments_for(wanted), _shard_moments_op(logits, *labels, flags), strict=True))


def _statistics(logits: Tensor, target: Tensor, ignore_index: int | None, wanted: Sequence[str]) -> Columns:
    if not target.numel():
        return empty_columns([*wanted, "mask"], target)
    if (found := _by_kernel(logits, target, ignore_index, None, [*wanted, "mask"])) is not None:
        return found
    vocabulary, mask = logits.shape[-1], mask_of(target, ignore_index)
    is_bad = out_of_range(target, vocabulary, ignore_index)
    column = target.long().clamp(0, vocabulary - 1)
    labels = Labels(column, logits.gather(-1, column.unsqueeze(-1)).squeeze(-1), mask)
    moments = _moments_in_torch(logits, labels, moments_for(wanted), holds_labels=True)
    return statistics_from(moments, labels.logit, mask, is_bad, wanted)


def _shard_moments(logits: Tensor, labels: Labels, names: Sequence[str]) -> Columns:
    if not logits.numel():
        found = empty_columns(names, labels.column)
        return {name: moment.fill_(-torch.inf if name == "shift" else 0.0) for name, moment in found.items()}
    columns = torch.where(labels.is_scored, labels.column, -1)
    by_kernel = _by_kernel(logits, columns, -1, labels.logit.contiguous(), names)
    return _moments_in_torch(logits, labels, names, holds_labels=False) if by_kernel is None else by_kernel


def _moments_in_torch(logits: Tensor, labels: Labels, names: Sequence[str], *, holds_labels: bool) -> Columns:
    if logits.is_cpu and paths.has_cpu_path and type(logits) is Tensor:
        return cpu_logits.moments(logits, labels, names, holds_labels=holds_labels)
    return chunked_logits.moments(logits, labels, names)


def _by_kernel(
    logits: Tensor, target: Tensor, ignore_index: int | None, label_logits: Tensor | None, names: Sequence[str]
) -> Columns | None:
    fits = logits.dtype in KERNEL_DTYPES and type(logits) is Tensor and type(target) is Tensor and not logits.is_neg()
    if not fits or LOGITS.on(logits.device) is None:
        return None
    found = empty_columns(names, target)
    return found if LOGITS.launch("write_columns", logits, target, ignore_index, label_logits, found) else None


def _named(flags: Sequence[bool]) -> list[str]:
    return [name for name, is_wanted in zip(STATISTICS, flags, strict=True) if is_wanted]


# To the compiler a pass is one opaque operator. Its results are promised to be contiguous.
@torch.library.custom_op("ddp_metrics::token_statistics", mutates_args=())
def _statistics_op(logits: Tensor, target: Tensor, ignore_index: int | None, flags: list[bool]) -> list[Tensor]:
    found = _statistics(logits, target, ignore_index, _named(flags))
    return [found[name].contiguous() for name in (*_named(flags), "mask")]


@torch.library.custom_op("ddp_metrics::shard_moments", mutates_args=())
def _shard_moments_op(
    logits: Tensor, column: Tensor, label_logit: Tensor, is_scored: Tensor, flags: list[bool]
) -> list[Tensor]:
    names = moments_for(_named(flags))
    found = _shard_moments(logits, Labels(column, label_logit, is_scored), names)
    return [found[name].contiguous() for name in names]


_statistics_op.register_fake(lambda _, target, __, flags: [*empty_columns([*_named(flags), "mask"], target).values()])
_shard_moments_op.register_fake(
    lambda _, column, __, ___, flags: [*empty_columns(moments_for(_named(flags)), column).values()]
)
