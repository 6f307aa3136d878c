"""A metric whose code is not ours, as a report sees it: it tells whether it has data, and it cannot end the run."""

from collections.abc import Mapping
from typing import Any, Final

import torch
from torch import Tensor
from torchmetrics import Metric

from ddp_metrics.core import torchmetrics_internals as internals
from ddp_metrics.core.member import Member
from ddp_metrics.core.results import Snapshot
from ddp_metrics.kernels.devices import CPU, leading_device, transfer, widen
from ddp_metrics.state.parts import Declared, Keys, NumberPart
from ddp_metrics.sync.errors import SyncError
from ddp_metrics.sync.payload import Route

_SIGNS_OF_DATA: Final = Declared("signs_of_data", "sum", torch.Size(), is_floating=True)


class GuardedMember(Member):
    """Stands in for `member` in one report. One more number travels with its states, and counts the signs of data."""

    loaded_alone_at = None

    def __init__(self, member: Member) -> None:
        member.require_totals_count_once()
        self._member, self.metric, self.latest, self.layout = member, member.metric, member.latest, member.layout
        self._states = member.snapshot()
        self._signs = NumberPart(_SIGNS_OF_DATA, _signs_of_data([member.metric, *member.inner_metrics]))
        self.data_in = lambda _: self._signs.tensor != 0
        self.failure: str | None = None

    @property
    def options(self) -> tuple[bool | None, float | None]:
        return self._member.options

    def route(self, *, on_step: bool = False) -> Route | None:
        return self._member.route(on_step=on_step)

    @property
    def computes_at_once(self) -> bool:
        return self._member.computes_at_once

    def snapshot(self) -> Snapshot:
        return Snapshot([*self._states.parts, self._signs])

    def evaluate(self, snapshot: Snapshot) -> Any:
        self._states.is_of_several_ranks = snapshot.is_of_several_ranks
        try:
            return self._member.evaluate(self._states)
        except SyncError:
            raise
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            return torch.tensor(torch.nan, dtype=torch.float64, device=CPU)

    def compute_local(self) -> Any:
        return self._member.compute_local()

    @property
    def obstacle_to_saving(self) -> str | None:
        return self._member.obstacle_to_saving

    def checked_states(self, states: Mapping[str, Any], keys: Any, subject: str) -> tuple[dict[str, Any], Keys]:
        return self._member.checked_states(states, keys, subject)

    def restore(self, values: Mapping[str, Any], keys: Keys) -> None:
        self._member.restore(values, keys)


def _signs_of_data(metrics: list[Metric]) -> Tensor:
    """Above 0 if this rank has any, with no host sync."""
    signs = [torch.tensor(any(each.update_called for each in metrics), device=CPU)]
    if not signs[0]:
        # Loaded data, and the replays of a CUDA graph, show only in the states.
        for metric in metrics:
            states = metric.metric_state
            signs += [_differs(states[name], default) for name, (default, _) in internals.states_of(metric).items()]
    device = leading_device(signs)
    return torch.stack([widen(each, device) for each in signs]).sum()


def _differs(state: Any, default: Any) -> Tensor:
    if isinstance(state, Tensor) and isinstance(default, Tensor) and state.shape == default.shape:
        return (state != transfer(default, state.device)).any()
    return torch.tensor(isinstance(state, Tensor) or len(state) > 0, device=CPU)
