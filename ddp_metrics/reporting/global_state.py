"""Metrics and reports for checkpointers that call `state_dict()` themselves.

What it stores is a promise to users: see docs/reference.md before changing that.
"""

import io
import zlib
from collections.abc import Mapping
from functools import partial
from typing import Any, Final

import torch
import torchmetrics
from torchmetrics import Metric

from ddp_metrics.core import saved
from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.collection import MetricCollection, member_set_of
from ddp_metrics.core.reduction import MemberSet, collection_agenda
from ddp_metrics.inputs import describe
from ddp_metrics.reporting.readings import ReportedMetrics
from ddp_metrics.reporting.reporter import Reporter
from ddp_metrics.reporting.saved_reporter import SavedReporter
from ddp_metrics.sync.groups import rank_and_size
from ddp_metrics.warn_once import WarnOnce, warn_on_main

_KEY: Final = "ddp_metrics"
_SAVED_CLASS: Final = "GlobalState"


class GlobalState:
    """Lets `torch.distributed.checkpoint`, Accelerate and Fabric save metrics, and load them at any world size.

    Both methods are for every rank to call, as those checkpointers do. What does not match the saved state starts
    empty, with a warning.

    Args:
        metrics: A metric, a collection or a `Reporter`. That of a `Reporter` is its step, its metrics and what was
            logged since its last report. It may be loaded before the `with` block, or inside it to roll back.

    >>> from ddp_metrics import Total
    >>> tokens, resumed = Total(), Total()
    >>> tokens.update(1000)
    >>> GlobalState(resumed).load_state_dict(GlobalState(tokens).state_dict())
    >>> resumed.compute().item()
    1000.0
    """

    def __init__(self, metrics: Metric | torchmetrics.MetricCollection | Reporter) -> None:
        if not isinstance(metrics, (Metric, torchmetrics.MetricCollection, Reporter)):
            raise TypeError(f"`metrics` must be a metric, a collection or a Reporter, got {describe(metrics)}.")
        self._reporter = SavedReporter(metrics) if isinstance(metrics, Reporter) else None
        if self._reporter is not None:
            self._collection: torchmetrics.MetricCollection = self._reporter.collection
        else:
            self._collection = ReportedMetrics(metrics).collection if isinstance(metrics, Metric) else metrics  # type: ignore[assignment]
        self._warn_once = WarnOnce()
        # Now, and not at the first checkpoint hours later.
        saved.require_savable(self._all_members().members)

    def _all_members(self) -> MemberSet:
        if isinstance(self._collection, MetricCollection):
            return member_set_of(self._collection)
        stock = self._collection.items(keep_base=True, copy_state=False)
        return MemberSet({key: member_for(metric) for key, metric in stock}, partial(collection_agenda, str, None))

    def _members(self) -> MemberSet:
        """Less those that keep to their rank, since a checkpointer writes only one rank's copy."""
        member_set = self._all_members()
        local = [key for key, member in member_set.members.items() if not member.metric.sync_on_compute]
        if not local or rank_and_size(None)[1] == 1:
            return member_set
        self._warn_once("local", f"GlobalState leaves out {local}, since they have `sync_on_compute=False`.")
        return member_set._replace(members={key: kept for key, kept in member_set.members.items() if key not in local})

    def state_dict(self) -> dict[str, Any]:
        """The state of all ranks together. It is a collective."""
        state = {**saved.header(_SAVED_CLASS), "metrics": saved.save(self._members())}
        state["reporter"] = None if self._reporter is None else self._reporter.state()
        # One entry of bytes, because `torch.distributed.checkpoint` loads only into the keys and shapes that a fresh
        # object has. zlib adds a checksum.
        torch.save(state, file := io.BytesIO())
        return {_KEY: zlib.compress(file.getbuffer(), level=1)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace the state with a saved one, or on an error change nothing."""
        state = _opened(state_dict)
        resume = None
        if self._reporter is not None and state.get("reporter") is not None:
            resume = self._reporter.checked(state["reporter"])
        elif self._reporter is not None:
            warn_on_main(
                "The saved state is that of metrics alone, so the Reporter keeps its step and its logged values."
            )
        saved.load(self._members().members, state["metrics"], strict=False, warn=warn_on_main)
        if resume is not None:
            resume()


def _opened(state_dict: Any) -> Mapping[str, Any]:
    if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get(_KEY), bytes):
        raise ValueError(f"GlobalState needs a dict from its own `state_dict()`, got {describe(state_dict)}.")
    try:
        state = torch.load(io.BytesIO(zlib.decompress(state_dict[_KEY])), weights_only=True)
    except Exception as error:
        raise ValueError(f"The saved GlobalState is damaged, so nothing was loaded. Cause: {error}") from error
    saved.check_header(state, _SAVED_CLASS)
    if not isinstance(state.get("metrics"), Mapping):
        raise ValueError(f'The saved GlobalState needs a dict as its "metrics", got {describe(state.get("metrics"))}.')
    return state  # type: ignore[no-any-return]
