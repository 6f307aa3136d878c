"""How often the label is among a model's best guesses."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ddp_metrics.core.built_in import formula_of_mean
from ddp_metrics.core.options import Options
from ddp_metrics.inputs import whole_number
from ddp_metrics.tokens.checks import checked_ignore_index
from ddp_metrics.tokens.metric import HitTally, TokenMetric

if TYPE_CHECKING:
    from typing_extensions import Unpack


class TokenAccuracy(TokenMetric):
    """The share of labels that fewer than `top_k` classes beat. A tie goes to the lower index, and NaN logits give NaN.

    Args:
        top_k: How many guesses count.
        ignore_index: The label of positions that do not count, or None.
        options: Those that all built-in metrics take.

    >>> import torch
    >>> accuracy = TokenAccuracy(top_k=2)
    >>> accuracy.update(torch.tensor([[1.0, 3.0, 2.0], [1.0, 3.0, 2.0]]), torch.tensor([2, 0]))
    >>> accuracy.compute().item()
    0.5
    """

    higher_is_better = True

    def __init__(self, top_k: int = 1, ignore_index: int | None = -100, **options: Unpack[Options]) -> None:
        self.top_k = whole_number(top_k, "top_k", least=1, most=2**63 - 1)
        self.ignore_index = checked_ignore_index(ignore_index)
        super().__init__(**options)
        self.add_state("_tally", HitTally(self.top_k))

    compute = formula_of_mean()
