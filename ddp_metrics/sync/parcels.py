"""Gathers objects that hold tensors. The tensors travel as tensors on the backend's device, and the rest by pickle."""

import io
import pickle
from typing import Any, Final

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_metrics.kernels.devices import CPU
from ddp_metrics.sync.collectives import gather_objects, outlive_worker, wait_for
from ddp_metrics.sync.groups import ranks_of
from ddp_metrics.sync.waiting import CollectiveWait

# Bytes can be viewed as another dtype only from a multiple of its size.
_ALIGNMENT: Final = 16


class Parcel(pickle.Pickler):
    """One rank's object, ready to travel. Creating it raises if the object cannot be pickled."""

    def __init__(self, content: Any) -> None:
        super().__init__(file := io.BytesIO())
        self._tensors: list[tuple[int, Tensor]] = []
        self._size = 0
        self.dump(content)
        self.clear_memo()
        self._pickled = file.getvalue()

    def persistent_id(self, given: Any) -> Any:
        if not isinstance(given, Tensor) or given.layout is not torch.strided:
            return None
        self._tensors.append((start := self._size, given.detach()))
        self._size += -(-given.nbytes // _ALIGNMENT) * _ALIGNMENT
        return start, given.dtype, tuple(given.shape)

    def gather(self, group: dist.ProcessGroup, title: str) -> list[Any]:
        """Each rank's object in rank order, with its tensors on the CPU. Call it once, on every rank."""
        ranks, contents = ranks_of(group), []
        # One rank sends at a time. So nothing is padded, and a GPU never holds more than one rank's tensors.
        for rank, (pickled, size) in enumerate(gather_objects((self._pickled, self._size), group, title)):
            # gloo writes the result from its own thread, where an inference tensor cannot be changed.
            with torch.inference_mode(False):
                flat = torch.empty(size, dtype=torch.uint8, device=ranks.payload_device(CPU))
                while rank == group.rank() and self._tensors:
                    start, tensor = self._tensors.pop()
                    _view(flat, start, tensor.dtype, tensor.shape).copy_(tensor)
                    del tensor
                if size:
                    with CollectiveWait(title):
                        work = dist.broadcast(flat, ranks.global_ranks[rank], group, async_op=True)
                        outlive_worker(group, [work])
                        wait_for(work, ranks)
                contents.append(_Opener(pickled, flat.cpu()).load())
                if ranks.reduces_on_host:
                    # The work is held on to, and must not keep the bytes alive.
                    flat.set_(torch.UntypedStorage())
        return contents


class _Opener(pickle.Unpickler):
    def __init__(self, pickled: bytes, flat: Tensor) -> None:
        super().__init__(io.BytesIO(pickled))
        self._flat = flat

    def persistent_load(self, place: Any) -> Tensor:
        view = _view(self._flat, *place)
        # A small view would keep all the bytes alive, and `torch.save` would write them with it.
        return view if 2 * view.nbytes > self._flat.nbytes else view.clone()


def _view(flat: Tensor, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return flat[start : start + torch.Size(shape).numel() * dtype.itemsize].view(dtype).view(shape)
