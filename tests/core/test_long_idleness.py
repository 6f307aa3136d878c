"""A moving average keeps its value while its sum and count decay below the smallest float."""

import pytest
import torch

from ddp_metrics import MeanLoss, MetricCollection, MovingAverage
from tests.core.routes import assert_all, global_values, loaded, saved


def idle(metric, steps):
    for _ in range(steps):
        metric.update(7.0, 0)
    return metric


@pytest.mark.parametrize("in_a_collection", [False, True])
def test_eight_thousand_empty_steps(in_a_collection):
    average = MovingAverage(0.9)
    fed = MetricCollection([average, MeanLoss()]) if in_a_collection else average
    fed.update(3.3, 100)
    idle(fed, 8000)
    assert [average.compute().item(), average.compute_local().item()] == pytest.approx([3.3] * 2, rel=1e-9)
    fed.update(5.0, 1e-6)
    assert average.compute().item() == pytest.approx(5, rel=1e-12)


def test_on_every_backend(backend):
    average, loss = MovingAverage(1e-20), backend.tensor(3.3, torch.float64)
    for weight in [100] + [0] * 20:
        average.update(loss, backend.tensor(weight))
    assert average.compute().item() == pytest.approx(3.3, rel=1e-9)


def gone_idle(loss, step):
    """Of 2,400 steps, only this one has data."""
    average = idle(MovingAverage(0.5), step)
    average.update(loss, 1)
    return idle(average, 2399 - step)


def reduce_idle_ranks(rank, steps):
    average = MovingAverage(0.5)
    # The third rank takes no step at all.
    for step in range(2400 * (rank < 2)):
        average.update(1.0 + 3 * rank, int(step == steps[rank]))
    return saved(average), global_values(average)


def resume_idle(rank, checkpoint):
    average = loaded(MovingAverage(0.5), checkpoint)
    return average.compute(), idle(average, 1200).compute()


# Rank 0 saw 1 and rank 1 saw 4. What is one step older has half the weight.
@pytest.mark.parametrize(("steps", "mean"), [((0, 0), 2.5), ((0, 1), 3), ((3, 0), 4 / 3), ((0, 1200), 4)])
def test_ranks_that_went_idle_at_different_steps(ranks, steps, mean):
    expected = pytest.approx(mean, rel=1e-9)
    results = ranks(3, reduce_idle_ranks, steps)
    for _, everywhere in results:
        assert_all(everywhere, expected)
    assert ranks(2, resume_idle, results[0][0]) == [(expected, expected)] * 2


def test_merging_one_that_went_idle_later():
    average = gone_idle(1.0, 0)
    average.merge_state(gone_idle(4.0, 1))
    assert average.compute().item() == pytest.approx(3, rel=1e-9)
