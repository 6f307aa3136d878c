"""Saved totals count once, whenever they are loaded."""

from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist
from torchmetrics import SumMetric

from ddp_metrics import KeyedMean, MetricCollection, Total
from tests.core.routes import fed, loaded, right, saved
from tests.support.specimens import RESUMABLE, SPECIMENS


@contextmanager
def before_the_group_exists():
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.PrefixStore("later", dist.distributed_c10d._get_default_store())
    dist.barrier()
    dist.destroy_process_group()
    try:
        yield
    finally:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=60))


def thousand(build):
    metric = build()
    metric.update(1000.0)
    return saved(metric)


FIRST_USES = {
    "compute": lambda total: total.compute(),
    "async": lambda total: total.compute_async().result(),
    "totals": lambda total: total.totals().sum,
    "update": lambda total: total.update(0.0) or total.compute(),
    "call": lambda total: total(0.0) + total.compute(),
    "collection": lambda total: MetricCollection({"m": total}).compute()["m"],
    "collection's update": lambda total: MetricCollection([total]).update(0.0) or total.compute(),
    "clone": lambda total: total.clone().compute(),
    "saving": lambda total: loaded(Total(), saved(total)).compute(),
}


def load_early(rank, checkpoint):
    with before_the_group_exists():
        totals = {name: loaded(Total(name=name), checkpoint) for name in FIRST_USES}
    return {name: use(totals[name]) for name, use in FIRST_USES.items()}


def test_a_total_that_was_loaded_before_the_group_existed(ranks):
    assert ranks(2, load_early, thousand(Total)) == [dict.fromkeys(FIRST_USES, 1000)] * 2


def all_kinds(seeds):
    return MetricCollection({kind: fed(kind, seeds) for kind in SPECIMENS}, name="all")


def load_all_early(rank, checkpoint):
    with before_the_group_exists():
        metrics = loaded(all_kinds([]), checkpoint)
    return {kind: specimen.feed(metrics[kind], [3 + rank]).compute() for kind, specimen in SPECIMENS.items()}


def test_every_metric_that_was_loaded_before_the_group_existed(ranks):
    expected = {kind: right(kind, [[*each.kept_by_saving([1, 2]), 3], [4]]) for kind, each in SPECIMENS.items()}
    assert ranks(2, load_all_early, saved(all_kinds([1, 2]))) == [expected] * 2


def refusal_or(work):
    try:
        return work()
    except ValueError as error:
        return "refused" if "init_process_group" in str(error) else str(error)


def load_and_update_early(rank, checkpoint):
    with before_the_group_exists():
        total = loaded(Total(name="total"), checkpoint)
        total.update(1.0)
    outcomes = [refusal_or(each) for each in (total.compute, lambda: total.compute_async().result())]
    return outcomes, loaded(total, checkpoint).compute()


def test_loaded_and_updated_before_the_group_existed_is_refused_until_it_is_loaded_again(ranks):
    assert ranks(2, load_and_update_early, thousand(Total)) == [(["refused"] * 2, 1000)] * 2


def stock_sum():
    return MetricCollection({"m": SumMetric()})


def load_stock_early(rank, checkpoint):
    with before_the_group_exists():
        metrics = loaded(stock_sum(), checkpoint)
    return refusal_or(lambda: metrics.compute()["m"])


def test_a_stock_member_that_was_loaded_before_the_group_existed(ranks):
    assert ranks(2, load_stock_early, thousand(stock_sum)) in ([1000] * 2, ["refused"] * 2)


def load_while_synced(rank):
    results = {}
    for kind in RESUMABLE:
        metric = fed(kind, [1 + rank])
        before = saved(metric)
        metric.sync()
        while_synced = saved(metric)
        results[kind] = [
            loaded(each, state).compute() for each, state in [(metric, before), (fed(kind, []), while_synced)]
        ]
    return results


def test_loading_and_saving_while_synced(ranks):
    assert ranks(2, load_while_synced) == [{kind: [right(kind, [[1], [2]])] * 2 for kind in RESUMABLE}] * 2


def load_synced_members(rank):
    metrics = MetricCollection({"ours": Total(), "stock": SumMetric()})
    metrics.update(1.0 + rank)
    checkpoint = saved(metrics)
    for member in metrics.values():
        member.sync()
    return loaded(metrics, checkpoint).compute()


def test_loading_a_collection_whose_members_are_synced(ranks):
    assert ranks(2, load_synced_members) == [{"ours": 3, "stock": 3}] * 2


def resume_with_many_keys(rank):
    metric = KeyedMean()
    metric.update({f"{rank}-{index}": 1.0 for index in range(6000)})
    resumed = loaded(KeyedMean(), saved(metric))
    resumed.update({f"{rank}-0": 3.0})
    means = resumed.compute()
    return len(means), means["0-0"], means["1-0"], means["1-1"]


def test_more_keys_after_a_resume_than_one_rank_may_add(ranks):
    assert ranks(2, resume_with_many_keys) == [(12_000, 2, 2, 1)] * 2
