"""All that `self.log` has been given in one of Lightning's loops, and its way to values over all ranks."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import asdict
from math import nan
from typing import Any

import torch
from torchmetrics import Metric

from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.member import route_through
from ddp_metrics.core.step_states import StepStates, StockStepStates, step_states_of
from ddp_metrics.kernels.devices import CPU
from ddp_metrics.ledger.entry import Group, Sums, key_of
from ddp_metrics.ledger.ledger import require_room
from ddp_metrics.ledger.sheet import PARTS
from ddp_metrics.lightning import compat
from ddp_metrics.lightning.compat import Trainer, Values
from ddp_metrics.lightning.evaluation_steps import EvaluationSteps
from ddp_metrics.lightning.logged import EPOCH, NEVER, STEP, Key, Logged, LoggedMetric, LoggedNumber, Parts
from ddp_metrics.lightning.logging_round import AGENDA, Round, Wanted
from ddp_metrics.lightning.module_metrics import held_metrics
from ddp_metrics.state.keyed_part import Roster
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.groups import GroupRanks, global_rank, ranks_of
from ddp_metrics.sync.payload import Route
from ddp_metrics.sync.rank_check import agree, call_the_roll
from ddp_metrics.warn_once import WarnOnce


class LoopLog:
    """Lightning's ledger. Its entries go by `Key`, and count towards a step, an epoch or both."""

    def __init__(self, trainer: Trainer, results: Any, warn_once: WarnOnce, *, is_training: bool) -> None:
        self.warn_once = warn_once
        self.trainer, self.results, self._is_training = trainer, results, is_training
        self.by_call: dict[tuple[Any, ...], Any] = {}
        """By the arguments of `self.log`, so that a call that has been checked once is not checked again."""
        self.logged: dict[str, Logged] = {}
        """By label."""
        self._metrics: list[LoggedMetric] = []
        self._group_keys: set[str] = set()
        self._rosters = [Roster() for _ in range(PARTS)]
        self.step = 0
        self._reduced_at = NEVER
        self.batch_size: int | None = None
        self.loader_and_place: tuple[Any, int] = None, 0
        """Where the running batch comes from."""
        self.is_batch_size_wrong = False
        self.goes_through_other_log: bool | None = None
        """Whether a base of the module, or another tool, has a `log` of its own that must see each call."""
        self.is_stale = False
        """Whether anything has been logged since the latest reduction."""
        self._step_states: dict[int, StepStates | StockStepStates | None] = {}
        """By the id of each metric of the module."""
        self._has_epoch_begun = self._was_epoch_refreshed = False
        self._batches = EvaluationSteps()

    def entry_for(self, key: Key) -> Logged:
        if (label := key.label) not in self.logged:
            if key.metric_path is None:
                self.logged[label] = LoggedNumber(key)
            else:
                metric = self._metric_at(key.metric_path)
                self._metrics.append(LoggedMetric(key, member_for(metric), self._step_states_of(metric)))
                self.logged[label] = self._metrics[-1]
        return self.logged[label]

    def _metric_at(self, path: str) -> Metric:
        metric = dict(self.trainer.lightning_module.named_modules(remove_duplicate=False)).get(path)
        metric = held_metrics(self.trainer).get(path) if metric is None else metric
        if not isinstance(metric, Metric):
            raise SyncError(f"Another rank logs the metric {path!r}, which the module of rank {global_rank()} lacks.")
        return metric

    def _step_states_of(self, metric: Metric) -> StepStates | StockStepStates | None:
        # Step states hold on to their metric, so no other can take its id.
        if self._step_states.get(id(metric)) is None:
            self._step_states[id(metric)] = step_states_of(metric)
        return self._step_states[id(metric)]

    def follow(self, logged: LoggedMetric, metric: Metric) -> None:
        """The module's attribute may be another metric by now."""
        if logged.member.metric is not metric:
            logged.member, logged.step_states = member_for(metric), self._step_states_of(metric)
            self.by_call.clear()

    def require_room_for(self, logged: LoggedNumber, groups: Iterable[Group]) -> None:
        """Lightning has no limit on plain keys, so only those of groups count."""
        new = {key_of(logged.name, group) for group in groups if group not in logged.rows} - self._group_keys
        require_room(len(self._group_keys) + len(new))
        self._group_keys |= new

    def logged_metrics(self) -> set[tuple[int, int | None]]:
        return {(id(logged.member.metric), logged.key.loader) for logged in self._metrics}

    # The turns of the loop.

    def start_batch(self, step: int, loader: Any, batch_idx: int) -> None:
        self.loader_and_place = loader, batch_idx
        is_new_step, self.step = step != self.step or not self._has_epoch_begun, step
        if not self._has_epoch_begun:
            self._has_epoch_begun = True
            self._watch_the_modules_metrics()
        for states in self._step_states.values():
            if states is not None:
                states.start_batch(is_new_step=is_new_step)

    def _watch_the_modules_metrics(self) -> None:
        """All of them, since any may yet be logged on step. Those that the module has dropped are let go."""
        metrics = {id(metric): metric for metric in held_metrics(self.trainer).values()}
        for gone in self._step_states.keys() - metrics.keys():
            if (states := self._step_states.pop(gone)) is not None:
                states.stop()
        for metric in metrics.values():
            self._step_states_of(metric)

    def end_batch(self) -> None:
        self.batch_size, self.is_batch_size_wrong = None, False
        self._catch_up()

    def _catch_up(self) -> None:
        for logged in self._metrics:
            logged.catch_up(self.step)

    def keep_batch(self, step: int) -> None:
        """In an evaluation, set the batch's step values aside until the loader ends."""
        on_step = [logged for logged in self.logged.values() if logged.key.on_step and logged.step == self.step]
        self._batches.keep(step, on_step)

    def reset(self) -> None:
        """As Lightning does, it also resets each metric that has been logged."""
        for logged in self.logged.values():
            logged.clear()
        for logged_metric in self._metrics:
            logged_metric.member.metric.reset()
        self._batches, self.batch_size, self._reduced_at, self._has_epoch_begun = EvaluationSteps(), None, NEVER, False

    def end_run(self) -> None:
        for states in filter(None, self._step_states.values()):
            states.stop()

    # Reducing.

    def refresh(self, *, with_epoch: bool) -> None:
        """Make the values current for a reader, with no collective."""
        if self.trainer.world_size > 1:
            self._show_what_is_not_reduced_yet(with_epoch=with_epoch)
            return
        is_due = self.is_stale or (with_epoch and not self._was_epoch_refreshed)
        if is_due and (with_epoch or self._is_training):
            self.reduce(with_epoch=with_epoch, loader=self.results.dataloader_idx)

    def _show_what_is_not_reduced_yet(self, *, with_epoch: bool) -> None:
        """Lightning has a key as soon as it is logged. So until its first reduction, it has this rank's value."""
        shown = Values({}, {}, {})
        for logged in self.logged.values() if self.is_stale else ():
            if with_epoch and logged.key.on_epoch and logged.has_news:
                self._show(shown, logged.key, logged.own_value(EPOCH), on_step=False)
            elif logged.key.on_step and logged.step != NEVER and self._is_training and logged.lacks_a_reduced_step():
                parts = {part: own for part, own in logged.own_value(STEP).items() if part not in logged.reduced_parts}
                self._show(shown, logged.key, parts, on_step=True)
        compat.publish(self.trainer, shown._replace(progress_bar={}))

    def reduce_any_news(self) -> None:
        """Reduce the epoch's values if any rank has logged since the last time. Every rank must call it."""
        if (ranks := self.ranks()) is not None and any(call_the_roll(ranks, AGENDA, self.is_stale + 0)):
            self.reduce(with_epoch=True, loader=self.results.dataloader_idx)

    def reduce(self, *, with_epoch: bool, loader: int | None = None) -> None:
        """Bring the values up to date on every rank, and show them to Lightning. Every rank must call it."""
        self.is_stale, self._was_epoch_refreshed = False, with_epoch
        found = self._exchange(
            Wanted(self._reduced_at if self._is_training else None, (None, loader) if with_epoch else ())
        )
        self._reduced_at = self.step
        shown = Values({}, {}, {})
        steps, epochs = found.values()
        for logged, step_value in steps.items():
            logged.step_value = step_value
            logged.reduced_parts.update(step_value[1])
        for logged in found.means_that_differ():
            self.warn_once(
                ("own means", logged.name),
                f"The ranks log different values as {logged.name!r} in `{logged.key.hook}`, so it is a mean of their "
                "means, which one process would not have computed. Log each batch's value in the step instead, or "
                "compute it from all samples with `ddp_metrics.gather_samples`.",
            )
        if found.has_batches:
            batches, self._batches = self._batches, EvaluationSteps()
            for step, values in batches.reduced(self.logged, self._route(), found.as_parts):
                of_batch = Values({}, {}, shown.progress_bar)
                for logged, parts in values:
                    self._show(of_batch, logged.key, parts, on_step=True)
                compat.write(self.trainer, of_batch.logger, step)
        for logged, parts in epochs.items():
            logged.epoch_value, logged.has_news = parts, False
        for logged in self.logged.values():
            if logged.step_value is not None:
                self._show(shown, logged.key, logged.step_value[1], on_step=True)
        # As in Lightning, an epoch's value takes the plain name from a step's.
        for logged in self.logged.values():
            if with_epoch and logged.epoch_value is not None:
                self._show(shown, logged.key, logged.epoch_value, on_step=False)
        compat.publish(self.trainer, shown)

    def epoch_sums(self) -> list[tuple[Logged, Group, Sums]]:
        """Those of each number on all ranks. Every rank must call it."""
        return self._exchange(Wanted(None, (None,))).epoch_sums()

    def ranks(self) -> GroupRanks | None:
        """The trainer's ranks, if there are several."""
        return None if (route := self._route()) is None else ranks_of(route.group)

    def union_of(self, texts: list[str]) -> list[str]:
        """Those of all ranks. Only the hosts meet, and every rank must call it."""
        return texts if (ranks := self.ranks()) is None else agree(ranks, AGENDA, {"": sorted(texts)}, None)[""]

    def _route(self) -> Route | None:
        # One rank of a larger job may run a Trainer by itself.
        return None if self.trainer.world_size == 1 else route_through(None, None)

    def _exchange(self, wanted: Wanted) -> Round:
        self._catch_up()
        route = self._route()
        found = Round(self.logged, self._rosters, route, wanted, has_batches=bool(self._batches))
        if route is not None and found.needs_meeting:
            self._meet(route, found)
            found = Round(self.logged, self._rosters, route, wanted, has_batches=bool(self._batches))
        return found

    def _meet(self, route: Route, void: Round) -> None:
        """Tell each other in the store what the sums cannot: the new keys, and each key's latest step."""
        entries, new_labels = self.logged.values(), set(void.new_labels[0])
        told = [entry for entry in entries if entry.is_logged_here or entry.label in new_labels]
        notes = {
            "keys": [json.dumps([entry.is_logged_here, asdict(entry.key)]) for entry in told],
            "steps": [json.dumps([entry.label, entry.step]) for entry in entries if void.has_step(entry)],
            **{str(index): labels for index, labels in enumerate(void.new_labels)},
        }
        agreed = agree(ranks_of(route.group), AGENDA, {topic: sorted(texts) for topic, texts in notes.items()}, None)
        # Backwards, so that a rank that never logs a key shows it wherever any rank does.
        self._take_in_keys(map(json.loads, reversed(agreed.get("keys", []))))
        for index, roster in enumerate(self._rosters):
            roster.admit(agreed.get(str(index), []))
        for label, step in map(json.loads, agreed.get("steps", [])):
            if void.has_step(entry := self.logged[label]) and entry.step < step:
                entry.drop_step()

    def _take_in_keys(self, of_all_ranks: Iterable[tuple[bool, dict[str, Any]]]) -> None:
        places: dict[tuple[Any, ...], Key] = {}
        for is_logged, data in of_all_ranks:
            key = Key.from_data(data)
            if is_logged and places.setdefault(key.place, key) != key:
                error = SyncError if key.reduction == places[key.place].reduction else _OtherReductionError
                raise error(
                    f"The ranks call `self.log({key.name!r}, ...)` in `{key.hook}` with different arguments: "
                    f"{key.differences(places[key.place])}."
                )
            self.entry_for(key)

    # Showing.

    def take_step_values(self) -> dict[str, Any]:
        """For the logger, those that it has not had yet."""
        shown = Values({}, {}, {})
        for logged in self.logged.values():
            if logged.step_value is not None and logged.step_value[0] != logged.written_step:
                logged.written_step, parts = logged.step_value
                self._show(shown, logged.key, parts, on_step=True)
        return shown.logger

    def write_last_step(self) -> None:
        if values := self.take_step_values():
            has_own_axis = "step" in values
            epoch = {} if has_own_axis else {"epoch": self.trainer.current_epoch}
            compat.write(self.trainer, {**epoch, **values}, None if has_own_axis else self.step)

    def epoch_values(self, loader: int | None) -> dict[str, Any]:
        """For the logger."""
        shown = Values({}, {}, {})
        for logged in self.logged.values():
            if logged.epoch_value is not None and logged.key.loader == loader:
                self._show(shown, logged.key, logged.epoch_value, on_step=False)
        return shown.logger

    def _show(self, shown: Values, key: Key, parts: Parts, *, on_step: bool) -> None:
        if key.ranks is not None and global_rank() not in key.ranks:
            return
        name, forked = key.name, key.forked_name(on_step=on_step)
        for part, found in parts.items():
            # A number without weight is not written, but a callback that monitors it must still find it.
            number = found if found is not None else 0.0 if key.reduction == "sum" else nan
            tensor = torch.scalar_tensor(number, dtype=torch.float64, device=CPU)
            if key.logger and found is not None:
                shown.logger[forked + part + key.suffix] = tensor
            if self._is_training or not on_step:
                shown.callback[name + part + key.suffix] = shown.callback[forked + part + key.suffix] = tensor
            if key.prog_bar:
                shown.progress_bar[forked + part + key.suffix] = number


class _OtherReductionError(SyncError, ValueError):
    """Ranks that disagree on a `reduce_fx` get a `ValueError` from every `log`, and a `SyncError` from `self.log`."""
