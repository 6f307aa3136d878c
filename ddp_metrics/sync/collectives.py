"""The collectives besides a payload's. They have no rank check of their own."""

from collections import deque
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, Final, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics.utilities.distributed import gather_all_tensors

from ddp_metrics.kernels.devices import CPU, transfer, widen
from ddp_metrics.sync.groups import group_to_reduce_over, is_distributed, ranks_of, resolve

T = TypeVar("T")

_latest_works: Final[deque[Any]] = deque(maxlen=4)


def outlive_worker(group: dist.ProcessGroup, works: Iterable[Any]) -> None:
    """Hold on to the latest works, so that gloo's thread is not the one to free them.

    That takes the GIL. If DDP is just then destroying the group with the GIL held, the process hangs on its way out.
    """
    if ranks_of(group).reduces_on_host:
        _latest_works.extend(works)


def warm_up(group: dist.ProcessGroup, preferred: torch.device) -> None:
    """Create the group's communicator now. NCCL does so in its first collective, which blocks on the other ranks."""
    ranks = ranks_of(group)
    if not ranks.reduces_on_host and not ranks.is_warm:
        sum_over_ranks(torch.zeros(1, device=ranks.payload_device(preferred)), group)
        ranks.is_warm = True


def sum_over_ranks(local: Tensor, group: Any) -> Tensor:
    """The sum in a new tensor on the backend's device, with no host sync."""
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
    work = dist.all_reduce(payload, group=group, async_op=True)
    outlive_worker(group, [work])
    work.wait()
    return payload


def gather_objects(local: T, group: Any = None) -> list[T]:
    """Each rank's object, in rank order."""
    if (group := group_to_reduce_over(group)) is None:
        return [local]
    gathered = [local] * group.size()
    # The objects travel by way of the current device.
    device = ranks_of(group).payload_device(CPU)
    with torch.inference_mode(False), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        dist.all_gather_object(gathered, local, group=group)
    return gathered


def gather_state(local: Tensor, group: Any = None) -> list[Tensor]:
    """torchmetrics' own gather, from any device, and safe for a rank whose list holds no item or one scalar.

    There its tensor has another dtype or number of dimensions than its peers', which aborts the process.
    """
    if (group := group_to_reduce_over(group)) is None:
        return [local]
    home, device = local.device, ranks_of(group).payload_device(local.device)
    layouts = gather_objects((local.dtype, local.shape), group)
    if any(shape for _, shape in layouts):
        dtype, shape = max(layouts, key=lambda layout: layout[1].numel())
        local = torch.atleast_1d(local) if local.numel() else local.new_empty((0, *shape[1:]), dtype=dtype)
    # torchmetrics starts with a barrier, which takes the current device.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        return [transfer(each, home) for each in gather_all_tensors(transfer(local, device), group)]
