import os
import signal
import time
from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.distributed as dist

from ddp_metrics import GroupedMean, MeanLoss, MetricCollection, Perplexity, SyncError, Total, WindowedMean
from ddp_metrics.sync import waiting
from tests.support.watch import collectives, log_lines


def holding(metric, value):
    metric.update(value)
    return metric


def error_of(call):
    with pytest.raises(SyncError) as caught:
        call()
    return str(caught.value)


def one_rank_alone(rank):
    metric = holding(MeanLoss(name="loss", sync_timeout=0.2), rank)
    with collectives() as issued:
        messages = [error_of(metric.compute) for _ in range(5)] if rank == 1 else []
        assert issued() == 0
    dist.barrier()
    metric.sync_timeout = None
    return messages, [metric.compute() for _ in range(6)]


def test_a_lone_compute_times_out_and_all_stays_usable(ranks):
    results = ranks(3, one_rank_alone)
    assert [values for _, values in results] == [[1] * 6] * 3
    (message,) = set(results[1][0])
    assert "MeanLoss() 'loss' has waited 0.2 s for ranks 0, 2" in message
    assert "last_computed" in message


def astray_in_a_subgroup(rank):
    pair = dist.new_group([1, 2])
    alone = error_of(MeanLoss(process_group=pair, sync_timeout=0.2).compute) if rank == 1 else None
    dist.barrier()
    return alone, error_of(MeanLoss(process_group=pair, name=f"of {rank}").compute) if rank else None


def test_messages_give_global_ranks_in_a_subgroup(ranks):
    _, (alone, different), _ = ranks(3, astray_in_a_subgroup)
    assert "for rank 2." in alone
    assert [(line[:9], line[-6:]) for line in different.split("\n")[1:3]] == [
        ("  rank 1:", "'of 1'"),
        ("  rank 2:", "'of 2'"),
    ]


def members_alone(rank):
    metrics = MetricCollection({"own": MeanLoss(sync_timeout=2)}, sync_timeout=0.1)
    metrics.add_metrics({"later": MeanLoss(sync_timeout=2)})
    messages = [error_of(each.compute) for each in (metrics, metrics["own"], metrics["later"])] if rank == 0 else None
    dist.barrier()
    return messages


def test_the_timeout_of_a_collection_holds_for_a_member_that_is_computed_alone(ranks):
    assert ["has waited 0.1 s for rank 1" in message for message in ranks(2, members_alone)[0]] == [True] * 3


def meets_a_gradient_all_reduce(rank):
    message = error_of(MeanLoss(sync_timeout=0.3).compute) if rank == 0 else None
    gradient = torch.ones(1000)
    dist.all_reduce(gradient)
    return message, gradient.sum()


def test_a_lone_compute_does_not_pair_with_another_collective(ranks):
    (message, first), (_, second) = ranks(2, meets_a_gradient_all_reduce)
    assert "for rank 1" in message
    assert first == second == 2000


def slow_peer(rank):
    metric = holding(MeanLoss(name="100% {slow}\n"), rank)
    dist.barrier()
    with pytest.MonkeyPatch.context() as patch, log_lines() as lines:
        patch.setattr(waiting, "WARN_AFTER_SECONDS", 0.2)
        time.sleep(1.0 * rank)
        return metric.compute(), lines


def test_a_slow_rank_gets_one_warning_and_the_right_value(ranks):
    assert waiting.WARN_AFTER_SECONDS == 30
    (first, (warning,)), second = ranks(2, slow_peer)
    assert (first, second) == (0.5, (0.5, []))
    assert r"'100% {slow}\n' has waited 0.2 s for rank 1." in warning
    assert "for up to 60 s" in warning


def unnamed_pair():
    first = MeanLoss()
    second = MeanLoss()
    return first, second


def collection(**changes):
    return MetricCollection({**{key: MeanLoss() for key in "abcdef"}, **changes})


