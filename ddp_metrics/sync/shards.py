"""The exchange between the ranks that share a vocabulary. It has no rank check of its own."""

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_metrics.kernels.devices import transfer
from ddp_metrics.sync.collectives import outlive_worker
from ddp_metrics.sync.groups import ranks_of


def stacked_over_ranks(local: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Each rank's tensor of one shape, along a new first dimension, with no host sync."""
    if torch.compiler.is_compiling():
        # The compiler can trace the collective, but not a look at the group's backend.
        parts = [torch.empty_like(local) for _ in range(group.size())]
        dist.all_gather(parts, local, group=group)
        return torch.stack(parts)
    ranks = ranks_of(group)
    if ranks.is_fake:
        return local.expand(group.size(), *local.shape)
    # gloo writes the result from its own thread, where an inference tensor cannot be changed.
    with torch.inference_mode(False):
        payload = transfer(local, ranks.payload_device(local.device))
        stacked = payload.new_empty(group.size(), *payload.shape)
        work = dist.all_gather(list(stacked.unbind()), payload, group=group, async_op=True)
    outlive_worker(group, [work])
    work.wait()
    return transfer(stacked, local.device)
