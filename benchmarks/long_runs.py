"""What saving a Reporter costs, what a long run keeps, and what Lockstep adds to a step. Always on the CPU."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from itertools import repeat
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from benchmarks.measure import OURS, Setting, Timing, race, require_value
from benchmarks.results import Table, Target
from ddp_metrics import GlobalState, Reporter
from ddp_metrics.sync.loopback import LOOPBACK

ROUNDS, CALLS = 21, 200
BARE, EMPTY = "bare all-reduce", "an empty callback"


def run(setting: Setting) -> Iterator[Table]:
    setting = Setting(torch.device("cpu"), setting.tiny)
    with patch.object(logging.getLogger("ddp_metrics"), "isEnabledFor", lambda level: False):
        yield _saving(setting)
        yield _memory(setting)


def _saving(setting: Setting) -> Table:
    def save_and_load(saved: Reporter, loaded: Reporter) -> None:
        GlobalState(loaded).load_state_dict(GlobalState(saved).state_dict())

    work, sums = {}, []
    for size in (setting.size(1000, 10), setting.size(10_000, 100)):
        saved, loaded = Reporter(every=1), Reporter(every=1, writer=lambda values, _: sums.append(sum(values.values())))
        for index in range(size):
            saved.log(f"key{index}", 2.0)
        (work_of_size := partial(save_and_load, saved, loaded))()
        with loaded:
            loaded.step()
        require_value(OURS, sums[-1], 2 * size)
        work[f"{OURS}, {size:,} keys"] = work_of_size
    few, many = (timings := race(work, setting, rounds=7, calls=1)).values()
    target = Target("time of ten times the keys", many.median / few.median, "at most", 12)
    return Table("Saving and loading a Reporter", timings, targets=[target])


def _memory(setting: Setting) -> Table:
    steps, losses = setting.size(100_000, 100), torch.ones(2, 3)

    def train() -> None:
        for _ in range(steps):
            reporter.log("loss", 2.0, weight=3)
            reporter.log("by", losses, group="code", reduce_fx="max")
            reporter.step()
        gc.collect()
        blocks.append(sys.getallocatedblocks())

    blocks: list[int] = []
    with Reporter(every=50) as reporter:
        timings = race({OURS: train}, setting, rounds=1, calls=1)
    # Keeping one object for each report would exceed this bound.
    target = Target("growth in Python's memory blocks", blocks[1] - blocks[0], "under", 1000)
    return Table(f"Memory over {steps:,} steps of log and step", timings, targets=[target])


class Endless(IterableDataset):
    def __iter__(self) -> Iterator[torch.Tensor]:
        return repeat(torch.ones(1))


def on_ranks(setting: Setting) -> Iterator[Table]:
    if find_spec("lightning") is None:
        return
    from lightning.pytorch import Callback

    from ddp_metrics.lightning import Lockstep

    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR=LOOPBACK)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    timings, added = {}, {}
    for kind, loader in {"lengths": range(10**6), "streams": Endless()}.items():
        timings[f"Lockstep, {kind}"], timings[f"{EMPTY}, {kind}"] = ours, empty = [
            _time_of_a_step(callback, loader, setting) for callback in (Lockstep(), Callback())
        ]
        added[kind] = ours.median - empty.median
    timings |= race({BARE: partial(dist.all_reduce, torch.ones(1))}, setting, rounds=ROUNDS, calls=CALLS, together=True)
    targets = [
        Target("what it adds with lengths in us", 1e6 * added["lengths"], "under", 10),
        Target("what it adds with streams in bare all-reduces", added["streams"] / timings[BARE].median, "at most", 1),
    ]
    yield Table("A Trainer's fetch of a batch and a callback's hooks, on 2 gloo ranks", timings, targets=targets)


def _time_of_a_step(callback, loader, setting: Setting) -> Timing:
    """Of the parts that the callback touches, inside a real fit. A whole step would drown them in its noise."""
    import lightning.pytorch as pl

    found, loss = [], torch.ones(())

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def on_train_start(self):
            fetcher = trainer.fit_loop._data_fetcher

            def step() -> None:
                callback.on_train_batch_start(trainer, self, next(fetcher), 0)
                callback.on_before_backward(trainer, self, loss)

            found.extend(race({"": step}, setting, rounds=ROUNDS, calls=CALLS, together=True).values())

        def training_step(self, batch):
            return self.weight * 0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=1, callbacks=[callback], **quiet)
        trainer.fit(Model(), loader)
    return found[0]
