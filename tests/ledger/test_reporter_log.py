"""What is particular to `Reporter.log`: it waits for no rank, and costs the same on any number of them."""

import io
import math
import pickle
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchmetrics

import ddp_metrics as dm
from ddp_metrics import Reporter
from ddp_metrics.sync.mailbox import Mailbox
from tests.support.simulated_cuda.child import on_simulated_ranks
from tests.support.trainers import our_warnings
from tests.support.watch import collectives, log_lines, no_host_sync

FIXTURES = Path(__file__).parents[1] / "fixtures"


def reported(train, metrics=None, **options):
    reports = []
    with Reporter(metrics, **{"every": 1, **options}, on_report=reports.append) as reporter:
        train(reporter)
    return reports


def far_apart(rank):
    """Rank 1 begins when rank 0 is 60 reports ahead. Keys turn up throughout, on one rank or on both."""
    store, written, terms = dist.distributed_c10d._get_default_store(), [], dm.KeyedMean(name="terms")
    if rank == 1:
        store.wait(["rank 0 is far ahead"])
    with Reporter(terms, every=1, writer=lambda values, step: written.append(values)) as reporter:
        for step in range(150):
            reporter.log(f"both{step // 40}", step + 2.0 * rank)
            if step // 25 % 2 == rank:
                reporter.log(f"one{step // 50}", step, reduce_fx="max")
                terms.update({f"{step // 50}": step})
            reporter.step()
            if step == 60:
                store.set("rank 0 is far ahead", "")
    return written


def test_no_new_key_makes_a_step_wait_for_another_rank(ranks):
    expected = [
        {f"both{step // 40}": step + 1, f"one{step // 50}": step, f"terms/{step // 50}": step} for step in range(150)
    ]
    assert ranks(2, far_apart) == [expected, []]


def costs_by_report(rank, reduce_fx):
    costs, letters, post = [], [], Mailbox.post
    with pytest.MonkeyPatch.context() as patch, Reporter(dm.MeanLoss(), every=1) as reporter:
        patch.setattr(Mailbox, "post", lambda mailbox, letter: letters.append(bool(letter)) or post(mailbox, letter))
        for _ in range(70):
            with collectives() as issued:
                reporter.log("x", 1.0, reduce_fx=reduce_fx)
                reporter.step()
            costs.append(issued())
    return costs, letters


@pytest.mark.parametrize(("reduce_fx", "later"), [("mean", 1), ("max", 2)])
def test_a_key_joins_the_collective_once_all_ranks_must_know_it(ranks, reduce_fx, later):
    assert ranks(2, costs_by_report, reduce_fx) == [([1] * 65 + [later] * 5, [True] * 65 + [False] * 5)] * 2


