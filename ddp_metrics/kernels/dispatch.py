"""Sends an update to the CPU path, the Triton kernel or plain torch."""

from collections.abc import Sequence
from typing import Final

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.kernels import cpu, paths, reference
from ddp_metrics.kernels.devices import CPU, leading_device, refuse_capture, transfer, widen
from ddp_metrics.kernels.inputs import Operand
from ddp_metrics.kernels.paths import ACCUMULATE, BuildError
from ddp_metrics.kernels.table import ROW, Table, cells_of

_KERNEL_DTYPES: Final = frozenset(
    (torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool)
) | {torch.int16, torch.int8}


def accumulate(tables: Sequence[Table], value: Operand, weight: Operand, skip: bool, row: int = 0) -> None:
    """Read the checked input once, and fold it into that row of each table."""
    if is_compiling():
        device: torch.device | None = follow(tables, value, weight)
        assert device is not None
        _accumulate_op([table.data for table in tables], _traced(value, device), _traced(weight, device), skip, row)
        return
    if tables[0].cells is not None and _on_host(value) and _on_host(weight):
        for table in tables:
            if table.cells is None:
                break
        else:
            total, count, nonfinite = cpu.reduce(value, weight, skip)
            for table in tables:
                cpu.fold(table.cells[row * ROW :] if row else table.cells, total, count, nonfinite)  # type: ignore[arg-type, index]
            return

    # The usual case on a GPU, where everything is in place already, makes no call to find that out.
    device = tables[0].resting_on
    data = [table.data for table in tables if table.resting_on is device]
    if device is None or len(data) < len(tables) or not (_fits(value, device) and _fits(weight, device)):
        device = follow(tables, value, weight)
        _accumulate([table.data for table in tables], value, weight, skip, row, device)
    elif row or not _launch(data, value, weight, skip, device, True):
        _accumulate(data, value, weight, skip, row, device)


def launch_scalars(table: Table, value: object, weight: object, skip: bool) -> bool:
    """The commonest update on a GPU, straight from the user's arguments. False leaves any other undone."""
    device, kernels = table.resting_on, ACCUMULATE.module
    if kernels is None or device is None or not _is_scalar_on(device, value):
        return False
    if weight is None:
        weight = 1.0
    elif type(weight) is int and 0 <= weight < 2**63:
        weight = float(weight)
    elif not _is_scalar_on(device, weight):
        return False
    return bool(kernels.relaunch_scalars(table.data, value, weight, skip, device))


def _is_scalar_on(device: torch.device, given: object) -> bool:
    return type(given) is Tensor and not given.ndim and given.device == device and given.layout is torch.strided


def follow(tables: Sequence[Table], *operands: Operand) -> torch.device:
    """Bring the tables to the input's device. They never leave an accelerator for the CPU: that is a host sync."""
    device = leading_device(operands)
    if device == CPU:
        device = leading_device([table.data for table in tables])
        if device.type == "meta" and any(isinstance(each, Tensor) for each in operands):
            device = CPU
    for table in tables:
        table.move(device)
    return device


def _on_host(operand: Operand) -> bool:
    return type(operand) is float or (type(operand) is Tensor and operand.is_cpu)


def _fits(operand: Operand, device: torch.device) -> bool:
    """Whether the kernel takes the operand as it is."""
    if type(operand) is Tensor:
        return operand.device == device and operand.dtype in _KERNEL_DTYPES
    return type(operand) is float


def _launch(
    tables: list[Tensor], value: Operand, weight: Operand, skip: bool, device: torch.device, is_eager: bool
) -> bool:
    """False means that nothing was written."""
    if (kernels := ACCUMULATE.on(device)) is None:
        return False
    try:
        kernels.accumulate(tables, value, weight, skip, device, is_eager)
    except BuildError as error:
        ACCUMULATE.retire(error.__cause__ or error)
        return False
    return True


def _accumulate(
    tables: list[Tensor],
    value: Operand,
    weight: Operand,
    skip: bool,
    row: int,
    device: torch.device,
    eager: bool = True,
) -> None:
    if row:
        tables = [table[row:] for table in tables]
    if ACCUMULATE.on(device) is not None:
        values, weights = _for_kernel(value, device), _for_kernel(weight, device)
        if values is not None and weights is not None and _launch(tables, values, weights, skip, device, eager):
            return
    reference.accumulate(tables, value, weight, skip)


def _for_kernel(operand: Operand, device: torch.device) -> Operand | None:
    """The operand as the kernel takes it, or None for a tensor subclass, whose memory may not hold its value."""
    if isinstance(operand, float):
        return operand
    if type(operand) not in (Tensor, torch.nn.Parameter):
        return None
    if operand.device != device and operand.is_cpu and operand.numel() == 1:
        refuse_capture(device)
        return float(operand.item())
    return transfer(operand.detach(), device) if operand.dtype in _KERNEL_DTYPES else widen(operand, device)


def _traced(operand: Operand, device: torch.device) -> Tensor:
    # On the tables' device, because a CUDA graph would freeze what the operator reads from the CPU.
    return transfer(operand.detach(), device) if isinstance(operand, Tensor) else widen(operand, device)


# To the compiler the update is one opaque operator, so a compiled step gives the bits of an eager one.
@torch.library.custom_op("ddp_metrics::accumulate", mutates_args=["tables"])
def _accumulate_op(tables: list[Tensor], value: Tensor, weight: Tensor, skip: bool, row: int) -> None:
    if tables[0].is_cpu and paths.has_cpu_path:
        step = cpu.reduce(value, weight, skip)
        for table in tables:
            cpu.fold(cells_of(table[row:]), *step)
    else:
        _accumulate(tables, value, weight, skip, row, tables[0].device, eager=False)
