"""Which GPU a payload takes, and in what order streams run. Without a GPU, the simulated one stands in."""

import pytest
import torch
import torch.distributed as dist
import torchmetrics

import ddp_metrics as dm
from ddp_metrics.state.base import DEVICES_OF_STATES
from ddp_metrics.sync import waiting
from ddp_metrics.sync.streams import Bookmark
from tests.support.programs import python
from tests.support.simulated_cuda import timeline
from tests.support.simulated_cuda.child import on_simulated_cuda, on_simulated_ranks
from tests.support.specimens import SPECIMENS
from tests.support.watch import collectives


def with_no_set_device(rank, clue):
    # What earlier tests have left in this process must give no clue.
    DEVICES_OF_STATES.clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "memory_reserved", lambda index: clue == "memory" and index == rank)
        return reduce_from_the_cpu(rank, clue)


def reduce_from_the_cpu(rank, clue):
    metrics = dm.MetricCollection({"ours": dm.Total(), "list": torchmetrics.CatMetric()})
    if clue == "set_device":
        torch.cuda.set_device(rank)
    elif clue == "bound":
        dist.group.WORLD.bound_device_id = torch.device("cuda", rank)
    elif clue == "metric":
        dm.MeanLoss().update(torch.ones((), device=f"cuda:{rank}"))
    elif clue == "group":
        dm.global_mean(torch.ones((), device=f"cuda:{rank}"))
    elif clue is None:
        if rank == 0:
            return None
        with pytest.raises(dm.SyncError, match=r"which of the 2 belongs to rank 1.*set_device"):
            dm.Total(check_ranks=False).compute()
        return None
    metrics.update(rank + 1.0)
    return metrics.compute(), metrics.global_state_dict()["members"]["list"]["states"]["value"]


@pytest.mark.sweep
@pytest.mark.parametrize("clue", ["set_device", "bound", "metric", "memory", "group"])
def test_states_on_the_cpu_go_to_the_ranks_own_gpu(clue):
    assert on_simulated_ranks(2, with_no_set_device, clue) == [({"ours": 3, "list": [1, 2]}, [1, 2])] * 2


def compute_from_the_cpu(rank):
    torch.cuda.set_device(rank)
    metrics = {kind: each.feed(each.build(), [1, 2] * rank) for kind, each in SPECIMENS.items()}
    own = SPECIMENS["BitsPerByte"].feed(BytesPerToken(), [1] * rank)
    return {kind: metric.compute() for kind, metric in metrics.items()}, own.compute()


class BytesPerToken(dm.BitsPerByte):
    def compute(self):
        return (self.num_bytes / self.count * torch.ones(1, device=self.device))[0]


@pytest.mark.sweep
def test_every_metric_reduces_from_the_cpu_under_nccl():
    expected = {kind: pytest.approx(each.expected([[], [1, 2]])) for kind, each in SPECIMENS.items()}
    assert on_simulated_ranks(2, compute_from_the_cpu) == [(expected, 4)] * 2


@pytest.mark.sweep
def test_with_no_clue_to_its_gpu_a_rank_says_so():
    assert on_simulated_ranks(2, with_no_set_device, None) == [None, None]


def first_report(rank):
    from tests.support.simulated_cuda import timeline

    torch.cuda.set_device(rank)
    loss, started = dm.MeanLoss().cuda(), []
    for _ in range(2):
        with timeline.recording() as entries, dm.Reporter(loss, every=1):
            started.append(sum("allreduce" in str(each.what) for each in entries))
    return started


@pytest.mark.sweep
def test_entering_a_reporter_makes_the_communicator_once():
    assert on_simulated_ranks(2, first_report) == [[1, 0]] * 2
    assert on_simulated_ranks(2, first_report, backend="gloo") == [[0, 0]] * 2


def keep_the_gpu_busy():
    torch.cuda._sleep(3 * 10**8)


class SlowList(torchmetrics.CatMetric):
    def compute(self):
        keep_the_gpu_busy()
        return super().compute().sum() * 10


def slow_gather(tensor, group):
    keep_the_gpu_busy()
    return [tensor * 10]


