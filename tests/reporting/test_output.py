import io
import logging
import os
import re
import struct
import sys
from contextlib import suppress

import pytest
from tqdm import tqdm

from ddp_metrics import MeanLoss, Report, Reporter
from ddp_metrics.reporting import output
from ddp_metrics.reporting.formatting import Line, line_of
from ddp_metrics.reporting.readings import Reading
from tests.support.watch import log_lines


def run(name="loss"):
    loss = MeanLoss(name=name)
    with Reporter(loss, every=2, total=4, tokens=name) as reporter:
        for step in range(4):
            loss.update(step / 3, 1000)
            reporter.step()


def progress_fields(report, total):
    values = report.values
    return line_of(report, Reading(values, values, set(values), True, True, {}, {}), total, None).fields


def test_the_fields_of_a_line():
    values = {"loss": 2.3456789, "tokens": 123456789.0, "idle": float("nan")}
    report = Report(step=50, values=values, is_main=True, steps_per_second=2.5, tokens_per_second=45600)
    fields = ["step 50/250", "loss 2.34568", "tokens 123456789", "idle nan", "2.50 steps/s", "45.6k tokens/s"]
    assert progress_fields(report, 250) == [*fields, "01:20 left"]
    assert progress_fields(Report(step=1, values={}, is_main=True, steps_per_second=0.1), None) == [
        "step 1",
        "10.0 s/step",
    ]


@pytest.mark.parametrize("own_logging", [False, True])
def test_lines_show_once_and_the_root_logger_is_left_alone(capsys, monkeypatch, own_logging):
    monkeypatch.setattr(logging.root, "handlers", [])
    if own_logging:
        logging.basicConfig(format="%(message)s")
    before = list(logging.root.handlers), logging.root.level
    run()
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(" | ")[:2] for line in lines] == [["step 2/4", "loss 0.166667"], ["step 4/4", "loss 0.833333"]]
    assert all(line.isprintable() and line.endswith(" left") for line in lines)
    assert (logging.root.handlers, logging.root.level) == before


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("100% {0} %s {bar} é", "100% {0} %s {bar} é"),
        ("a\nstep 9/9", r"'a\nstep 9/9'"),
        ("\x1b[2J\r\u2028\u202e", r"'\x1b[2J\r\u2028\u202e'"),
        ("a 1 | b", "'a 1 | b'"),
    ],
)
def test_a_name_is_text(name, shown):
    with log_lines() as lines:
        run(name)
    assert lines[0].startswith(f"step 2/4 | {shown} 0.166667 | ")


def on_a_terminal(monkeypatch, columns, name="loss"):
    """The successive states of the line that a real pseudo-terminal receives."""
    fcntl, termios = pytest.importorskip("fcntl"), pytest.importorskip("termios")
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24 if columns else 0, columns, 0, 0))
    with open(theirs, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch, log_lines() as lines:
        patch.setattr(sys, "stderr", terminal)
        run(name)
    received = b""
    with open(ours, "rb", buffering=0) as screen, suppress(OSError):
        while chunk := screen.read(4096):
            received += chunk
    assert (lines, received.count(b"\n"), received.endswith(b"\n")) == ([], 1, True)
    return [state.rstrip() for state in received.decode().strip().split("\r")]


def test_a_wide_terminal_shows_one_line_that_updates_in_place(monkeypatch):
    states = on_a_terminal(monkeypatch, 120, "{bar}%\n")
    assert states[0] == "step 0/4"
    assert states[1].startswith(r"step 2/4 | '{bar}%\n' 0.166667 | ")
    assert re.fullmatch(r"step 4/4 \| .* 0.833333 \| \S+ steps/s \| \S+ tokens/s \| 00:00 left \|█+\|", states[-1])
    assert max(map(len, states)) == 119


@pytest.mark.parametrize(("columns", "last"), [(32, "step 4/4 | loss 0.833333 ..."), (20, "step 4/4 ...")])
def test_a_narrow_terminal_drops_whole_fields(monkeypatch, columns, last):
    assert on_a_terminal(monkeypatch, columns)[-1] == last


@pytest.mark.parametrize(
    ("width", "shown"),
    [
        (53, "step 1 | loss 2 | by/a 3 | by/b 4 | 5 steps/s | left"),
        (51, "step 1 | loss 2 | by/a 3 | 5 steps/s | left ..."),
        (40, "step 1 | loss 2 | 5 steps/s | left ..."),
        (32, "step 1 | loss 2 | 5 steps/s ..."),
    ],
)
def test_a_narrow_terminal_drops_the_parts_of_a_result_first(monkeypatch, width, shown):
    monkeypatch.setattr(sys, "stderr", console := Console())
    monkeypatch.setattr(output, "_width", lambda: width)
    terminal = output.TerminalLine(0, None)
    terminal.show(1, Line(["step 1", "loss 2"], ["by/a 3", "by/b 4"], ["5 steps/s", "left"]))
    terminal.close()
    assert console.getvalue().split("\r")[-1].strip() == shown


def test_a_terminal_with_no_size_still_shows_the_line(monkeypatch):
    assert on_a_terminal(monkeypatch, 0)[-1].startswith("step 4/4 | loss 0.833333 | ")


class Console(io.StringIO):
    def isatty(self):
        return True


def test_a_console_with_no_file_descriptor(monkeypatch):
    monkeypatch.setattr(sys, "stderr", console := Console())
    run()
    assert "\rstep 4/4 | loss 0.833333 | " in console.getvalue()


def test_a_line_is_not_glued_to_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    with tqdm(total=1):
        run()
    assert "\rstep 2/4 | " in capsys.readouterr().err
