"""One panel of bars for each table."""

from pathlib import Path
from textwrap import fill

from matplotlib.figure import Figure

from benchmarks.measure import OURS
from benchmarks.results import Table, duration


def save_plot(tables: list[Table], caption: str, path: Path) -> None:
    rows = -(-len(tables) // 2)
    figure = Figure(figsize=(14, 0.8 + 2.1 * rows), layout="constrained")
    figure.suptitle(fill(caption, 150), fontsize=10, parse_math=False)
    for position, table in enumerate(tables, 1):
        ax, timings = figure.add_subplot(rows, 2, position), table.timings.values()
        medians = [each.median for each in timings]
        spread = [[each.median - each.low for each in timings], [each.high - each.median for each in timings]]
        colours = ["#1b6ca8" if name.startswith(OURS) else "#b0b0b0" for name in table.timings]
        bars = ax.barh(list(table.timings), medians, xerr=spread, color=colours)
        ax.bar_label(bars, list(map(duration, medians)), padding=4, fontsize=9)
        ax.set_title(fill(table.title, 70), fontsize=10, loc="left")
        ax.set_ylim(max(len(medians), 4) - 0.4, -0.6)
        ax.margins(x=0.2)
        ax.set_xticks([])
        ax.tick_params(labelsize=9)
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
