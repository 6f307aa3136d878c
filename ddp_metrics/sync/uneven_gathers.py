"""Turns a user's own gather of unequal tensors into an error on every rank. gloo would abort, and NCCL hang."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from typing import Any, Final

import torch.distributed as dist
from torch import Tensor

from ddp_metrics.patching import wrapping_all
from ddp_metrics.sync.collectives import gather_objects
from ddp_metrics.sync.errors import SyncError

# The methods behind `all_gather`, `gather` and `all_gather_into_tensor`, whose name depends on torch's version.
_GATHERS: Final = ("allgather", "gather", "_allgather_base", "all_gather_single")


@contextmanager
def gathers_checked(is_needed: Callable[[], bool], cause: str) -> Iterator[None]:
    """Inside the block, the ranks compare sizes before each gather of this thread for which a check `is_needed`.

    Args:
        is_needed: It must give the same answer on all ranks.
        cause: What the error says after the sizes.
    """
    thread, is_checking = get_ident(), False

    def gather(found: Callable[..., Any], group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_checking
        if not is_checking and len(args) >= 2 and get_ident() == thread and is_needed():
            is_checking = True
            try:
                _require_fit(group, args[0], args[1], cause)
            finally:
                is_checking = False
        return found(group, *args, **kwargs)

    with ExitStack() as patches:
        for name in vars(dist.ProcessGroup).keys() & _GATHERS:
            patches.enter_context(wrapping_all(dist.ProcessGroup, name, gather))
        yield


def _require_fit(group: dist.ProcessGroup, outputs: Any, inputs: Any, cause: str) -> None:
    # A rank that receives nothing has no outputs.
    expected = [outputs.numel() / group.size()] * group.size() if isinstance(outputs, Tensor) else _sizes(outputs)
    of_ranks = gather_objects((sum(_sizes(inputs)), expected), group)
    sent = [size for size, _ in of_ranks]
    if any(sizes and sizes != sent for _, sizes in of_ranks):
        raise SyncError(f"The ranks gather tensors of unequal sizes, with {sent!r:.200} elements. {cause}")


def _sizes(tensors: Any) -> list[int]:
    return [tensors.numel()] if isinstance(tensors, Tensor) else [size for part in tensors for size in _sizes(part)]