MISMATCHES = {
    "order": (unnamed_pair, ["MeanLoss() built at test_rank_check.py:"] * 2),
    "one line": (lambda: [Total() for _ in range(2)], ["Total() built at", "(number "]),
    "copy": (lambda: [original := MeanLoss(), original.clone()], ["built at", "copied at"]),
    "name": (lambda: [MeanLoss(name="a"), MeanLoss(name="b")], ["'a'", "'b'"]),
    "class": (lambda: [MeanLoss(name="a"), Perplexity(name="a")], ["MeanLoss()", "Perplexity()"]),
    "size": (lambda: [GroupedMean(2, name="a"), GroupedMean(900, name="a")], ["groups=2", "groups=900"]),
    "window": (lambda: [WindowedMean(2, name="a"), WindowedMean(3, name="a")], ["window=2", "window=3"]),
    "nonfinite": (lambda: [MeanLoss(name="a"), MeanLoss(name="a", nonfinite="skip")], ["MeanLoss(", "'skip'"]),
    "member's nonfinite": (lambda: [collection(), collection(f=MeanLoss(nonfinite="skip"))], ["'f' = ", "'skip'"]),
    "member": (lambda: [collection(), collection(f=Total())], ["'f' = MeanLoss()", "'f' = Total()"]),
    "extra member": (lambda: [collection(), collection(g=Total())], ["no further member", "'g' = Total()"]),
    "member's name": (lambda: [collection(f=MeanLoss(name=name)) for name in ("train", "val")], ["'train'", "'val'"]),
    "prefix": (lambda: [collection().clone("train/"), collection().clone("val/")], ["'train/a'", "'val/a'"]),
}


def mismatch(rank, case):
    message = error_of(MISMATCHES[case][0]()[rank // 2].compute)
    return message, holding(MeanLoss(name="after"), rank).compute()


@pytest.mark.parametrize("case", MISMATCHES)
def test_different_metrics_raise_on_every_rank_and_name_both_sides(ranks, case):
    ((message, afterwards),) = set(ranks(3, mismatch, case))
    _, first, second, cure = message.split("\n")
    assert (first[:14], second[:10], afterwards) == ("  ranks 0, 1: ", "  rank 2: ", 1)
    assert MISMATCHES[case][1][0] in first
    assert MISMATCHES[case][1][1] in second
    assert "name=" in cure
    assert os.sep + "tests" not in message


def named_members_in_opposite_orders(rank, call):
    pair = [MetricCollection({"loss": MeanLoss(name=name)}) for name in ("train", "val")]
    pair[0].update(1.0)
    pair[1].update(100.0)
    for metrics in pair[:: 1 - 2 * rank]:
        error_of(partial(call, metrics))
    return [metrics.compute()["loss"] for metrics in pair]


def result_of(metrics):
    return metrics.compute_async().result()


@pytest.mark.parametrize("call", [MetricCollection.compute, MetricCollection.global_state_dict, result_of])
def test_collections_that_differ_only_in_their_members_names_do_not_cross(ranks, call):
    assert ranks(2, named_members_in_opposite_orders, call) == [[1, 100]] * 2


class Subclass(MeanLoss):
    def __init__(self):
        super().__init__()


def build(**options):
    return MeanLoss(**options)


def healthy(rank):
    pair = dist.new_group([0, 1])
    original = MeanLoss()
    if rank == 0:
        holding(build(sync_on_compute=False), 9).compute()
        MeanLoss(), Subclass(), deepcopy(original)
    if rank < 2:
        assert holding(build(process_group=pair), rank).compute() == 0.5
    if rank == 0:  # noqa: SIM108 - two lines, so two creation sites
        named = MeanLoss(name="loss")
    else:
        named = MeanLoss(name="loss")
    metrics = [build(), Subclass(), deepcopy(original), original, named]
    return [(holding(metric, rank) if rank else metric).compute() for metric in metrics]


def test_healthy_code_is_not_refused(ranks):
    assert ranks(3, healthy) == [[1.5] * 5] * 3


def compute_received(rank, metric):
    return holding(metric, rank).compute()


def test_a_metric_that_the_parent_process_built(ranks):
    assert ranks(2, compute_received, holding(MeanLoss(), 1.0)) == [0.75] * 2


def killed_peer(rank, check_ranks):
    metric = MeanLoss(sync_timeout=1, check_ranks=check_ranks)
    dist.barrier()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return error_of(metric.compute)


@pytest.mark.parametrize(("check_ranks", "message"), [(True, "for rank 1"), (False, "another rank has died")])
def test_a_killed_rank_is_an_error_well_before_the_timeout_of_the_group(ranks, check_ranks, message):
    assert message in ranks(2, killed_peer, check_ranks, dying=[1], deadline=30)[0]
