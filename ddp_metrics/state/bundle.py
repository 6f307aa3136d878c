"""Adds one input to any number of tallies, reading it once."""

from collections.abc import Callable, Sequence
from math import isfinite
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.inputs import Operand, weighted
from ddp_metrics.kernels import cpu, dispatch
from ddp_metrics.kernels.cpu import COUNT, STEP_COUNT, STEP_NONFINITE, STEP_SUM, SUM
from ddp_metrics.kernels.reference import Mode
from ddp_metrics.state.base import PLACEMENT
from ddp_metrics.state.tally import Tally, move_to_input

_NUMBERS = (float, int)


class Bundle:
    """Tallies that take the same input. It caches what stays fixed, since a scalar update's cost is all Python."""

    def __init__(self, tallies: Sequence[Tally]) -> None:
        self._tallies = tallies
        self._logs = [tally.log for tally in tallies]
        self._token: object = False
        self._has_gates = False
        self._adding_rows: list[memoryview[float]] | None = None
        self._other_tallies: list[Tally] = []
        self._launch: Callable[[Any, Any], bool] | None = None

    def add(self, value: Any, weight: Any = None) -> None:
        """Check the user's arguments, and add them."""
        if not is_compiling():
            if self._has_gates or self._token is not PLACEMENT.token:
                self._pass_gates()
                if self._token is not PLACEMENT.token:
                    self._find_shortcuts()
            if (adding_rows := self._adding_rows) is not None:
                number = value.item() if type(value) is Tensor and value.is_cpu and value.numel() == 1 else value
                count = weight.item() if type(weight) is Tensor and weight.is_cpu and weight.numel() == 1 else weight
                if count is None:
                    count = 1
                is_healthy = type(number) in _NUMBERS and type(count) in _NUMBERS and count > 0
                if is_healthy and isfinite(total := number * count):
                    for cells in adding_rows:
                        cells[STEP_SUM], cells[STEP_COUNT], cells[STEP_NONFINITE] = total, count, 0.0
                        cells[SUM] += total
                        cells[COUNT] += count
                    for tally in self._other_tallies:
                        _fold_on_host(tally, number, total, count)
                    for log in self._logs:
                        log.count += 1
                    return
            elif self._launch is not None and self._launch(value, weight):
                for log in self._logs:
                    log.count += 1
                return
        self.prepare(value, weight)()

    def prepare(self, value: Any, weight: Any = None) -> "Addition":
        """Check the user's arguments, and change nothing."""
        checked_value, checked_weight = weighted(value, weight)
        self._pass_gates()
        return Addition(self._tallies, checked_value, checked_weight)

    def _pass_gates(self) -> None:
        """Run each tally's gate, which may refuse the update. A gate may run twice for one update."""
        for log in self._logs:
            if log.gate is not None:
                log.gate()

    def _find_shortcuts(self) -> None:
        if PLACEMENT.token is None:
            PLACEMENT.token = object()
        self._adding_rows = self._launch = None
        tallies, first = self._tallies, self._tallies[0]
        self._has_gates = any(log.gate is not None for log in self._logs)
        if all(not tally.is_from_trace and tally.device == first.device for tally in tallies):
            if all(tally.cells is not None for tally in tallies):
                self._other_tallies = [tally for tally in tallies if tally.keep != 1 or tally.has_peak]
                self._adding_rows = [
                    tally.cells for tally in tallies if tally.cells and tally.keep == 1 and not tally.has_peak
                ]
            elif len(groups := _by_mode(tallies)) == 1 and not any(tally.has_history for tally in tallies):
                self._launch = dispatch.scalar_shortcut([tally.data for tally in tallies], groups[0][0])
        self._token = PLACEMENT.token


def _fold_on_host(tally: Any, number: float, total: float, count: float) -> None:
    cpu.fold(tally.cells, total, count, 0.0)
    if tally.has_history:
        tally.shift_window()
    if tally.has_peak:
        cpu.fold_extremes(tally.cells, 0.0, number, -number)


def _by_mode(tallies: Sequence[Tally]) -> list[tuple[Mode, list[Tally]]]:
    groups = [(skip, [tally for tally in tallies if tally.skips_nonfinite == skip]) for skip in (False, True)]
    return [(Mode(skip, any(tally.has_peak for tally in group)), group) for skip, group in groups if group]


class Addition:
    """A checked input, and the tallies that it is for. Calling it adds it."""

    def __init__(self, tallies: Sequence[Tally], value: Operand, weight: Operand) -> None:
        self.tallies, self.value, self.weight = tallies, value, weight

    def __call__(self) -> None:
        move_to_input(self.tallies, (self.value, self.weight))
        _add(self)


def _add(addition: Addition) -> None:
    tallies, value, weight = addition.tallies, addition.value, addition.weight
    is_on_host = not is_compiling() and tallies[0].cells is not None and cpu.takes(value, weight)
    for mode, group in _by_mode(tallies):
        if is_on_host:
            cpu.accumulate([tally.cells for tally in group], value, weight, mode)  # type: ignore[misc]
        else:
            dispatch.accumulate([tally.data for tally in group], value, weight, mode)
    _finish(tallies)


def _finish(tallies: Sequence[Tally]) -> None:
    for tally in tallies:
        if tally.has_history:
            tally.shift_window()
        tally.log.note_update()


def commit_together(commits: Sequence[Callable[[], None]]) -> None:
    """Make updates of different tallies. On a GPU, those that are scalars share their launches."""
    by_device: dict[object, list[Addition]] = {}
    for commit in commits:
        if is_compiling() or not isinstance(commit, Addition) or not _is_one_scalar(commit):
            commit()
            continue
        move_to_input(commit.tallies, (commit.value, commit.weight))
        if commit.tallies[0].cells is None:
            by_device.setdefault(commit.tallies[0].device, []).append(commit)
        else:
            _add(commit)
    for additions in by_device.values():
        scalars = {id(addition.tallies[0]): (addition.value, addition.weight) for addition in additions}
        for mode, group in _by_mode([addition.tallies[0] for addition in additions]):
            dispatch.accumulate_each([tally.data for tally in group], [scalars[id(tally)] for tally in group], mode)
            _finish(group)


def _is_one_scalar(addition: Addition) -> bool:
    operands = addition.value, addition.weight
    return len(addition.tallies) == 1 and all(
        isinstance(operand, float) or operand.numel() == 1 for operand in operands
    )
