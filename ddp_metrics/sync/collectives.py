"""The collectives besides a payload's. They have no rank check of their own."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from datetime import timedelta
from math import inf
from time import monotonic
from typing import Any, Final, TypeVar
from weakref import ref

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_metrics.kernels.devices import CPU, is_capturing, widen
from ddp_metrics.sync.groups import GroupRanks, group_to_reduce_over, is_destroyed, is_distributed, ranks_of, resolve
from ddp_metrics.sync.waiting import LOOK_EVERY_SECONDS, CollectiveWait, Wait

T = TypeVar("T")

_latest_works: Final[deque[Any]] = deque(maxlen=4)


def outlive_worker(group: dist.ProcessGroup, works: Sequence[Any]) -> None:
    """Hold on to the latest works, so that gloo's thread is not the one to free them.

    Freeing takes the GIL. If DDP is just then destroying the group with the GIL held, the process hangs at exit.
    """
    if ranks_of(group).reduces_on_host:
        _latest_works.extend(works)


def wait_for(work: Any, ranks: GroupRanks, timeout: float | None = None) -> None:
    """Wait for a collective. Under NCCL that only orders the streams, and a timeout would abort the communicator."""
    deadline = monotonic() + (timeout or inf)
    # Wait in short slices, because `work.wait` does not return for Ctrl-C.
    while ranks.reduces_on_host and not work.is_completed():
        try:
            work.wait(timedelta(seconds=max(min(LOOK_EVERY_SECONDS, deadline - monotonic()), 0.001)))
            return
        except RuntimeError:
            if monotonic() >= deadline and not work.is_completed():
                raise
    work.wait()


def watch(title: str, group: dist.ProcessGroup, works: Sequence[Any], device: torch.device) -> Wait:
    """Log a warning if these collectives stay unfinished, even though this rank's host does not wait for them."""
    finished: list[Callable[[], bool]] = []
    if ranks_of(group).reduces_on_host:
        finished = [work.is_completed for work in works]
    elif not is_capturing(device) and not ranks_of(group).has_blocking_waits:
        # NCCL completes these futures from its own thread, which it lacks if its waits block. Some other backends have
        # no such futures. To ask the GPU from our thread instead would break the capture of a CUDA graph.
        with suppress(RuntimeError):
            finished = [work.get_future_result().done for work in works]
    known_group = ref(group)
    wait = Wait(title, lambda: all(is_done() for is_done in finished) or is_destroyed(known_group()))
    if finished:
        wait.begin()
    return wait


def warm_up(group: dist.ProcessGroup, preferred: torch.device) -> None:
    """Create the group's communicator now. NCCL does so in its first collective, which blocks on the other ranks."""
    ranks = ranks_of(group)
    if not ranks.reduces_on_host and not ranks.is_warm:
        sum_over_ranks(torch.zeros(1, device=ranks.payload_device(preferred)), group, "The start of reporting")
        ranks.is_warm = True


def sum_over_ranks(local: Tensor, group: Any, title: str = "A sum over the ranks") -> Tensor:
    """The sum in a new tensor on the backend's device, with no host sync. `title` names the caller in messages."""
    if torch.compiler.is_compiling() and is_distributed():
        # The compiler can trace the collective, but not a look at the group's backend.
        payload = local.detach().clone()
        dist.all_reduce(payload, group=resolve(group))
        return payload
    if (group := group_to_reduce_over(group)) is None:
        return local.detach()
    # gloo writes the result from its own thread, where an inference tensor cannot be changed.
    with torch.inference_mode(False):
        payload = widen(local, ranks_of(group).payload_device(local.device)).clone()
    with CollectiveWait(title):
        work = dist.all_reduce(payload, group=group, async_op=True)
        outlive_worker(group, [work])
        wait_for(work, ranks_of(group))
    if not ranks_of(group).reduces_on_host:
        # That wait has only ordered the streams.
        watch(title, group, [work], payload.device)
    return payload


def gather_objects(local: T, group: Any = None, title: str = "A gather from all ranks") -> list[T]:
    """Each rank's object, in rank order."""
    if (group := group_to_reduce_over(group)) is None:
        return [local]
    gathered = [local] * group.size()
    # The objects travel by way of the current device.
    device = ranks_of(group).payload_device(CPU)
    on_device = torch.cuda.device(device) if device.type == "cuda" else nullcontext()
    with torch.inference_mode(False), on_device, CollectiveWait(title):
        dist.all_gather_object(gathered, local, group=group)
    return gathered
