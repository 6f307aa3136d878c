"""Every sample's outputs on every rank, each once."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from pickle import PicklingError
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddp_metrics.core.results import map_tensors
from ddp_metrics.inputs import describe
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.sync.groups import group_to_reduce_over, ranks_of
from ddp_metrics.sync.parcels import Parcel
from ddp_metrics.sync.rank_check import Agenda, agree, name_ranks
from ddp_metrics.training import sample_columns
from ddp_metrics.training.loaders import plain_loader, real_steps, source_of_batches
from ddp_metrics.training.padding import shard_of, size_and_real
from ddp_metrics.training.replay import replayed
from ddp_metrics.training.sample_columns import Column
from ddp_metrics.training.stream_padding import is_stream, real_in_last_batch

_AGENDA: Final = Agenda(
    "gather_samples()",
    advice="Every rank of the group must call it, even one with no batch. Use its result under `if rank == 0:`, not "
    "the call itself.",
)


class _Share(NamedTuple):
    """One rank's real samples."""

    form: Any
    """An entry with its path in the place of each column."""
    kinds: dict[str, str]
    columns: dict[str, Column]
    steps: Tensor
    """The batch of each row."""
    indices: Tensor | None
    """The place of each row in the dataset, if that is known."""
    shard: int | None
    """Which part of the dataset the loader serves, if it tells."""


def gather_samples(
    outputs: Sequence[Any], loader: Any = None, *, pad: float | None = None, process_group: Any = None
) -> Any:
    """The outputs of all ranks' samples, each once and in the dataset's order, on every rank and on the CPU.

    Call it on every rank, after the loop. Where the loader's order cannot be replayed, as for a stream or a random
    sampler, the samples come step by step, and rank by rank within a step. With no batch on any rank it gives ``[]``.

    Args:
        outputs: An entry for each batch of this rank's latest pass. An entry is a tensor or a NumPy array with a row
            for each sample, a list with an item for each, or a dict or tuple of those. The result has that form.
        loader: The loader that gave the batches. It tells which samples are repeats. With none, nothing is dropped.
        pad: The number that fills up tensors on the right, if they differ beyond the first dimension.
        process_group: The ranks that share out the samples; by default all.

    >>> from torch.utils.data import DataLoader
    >>> loader = DataLoader(["a", "bb", "ccc"], batch_size=2)
    >>> outputs = [{"text": batch, "length": torch.tensor([len(text) for text in batch])} for batch in loader]
    >>> gather_samples(outputs, loader)
    {'text': ['a', 'bb', 'ccc'], 'length': tensor([1, 2, 3])}
    """
    with torch.no_grad():
        if (group := group_to_reduce_over(process_group)) is None or group.size() == 1:
            share = _share_of(outputs, loader, pad)
            shares = [share._replace(columns=map_tensors(share.columns, lambda tensor: tensor.detach().cpu()))]
            del share
        else:
            shares = _shares_of_all_ranks(outputs, loader, pad, group)
        return _together(shares, pad)


def _shares_of_all_ranks(outputs: Any, loader: Any, pad: Any, group: Any) -> list[_Share]:
    """An error on one rank is raised on all, so that none is left waiting."""
    own_error = None
    try:
        parcel = Parcel(_share_of(outputs, loader, pad))
    except Exception as error:
        own_error = error
        parcel = Parcel((TypeError if isinstance(error, TypeError) else ValueError)(str(error)))
    ranks = ranks_of(group)
    agree(ranks, _AGENDA, {}, None)
    shares = parcel.gather(group, _AGENDA.title)
    if failed := [rank for rank, share in enumerate(shares) if isinstance(share, Exception)]:
        where, first = name_ranks([ranks.global_ranks[failed[0]]]), shares[failed[0]]
        raise type(first)(f"`gather_samples` on {where}: {first}") from own_error
    shards = [share.shard for share in shares if share.shard is not None]
    if len(set(shards)) < len(shards):
        raise ValueError(
            f"The ranks' loaders serve the parts {shards!r:.200} of the dataset, so samples would come more than once. "
            "Pass the data-parallel ranks as `process_group`, or no loader if each rank has a dataset of its own."
        )
    return shares


