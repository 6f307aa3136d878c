"""From a forward pass to the loss, accuracy and entropy of its tokens."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ddp_metrics.huggingface.alignment import Alignment, AlignmentFinder
from ddp_metrics.huggingface.compat import IGNORED, ForwardPass, Labels, facts_of
from ddp_metrics.huggingface.means import ACCURACY, ENTROPY, LOSS
from ddp_metrics.inputs import describe
from ddp_metrics.kernels.devices import transfer, widen
from ddp_metrics.tokens.statistics import token_statistics
from ddp_metrics.warn_once import WarnOnce


class Scores(NamedTuple):
    values: dict[str, Tensor]
    """By name, in the mask's shape. A bare loss is one mean."""
    mask: Tensor
    """Which places have a target. Its last column is that of the labels."""


class Unscorable(Exception):
    """A forward pass cannot be scored. The message gives the cause, for a warning."""


class Scorer:
    """Scores the forward passes of one model."""

    def __init__(self, model: Module, shift: bool | None, warn_once: WarnOnce) -> None:
        self._facts, self._shift, self._warn_once = facts_of(model), shift, warn_once
        self._alignment = AlignmentFinder(self._facts, shift, warn_once)

    def scores(self, forward: ForwardPass, labels: Labels) -> Scores:
        if labels.ids.ndim != 2 or labels.ids.is_floating_point():
            raise Unscorable(f"the labels are no token ids of shape [batch, length], but a {describe(labels.ids)}")
        if forward.logits is not None:
            return self._from_logits(forward, forward.logits, labels)
        if forward.log_probs is not None and forward.label_mask is not None:
            values = {LOSS: -forward.log_probs, ACCURACY: forward.is_top1, ENTROPY: forward.entropy}
            given = {name: value.clone() for name, value in values.items() if value is not None}
            return Scores(given, forward.label_mask.clone())
        if forward.loss is not None:
            return self._from_bare_loss(forward, forward.loss, labels)
        raise Unscorable("the model returns no `logits` and no `loss`")

    def _from_logits(self, forward: ForwardPass, logits: Tensor, labels: Labels) -> Scores:
        ids = _ids_on(logits.device, labels)
        if logits.ndim == 2 and len(logits) == ids.numel():
            logits = logits.unflatten(0, ids.shape)
        if logits.ndim != 3 or len(logits) != len(ids) or logits.shape[1] < ids.shape[1]:
            raise Unscorable(f"logits of shape {list(logits.shape)} do not fit labels of shape {list(ids.shape)}")
        is_declared = self._shift is not None or self._facts.is_causal is not None
        if not is_declared and logits.shape[-1] not in self._facts.vocabulary_sizes:
            raise Unscorable("the model is not known to be a language model. If it is one, pass `shift`")
        try:
            if not labels.are_shifted:
                self._alignment.check(forward, logits, ids, labels.inputs)
            if (alignment := Alignment.SAME_PLACE if labels.are_shifted else self._alignment.current) is None:
                raise Unscorable("neither the model's class nor its loss tells whether it shifts. Pass `shift`")
            found = token_statistics(*alignment.pair(logits, ids), IGNORED)
        except (TypeError, ValueError) as error:
            raise Unscorable(f"the logits and labels are refused: {str(error).rstrip('.')}") from error
        # Unlike a comparison, this keeps the NaN of broken logits.
        is_top1 = (1 - found.label_rank).clamp(min=0)
        return Scores({LOSS: found.losses, ACCURACY: is_top1, ENTROPY: found.entropy}, found.mask)

    def _from_bare_loss(self, forward: ForwardPass, loss: Tensor, labels: Labels) -> Scores:
        if not (self._facts.is_causal or self._shift):
            # Masked and encoder-decoder models often ignore the divisor that they are given.
            raise Unscorable("the model returns only a loss, and is not known to be causal")
        if forward.has_auxiliary_loss or self._facts.adds_router_loss:
            raise Unscorable("the model returns only a loss, and that holds an auxiliary loss too")
        self._warn_once(
            "bare loss",
            "The model returns no logits, so track() takes its loss for the plain cross-entropy of the labels, divided "
            "by `num_items_in_batch` if it was given that. It logs no `token_accuracy` or `token_entropy` from it.",
        )
        counts_first = labels.are_shifted or self._shift is False or self._facts.has_virtual_tokens
        mask = _ids_on(loss.device, labels)[:, 0 if counts_first else 1 :] != IGNORED
        # `DataParallel` gives a loss for each GPU's rows.
        losses = widen(loss, loss.device).reshape(-1)
        counts = torch.stack([rows.sum() for rows in mask.chunk(len(losses))])
        sums = losses * (counts if forward.loss_divisor is None else widen(forward.loss_divisor, loss.device))
        return Scores({LOSS: sums.where(counts > 0, 0).sum() / counts.sum()}, mask)


def _ids_on(device: torch.device, labels: Labels) -> Tensor:
    """A model of the user's may ignore another negative label than transformers' do."""
    ids = transfer(labels.ids, device).long()
    return ids.masked_fill(ids < 0, IGNORED)
