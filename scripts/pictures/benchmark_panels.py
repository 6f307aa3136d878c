"""Draws docs/pictures/benchmarks.png: `python -m scripts.pictures.benchmark_panels results/results.json`."""

import json
import sys
from pathlib import Path

from benchmarks.measure import Timing
from benchmarks.plot import save_plot
from benchmarks.results import Table

SHOWN = [
    "update(loss, count)",
    "compute() of 16 on 2 gloo ranks",
    "A Lightning step with 20 self.log(on_epoch=True)",
    "Loss, perplexity, top-1, top-5 and entropy, 1,024 x 50,257, float32",
]

results = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
timings = {table["title"]: table["timings"] for table in results["tables"]}
tables = [Table(title, {name: Timing(**each) for name, each in timings[title].items()}) for title in SHOWN]
caption = f"Median times with their quartiles, on {results['machine']['CPU']}. Shorter is better."
save_plot(tables, caption, Path(__file__).parents[2] / "docs" / "pictures" / "benchmarks.png")
