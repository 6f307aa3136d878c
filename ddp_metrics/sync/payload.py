"""Joins what many parts have packed, and reduces it over the ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Final, NamedTuple
from weakref import finalize

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor

from ddp_metrics.kernels.devices import CPU, has_float64, leading_device, transfer, widen
from ddp_metrics.state.parts import Packed
from ddp_metrics.sync.collectives import gather_objects, outlive_worker, wait_for, watch
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.groups import ranks_of
from ddp_metrics.sync.rank_check import Agenda, excerpt, store_errors
from ddp_metrics.sync.streams import Bookmark
from ddp_metrics.sync.waiting import UNEVEN_RANKS, CollectiveWait, Wait, poll

MAX_GATHERED_BYTES: Final = 64 << 10
# The sums end with the two words of the fingerprint, and the number of ranks that have sent a letter.
_TRAILER: Final = 3


class Route(NamedTuple):
    """Whom to reduce with: a process group, through torchmetrics' `dist_sync_fn` if the user gave one."""

    group: Any
    gather: Callable[..., list[Tensor]] | None = None


class Payload:
    """The parts of one reduction on their way through a process group. Creating it starts the collectives."""

    def __init__(
        self, parts: Sequence[Packed], agenda: Agenda, group: dist.ProcessGroup, timeout: float | None
    ) -> None:
        self._parts, self._title, self._timeout, self._ranks = parts, excerpt(agenda.title), timeout, ranks_of(group)
        sums, peaks, per_rank = _tensors_of(parts)
        self.device = device = self._ranks.payload_device(leading_device([*sums, *peaks, *per_rank]))
        self._mail_round: int | None = None
        self.senders, has_posted = 0, False
        """How many ranks have sent a letter through the store, once the result has been verified."""
        if any(part.outgrown is not None for part in parts):
            letter = {index: part.outgrown[0] for index, part in enumerate(parts) if part.outgrown}
            letter = apply_to_collection(letter, Tensor, Tensor.cpu) if letter else letter
            with store_errors(self._title):
                self._mail_round = self._ranks.mailbox.post(letter)
            has_posted = bool(letter)
        self._each_width = sum(map(len, per_rank))
        if per_rank:
            # Adding up leaves each rank's numbers apart, since all others have zeros there.
            before, after = group.rank() * self._each_width, (group.size() - 1 - group.rank()) * self._each_width
            sums.append(
                torch.nn.functional.pad(torch.cat([widen(tensor, device) for tensor in per_rank]), (before, after))
            )
        # Two words that are short enough for their sums over all ranks to be exact.
        digest, length = agenda.digest(), 4 if has_float64(device) else 1
        fingerprint = [float(int.from_bytes(digest[start : start + length], "big")) for start in (0, 4)]
        self._expected: list[float] | None = [word * group.size() for word in fingerprint]
        sums.append(torch.tensor([*fingerprint, has_posted], dtype=torch.float64, device=CPU))

        # gloo writes the result from its own thread, where an inference tensor cannot be changed.
        with torch.inference_mode(False):
            self._sums = torch.cat([widen(tensor, device) for tensor in sums])
            self._peaks = torch.cat([transfer(tensor, device) for tensor in peaks]) if peaks else None
            self._addends: list[Tensor] = []
            # NCCL's first collective on a group waits for the other ranks.
            with CollectiveWait(self._title):
                self._works = [self._start_sum(group)]
                if self._peaks is not None:
                    self._works.append(dist.all_reduce(self._peaks, dist.ReduceOp.MAX, group=group, async_op=True))
        outlive_worker(group, self._works)
        self._watch = watch(self._title, group, self._works, device)
        if self._mail_round is not None:
            # An asynchronous result may never be asked for, and its letters must leave the store even then.
            abandon = self._ranks.mailbox.abandon
            self._if_dropped = finalize(self, abandon, self._mail_round, partial(_are_done, self._works))
        lists = [part.gathered for part in parts if part.gathered is not None]
        # Send CPU copies: a pickled view brings its whole storage, and a GPU tensor is unpickled onto the same GPU.
        on_host = apply_to_collection(lists, Tensor, lambda tensor: tensor.detach().to(CPU, copy=True))
        of_ranks = gather_objects(on_host, group, self._title) if lists else []
        self._gathered = [list(ranks) for ranks in zip(*of_ranks, strict=True)]

    def _start_sum(self, group: dist.ProcessGroup) -> Any:
        # Never choose by the payload's device: under gloo, an idle rank's is the CPU while its peers' is a GPU.
        if not self._ranks.reduces_on_host or self._sums.nbytes * group.size() > MAX_GATHERED_BYTES:
            return dist.all_reduce(self._sums, group=group, async_op=True)
        # gloo's all-reduce goes round its ring twice and its all-gather once, which halves a small payload's time.
        self._addends = [torch.empty_like(self._sums) for _ in range(group.size())]
        return dist.all_gather(self._addends, self._sums, group=group, async_op=True)

    def done(self) -> bool:
        return _are_done(self._works)

    def verify(self) -> None:
        """Wait, and read the fingerprint. On a GPU that is a host sync."""
        if self._expected is None:
            return
        self._wait()
        with Wait(self._title):
            if self._sums.is_cuda:
                # A read would wait too, but could not be interrupted.
                poll(Bookmark([self._sums.device]).is_reached)
            *fingerprint, senders = self._sums[-_TRAILER:].tolist()
        self._watch.end()
        if fingerprint != self._expected:
            raise SyncError(
                f"{self._title} was reduced with something else on another rank, so its value was dropped. Start the "
                "same reductions in the same order on every rank. If the ranks build this metric in different places, "
                "give it the same `name=` on each. A blocking compute() with `check_ranks=True` names both sides. "
                f"{UNEVEN_RANKS}"
            )
        self._expected, self.senders = None, int(senders)

    def unpack(self) -> list[Packed]:
        """What each part gets back; call it once. On a GPU it only orders the streams, unless states may grow."""
        if self._sums.is_cpu or self._mail_round is not None:
            self.verify()
        else:
            self._wait()
        size, letters = len(self._ranks.global_ranks), []
        per_rank = self._sums[-_TRAILER - size * self._each_width : -_TRAILER].view(size, self._each_width)
        if self._mail_round is not None:
            self._if_dropped.detach()
            with store_errors(self._title):
                letters = self._ranks.mailbox.collect(self._mail_round, self.senders)
        return _cut(self._parts, self._sums, self._peaks, per_rank, self._gathered, letters)

    def _wait(self) -> None:
        try:
            with CollectiveWait(self._title):
                for work in self._works:
                    wait_for(work, self._ranks, self._timeout if self._sums.is_cpu else None)
        except SyncError:
            self._watch.end()
            raise
        if self._addends:
            # Add the ranks one after another, so that every rank gets the same bits on any processor.
            self._sums = reduce(torch.add, self._addends)


