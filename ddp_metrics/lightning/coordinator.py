"""Each trainer has one coordinator, which the mixin and the callbacks share. Things happen in this order.

A training batch
    1. It starts: sums from a checkpoint are taken up, or dropped if a new epoch has begun.
    2. The hooks run, and log. If `ModelCheckpoint` reads the values, they are reduced first.
    3. At a logging step, and after a fit's first batch, the step values are reduced. A logging step writes them.
    4. Before a validation, or a plateau scheduler that steps, they are reduced too.

The end of a training epoch
    1. All that was logged is reduced on every rank, before a progress bar can compute any of it on rank 0 alone.
    2. Plain callbacks run, `StepReport` and `MetricCheckpoint` among them, and then the module's hook.
    3. What each of those has logged is reduced before the next one runs.
    4. Early stopping and checkpoints run.
    5. `EpochReport` reports.
    6. The epoch's values are written, and all that was logged is reset.

An evaluation
    1. The repeats are cut from its loaders.
    2. The batches run. A batch that holds only a repeated sample changes no metric and logs nothing.
    3. When a loader ends, its values are reduced, and its step values are written.
    4. The epoch's hooks run, what each has logged is reduced, and all epoch values are written at once.
    5. Early stopping, checkpoints and `EpochReport` run, and all that was logged is reset.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.member import Member
from ddp_metrics.core.stock_sync import WatchedCompute, stock_metrics_sync_through_us
from ddp_metrics.lightning import between_hooks, compat, connector, saved_logging
from ddp_metrics.lightning.compat import Trainer
from ddp_metrics.lightning.loop_log import LoopLog
from ddp_metrics.lightning.module_metrics import shared_members, stock_metrics
from ddp_metrics.lightning.pitfalls import Pitfalls
from ddp_metrics.lightning.repeats import Repeats
from ddp_metrics.reporting.intervals import Intervals
from ddp_metrics.warn_once import WarnOnce


def coordinator_of(trainer: Trainer, user: object) -> Coordinator:
    if (coordinator := compat.listener_of(trainer)) is None:
        coordinator = Coordinator(trainer)
        connector.connect(trainer, coordinator, user if isinstance(user, str) else type(user).__name__)
    assert isinstance(coordinator, Coordinator)
    return coordinator


class Coordinator:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.epoch_reports: dict[int, Callable[[Trainer, str, Mapping[str, Any]], None]] = {}
        self.intervals: dict[str, Intervals] = {}
        """The intervals of each `StepReport` that is running."""
        self._exact_module: Any = None
        self._pitfalls, self.warn_once = Pitfalls(), WarnOnce()
        self._from_earlier_epochs: dict[str, Any] = {}
        self._has_trained = False
        self._begin_run()

    def begin_exact_run(self, module: Any) -> None:
        """Called whenever a module with the mixin is attached, so that no run shares anything with another."""
        connector.connect_the_mixin(self._trainer, "ExactLogging")
        self._exact_module = module
        self._begin_run()

    def _begin_run(self) -> None:
        self._loop_logs: dict[int, LoopLog] = {}
        self.repeats = Repeats(self._trainer, self.warn_once)
        self._stage: object = object()
        self._running: LoopLog | None = None
        self._to_resume: dict[str, Any] | None = None
        self._of_ended_epoch: dict[str, Any] | None = None
        self._is_first_batch = True
        self._has_begun_a_batch = self._has_ended_an_epoch = False

    # What the mixin and the callbacks ask.

    def running_loop_log(self) -> LoopLog | None:
        """The running loop's log. None if the module has no mixin, or the loop takes no logging."""
        if (stage := self._trainer.state.stage) is not self._stage:
            self._stage, self._running = stage, self._loop_log(compat.results_of(self._trainer))
        return self._running if self._exact_module is self._trainer.lightning_module else None

    def _loop_log(self, results: Any) -> LoopLog | None:
        if results is None or self._exact_module is not self._trainer.lightning_module or self._trainer.barebones:
            return None
        if id(results) not in self._loop_logs:
            is_training = results is compat.results_of(self._trainer, compat.TRAINING_LOOP)
            self._loop_logs[id(results)] = LoopLog(self._trainer, results, self.warn_once, is_training=is_training)
        return self._loop_logs[id(results)]

    def _training_loop_log(self) -> LoopLog | None:
        return self._loop_log(compat.results_of(self._trainer, compat.TRAINING_LOOP))

    def logged_by_loader(self, loop: str) -> set[tuple[int, int | None]]:
        """The id of each metric that `self.log` was given in a loop, with the loader's index if there are several."""
        results = compat.results_of(self._trainer, loop)
        loop_log = self._loop_log(results)
        return compat.logged_by_lightning(results) | (set() if loop_log is None else loop_log.logged_metrics())

    def logged_ids(self, *loops: str) -> set[int]:
        """The id of each metric that these loops have logged. Such a metric is reset when its loop's epoch ends."""
        return {metric_id for loop in loops for metric_id, _ in self.logged_by_loader(loop)}

    def reported_ids(self) -> set[int]:
        """The id of each metric that a `StepReport` reports."""
        members = [member for intervals in self.intervals.values() for member in intervals.members.values()]
        return {id(part.metric) for member in members for part in (member, *member.fed_members)}

    def ids_of_ended_intervals(self) -> set[int]:
        """The id of each metric that a `StepReport` is about to reset."""
        ended = [
            intervals for intervals in self.intervals.values() if compat.steps_done(self._trainer) >= intervals.due_at
        ]
        members = [fed for intervals in ended for member in intervals.members.values() for fed in member.fed_members]
        return {id(member.metric) for member in members if not member.spans_reports}

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around a fit, or an evaluation that is no part of one."""
        if (training := self._training_loop_log()) is None or training.ranks() is None:
            yield
            return
        try:
            with stock_metrics_sync_through_us(), self.repeats.explaining():
                yield
        finally:
            between_hooks.remove_turns(self._trainer)
        # The user may compute them after the run, when the ranks still hold unequal numbers of samples.
        for metric in stock_metrics(self._trainer).values():
            WatchedCompute.of(metric)

    def _forget_results_that_some_ranks_lack(self, loop_log: LoopLog) -> None:
        """A rank that has had no update since the last `compute` would skip the collective of the next."""
        if loop_log.ranks() is not None:
            metrics = stock_metrics(self._trainer)
            for path in loop_log.union_of([path for path in metrics if internals.cached_result(metrics[path]) is None]):
                if path in metrics:
                    internals.forget_cached_result(metrics[path])

    def _reduce_between_hooks(self, loop_log: LoopLog, hook: str) -> None:
        if (ranks := loop_log.ranks()) is not None:
            between_hooks.add_turns(self._trainer, hook, ranks, loop_log.reduce_any_news)

    def hooks_have_run(self) -> None:
        between_hooks.remove_turns(self._trainer)

    # A training batch.

    def training_batch_starts(self, batch_idx: int, step: int) -> None:
        self._has_trained, self._has_begun_a_batch, self._of_ended_epoch = True, True, None
        if (loop_log := self.running_loop_log()) is not None:
            if not saved_logging.is_of_running_epoch((self._to_resume or {}).get("epoch"), self._trainer, batch_idx):
                self._to_resume = None
            self._resume(loop_log)
            self.repeats.is_in_a_whole_batch = True
            loop_log.start_batch(step, self._trainer.train_dataloader, batch_idx)

    def batch_has_ended(self) -> None:
        if (loop_log := self.running_loop_log()) is not None:
            loop_log.end_batch()

    def monitor_will_read(self) -> None:
        # Outside training batches the values are reduced already. After an exception this may run on one rank only.
        trainer, loop_log = self._trainer, self.running_loop_log()
        if loop_log is not None and trainer.training and compat.is_in_batches(trainer) and not trainer.interrupted:
            loop_log.reduce(with_epoch=False)

    def user_will_read(self) -> None:
        """On several ranks a read must never be a collective."""
        if (loop_log := self.running_loop_log()) is not None:
            loop_log.refresh(with_epoch=not compat.is_in_batches(self._trainer))

    def values_to_write_on_step(self) -> dict[str, Any]:
        if (loop_log := self.running_loop_log()) is None:
            return {}
        self._is_first_batch = False
        loop_log.reduce(with_epoch=False)
        return loop_log.take_step_values()

    def training_batch_is_done(self) -> None:
        if self._is_first_batch and (loop_log := self.running_loop_log()) is not None:
            self._is_first_batch = False
            loop_log.reduce(with_epoch=False)

    # The end of a training epoch.

    def training_epoch_ends(self) -> None:
        if (loop_log := self.running_loop_log()) is not None:
            self.repeats.is_in_a_whole_batch = False
            self._forget_results_that_some_ranks_lack(loop_log)
        compat.compute_logged_metrics(self._trainer)
        if loop_log is not None:
            self._resume(loop_log)
            is_resumable = compat.is_epoch_cut_short(self._trainer)
            self._of_ended_epoch = self._entry(loop_log if is_resumable else None)
            loop_log.reduce(with_epoch=True)
            if self._trainer.should_stop and vars(self._trainer)["log_every_n_steps"]:
                # Lightning writes the step at which a run stops. Only now is it sure that all ranks are here.
                loop_log.write_last_step()
            self._reduce_between_hooks(loop_log, "on_train_epoch_end")

    def module_has_ended_epoch(self) -> None:
        if (loop_log := self.running_loop_log()) is not None:
            loop_log.reduce(with_epoch=True)

    def all_have_ended_epoch(self) -> None:
        # A run that resumes after an epoch's last batch may close that epoch, with none of its values.
        if not self._has_trained or not self.epoch_reports:
            return
        # Lightning keeps a key for good, but replaces its tensor whenever it is logged again.
        old = self._from_earlier_epochs
        fresh = {key: value for key, value in self._trainer.callback_metrics.items() if value is not old.get(key)}
        for report in list(self.epoch_reports.values()):
            report(self._trainer, f"epoch {self._trainer.current_epoch}", fresh)

    def values_to_write_on_epoch(self) -> dict[str, Any]:
        loop_log = self.running_loop_log()
        return {} if loop_log is None else loop_log.epoch_values(None)

    def training_epoch_is_done(self) -> None:
        self._from_earlier_epochs, self._has_trained = compat.published_so_far(self._trainer), False
        self._has_ended_an_epoch = True

    # An evaluation.

    def evaluation_starts(self, loaders: list[Any], *, are_mixed: bool) -> list[Any]:
        """Returns the loaders to use instead."""
        if (training := self._training_loop_log()) is None:
            return loaders
        if self._trainer.state.fn == "fit" and not self._trainer.sanity_checking:
            training.reduce(with_epoch=False)
        return self.repeats.cut(loaders, are_mixed=are_mixed) if self._exact_module.drop_repeats else loaders

    def evaluating(self, loader: Any, batch_idx: int) -> AbstractContextManager[None]:
        if (loop_log := self.running_loop_log()) is not None:
            loop_log.start_batch(loop_log.step + 1, loader, batch_idx)
        return self.repeats.evaluating(loader, batch_idx)

    def step_has_taken_several_batches(self) -> None:
        self.repeats.step_has_taken_several_batches()

    def evaluation_batch_is_done(self, step: int) -> None:
        if (loop_log := self.running_loop_log()) is not None:
            loop_log.keep_batch(step)

    def loader_has_ended(self, loader: int | None) -> dict[str, Any]:
        """Reduce a loader's values and return them.

        On several ranks, this is also called for a loader that had no batch for this rank. It is called once more after
        the epoch's hooks.
        """
        if (loop_log := self.running_loop_log()) is None:
            return {}
        self.repeats.is_in_a_whole_batch = False
        self._forget_results_that_some_ranks_lack(loop_log)
        loop_log.reduce(with_epoch=True, loader=loader)
        self._warn_of_remaining_repeats()
        return loop_log.epoch_values(loader)

    def evaluation_epoch_ends(self) -> None:
        if (loop_log := self.running_loop_log()) is not None:
            hook = "on_test_epoch_end" if self._trainer.testing else "on_validation_epoch_end"
            self._reduce_between_hooks(loop_log, hook)

    def _warn_of_remaining_repeats(self) -> None:
        trainer = self._trainer
        if self._exact_module.drop_repeats and not self.epoch_reports and not trainer.sanity_checking:
            if trainer.testing:
                self._pitfalls.check_padding("test", trainer.test_dataloaders, trainer.num_test_batches)
            else:
                self._pitfalls.check_padding("validation", trainer.val_dataloaders, trainer.num_val_batches)

    def results_are_reset(self) -> None:
        if (loop_log := self.running_loop_log()) is not None:
            loop_log.reset()

    def run_has_ended(self) -> None:
        for loop_log in self._loop_logs.values():
            loop_log.end_run()

    # Checkpoints.

    def add_to_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        trainer, loop_log = self._trainer, self._training_loop_log()
        if loop_log is None:
            return
        if (entry := self._of_ended_epoch or self._to_resume) is None:
            # After an exception this may run on one rank only, so there must be no collective.
            if trainer.interrupted and trainer.world_size > 1:
                return
            entry = self._entry(loop_log if trainer.state.fn == "fit" and self._has_begun_a_batch else None)
        checkpoint[saved_logging.KEY] = entry

    def _entry(self, loop_log: LoopLog | None) -> dict[str, Any]:
        return saved_logging.entry(loop_log, None if loop_log is None else self._may_be_logged_at_epoch_end())

    def _may_be_logged_at_epoch_end(self) -> dict[str, Member]:
        """Until the module's `on_train_epoch_end` has run once, there is no telling which metrics it logs."""
        trainer = self._trainer
        if self._has_ended_an_epoch or not compat.overrides(trainer, "on_train_epoch_end"):
            return {}
        taken = self.logged_ids(compat.TRAINING_LOOP, compat.VALIDATION_LOOP) | self.reported_ids()
        members = shared_members(trainer.lightning_module, trainer.world_size)
        return {
            path: member
            for path, member in members.items()
            if id(member.metric) not in taken and not member.obstacle_to_saving
        }

    def take_from_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._training_loop_log() is not None and checkpoint:
            self._to_resume, self._of_ended_epoch = saved_logging.checked(checkpoint), None

    def _resume(self, loop_log: LoopLog) -> None:
        if (entry := self._to_resume) is not None:
            self._to_resume = None
            saved_logging.restore(loop_log, entry)
