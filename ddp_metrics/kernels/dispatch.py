"""Sends an update to the CPU path, the Triton kernel or plain torch."""

from collections.abc import Sequence
from typing import Final

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.kernels import cpu, reference
from ddp_metrics.kernels.inputs import Operand
from ddp_metrics.kernels.table import CPU, ROW, Table, cells_of
from ddp_metrics.kernels.triton_loader import LazyKernel

KERNEL: Final = LazyKernel("triton_accumulate", "accumulate")
_KERNEL_DTYPES: Final = frozenset(
    (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool)
) | {torch.int16, torch.int8}


def accumulate(tables: Sequence[Table], value: Operand, weight: Operand, skip: bool, row: int = 0) -> None:
    """Read the checked input once, and fold it into that row of each table."""
    if not is_compiling() and _on_host(value) and _on_host(weight):
        for table in tables:
            if table.cells is None:
                break
        else:
            total, count, nonfinite = cpu.reduce(value, weight, skip)
            for table in tables:
                cpu.fold(table.cells[row * ROW :] if row else table.cells, total, count, nonfinite)  # type: ignore[arg-type, index]
            return

    device = follow(tables, value, weight)
    data = [table.data for table in tables]
    if is_compiling():
        _accumulate_op(data, _traceable(value), _traceable(weight), skip, row)
    else:
        _accumulate(data, value, weight, skip, row, device)


def follow(tables: Sequence[Table], *operands: Operand) -> torch.device:
    """Bring the tables to the input's device. They never leave an accelerator for the CPU: that is a host sync."""
    device = reference.leading_device(operands)
    if device == CPU:
        device = reference.leading_device([table.data for table in tables])
        if device.type == "meta" and any(isinstance(each, Tensor) for each in operands):
            device = CPU
    for table in tables:
        table.move(device)
    return device


def _on_host(operand: Operand) -> bool:
    return type(operand) is float or (type(operand) is Tensor and operand.is_cpu)


def _accumulate(
    tables: list[Tensor], value: Operand, weight: Operand, skip: bool, row: int, device: torch.device
) -> None:
    if row:
        tables = [table[row:] for table in tables]
    if device.type == KERNEL.device_type:
        values, weights = _for_kernel(value, device), _for_kernel(weight, device)
        if values is not None and weights is not None and KERNEL.launch(device, tables, values, weights, skip):
            return
    reference.accumulate(tables, value, weight, skip)


def _for_kernel(operand: Operand, device: torch.device) -> Operand | None:
    """The operand as the kernel takes it, or None for a tensor subclass, whose memory may not hold its value."""
    if isinstance(operand, float):
        return operand
    if type(operand) not in (Tensor, torch.nn.Parameter):
        return None
    if operand.device == device and operand.dtype in _KERNEL_DTYPES:
        return operand
    return float(operand.item()) if operand.is_cpu and operand.numel() == 1 else reference.widen(operand, device)


def _traceable(operand: Operand) -> Tensor:
    return (
        operand.detach()
        if isinstance(operand, Tensor)
        else torch.scalar_tensor(operand, dtype=torch.float64, device=CPU)
    )


# To the compiler the update is one opaque operator, so a compiled step gives the bits of an eager one.
@torch.library.custom_op("ddp_metrics::accumulate", mutates_args=["tables"])
def _accumulate_op(tables: list[Tensor], value: Tensor, weight: Tensor, skip: bool, row: int) -> None:
    if tables[0].is_cpu and KERNEL.device_type != "cpu":
        step = cpu.reduce(value, weight, skip)
        for table in tables:
            cpu.fold(cells_of(table[row:]), *step)
    else:
        _accumulate(tables, value, weight, skip, row, tables[0].device)
