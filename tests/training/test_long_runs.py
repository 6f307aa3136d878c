"""Summed gradients, a short last window under FSDP, and a `lockstep` that is used twice."""

import warnings
from itertools import islice

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ddp_metrics import SyncError, accumulation_windows, global_mean, lockstep


def sharded_weight():
    model = nn.Linear(1, 2, bias=False)
    nn.init.ones_(model.weight)
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def summed_gradient(rank, accumulates):
    model, batch = sharded_weight(), torch.tensor([[[1.0]], [[3.0]] * 3][rank])
    model.set_gradient_divide_factor(1.0)
    model.set_force_sum_reduction_for_comms(True)
    if accumulates:
        for _, scale, _ in accumulation_windows([batch], 2, len, backward_divides=False, summed_gradients=True):
            (model(batch)[:, 0].sum() * scale).backward()
    else:
        global_mean(model(batch)[:, 0], summed_gradients=True).backward()
    return model.weight.grad.full_tensor()[0].item()


@pytest.mark.skipif(torch.__version__ < "2.8", reason="its FSDP2 has no gradient divide factor")
@pytest.mark.parametrize("accumulates", [False, True])
def test_gradients_that_are_added_up(ranks, accumulates):
    assert ranks(2, summed_gradient, accumulates) == [2.5, 2.5]


def test_summed_gradients_must_be_a_bool():
    with pytest.raises(TypeError, match="summed_gradients"):
        global_mean(1.0, summed_gradients=2)
    with pytest.raises(TypeError, match="summed_gradients"):
        accumulation_windows([], 1, len, backward_divides=False, summed_gradients=None)


def end_on_a_shorter_window(rank, wrap):
    model, batches, steps = sharded_weight(), [torch.ones(1, 1)] * (4 - rank), []

    def train():
        for batch, scale, is_last in accumulation_windows(wrap(batches), 2, len, backward_divides=False):
            (model(batch).sum() * scale).backward()
            steps.append(is_last)

    with pytest.raises(SyncError, match=r"only 1 of 2 batches for window 2 on rank 1.*lockstep"):
        train()
    return steps


@pytest.mark.parametrize("wrap", [list, iter])
def test_under_fsdp_a_shorter_last_window_raises_on_all_ranks(ranks, wrap):
    assert ranks(2, end_on_a_shorter_window, wrap) == [[False, True]] * 2


def test_a_second_loop_is_empty_and_warns_once():
    steps = lockstep([1, 2])
    with pytest.warns(UserWarning, match="again for each epoch") as caught:
        assert [len(list(steps)) for _ in range(3)] == [2, 0, 0]
    assert len(caught) == 1


def test_taking_it_piece_by_piece_does_not_warn():
    steps = lockstep([1, 2, 3])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [len(list(islice(steps, 2))) for _ in range(3)] == [2, 1, 0]
        assert len(list(accumulation_windows(lockstep([1]), 2, lambda _: 1, backward_divides=False))) == 1
