"""Follows a Trainer through its steps, evaluations, logs and checkpoints."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.nn import Module

from ddp_metrics.huggingface import compat
from ddp_metrics.huggingface.means import LOSS, LOWER_IS_BETTER, SAMPLE_KEYS, SAMPLE_LOSS, Means
from ddp_metrics.huggingface.repeats import RepeatFinder, Repeats
from ddp_metrics.huggingface.scoring import Scorer
from ddp_metrics.huggingface.step import WatchedStep
from ddp_metrics.inputs import Value
from ddp_metrics.ledger.ledger import naming
from ddp_metrics.training.stream_padding import drawn_samples_counted
from ddp_metrics.warn_once import WarnOnce

T = TypeVar("T")


@dataclass
class _Evaluation:
    means: Means
    finder: RepeatFinder
    repeats: Repeats | None = None
    """The repeats in the latest batch."""


class TrackedRun:
    """The listener of `compat.connect`."""

    def __init__(self, trainer: compat.Trainer, shift: bool | None) -> None:
        self._trainer, self._warn_once = trainer, WarnOnce()
        self._interval = self._new_means("training")
        self._evaluation: _Evaluation | None = None
        self._step: WatchedStep | None = None
        self._is_in_stray_prediction = self._has_scored = False
        self._added: dict[str, float] = {}
        self._evaluation_keys: set[str] = set()
        self.use_shift(shift)
        self._prefer_low_values()
        if untested := compat.untested_parallelism(trainer):
            self._warn_once(
                "untested",
                f"track() is untested under {' and '.join(untested)}. Compare its `target_tokens` and its loss with a "
                "short run on one device.",
            )

    def use_shift(self, shift: bool | None) -> None:
        self._shift, self._model = shift, self._trainer.model
        assert self._model is not None
        self._scorer = Scorer(self._model, shift, self._warn_once)

    def add(
        self,
        name: str,
        value: Value,
        weight: Value | None,
        reduce_fx: Any = "mean",
        transform: Any = None,
        group: Any = None,
    ) -> None:
        """Add to the evaluation that is under way, or else to the training interval."""
        if (evaluation := self._evaluation) is None:
            if not self._is_in_stray_prediction:
                self._interval.ledger.log(name, value, weight, reduce_fx, transform, group)
            return
        if evaluation.repeats is not None and self._step:
            try:
                weight = evaluation.repeats.weight_without(name, value, weight)
            except (TypeError, ValueError) as error:
                raise naming(name, error) from None
        evaluation.means.ledger.log(name, value, weight, reduce_fx, transform, group)

    def training_starts(self, saved: object) -> None:
        self._interval.start_from(saved, self._trainer.state.global_step)
        self._prefer_low_values()
        compat.keep_out_of_the_default_objective(self._trainer, self._evaluation_keys)
        self._follow_the_model()

    def training_step(self, call: Callable[[], T], model: Module, batch: object) -> T:
        return call() if self._step else self._scored(call, model, batch, is_training=True)

    def evaluation_step(self, call: Callable[[], T], model: Module, batch: object) -> T:
        if self._step or self._is_in_stray_prediction:
            return call()
        if self._evaluation is not None:
            self._evaluation.repeats = self._evaluation.finder.in_next(batch)
            return self._scored(call, model, batch, is_training=False)
        # The user has called `prediction_step` outside an evaluation, so its values belong to no log.
        self._is_in_stray_prediction = True
        try:
            return call()
        finally:
            self._is_in_stray_prediction = False

    def evaluation(self, call: Callable[[], Any], loader: Any, prefix: str) -> Any:
        evaluation = _Evaluation(self._new_means("evaluation"), RepeatFinder(self._trainer, loader, self._warn_once))
        outer = self._evaluation, self._step
        self._evaluation, self._step = evaluation, None
        try:
            with drawn_samples_counted(loader):
                output = call()
        finally:
            self._evaluation, self._step = outer
        self._insert(
            output.metrics,
            {f"{prefix}_{name}": value for name, value in evaluation.means.take(self._warn_once).items()},
        )
        self._evaluation_keys.update(self._added)
        self._compare_with_the_trainers_loss(output.metrics, prefix)
        return output

    def _compare_with_the_trainers_loss(self, metrics: dict[str, Any], prefix: str) -> None:
        theirs = metrics.get(f"{prefix}_loss")
        if theirs is None or not self._scorer.has_plain_loss or not compat.reports_the_models_loss(self._trainer):
            return
        for key in self._added.keys() & {f"{prefix}_{LOSS}", f"{prefix}_{SAMPLE_LOSS}"}:
            is_chosen = compat.best_model_goes_by(self._trainer, LOSS if key.endswith(LOSS) else SAMPLE_LOSS)
            if abs(theirs - self._added[key]) > self._added[key] / 100 and not is_chosen:
                self._warn_once(
                    "other loss",
                    f"The Trainer's own `{prefix}_loss` is {theirs:.4g}, but the mean over all targets, `{key}`, is "
                    f"{self._added[key]:.4g}. To choose checkpoints by that, pass `metric_for_best_model={key!r}`.",
                )

    def interval_ends(self) -> dict[str, float]:
        return self._interval.take(self._warn_once)

    def log(self, call: Callable[[], T], logs: dict[str, Any], values: dict[str, float]) -> T:
        if values:
            self._insert(logs, values, compat.KEYS_OF_EVERY_LOG)
        ours = {key: value for key, value in self._added.items() if logs.get(key) is value}
        result = call()
        # A subclass's `log` may add its keys only now.
        self._warn_of_taken([key for key, value in ours.items() if logs.get(key, value) is not value])
        return result

    def batch_prepared(self, batch: object) -> None:
        if self._step is not None:
            self._step.take_as_its_own(batch)

    def checkpoint_entry(self) -> object:
        return self._interval.checkpoint_entry(self._trainer.state.global_step)

    def _scored(self, call: Callable[[], T], model: Module, batch: object, *, is_training: bool) -> T:
        self._follow_the_model()
        self._step = step = WatchedStep(self._scorer, batch, is_training=is_training)
        try:
            with step.watching(model):
                result = call()
            self._count(step, wants_scores=step.has_labels or compat.step_gave_a_loss(result))
        finally:
            self._step = None
        return result

    @torch.no_grad()
    def _count(self, step: WatchedStep, *, wants_scores: bool) -> None:
        if step.scores is not None:
            self._has_scored = True
            if not compat.repeats_a_neighbour(self._trainer, has_shift_labels=step.has_shift_labels):
                for name, value in step.scores.values.items():
                    self.add(name, value, step.scores.mask)
        elif wants_scores:
            self._warn_once(
                "unscored",
                f"track() takes no token metrics from steps like this one, only what `tracker.log` is given: "
                f"{step.obstacle}.",
                on_any_rank=self._has_scored,
            )

    def _follow_the_model(self) -> None:
        # `model_init` builds a new model for each run.
        if self._trainer.model is not self._model:
            self.use_shift(self._shift)

    def _new_means(self, of: str) -> Means:
        return Means(of, over_ranks=self._trainer.args.world_size > 1)

    def _insert(self, logs: dict[str, Any], values: dict[str, float], reserved: Container[str] = ()) -> None:
        self._added = {key: value for key, value in values.items() if key not in logs and key not in reserved}
        logs.update(self._added)
        self._warn_of_taken([key for key in values if key not in self._added])

    def _warn_of_taken(self, keys: list[str]) -> None:
        # A user's own key of a classifier's name wins without a word.
        for key in (key for key in keys if not key.endswith(SAMPLE_KEYS)):
            message = f"The Trainer logs a {key!r} of its own, so that is shown in place of the value from track()."
            self._warn_once(f"taken {key}", message)

    def _prefer_low_values(self) -> None:
        arguments = self._trainer.args
        if arguments.greater_is_better and any(
            compat.best_model_goes_by(self._trainer, key) for key in LOWER_IS_BETTER
        ):
            arguments.greater_is_better = False
            self._warn_once(
                "best model",
                f"track() has set `greater_is_better=False`. With `metric_for_best_model="
                f"{arguments.metric_for_best_model!r}`, the Trainer would have kept the worst model.",
            )
