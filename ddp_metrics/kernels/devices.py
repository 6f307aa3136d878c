"""Moving numbers between devices without making the host wait."""

from collections.abc import Iterable, Sequence
from typing import Any, Final

import torch
from torch import Tensor

CPU: Final = torch.device("cpu")
TYPE_WITHOUT_FLOAT64 = "mps"


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(torch.xpu.get_device_properties(device).has_fp64)
    return device.type != TYPE_WITHOUT_FLOAT64


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if has_float64(device) else torch.float32


def leading_device(operands: Iterable[object]) -> torch.device:
    """The first accelerator among them, else the CPU. Work goes there, since the way back is a host sync."""
    # This is a loop, because Dynamo in torch 2.8 cannot trace `next` with a default.
    for operand in operands:
        if isinstance(operand, Tensor) and not operand.is_cpu:
            return operand.device
    return CPU


def widen(given: Tensor | float, device: torch.device) -> Tensor:
    """An operand with no gradient, on `device` and in its widest float."""
    if not isinstance(given, Tensor):
        return torch.scalar_tensor(given, dtype=widest_dtype(device), device=device)
    # In two steps: `to(device, dtype)` may convert on the side that has no float64, or double the bytes to be sent.
    moved, dtype = transfer(given.detach() if given.requires_grad else given, device), widest_dtype(device)
    return moved if moved.dtype is dtype else moved.to(dtype)


def stacked(rows: Sequence[Tensor]) -> Tensor:
    """A copy of float rows in one tensor, on their `leading_device`."""
    if (device := leading_device(rows)) != CPU:
        rows = [row if row.device == device else widen(row, device) for row in rows]
    return torch.stack(list(rows))


def transfer(given: Tensor, device: torch.device) -> Tensor:
    """`given` on `device`, in its own dtype if the device has that. Only a copy to the CPU makes the host wait."""
    if given.device == device:
        return given
    if given.dtype is torch.float64:
        given = given.to(widest_dtype(device))
    if not given.is_cpu or device.type != "cuda" or given.requires_grad:
        return given.to(device)
    uploaded: Tensor = (_upload_op if torch.compiler.is_compiling() else _upload)(given, device)
    return uploaded


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device) -> None:
    """Call it before reading a CPU tensor for work on `device`."""
    if is_capturing(device):
        raise ValueError(
            "A CUDA graph cannot capture a tensor on the CPU: every replay would use the value that it has now. Pass "
            "tensors on the GPU, or Python numbers for constants, and update once before the capture."
        )


def _upload(given: Tensor, device: torch.device) -> Tensor:
    refuse_capture(device)
    # A copy from pageable memory may wait for the stream. The private buffer also lets the caller reuse a pinned one.
    staged = torch.empty(given.shape, dtype=given.dtype, device=CPU, pin_memory=True)
    return staged.copy_(given).to(device, non_blocking=True)


# The tag makes `mode="reduce-overhead"` run it at each step, outside its graphs. torch 2.7 has no such tag, and makes
# no graph at all of a step that reads a tensor on the CPU.
_TAGS: dict[str, Any] = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
_upload_op = torch.library.custom_op("ddp_metrics::upload", _upload, mutates_args=(), **_TAGS)
_upload_op.register_fake(lambda given, device: given.new_empty(given.shape, device=device))
