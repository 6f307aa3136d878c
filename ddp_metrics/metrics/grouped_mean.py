"""One mean for each of a fixed set of groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ddp_metrics.core.built_in import BuiltInMetric, checked_first, formula
from ddp_metrics.core.options import Options
from ddp_metrics.core.plots import plot_breakdown
from ddp_metrics.inputs import Value
from ddp_metrics.state.grouped import GroupedTally, checked_groups
from ddp_metrics.state.tally import Commit

if TYPE_CHECKING:
    from typing_extensions import Unpack


class GroupedMean(BuiltInMetric):
    """The weighted mean of each group, for at most 1,048,576 groups. A group with no data is NaN.

    Args:
        groups: The groups' names, or their number.
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    Names give a dict, such as the loss by domain:

    >>> import torch
    >>> by_domain = GroupedMean(["code", "web"])
    >>> by_domain.update(torch.tensor([[1.0, 3.0], [5.0, 7.0]]), group=["code", "web"])
    >>> {name: mean.item() for name, mean in by_domain.compute().items()}
    {'code': 2.0, 'web': 6.0}

    A size gives a tensor, such as the loss by position:

    >>> by_position = GroupedMean(2)
    >>> by_position.update(torch.tensor([[1.0, 3.0], [5.0, 7.0]]), group=torch.arange(2)[None])
    >>> by_position.compute()
    tensor([3., 5.], dtype=torch.float64)
    """

    if TYPE_CHECKING:
        _tally: GroupedTally

    def __init__(self, groups: int | Sequence[str], **options: Unpack[Options]) -> None:
        self.groups = checked_groups(groups)
        super().__init__(**options)
        self.add_state("_tally", GroupedTally(self.groups))

    @checked_first
    def update(self, value: Value, weight: Value | None = None, *, group: int | str | Tensor | Sequence[str]) -> Commit:
        """Add to one group, given by its id or name; or to many, by a name for each sample or ids shaped as a weight.

        An id out of range at a positive weight is a `ValueError` on the CPU, and elsewhere makes every group NaN.
        """
        return self._tally.prepare(value, weight, group)

    @formula()
    def compute(self) -> Tensor:
        return self.sum / self.count

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot a bar for each named group or a line over numbered ones; or, for a list of results, their history."""
        val = self.compute() if val is None else val
        return super().plot(val, ax) if isinstance(val, Sequence) else plot_breakdown(val, ax, self.name or "mean")
