"""Which of a machine's accelerators is this rank's, for a payload whose states are on the CPU."""

import os

import torch

from ddp_metrics.state.base import DEVICES_OF_STATES
from ddp_metrics.sync.errors import SyncError

_LOCAL_RANKS = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")


def own_device(kind: str) -> torch.device:
    """This rank's device. It raises rather than guess: if two ranks take the same GPU, NCCL refuses or hangs."""
    module = torch.get_device_module(kind)
    count, current = module.device_count(), module.current_device()
    # 0 is also the current device of a process that never chose one.
    if count == 1 or current != 0:
        return torch.device(kind, current)
    with_metrics = [device.index for device in DEVICES_OF_STATES if device.type == kind]
    with_memory = [index for index in range(count) if module.memory_reserved(index)]
    for used in (with_metrics, with_memory):
        if len(used) == 1:
            return torch.device(kind, used[0])
    # One rank on each machine may take device 0 on trust, since no other does.
    local_rank = next((os.environ[name] for name in _LOCAL_RANKS if name in os.environ), torch.distributed.get_rank())
    if int(local_rank) == 0 and (not with_memory or 0 in with_memory):
        return torch.device(kind, 0)
    raise SyncError(
        f"This metric is on the CPU, its process group needs a {kind} device, and nothing shows which of the {count} "
        f"belongs to rank {torch.distributed.get_rank()}. Pass `device_id=` to `init_process_group`, or move the "
        f"metric with `.to(device)`. For any device but 0, `torch.{kind}.set_device` is enough."
    )
