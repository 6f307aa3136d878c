"""Idle and broken members, crashes, resumes, and evaluations in the middle."""

from contextlib import suppress
from math import isnan, nan
from time import sleep

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torchmetrics.classification import MulticlassAccuracy

import ddp_metrics as dm
from ddp_metrics import MeanLoss, MetricCollection, Reporter
from tests.core.own_metrics import Mean
from tests.support.trainers import our_warnings
from tests.support.watch import collectives, log_lines


class Run:
    """A reporter, with all that reaches its three places, and the warnings."""

    def __init__(self, metrics, loop, **options):
        self.reports, self.written = [], []
        places = {"on_report": self.reports.append, "writer": lambda values, step: self.written.append((step, values))}
        with log_lines() as lines, our_warnings() as self.warnings, Reporter(metrics, **places, **options) as reporter:
            loop(reporter)
        self.lines = [[field for field in line.split(" | ") if not field.endswith(("/s", "/step"))] for line in lines]


def one_report(metrics, **options):
    return Run(metrics, Reporter.step, every=1, **options)


IDLE = {
    "accuracy": lambda: MulticlassAccuracy(3),
    "by class": lambda: MulticlassAccuracy(3, average=None),
    "r2": torchmetrics.R2Score,
    "sum": torchmetrics.SumMetric,
    "list": torchmetrics.SpearmanCorrCoef,
    "wrapper": lambda: torchmetrics.wrappers.MinMaxMetric(torchmetrics.SumMetric()),
    "own": Mean,
    "mean": MeanLoss,
    "maximum": dm.Maximum,
    "groups": lambda: dm.GroupedMean(["a", "b"]),
    "never updated": lambda: dm.WindowedMean(2),
}


def with_idle_members(rank):
    metrics = MetricCollection({"loss": MeanLoss(), **{name: build() for name, build in IDLE.items()}})
    metrics["loss"].update(2.0, rank)
    metrics["mean"].update(2.0, 0)
    run = one_report(metrics)
    values = run.reports[0].values
    idle = {name.split("/")[0] for name, value in values.items() if isnan(value)}
    return {name: value for name, value in values.items() if not isnan(value)}, sorted(idle), run.written, run.lines


@pytest.mark.filterwarnings("ignore")
def test_a_member_with_no_data_is_nan_and_left_out(ranks):
    main, other = ranks(2, with_idle_members)
    assert main == ({"loss": 2}, sorted(IDLE), [(1, {"loss": 2})], [["step 1", "loss 2"]])
    assert other == ({"loss": 2}, sorted(IDLE), [], [])


def with_data_on_one_rank(rank):
    metrics = MetricCollection({"zero": torchmetrics.SumMetric(), "own": Mean(), "domain": dm.GroupedMean(["a", "b"])})
    if rank == 1:
        metrics.update_each({"zero": 0.0, "own": torch.tensor(4.0), "domain": 5.0}, group="b")
    with collectives() as issued:
        run = one_report(metrics)
    return run.written, issued(), isnan(run.reports[0].values["domain/a"])


def test_data_on_any_rank_counts_also_where_it_adds_up_to_zero(ranks):
    assert ranks(2, with_data_on_one_rank)[0] == ([(1, {"domain/b": 5, "own": 4, "zero": 0})], 1, True)


@pytest.mark.parametrize("build", [Mean, torchmetrics.MeanMetric])
def test_loaded_data_counts(build):
    saved, loaded = MetricCollection({"x": build()}), MetricCollection({"x": build()})
    saved.update(torch.tensor(3.0))
    loaded.load_global_state_dict(saved.global_state_dict())
    assert one_report(loaded).written == [(1, {"x": 3})]


def test_a_nan_from_the_data_is_shown():
    members = {"loss": MeanLoss(), "skipped": MeanLoss(nonfinite="skip"), "own": Mean(), "by": dm.GroupedMean(2)}
    metrics = MetricCollection(members)
    metrics.update(torch.tensor(nan), group=1)
    warning = "The report at step 1 leaves out NaN or infinite values: 1 from 'skipped'."
    assert one_report(metrics).lines == [[warning], ["step 1", "loss nan", "own nan", "skipped nan", "by/1 nan"]]


def test_a_running_metric_keeps_its_value():
    metrics = MetricCollection({"loss": MeanLoss(), "seen": dm.Total(), "recent": dm.MovingAverage(0.5)})
    metrics.update(3.0, 2)
    run = Run(metrics, lambda reporter: [reporter.step(), reporter.step()], every=1)
    assert run.written == [(1, {"loss": 3, "recent": 3, "seen": 6}), (2, {"recent": 3, "seen": 6})]


