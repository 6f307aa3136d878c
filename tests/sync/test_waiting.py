"""Without `lockstep`, a rank that is left alone says what it waits for, and ends in an error that names the cure."""

import time
from contextlib import contextmanager, suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

from ddp_metrics import KeyedMean, MeanLoss, Reporter, SyncError, accumulation_windows, global_mean
from ddp_metrics.sync import waiting
from tests.support.watch import log_lines

GROUP_TIMEOUT = timedelta(seconds=1.5)


@contextmanager
def impatient():
    with pytest.MonkeyPatch.context() as patch, log_lines() as lines:
        patch.setattr(waiting, "WARN_AFTER_SECONDS", 0.2)
        yield lines


def short_lived_group():
    """Its timeout is short only once it is connected, which can take long on a busy machine."""
    if torch.__version__ < "2.8":
        # There, gloo keeps the timeout that it was made with.
        dist.barrier()
        return dist.new_group(timeout=GROUP_TIMEOUT)
    group = dist.new_group()
    dist.barrier(group)
    dist.distributed_c10d._set_pg_timeout(GROUP_TIMEOUT, group)
    return group


def reported(group):
    loss = MeanLoss(name="loss", process_group=group)
    with Reporter(loss, every=1) as reporter:
        loss.update(1.0)
        reporter.step()


CALLS = {
    "compute()": lambda group: MeanLoss(process_group=group).compute(),
    "compute() unchecked": lambda group: MeanLoss(process_group=group, check_ranks=False).compute(),
    "compute() in the background": lambda group: MeanLoss(process_group=group).compute_async().result(),
    "compute() of keys": lambda group: KeyedMean(process_group=group).compute_async(),
    "compute() for a report": reported,
    "The global state": lambda group: MeanLoss(process_group=group).global_state_dict(),
    "The step value": lambda group: MeanLoss(process_group=group, dist_sync_on_step=True)(1.0),
    "global_mean()": lambda group: global_mean(1.0, process_group=group),
    "accumulation_windows()": lambda group: next(
        accumulation_windows([1], 1, int, backward_divides=False, process_group=group)
    ),
}


def left_alone(rank, name):
    group, message = short_lived_group(), None
    with impatient() as lines:
        if rank == 0:
            with pytest.raises(SyncError) as caught:
                CALLS[name](group)
            message = str(caught.value)
    dist.barrier()
    return lines, message


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [name if index in (2, 7) else pytest.param(name, marks=pytest.mark.sweep) for index, name in enumerate(CALLS)],
)
def test_a_call_that_no_other_rank_makes_logs_once_and_then_raises(ranks, name):
    ((line,), message), (others, _) = ranks(2, left_alone, name)
    title = name[: name.find(")") + 1] or name
    assert line.startswith(title)
    assert "has waited 0.2 s" in line
    assert title in message
    assert ("lockstep" in line, "lockstep" in message, others) == (True, True, [])


def under_join(rank):
    group = short_lived_group()
    network = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
    loss = MeanLoss(name="loss", process_group=group)
    # The group's timeout ends the hang, in whichever collective comes first.
    with impatient() as lines, suppress(RuntimeError), Reporter(loss, every=3) as reporter, Join([network]):
        for _ in range([4, 9][rank]):
            network(torch.ones(1)).sum().backward()
            loss.update(1.0)
            reporter.step()
    dist.barrier()
    return [line for line in lines if "has waited" in line]


@pytest.mark.sweep
def test_a_report_that_a_joined_rank_never_starts_is_named_while_ddp_hangs(ranks):
    line = ranks(2, under_join)[1][-1]
    assert line.startswith("compute() of MetricCollection(")
    assert "lockstep" in line
    assert "`Join` does not cover" in line


def never_asked_for(rank):
    loss = MeanLoss()
    loss.compute()
    with impatient() as lines:
        loss.compute_async()
        dist.barrier()
        lines.clear()
        time.sleep(0.2 + 2 * waiting.LOOK_EVERY_SECONDS)
    return lines


def test_a_reduction_that_has_arrived_is_no_wait_though_nobody_asks_for_it(ranks):
    assert ranks(2, never_asked_for) == [[], []]
