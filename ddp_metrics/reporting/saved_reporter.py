"""A Reporter's step and what it has logged, as `GlobalState` stores them. See docs/reference.md."""

from collections import deque
from collections.abc import Callable
from math import inf
from typing import Any

from ddp_metrics.core.collection import MetricCollection
from ddp_metrics.inputs import whole_number
from ddp_metrics.ledger.ledger import Ledger
from ddp_metrics.reporting.reporter import Reporter
from ddp_metrics.sync.groups import global_rank, is_distributed

_ADVICE = "Every rank must call the checkpointer, even if only one writes the file."


class SavedReporter:
    """It works on a Reporter's private attributes, so that saving adds nothing to that class's interface."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._intervals = reporter, reporter._intervals
        assert self._intervals.ledger is not None
        self._ledger = self._intervals.ledger

    @property
    def collection(self) -> MetricCollection:
        return self._intervals.metrics.collection

    def state(self) -> dict[str, Any]:
        """That of all ranks together. Every rank must call it."""
        reporter, intervals = self._reporter, self._intervals
        reporter._claim_loaded_sums()
        sheet = self._ledger.reduced(intervals.route_of_ledger(), "The global state of a Reporter", _ADVICE)
        # A run that resumes from here will not make the reports that are still on their way.
        reporter._show(wait_through=inf)
        is_inside = reporter._step > intervals.opened_at or intervals.holds_restored_steps
        return {"step": reporter._step, "is_inside_an_interval": is_inside, "keys": self._ledger.saved(sheet)}

    def checked(self, state: Any) -> Callable[[], None]:
        """The function that loads it, once the metrics have been."""
        trial = Ledger()
        try:
            step, is_inside = whole_number(state["step"], "step", least=0), bool(state["is_inside_an_interval"])
            trial.restore(state["keys"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"The saved Reporter is damaged, so nothing was loaded. Cause: {error!r}") from error
        reporter, counts = self._reporter, trial.values_in(trial.sheet(), None, may_wait=False).counts
        reporter._show(wait_through=inf)

        def load() -> None:
            self._ledger.clear()
            self._ledger.restore(state["keys"])
            # The sums are those of all ranks, so only one keeps them.
            if global_rank() != 0:
                self._ledger.clear()
            reporter._step, reporter._busy_at, reporter._was_loaded_alone = step, 0, not is_distributed()
            # After a rollback, `on_report` must not act on the steps that were taken back.
            reporter._undelivered = deque(report for report in reporter._undelivered if report.step <= step)
            self._intervals.resume_at(step, is_inside_an_interval=is_inside, logged_counts=counts)

        return load
