"""What a benchmark returns, and how it is printed."""

import operator
from dataclasses import dataclass, field

from benchmarks.measure import Timing

_COMPARISONS = {"at least": operator.ge, "under": operator.lt, "exactly": operator.eq}


@dataclass
class Target:
    what: str
    found: float
    comparison: str
    bound: float

    @property
    def is_met(self) -> bool:
        return _COMPARISONS[self.comparison](self.found, self.bound)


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
    lines += [
        f"{'met' if each.is_met else 'MISSED'}: {each.what} is {each.found:.3g}, for {each.comparison} {each.bound:g}"
        for each in table.targets
    ]
    return "\n  ".join([f"\n{table.title}", *lines])
