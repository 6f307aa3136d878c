"""What torchmetrics' own plots lack."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_utilities.core.imports import RequirementCache
from torch import Tensor, nan, tensor

_MATPLOTLIB = RequirementCache("matplotlib")


def with_literal_legend(plot: tuple[Any, Any]) -> tuple[Any, Any]:
    """The figure and axes, with any name that has dollar signs kept as text rather than parsed as a formula."""
    legend = plot[1].get_legend()
    for text in [] if legend is None else legend.get_texts():
        text.set_parse_math(False)
    return plot


def with_all_keys(val: Any) -> Any:
    """A history of dict results with a gap wherever one lacks a key. Anything else is left as it is."""
    if not isinstance(val, Sequence) or not all(isinstance(each, Mapping) for each in val):
        return val
    gaps = {key: tensor(nan) for each in val for key in each}
    return [{**gaps, **{key: part.cpu() for key, part in each.items()}} for each in val]


def plot_breakdown(result: Tensor | dict[str, Tensor], ax: Any, quantity: str) -> tuple[Any, Any]:
    """Bars for a dict, or a line for a vector, where a legend entry for each part would be unreadable."""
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
