"""Runs commands side by side, and ends those that overrun."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from time import monotonic, sleep

ROOT = Path(__file__).parents[2]
GRACE_SECONDS = 3
"""From the interrupt, on which pytest prints its failures and Python shows where it hung, to the kill."""


@dataclass(frozen=True)
class Job:
    name: str
    log: str
    """The name of the file that gains its output."""
    command: Sequence[object]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    job: Job
    verdict: str
    seconds: float = 0.0
    output: str = ""

    @property
    def is_failure(self) -> bool:
        return self.verdict.split(":")[0].isupper()

    def __str__(self) -> str:
        return f"{self.job.name:<14}{self.seconds:4.0f} s  {self.verdict}"


class _Running:
    def __init__(self, job: Job) -> None:
        self.job, self._started_at = job, monotonic()
        # A file, for a pipe would stay open as long as any process that the job left behind.
        self._output = TemporaryFile()  # noqa: SIM115
        self._groups: set[int] = set()
        self.process = subprocess.Popen(
            list(map(str, job.command)),
            cwd=ROOT,
            env={**os.environ, **job.environment},
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def send(self, number: int) -> None:
        self._groups |= {self.process.pid, *_groups_below(self.process.pid)}
        for group in self._groups:
            with suppress(ProcessLookupError):
                os.killpg(group, number)

    def end(self, verdict: str | None = None) -> Outcome:
        self.send(signal.SIGKILL)
        status = self.process.poll()
        with self._output:
            self._output.seek(0)
            output = self._output.read().decode(errors="replace")
        verdict = verdict or ("passed" if status == 0 else f"FAILED: exit status {status}")
        return Outcome(self.job, verdict, monotonic() - self._started_at, output)


def _groups_below(ancestor: int) -> set[int]:
    """The process groups of its descendants. torchrun, for one, gives each rank its own."""
    children: dict[int, list[tuple[int, int]]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):
            _, parent, group, *_ = stat.read_text().rpartition(")")[2].split()
            children.setdefault(int(parent), []).append((int(stat.parent.name), int(group)))
    found = list(children.get(ancestor, []))
    for process, _ in found:
        found += children.get(process, [])
    return {group for _, group in found}


def run(jobs: Sequence[Job], seconds: float, at_once: int, stop: Sequence[object] = ()) -> Iterator[Outcome]:
    """Each job's outcome as it ends. All have ended after `seconds`, or soon after `stop` gains an item."""
    interrupt_at, waiting, running = monotonic() + seconds - GRACE_SECONDS, list(jobs), []
    try:
        while (waiting or running) and monotonic() < interrupt_at and not stop:
            if waiting and len(running) < at_once:
                job = waiting.pop(0)
                try:
                    running.append(_Running(job))
                except OSError as error:
                    yield Outcome(job, f"FAILED: {error}")
                continue
            sleep(0.02)
            for each in [each for each in running if each.process.poll() is not None]:
                running.remove(each)
                yield each.end()
        for each in running:
            each.send(signal.SIGINT)
        kill_at = monotonic() + GRACE_SECONDS
        while monotonic() < kill_at and any(each.process.poll() is None for each in running):
            sleep(0.02)
        while running:
            yield running.pop().end("STOPPED" if stop else f"OVERRAN: it had {seconds:.0f} s")
        yield from (Outcome(job, "NOT STARTED: stopped" if stop else "NOT STARTED: out of time") for job in waiting)
    finally:
        for each in running:
            each.end()
