"""Small collectives that need no rank check, because every training step or epoch issues them on all ranks."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_metrics.kernels.reference import widen
from ddp_metrics.sync.groups import is_distributed, peers_of, resolve

T = TypeVar("T")


def sum_over_ranks(local: Tensor, group: Any) -> Tensor:
    """The sum in a new tensor on the backend's device, with no host sync."""
    if not is_distributed():
        return local.detach()
    group = resolve(group)
    # gloo writes the result from its own thread, where an inference tensor cannot be changed.
    with torch.inference_mode(False):
        payload = widen(local, peers_of(group).payload_device(local.device)).clone()
    dist.all_reduce(payload, group=group)
    return payload


def gather_objects(local: T, group: Any = None) -> list[T]:
    """Each rank's object, in rank order."""
    if not is_distributed():
        return [local]
    group = resolve(group)
    gathered = [local] * group.size()
    with torch.inference_mode(False):
        dist.all_gather_object(gathered, local, group=group)
    return gathered
