"""What `self.log` adds to a step of a real Trainer, with and without ExactLogging, and what a long run keeps."""

import gc
import logging
import sys
import warnings
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from time import perf_counter

import numpy as np
import torch
from torchmetrics.classification import BinaryAccuracy

from benchmarks.measure import OURS, Setting, Timing, require_value
from benchmarks.results import Table, Target

KEYS = [f"key{index}" for index in range(20)]
LOG_EVERY = 50
IDLE, STOCK = "no logging", "Lightning"


def run(setting: Setting) -> Iterator[Table]:
    package = next((each for each in ("lightning.pytorch", "pytorch_lightning") if find_spec(each.split(".")[0])), None)
    if package is None:
        print("\nLightning is not installed, and is skipped.")
        return
    pl = import_module(package)
    from ddp_metrics.lightning import ExactLogging

    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(f"{name}.utilities.rank_zero").setLevel(logging.ERROR)
    yield _step_time(pl, ExactLogging, setting)
    yield _stock_metric_on_step(pl, ExactLogging, setting)
    yield _memory(pl, ExactLogging, setting)


def _step_time(pl, mixin: type, setting: Setting) -> Table:
    contenders = {IDLE: ((), []), OURS: ((mixin,), KEYS), STOCK: ((), KEYS)}
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    order = list(contenders)
    for _ in range(setting.size(9)):
        for name in order:
            steps = setting.size(2 if name == STOCK else 20) * LOG_EVERY
            rounds[name].append(_fit(pl, *contenders[name], steps, setting)[0])
        order.reverse()
    added = {name: 1e6 * float(np.median(np.subtract(rounds[name], rounds[IDLE]))) for name in (OURS, STOCK)}
    timings = {name: _timing(each) for name, each in rounds.items()}
    # A difference that drowns in the noise must not pass for a large speed-up.
    ours = max(added[OURS], 1e6 * (timings[IDLE].high - timings[IDLE].low), 1)
    target = Target("Lightning's added time over ours", added[STOCK] / ours, "at least", 50)
    columns = {"us added a value": {name: each / len(KEYS) for name, each in added.items()}}
    return Table(f"A Lightning step with {len(KEYS)} self.log(on_epoch=True)", timings, columns, [target])


def _stock_metric_on_step(pl, mixin: type, setting: Setting) -> Table:
    contenders = {OURS: (mixin,), STOCK: ()}
    rounds: dict[str, list[float]] = {name: [] for name in contenders}
    for index in range(setting.size(9)):
        for name in sorted(contenders, reverse=index % 2 == 1):
            steps = setting.size(6) * LOG_EVERY
            rounds[name].append(_fit(pl, contenders[name], [], steps, setting, calls_a_metric=True)[0])
    ratio = float(np.median(np.divide(rounds[OURS], rounds[STOCK])))
    target = Target("time with the mixin over that without", ratio, "at most", 1)
    timings = {name: _timing(seconds) for name, seconds in rounds.items()}
    return Table("A Lightning step that calls a stock metric, and logs it on step", timings, targets=[target])


def _memory(pl, mixin: type, setting: Setting) -> Table:
    steps = setting.size(100_000, 2 * LOG_EVERY)
    seconds, blocks = _fit(pl, (mixin,), KEYS, steps, setting)
    # Keeping one object for each reduction would exceed this bound.
    target = Target("growth in Python's memory blocks", blocks, "under", 1000)
    title = f"Memory over {steps:,} Lightning steps"
    return Table(title, {OURS: _timing([seconds])}, {"blocks gained": {OURS: blocks}}, [target])


def _timing(seconds: list[float]) -> Timing:
    median, low, high = np.percentile(seconds, [50, 25, 75]).tolist()
    return Timing(median, low, high, median)


def _fit(
    pl, mixins: tuple[type, ...], keys: list[str], steps: int, setting: Setting, *, calls_a_metric: bool = False
) -> tuple[float, int]:
    """The seconds for one step, and the memory blocks gained, after one logging interval to warm up."""
    values = torch.tensor([1.0, 3.0], device=setting.device).unbind()
    labels = torch.ones(8, dtype=torch.long, device=setting.device)
    last, clock, blocks = LOG_EVERY + steps, [], []

    class Model(*mixins, pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.accuracy = BinaryAccuracy() if calls_a_metric else None

        def training_step(self, batch, batch_idx):
            if batch_idx in (LOG_EVERY, last):
                if setting.on_gpu:
                    torch.cuda.synchronize()
                clock.append(perf_counter())
                gc.collect()
                blocks.append(sys.getallocatedblocks())
                clock.append(perf_counter())
            for key in keys:
                self.log(key, values[batch_idx % 2], on_epoch=True, batch_size=8)
            if calls_a_metric:
                self.accuracy(labels, labels)
                self.log("accuracy", self.accuracy)
            return self.weight * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = pl.Trainer(
            accelerator=setting.device.type,
            devices=[setting.device.index] if setting.on_gpu else 1,
            # So that it stays one process under torchrun.
            plugins=[import_module(f"{pl.__name__}.plugins.environments").LightningEnvironment()],
            logger=pl.loggers.logger.DummyLogger(),
            log_every_n_steps=LOG_EVERY,
            max_epochs=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Model(), range(last + 2))
    for key in keys:
        require_value(OURS if mixins else STOCK, trainer.callback_metrics[f"{key}_epoch"], 2)
    if calls_a_metric:
        require_value(OURS if mixins else STOCK, trainer.callback_metrics["accuracy"], 1)
    return (clock[2] - clock[1]) / steps, blocks[1] - blocks[0]
