"""Keeps the repeats that even out the ranks from counting in an evaluation."""

from collections.abc import Mapping, Sized
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import IterableDataset

from ddp_metrics.huggingface import compat
from ddp_metrics.inputs import Operand, Value, weighted
from ddp_metrics.kernels.devices import CPU, leading_device, transfer, widen
from ddp_metrics.training.padding import real_sample_mask
from ddp_metrics.training.rng import isolated_rng
from ddp_metrics.training.stream_padding import batch_size_of_a_shard, real_in_last_batch
from ddp_metrics.warn_once import WarnOnce


class Repeats:
    """The repeated samples in one batch that has any. They come after its real samples."""

    def __init__(self, real_samples: Tensor, real_tokens: Tensor | None, warn_once: WarnOnce) -> None:
        self._real_samples, self._real_tokens, self._warn_once = real_samples, real_tokens, warn_once

    def weight_without(self, name: str, value: Value, weight: Value | None) -> Tensor:
        """The weight for that update, with 0 for the repeats."""
        value, weight = weighted(value, weight)
        device = leading_device((value, weight))
        full = widen(weight, device)
        if not self._real_samples.any():
            return widen(0.0, device).expand(getattr(value, "shape", ()))
        if (real := self._mask_for(value)) is None:
            self._warn_once(
                f"repeats in {name}",
                f"The evaluation's {name.removeprefix('ddp_metrics/')!r} is not exact: the loader fills up its last "
                "batch with repeats, and this value cannot be split by sample. It is exact with an evaluation batch "
                "size of 1.",
                on_any_rank=True,
            )
            if (real := self._mask_for(weight)) is None:
                share = self._real_samples.double().mean().item()
                return (full * share).expand(torch.broadcast_shapes(full.shape, getattr(value, "shape", ())))
        return full.where(transfer(real, device), 0)

    def _mask_for(self, given: Operand) -> Tensor | None:
        shape = given.shape if isinstance(given, Tensor) else ()
        if shape[:1] == self._real_samples.shape:
            return self._real_samples.view(-1, *[1] * (len(shape) - 1))
        if self._real_tokens is not None and len(shape) == 2 and shape[0] == 1 and shape[1] > 1:
            # Shifting takes a place from the start, and virtual tokens add some there.
            return pad(self._real_tokens, (shape[1] - self._real_tokens.shape[1], 0), value=True)
        return None


class RepeatFinder:
    """Follows one pass over an evaluation's loader, and warns where it cannot be exact."""

    def __init__(self, trainer: compat.Trainer, loader: Any, warn_once: WarnOnce) -> None:
        self._loader, self._warn_once, self._batch_idx = loader, warn_once, -1
        self._rank = trainer.args.process_index
        self._is_sharded = trainer.args.world_size > compat.ranks_with_one_batch(trainer)
        if compat.may_drop_samples(trainer, loader):
            self._warn("`dataloader_drop_last` leaves out the samples of its last, short batches")

    def in_next(self, batch: object) -> Repeats | None:
        self._batch_idx += 1
        real = self._real_samples(batch) if self._is_sharded else None
        if real is None or real.all():
            return None
        return Repeats(real, self._real_tokens(batch, real) if real.any() else None, self._warn_once)

    def _real_samples(self, batch: object) -> Tensor | None:
        if compat.is_dispatched(self._loader):
            return compat.real_dispatched_rows(self._loader, batch, self._rank)
        try:
            if isinstance(getattr(self._loader, "dataset", None), IterableDataset):
                return self._real_samples_of_a_stream()
            return real_sample_mask(self._loader, self._batch_idx)
        except (TypeError, ValueError) as error:
            self._warn(f"it may count some samples twice. {str(error).rstrip('.')}")
            return None

    def _real_samples_of_a_stream(self) -> Tensor | None:
        """None for one that is sharded with no padding, as by files or by its own code."""
        if (size := batch_size_of_a_shard(self._loader)) is None:
            return None
        if self._loader.num_workers > isinstance(self._loader.dataset.dataset, Sized):
            self._warn("the loader's workers fill up the stream with repeats. Set `dataloader_num_workers=0`")
            return None
        if not self._loader.end_of_dataloader:
            return None
        return torch.arange(size, device=CPU) < real_in_last_batch(self._loader, [size] * (self._batch_idx + 1))

    def _real_tokens(self, batch: object, real: Tensor) -> Tensor | None:
        """The mask of real tokens in a padding-free batch, whose samples share one row.

        It reads the last batch's positions.
        """
        positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
        if not isinstance(positions, Tensor) or positions.shape[:-1] != (1,):
            return None
        starts = (positions[0] == positions[0, 0]).nonzero().view(-1).tolist()
        samples = int(real.sum())
        # With packing, a sample is several sequences. Padding is one more.
        end = starts[samples] if len(starts) == len(real) else self._length_of_first(samples)
        if end is None or end not in starts:
            return None
        return torch.arange(positions.shape[1], device=positions.device)[None] < end

    def _length_of_first(self, samples: int) -> int | None:
        if not compat.reads_in_order(self._loader):
            return None
        indices = next(islice(self._loader.batch_sampler, self._batch_idx, None))[:samples]
        # A dataset may draw random numbers, which training must not notice.
        with isolated_rng():
            rows = [self._loader.dataset[index] for index in indices]
        has_ids = all(isinstance(row, Mapping) and "input_ids" in row for row in rows)
        return sum(len(row["input_ids"]) for row in rows) if has_ids else None

    def _warn(self, cause: str) -> None:
        self._warn_once(cause, f"The evaluation's metrics from track() are not exact: {cause}.")
