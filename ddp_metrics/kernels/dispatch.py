"""Sends an update to the CPU path, a Triton kernel or plain torch."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.inputs import Operand
from ddp_metrics.kernels import cpu, moments, paths, reference
from ddp_metrics.kernels.devices import CPU, is_capturing, refuse_capture, transfer, widen
from ddp_metrics.kernels.paths import ACCUMULATE, SEGMENTS
from ddp_metrics.kernels.reference import Mode
from ddp_metrics.kernels.rows import ROW, cells_of

_KERNEL_DTYPES: Final = frozenset(
    (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool)
) | {torch.int16, torch.int8}


def accumulate(tables: Sequence[Tensor], value: Operand, weight: Operand, mode: Mode, third: Operand = 0.0) -> None:
    """Read the checked input once, and fold it into each table. They share a device. `Mode` explains `third`."""
    if not is_compiling():
        _accumulate(tables, value, weight, mode, third, is_eager=True)
        return
    device = tables[0].device
    thirds = _traced(third, device) if mode.extra in ("bytes", "hits") else None
    _accumulate_op(list(tables), _traced(value, device), _traced(weight, device), thirds, *mode)


def accumulate_each(
    tables: Sequence[Tensor], inputs: Sequence[tuple[Operand, Operand]], mode: Mode, *, is_eager: bool = True
) -> None:
    """Fold each value and its weight into its own table. On a GPU, the launches grow only with the kinds of input."""
    device = tables[0].device
    alike: dict[object, list[int]] = {}
    is_batched = len(inputs) > 1 and ACCUMULATE.on(device) is not None
    for index, (value, weight) in enumerate(inputs):
        kinds = (_stackable_kind(value, device), _stackable_kind(weight, device)) if is_batched else (None,)
        alike.setdefault(index if None in kinds else kinds, []).append(index)
    for indices in alike.values():
        if len(indices) > 1:
            values, weights = zip(*[inputs[index] for index in indices], strict=True)
            is_shared = all(other is weights[0] for other in weights)
            joint_weight = _for_kernel(weights[0], device) if is_shared else _stacked(weights, device)
            arguments = _stacked(values, device), joint_weight, is_shared, mode, device, is_eager
            if ACCUMULATE.launch("accumulate_each", [tables[index] for index in indices], *arguments):
                continue
        for index in indices:
            _accumulate([tables[index]], *inputs[index], mode, 0.0, is_eager=is_eager)


def accumulate_rows(data: Tensor, rows: list[int], values: Sequence[Operand], weight: Operand, skip: bool) -> None:
    """`accumulate_each` in a compiled step, for some rows of one tensor. It cannot update views of those."""
    device = data.device
    _accumulate_rows_op(data, rows, [_traced(value, device) for value in values], _traced(weight, device), skip)


def scalar_shortcut(tables: Sequence[Tensor], mode: Mode) -> Callable[[Any, Any], bool] | None:
    """On a GPU, a function that launches the commonest update straight from the user's arguments, or returns False."""
    device = tables[0].device
    kernels = ACCUMULATE.on(device)
    return None if kernels is None else kernels.scalar_shortcut(tables, mode, device)


def shift_window(window: Tensor) -> None:
    """See `reference.shift_window`, of which the compiler makes one kernel by itself."""
    device = window.device
    if is_compiling() or ACCUMULATE.on(device) is None or not ACCUMULATE.launch("shift_window", window, device):
        reference.shift_window(window)


def add_moments(data: Tensor, value: Operand, weight: Operand, skip: bool) -> None:
    """See `moments.add`."""
    if is_compiling():
        _add_moments_op(data, _traced(value, data.device), _traced(weight, data.device), skip)
    else:
        _add_moments(data, value, weight, skip)


def add_groups(data: Tensor, fields: int, value: Operand, weight: Operand, ids: Tensor | int, skip: bool) -> Tensor:
    """See `moments.add_groups`. Returns its `segments`, which record this update."""
    device = data.device
    if not is_compiling() and _is_for_cpu_path(data, value, weight):
        return moments.add_groups_on_host(data, fields, value, weight, ids, skip)
    segments = data.new_empty(1 + fields, 1 if isinstance(ids, int) else ids.numel())
    if is_compiling():
        ids = torch.full((), ids, device=device) if isinstance(ids, int) else transfer(ids, device)
        _add_groups_op(data, segments, _traced(value, device), _traced(weight, device), ids, skip)
    else:
        _add_groups(data, segments, value, weight, ids, skip)
    return segments


def _is_for_cpu_path(table: Tensor, *operands: Operand) -> bool:
    return table.is_cpu and paths.has_cpu_path and type(table) is Tensor and cpu.takes(*operands)


def _accumulate(
    tables: Sequence[Tensor], value: Operand, weight: Operand, mode: Mode, third: Operand, *, is_eager: bool
) -> None:
    device = tables[0].device
    if _is_for_cpu_path(tables[0], value, weight, third):
        cpu.accumulate([cells_of(table) for table in tables], value, weight, mode, third)
        return
    if ACCUMULATE.on(device) is not None and not (mode.extra == "histogram" and _needs_a_fixed_order(weight)):
        values, weights, thirds = _for_kernel(value, device), _for_kernel(weight, device), _for_kernel(third, device)
        fits = values is not None and weights is not None and thirds is not None
        if fits and ACCUMULATE.launch("accumulate", tables, values, weights, mode, device, is_eager, thirds):
            return
    reference.accumulate(tables, value, weight, mode, third)