def test_a_report_with_no_data_warns_once():
    run = Run(MeanLoss(name="loss"), lambda reporter: [reporter.step(), reporter.step()], every=1)
    (warning,) = run.warnings
    assert "['loss'] at step 1 has no data" in warning
    assert run.written == []


@pytest.mark.parametrize("wrap", [lambda each: each, torchmetrics.wrappers.MinMaxMetric])
def test_a_member_that_cannot_be_computed_is_nan_with_one_warning(wrap):
    metrics = MetricCollection({"r2": wrap(torchmetrics.R2Score()), "error": torchmetrics.MeanAbsoluteError()})

    def loop(reporter):
        for _ in range(2):
            metrics.update(torch.tensor([1.0]), torch.tensor([3.0]))
            reporter.step()

    run = Run(metrics, loop, every=1)
    assert run.lines == [[f"step {step}", "error 2", "r2 nan"] for step in (1, 2)]
    (warning,) = run.warnings
    assert "'r2' cannot be computed" in warning
    assert "at least two samples" in warning


@pytest.mark.parametrize(
    ("show", "fields"),
    [
        (None, ["loss 1", "top[5] 1", "by/a 1"]),
        (["by/*", "top[5]", "*"], ["by/a 1", "top[5] 1", "loss 1"]),
        ("loss", ["loss 1"]),
        ([], []),
    ],
)
def test_show_chooses_the_line_alone(show, fields):
    metrics = MetricCollection({"by": dm.GroupedMean(["a"]), "loss": MeanLoss(), "top[5]": MeanLoss()})
    metrics.update(1.0, group="a")
    run = one_report(metrics, show=show)
    assert run.lines == [["step 1", *fields]]
    assert run.written[0][1] == run.reports[0].values == {"by/a": 1, "loss": 1, "top[5]": 1}


def train(metric, steps, saved=None):
    """The loss is the step's number. With `saved`, each step's state goes there before `reporter.step()`."""

    def loop(reporter):
        for step in steps:
            metric.update(float(step), 100)
            if saved is not None:
                saved[step] = metric.global_state_dict()
            reporter.step()

    return loop


def resumed(rank, is_saved_before):
    first, second, saved = MeanLoss(name="loss"), MeanLoss(name="loss"), {}
    Run(first, train(first, range(1, 11), saved), every=10)
    second.load_global_state_dict(saved[10] if is_saved_before else first.global_state_dict())
    run = Run(second, train(second, range(11, 21)), every=10, start=10)
    return [(report.step, report.values["loss"]) for report in run.reports], run.warnings


@pytest.mark.parametrize(("is_saved_before", "reports"), [(True, [(10, 5.5), (20, 15.5)]), (False, [(20, 15.5)])])
def test_a_report_that_was_due_at_the_save_comes_first(ranks, is_saved_before, reports):
    assert ranks(2, resumed, is_saved_before) == [(reports, [])] * 2


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("ddp_metrics.reporting.stopwatch.perf_counter", lambda: now[0])
    return now


def test_restored_tokens_do_not_count_towards_the_speed(clock):
    loss = MeanLoss(name="loss")
    loss.update(1.0, 900)
    loss.load_global_state_dict(loss.global_state_dict())

    def loop(reporter):
        for _ in range(11):
            loss.update(1.0, 100)
            clock[0] += 0.1
            reporter.step()

    reports = Run(loss, loop, every=10, start=9, tokens="loss").reports
    assert [(each.step, each.tokens_per_second) for each in reports] == [(10, 1000), (20, pytest.approx(1000))]


def crash(rank, last_step):
    loss, written, store = MeanLoss(name="loss"), [], dist.distributed_c10d._get_default_store()
    if rank == 1:
        store.wait(["rank 0 has crashed"])
        sleep(0.05)
    with suppress(KeyError), Reporter(loss, every=5, writer=lambda *each: written.append(each)) as reporter:
        train(loss, range(1, last_step + 1))(reporter)
        store.set(f"rank {rank} has crashed", "")
        raise KeyError
    return written


@pytest.mark.parametrize("last_step", [10, 14])
def test_a_crash_loses_no_report_that_was_started(ranks, last_step):
    assert ranks(2, crash, last_step) == [[({"loss": 3}, 5), ({"loss": 8}, 10)], []]


