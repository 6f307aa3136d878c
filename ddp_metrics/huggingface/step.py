"""Picks the one forward pass of a step that is scored."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import DataParallel, Module
from torch.utils.hooks import RemovableHandle

from ddp_metrics.huggingface import models
from ddp_metrics.huggingface.divisor import WatchedDivisor
from ddp_metrics.huggingface.scoring import Scorer, Scores, Unscorable


class WatchedStep:
    """Scores one forward pass of the step, which is one of the weights being trained.

    A pass on the batch's own inputs goes before any other, then one with labels, and then an earlier one. Label
    smoothing and a user's own loss keep the labels from the model, so a pass with none is scored against the batch's.
    """

    def __init__(self, scorer: Scorer, batch: object, *, is_training: bool) -> None:
        # Read the batch now, because the Trainer pops the labels from it.
        self._scorer, self._batch_labels, self._is_training = scorer, models.labels_in(batch), is_training
        self._inputs, self._adapters = [models.main_input_of(batch)], scorer.facts.adapters_in_use(batch)
        self._layers: list[Module] = []
        self._hooks: dict[int, list[RemovableHandle]] = {}
        self.has_labels = self._batch_labels is not None
        self._watches_divisor = self.has_labels and not is_training and scorer.needs_to_see_the_divisor
        self._best: tuple[bool, bool] | None = None
        """Of the pass that has been scored: whether it had the batch's own inputs, and whether it had labels."""
        self.has_shift_labels = False
        self.scores: Scores | None = None
        self.obstacle = "it does not call the model" if self.has_labels else "it has no `labels`"

    def take_as_its_own(self, copy_of_the_batch: object) -> None:
        self._inputs.append(models.main_input_of(copy_of_the_batch))

    @contextmanager
    def watching(self, model: Module) -> Iterator[None]:
        """The hooks last for this step only, since a model with a hook of ours could not be pickled."""
        self._layers = models.with_unwrapped(model)
        self._hook_from(0)
        try:
            # The compiler cannot trace a watched divisor.
            with torch.compiler.set_stance("force_eager") if self._watches_divisor else nullcontext():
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
        divisor = keywords.get(models.DIVISOR)
        if not self._watches_divisor or type(divisor) is not Tensor or isinstance(model, DataParallel):
            return None
        return args, {**keywords, models.DIVISOR: WatchedDivisor.of(divisor, set())}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _after_forward(self, depth: int, model: Module, args: Any, keywords: dict[str, Any], output: object) -> None:
        """It reads the outputs at once, since the Trainer goes on to scale the loss in place."""
        self._hook_from(depth + 1)
        given, has_gradients = models.labels_in(keywords), torch.is_grad_enabled()
        merit = any(value is own for value in (*args, *keywords.values()) for own in self._inputs), given is not None
        if self._batch_labels is None or (self._best is not None and merit <= self._best):
            return
        if (self._is_training and not has_gradients) or self._scorer.facts.adapters_in_use(keywords) != self._adapters:
            if self._best is None:
                self.obstacle = "its only passes have no gradients, or other adapters than those being trained"
            return
        self._best, labels = merit, given or self._batch_labels
        self.has_shift_labels = labels.are_shifted
        if isinstance(divisor := keywords.get(models.DIVISOR), WatchedDivisor):
            self._scorer.see_divisor(divisor.was_divided_by)
            keywords = {**keywords, models.DIVISOR: divisor.as_subclass(Tensor)}
        try:
            shape, whole = labels.ids.shape, self._batch_labels.ids.shape
            if shape != whole and shape[1:] == whole[1:]:
                raise Unscorable(f"the model is given {shape[0]} rows of a batch of {whole[0]}")
            with torch.no_grad():
                self.scores = self._scorer.scores(
                    models.forward_pass(keywords, output, has_gradients=has_gradients), labels
                )
        except Unscorable as obstacle:
            self.scores, self.obstacle = None, str(obstacle)