@pytest.mark.gpu
@pytest.mark.parametrize("late", ["member", "lone member", "dist_sync_fn"])
def test_a_report_waits_for_work_that_was_queued_late_and_for_none_after(late):
    gathered = {"dist_sync_fn": slow_gather, "distributed_available_fn": lambda: True}
    members = {"late": dm.Total(**gathered) if late == "dist_sync_fn" else SlowList(nan_strategy="disable")}
    metrics, reports = dm.MetricCollection(members | ({} if late == "lone member" else {"early": dm.MeanLoss()})), []
    metrics.cuda()
    # The first round loads CUDA's modules, which waits for the whole device.
    for value in (1.0, 7.0):
        with dm.Reporter(metrics, every=5, on_report=reports.append) as reporter:
            metrics.reset()
            metrics.update(torch.full((), value, device="cuda"))
            reporter.step(5)
            torch.cuda._sleep(15 * 10**8)
            training = torch.cuda.current_stream().record_event()
        has_waited = training.query()
        torch.cuda.synchronize()
    assert ([report.values["late"] for report in reports], has_waited) == ([10, 70], False)


@pytest.mark.gpu
def test_a_result_may_be_asked_for_on_another_stream():
    metric, other = dm.Total(), torch.cuda.Stream()
    for value in (1.0, 7.0):
        metric.reset()
        keep_the_gpu_busy()
        metric.update(torch.full((), value, device="cuda"))
        pending = metric.compute_async()
        with torch.cuda.stream(other):
            assert (pending.result() * 2).item() == 2 * value


def waits_that_are_kept(rank, variable):
    """As NCCL does when its waits block, this one never completes the futures of its results."""
    torch.cuda.set_device(rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(variable, "1")
        patch.setattr(dist.Work, "get_future_result", lambda work: torch.futures.Future())
        before, loss = len(waiting._WATCHDOG._waits), torch.ones((), device="cuda")
        for _ in range(20):
            dm.global_mean(loss)
        return len(waiting._WATCHDOG._waits) - before


@pytest.mark.sweep
@pytest.mark.parametrize("variable", ["TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"])
def test_a_collective_whose_wait_blocks_is_not_watched(variable):
    assert max(on_simulated_ranks(2, waits_that_are_kept, variable)) <= 0


def devices_of_the_streams_that_are_set():
    """To set a stream makes a context on its device. torch's guard for a device does not, on leaving."""
    seen, set_stream = set(), timeline.set_stream
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timeline, "set_stream", lambda stream: seen.add(stream.device_index) or set_stream(stream))
        with Bookmark([torch.device("cuda", 1)]).beside_training():
            pass
    return sorted(seen), torch.cuda.current_device()


@pytest.mark.sweep
def test_reading_beside_training_leaves_gpu_0_alone():
    assert on_simulated_cuda(devices_of_the_streams_that_are_set, devices=2) == ([1], 0)


DRY_RUN = """
import torch, torch.distributed as dist, torchmetrics, ddp_metrics as dm
from torch.testing._internal.distributed.fake_pg import FakeStore

dist.init_process_group("fake", rank=3, world_size=8, store=FakeStore())
members = {"loss": dm.MeanLoss(sync_timeout=1), "terms": dm.KeyedMean(), "list": torchmetrics.CatMetric()}
metrics = dm.MetricCollection(members)
members["loss"].update(2.0, 3), members["terms"].update({"ce": 4.0}), members["list"].update(5.0)
metrics.load_global_state_dict(metrics.global_state_dict())
with members["loss"].sync_context():
    print(*(each.item() for each in metrics.compute().values()), dm.global_mean(6.0).item())
with dm.Reporter(members["loss"], every=1, on_report=lambda report: print(report.values)) as reporter:
    reporter.step()
"""


@pytest.mark.sweep
def test_the_fake_backend_of_a_dry_run_is_one_rank():
    assert python("-c", DRY_RUN).stdout.splitlines() == ["5.0 2.0 4.0 6.0", "{'MeanLoss': 2.0}"]


def fake_subgroup(rank):
    import torch.testing._internal.distributed.fake_pg  # noqa: F401 - registers the backend

    metric = dm.Total(process_group=dist.new_group(backend="fake"))
    metric.update(rank + 1)
    with collectives() as issued:
        return metric.compute(), issued()


def test_a_fake_subgroup_of_real_ranks(ranks):
    assert ranks(2, fake_subgroup) == [(1, 0), (2, 0)]
