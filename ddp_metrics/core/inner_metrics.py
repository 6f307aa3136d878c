"""Computing a metric that holds others, each of which would sync by itself."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torchmetrics import Metric

from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.reduction import MemberSet
from ddp_metrics.core.stock_member import StockMember, is_plain_stock
from ddp_metrics.sync.collectives import gather_state
from ddp_metrics.sync.rank_check import Agenda


@contextmanager
def computed_on_this_rank(metrics: list[Metric]) -> Iterator[None]:
    """Compute them on this rank alone, and leave no trace of it."""
    with internals.unchanged_afterwards(metrics), internals.computed_afresh(metrics, internals.kept_local):
        yield


def computed_over_all_ranks(metrics: list[Metric]) -> AbstractContextManager[None]:
    """Compute them over all ranks, in a way that an idle rank or lists of unequal length cannot break."""
    return internals.computed_afresh(metrics, _safe_syncing)


def _safe_syncing(metric: Metric) -> dict[str, Any]:
    if is_plain_stock(metric):
        return {"compute": partial(_computed_by_us, metric)}
    return {"dist_sync_fn": gather_state} if internals.syncs_the_stock_way(metric) and not metric.dist_sync_fn else {}


def _computed_by_us(metric: Metric) -> Any:
    member = StockMember(metric)
    return MemberSet({"": member}, lambda call, _: Agenda(f"{call} of the wrapped {member.layout}")).values()[""]
