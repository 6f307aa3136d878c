"""Picks the one forward pass of a step that is scored."""

from typing import Any

import torch
from torch.nn import Module

from ddp_metrics.huggingface import compat
from ddp_metrics.huggingface.scoring import Scorer, Scores, Unscorable


class WatchedStep:
    """Scores the step's first forward pass that has labels.

    Label smoothing and a loss of the user's keep the labels from the model. So the step's very first pass is scored
    against the batch's labels in any case, and stands unless one with labels follows.
    """

    def __init__(self, scorer: Scorer, batch: object) -> None:
        # Read the labels now, because the Trainer pops them from the batch.
        self._scorer, self._batch_labels = scorer, compat.labels_in(batch)
        self._has_seen_a_pass = False
        self.has_labels = self._is_looking = self._batch_labels is not None
        self.has_shift_labels = False
        self.scores: Scores | None = None
        self.obstacle = "it does not call the `model` that it is given" if self.has_labels else "it has no `labels`"

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def after_forward(self, model: Module, args: object, keywords: dict[str, Any], output: object) -> None:
        """A forward hook. It reads the outputs at once, since the Trainer goes on to scale the loss in place."""
        given = compat.labels_in(keywords)
        if self._batch_labels is None or not self._is_looking or (given is None and self._has_seen_a_pass):
            return
        self._has_seen_a_pass, self._is_looking = True, given is None
        labels = given or self._batch_labels
        self.has_shift_labels = labels.are_shifted
        try:
            self.scores = self._scorer.scores(compat.forward_pass(keywords, output), labels)
        except Unscorable as obstacle:
            self.scores, self.obstacle = None, str(obstacle)
