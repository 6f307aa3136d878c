import dataclasses
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

import ddp_metrics as dm
from ddp_metrics import MeanLoss, MetricCollection, Reporter, optimizer_steps
from tests.support.watch import collectives, log_lines, no_host_sync, read_scalars
from tests.training.test_samples import Stream


def five_steps(rank, folder):
    """At step s, the two ranks together have the mean s and 4 tokens."""
    metrics = MetricCollection({"loss": MeanLoss(), "sum": dm.Total(), "recent": dm.WindowedMean(3)})
    reports, step = [], 0
    options = {"total": 5, "tokens": "loss", "writer": SummaryWriter(folder / str(rank))}
    reporter = Reporter(metrics, every=2, on_report=lambda report: reports.append((step, report)), **options)
    with log_lines() as lines, collectives() as issued, reporter:
        for step in range(1, 6):
            metrics.update(*[(step - 3.0, 1), (step + 1.0, 3)][rank])
            reporter.step()
    tokens = [report.tokens_per_second / report.steps_per_second for _, report in reports]
    return lines, issued(), tokens, [(at, report.step, report.values, report.is_main) for at, report in reports]


def test_intervals_and_the_remainder(ranks, tmp_path):
    expected = [
        (4, 2, {"loss": 1.5, "recent": 1.5, "sum": 12}),
        (5, 4, {"loss": 3.5, "recent": 3, "sum": 40}),
        (5, 5, {"loss": 5, "recent": 4, "sum": 60}),
    ]
    found = ranks(2, five_steps, tmp_path)
    for rank, (_, issued, tokens, reports) in enumerate(found):
        assert reports == [(*each, rank == 0) for each in expected]
        assert (issued, tokens) == (3, pytest.approx([4] * 3))
    assert [line.split(" | ")[:4] for line in found[0][0]] == [
        ["step 2/5", "loss 1.5", "recent 1.5", "sum 12"],
        ["step 4/5", "loss 3.5", "recent 3", "sum 40"],
        ["step 5/5", "loss 5", "recent 4", "sum 60"],
    ]
    assert found[1][0] == []
    assert read_scalars(tmp_path / "0")["loss"] == [(2, 1.5), (4, 3.5), (5, 5)]
    assert read_scalars(tmp_path / "1") == {}


