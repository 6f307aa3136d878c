"""What the host spends on the GPU's path, measured with no GPU on a stub driver."""

import os
import pickle
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torchmetrics import MeanMetric

from benchmarks import fused, stub_driver
from benchmarks.measure import OURS, STOCK, Setting, race
from benchmarks.results import Table, Target
from benchmarks.stub_driver import StubDriver
from ddp_metrics import LogitsPerplexity, MeanLoss, MetricCollection, Reporter, token_losses, token_statistics

LABEL = "Host time on a stub driver (no result, no device time)"
ONE, MANY = f"{OURS}, one mean", f"{OURS}, a collection of 256"
LOG = f"{OURS}, reporter.log"
LOGITS_IN_LOOP = 32


def run(setting: Setting) -> list[Table]:
    """In a process of its own, since a process can load only one CUDA driver."""
    if find_spec("triton") is None:
        print("\nTriton is not installed, so the launch part is skipped.")
        return []
    with TemporaryDirectory() as folder:
        results = Path(folder) / "tables.pickle"
        command = [sys.executable, "-m", __name__, results, *["tiny"] * setting.tiny]
        subprocess.run(command, env={**os.environ, **stub_driver.build(Path(folder))}, check=True)
        return pickle.loads(results.read_bytes())


def _tables(setting: Setting) -> Iterator[Table]:
    driver = StubDriver()
    # First, so that it meets no variant that is loaded already.
    yield _ragged(driver, setting)
    loss, count = torch.tensor(2.5), torch.tensor(100)
    one, many = MeanLoss(), MetricCollection({f"m{index}": MeanLoss() for index in range(256)})
    updates = {ONE: partial(one.update, loss, count), MANY: partial(many.update, loss, count)}
    logged = partial(Reporter(every=1).log, "loss", loss, count)
    yield _updates(driver, {**updates, LOG: logged, STOCK: partial(MeanMetric().update, loss, count)}, setting)
    yield _compiling(driver, updates, setting)
    yield _logits(driver, setting)
    yield from fused.on_the_stub(driver, setting, LABEL)


def _updates(driver: StubDriver, updates: dict[str, Callable[[], object]], setting: Setting) -> Table:
    timings = race(updates, setting, rounds=21, calls=500)
    launches = {}
    for name in (ONE, MANY, LOG):
        before = driver.launches
        updates[name]()
        launches[name] = driver.launches - before
    targets = [
        Target("speed-up over MeanMetric on the CPU", timings[STOCK].median / timings[ONE].median, "at least", 4),
        Target("time of 256 means over that of one", timings[MANY].median / timings[ONE].median, "at most", 20),
        Target("launches of one mean", launches[ONE], "exactly", 1),
        Target("launches of reporter.log", launches[LOG], "exactly", 1),
        Target("launches of 256 means", launches[MANY], "exactly", 1),
    ]
    return Table(f"{LABEL}: update(loss, count)", timings, {"launches": launches}, targets)


def _compiling(driver: StubDriver, updates: dict[str, Callable[[], object]], setting: Setting) -> Table:
    def from_scratch(update: Callable[[], object]) -> None:
        before = len(driver.loaded)
        with driver.nothing_compiled():
            update()
        if len(driver.loaded) != before + 1:
            raise RuntimeError(f"An update compiled {len(driver.loaded) - before} kernels rather than one.")

    timings = race({name: partial(from_scratch, each) for name, each in updates.items()}, setting, rounds=7, calls=1)
    target = Target("time of 256 means over that of one", timings[MANY].median / timings[ONE].median, "at most", 2)
    return Table(f"{LABEL}: the first update, with empty caches", timings, targets=[target])


def _ragged(driver: StubDriver, setting: Setting) -> Table:
    """Each batch feeds a mean with per-token losses, a mean with a scalar, and a perplexity with logits."""
    shapes, mean, perplexity = random.Random(0), MeanLoss(), LogitsPerplexity()
    logits, labels, losses = torch.empty(16 * 513 * 50), torch.zeros(16 * 513, dtype=torch.long), torch.empty(16 * 513)

    def batch() -> None:
        size, length = shapes.randint(1, 16), shapes.choice([2, 3, 16, 17, 33, shapes.randint(2, 513)])
        inputs, targets = shapes.choice([(slice(None),) * 2, (slice(-1), slice(1, None)), (slice(1, None), slice(-1))])
        target = labels[: size * length].view(size, length)
        mask = (target == 0)[:, targets]
        mean.update(losses[: size * length].view(size, length)[:, inputs], mask)
        mean.update(losses[size], labels[length])
        perplexity.update(logits[: size * length * 50].view(size, length, 50)[:, inputs], target[:, targets])

    for _ in range(600):
        batch()
    variants = len(driver.loaded)
    timings = race({OURS: batch}, setting, rounds=11, calls=100)
    target = Target("kernel variants for 600 batches", variants, "at most", 4)
    return Table(f"{LABEL}: three updates with a ragged batch", timings, targets=[target])


def _logits(driver: StubDriver, setting: Setting) -> Table:
    inputs = torch.empty(2, 128_000, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.long)
    work = {each.__name__: partial(each, *inputs) for each in (token_losses, token_statistics)}
    per_32 = {}
    for name, score in work.items():
        with driver.recording() as launches:
            score()
        (launch,) = launches
        loop = stub_driver.loop_instructions(driver.loaded[launch.function])
        # A wide load brings 8 logits.
        per_32[name] = len(loop) * LOGITS_IN_LOOP / (8 * sum("LDG.E.128" in each for each in loop))
    targets = [
        Target("machine instructions for 32 logits on sm_90", per_32["token_losses"], "under", 300),
        Target("the same for all statistics", per_32["token_statistics"], "under", 500),
    ]
    timings = race(work, setting, rounds=11, calls=200)
    return Table(f"{LABEL}: bfloat16 logits", timings, {"instructions for 32 logits": per_32}, targets)


if __name__ == "__main__":
    torch.set_num_threads(1)
    tables = list(_tables(Setting(torch.device("cpu"), tiny="tiny" in sys.argv[2:])))
    Path(sys.argv[1]).write_bytes(pickle.dumps(tables))
