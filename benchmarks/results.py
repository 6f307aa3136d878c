"""What a benchmark returns, and how it is printed."""

import operator
from dataclasses import dataclass, field

from benchmarks.measure import Timing

_COMPARISONS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt, "exactly": operator.eq}


@dataclass
class Target:
    what: str
    found: float
    comparison: str
    bound: float
    goal: float | None = None
    """A harder bound, which is shown and recorded but which `--check` does not demand."""

    @property
    def is_met(self) -> bool:
        return _COMPARISONS[self.comparison](self.found, self.bound)

    def __str__(self) -> str:
        verdict = "met" if self.is_met else "MISSED"
        line = f"{verdict}: {self.what} is {self.found:.3g}, for {self.comparison} {self.bound:g}"
        if self.goal is None:
            return line
        is_reached = _COMPARISONS[self.comparison](self.found, self.goal)
        return f"{line}; the goal of {self.goal:g} is {'reached' if is_reached else 'not reached'}"


@dataclass
class Table:
    title: str
    timings: dict[str, Timing]
    columns: dict[str, dict[str, float]] = field(default_factory=dict)
    """Further figures, by heading and then by contender."""
    targets: list[Target] = field(default_factory=list)


def duration(seconds: float) -> str:
    unit, scale = next((each for each in [("s", 1), ("ms", 1e-3), ("us", 1e-6)] if seconds >= each[1]), ("ns", 1e-9))
    return f"{seconds / scale:.4g} {unit}"


def render(table: Table, *, with_host: bool) -> str:
    rows = [["", "median", "quartiles", *["host"] * with_host, *table.columns]]
    for name, timing in table.timings.items():
        times = [duration(timing.median), f"{duration(timing.low)} to {duration(timing.high)}"]
        figures = [f"{column[name]:.4g}" if name in column else "" for column in table.columns.values()]
        rows.append([name, *times, *[duration(timing.host)] * with_host, *figures])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in rows]
    return "\n  ".join([f"\n{table.title}", *lines, *map(str, table.targets)])
