"""Plots for results with many parts, where torchmetrics' one marker and legend entry for each would be unreadable."""

from typing import Any

from lightning_utilities.core.imports import RequirementCache
from torch import Tensor

_MATPLOTLIB = RequirementCache("matplotlib")


def plot_breakdown(result: Tensor | dict[str, Tensor], ax: Any, quantity: str) -> tuple[Any, Any]:
    """Bars for a dict, or a line for a vector. Returns the figure and the axes."""
    if not _MATPLOTLIB:
        raise ModuleNotFoundError("Plotting needs matplotlib: `pip install matplotlib`.")
    from matplotlib import pyplot, ticker

    if ax is None:
        ax = pyplot.subplots(layout="constrained")[1]
    # `parse_math=False` keeps a name with dollar signs as text.
    if isinstance(result, dict):
        bars = ax.barh(range(len(result)), [each.item() for each in result.values()])
        ax.bar_label(bars, fmt="%.4g", padding=3)
        ax.set_yticks(range(len(result)), list(result), parse_math=False)
        ax.set_ylim(max(len(result), 1) - 0.5, -0.5)
        ax.margins(x=0.12)
        ax.set_xlabel(quantity, parse_math=False)
    else:
        ax.plot(result.tolist(), marker="." if len(result) <= 128 else None)
        ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        ax.grid(alpha=0.3)
        ax.set_xlabel("group")
        ax.set_ylabel(quantity, parse_math=False)
    return ax.figure, ax
