"""Per-token losses from logits: the checks, and the choice of path."""

from typing import Final

import torch
from torch import Tensor

from ddp_metrics.inputs import dense, describe, integer_tensor, replicated_value, whole_number
from ddp_metrics.kernels import chunked_logits
from ddp_metrics.kernels.devices import widest_dtype
from ddp_metrics.kernels.paths import LOGITS, BuildError

_KERNEL_DTYPES: Final = (torch.float16, torch.bfloat16, torch.float32)


def token_losses(logits: Tensor, target: Tensor, ignore_index: int | None = -100) -> tuple[Tensor, Tensor]:
    """The cross-entropy of each token in nats, and a mask that is False where the label is `ignore_index`.

    `logits` is ``[..., vocabulary]`` and `target` is ``[...]``. Both results have the target's shape and no gradient;
    the losses are float64, and 0 where ignored. Labels are not shifted, and views such as ``logits[:, :-1]`` are not
    copied. A label out of range is a `ValueError` on the CPU and a NaN loss on other devices.

    >>> token_losses(torch.zeros(2, 4), torch.tensor([3, -100]))
    (tensor([1.3863, 0.0000], dtype=torch.float64), tensor([ True, False]))
    """
    if not isinstance(logits, Tensor) or logits.dtype not in (*_KERNEL_DTYPES, torch.float64):
        raise TypeError(f"The logits must be a tensor of 16-, 32- or 64-bit floats, got {describe(logits)}.")
    if any(each.is_shard(logits.ndim - 1) or each.is_shard(-1) for each in getattr(logits, "placements", ())):
        raise ValueError(
            "The logits are a DTensor sharded over the vocabulary, so no rank can normalise them. Pass "
            "`logits.full_tensor()`, or give the loss from `loss_parallel` to `Perplexity`."
        )
    logits, target = dense(replicated_value(logits, "logits"), "logits").detach(), integer_tensor(target, "target")
    if logits.ndim == 0 or logits.shape[:-1] != target.shape or logits.shape[-1] == 0:
        cure = "To shift, pass `logits[:, :-1]` and `target[:, 1:]`."
        if logits.ndim > 2 and logits.shape[:1] + logits.shape[2:] == target.shape:
            cure = "If the vocabulary comes second, as for `cross_entropy`, transpose them: `logits.movedim(1, -1)`."
        raise ValueError(
            f"Logits of shape {list(logits.shape)} do not fit `target` of shape {list(target.shape)}: they need the "
            f"target's dimensions and then the vocabulary. {cure}"
        )
    if logits.device != target.device:
        raise ValueError(f"The logits are on {logits.device} but `target` is on {target.device}. Move it there.")
    ignore_index = checked_ignore_index(ignore_index)
    losses: tuple[Tensor, Tensor] = (_token_losses_op if torch.compiler.is_compiling() else _token_losses)(
        logits, target, ignore_index
    )
    return losses


def checked_ignore_index(given: object) -> int | None:
    return None if given is None else whole_number(given, "ignore_index", least=-(2**63), most=2**63 - 1)


def _empty_results(logits: Tensor, target: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(target.shape, dtype=widest_dtype(logits.device))
    return losses, logits.new_empty(target.shape, dtype=torch.bool)


def _token_losses(logits: Tensor, target: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    losses, mask = _empty_results(logits, target, ignore_index)
    if not target.numel():
        return losses, mask
    fits_kernel = logits.dtype in _KERNEL_DTYPES and type(logits) is Tensor and type(target) is Tensor
    if fits_kernel and (kernels := LOGITS.on(logits.device)) is not None:
        try:
            kernels.write_token_losses(logits, target, ignore_index, losses, mask)
            return losses, mask
        except BuildError as error:
            LOGITS.retire(error.__cause__ or error)
    chunked_logits.write_token_losses(logits, target, ignore_index, losses, mask)
    return losses, mask


_token_losses_op = torch.library.custom_op("ddp_metrics::token_losses", _token_losses, mutates_args=())
_token_losses_op.register_fake(_empty_results)
