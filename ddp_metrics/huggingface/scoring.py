"""From a forward pass to the loss, accuracy and entropy of its tokens."""

from typing import Any, Final, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ddp_metrics.huggingface.alignment import Alignment, AlignmentFinder
from ddp_metrics.huggingface.divisor import divides_by_its_graph
from ddp_metrics.huggingface.means import ACCURACY, ENTROPY, LOSS, OF_SAMPLES
from ddp_metrics.huggingface.models import IGNORED, ForwardPass, Labels, facts_of
from ddp_metrics.inputs import describe
from ddp_metrics.kernels.devices import transfer, widen
from ddp_metrics.tokens.statistics import token_statistics
from ddp_metrics.warn_once import WarnOnce

_ROWS_TO_INSPECT: Final = 64
_MOST_LOOKS: Final = 8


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
        self.facts, self._shift, self._warn_once = facts_of(model), shift, warn_once
        self._alignment = AlignmentFinder(self.facts, shift, warn_once)
        self._divides: bool | None = True if self.facts.has_a_stock_forward else None
        """Whether the model divides its loss by `num_items_in_batch`."""
        self._has_seen_a_pass = False
        self._looks_left = _MOST_LOOKS
        self._overwrites_by_mode: dict[bool, bool] = {}
        self._has_plain_loss: bool | None = None

    @property
    def has_plain_loss(self) -> bool:
        """Whether the model's own loss is known to be the cross-entropy that we log."""
        return self._alignment.is_confirmed or bool(self._has_plain_loss)

    @property
    def needs_to_see_the_divisor(self) -> bool:
        """Whether the model may return only a loss, and no pass with a graph has shown how that is divided."""
        return self._divides is None and not self._has_seen_a_pass and bool(self.facts.is_causal or self._shift)

    def see_divisor(self, was_divided_by: bool | None) -> None:
        self._divides = was_divided_by

    def scores(self, forward: ForwardPass, labels: Labels) -> Scores:
        self._has_seen_a_pass = True
        logits, ids = forward.logits, labels.ids
        has_one_label = ids.ndim == 1 or (ids.shape[1:] == (1,) and self.facts.is_causal is None)
        if has_one_label and not ids.is_floating_point() and logits is not None and logits.ndim == 2:
            return self._from_class_logits(forward, logits, labels)
        if ids.ndim != 2 or ids.is_floating_point():
            raise Unscorable(f"the labels are no token ids of shape [batch, length] nor classes, but a {describe(ids)}")
        if logits is not None and (scores := self._from_logits(forward, logits, labels)) is not None:
            return scores
        if forward.log_probs is not None and forward.label_mask is not None:
            values = {LOSS: -forward.log_probs, ACCURACY: forward.is_top1, ENTROPY: forward.entropy}
            given = {name: value.clone() for name, value in values.items() if value is not None}
            self._has_plain_loss = not (forward.has_auxiliary_loss or self.facts.adds_router_loss)
            return Scores(given, forward.label_mask.clone())
        if forward.loss is not None:
            return self._from_bare_loss(forward, forward.loss, labels)
        raise Unscorable("the model returns no `logits` and no `loss`")

    def _from_class_logits(self, forward: ForwardPass, logits: Tensor, labels: Labels) -> Scores:
        ids = _ids_on(logits.device, labels).reshape(-1, 1)
        if len(logits) != len(ids) or logits.shape[1] < 2:
            raise Unscorable(f"logits of shape {list(logits.shape)} do not choose a class for {len(ids)} labels")
        try:
            found = token_statistics(logits, ids[:, 0], IGNORED)
            if self._has_plain_loss is None and forward.loss is not None:
                matches = self._alignment.matches(forward.loss, forward.loss_divisor, logits[:, None], ids)
                self._has_plain_loss = None if matches is None else bool(matches)
        except (TypeError, ValueError) as error:
            raise Unscorable(f"the logits and labels are refused: {str(error).rstrip('.')}") from error
        return Scores(dict(zip(OF_SAMPLES, (found.losses, _is_top1(found.label_rank)), strict=True)), found.mask)

    def _from_logits(self, forward: ForwardPass, logits: Tensor, labels: Labels) -> Scores | None:
        """None if the loss has overwritten them."""
        ids = _ids_on(logits.device, labels)
        if logits.ndim == 2 and len(logits) == ids.numel():
            logits = logits.unflatten(0, ids.shape)
        if logits.ndim != 3 or len(logits) != len(ids) or logits.shape[1] < ids.shape[1]:
            raise Unscorable(f"logits of shape {list(logits.shape)} do not fit labels of shape {list(ids.shape)}")
        is_declared = self._shift is not None or self.facts.is_causal is not None
        if not is_declared and logits.shape[-1] not in self.facts.vocabulary_sizes:
            raise Unscorable("the model is not known to be a language model. If it is one, pass `shift`")
        try:
            if self._are_overwritten(forward, logits, ids):
                return None
            if not labels.are_shifted:
                self._alignment.check(forward, logits, ids, labels.inputs)
            if (alignment := Alignment.SAME_PLACE if labels.are_shifted else self._alignment.current) is None:
                raise Unscorable("neither the model's class nor its loss tells whether it shifts. Pass `shift`")
            found = token_statistics(*alignment.pair(logits, ids), IGNORED)
        except (TypeError, ValueError) as error:
            raise Unscorable(f"the logits and labels are refused: {str(error).rstrip('.')}") from error
        return Scores({LOSS: found.losses, ACCURACY: _is_top1(found.label_rank), ENTROPY: found.entropy}, found.mask)

    def _are_overwritten(self, forward: ForwardPass, logits: Tensor, ids: Tensor) -> bool:
        """Some losses, such as Liger's unfused one, save memory by writing their gradient over the logits."""
        if forward.loss is None:
            return False
        if forward.has_gradients not in self._overwrites_by_mode and (ids != IGNORED).any():
            self._overwrites_by_mode[forward.has_gradients] = _look_like_a_gradient(
                logits, ids
            ) and not self._alignment.matches(forward.loss, forward.loss_divisor, logits, ids)
        return self._overwrites_by_mode.get(forward.has_gradients, False)

    def _from_bare_loss(self, forward: ForwardPass, loss: Tensor, labels: Labels) -> Scores:
        only = "the model returns only a loss" if forward.logits is None else "the model's loss overwrites its logits"
        if not (self.facts.is_causal or self._shift):
            raise Unscorable(f"{only}, and it is not known to be causal")
        if forward.has_auxiliary_loss or self.facts.adds_router_loss:
            raise Unscorable(f"{only}, and that holds an auxiliary loss too")
        if loss.ndim > 1 or loss.numel() > len(labels.ids):
            raise Unscorable(f"{only}, and that has the shape {list(loss.shape)}")
        counts_first = labels.are_shifted or self._shift is False or self.facts.has_virtual_tokens
        mask = _ids_on(loss.device, labels)[:, 0 if counts_first else 1 :] != IGNORED
        divisor = forward.loss_divisor
        if divisor is not None and not self._is_divided(forward.loss_node, divisor, mask, only):
            divisor = None
        cause = "The model returns no logits" if forward.logits is None else "The model's loss overwrites its logits"
        self._warn_once(
            "bare loss",
            f"{cause}, so track() takes its loss for the plain cross-entropy of the labels. It logs no "
            "`token_accuracy` or `token_entropy` from it.",
        )
        self._has_plain_loss = True
        # `DataParallel` gives a loss for each GPU's rows.
        losses = widen(loss, loss.device).reshape(-1)
        counts = torch.stack([rows.sum() for rows in mask.chunk(len(losses))])
        sums = losses * (counts if divisor is None else widen(divisor, loss.device))
        return Scores({LOSS: sums.where(counts > 0, 0).sum() / counts.sum()}, mask)

    def _is_divided(self, loss_node: Any, divisor: Tensor | float, mask: Tensor, only: str) -> bool:
        """Until that is known, this is a host sync."""
        # With no accumulation on one process the two are always equal, and then it does not matter.
        if self._divides is not None or not self._looks_left:
            return bool(self._divides)
        given, targets = float(divisor), float(mask.sum())
        if given == targets or not targets:
            self._looks_left -= given == targets and loss_node is not None
            return False
        self._divides = divides_by_its_graph(loss_node, given, targets)
        if self._divides is None:
            raise Unscorable(f"{only}, and it cannot be seen whether it divides that by `num_items_in_batch`")
        return self._divides


def _is_top1(label_rank: Tensor) -> Tensor:
    # Unlike a comparison, this keeps the NaN of broken logits.
    return (1 - label_rank).clamp(min=0)


def _look_like_a_gradient(logits: Tensor, ids: Tensor) -> bool:
    """That of a cross-entropy is small, and in each row it adds up to 0 or is negative only at the label."""
    if hasattr(logits, "placements"):
        return False
    rows, places = (ids != IGNORED).nonzero()[:_ROWS_TO_INSPECT].unbind(1)
    places = places + logits.shape[1] - ids.shape[1]
    found = logits[rows.repeat(2), torch.cat([places, places - 1]).clamp(min=0)].float()
    is_like = (found.sum(1).abs() <= found.abs().sum(1) / 100) | ((found < 0).sum(1) <= 1)
    return bool(is_like.all() & found.any() & (found.abs() <= 2).all())


def _ids_on(device: torch.device, labels: Labels) -> Tensor:
    """A model of the user's may ignore another negative label than transformers' do."""
    ids = transfer(labels.ids, device).long()
    return ids.masked_fill(ids < 0, IGNORED)
