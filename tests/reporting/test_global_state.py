"""Real checkpointers, saved on 2 ranks and loaded on others."""

import io
import warnings
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchmetrics
from lightning.fabric import Fabric

import ddp_metrics as dm
from ddp_metrics import GlobalState, Reporter
from tests.support.trainers import our_warnings

FIXTURE = Path(__file__).parents[1] / "fixtures" / "version_1" / "GlobalState.pt"


def through_dcp(state, folder, is_saving):
    (dcp.save if is_saving else dcp.load)({"reports": state}, checkpoint_id=folder)


def through_async_dcp(state, folder, is_saving):
    if not is_saving:
        return through_dcp(state, folder, is_saving)
    return dcp.async_save({"reports": state}, checkpoint_id=folder).result()


def through_accelerate(state, folder, is_saving):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    (accelerator := Accelerator(cpu=True)).register_for_checkpointing(state)
    (accelerator.save_state if is_saving else accelerator.load_state)(folder)
    dist.barrier()


def through_fabric(state, folder, is_saving):
    (fabric := Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp")).launch()
    (fabric.save if is_saving else fabric.load)(folder / "saved.ckpt", {"reports": state})


CHECKPOINTERS = [through_dcp, through_async_dcp, through_accelerate, through_fabric]


def new_metrics():
    members = {"seen": dm.Total(), "terms": dm.KeyedMean(), "all": torchmetrics.CatMetric()}
    return dm.MetricCollection(members, name="all")


def feed(reporter, metrics, step, rank, size):
    """Each step has six samples, which the ranks share."""
    for value in range(10 * step + rank, 10 * step + 6, size):
        reporter.log("root", float(value), weight=2, transform=torch.sqrt)
        reporter.log("least", float(value), reduce_fx="min", group=f"step {step}")
        metrics.update_each({"seen": 1, "terms": {f"step {step}": value}, "all": value // 10})
    reporter.step()


def report_of(steps):
    values = [10 * step + sample for step in steps for sample in range(6)]
    return pytest.approx(
        {
            "seen": 6 * steps[-1],
            "root": (sum(values) / len(values)) ** 0.5,
            **{f"least/step {step}": 10 * step for step in steps},
            **{f"terms/step {step}": 10 * step + 2.5 for step in steps},
            "all": 6 * sum(steps),
        }
    )


def with_lists_added_up(report):
    values = {name: value for name, value in report.values.items() if not name.startswith("all/")}
    return report.step, {**values, "all": sum(value for name, value in report.values.items() if name not in values)}


def train(rank, checkpointer, folder, steps, is_inside=False):
    reports, metrics = [], new_metrics()
    reporter = Reporter(metrics, every=3, on_report=reports.append)
    if steps[0] > 1 and not is_inside:
        checkpointer(GlobalState(reporter), folder, False)
    with reporter:
        if steps[0] > 1 and is_inside:
            checkpointer(GlobalState(reporter), folder, False)
        for step in steps:
            feed(reporter, metrics, step, rank, dist.get_world_size())
            if step == 4:
                checkpointer(GlobalState(reporter), folder, True)
    return list(map(with_lists_added_up, reports))


@pytest.mark.parametrize("checkpointer", CHECKPOINTERS)
def test_every_later_report_is_that_of_a_run_that_was_not_stopped(ranks, tmp_path, checkpointer):
    expected = [(3, report_of([1, 2, 3])), (6, report_of([4, 5, 6])), (7, report_of([7]))]
    assert ranks(2, train, checkpointer, tmp_path, range(1, 8)) == [expected] * 2
    for size in (1, 3):
        assert ranks(size, train, checkpointer, tmp_path, range(5, 8), size == 3) == [expected[1:]] * size


def total_through(rank, checkpointer, folder, kind):
    def build():
        stock = torchmetrics.MetricCollection({"a": torchmetrics.SumMetric(), "b": torchmetrics.SumMetric()})
        return {"ours": dm.Total(), "stock": torchmetrics.SumMetric(), "stock collection": stock}[kind]

    (total := build()).update(500.0)
    checkpointer(GlobalState(total), folder, True)
    checkpointer(GlobalState(resumed := build()), folder, False)
    resumed.update(1.0)
    return resumed.compute()


@pytest.mark.parametrize(
    ("kind", "expected"), [("ours", 1002), ("stock", 1002), ("stock collection", {"a": 1002, "b": 1002})]
)
def test_a_metric_or_a_stock_collection(ranks, tmp_path, kind, expected):
    assert ranks(2, total_through, through_dcp, tmp_path, kind) == [expected] * 2


def save_the_metric_itself(rank, checkpointer, folder):
    (total := dm.Total()).update(1000)
    with our_warnings() as found:
        for _ in range(2):
            checkpointer(total, folder, True)
    return ["GlobalState" in message for message in found]


@pytest.mark.parametrize("checkpointer", [through_dcp, through_accelerate, through_fabric])
def test_without_it_one_warning_names_it(ranks, tmp_path, checkpointer):
    assert ranks(1, save_the_metric_itself, checkpointer, tmp_path) == [[True]]


def test_only_a_state_dict_that_would_lose_data_warns():
    metrics, kept = dm.MetricCollection({"total": dm.Total()}), dm.Total()
    kept.persistent(True)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        metrics.state_dict()
        for fed in (metrics, kept):
            fed.update(1)
        assert (torch.nn.Sequential(metrics).state_dict(), len(kept.state_dict())) == ({}, 3)
    with pytest.warns(UserWarning, match="MetricCollection is empty.*GlobalState"):
        metrics.state_dict()


def save_on_rank_0(rank, is_a_reporter):
    from ddp_metrics.sync.groups import ranks_of

    ranks_of(dist.group.WORLD).timeout = 0.2
    if rank == 0:
        with pytest.raises(dm.SyncError, match=r"global state.* has waited 0.2 s for rank 1"):
            GlobalState(Reporter(every=1) if is_a_reporter else dm.Total()).state_dict()


@pytest.mark.parametrize("is_a_reporter", [False, True])
def test_a_save_on_rank_0_alone_names_the_others(ranks, is_a_reporter):
    ranks(2, save_on_rank_0, is_a_reporter)


def saved_at_step_4():
    metrics = new_metrics()
    with Reporter(metrics, every=3) as reporter:
        for step in range(1, 5):
            feed(reporter, metrics, step, 0, 1)
        return GlobalState(reporter).state_dict()


@pytest.mark.parametrize(
    "saved", [saved_at_step_4, lambda: torch.load(FIXTURE, weights_only=True)], ids=["now", "stored"]
)
def test_a_resumed_run_with_no_further_step_reports_the_open_interval(saved):
    reports = []
    reporter = Reporter(new_metrics(), every=3, on_report=reports.append)
    GlobalState(reporter).load_state_dict(saved())
    with reporter:
        reporter.log("root", 0.0, weight=0, transform=torch.sqrt)
    assert list(map(with_lists_added_up, reports)) == [(4, report_of([4]))]


def changed(change):
    state = torch.load(io.BytesIO(zlib.decompress(saved_at_step_4()["ddp_metrics"])))
    change(state)
    torch.save(state, file := io.BytesIO())
    return {"ddp_metrics": zlib.compress(file.getvalue())}


def with_a_flipped_bit():
    data = bytearray(saved_at_step_4()["ddp_metrics"])
    data[len(data) // 2] ^= 1
    return {"ddp_metrics": bytes(data)}


@pytest.mark.parametrize(
    ("damaged", "message"),
    [
        (dict, "needs a dict from its own"),
        (with_a_flipped_bit, "damaged"),
        (lambda: {"ddp_metrics": saved_at_step_4()["ddp_metrics"][:-9]}, "damaged"),
        (lambda: changed(lambda state: state.update(version=2)), "Upgrade"),
        (lambda: changed(lambda state: state["reporter"].update(step=-1)), "damaged"),
        (lambda: changed(lambda state: state["reporter"]["keys"][-1].update(total="many")), "damaged"),
        (lambda: changed(lambda state: state["metrics"]["terms"]["states"].pop("sum")), "'terms'"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damaged, message):
    reports, metrics, state = [], new_metrics(), damaged()
    with Reporter(metrics, every=3, on_report=reports.append) as reporter:
        feed(reporter, metrics, 1, 0, 1)
        with pytest.raises(ValueError, match=message):
            GlobalState(reporter).load_state_dict(state)
    assert list(map(with_lists_added_up, reports)) == [(1, report_of([1]))]


def test_what_does_not_match_starts_empty_with_a_warning():
    metrics = dm.MetricCollection({"seen": dm.Total(), "new": dm.Total()})
    with pytest.warns(UserWarning, match="'new' starts empty"):
        GlobalState(metrics).load_state_dict(saved_at_step_4())
    assert metrics.compute() == {"seen": 24, "new": 0}


def test_what_cannot_be_saved_is_refused_at_once():
    with pytest.raises(TypeError, match="a metric, a collection or a Reporter"):
        GlobalState({"loss": dm.MeanLoss()})
    with pytest.raises(ValueError, match="wraps other metrics"):
        GlobalState(torchmetrics.MinMaxMetric(dm.MeanLoss()))


def with_a_local_member(rank):
    metrics = dm.MetricCollection({"all": dm.Total(), "own": dm.Total(sync_on_compute=False)})
    metrics.update(1 + rank)
    with our_warnings() as found:
        (state := GlobalState(metrics)).load_state_dict(state.state_dict())
    return metrics.compute(), ["leaves out ['own']" in message for message in found]


def test_a_metric_that_keeps_to_its_rank_is_left_alone(ranks):
    assert ranks(2, with_a_local_member) == [({"all": 3, "own": 1}, [True]), ({"all": 3, "own": 2}, [])]


def load_before_the_group(rank, saved):
    store, size = dist.PrefixStore("again", dist.distributed_c10d._get_default_store()), dist.get_world_size()
    dist.barrier()
    dist.destroy_process_group()
    reports, metrics = [], new_metrics()
    GlobalState(reporter := Reporter(metrics, every=3, on_report=reports.append)).load_state_dict(saved)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    with reporter:
        feed(reporter, metrics, 5, rank, size)
    return list(map(with_lists_added_up, reports))


def test_a_state_that_is_loaded_before_the_process_group_counts_once(ranks):
    assert ranks(2, load_before_the_group, saved_at_step_4()) == [[(5, report_of([4, 5]))]] * 2


def test_a_reporter_that_is_given_the_state_of_metrics_alone_says_so():
    with pytest.warns(UserWarning, match="keeps its step"):
        GlobalState(Reporter(dm.Total(), every=1)).load_state_dict(GlobalState(dm.Total()).state_dict())
