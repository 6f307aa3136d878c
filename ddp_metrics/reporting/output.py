"""Where lines go: the logger, or one line on a terminal."""

import logging
import os
import sys
from contextlib import suppress
from typing import Final

from tqdm import tqdm
from tqdm.utils import disp_len

from ddp_metrics.reporting.formatting import SEPARATOR, Line, step_field

_MORE: Final = " ..."
_NARROWEST_BAR: Final = 12

_log = logging.getLogger("ddp_metrics")
if _log.level == logging.NOTSET:
    _log.setLevel(logging.INFO)


# A program may have closed standard error, or put anything in its place. Training must go on all the same.
_BROKEN_STREAM: Final = (AttributeError, OSError, ValueError)


def is_on_a_terminal() -> bool:
    with suppress(*_BROKEN_STREAM):
        return sys.stderr.isatty()
    return False


def log_line(fields: list[str]) -> None:
    line = SEPARATOR.join(fields)
    # Any progress bar steps aside, or the line would be glued to its end.
    with suppress(*_BROKEN_STREAM), tqdm.external_write_mode(sys.stderr, nolock=True):
        # A handler of our own would double each line for a user who sets up logging, and the last resort drops INFO.
        if _log.hasHandlers():
            _log.info("%s", line)
        elif _log.isEnabledFor(logging.INFO):
            sys.stderr.write(f"{line}\n")
            sys.stderr.flush()


class TerminalLine:
    """A tqdm line on standard error. It drops whole fields to fit, since half a number would read as another."""

    def __init__(self, step: int, total: int | None) -> None:
        self._bar = tqdm(desc=step_field(step, total), total=total, bar_format="{desc}", ncols=_width(), nrows=20)

    def show(self, step: int, line: Line) -> None:
        bar, width = self._bar, _width()
        text = _fitted(line, width)
        has_bar = 0 < step <= (bar.total or 0) and width - disp_len(text) >= _NARROWEST_BAR
        bar.ncols, bar.n, bar.bar_format = width, step, "{desc} |{bar}|" if has_bar else "{desc}"
        with suppress(*_BROKEN_STREAM):
            bar.set_description_str(text)

    def close(self) -> None:
        self._bar.close()


def _fitted(line: Line, width: int) -> str:
    leading, parts, speeds = line
    # Every field takes room, so no more than these can fit.
    parts = parts[:width]
    text = SEPARATOR.join([*leading, *parts, *speeds])
    while disp_len(text) > width and (parts or speeds or len(leading) > 1):
        if parts:
            parts = parts[:-1]
        elif speeds:
            speeds = speeds[:-1]
        else:
            leading = leading[:-1][:width]
        text = SEPARATOR.join([*leading, *parts, *speeds]) + _MORE
    return text


def _width() -> int:
    # A terminal that nobody has sized has 0 columns, and an IDE's console may have no size at all.
    columns = 0
    with suppress(*_BROKEN_STREAM):
        columns = os.get_terminal_size(sys.stderr.fileno()).columns
    # Writing into the last column would wrap on some.
    return (columns or 80) - 1