def _needs_a_fixed_order(weight: Operand) -> bool:
    """The kernel adds to a histogram in any order. That changes no bit with whole weights, or with a single one."""
    is_fractional = isinstance(weight, Tensor) and weight.ndim > 0 and weight.is_floating_point()
    return is_fractional and torch.are_deterministic_algorithms_enabled()


def _add_moments(data: Tensor, value: Operand, weight: Operand, skip: bool) -> None:
    device = data.device
    if _is_for_cpu_path(data, value, weight):
        moments.add_on_host(cells_of(data), value, weight, skip)
        return
    if SEGMENTS.on(device) is not None:
        values, weights = _for_kernel(value, device), _for_kernel(weight, device)
        fits = values is not None and weights is not None
        if fits and SEGMENTS.launch("add_moments", data, values, weights, skip, device):
            return
    moments.add(data, value, weight, skip)


def _add_groups(data: Tensor, segments: Tensor, value: Operand, weight: Operand, ids: Tensor | int, skip: bool) -> None:
    device = data.device
    if SEGMENTS.on(device) is not None:
        values, weights = _for_kernel(value, device), _for_kernel(weight, device)
        fits = values is not None and weights is not None and type(ids) in (int, Tensor)
        if isinstance(ids, Tensor):
            ids = transfer(ids if ids.dtype in _KERNEL_DTYPES else ids.long(), device)
        if fits and SEGMENTS.launch("add_groups", data, segments, values, weights, ids, skip, device):
            return
    segments.copy_(moments.add_groups(data, len(segments) - 1, value, weight, ids, skip))


def _for_kernel(operand: Operand, device: torch.device) -> Operand | None:
    """The operand as the kernel takes it, or None for a tensor subclass, whose memory may not hold its value."""
    if isinstance(operand, float):
        return operand
    if type(operand) not in (Tensor, torch.nn.Parameter):
        return None
    if operand.dtype not in _KERNEL_DTYPES or operand.is_neg():
        return widen(operand.resolve_neg(), device)
    if operand.device == device:
        return operand
    if operand.is_cpu and operand.numel() == 1:
        refuse_capture(device)
        return float(operand.item())
    return transfer(operand.detach(), device)


def _stackable_kind(operand: Operand, device: torch.device) -> object:
    """What operands must share to be stacked in one operation. None for one that goes alone."""
    if isinstance(operand, float):
        return float
    if type(operand) is not Tensor:
        return None
    if operand.device == device:
        return (operand.dtype, operand.shape) if operand.dtype in _KERNEL_DTYPES else None
    return float if operand.is_cpu and operand.numel() == 1 else None


def _stacked(operands: Sequence[Any], device: torch.device) -> Tensor:
    if _stackable_kind(operands[0], device) is not float:
        with torch.no_grad():
            return torch.stack(list(operands))
    if is_capturing(device):
        if not all(isinstance(operand, float) for operand in operands):
            refuse_capture(device)
        # A CUDA graph cannot upload the numbers, so each gets a launch. Replaying those costs the host nothing.
        return torch.stack([widen(operand, device) for operand in operands])
    numbers = [operand if isinstance(operand, float) else operand.item() for operand in operands]
    return transfer(torch.tensor(numbers, dtype=torch.float64, device=CPU), device)


def _traced(operand: Operand, device: torch.device) -> Tensor:
    # Operands go to the tables' device, because a CUDA graph would freeze what the operator reads from the CPU.
    return transfer(operand.detach(), device) if isinstance(operand, Tensor) else widen(operand, device)


# To the compiler an update is one opaque operator, so a compiled step runs the kernels of an eager one.
@torch.library.custom_op("ddp_metrics::accumulate", mutates_args=["tables"])
def _accumulate_op(
    tables: list[Tensor], value: Tensor, weight: Tensor, third: Tensor | None, skip: bool, peaks: bool, extra: str
) -> None:
    _accumulate(tables, value, weight, Mode(skip, peaks, extra), 0.0 if third is None else third, is_eager=False)


@torch.library.custom_op("ddp_metrics::accumulate_rows", mutates_args=["data"])
def _accumulate_rows_op(data: Tensor, rows: list[int], values: list[Tensor], weight: Tensor, skip: bool) -> None:
    tables = [data[row * ROW : (row + 1) * ROW] for row in rows]
    accumulate_each(tables, [(value, weight) for value in values], Mode(skip), is_eager=False)


@torch.library.custom_op("ddp_metrics::add_moments", mutates_args=["data"])
def _add_moments_op(data: Tensor, value: Tensor, weight: Tensor, skip: bool) -> None:
    _add_moments(data, value, weight, skip)


@torch.library.custom_op("ddp_metrics::add_groups", mutates_args=["data", "segments"])
def _add_groups_op(data: Tensor, segments: Tensor, value: Tensor, weight: Tensor, ids: Tensor, skip: bool) -> None:
    _add_groups(data, segments, value, weight, ids, skip)
