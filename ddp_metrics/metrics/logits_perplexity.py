"""Perplexity straight from logits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ddp_metrics.core.built_in import BuiltInMetric, checked_first, formula
from ddp_metrics.core.options import Options
from ddp_metrics.state.bundle import Bundle
from ddp_metrics.state.tally import Commit, Tally
from ddp_metrics.tokens.losses import checked_ignore_index, token_losses

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LogitsPerplexity(BuiltInMetric):
    """Perplexity from logits and labels, in place of `torchmetrics.text.Perplexity`. It makes no copy of the logits.

    >>> perplexity = LogitsPerplexity()
    >>> perplexity.update(torch.zeros(1, 3, 50), torch.tensor([[7, 8, -100]]))
    >>> round(perplexity.compute().item(), 6)
    50.0
    """

    higher_is_better = False

    if TYPE_CHECKING:
        _tally: Tally

    def __init__(self, ignore_index: int | None = -100, **options: Unpack[Options]) -> None:
        self.ignore_index = checked_ignore_index(ignore_index)
        super().__init__(**options)
        self.add_state("_tally", Tally())

    @checked_first
    def update(self, preds: Tensor, target: Tensor) -> Commit:
        """Add the tokens of `target`, given logits with one more dimension. Labels are not shifted."""
        return Bundle([self._tally]).prepare(*token_losses(preds, target, self.ignore_index))

    @formula(of_mean=torch.exp)
    def compute(self) -> Tensor:
        return (self.sum[0] / self.count[0]).exp()
