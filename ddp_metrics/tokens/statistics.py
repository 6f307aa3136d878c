"""Each token's loss, entropy, rank and log-sum-exp, from one pass over the logits."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ddp_metrics.kernels import logits_dispatch
from ddp_metrics.kernels.logit_moments import STATISTICS, Columns
from ddp_metrics.tokens.checks import Tokens, checked_ignore_index, checked_tokens
from ddp_metrics.tokens.sharded import sharded_statistics


class TokenStatistics(NamedTuple):
    """The result of `token_statistics`, each in the target's shape. The numbers are float64, and 0 where ignored.

    Args:
        losses: The cross-entropy in nats.
        mask: False where the label is `ignore_index`.
        entropy: That of the predicted distribution, in nats. A logit of -inf adds nothing to it.
        label_rank: How many classes beat the label. A tie goes to the lower index, as in `argmax`. NaN if a logit is.
        log_partition: The log-sum-exp of the logits, whose square is the z-loss.

    >>> import torch
    >>> found = token_statistics(torch.tensor([[1.0, 3.0, 2.0]]), torch.tensor([2]))
    >>> found.label_rank < 2  # among the top 2
    tensor([True])
    """

    losses: Tensor
    mask: Tensor
    entropy: Tensor
    label_rank: Tensor
    log_partition: Tensor


def token_statistics(logits: Tensor, target: Tensor, ignore_index: int | None = -100) -> TokenStatistics:
    """Each token's loss, entropy, rank and log-sum-exp, from one pass over the logits and with no gradient.

    Labels are not shifted, and views such as ``logits[:, :-1]`` are not copied.

    Args:
        logits: ``[..., vocabulary]``. For a DTensor that is sharded over the vocabulary, the call is a collective.
        target: The labels, ``[...]``. One out of range is a `ValueError` on the CPU, and gives NaN on other devices.
        ignore_index: The label of positions that do not count, or None.

    >>> import torch
    >>> found = token_statistics(torch.zeros(2, 4), torch.tensor([3, -100]))
    >>> found.entropy, found.label_rank
    (tensor([1.3863, 0.0000], dtype=torch.float64), tensor([3., 0.], dtype=torch.float64))
    """
    return TokenStatistics(**read(checked_tokens(logits, target), checked_ignore_index(ignore_index), STATISTICS))


def read(tokens: Tokens, ignore_index: int | None, wanted: Sequence[str]) -> Columns:
    """The `wanted` statistics and the mask, and no work for the others."""
    if tokens.shard is None:
        return logits_dispatch.statistics(tokens.logits, tokens.target, ignore_index, wanted)
    return sharded_statistics(tokens.logits, tokens.target, tokens.shard, ignore_index, wanted)
