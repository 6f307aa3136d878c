"""Adds up a metric's updates within one optimizer step, for its value on step."""

from collections.abc import Callable

from torch.compiler import is_compiling

from ddp_metrics.core.metric_states import MetricStates
from ddp_metrics.core.own_update import OwnUpdate
from ddp_metrics.core.results import Snapshot


class StepStates:
    """A metric keeps only its latest update apart. So once a step's value is wanted, each is taken before the next.

    Args:
        states: The metric's states.
        own_update: What runs its `update`.
        of_latest: Copies the states of the latest update alone, if those were kept.
        of_all: Copies the states of all updates since the last reset.
    """

    def __init__(
        self,
        states: MetricStates,
        own_update: OwnUpdate,
        of_latest: Callable[[], Snapshot | None],
        of_all: Callable[[], Snapshot],
    ) -> None:
        self._states, self._own_update, self._of_latest, self._of_all = states, own_update, of_latest, of_all
        self._snapshot: Snapshot | None = None
        self._updates_seen = 0
        self._is_whole, self._has_traced_batch = True, False

    def start_batch(self, *, is_new_step: bool) -> None:
        self._has_traced_batch = False
        if is_new_step:
            self._snapshot, self._updates_seen, self._is_whole = None, self._states.log.count, True

    def so_far(self) -> Snapshot | None:
        """None if the step has had no update, or if some of them came before anybody was taking them."""
        self._states.log.set_watcher(self._take_new_updates)
        if not self._states.log.has_traced_update:
            self._take_new_updates()
        elif not self._has_traced_batch:
            # Compiled updates are not counted, so there is taken to be one in each batch.
            self._has_traced_batch = True
            self._add(self._of_latest())
        return self._snapshot if self._is_whole else None

    def stop(self) -> None:
        """Make updates as cheap as they were."""
        self._states.log.set_watcher(None)
        self._snapshot = None

    def _take_new_updates(self) -> None:
        if is_compiling() or self._own_update.inputs is not None or self._own_update.is_splitting:
            return
        log = self._states.log
        new_updates, self._updates_seen = log.count - self._updates_seen, log.count
        if new_updates <= 0 or not log.has_step:
            return
        if new_updates == 1:
            self._add(self._of_latest())
        else:
            is_all_it_holds = new_updates == log.count and not self._states.holds_restored_data
            self._add(self._of_all() if is_all_it_holds else None)

    def _add(self, updates: Snapshot | None) -> None:
        if updates is None:
            self._is_whole = False
        elif self._snapshot is None:
            self._snapshot = updates
        else:
            self._snapshot.absorb(updates)