def on_a_mesh(rank):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    loss, reports = MeanLoss(process_group=mesh.get_group("dp"), name="loss"), []
    with log_lines() as lines, Reporter(loss, every=1, tokens="loss", on_report=reports.append) as reporter:
        loss.update(1.0 + rank // 2 * 2, 3)
        reporter.step()
    return len(lines), reports[0].values, round(reports[0].tokens_per_second / reports[0].steps_per_second, 9)


def test_replicated_tokens_count_once_and_one_rank_writes(ranks):
    assert ranks(4, on_a_mesh) == [(int(rank == 0), {"loss": 2}, 6) for rank in range(4)]


def ahead_of_a_peer(rank):
    store, loss = dist.distributed_c10d._get_default_store(), MeanLoss()
    if rank == 1:
        store.wait(["rank 0 has taken all its steps"])
    with log_lines() as lines, Reporter(loss, every=1) as reporter:
        for step in range(1, 21):
            loss.update(float(step))
            reporter.step()
        store.set(f"rank {rank} has taken all its steps", "")
    return [line.split(" | ")[:2] for line in lines]


def test_a_late_peer_stalls_no_step_and_mislabels_no_value(ranks):
    assert ranks(2, ahead_of_a_peer)[0] == [[f"step {step}", f"MeanLoss {step}"] for step in range(1, 21)]


def far_ahead_of_a_peer(rank):
    store, taken = dist.distributed_c10d._get_default_store(), 0
    # Rank 1 begins only once rank 0 has stopped, so rank 0's first wait ends in its timeout.
    steps = int(store.get("reports started")) if rank else 70
    loss = MeanLoss(name="loss", sync_timeout=None if rank else 0.1)
    with suppress(dm.SyncError), collectives() as issued, Reporter(loss, every=1) as reporter:
        for _ in range(steps):
            reporter.step()
            taken += 1
    if rank == 0:
        store.set("reports started", str(issued()))
    dist.barrier()
    return taken


@pytest.mark.sweep
def test_a_rank_waits_once_it_is_64_reports_ahead(ranks):
    assert ranks(2, far_ahead_of_a_peer) == [64, 65]


def fail_alone(rank):
    loss = MeanLoss()
    with collectives() as issued, pytest.raises(KeyError), Reporter(loss, every=5) as reporter:  # noqa: PT012
        loss.update(1.0)
        reporter.step()
        raise KeyError
    return issued(), loss.compute_local()


def test_an_exception_starts_no_collective_and_loses_no_data(ranks):
    assert ranks(2, fail_alone) == [(0, 1)] * 2


def reports_of(metrics, numbers, **options):
    reports = []
    with Reporter(metrics, on_report=reports.append, **options) as reporter:
        for number in numbers:
            reporter.step(number)
    return reports


@pytest.mark.parametrize(
    ("numbers", "start", "reported"),
    [
        ([None] * 6, 0, [3, 6]),
        ([None] * 5, 100, [102, 105]),
        ([0, 1, 1, 2, 2, 3, 3, 4], 0, [3, 4]),
        ([2, 7, 8, 9], 0, [7, 9]),
        ([], 5, []),
    ],
    ids=["own count", "resumed", "a framework's count", "jumps", "no step"],
)
def test_which_steps_are_reported(numbers, start, reported):
    assert [report.step for report in reports_of(MeanLoss(), numbers, every=3, start=start)] == reported


def test_logging_under_accumulation():
    loss, reports = MeanLoss(), []
    with Reporter(loss, every=1, on_report=reports.append) as reporter:
        for value, optimizer_steps_done in [(1.0, 0), (3.0, 1)]:
            loss.update(value)
            reporter.step(optimizer_steps_done)
    assert [report.values for report in reports] == [{"MeanLoss": 2}]


def test_every_shape_of_result_is_flattened():
    members = {"position": dm.GroupedMean(2), "terms": dm.KeyedMean(), "stock": torchmetrics.SumMetric()}
    members["position"].update(torch.tensor([1.0, 2.0]), group=torch.arange(2))
    members["terms"].update({"ce": 3.0})
    members["stock"].update(4.0)
    (report,) = reports_of(MetricCollection(members, prefix="a/"), [1], every=1)
    assert report.values == {"a/position/0": 1, "a/position/1": 2, "a/terms/ce": 3, "a/stock": 4}
    assert (report.epoch, report.tokens_per_second, members["stock"].sum_value) == (None, None, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.step = 2


def test_the_rate_is_that_of_the_interval(monkeypatch):
    clock = iter([0.0, 10.0, 14.0, 14.5])
    monkeypatch.setattr("ddp_metrics.reporting.stopwatch.perf_counter", lambda: next(clock))
    assert [report.steps_per_second for report in reports_of(MeanLoss(), [2, 3], every=2)] == [0.5, 2]


@pytest.mark.gpu
def test_a_report_does_not_wait_for_the_gpu():
    loss, one, reports = MeanLoss(name="loss").cuda(), torch.ones((), device="cuda"), []
    with Reporter(loss, every=1, tokens="loss", on_report=reports.append) as reporter:
        loss.update(one, 3)
        reporter.step()
        loss.update(one * 2, 3)
        torch.cuda.synchronize()
        reporter.step()
        torch.cuda._sleep(2 * 10**9)
        busy = torch.cuda.current_stream().record_event()
        with no_host_sync("cuda"):
            loss.update(one, 3)
        reporter.step()
        assert not busy.query()
    assert [report.values["loss"] for report in reports] == [1, 2, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every": 0}, "`every` must be at least 1"),
        ({"every": 2.0}, "`every` must be an integer"),
        ({"total": -1}, "`total`"),
        ({"start": None}, "`start`"),
        ({"tokens": 1}, "must name one of the metrics or a logged mean"),
        ({"tokens": "sum"}, "a Total, whose count is not that of one interval"),
        ({"tokens": "last"}, "a LastValue, whose count"),
        ({"writer": "runs/"}, "SummaryWriter"),
        ({"show": [1]}, "`show` must be a list of wildcards"),
        ({"on_report": 1}, "function"),
        ({"metrics": torchmetrics.MetricCollection([MeanLoss()])}, "ddp_metrics.MetricCollection"),
    ],
)
def test_bad_arguments_raise_at_once(options, message):
    metrics = MetricCollection({"sum": dm.Total(), "last": dm.LastValue()})
    with pytest.raises((TypeError, ValueError), match=message):
        Reporter(**{"metrics": metrics, "every": 1, **options})


def test_misuse_of_step():
    with pytest.raises(RuntimeError, match="inside `with Reporter"):
        Reporter(MeanLoss(), every=5).step()
    with pytest.raises(ValueError, match="`number` must be at least 2, got 1"):
        reports_of(MeanLoss(), [2, 1], every=5)


def test_optimizer_steps():
    samples = range(26_516_300)
    loader = DataLoader(samples, 17, sampler=torch.utils.data.DistributedSampler(samples, 4, 0))
    assert (optimizer_steps(loader), optimizer_steps(loader, 64)) == (389_946, 6_093)
    assert optimizer_steps(5, accumulation=2, epochs=3) == 9
    with pytest.raises(TypeError, match="has no length"):
        optimizer_steps(DataLoader(Stream()))
    with pytest.raises(ValueError, match="`accumulation`"):
        optimizer_steps(5, 0)
