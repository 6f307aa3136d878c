"""All that `self.log` has been given in one loop, and its way to values over all ranks."""

from __future__ import annotations

from typing import Any

import torch
from torchmetrics import Metric

from ddp_metrics.core.adapters import member_for
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.lightning import compat
from ddp_metrics.lightning.compat import Trainer, Values
from ddp_metrics.lightning.evaluation_steps import EvaluationSteps
from ddp_metrics.lightning.logged import (
    Key,
    Logged,
    LoggedMetric,
    LoggedNumber,
    ScalarQueue,
    Sums,
)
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
        self.queue = ScalarQueue()
        self.step = 0
        self.batch_size: int | None = None
        self.has_news = False
        self._was_epoch_refreshed = False
        self._agreed: list[Key] = []
        """The keys that all ranks know of, in the order in which they travel."""
        self._batches = EvaluationSteps()

    def entry_for(self, key: Key) -> Logged:
        if key not in self.logged:
            if key.metric_path is None:
                self.logged[key] = LoggedNumber(key)
            else:
                self.logged[key] = LoggedMetric(key, member_for(self._metric_at(key.metric_path)))
        return self.logged[key]

    def _metric_at(self, path: str) -> Metric:
        metric = dict(self.trainer.lightning_module.named_modules(remove_duplicate=False)).get(path)
        if not isinstance(metric, Metric):
            raise SyncError(f"Another rank logs the metric {path!r}, which the module of rank {global_rank()} lacks.")
        return metric

    def logged_metrics(self) -> set[tuple[int, int | None]]:
        return {
            (id(each.member.metric), key.loader) for key, each in self.logged.items() if isinstance(each, LoggedMetric)
        }

    def start_batch(self, step: int) -> None:
        self.step, self.batch_size = step, None

    def flush(self) -> None:
        if self.queue.waiting:
            self.queue.flush()

    def keep_batch(self, step: int) -> None:
        """In an evaluation, set the batch's step values aside until the loader ends."""
        self._batches.keep(step, [each for each in self.logged.values() if each.key.on_step and each.step == self.step])

    def reset(self) -> None:
        """As Lightning does, it also resets each metric that has been logged."""
        self.flush()
        for each in self.logged.values():
            each.clear()
            if isinstance(each, LoggedMetric):
                each.member.metric.reset()
        self._batches = EvaluationSteps()

    def refresh(self, *, with_epoch: bool) -> None:
        """On one process, make the values current."""
        is_stale = self.has_news or (with_epoch and not self._was_epoch_refreshed)
        if is_stale and (with_epoch or self._is_training):
            self.reduce(with_epoch=with_epoch)

    def reduce(self, *, with_epoch: bool) -> None:
        """Bring the values up to date on every rank, and show them to Lightning. Every rank must call it."""
        self.has_news, self._was_epoch_refreshed = False, with_epoch
        found = self._exchange(with_steps=self._is_training, with_epoch=with_epoch)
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
        for key, each in self.logged.items():
            if each.epoch_value is not None and key.loader == loader:
                self._show(shown, key, each.epoch_value, on_step=False)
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

    def _exchange(self, *, with_steps: bool, with_epoch: bool) -> Round:
        self.flush()
        if self.trainer.world_size == 1:
            self._agreed = list(self.logged)
        while True:
            agreed, loaders = [self.logged[key] for key in self._agreed], (None, self.results.dataloader_idx)
            on_step = [each for each in agreed if with_steps and each.key.on_step]
            on_epoch = [each for each in agreed if with_epoch and each.key.on_epoch and each.key.loader in loaders]
            found = Round(agreed, on_step, on_epoch, len(self.logged) > len(agreed), bool(self._batches))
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
                    f"{places[key.place]} and {key}."
                )
            if key not in known:
                known.add(key)
                self._agreed.append(self.entry_for(key).key)
