"""The folder of results. It never has more than seven files, each complete as far as the run has come."""

import json
from pathlib import Path

from scripts.gpu_run.jobs import Outcome

FILES = ("summary.txt", "quick.txt", "tests.txt", "sanitizer.txt", "benchmarks.txt", "results.json", "results.png")
FAILURE_LINES = 12


class Folder:
    def __init__(self, path: Path, heading: str) -> None:
        self.path, self._heading, self.outcomes = path, heading, []
        self._results = {"tables": [], "missed": []}
        for name in FILES:
            (path / name).unlink(missing_ok=True)
        self._append("summary.txt", "")

    def add(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        self._append(outcome.job.log, f"\n===== {outcome}\n{outcome.output}")
        self._append("summary.txt", f"{outcome}\n")
        ending = outcome.output.splitlines()[-FAILURE_LINES:] if outcome.is_failure else []
        print(outcome, *(f"    {line[:200]}" for line in ending), sep="\n", flush=True)

    def add_results(self, file: Path) -> None:
        """Merge in the results.json of one benchmark, if it got as far as writing all of it."""
        try:
            part = json.loads(file.read_text(encoding="utf-8"))
        except (OSError, ValueError):
            return
        self._results = part | {key: self._results[key] + part[key] for key in ("tables", "missed")}
        (self.path / "results.json").write_text(json.dumps(self._results, indent=1), encoding="utf-8")

    def _append(self, name: str, text: str) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(text if file.tell() else f"{self._heading}\n{text}")
