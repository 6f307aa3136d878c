"""Sends an update to the CPU path, the Triton kernel or plain torch."""

from collections.abc import Callable, Sequence
from typing import Any, Final

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.inputs import Operand
from ddp_metrics.kernels import cpu, paths, reference
from ddp_metrics.kernels.devices import CPU, is_capturing, refuse_capture, transfer, widen
from ddp_metrics.kernels.paths import ACCUMULATE, BuildError
from ddp_metrics.kernels.reference import Mode
from ddp_metrics.kernels.rows import cells_of

_KERNEL_DTYPES: Final = frozenset(
    (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool)
) | {torch.int16, torch.int8}


def accumulate(tables: Sequence[Tensor], value: Operand, weight: Operand, mode: Mode, start: int = 0) -> None:
    """Read the checked input once, and fold it into the row at cell `start` of each table. They share a device."""
    device = tables[0].device
    if is_compiling():
        _accumulate_op(list(tables), _traced(value, device), _traced(weight, device), mode.skip, mode.peaks, start)
    else:
        _accumulate(tables, value, weight, mode, start, is_eager=True)


def accumulate_each(tables: Sequence[Tensor], scalars: Sequence[tuple[Operand, Operand]], mode: Mode) -> None:
    """Fold each pair of scalars into its own table. On a GPU, the launches grow only with the kinds of input."""
    device = tables[0].device
    alike: dict[object, list[int]] = {}
    is_batched = not is_compiling() and ACCUMULATE.on(device) is not None
    for index, pair in enumerate(scalars):
        kinds = tuple(_stackable_kind(each, device) for each in pair) if is_batched else (None,)
        alike.setdefault(index if None in kinds else kinds, []).append(index)
    for indices in alike.values():
        if len(indices) > 1:
            values, weights = (_stacked([scalars[index][side] for index in indices], device) for side in (0, 1))
            if _launch("accumulate_each", [tables[index] for index in indices], values, weights, mode, device):
                continue
        for index in indices:
            accumulate([tables[index]], *scalars[index], mode)


def scalar_shortcut(tables: Sequence[Tensor], mode: Mode) -> Callable[[Any, Any], bool] | None:
    """On a GPU, a function that launches the commonest update straight from the user's arguments, or returns False."""
    device = tables[0].device
    kernels = ACCUMULATE.on(device)
    return None if kernels is None else kernels.scalar_shortcut(tables, mode, device)


def _accumulate(
    tables: Sequence[Tensor], value: Operand, weight: Operand, mode: Mode, start: int, *, is_eager: bool
) -> None:
    device = tables[0].device
    if start:
        tables = [table[start:] for table in tables]
    if device == CPU and paths.has_cpu_path and type(tables[0]) is Tensor and cpu.takes(value, weight):
        cpu.accumulate([cells_of(table) for table in tables], value, weight, mode)
        return
    if ACCUMULATE.on(device) is not None:
        operands = _for_kernel(value, device), _for_kernel(weight, device)
        fits = operands[0] is not None and operands[1] is not None
        if fits and _launch("accumulate", tables, *operands, mode, device, is_eager):
            return
    reference.accumulate(tables, value, weight, mode)


def _launch(function: str, *arguments: object) -> bool:
    """False means that nothing was written."""
    if ACCUMULATE.module is None:
        return False
    try:
        getattr(ACCUMULATE.module, function)(*arguments)
    except BuildError as error:
        ACCUMULATE.retire(error.__cause__ or error)
        return False
    return True


def _for_kernel(operand: Operand, device: torch.device) -> Operand | None:
    """The operand as the kernel takes it, or None for a tensor subclass, whose memory may not hold its value."""
    if isinstance(operand, float):
        return operand
    if type(operand) not in (Tensor, torch.nn.Parameter):
        return None
    if operand.dtype not in _KERNEL_DTYPES:
        return widen(operand, device)
    if operand.device == device:
        return operand
    if operand.is_cpu and operand.numel() == 1:
        refuse_capture(device)
        return float(operand.item())
    return transfer(operand.detach(), device)


def _stackable_kind(operand: Operand, device: torch.device) -> object:
    """What scalars must share to be stacked in one operation. None for one that goes alone."""
    if isinstance(operand, float) or (type(operand) is Tensor and operand.is_cpu and device != CPU):
        return float
    fits = type(operand) is Tensor and operand.device == device and operand.dtype in _KERNEL_DTYPES
    return operand.dtype if fits else None


def _stacked(scalars: list[Any], device: torch.device) -> Tensor:
    if _stackable_kind(scalars[0], device) is not float:
        return torch.stack([each.detach().reshape(()) for each in scalars])
    if is_capturing(device):
        if not all(isinstance(each, float) for each in scalars):
            refuse_capture(device)
        # A graph cannot upload them, and replays its launches at no cost to the host.
        return torch.stack([widen(each, device) for each in scalars])
    numbers = [each if isinstance(each, float) else each.item() for each in scalars]
    return transfer(torch.tensor(numbers, dtype=torch.float64, device=CPU), device)


def _traced(operand: Operand, device: torch.device) -> Tensor:
    # On the tables' device, because a CUDA graph would freeze what the operator reads from the CPU.
    return transfer(operand.detach(), device) if isinstance(operand, Tensor) else widen(operand, device)


# To the compiler the update is one opaque operator, so a compiled step gives the bits of an eager one.
@torch.library.custom_op("ddp_metrics::accumulate", mutates_args=["tables"])
def _accumulate_op(tables: list[Tensor], value: Tensor, weight: Tensor, skip: bool, peaks: bool, start: int) -> None:
    _accumulate(tables, value, weight, Mode(skip, peaks), start, is_eager=False)
