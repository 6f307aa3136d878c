"""What torchmetrics' own plots lack."""

from collections.abc import Mapping, Sequence
from math import isfinite
from typing import Any, TypeAlias

from lightning_utilities.core.imports import RequirementCache
from torch import Tensor, nan, tensor

from ddp_metrics.inputs import describe

_MATPLOTLIB = RequirementCache("matplotlib")

Results: TypeAlias = Mapping[str, Any] | Sequence[Mapping[str, Any]]
"""One dict result, or a history of them."""


def with_literal_legend(plot: tuple[Any, Any]) -> tuple[Any, Any]:
    """The figure and axes, with any name that has dollar signs kept as text rather than parsed as a formula."""
    legend = plot[1].get_legend()
    for text in [] if legend is None else legend.get_texts():
        text.set_parse_math(False)
    return plot


def with_all_keys(val: Any) -> Any:
    """A history of dict results with a gap wherever one lacks a key. Anything else is left as it is."""
    if not isinstance(val, Sequence) or not all(isinstance(result, Mapping) for result in val):
        return val
    gaps = {key: tensor(nan) for result in val for key in result}
    return [{**gaps, **{key: part.cpu() for key, part in result.items()}} for result in val]


def plot_breakdown(result: Tensor | dict[str, Tensor], ax: Any, quantity: str) -> tuple[Any, Any]:
    """Bars for a dict, or a line for a vector, where a legend entry for each part would be unreadable."""
    ax = _axes(ax)
    # `parse_math=False` keeps a name with dollar signs as text.
    if isinstance(result, dict):
        bars = ax.barh(range(len(result)), [value.item() for value in result.values()])
        ax.bar_label(bars, fmt="%.4g", padding=3)
        ax.set_yticks(range(len(result)), list(result), parse_math=False)
        ax.set_ylim(max(len(result), 1) - 0.5, -0.5)
        ax.margins(x=0.15)
        ax.set_xlabel(quantity, parse_math=False)
    else:
        ax.plot(result.tolist(), marker="." if len(result) <= 128 else None)
        ax.locator_params(axis="x", integer=True)
        ax.grid(alpha=0.3)
        ax.set_xlabel("group")
        ax.set_ylabel(quantity, parse_math=False)
    return ax.figure, ax


def plot_interval(results: Results, ax: Any, quantity: str) -> tuple[Any, Any]:
    """A line for the mean, in a band from "low" to "high"."""
    ax, steps, columns = _history(results, ax, quantity, ("low", "mean", "high"))
    (line,) = ax.plot(steps, columns["mean"], marker=_marker(results))
    ax.fill_between(steps, columns["low"], columns["high"], color=line.get_color(), alpha=0.25, linewidth=0)
    return ax.figure, ax


def plot_quantiles(results: Results, ax: Any, quantity: str, names: Sequence[str]) -> tuple[Any, Any]:
    """A line for each name."""
    ax, steps, columns = _history(results, ax, quantity, names)
    for name, column in columns.items():
        ax.plot(steps, column, marker=_marker(results), label=name)
    ax.legend()
    return ax.figure, ax


def plot_rank_spread(results: Results, ax: Any, quantity: str) -> tuple[Any, Any]:
    """Lines for "low" and "high" with a band between, and beside each the rank that is furthest out."""
    ax, steps, columns = _history(results, ax, quantity, ("low", "high", "low_rank", "high_rank"))
    for end, extreme, offset in [("low", min, -12), ("high", max, 5)]:
        ax.plot(steps, columns[end], marker=_marker(results), label=end)
        if finite := [at for at, value in enumerate(columns[end]) if isfinite(value)]:
            at = extreme(finite, key=columns[end].__getitem__)
            text, point = f"rank {columns[f'{end}_rank'][at]:.0f}", (steps[at], columns[end][at])
            ax.annotate(text, point, (0, offset), textcoords="offset points", ha="center")
    ax.fill_between(steps, columns["low"], columns["high"], color="gray", alpha=0.15, linewidth=0)
    ax.margins(x=0.08, y=0.15)
    ax.legend()
    return ax.figure, ax


def _history(
    results: Results, ax: Any, quantity: str, names: Sequence[str]
) -> tuple[Any, list[int], dict[str, list[float]]]:
    """Labelled axes, the steps, and each name's numbers. One result spans the width, so that it shows as lines do."""
    history = [results] * 2 if isinstance(results, Mapping) else results
    if not isinstance(history, Sequence) or not all(
        isinstance(result, Mapping) and result.keys() >= {*names} for result in history
    ):
        raise ValueError(
            f"`val` must be a dict with the keys {list(names)}, or a list of them, got {describe(results)}."
        )
    ax = _axes(ax)
    ax.set_ylabel(quantity, parse_math=False)
    ax.grid(alpha=0.3)
    if isinstance(results, Mapping):
        ax.set_xticks([])
    else:
        ax.set_xlabel("step")
        ax.locator_params(axis="x", integer=True)
    return ax, list(range(len(history))), {name: [float(result[name]) for result in history] for name in names}


def _marker(results: Results) -> str | None:
    return "." if not isinstance(results, Mapping) and len(results) <= 32 else None


def _axes(ax: Any) -> Any:
    if not _MATPLOTLIB:
        raise ModuleNotFoundError("Plotting needs matplotlib: `pip install matplotlib`.")
    from matplotlib import pyplot

    return pyplot.subplots(layout="constrained")[1] if ax is None else ax
