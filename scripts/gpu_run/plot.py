"""Draws the merged results.json of a folder."""

import json
import sys
from pathlib import Path

from benchmarks.measure import Timing
from benchmarks.plot import save_plot
from benchmarks.results import Table

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    results = json.loads((folder / "results.json").read_text(encoding="utf-8"))
    tables = [
        Table(table["title"], {name: Timing(**timing) for name, timing in table["timings"].items()})
        for table in results["tables"]
    ]
    save_plot(tables, ", ".join(f"{key} {value}" for key, value in results["machine"].items()), folder / "results.png")
