"""Statistics of logits that are sharded over the vocabulary. The ranks exchange a few numbers for each token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ddp_metrics.kernels.devices import widest_dtype
from ddp_metrics.kernels.logit_moments import Columns, Labels, mask_of, merged, out_of_range, statistics_from
from ddp_metrics.kernels.logits_dispatch import shard_moments
from ddp_metrics.sync.shards import stacked_over_ranks
from ddp_metrics.tokens.checks import Shard


def sharded_statistics(
    logits: Tensor, target: Tensor, shard: Shard, ignore_index: int | None, wanted: Sequence[str]
) -> Columns:
    """A collective of the shard's group. Input is refused only after it, so that all ranks raise and none hangs."""
    width, mask, dtype = logits.shape[-1], mask_of(target, ignore_index), widest_dtype(logits.device)
    column = target.long() - shard.start
    label_logit = own_logit = _logit_or_zero(logits, column).to(dtype)
    if "label_rank" in wanted:
        # Only counting needs the label's logit before the pass.
        label_logit = stacked_over_ranks(own_logit, shard.group).sum(0)
    moments = shard_moments(logits, Labels(column.clamp(0, width), label_logit, mask), wanted)

    vocabulary = torch.full_like(own_logit, shard.vocabulary if width == shard.end - shard.start else -1)
    local = torch.stack([own_logit, target.to(dtype), vocabulary, *moments.values()])
    label_logits, labels, vocabularies, *parts = stacked_over_ranks(local, shard.group).unbind(1)
    is_bad = _disagreeing(labels, vocabularies, shard) | out_of_range(target, shard.vocabulary, ignore_index)
    return statistics_from(merged(dict(zip(moments, parts, strict=True))), label_logits.sum(0), mask, is_bad, wanted)


def _logit_or_zero(logits: Tensor, column: Tensor) -> Tensor:
    if not (width := logits.shape[-1]):
        return logits.new_zeros(column.shape)
    nearest = column.clamp(0, width - 1)
    return torch.where(nearest == column, logits.gather(-1, nearest.unsqueeze(-1)).squeeze(-1), 0.0)


def _disagreeing(labels: Tensor, vocabularies: Tensor, shard: Shard) -> Tensor:
    """The tokens that the ranks do not see alike. As for a label out of range, that is an error on the CPU."""
    has_other_split, has_other_label = (vocabularies != shard.vocabulary).any(0), (labels != labels[0]).any(0)
    if labels.is_cpu and not torch.compiler.is_compiling():
        if has_other_split.any():
            raise ValueError(
                "The shards of the logits are not the parts that `torch.chunk` makes of one vocabulary. For uneven "
                "shards, give `DTensor.from_local` the whole tensor's `shape` and `stride`."
            )
        if has_other_label.any():
            raise ValueError("The ranks that share the vocabulary have different labels. Give all the same `target`.")
    return has_other_split | has_other_label
