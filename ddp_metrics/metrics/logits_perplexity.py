"""Perplexity straight from logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from ddp_metrics.kernels.dispatch import accumulate
from ddp_metrics.kernels.logits import checked_ignore_index, token_losses
from ddp_metrics.metrics.base import ExactMetric
from ddp_metrics.metrics.options import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class LogitsPerplexity(ExactMetric):
    """Perplexity from logits and labels, in place of `torchmetrics.text.Perplexity`. It makes no copy of the logits.

    >>> import torch
    >>> perplexity = LogitsPerplexity()
    >>> perplexity.update(torch.zeros(1, 3, 50), torch.tensor([[7, 8, -100]]))
    >>> round(perplexity.compute().item(), 6)
    50.0
    """

    higher_is_better = False
    _is_plain_mean = True

    def __init__(self, ignore_index: int | None = -100, **options: Unpack[Options]) -> None:
        self.ignore_index = checked_ignore_index(ignore_index)
        super().__init__(**options)

    def update(self, preds: Tensor, target: Tensor) -> None:
        """Add the tokens of `target`, given logits with one more dimension. Labels are not shifted."""
        self._update(preds, target)

    def _check(self, preds: Tensor, target: Tensor) -> tuple[Any, ...]:
        return token_losses(preds, target, self.ignore_index)

    def _add(self, losses: Tensor, mask: Tensor) -> None:
        accumulate((self._table,), losses, mask, self._skip)

    def _from_mean(self, mean: Tensor) -> Tensor:
        return mean.exp()

    def _settings(self) -> dict[str, Any]:
        return {"ignore_index": self.ignore_index}
