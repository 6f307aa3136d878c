"""Turns a report into the fields of a line."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Final, NamedTuple

from tqdm import tqdm

from ddp_metrics.reporting.readings import Reading
from ddp_metrics.reporting.report import Report
from ddp_metrics.reporting.wildcards import matching

SEPARATOR: Final = " | "
# No one reads a line with all of a large confusion matrix. The writer and `on_report` still get every value.
MOST_FIELDS: Final = 10_000


def as_text(name: str) -> str:
    """A user's name, quoted and escaped if it could break a line or pass for several fields."""
    return name if name.isprintable() and SEPARATOR.strip() not in name else repr(name)


def value_fields(values: Mapping[str, float]) -> list[str]:
    return [f"{as_text(name)} {_number(value)}" for name, value in values.items()]


def step_field(step: int, total: int | None) -> str:
    return f"step {step}" if total is None else f"step {step}/{total}"


class Line(NamedTuple):
    """The fields of a line, in their order. A narrow terminal drops the `parts` first, and then the last."""

    leading: list[str]
    parts: list[str]
    speeds: list[str]

    @property
    def fields(self) -> list[str]:
        return [*self.leading, *self.parts, *self.speeds]


def line_of(report: Report, reading: Reading, total: int | None, show: Sequence[str] | None) -> Line:
    values = reading.with_data
    names = list(islice(values, MOST_FIELDS)) if show is None else matching(values, show)[:MOST_FIELDS]
    scalars = [name for name in values if name in reading.scalar_names] if show is None else names
    parts = value_fields({name: values[name] for name in names if show is None and name not in reading.scalar_names})
    is_cut = len(names) == MOST_FIELDS < len(values)
    leading = [step_field(report.step, total), *value_fields({name: values[name] for name in scalars})]
    return Line(leading, parts + ["..."] * is_cut, _speed_fields(report, total))


def _speed_fields(report: Report, total: int | None) -> list[str]:
    fields = []
    if pace := report.steps_per_second:
        fields.append(f"{tqdm.format_sizeof(pace)} steps/s" if pace >= 1 else f"{1 / pace:.1f} s/step")
    if report.tokens_per_second is not None:
        fields.append(f"{tqdm.format_sizeof(report.tokens_per_second)} tokens/s")
    if report.mfu is not None:
        fields.append(f"{report.mfu:.1%} MFU")
    if pace and total is not None and report.step <= total:
        fields.append(f"{tqdm.format_interval((total - report.step) / pace)} left")
    return fields


def _number(value: float) -> str:
    # Counts keep all their digits.
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"