def evaluate_twice(rank):
    loss, was_reset = MeanLoss(name="loss"), []
    metrics = MetricCollection({"loss": MeanLoss(), "seen": dm.Total()}, prefix="val/")

    def loop(reporter):
        for steps in ([1, 2], [3]):
            train(loss, steps)(reporter)
            with reporter.evaluating(metrics):
                metrics.update(*[(1.0, 100), (3.0, 300)][rank])
            was_reset.append(loss.compute_local().isnan().item())

    run = Run(loss, loop, every=2)
    return [(report.step, report.values) for report in run.reports], run.written, run.lines, was_reset


def test_an_evaluation_follows_the_training_report_and_resets_its_metrics(ranks):
    evaluated = {"val/loss": 2.5, "val/seen": 1000}
    reports = [(2, {"loss": 1.5}), (2, evaluated), (3, evaluated), (3, {"loss": 3})]
    main, other = ranks(2, evaluate_twice)
    assert main[:2] == (reports, reports)
    assert main[2][1] == ["step 2", "val/loss 2.5", "val/seen 1000"]
    assert other == (reports, [], [], [True, False])


def test_an_evaluation_stops_the_clock(clock):
    loss, val_loss = MeanLoss(name="loss"), MeanLoss(name="val")

    def loop(reporter):
        for _ in range(2):
            loss.update(1.0)
            clock[0] += 1
            reporter.step()
            with reporter.evaluating(val_loss):
                val_loss.update(1.0)
                clock[0] += 100

    assert [each.steps_per_second for each in Run(loss, loop, every=2).reports] == [None, 1, None]


def test_a_failed_evaluation_leaks_nothing_into_the_next():
    val_loss = MeanLoss(name="val")

    def loop(reporter):
        with suppress(KeyError), reporter.evaluating(val_loss):
            val_loss.update(9.0)
            raise KeyError
        with reporter.evaluating(val_loss):
            val_loss.update(1.0)

    assert Run(MeanLoss(), loop, every=1).written == [(0, {"val": 1})]


def evaluate_with_a_late_clone(rank):
    metrics = MetricCollection({"loss": MeanLoss(), "seen": dm.Total(), "stock": torchmetrics.MeanMetric()})
    metrics.update(9.0, 100)
    val_metrics = metrics.clone(prefix="val/")

    def loop(reporter):
        with reporter.evaluating(val_metrics):
            val_metrics.update(1.0, 100)

    (report,) = Run(metrics, loop, every=10).reports
    return report.values, val_metrics.last_computed, metrics.compute()["loss"]


def test_an_evaluation_counts_only_what_its_block_adds(ranks):
    evaluated = {"val/loss": 1, "val/seen": 200, "val/stock": 1}
    assert ranks(2, evaluate_with_a_late_clone) == [(evaluated, evaluated, 9)] * 2


@pytest.mark.parametrize(
    ("show", "lines"),
    [
        ("loss", [["step 0", "val/error 1", "val/loss 1"], ["step 1", "loss 1"]]),
        ("val/loss", [["step 0", "val/loss 1"], ["step 1"]]),
        ([], [["step 0"], ["step 1"]]),
    ],
)
def test_an_evaluation_that_show_does_not_mention_is_shown_whole(show, lines):
    metrics = MetricCollection({"error": MeanLoss(), "loss": MeanLoss()})

    def loop(reporter):
        with reporter.evaluating(val_metrics := metrics.clone(prefix="val/")):
            val_metrics.update(1.0)
        train(metrics, [1])(reporter)

    assert Run(metrics, loop, every=1, show=show).lines == lines


def evaluate_alone(rank):
    with Reporter(MeanLoss(), every=1) as reporter:
        if rank == 0:
            with pytest.raises(dm.SyncError, match="for rank 1"), reporter.evaluating(MeanLoss(sync_timeout=0.1)):
                pass
    dist.barrier()


@pytest.mark.filterwarnings("ignore")
def test_an_evaluation_on_one_rank_names_the_others(ranks):
    assert ranks(2, evaluate_alone) == [None, None]


def test_misuse_of_evaluating():
    loss = MeanLoss(name="loss")
    reporter = Reporter(loss, every=1)
    with pytest.raises(RuntimeError, match="inside `with Reporter"), reporter.evaluating(MeanLoss()):
        pass
    with reporter:
        loss.update(1.0)
        with pytest.raises(ValueError, match="one of training's"), reporter.evaluating(MetricCollection([loss])):
            pass
        with pytest.warns(UserWarning, match="both report a 'loss'"), reporter.evaluating(other := loss.clone()):
            other.update(2.0)
    assert loss.compute() == 1
