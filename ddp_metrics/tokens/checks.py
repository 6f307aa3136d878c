"""Logits and labels, checked once for everything that takes them."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ddp_metrics.inputs import dense, describe, integer_tensor, replicated_value, whole_number


class Shard(NamedTuple):
    """This rank's part of a vocabulary."""

    group: Any
    vocabulary: int
    start: int
    end: int


class Tokens(NamedTuple):
    """Plain tensors on one device, with no gradient."""

    logits: Tensor
    target: Tensor
    shard: Shard | None

    @property
    def vocabulary(self) -> int:
        return self.logits.shape[-1] if self.shard is None else self.shard.vocabulary


def checked_tokens(logits: Tensor, target: Tensor) -> Tokens:
    dtypes = torch.float16, torch.bfloat16, torch.float32, torch.float64
    if not isinstance(logits, Tensor) or logits.dtype not in dtypes:
        raise TypeError(f"The logits must be a tensor of 16-, 32- or 64-bit floats, got {describe(logits)}.")
    if (shard := _shard_of(logits)) is None:
        logits = replicated_value(logits, "logits")
    else:
        logits, target = logits.to_local(), _local_target(logits, target)  # type: ignore[attr-defined]
    logits, target = dense(logits, "logits").detach(), integer_tensor(target, "target")
    if logits.ndim == 0 or logits.shape[:-1] != target.shape or (shard.vocabulary if shard else logits.shape[-1]) == 0:
        cure = "To shift, pass `logits[:, :-1]` and `target[:, 1:]`."
        if logits.ndim > 2 and logits.shape[:1] + logits.shape[2:] == target.shape:
            cure = "If the vocabulary comes second, as for `cross_entropy`, transpose them: `logits.movedim(1, -1)`."
        raise ValueError(
            f"Logits of shape {list(logits.shape)}{' on this rank' if shard else ''} do not fit `target` of shape "
            f"{list(target.shape)}: they need the target's dimensions and then the vocabulary. {cure}"
        )
    if logits.device != target.device:
        raise ValueError(f"The logits are on {logits.device} but `target` is on {target.device}. Move it there.")
    return Tokens(logits, target, shard)


def ranks_with_these_tokens(logits: Any) -> list[list[int]]:
    """This rank and its neighbours, along each dimension of a DTensor's mesh that does not split the tokens."""
    if not hasattr(logits, "placements"):
        return []
    axes = [axis for axis, split in enumerate(_split_dimensions(logits)) if split in (None, logits.ndim - 1)]
    return [dist.get_process_group_ranks(logits.device_mesh.get_group(axis)) for axis in axes]


def checked_ignore_index(given: object) -> int | None:
    return None if given is None else whole_number(given, "ignore_index", least=-(2**63), most=2**63 - 1)


def _split_dimensions(given: Any) -> list[int | None]:
    """For each dimension of a DTensor's mesh, the dimension of the tensor that it splits."""
    # Not by `hasattr`, which the compiler of torch 2.8 cannot trace for a placement.
    return [
        None if placement.is_replicate() or placement.is_partial() else placement.dim % given.ndim
        for placement in given.placements
    ]


def _shard_of(logits: Any) -> Shard | None:
    if not hasattr(logits, "placements"):
        return None
    axes = [axis for axis, split in enumerate(_split_dimensions(logits)) if split == logits.ndim - 1]
    if not axes:
        return None
    is_strided = type(logits.placements[axes[0]]).__name__ == "_StridedShard"
    if len(axes) > 1 or is_strided or any(placement.is_partial() for placement in logits.placements):
        raise ValueError(
            f"The logits are a DTensor placed as {logits.placements}. Their vocabulary must be split into consecutive "
            "parts over one dimension of the mesh, and no placement may be partial. Redistribute them first."
        )
    mesh, vocabulary = logits.device_mesh, logits.shape[-1]
    # As `torch.chunk` splits, so the last parts may be short or empty.
    width = -(-vocabulary // mesh.size(axes[0]))
    start = min(mesh.get_coordinate()[axes[0]] * width, vocabulary)
    return Shard(mesh.get_group(axes[0]), vocabulary, start, min(start + width, vocabulary))


def _local_target(logits: Any, target: Any) -> Any:
    """The labels of this rank's tokens, if `target` is a DTensor that is split over tokens as the logits are."""
    if not hasattr(target, "placements") or target.device_mesh != logits.device_mesh:
        return target
    over_tokens = [None if split == logits.ndim - 1 else split for split in _split_dimensions(logits)]
    is_alike = _split_dimensions(target) == over_tokens and not any(
        placement.is_partial() for placement in target.placements
    )
    return target.to_local() if is_alike else target