def _are_done(works: Sequence[Any]) -> bool:
    return all(work.is_completed() for work in works)


def reduce_with_function(parts: Sequence[Packed], gather: Callable[..., list[Tensor]], group: Any) -> list[Packed]:
    """What each part gets back through a `dist_sync_fn`, which takes one tensor and returns that of each rank."""
    sums, peaks, per_rank = _tensors_of(parts)
    device, width = leading_device([*sums, *peaks, *per_rank]), sum(map(len, sums))
    ranks, highest = torch.zeros(1, 0, device=device), None
    if sums or per_rank:
        ranks = torch.stack(gather(torch.cat([widen(tensor, device) for tensor in (*sums, *per_rank)]), group=group))
    if peaks:
        highest = torch.stack(gather(torch.cat([transfer(tensor, device) for tensor in peaks]), group=group)).amax(0)
    gathered = []
    for items in (part.gathered for part in parts if part.gathered is not None):
        lengths = [int(length) for length in gather(torch.tensor([len(items)], device=device), group=group)]
        # Every rank must call the function equally often. As in torchmetrics, one with no item sends an empty tensor.
        padding = (items[:1] or [torch.empty(0, device=device)]) * (max(lengths) - len(items))
        rounds = [gather(item, group=group) for item in (*items, *padding)]
        gathered.append([[of_ranks[rank] for of_ranks in rounds[:length]] for rank, length in enumerate(lengths)])
    return _cut(parts, ranks[:, :width].sum(0), highest, ranks[:, width:], gathered, [])


def _tensors_of(parts: Sequence[Packed]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    return (
        [part.sums for part in parts if part.sums is not None],
        [part.peaks for part in parts if part.peaks is not None],
        [part.each for part in parts if part.each is not None],
    )


def _cut(
    parts: Sequence[Packed],
    sums: Tensor,
    peaks: Tensor | None,
    each: Tensor,
    gathered: list[list[Any]],
    letters: list[dict[int, Any]],
) -> list[Packed]:
    """Split the reduced tensors, so that each part gets back the slice that it sent."""
    pieces = []
    for whole, sent in zip((sums, peaks, each), _tensors_of(parts), strict=True):
        sizes = [tensor.shape[0] for tensor in sent]
        pieces.append(iter(whole[..., : sum(sizes)].split(sizes, -1) if whole is not None and sizes else ()))
    lists = iter(gathered)
    return [
        Packed(
            None if part.sums is None else next(pieces[0]),
            None if part.peaks is None else next(pieces[1]),
            None if part.each is None else next(pieces[2]),
            None if part.gathered is None else next(lists),
            [letter[index] for letter in letters if index in letter],
        )
        for index, part in enumerate(parts)
    ]
