"""A Reporter that does all its work, but keeps its lines out of the tables."""

from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from typing import Any

from ddp_metrics import Reporter


@contextmanager
def quiet_reporter(metrics: Any, **options: Any) -> Iterator[Reporter]:
    with redirect_stderr(StringIO()), Reporter(metrics, **options) as reporter:
        yield reporter
