"""All that `self.log` has been given in one loop, and its way to values over all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torchmetrics import Metric

from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.exact_member import exact_member_of
from ddp_metrics.core.step_states import StepStates
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.lightning import compat
from ddp_metrics.lightning.compat import Trainer, Values
from ddp_metrics.lightning.evaluation_steps import EvaluationSteps
from ddp_metrics.lightning.logged import Key, Logged, LoggedMetric, LoggedNumber, Sums
from ddp_metrics.lightning.logging_round import Round
from ddp_metrics.reporting.report import flat_values
from ddp_metrics.sync.collectives import gather_objects
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.groups import global_rank


class Ledger:
    def __init__(self, trainer: Trainer, results: Any, *, is_training: bool) -> None:
        self.trainer, self.results, self._is_training = trainer, results, is_training
        self.by_call: dict[tuple[Any, ...], Any] = {}
        """By the arguments of `self.log`, so that a call that has been checked once is not checked again."""
        self.logged: dict[Key, Logged] = {}
        self._metrics: list[LoggedMetric] = []
        self.step = 0
        self.batch_size: int | None = None
        self.is_stale = False
        """Whether anything has been logged since the latest reduction."""
        self._step_states: list[StepStates] | None = None
        """Those of the module's metrics, from an epoch's first batch on."""
        self._was_epoch_refreshed = False
        self._agreed: list[Key] = []
        """The keys that all ranks know of, in the order in which they travel."""
        self._batches = EvaluationSteps()

    def entry_for(self, key: Key) -> Logged:
        if key not in self.logged:
            if key.metric_path is None:
                self.logged[key] = LoggedNumber(key)
            else:
                self._metrics.append(LoggedMetric(key, member_for(self._metric_at(key.metric_path))))
                self.logged[key] = self._metrics[-1]
        return self.logged[key]

    def _metric_at(self, path: str) -> Metric:
        metric = dict(self.trainer.lightning_module.named_modules(remove_duplicate=False)).get(path)
        if not isinstance(metric, Metric):
            raise SyncError(f"Another rank logs the metric {path!r}, which the module of rank {global_rank()} lacks.")
        return metric

    def logged_metrics(self) -> set[tuple[int, int | None]]:
        return {(id(each.member.metric), each.key.loader) for each in self._metrics}

    def start_batch(self, step: int) -> None:
        is_new_step, self.step = step != self.step or self._step_states is None, step
        if self._step_states is None:
            metrics = (each for each in self.trainer.lightning_module.modules() if isinstance(each, Metric))
            self._step_states = [member.step_states for member in filter(None, map(exact_member_of, metrics))]
        for each in self._step_states:
            each.start_batch(is_new_step=is_new_step)

    def end_batch(self) -> None:
        self.batch_size = None
        self._catch_up()

    def _catch_up(self) -> None:
        for each in self._metrics:
            each.catch_up(self.step)

    def follow(self, logged: LoggedMetric, metric: Metric) -> None:
        """The module's attribute may be another metric by now."""
        if logged.member.metric is not metric:
            logged.member = member_for(metric)
            self.by_call.clear()
        member = exact_member_of(metric)
        if member is not None and self._step_states is not None and member.step_states not in self._step_states:
            self._step_states.append(member.step_states)

    def end_run(self) -> None:
        for each in self._metrics:
            if (member := exact_member_of(each.member.metric)) is not None:
                member.step_states.stop()

    def keep_batch(self, step: int) -> None:
        """In an evaluation, set the batch's step values aside until the loader ends."""
        self._batches.keep(step, [each for each in self.logged.values() if each.key.on_step and each.step == self.step])

    def reset(self) -> None:
        """As Lightning does, it also resets each metric that has been logged."""
        for each in self.logged.values():
            each.clear()
        for each in self._metrics:
            each.member.metric.reset()
        self._batches, self._step_states, self.batch_size = EvaluationSteps(), None, None

    def refresh(self, *, with_epoch: bool) -> None:
        """On one process, make the values current."""
        is_due = self.is_stale or (with_epoch and not self._was_epoch_refreshed)
        if is_due and (with_epoch or self._is_training):
            self.reduce(with_epoch=with_epoch, loader=self.results.dataloader_idx)

    def reduce(self, *, with_epoch: bool, loader: int | None = None) -> None:
        """Bring the values up to date on every rank, and show them to Lightning. Every rank must call it."""
        self.is_stale, self._was_epoch_refreshed = False, with_epoch
        found = self._exchange(with_steps=self._is_training, with_epoch=with_epoch, loader=loader)
        shown = Values({}, {}, {})
        steps, epochs = found.values()
        for each, (step, value) in steps.items():
            each.step_value = step, value
            self._show(shown, each.key, value, on_step=True)
        if found.has_batches:
            batches, self._batches = self._batches, EvaluationSteps()
            for step, values in batches.reduced(self.logged, found.transformed):
                of_batch = Values({}, {}, shown.progress_bar)
                for each, value in values:
                    self._show(of_batch, each.key, value, on_step=True)
                compat.write(self.trainer, of_batch.logger, step)
        for each, value in epochs.items():
            each.epoch_value, each.has_news = value, False
        # As in Lightning, an epoch's value takes the plain name from a step's.
        for each in self.logged.values():
            if with_epoch and each.epoch_value is not None:
                self._show(shown, each.key, each.epoch_value, on_step=False)
        compat.publish(self.trainer, shown)

    def take_step_values(self) -> dict[str, Any]:
        """For the logger, those that it has not had yet."""
        shown = Values({}, {}, {})
        for each in self.logged.values():
            if each.step_value is not None and each.step_value[0] != each.written_step:
                each.written_step, value = each.step_value
                self._show(shown, each.key, value, on_step=True)
        return shown.logger

    def epoch_values(self, loader: int | None) -> dict[str, Any]:
        """For the logger."""
        shown = Values({}, {}, {})
        for each in self.logged.values():
            if each.epoch_value is not None and each.key.loader == loader:
                self._show(shown, each.key, each.epoch_value, on_step=False)
        return shown.logger

    def epoch_sums(self) -> dict[Key, Sums]:
        """Those of each number on all ranks. Every rank must call it."""
        return self._exchange(with_steps=False, with_epoch=True).epoch_sums()

    def _show(self, shown: Values, key: Key, value: Any, *, on_step: bool) -> None:
        if key.ranks is not None and global_rank() not in key.ranks:
            return
        name, forked = key.name, key.forked_name(on_step=on_step)
        for part, number in flat_values({"": value}).items():
            tensor = torch.scalar_tensor(number, dtype=torch.float64, device=CPU)
            if key.logger:
                shown.logger[forked + part + key.suffix] = tensor
            if self._is_training or not on_step:
                shown.callback[name + part + key.suffix] = shown.callback[forked + part + key.suffix] = tensor
            if key.prog_bar:
                shown.progress_bar[forked + part + key.suffix] = number

    def _exchange(self, *, with_steps: bool, with_epoch: bool, loader: int | None = None) -> Round:
        self._catch_up()
        if self.trainer.world_size == 1:
            self._agreed = list(self.logged)
        while True:
            agreed, loaders = [self.logged[key] for key in self._agreed], (None, loader)
            on_step = [each for each in agreed if with_steps and each.key.on_step]
            on_epoch = [each for each in agreed if with_epoch and each.key.on_epoch and each.key.loader in loaders]
            found = Round(agreed, on_step, on_epoch)
            found.exchange(has_new_keys=len(self.logged) > len(agreed), has_batches=bool(self._batches))
            if not found.has_new_keys:
                return found
            self._agree()

    def _agree(self) -> None:
        """Names travel only when some rank has a new one."""
        known = set(self._agreed)
        mine = [
            (key, each.is_logged_here) for key, each in self.logged.items() if key not in known or each.is_logged_here
        ]
        places: dict[tuple[Any, ...], Key] = {}
        for key, is_logged in (each for rank in gather_objects(mine) for each in rank):
            if is_logged and places.setdefault(key.place, key) != key:
                raise SyncError(
                    f"The ranks call `self.log({key.name!r}, ...)` in `{key.hook}` with different arguments: "
                    f"{key.differences(places[key.place])}."
                )
            if key not in known:
                known.add(key)
                self._agreed.append(self.entry_for(key).key)
