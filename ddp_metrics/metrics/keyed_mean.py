"""One mean for each key that turns up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ddp_metrics.core.built_in import BuiltInMetric, checked_first, formula
from ddp_metrics.core.options import Options
from ddp_metrics.core.plots import plot_breakdown
from ddp_metrics.inputs import Value
from ddp_metrics.state.keyed import KeyedTally
from ddp_metrics.state.tally import Commit

if TYPE_CHECKING:
    from typing_extensions import Unpack


class KeyedMean(BuiltInMetric):
    """The weighted mean of each entry of a dict, for at most 10,000 keys. A rank or an update may lack some.

    The ranks agree on the keys through the group's store before each reduction, so even `compute_async` waits until
    all have arrived.

    Args:
        options: Those that all metrics take, such as `nonfinite` and `process_group`.

    >>> terms = KeyedMean()
    >>> terms.update({"ce": 1.0, "aux": 0.5})
    >>> terms.update({"ce": 3.0})
    >>> {key: mean.item() for key, mean in terms.compute().items()}
    {'aux': 0.5, 'ce': 2.0}
    """

    if TYPE_CHECKING:
        _tally: KeyedTally

    def __init__(self, **options: Unpack[Options]) -> None:
        if options.get("dist_sync_fn") is not None:
            raise ValueError("KeyedMean agrees on its keys through torch.distributed, so it takes no `dist_sync_fn`.")
        super().__init__(**options)
        self.add_state("_tally", KeyedTally())

    @checked_first
    def update(self, value: Mapping[str, Value], weight: Value | None = None) -> Commit:
        """Add each entry of `value` under its key, all with the same `weight`."""
        return self._tally.prepare(value, weight)

    @formula()
    def compute(self) -> Tensor:
        return self.sum / self.count

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot a bar for each key; or, for a list of results, their history."""
        val = self.compute() if val is None else val
        return super().plot(val, ax) if isinstance(val, Sequence) else plot_breakdown(val, ax, self.name or "mean")
