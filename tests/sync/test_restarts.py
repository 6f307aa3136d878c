"""Jobs and groups that end, and others that follow them on the same store."""

import json
import os
import warnings
from copy import deepcopy
from datetime import timedelta

import pytest
import torch.distributed as dist
from torchmetrics import SumMetric

from ddp_metrics import MeanLoss, MetricCollection, SyncError, lockstep
from ddp_metrics.sync.loopback import LOOPBACK
from tests.support.programs import python, torchrun
from tests.support.ranks import needs_list_keys
from tests.sync.restarted_job import STEPS, batch_of


def mean_over(steps, of_ranks=(0, 1)):
    batches = [batch_of(rank, step) for rank in of_ranks for step in steps if step <= STEPS[rank]]
    return sum(loss * count for loss, count in batches) / sum(count for _, count in batches)


@pytest.mark.sweep
def test_torchrun_restarts_a_job_that_is_killed_in_the_rank_check_in_a_report_and_in_a_save(tmp_path):
    python(*torchrun(2), "--max-restarts=3", "-m", "tests.sync.restarted_job", tmp_path, deadline=600)
    assert len(list(tmp_path.glob("killed in *"))) == 3
    steps = range(1, 13)
    values = {"loss": mean_over(steps), "by_rank/0": mean_over(steps, [0]), "by_rank/1": mean_over(steps, [1])}
    values["sum"] = sum(
        loss * count for rank in (0, 1) for loss, count in (batch_of(rank, step) for step in steps[: STEPS[rank]])
    )
    for rank in (0, 1):
        assert json.loads((tmp_path / f"result {rank}.json").read_text()) == {"start": 6, "values": values}
    reports = [json.loads(line) for line in (tmp_path / "reports.jsonl").read_text().splitlines()]
    assert all(loss == mean_over([step - 1, step]) for step, loss in reports)
    assert [step for step, _ in reports[-3:]] == [8, 10, 12]


class Groups:
    """Default groups that follow each other on one store, as those of an elastic job do."""

    def __init__(self, rank):
        self.rank, self.size, self.made = rank, dist.get_world_size(), 0
        prefix = [str(os.getpid()) + os.urandom(4).hex()]
        dist.broadcast_object_list(prefix)
        self.store = dist.PrefixStore(prefix[0], dist.TCPStore(LOOPBACK, int(os.environ["MASTER_PORT"])))

    def meet(self):
        self.made += 1
        self.store.set(f"{self.made} {self.rank}", "")
        self.store.wait([f"{self.made} {rank}" for rank in range(self.size)])

    def end(self):
        self.meet()
        if dist.is_initialized():
            dist.destroy_process_group()

    def start(self, size):
        # gloo would dial the last group's addresses if it found them. Everything else stays.
        if self.rank == 0:
            for key in self.store.list_keys():
                if "/cpu/" in key:
                    self.store.delete_key(key)
        self.meet()
        if self.rank < size:
            options = {"rank": self.rank, "world_size": size, "timeout": timedelta(seconds=30)}
            dist.init_process_group("gloo", store=self.store, **options)
        return self.rank < size


def groups_of_many_sizes(rank):
    groups, values, loss = Groups(rank), [], MeanLoss(name="loss")
    for computes, size in enumerate([2, 3, 2, 1, 3], 1):
        groups.end()
        if groups.start(size):
            loss.reset()
            for _, is_real in lockstep(iter(range(rank + 1))):
                loss.update(float(rank), is_real)
            values.append({loss.compute().item() for _ in range(computes)})
    return values


@needs_list_keys
def test_groups_that_are_destroyed_and_made_again_at_any_size(ranks):
    two, three = {2 / 3}, {8 / 6}
    assert ranks(3, groups_of_many_sizes) == [[two, three, two, {0}, three], [two, three, two, three], [three, three]]


def subgroup_destroyed(rank):
    loss = MeanLoss(process_group=(group := dist.new_group()))
    loss.update(float(rank))
    loss.compute()
    dist.barrier()
    dist.destroy_process_group(group)
    with pytest.raises(SyncError, match="has been destroyed"):
        loss.compute()
    loss.process_group = dist.new_group()
    return loss.compute()


def test_a_destroyed_subgroup_is_an_error_that_loses_nothing(ranks):
    assert ranks(2, subgroup_destroyed) == [0.5, 0.5]


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
        call()
    return [str(each.message) for each in caught if "this rank's data alone" in str(each.message)]


def after_the_group(rank):
    groups = Groups(rank)
    loss, later, saved, local = (MeanLoss() for _ in range(4))
    own, stock = MeanLoss(sync_on_compute=False), MetricCollection({"sum": SumMetric()})
    loss.update(*[(1.0, 100), (3.0, 300)][rank])
    stock.update(1.0)
    groups.end()
    warned = [loss.compute, later.compute_async, saved.global_state_dict, stock.compute]
    silent = [local.compute_local, own.compute, MeanLoss().compute, lambda: local(1.0)]
    counts = [len(warnings_of(call)) for call in (*warned, *silent)]
    value = deepcopy(loss).compute_local()
    groups.start(groups.size)
    return counts, value


@needs_list_keys
def test_a_compute_after_the_group_is_destroyed_warns_once_that_it_is_this_ranks(ranks):
    assert ranks(2, after_the_group) == [([1] * 4 + [0] * 4, 1), ([1] * 4 + [0] * 4, 3)]


@needs_list_keys
def test_but_not_if_the_group_had_one_rank(ranks):
    assert ranks(1, after_the_group) == [([0] * 8, 1)]


UNSEEN_GROUP = """
import warnings, torch.distributed as dist, ddp_metrics
loss = ddp_metrics.MeanLoss()
loss.update(1.0)
with warnings.catch_warnings():
    warnings.simplefilter("error")
    loss.compute()
dist.init_process_group("gloo")
dist.barrier()
dist.destroy_process_group()
loss.compute()
"""


@pytest.mark.sweep
def test_also_if_the_group_came_and_went_between_two_calls(tmp_path):
    (tmp_path / "job.py").write_text(UNSEEN_GROUP)
    assert python(*torchrun(2), tmp_path / "job.py", deadline=600).stderr.count("this rank's data alone") == 2