def beside_a_subgroup(rank):
    group = [dist.new_group([0, 1]), dist.new_group([2])][rank // 2]
    near = dm.MeanLoss(name="near", process_group=group)

    def train(reporter):
        near.update(3.0**rank)
        if rank:
            reporter.log("all", 3.0**rank, reduce_fx="sum")
        reporter.step()

    return reported(train, near)[0].values


def test_keys_span_all_ranks_whatever_group_the_metrics_have(ranks):
    assert ranks(3, beside_a_subgroup) == [{"near": near, "all": 12} for near in (2, 2, 9)]


def alone_with_local_metrics(rank):
    loss = dm.MeanLoss(name="loss", sync_on_compute=False)

    def train(reporter):
        loss.update(2.0)
        reporter.step()
        with reporter.evaluating(other := dm.Total(name="other", sync_on_compute=False)):
            other.update(3.0)

    return [report.values for report in reported(train, loss)] if rank == 0 else None


def test_one_rank_may_still_report_metrics_that_keep_to_it(ranks):
    assert ranks(2, alone_with_local_metrics) == [[{"loss": 2}, {"other": 3}], None]


def test_an_evaluation_takes_what_is_logged_inside_it():
    def train(reporter):
        reporter.log("loss", 1.0)
        with reporter.evaluating():
            reporter.log("val/loss", [2.0, 4.0])
        with suppress(KeyError), reporter.evaluating():
            reporter.log("val/loss", 100.0)
            raise KeyError
        with pytest.warns(UserWarning, match="both report a 'loss'"), reporter.evaluating():
            reporter.log("loss", 5.0)
        reporter.log("loss", 2.0)
        reporter.step()

    assert [report.values for report in reported(train)] == [{"val/loss": 3}, {"loss": 5}, {"loss": 1.5}]


def test_a_name_that_is_taken():
    reporter = Reporter(dm.MetricCollection({"loss": dm.MeanLoss()}, prefix="train/"), every=1)
    reporter.log("by", 1.0, group="code")
    for name, group in [("train/loss", None), ("train", "loss"), ("by/code", None)]:
        with pytest.raises(ValueError, match=f"'{name}'.* is reported as"):
            reporter.log(name, 1.0, group=group)


@pytest.mark.parametrize("group", [None, ["a", "b"]])
def test_tokens_may_name_a_logged_mean(group):
    def train(reporter):
        reporter.log("loss", torch.ones(2, 3), weight=torch.tensor([[1, 1, 0], [1, 1, 1]]), group=group)
        reporter.step()

    (report,) = reported(train, tokens="loss")
    assert report.tokens_per_second / report.steps_per_second == pytest.approx(5)


@pytest.mark.parametrize("option", ["tokens", "show"])
def test_a_mistyped_name_warns_once(option):
    with our_warnings() as warnings:
        reported(lambda reporter: [reporter.log("loss", 1.0) or reporter.step() for _ in range(3)], **{option: "los"})
    assert [f"`{option}" in message and "'los'" in message for message in warnings] == [True]


def test_names_stay_text_in_the_line():
    with log_lines() as lines:
        reported(lambda reporter: reporter.log("50% {a}", [1.0, 2.0], group=["x\ny", "é"]) or reporter.step())
    assert lines[0].split(" | ")[1:3] == [r"'50% {a}/x\ny' 1", "50% {a}/é 2"]


def half_way():
    reporter = Reporter(every=2, start=7)
    reporter.log("root", [1.0, 7.0], transform=torch.sqrt, group="a")
    reporter.log("least", 3.0, reduce_fx="min")
    return pickle.dumps(reporter)


@pytest.mark.parametrize(
    "pickled", [half_way, (FIXTURES / "version_3" / "Reporter.pkl").read_bytes], ids=["now", "stored"]
)
def test_a_pickled_reporter_keeps_what_was_logged(pickled):
    with log_lines() as lines, pickle.loads(pickled()) as reporter:
        reporter.log("least", 5.0, reduce_fx="min")
        reporter.step()
    assert lines[0].split(" | ")[:3] == ["step 8", "least 3", "root/a 2"]


def test_log_works_in_a_compiled_step():
    def train(reporter):
        step = torch.compile(lambda loss: reporter.log("loss", loss * 2) or loss + 1, backend="aot_eager")
        assert [step(torch.tensor(loss)) for loss in (1.0, 2.0)] == [2, 3]
        reporter.step()

    assert reported(train)[0].values == {"loss": 3}


def log_on_a_gpu(rank):
    torch.cuda.set_device(rank)

    def train(reporter):
        losses = torch.tensor([1.0, 2.0, 3.0], device="cuda") + rank
        with no_host_sync("cuda"):
            reporter.log("by", losses, weight=losses > 0, group=["a", "b", "a"])
            reporter.log("most", losses, reduce_fx="max")
        reporter.step()

    return reported(train)[0].values


@pytest.mark.sweep
def test_log_makes_no_host_sync():
    assert on_simulated_ranks(2, log_on_a_gpu) == [{"by/a": 2.5, "by/b": 2.5, "most": 4}] * 2


class OnlyWrites:
    def write(self, text):
        return len(text)

    def flush(self):
        pass


def closed():
    (file := io.StringIO()).close()
    return file


@pytest.mark.parametrize("stream", [OnlyWrites, lambda: None, closed])
def test_training_goes_on_whatever_stands_for_standard_error(monkeypatch, stream):
    with monkeypatch.context() as patch:
        patch.setattr("logging.root.handlers", [])
        patch.setattr(sys, "stderr", stream())
        reports = reported(lambda reporter: reporter.log("loss", 1.0) or reporter.step())
    assert [report.values for report in reports] == [{"loss": 1}]


def with_a_failing_writer(rank):
    seen, step = [], 0

    def write(values, at):
        raise OSError

    with (
        suppress(OSError),
        Reporter(every=2, writer=write, on_report=lambda report: seen.append((report.step, step))) as reporter,
    ):
        while step < 7:
            step += 1
            reporter.log("loss", 1.0)
            # So that rank 0 first hears of a report at the step where `on_report` is due.
            with pytest.MonkeyPatch.context() as patch, suppress(OSError):
                patch.setattr("ddp_metrics.reporting.intervals._is_done", lambda _: False)
                reporter.step()
    return seen


def test_a_writer_that_raises_does_not_delay_on_report(ranks):
    assert ranks(2, with_a_failing_writer) == [[(2, 4), (4, 6), (6, 7), (7, 7)]] * 2


@pytest.mark.parametrize("change", ["reset", "load"])
def test_the_speed_counts_the_tokens_of_updates_alone(change):
    loss = dm.MeanLoss(name="loss")
    (earlier := dm.MeanLoss()).update(1.0, 1000)

    def train(reporter):
        for step in range(4):
            loss.update(1.0, 10)
            if step == 1:
                loss.reset() if change == "reset" else loss.load_global_state_dict(earlier.global_state_dict())
            reporter.step()

    (report,) = reported(train, loss, every=4, tokens="loss")
    assert report.tokens_per_second / report.steps_per_second == pytest.approx(10)


def test_a_large_result_reaches_the_report_whole_and_the_line_in_part():
    matrix = torchmetrics.classification.MulticlassConfusionMatrix(120)
    with log_lines() as lines:
        (report,) = reported(lambda reporter: matrix.update(*torch.tensor([[7], [119]])) or reporter.step(), matrix)
    assert (len(report.values), report.values["MulticlassConfusionMatrix/119/7"]) == (120 * 120, 1)
    assert lines[0].split(" | ")[10_001] == "..."


def report_after_the_group(rank):
    stock = torchmetrics.SumMetric()
    store, size = dist.PrefixStore("again", dist.distributed_c10d._get_default_store()), dist.get_world_size()
    stock.update(2.0)
    dist.barrier()
    dist.destroy_process_group()
    values = reported(lambda reporter: reporter.step(), stock)[0].values
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    return values


def test_a_stock_metric_is_reported_after_the_group_has_been_destroyed(ranks):
    assert ranks(2, report_after_the_group) == [{"SumMetric": 2}] * 2


def in_a_subgroup_alone(rank):
    group, reports = dist.new_group([0, 1]), []
    if rank < 2:
        loss = dm.MeanLoss(name="loss", process_group=group)
        with Reporter(loss, every=1, on_report=reports.append) as reporter:
            loss.update(1.0 + 2 * rank)
            reporter.step()
            with reporter.evaluating(other := dm.Total(name="other", process_group=group)):
                other.update(3.0)
    dist.all_reduce(everyone := torch.ones(1))
    return [report.values for report in reports], everyone


@pytest.mark.sweep
def test_the_ranks_of_a_subgroup_may_report_alone(ranks):
    assert ranks(3, in_a_subgroup_alone) == [([{"loss": 2}, {"other": 6}], [3])] * 2 + [([], [3])]


def log_once_the_subgroup_is_alone(rank):
    group = dist.new_group([0])
    if rank == 0:
        with Reporter(dm.Total(process_group=group), every=1) as reporter:
            reporter.step()
            reporter.log("x", 1.0)
            reporter.step()


@pytest.mark.sweep
def test_a_subgroup_that_reports_alone_cannot_log(ranks):
    with pytest.raises(AssertionError, match="SyncError: Logged values span all ranks"):
        ranks(2, log_once_the_subgroup_is_alone)


def join_at_different_reports(rank):
    reports, local = [], dm.MeanLoss(sync_on_compute=False)

    def train():
        with Reporter(local, every=1, on_report=reports.append) as reporter:
            for step in range(1, 2 + rank):
                if step > rank:
                    reporter.log("x", float(step))
                reporter.step()

    with pytest.raises(dm.SyncError, match="logged values at step"):
        train()
    return [report.values["x"] for report in reports if "x" in report.values]


def test_reports_of_different_steps_are_never_added_up(ranks):
    assert ranks(2, join_at_different_reports) == [[], []]


def test_tokens_count_once_for_a_name_that_is_also_split_into_groups():
    def train(reporter):
        reporter.log("loss", [1.0, 2.0], weight=[2, 3])
        reporter.log("loss", [1.0, 2.0], weight=[2, 3], group=["a", "b"])
        reporter.step()

    (report,) = reported(train, tokens="loss")
    assert report.tokens_per_second / report.steps_per_second == pytest.approx(5)


def test_a_report_that_is_read_late_has_the_transform_of_its_own_step(monkeypatch):
    def train(reporter):
        for factor in (1, 2, 3):
            reporter.log("x", 1.0, transform=partial(torch.mul, other=factor))
            reporter.step()

    monkeypatch.setattr("ddp_metrics.reporting.intervals._is_done", lambda _: False)
    assert [report.values["x"] for report in reported(train)] == [1, 2, 3]


def test_keys_that_have_gone_leave_room_for_new_ones(monkeypatch):
    def train(reporter):
        for step in range(3):
            reporter.log("steady", float(step))
            reporter.log(f"plain{step}", 1.0)
            reporter.log("by", 2.0, group=str(step))
            reporter.step()

    monkeypatch.setattr("ddp_metrics.ledger.ledger.MAX_KEYS", 3)
    expected = [{"steady": step, f"plain{step}": 1, f"by/{step}": 2} for step in range(3)]
    assert [report.values for report in reported(train)] == expected


def test_a_value_that_comes_after_the_last_report_is_named():
    with pytest.warns(UserWarning, match=r"\['final'\] was logged after the last `step\(\)`"):
        reported(lambda reporter: reporter.log("loss", 1.0) or reporter.step() or reporter.log("final", 7.0))


def test_training_outlives_a_transform_that_overflows_and_a_key_of_a_metric():
    by = dm.GroupedMean(["code"], name="by")

    def train(reporter):
        by.update(1.0, group="code")
        reporter.log("by/code", 2.0)
        reporter.log("perplexity", 1e4, transform=math.exp)
        reporter.step()

    with our_warnings() as warnings:
        (report,) = reported(train, by)
    assert report.values == pytest.approx({"by/code": 1, "perplexity": math.nan}, nan_ok=True)
    assert ["OverflowError" in warnings[0], "'by/code'" in warnings[1], len(warnings)] == [True, True, 2]
