"""Which logits predict which label."""

from enum import Enum, auto
from math import ceil, inf, isfinite
from typing import Final

import torch
from torch import Tensor

from ddp_metrics.huggingface.models import IGNORED, ForwardPass, ModelFacts
from ddp_metrics.inputs import replicated_value
from ddp_metrics.kernels.devices import transfer, widen
from ddp_metrics.tokens.losses import token_losses
from ddp_metrics.warn_once import WarnOnce

_MOST_CHECKS: Final = 8


class Alignment(Enum):
    """Logits that are longer than the labels have their extra places first."""

    SAME_PLACE = auto()
    NEXT = auto()
    """The logits at t predict the label at t + 1. The last extra place predicts the first label."""
    NEXT_WITHOUT_FIRST = auto()
    """As `NEXT`, for a model that does not predict the first label from an image before it."""

    def pair(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Views of both that belong together, place by place. They reach to the last label."""
        end = logits.shape[1] - (self is not Alignment.SAME_PLACE)
        length = min(end, labels.shape[1] - (self is Alignment.NEXT_WITHOUT_FIRST))
        return logits[:, end - length : end], labels[:, labels.shape[1] - length :]


class AlignmentFinder:
    """Starts from what the model's class suggests, and checks that against the model's own loss.

    One check settles it, as a rule. Another follows only if the batch could not tell the alignments apart, or if it
    spoke against the class, since a loss with further terms may match the wrong one by chance.
    """

    def __init__(self, facts: ModelFacts, shift: bool | None, warn_once: WarnOnce) -> None:
        says_next = facts.is_causal if shift is None else shift
        self._inferred = None if says_next is None else Alignment.NEXT if says_next else Alignment.SAME_PLACE
        self._has_virtual_tokens, self._warn_once = facts.has_virtual_tokens, warn_once
        self._checks_left, self._is_chosen = _MOST_CHECKS, shift is not None
        self.current = self._inferred
        self.is_confirmed = False
        """Whether the model's loss has been seen to be the plain cross-entropy under the current alignment."""

    def check(self, forward: ForwardPass, logits: Tensor, labels: Tensor, inputs: Tensor | None) -> None:
        """Check the alignment on this batch, if it is not settled yet. This is the only host sync between logs."""
        if not self._checks_left:
            return
        if forward.loss is None:
            if (
                not self._is_chosen
                and inputs is not None
                and inputs.shape == labels.shape
                and self._inferred is not Alignment.SAME_PLACE
            ):
                self._check_against_inputs(inputs, labels)
        elif not (forward.has_auxiliary_loss and self._inferred):
            self._check_against_loss(forward.loss, forward.loss_divisor, logits, labels, inputs)

    def _check_against_inputs(self, inputs: Tensor, labels: Tensor) -> None:
        """A loss of the user's may go with labels that the dataset has shifted already."""
        self._checks_left -= 1
        are_inputs, are_next = _compared(inputs, labels)
        if are_next and not are_inputs:
            self.current = Alignment.SAME_PLACE
        if not (are_next and are_inputs):
            self._checks_left = 0

    def _check_against_loss(
        self, loss: Tensor, divisor: Tensor | float | None, logits: Tensor, labels: Tensor, inputs: Tensor | None
    ) -> None:
        self._checks_left -= 1
        if (matches := self.matches(loss, divisor, logits, labels)) is None:
            return
        self.is_confirmed = bool(matches)
        if self._is_chosen:
            # Whether the first label counts is no part of the choice.
            fitting = [
                match for match in matches if (match is Alignment.SAME_PLACE) == (self.current is Alignment.SAME_PLACE)
            ]
            self.current = self.current if self.current in matches or not fitting else fitting[0]
            self.is_confirmed, self._checks_left = bool(fitting), 0
            if not fitting:
                self._warn_unconfirmed()
            return
        if not matches:
            self.current, self._checks_left = self._inferred, 0
            self._warn_unconfirmed()
            return
        if len(matches) == 1 and (self._inferred is None or self.current in matches):
            self._checks_left = 0
        if len(matches) > 1 and Alignment.SAME_PLACE in matches:
            self._break_tie(inputs, labels)
        if self.current not in matches:
            self.current = matches[0]

    def matches(
        self, loss: Tensor, divisor: Tensor | float | None, logits: Tensor, labels: Tensor
    ) -> list[Alignment] | None:
        """The alignments whose cross-entropy is the model's loss, the closest first. None if it tells nothing."""
        candidates = [Alignment.NEXT, Alignment.SAME_PLACE]
        if logits.shape[1] > labels.shape[1] and not self._has_virtual_tokens:
            candidates.append(Alignment.NEXT_WITHOUT_FIRST)
        errors, tolerance = (
            _errors(candidates, loss, divisor, logits, labels),
            max(1e-5, 4 * torch.finfo(loss.dtype).eps),
        )
        fitting = [candidate for candidate in errors if errors[candidate] <= tolerance]
        return sorted(fitting, key=errors.__getitem__) if errors else None

    def _break_tie(self, inputs: Tensor | None, labels: Tensor) -> None:
        """Choose where both alignments fit: an untrained model's losses are close, and 16 bits hide the difference."""
        if self._inferred is Alignment.SAME_PLACE:
            return
        if inputs is not None and inputs.shape == labels.shape:
            are_inputs, are_next = _compared(inputs, labels)
            if self._inferred is None:
                # A model that shifts is given its own inputs as labels.
                self.current = Alignment.NEXT if are_inputs else Alignment.SAME_PLACE
            elif are_next and not are_inputs:
                self.current = Alignment.SAME_PLACE
        elif self._inferred is None:
            self._warn_once(
                "tied",
                "The model's loss fits its labels whether they are shifted or not, and nothing else tells which is "
                "meant, so the token metrics from track() may be wrong. Pass `shift`.",
            )

    def _warn_unconfirmed(self) -> None:
        source = "you have chosen" if self._is_chosen else "its class suggests, nor with the other"
        if self._inferred is not None:
            self._warn_once(
                "unconfirmed",
                "The model's loss is not the plain cross-entropy of its logits and labels with "
                f"`shift={self._inferred is Alignment.NEXT}`, as {source}. track() logs that cross-entropy all the "
                "same, for every label of 0 or more. That is right if the loss only has further terms or weights.",
            )


def _compared(inputs: Tensor, labels: Tensor) -> tuple[bool, bool]:
    """Whether the labels are the inputs at the same places, and whether they are those at the next."""
    inputs, is_target = transfer(inputs, labels.device), labels != IGNORED
    # A row's last label has no next input.
    has_next = is_target[:, :-1] & is_target[:, 1:]
    same, following = (labels == inputs) | ~is_target, (labels[:, :-1] == inputs[:, 1:]) | ~has_next
    are_inputs, are_next = torch.stack([same.all(), following.all()]).tolist()
    return are_inputs, are_next


def _errors(
    candidates: list[Alignment], loss: Tensor, divisor: Tensor | float | None, logits: Tensor, labels: Tensor
) -> dict[Alignment, float]:
    """How far each candidate's cross-entropy is from the model's loss. Empty if that loss tells nothing.

    The loss may be the batch's mean, or its share of the accumulation window's mean.
    """
    # `DataParallel` gives a loss for each GPU's rows, of which the first will do.
    rows = ceil(len(labels) / loss.numel())
    numbers: list[Tensor | float] = [replicated_value(loss, "loss").reshape(-1)[0], 0.0 if divisor is None else divisor]
    for candidate in candidates:
        losses, mask = token_losses(*candidate.pair(logits[:rows], labels[:rows]), IGNORED)
        numbers += [losses.sum(), mask.sum()]
    model_loss, window, *totals = torch.stack([widen(number, logits.device) for number in numbers]).tolist()
    if not isfinite(model_loss) or model_loss == 0:
        return {}
    # The error is relative, but in nats per token for a small loss, which float32 does not get to five digits.
    return {
        candidate: min(abs(total - model_loss * tokens) for tokens in (count, window)) / max(total, count)
        if count
        else inf
        for candidate, total, count in zip(candidates, totals[::2], totals[1::2], strict=True)
    }
