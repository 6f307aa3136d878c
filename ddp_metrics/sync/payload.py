"""Packs many states into one tensor, and reduces it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import reduce
from typing import Any, Final, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_metrics.kernels.devices import CPU, leading_device, widen
from ddp_metrics.sync.collectives import outlive_worker
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.groups import peers_of
from ddp_metrics.sync.rank_check import Subject

MAX_GATHERED_BYTES: Final = 64 << 10


class Route(NamedTuple):
    """Whom to reduce with: a process group, through torchmetrics' `dist_sync_fn` if the user gave one."""

    group: Any
    gather: Callable[..., list[Tensor]] | None = None


class Parts(NamedTuple):
    """One member's flat tensors: one to add up over the ranks, and perhaps one to take the maximum of."""

    sums: Tensor
    peaks: Tensor | None = None


class Payload:
    """A snapshot of some states, on its way to being reduced. With no route it stays this rank's own."""

    def __init__(self, parts: Sequence[Parts], subject: Subject, route: Route | None, timeout: float | None) -> None:
        self._parts = [(len(part.sums), None if part.peaks is None else len(part.peaks)) for part in parts]
        self._title, self._timeout = subject.title, timeout
        self._works: list[Any] = []
        self._addends: list[Tensor] = []
        self._expected: list[float] | None = None
        sums = [part.sums for part in parts]
        peaks = [part.peaks for part in parts if part.peaks is not None]
        device = leading_device(sums)
        group = route.group if route is not None and route.gather is None else None
        if group is not None:
            device = peers_of(group).payload_device(device)
            # Two 32-bit words, whose sums over a million ranks are still exact.
            digest = subject.digest()
            fingerprint = [float(int.from_bytes(word, "big")) for word in (digest[:4], digest[4:])]
            self._expected = [word * group.size() for word in fingerprint]
            sums.append(torch.tensor(fingerprint, dtype=torch.float64, device=CPU))
        # gloo writes the result from its own thread, where an inference tensor cannot be changed.
        with torch.inference_mode(False):
            self._sums = torch.cat([widen(each, device) for each in sums])
            self._peaks = torch.cat([widen(each, device) for each in peaks]) if peaks else None
        self.device = device

        if group is not None:
            self._works.append(self._start_sum(group))
            if self._peaks is not None:
                self._works.append(dist.all_reduce(self._peaks, dist.ReduceOp.MAX, group=group, async_op=True))
            outlive_worker(group, self._works)
        elif route is not None and route.gather is not None:
            self._sums = torch.stack(route.gather(self._sums, group=route.group)).sum(0)
            if self._peaks is not None:
                self._peaks = torch.stack(route.gather(self._peaks, group=route.group)).amax(0)

    def _start_sum(self, group: dist.ProcessGroup) -> Any:
        # Never by the payload's device: under gloo, an idle rank's is the CPU while its peers' is a GPU.
        if not peers_of(group).reduces_on_host or self._sums.nbytes * group.size() > MAX_GATHERED_BYTES:
            return dist.all_reduce(self._sums, group=group, async_op=True)
        # gloo's all-reduce goes round its ring twice and its all-gather once, which halves a small payload's time.
        with torch.inference_mode(False):
            self._addends = [torch.empty_like(self._sums) for _ in range(group.size())]
        return dist.all_gather(self._addends, self._sums, group=group, async_op=True)

    def done(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def verify(self) -> None:
        """Wait, and read the fingerprint. On a GPU that is a host sync."""
        self._wait()
        if self._expected is not None and self._sums[-2:].tolist() != self._expected:
            raise SyncError(
                f"{self._title} was reduced with something else on another rank, so its value was dropped. Start the "
                "same reductions in the same order on every rank. If the ranks build this metric in different places, "
                "give it the same `name=` on each. A blocking compute() with `check_ranks=True` names both sides."
            )
        self._expected = None

    def unpack(self) -> list[Parts]:
        """The reduced parts. On a GPU this only orders the streams."""
        if self._sums.is_cpu:
            self.verify()
        else:
            self._wait()
        unpacked, sums_at, peaks_at = [], 0, 0
        for sums, peaks in self._parts:
            highest = None if peaks is None or self._peaks is None else self._peaks[peaks_at : peaks_at + peaks]
            unpacked.append(Parts(self._sums[sums_at : sums_at + sums], highest))
            sums_at, peaks_at = sums_at + sums, peaks_at + (peaks or 0)
        return unpacked

    def _wait(self) -> None:
        # A wait with a timeout would block the host under NCCL, and abort the communicator when it expires.
        limit = [timedelta(seconds=self._timeout)] if self._timeout is not None and self._sums.is_cpu else []
        try:
            for work in self._works:
                work.wait(*limit)
        except RuntimeError as error:
            raise SyncError(
                f"The collective of {self._title} failed: another rank has died, or never started it. See the other "
                f"ranks' logs and restart the job, for the process group may be unusable. Cause: {error}"
            ) from error
        if self._addends:
            # One after another, so that every rank gets the same bits on any processor.
            self._sums = reduce(torch.add, self._addends)
