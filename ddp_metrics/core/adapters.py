"""Finds the `Member` for any metric, and adapts those that wrap others."""

from collections.abc import Callable, Mapping
from typing import Any

from torchmetrics import Metric
from torchmetrics.metric import CompositionalMetric

from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.exact_member import exact_member_of
from ddp_metrics.core.member import Member
from ddp_metrics.core.results import Snapshot
from ddp_metrics.core.stock_member import StockMember, is_plain_stock
from ddp_metrics.core.stock_sync import computed_on_this_rank, computed_over_all_ranks
from ddp_metrics.state.parts import Keys


def member_for(metric: Metric) -> Member:
    """The one place that asks what kind a metric is."""
    if (member := exact_member_of(metric)) is not None:
        return member
    if type(metric) is CompositionalMetric:
        return ArithmeticMember(metric)
    return StockMember(metric) if is_plain_stock(metric) else SelfSyncingMember(metric)


class SelfSyncingMember(Member):
    """A wrapper, or a metric that syncs in a way of its own. Only its own `compute` can reduce it."""

    loaded_alone_at = None

    def __init__(self, metric: Metric) -> None:
        super().__init__(metric)
        self.read_signature()
        self.layout = type(metric).__name__
        innermost = [member_for(inner) for inner in self.inner_metrics if not internals.inner_metrics(inner)]
        self.spans_reports = (
            bool(innermost) and not metric.metric_state and all(member.spans_reports for member in innermost)
        )
        if not self.positionals and len(innermost) == 1:
            self.positionals = innermost[0].positionals

    @property
    def computes_at_once(self) -> bool:
        return True

    def snapshot(self) -> Snapshot:
        return Snapshot([])

    def evaluate(self, snapshot: Snapshot) -> Any:
        with computed_over_all_ranks([self.metric, *self.inner_metrics]):
            return self.metric.compute()

    def compute_local(self) -> Any:
        with computed_on_this_rank([self.metric, *self.inner_metrics]):
            return self.metric.compute()

    @property
    def obstacle_to_saving(self) -> str | None:
        if self.inner_metrics:
            return "wraps other metrics"
        return None if internals.syncs_the_stock_way(self.metric) else "syncs in a way of its own"

    def checked_states(self, states: Mapping[str, Any], keys: Any, subject: str) -> tuple[dict[str, Any], Keys]:
        return {}, None

    def restore(self, values: Mapping[str, Any], keys: Keys) -> None:
        """Do nothing: a self-syncing metric is loaded only if it has no state at all."""


class ArithmeticMember(SelfSyncingMember):
    """A metric such as ``tokens / 1000``. Its operands are fed and reset singly, as other members may share them."""

    metric: CompositionalMetric

    def __init__(self, metric: CompositionalMetric) -> None:
        super().__init__(metric)
        operands = metric.metric_a, metric.metric_b
        self._operands = [member_for(operand) if isinstance(operand, Metric) else None for operand in operands]

    @property
    def fed_members(self) -> list[Member]:
        return [fed for operand in self._operands if operand is not None for fed in operand.fed_members]

    def step_from(self, value_of: Callable[[Member], Any]) -> Any:
        pairs = zip(self._operands, (self.metric.metric_a, self.metric.metric_b), strict=True)
        values = [
            constant if operand is None else operand.step_from(value_of)
            for operand, constant in pairs
            if constant is not None
        ]
        value = None if any(operand_value is None for operand_value in values) else self.metric.op(*values)
        internals.set_step_value(self.metric, value)
        return value

    def end_interval(self) -> None:
        for member in self.fed_members:
            member.end_interval()
