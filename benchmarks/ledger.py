"""What `Reporter.log` and its reports cost. Always on the CPU."""

import logging
from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
import torchmetrics
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.measure import OURS, Setting, race, require_value
from benchmarks.results import Table, Target
from ddp_metrics import MeanLoss, MetricCollection, Reporter
from ddp_metrics.ledger.ledger import Ledger
from ddp_metrics.sync.payload import Payload
from ddp_metrics.sync.rank_check import Agenda

LOG, UPDATE = f"{OURS}, reporter.log", f"{OURS}, MeanLoss.update"


def run(setting: Setting) -> Iterator[Table]:
    setting = Setting(torch.device("cpu"), setting.tiny)
    # The line is still made, but not shown.
    with patch.object(logging.getLogger("ddp_metrics"), "isEnabledFor", lambda level: False):
        yield _one_call(setting)
        yield _many_keys(setting)
        yield _large_result(setting)
    yield _many_stock_members(setting)
    yield _bytes_sent(setting)


def _one_call(setting: Setting) -> Table:
    loss, count, reports = torch.tensor(2.5), torch.tensor(100), []
    with Reporter(every=1, on_report=reports.append) as reporter:
        work = {LOG: partial(reporter.log, "loss", loss, count), UPDATE: partial(MeanLoss().update, loss, count)}
        timings = race(work, setting, rounds=21, calls=2000)
        reporter.step()
    require_value(OURS, reports[0].values["loss"], 2.5)
    target = Target("time over that of MeanLoss.update", timings[LOG].median / timings[UPDATE].median, "at most", 2)
    return Table("reporter.log(name, loss, count)", timings, targets=[target])


def _many_keys(setting: Setting) -> Table:
    def report(reporter: Reporter, names: list[str]) -> None:
        for name in names:
            reporter.log(name, 2.0)
        reporter.step()

    def check(values: dict[str, float], step: int) -> None:
        require_value(OURS, sum(values.values()) / len(values), 2)

    sizes = setting.size(1000, 10), setting.size(10_000, 100)
    with Reporter(every=1, writer=check) as few, Reporter(every=1, writer=check) as many:
        work = {
            f"{OURS}, {size:,} keys": partial(report, reporter, [f"key{index}" for index in range(size)])
            for size, reporter in zip(sizes, (few, many), strict=True)
        }
        timings = race(work, setting, rounds=11, calls=2)
    small, large = timings.values()
    target = Target("time of ten times the keys", large.median / small.median, "at most", 12)
    return Table("Logging keys, and their report", timings, targets=[target])


def _large_result(setting: Setting) -> Table:
    classes, sizes = setting.size(1000, 10), []
    matrix = torchmetrics.classification.MulticlassConfusionMatrix(classes)
    with Reporter(matrix, every=1, writer=lambda values, step: sizes.append(len(values))) as reporter:

        def report() -> None:
            matrix.update(torch.arange(classes), torch.arange(classes))
            reporter.step()

        timings = race({OURS: report}, setting, rounds=3, calls=1)
    require_value(OURS, sizes[-1], classes**2)
    target = Target("its time in seconds", timings[OURS].median, "under", 1)
    return Table(f"A report of a confusion matrix of {classes:,} classes", timings, targets=[target])


def _many_stock_members(setting: Setting) -> Table:
    def first_update(members: int) -> None:
        metrics = {f"m{index}": torchmetrics.classification.BinaryRecall(index % 7 / 7) for index in range(members)}
        MetricCollection(metrics).update(torch.ones(4), torch.ones(4, dtype=torch.long))

    work = {
        f"{OURS}, {size} members": partial(first_update, size) for size in (setting.size(30), setting.size(300, 10))
    }
    small, large = (timings := race(work, setting, rounds=5, calls=1)).values()
    target = Target("time of ten times the members", large.median / small.median, "at most", 12)
    return Table("Building stock members, and their first update", timings, targets=[target])


def _bytes_sent(setting: Setting) -> Table:
    """On torch's fake backend, which sends nothing, so that one process can stand for one rank of many."""
    ledger, sent, timings = Ledger(), {}, {}
    for index in range(100):
        ledger.log(f"key{index}", 1.0, None, "mean", None, None)
    for size in (2, 1024):
        dist.init_process_group("fake", rank=0, world_size=size, store=FakeStore())

        def send() -> Payload:
            parts = ledger.sheet().parts
            for part in parts:
                part.agree(part.notes())
            return Payload([part.pack() for part in parts], Agenda("a report"), dist.group.WORLD, None)

        name = f"{OURS}, {size:,} ranks"
        sent[name] = send()._sums.nbytes
        timings |= race({name: send}, setting, rounds=5, calls=5)
        dist.destroy_process_group()
    few, many = sent.values()
    target = Target("bytes with 1,024 ranks over those with 2", many / few, "exactly", 1)
    return Table("Packing 100 logged keys", timings, {"bytes sent": sent}, [target])