def _share_of(outputs: Any, loader: Any, pad: Any) -> _Share:
    if not isinstance(outputs, Sequence) or isinstance(outputs, (str, bytes)):
        raise TypeError(f"`outputs` must be a list with an entry for each batch, got {describe(outputs)}.")
    if pad is not None and not isinstance(pad, (int, float, np.number)):
        raise TypeError(f"`pad` must be a number or None, got {describe(pad)}.")
    if loader is not None:
        loader = plain_loader(loader)
        outputs = list(outputs)[: real_steps(loader, len(outputs))]
    entries = [sample_columns.columns_of(entry, f"outputs[{step}]") for step, entry in enumerate(outputs)]
    kinds = _kinds_in(entries[0]) if entries else {}
    sizes = [_size_of(entry, kinds, step) for step, entry in enumerate(entries)]
    real, indices, shard = sizes, None, None
    if loader is not None and is_stream(loader):
        real = [*sizes[:-1], real_in_last_batch(loader, sizes)] if sizes else []
    elif loader is not None:
        (real, indices), shard = _real_samples(loader, sizes), shard_of(loader)
    columns = {}
    for path in kinds:
        pieces = [
            sample_columns.for_travel(entry[path] if count == size else entry[path][:count])
            for entry, count, size in zip(entries, real, sizes, strict=True)
        ]
        columns[path] = sample_columns.joined(pieces, path, pad)
    form = sample_columns.map_columns(outputs[0], lambda path, _: path) if entries else None
    steps = torch.from_numpy(np.repeat(np.arange(len(real)), np.array(real, dtype=np.int64)))
    return _Share(form, kinds, columns, steps, indices, shard)


def _kinds_in(entry: dict[str, Column]) -> dict[str, str]:
    return {path: sample_columns.kind_of(column) for path, column in entry.items()}


def _size_of(entry: dict[str, Column], kinds: dict[str, str], step: int) -> int:
    if (found := _kinds_in(entry)) != kinds:
        raise ValueError(f"`outputs[{step}]` has another form than `outputs[0]`: {found!r:.200} and {kinds!r:.200}.")
    sizes = {path: len(column) for path, column in entry.items()}
    if len(set(sizes.values())) != 1:
        raise ValueError(f"All parts of `outputs[{step}]` must have a row for each sample, but have {sizes!r:.200}.")
    return next(iter(sizes.values()))


def _real_samples(loader: Any, sizes: list[int]) -> tuple[list[int], Tensor | None]:
    """How many rows of each entry are real, and the places of those in the dataset if they can be known."""
    if len(sizes) > len(loader):
        raise ValueError(
            f"`outputs` has {len(sizes)} entries, but the loader has {len(loader)} batches on this rank. Append one "
            "for each batch, and clear the list before each pass."
        )
    batches = [size_and_real(loader, step) for step in range(len(sizes))]
    source = source_of_batches(loader)
    if source is None:
        # Without a batch size, an item of the dataset may be a whole batch.
        real = [rows * is_real for rows, (_, is_real) in zip(sizes, batches, strict=True)]
        indices = _indices(loader.sampler, loader, iter, len(sizes))
        return real, None if indices is None else indices[: len(real)].repeat_interleave(_integers(real))
    for step, (rows, (size, count)) in enumerate(zip(sizes, batches, strict=True)):
        # The repeats may have been cut already, as the Lightning mixin does.
        if rows not in (size, count):
            raise ValueError(
                f"`outputs[{step}]` has {rows} rows, but that batch has {size} samples. A list counts as an item for "
                "each sample, and a tuple as several outputs, so you may need `tuple(...)` or `list(...)` around one."
            )
    starts = list(accumulate((size for size, _ in batches), initial=0))
    indices = _indices(source, loader, chain.from_iterable, starts[-1])
    real = [count for _, count in batches]
    if indices is None:
        return real, None
    is_real = torch.ones(starts[-1], dtype=torch.bool, device=CPU)
    for start, (size, count) in zip(starts, batches, strict=False):
        if count < size:
            is_real[start + count : start + size] = False
    return real, indices[: starts[-1]][is_real]


def _indices(sampler: Any, loader: Any, flatten: Any, least: int) -> Tensor | None:
    try:
        indices = replayed(sampler, loader.dataset, lambda drawn: list(flatten(drawn)))
        return _integers(indices) if indices is not None and len(indices) >= least else None
    except (PicklingError, RuntimeError, TypeError):
        # The sampler cannot be copied, or its indices are no integers.
        return None


def _integers(numbers: Iterable[Any]) -> Tensor:
    array = np.array(numbers)
    if array.size and (array.ndim != 1 or array.dtype.kind not in "iu"):
        raise TypeError("not integers")
    return torch.from_numpy(array.astype(np.int64))


def _together(shares: list[_Share], pad: float | None) -> Any:
    if not (shares := [share for share in shares if share.form is not None]):
        return []
    form, kinds = shares[0].form, shares[0].kinds
    if other := next((share.kinds for share in shares if share.kinds != kinds), None):
        raise ValueError(f"The ranks' outputs have different forms: {kinds!r:.200} and {other!r:.200}.")
    indices = [share.indices for share in shares if share.indices is not None]
    order = torch.cat(indices if len(indices) == len(shares) else [share.steps for share in shares]).argsort(
        stable=True
    )
    columns = {}
    for path, kind in kinds.items():
        column = sample_columns.in_order([share.columns.pop(path) for share in shares], order, path, pad)
        columns[path] = np.asarray(column) if kind == sample_columns.ARRAY else column
    return sample_columns.filled(form, columns)
