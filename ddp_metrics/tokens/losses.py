"""Each token's loss from logits, and nothing else."""

from torch import Tensor

from ddp_metrics.tokens.checks import checked_ignore_index, checked_tokens
from ddp_metrics.tokens.statistics import read


def token_losses(logits: Tensor, target: Tensor, ignore_index: int | None = -100) -> tuple[Tensor, Tensor]:
    """The cross-entropy of each token in nats, and a mask that is False where the label is `ignore_index`.

    Both results have the target's shape and no gradient; the losses are float64, and 0 where ignored. Labels are not
    shifted, and views such as ``logits[:, :-1]`` are not copied.

    Args:
        logits: ``[..., vocabulary]``. For a DTensor that is sharded over the vocabulary, the call is a collective.
        target: The labels, ``[...]``. One out of range is a `ValueError` on the CPU, and a NaN loss on other devices.
        ignore_index: The label of positions that do not count, or None.

    >>> import torch
    >>> token_losses(torch.zeros(2, 4), torch.tensor([3, -100]))
    (tensor([1.3863, 0.0000], dtype=torch.float64), tensor([ True, False]))
    """
    found = read(checked_tokens(logits, target), checked_ignore_index(ignore_index), ("losses",))
    return found["losses"], found["mask"]
