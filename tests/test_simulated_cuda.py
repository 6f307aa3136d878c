"""The simulated device is as strict as CUDA, and the code that is meant for a GPU runs on it."""

import warnings

import pytest
import torch
import torch.distributed as dist

from tests.support.simulated_cuda.child import on_simulated_cuda, on_simulated_ranks
from tests.support.simulated_cuda.timeline import StreamOrderError, recording


def values_and_devices():
    whole = torch.arange(6.0, device="cuda").view(2, 3).requires_grad_()
    (whole * whole).sum().backward()
    whole.grad[0].add_(torch.tensor(10))
    for other in (torch.ones(3), torch.ones(3, device="cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            whole + other
    with pytest.raises(RuntimeError, match="same device"):
        torch.zeros(()).add_(whole[0, 0])
    with pytest.raises(TypeError, match="numpy"):
        whole.grad.numpy()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:2")
    with torch.cuda.device(1):
        moved = whole.grad.cpu().cuda()
    return type(moved) is torch.Tensor, str(whole.device), str(moved.device), moved


@pytest.mark.sweep
def test_tensors_are_plain_hold_values_and_keep_to_their_device():
    expected = True, "cuda:0", "cuda:1", [[10, 12, 14], [6, 8, 10]]
    assert on_simulated_cuda(values_and_devices, devices=2) == expected


WAITS = ["x[0].item()", "x.tolist()", "host.cuda()", "x[x > 0]", "x.nonzero()", "x[[0]]", "x[0].copy_(host[0])"]
DOES_NOT_WAIT = ["x + host[0]", "host.cuda(non_blocking=True)", "x[x.long()]", "x[0].fill_(1)", "x.sum()"]


def those_that_wait():
    names = {"x": torch.ones(2, device="cuda"), "host": torch.ones(2)}
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        bool(names["x"][0])
    torch.cuda.set_sync_debug_mode("warn")
    for expression in WAITS + DOES_NOT_WAIT:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            eval(expression, names)
        names[expression] = len(caught)
    return [expression for expression in WAITS + DOES_NOT_WAIT if names[expression]]


@pytest.mark.sweep
def test_the_sync_debug_mode():
    assert on_simulated_cuda(those_that_wait) == WAITS


def read_on_a_side_stream():
    main, side, value = torch.cuda.current_stream(), torch.cuda.Stream(), torch.zeros(1, device="cuda")
    too_early = main.record_event()
    with recording() as entries:
        value.copy_(torch.ones(1).pin_memory(), non_blocking=True)
        written = main.record_event()
    torch.cuda._sleep(10**9)
    with torch.cuda.stream(side):
        side.wait_event(too_early)
        with pytest.raises(StreamOrderError, match="has not waited for copy_"):
            value.item()
        side.wait_event(written)
        found = value.item()
    was_busy = not main.query()
    value.item()
    copy, record = entries
    return (
        found,
        was_busy,
        main.query(),
        [place for place, *_ in copy.operands],
        record == ("record", written, main, ()),
    )


@pytest.mark.sweep
def test_streams_must_wait_for_what_they_read_and_for_nothing_else():
    assert on_simulated_cuda(read_on_a_side_stream) == (1, True, True, ["cuda:0", "pinned"], True)


def replay_a_graph():
    total, step, on_host = torch.zeros((), device="cuda"), torch.ones((), device="cuda"), torch.tensor(10.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total += step * on_host
    seen = [total.item()]
    for _ in range(2):
        graph.replay()
        seen.append(total.item())
        step += 1
        on_host += 1
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        total.item()
    return seen


@pytest.mark.sweep
def test_a_graph_runs_only_when_replayed_and_freezes_cpu_operands():
    assert on_simulated_cuda(replay_a_graph) == [0, 10, 30]


def memory_and_randomness():
    torch.cuda.reset_peak_memory_stats()
    before, host_state, state = torch.cuda.memory_allocated(), torch.get_rng_state(), torch.cuda.get_rng_state()
    is_unwritten = torch.empty(1000, device="cuda")[0].cpu().isnan()
    used = torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
    first, second = torch.rand(2, device="cuda"), torch.rand(2, device="cuda")
    torch.cuda.set_rng_state(state)
    draws = first.equal(second), first.equal(torch.rand(2, device="cuda")), host_state.equal(torch.get_rng_state())
    torch.cuda.empty_cache()
    torch.empty(1000, device="cuda:1")
    return is_unwritten, used, torch.cuda.memory_reserved(1) - torch.cuda.memory_allocated(1), draws


@pytest.mark.sweep
def test_memory_and_randomness_are_the_devices_own():
    assert on_simulated_cuda(memory_and_randomness, devices=2) == (True, (4000, 0), 4000, (False, True, True))


def reduce_under_nccl(rank):
    torch.cuda.set_device(rank)
    value = torch.tensor([rank + 1.0], device="cuda")
    work = dist.all_reduce(value, async_op=True)
    with pytest.raises(StreamOrderError, match="allreduce"):
        value.item()
    work.wait()
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(torch.ones(1, device="cuda:0"), group=dist.new_group())
    return value, value.device.index


@pytest.mark.sweep
def test_nccl():
    assert on_simulated_ranks(2, reduce_under_nccl) == [([3], 0), ([3], 1)]


@pytest.mark.sweep
def test_a_failure_in_the_child_fails_the_test():
    with pytest.raises(AssertionError, match="invalid device ordinal"):
        on_simulated_cuda(torch.Tensor.cuda, torch.ones(1), 5)
