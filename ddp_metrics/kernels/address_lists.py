"""The addresses of many tables as one tensor on their device, so that one compiled kernel serves any number."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Final

import torch
from torch import Tensor

from ddp_metrics.kernels.devices import CPU, is_capturing, transfer

# A CUDA graph reads its list at every replay, and nothing tells us when the graph is gone.
_captured: Final[dict[int, Tensor]] = {}


def address_list(tables: Sequence[Tensor], device: torch.device) -> Tensor:
    return keep_for_graphs(_uploaded(tuple(map(Tensor.data_ptr, tables)), device), device)


def keep_for_graphs(listed: Tensor, device: torch.device) -> Tensor:
    """Call it whenever a launch uses the list."""
    if is_capturing(device):
        _captured[id(listed)] = listed
    return listed


# The key is the content, so an entry cannot go stale when a table moves.
@lru_cache(maxsize=256)
def _uploaded(addresses: tuple[int, ...], device: torch.device) -> Tensor:
    return transfer(torch.tensor(addresses, dtype=torch.int64, device=CPU), device)
