"""The mean entropy of a model's predictions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ddp_metrics.core.built_in import formula_of_mean
from ddp_metrics.core.options import Options
from ddp_metrics.tokens.checks import checked_ignore_index
from ddp_metrics.tokens.metric import TokenMetric, TokenTally

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TokenEntropy(TokenMetric):
    """The mean entropy in nats of the predicted distributions, at the positions that have a label.

    Args:
        ignore_index: The label of positions that do not count, or None.
        options: Those that all built-in metrics take.

    >>> import torch
    >>> entropy = TokenEntropy()
    >>> entropy.update(torch.tensor([[5.0, 5.0, -torch.inf]]), torch.tensor([0]))
    >>> round(entropy.compute().item(), 3)  # log(2)
    0.693
    """

    higher_is_better = None

    def __init__(self, ignore_index: int | None = -100, **options: Unpack[Options]) -> None:
        self.ignore_index = checked_ignore_index(ignore_index)
        super().__init__(**options)
        self.add_state("_tally", TokenTally("entropy"))

    compute = formula_of_mean()
