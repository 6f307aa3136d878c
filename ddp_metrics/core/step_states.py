"""Adds up a metric's updates within one optimizer step, for its value on step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch.compiler import is_compiling

from ddp_metrics.core.results import Snapshot

if TYPE_CHECKING:
    from ddp_metrics.core.exact_member import ExactMember


class StepStates:
    """A metric keeps only its latest update apart. So once a step's value is wanted, each is taken before the next."""

    def __init__(self, member: ExactMember) -> None:
        self._member = member
        self._snapshot: Snapshot | None = None
        self._updates_seen = 0
        self._is_whole, self._has_traced_batch = True, False

    def start_batch(self, *, is_new_step: bool) -> None:
        self._has_traced_batch = False
        if is_new_step:
            self._snapshot, self._updates_seen, self._is_whole = None, self._member.states.log.count, True

    def so_far(self) -> Snapshot | None:
        """None if the step has had no update, or if some of them came before anybody was taking them."""
        member, log = self._member, self._member.states.log
        if member.shows_totals_on_step:
            return member.snapshot()
        member.keeps_steps = not member.checks_first
        log.set_watcher(self._take_new_updates)
        if not log.has_traced_update:
            self._take_new_updates()
        elif not self._has_traced_batch:
            # Compiled updates are not counted, so there is taken to be one in each batch.
            self._has_traced_batch = True
            self._add(member.step_snapshot())
        return self._snapshot if self._is_whole else None

    def stop(self) -> None:
        """Make updates as cheap as they were."""
        self._member.states.log.set_watcher(None)
        self._snapshot = None

    def _take_new_updates(self) -> None:
        member, log = self._member, self._member.states.log
        if is_compiling() or member.own_update.inputs is not None or member.own_update.is_splitting:
            return
        new_updates, self._updates_seen = log.count - self._updates_seen, log.count
        if new_updates <= 0 or not log.has_step:
            return
        if new_updates == 1:
            self._add(member.step_snapshot())
        else:
            is_all_it_holds = new_updates == log.count and not member.states.holds_restored_data
            self._add(member.snapshot() if is_all_it_holds else None)

    def _add(self, updates: Snapshot | None) -> None:
        if updates is None:
            self._is_whole = False
        elif self._snapshot is None:
            self._snapshot = updates
        else:
            self._snapshot.absorb(updates)
