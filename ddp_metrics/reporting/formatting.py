"""Turns a report into the fields of a line."""

from collections.abc import Mapping
from typing import Final

from tqdm import tqdm

from ddp_metrics.reporting.report import Report

SEPARATOR: Final = " | "


def as_text(name: str) -> str:
    """A user's name, quoted and escaped if it could break a line or pass for several fields."""
    return name if name.isprintable() and SEPARATOR.strip() not in name else repr(name)


def value_fields(values: Mapping[str, float]) -> list[str]:
    return [f"{as_text(name)} {_number(value)}" for name, value in values.items()]


def step_field(step: int, total: int | None) -> str:
    return f"step {step}" if total is None else f"step {step}/{total}"


def progress_fields(report: Report, total: int | None) -> list[str]:
    """In order of importance, since a narrow terminal drops the last."""
    fields = [step_field(report.step, total), *value_fields(report.values)]
    if pace := report.steps_per_second:
        fields.append(f"{tqdm.format_sizeof(pace)} steps/s" if pace >= 1 else f"{1 / pace:.1f} s/step")
    if report.tokens_per_second is not None:
        fields.append(f"{tqdm.format_sizeof(report.tokens_per_second)} tokens/s")
    if pace and total is not None and report.step <= total:
        fields.append(f"{tqdm.format_interval((total - report.step) / pace)} left")
    return fields


def _number(value: float) -> str:
    # Counts keep all their digits.
    return f"{value:.0f}" if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"
