"""A state that has been read belongs to the reader."""

import pytest
import torch

from ddp_metrics import MeanLoss, Total
from tests.core.routes import every_metric, fed, right
from tests.support.specimens import SPECIMENS, floats


def through_a_queue(metric):
    queue = torch.multiprocessing.SimpleQueue()
    queue.put(metric.metric_state)
    return queue.get()


def shared_by_hand(metric):
    return {name: getattr(metric, name).share_memory_() for name in metric.metric_state}


def count_to_ten(rank, send):
    total = Total()
    total.update(1)
    sent = send(total)
    for _ in range(9):
        total.update(1)
    return total.compute(), sent["sum"].sum()


# These run on a rank because the fault is a write to freed memory, which may end the process.
@pytest.mark.parametrize("send", [through_a_queue, shared_by_hand])
def test_a_total_goes_on_after_its_state_has_left_the_process(ranks, send):
    assert ranks(1, count_to_ten, send) == [(10, 1)]


def send_each_and_go_on(rank):
    results = {}
    for kind, specimen in SPECIMENS.items():
        metric = fed(kind, [1])
        through_a_queue(metric)
        specimen.feed(metric, [2]).share_memory()
        results[kind] = specimen.feed(metric, [3]).compute()
    return results


def test_every_metric_goes_on_after_its_state_has_left_the_process(ranks):
    assert ranks(1, send_each_and_go_on) == [{kind: right(kind, [[1, 2, 3]]) for kind in SPECIMENS}]


def test_a_held_sum_survives_a_reset():
    loss = MeanLoss()
    loss.update(2, 3)
    held = loss.metric_state
    loss.reset()
    assert (held["sum"].item(), held["count"].item()) == (6, 3)


@every_metric
@pytest.mark.parametrize("way", ["metric_state", "attributes", "state_dict"])
def test_nothing_that_the_metric_does_later_changes_a_held_state(kind, way):
    metric = fed(kind, [1])
    metric.persistent(True)
    held = {
        "metric_state": lambda: metric.metric_state,
        "attributes": lambda: {name: getattr(metric, name) for name in metric.metric_state},
        "state_dict": lambda: {name: each for name, each in metric.state_dict().items() if torch.is_tensor(each)},
    }[way]()
    before = floats(held)
    assert sum(before["count"]) > 0
    SPECIMENS[kind].feed(metric, [2])
    assert floats(held) == before
    metric.reset()
    assert floats(held) == before
    metric.load_global_state_dict(fed(kind, [3]).global_state_dict())
    assert floats(held) == before
