from math import exp, fsum, log, nan

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchmetrics.utilities.distributed import gather_all_tensors

from ddp_metrics import GroupedMean, LastValue, Maximum, MeanLoss, MetricCollection, Minimum, Perplexity
from tests.support.specimens import floats
from tests.support.watch import collectives

LAST_STEP = [[(9, 5), (1, 10)], [(9, 5), (6, 2)]]


def compute(rank, kind, options, updates):
    metric = kind(**options)
    for update in updates[rank]:
        metric.update(*update)
    return metric.compute()


@pytest.mark.parametrize(
    ("kind", "options", "updates", "expected"),
    [
        (MeanLoss, {}, [[(1, 1)], [(3, 3)]], 2.5),
        (Perplexity, {}, [[(log(2), 1)], [(log(8), 1)]], 4),
        (LastValue, {}, LAST_STEP, 22 / 12),
        (LastValue, {"transform": torch.exp}, LAST_STEP, exp(22 / 12)),
        (MeanLoss, {"transform": torch.sqrt}, [[(1,)], [(49,)]], 5),
        (MeanLoss, {}, [[(1, 1)], [(1, 1), (1, 1)]], 1),
        (MeanLoss, {}, [[(1,), (2,)], [(6,)], []], 3),
        (MeanLoss, {}, [[(nan, 0)], [(3, 2)]], 3),
        (MeanLoss, {"nonfinite": "skip"}, [[(nan, 4)], [(3, 2)]], 3),
        (MeanLoss, {}, [[(1, 1)], [(nan, 1)], [(3, 1)]], nan),
    ],
)
def test_known_answers(ranks, kind, options, updates, expected):
    results = ranks(len(updates), compute, kind, options, updates)
    assert results == pytest.approx([expected] * len(updates), rel=1e-14, nan_ok=True)


def compute_twice(rank):
    metric = MeanLoss()
    metric.update(1.0)
    with torch.inference_mode():
        first = metric.compute()
    if rank == 0:
        metric.update(4.0)
    return first, metric.compute()


def test_a_rank_with_no_new_update_still_joins(ranks):
    assert ranks(2, compute_twice) == [(1, 2)] * 2


def sixteen(rank):
    metrics = MetricCollection({f"m{index}": MeanLoss() for index in range(16)})
    with collectives() as issued:
        for index in range(16):
            metrics[f"m{index}"](index + rank, 1 + 2 * rank)
        return metrics.compute(), issued()


def test_sixteen_metrics_take_one_collective(ranks):
    assert ranks(2, sixteen) == [({f"m{index}": index + 0.75 for index in range(16)}, 1)] * 2


def inside_ddp(rank):
    model = torch.nn.Linear(1, 1)
    model.metric = MeanLoss()
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        model.metric.update(1 + 2 * rank, 1 + 2 * rank)
        wrapped(torch.ones(1)).backward()
    return model.metric.compute()


def test_ddp_does_not_overwrite_the_states(ranks):
    assert ranks(2, inside_ddp) == [2.5, 2.5]


@st.composite
def splits(draw):
    """Token losses, and the same tokens dealt into ranks and batches, with padding that holds garbage."""
    losses = draw(st.lists(st.floats(1e-3, 20), min_size=1, max_size=40))
    size = draw(st.integers(1, 3))
    batches = {}
    for loss in losses:
        batches.setdefault((draw(st.integers(0, size - 1)), draw(st.integers(0, 3))), []).append(loss)
    dealt = [[] for _ in range(size)]
    for (rank, _), tokens in batches.items():
        padding = draw(st.lists(st.floats(), max_size=3))
        dealt[rank].append((tokens, padding, draw(st.sampled_from(["tokens", "mean and count", "mean and mask"]))))
    return losses, dealt


def feed_split(rank, dealt):
    metrics = MetricCollection([MeanLoss(), Perplexity()])
    for tokens, padding, form in dealt[rank]:
        values = torch.tensor(tokens + padding, dtype=torch.float64)
        mask = torch.arange(len(values)) < len(tokens)
        metrics.update(values if form == "tokens" else values[mask].mean(), len(tokens) if "count" in form else mask)
    return floats(metrics.compute())


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(splits())
def test_the_split_does_not_matter(ranks, split):
    losses, dealt = split
    mean = fsum(losses) / len(losses)
    results = ranks(len(dealt), feed_split, dealt)
    assert results[0] == pytest.approx({"MeanLoss": mean, "Perplexity": exp(mean)}, rel=1e-12)
    assert results == results[:1] * len(dealt)


def many_groups(rank, groups):
    means = GroupedMean(groups)
    means.update(torch.arange(groups) + 3.0 * rank, torch.full((groups,), 1 + rank), group=torch.arange(groups))
    with collectives() as issued:
        return means.compute(), issued()


@pytest.mark.parametrize("groups", [2, 5000], ids=["gathered", "all-reduced"])
def test_small_and_large_payloads(ranks, groups):
    assert ranks(2, many_groups, groups) == [([group + 2 for group in range(groups)], 1)] * 2


@pytest.mark.parametrize(("kind", "expected"), [(Maximum, 5), (Minimum, 1), (MeanLoss, 3)])
def test_with_a_dist_sync_fn(ranks, kind, expected):
    updates = [[(1,)], [(5,)], [(3,)]]
    assert ranks(3, compute, kind, {"dist_sync_fn": gather_all_tensors}, updates) == [expected] * 3
