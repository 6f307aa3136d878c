"""Picks the one forward pass of a step that is scored."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.hooks import RemovableHandle

from ddp_metrics.huggingface import models
from ddp_metrics.huggingface.divisor import WatchedDivisor
from ddp_metrics.huggingface.scoring import Scorer, Scores, Unscorable


class WatchedStep:
    """Scores the step's first forward pass that has labels, and is one of the weights being trained.

    Label smoothing and a loss of the user's keep the labels from the model. So the very first such pass is scored
    against the batch's labels in any case, and stands unless one with labels follows.
    """

    def __init__(self, scorer: Scorer, batch: object, *, is_training: bool) -> None:
        # Read the labels now, because the Trainer pops them from the batch.
        self._scorer, self._batch_labels, self._is_training = scorer, models.labels_in(batch), is_training
        self._adapters = scorer.facts.adapters_in_use()
        self._has_seen_a_pass = False
        self._layers: list[Module] = []
        self._hooks: dict[int, list[RemovableHandle]] = {}
        self._divisor: Tensor | None = None
        self._uses_of_divisor: list[str] = []
        self.has_labels = self._is_looking = self._batch_labels is not None
        self.has_shift_labels = False
        self.scores: Scores | None = None
        self.obstacle = "it does not call the model" if self.has_labels else "it has no `labels`"

    @contextmanager
    def watching(self, model: Module) -> Iterator[None]:
        """The hooks last for this step only, since a model with a hook of ours could not be pickled."""
        self._layers = models.with_unwrapped(model)
        self._hook_from(0)
        try:
            yield
        finally:
            self._unhook_from(0)

    def _hook_from(self, outermost: int) -> None:
        for depth, layer in list(enumerate(self._layers))[outermost:]:
            self._hooks[depth] = [
                layer.register_forward_pre_hook(partial(self._before_forward, depth), with_kwargs=True),
                layer.register_forward_hook(partial(self._after_forward, depth), with_kwargs=True),
            ]

    def _unhook_from(self, outermost: int) -> None:
        for depth in range(outermost, len(self._layers)):
            for hook in self._hooks.pop(depth, ()):
                hook.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, depth: int, model: Module, args: Any, keywords: dict[str, Any]) -> Any:
        # A call of a wrapper is one pass. And neither the compiler nor `DataParallel` should meet our hooks inside it.
        self._unhook_from(depth + 1)
        divisor, self._divisor, self._uses_of_divisor = keywords.get(models.DIVISOR), None, []
        is_unknown = self._is_looking and torch.is_grad_enabled() not in self._scorer.divides_by_mode
        if (
            not is_unknown
            or models.labels_in(keywords) is None
            or type(divisor) is not Tensor
            or not models.runs_plainly(self._layers[depth:])
        ):
            return None
        self._divisor = divisor
        return args, {**keywords, models.DIVISOR: WatchedDivisor.of(divisor, self._uses_of_divisor)}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward(self, depth: int, model: Module, args: Any, keywords: dict[str, Any], output: object) -> None:
        """It reads the outputs at once, since the Trainer goes on to scale the loss in place."""
        self._hook_from(depth + 1)
        given, has_gradients = models.labels_in(keywords), torch.is_grad_enabled()
        if self._batch_labels is None or not self._is_looking or (given is None and self._has_seen_a_pass):
            return
        if (self._is_training and not has_gradients) or self._scorer.facts.adapters_in_use() != self._adapters:
            if not self._has_seen_a_pass:
                self.obstacle = "its only passes have no gradients, or other adapters than those being trained"
            return
        self._has_seen_a_pass, self._is_looking = True, given is None
        labels = given or self._batch_labels
        self.has_shift_labels = labels.are_shifted
        if self._divisor is not None:
            keywords = {**keywords, models.DIVISOR: self._divisor}
        forward = models.forward_pass(keywords, output, has_gradients=has_gradients)
        if self._divisor is not None:
            self._scorer.divides_by_mode[has_gradients] = bool(self._uses_of_divisor)
        try:
            with torch.no_grad():
                self.scores = self._scorer.scores(forward, labels)
        except Unscorable as obstacle:
            self.scores, self.obstacle = None, str(obstacle)
