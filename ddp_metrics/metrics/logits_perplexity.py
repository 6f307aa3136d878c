"""Perplexity straight from logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from ddp_metrics.core.built_in import formula_of_mean
from ddp_metrics.core.options import Options
from ddp_metrics.tokens.checks import checked_ignore_index
from ddp_metrics.tokens.metric import TokenMetric, TokenTally

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LogitsPerplexity(TokenMetric):
    """Perplexity from logits and labels, in place of `torchmetrics.text.Perplexity`. It makes no copy of the logits.

    Args:
        ignore_index: The label of positions that do not count, or None.
        options: Those that all built-in metrics take.

    >>> perplexity = LogitsPerplexity()
    >>> perplexity.update(torch.zeros(1, 3, 50), torch.tensor([[7, 8, -100]]))
    >>> round(perplexity.compute().item(), 6)
    50.0
    """

    higher_is_better = False

    def __init__(self, ignore_index: int | None = -100, **options: Unpack[Options]) -> None:
        self.ignore_index = checked_ignore_index(ignore_index)
        super().__init__(**options)
        self.add_state("_tally", TokenTally("losses"))

    compute = formula_of_mean(torch.exp)
