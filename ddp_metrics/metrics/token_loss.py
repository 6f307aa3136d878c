"""The mean cross-entropy, straight from logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ddp_metrics.core.built_in import formula_of_mean
from ddp_metrics.core.options import Options
from ddp_metrics.tokens.checks import checked_ignore_index
from ddp_metrics.tokens.metric import TokenMetric, TokenTally

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TokenLoss(TokenMetric):
    """The mean cross-entropy in nats, from logits and labels.

    Args:
        ignore_index: The label of positions that do not count, or None.
        options: Those that all built-in metrics take.

    >>> import torch
    >>> loss = TokenLoss()
    >>> loss.update(torch.zeros(1, 3, 50), torch.tensor([[7, 8, -100]]))
    >>> round(loss.compute().item(), 3)  # log(50)
    3.912
    """

    higher_is_better = False

    def __init__(self, ignore_index: int | None = -100, **options: Unpack[Options]) -> None:
        self.ignore_index = checked_ignore_index(ignore_index)
        super().__init__(**options)
        self.add_state("_tally", TokenTally("losses"))

    compute = formula_of_mean()
