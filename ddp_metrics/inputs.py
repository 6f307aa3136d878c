"""The ``(value, weight=None)`` convention, checked once for everything that takes a loss."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from numbers import Real
from typing import Any, Final, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.masked import MaskedTensor

Value: TypeAlias = Tensor | float | np.number[Any] | np.ndarray[Any, Any] | Sequence[Any]
"""What a user may pass."""

Operand: TypeAlias = Tensor | float
"""A checked input: a dense real tensor or a Python float."""

MARKS_REPEATS: Final = "_ddp_metrics_marks_repeats"
"""An attribute of the mask for a batch that holds both samples and repeats."""

# These reach a GPU as they are, and are widened there.
_SHARED_DTYPES: Final = frozenset(map(np.dtype, ("bool", "uint8", "int8", "int16", "int32", "float16", "float32")))


def operand(given: object, name: str) -> Operand:
    """Turn one argument into a tensor or a float, or say what is wrong with it."""
    if type(given) is not Tensor and isinstance(given, (np.ma.MaskedArray, MaskedTensor)):
        raise TypeError(f"`{name}` is a {type(given).__name__}. Pass its data, and what is not masked as the weight.")
    if isinstance(given, Tensor):
        if type(given) is not Tensor:
            given = replicated_value(given, name)
        if given.is_complex():
            raise TypeError(f"`{name}` must be a tensor of real numbers, got {given.dtype}.")
        return dense(given, name)
    if isinstance(given, (float, int, Real, np.bool_)):
        return float(given)
    if isinstance(given, (list, tuple)):
        return _numbers(given, name)
    if isinstance(given, np.ndarray) and given.dtype.kind in "biuf":
        return torch.from_numpy(np.array(given, given.dtype if given.dtype in _SHARED_DTYPES else float, order="C"))
    raise TypeError(f"`{name}` must be a real number, a tensor or a NumPy array, got {describe(given)}.")


def _numbers(given: Sequence[object], name: str) -> Tensor:
    # NumPy would read a tensor, which on a GPU is a host sync.
    if any(isinstance(item, Tensor) for item in given):
        raise TypeError(f"`{name}` is a {type(given).__name__} of tensors. Pass `torch.stack` of it.")
    with suppress(TypeError, ValueError):
        if (array := np.array(given)).dtype.kind in "biuf":
            return torch.from_numpy(array.astype(float))
    raise TypeError(f"`{name}` must hold real numbers, in rows of one length, got {describe(given)}.")


def dense(given: Tensor, name: str) -> Tensor:
    if given.is_nested:
        raise TypeError(f"`{name}` is a nested tensor. Pad it and pass a mask, or pass its `values()`.")
    if given.layout is not torch.strided or given.is_quantized:
        raise TypeError(f"`{name}` must be a plain dense tensor, got {given.dtype} in {given.layout}.")
    return given


def amount(given: object, name: str) -> Operand:
    """An operand that cannot be negative. Reading a tensor is a host sync, so the kernels check those."""
    checked = operand(given, name)
    if isinstance(checked, float) and not 0.0 <= checked < inf:
        raise ValueError(f"`{name}` must be finite and not negative, got {given!r}.")
    return checked


def weighted(value: object, weight: object) -> tuple[Operand, Operand]:
    """Check a value and its weight. The two that come back broadcast against each other."""
    value = operand(value, "value")
    if weight is None:
        return value, 1.0
    weight = amount(weight, "weight")
    if isinstance(value, float) or value.numel() == 1:
        if not torch.compiler.is_compiling() and hasattr(weight, MARKS_REPEATS):
            warnings.warn(
                "`real_sample_mask` is the weight of a single value. A batch's mean already holds the repeated "
                "samples, so the result is not exact. Pass a value for each sample, as `reduction='none'` gives.",
                stacklevel=2,
            )
        return value, weight
    if isinstance(weight, float) or weight.ndim == 0:
        raise ValueError(
            f"`value` has shape {list(value.shape)} but `weight` is a scalar, which would be counted once for each "
            "element. Pass the mean of the values with that count, or drop the count."
        )
    if weight.shape != value.shape:
        require_fit(weight, "weight", value.shape, _logits_hint(value, weight))
    return value, weight


def _logits_hint(value: Tensor, weight: Tensor) -> str:
    has_classes = weight.shape in (value.shape[:-1], value.shape[:1] + value.shape[2:])
    if has_classes and value.is_floating_point() and weight.dtype in (torch.int64, torch.int32):
        return " If these are logits and labels, give them to `LogitsPerplexity`, or to `token_losses` first."
    return ""


def require_fit(given: Tensor, name: str, shape: torch.Size, hint: str = "") -> None:
    """Refuse a tensor that broadcasting would silently line up with the wrong dimension."""
    if given.shape == shape:
        return
    if given.ndim == len(shape) and all(
        size == full or size == 1 for size, full in zip(given.shape, shape, strict=True)
    ):
        return
    cure = "It needs as many dimensions, each equal or 1."
    if given.ndim < len(shape) and given.shape == shape[: given.ndim]:
        cure += f" For one {name} per sample, pass `{name}[:{', None' * (len(shape) - given.ndim)}]`."
    raise ValueError(
        f"`{name}` has shape {list(given.shape)}, which does not fit `value` of shape {list(shape)}.{hint} {cure}"
    )


def joint_shape(*operands: object) -> torch.Size:
    """The shape of checked operands after broadcasting."""
    shape = torch.Size()
    for given in operands:
        if isinstance(given, Tensor) and given.ndim and given.shape != shape:
            shape = torch.Size(_broadcast(shape, given.shape)) if shape else given.shape
    return shape


def _broadcast(first: Sequence[int], second: Sequence[int]) -> list[int]:
    # `torch.broadcast_shapes` takes longer than a kernel's launch.
    extra = len(first) - len(second)
    pairs = zip([1] * -extra + list(first), [1] * extra + list(second), strict=True)
    return [other if size == 1 else size for size, other in pairs]


def integer_tensor(given: object, name: str) -> Tensor:
    """Check labels or ids."""
    if not isinstance(given, Tensor) or given.is_floating_point() or given.is_complex() or given.dtype is torch.bool:
        raise TypeError(f"`{name}` must be a tensor of integers, got {describe(given)}.")
    return dense(replicated_value(given, name), name)


def replicated_value(given: Tensor, name: str) -> Tensor:
    """Unwrap a replicated DTensor. The local part of any other placement is not the tensor's value."""
    placements = getattr(given, "placements", None)
    if placements is None:
        return given
    if not all(placement.is_replicate() for placement in placements):
        raise ValueError(
            f"`{name}` is a DTensor placed as {placements}, and only a replicated one has a value on this rank. "
            f"Pass `{name}.full_tensor()`; or `{name}.to_local()` if it is sharded over samples or positions and "
            "the metric's process group spans those shards."
        )
    local: Tensor = given.to_local()  # type: ignore[attr-defined]
    return local


def whole_number(given: object, name: str, *, least: int, most: float = inf) -> int:
    """Check a size or a step count."""
    if isinstance(given, bool) or not isinstance(given, (int, np.integer)):
        raise TypeError(f"`{name}` must be an integer, got {describe(given)}.")
    if not least <= given <= most:
        bounds = f"at least {least}" if most == inf else f"between {least} and {most:,}"
        raise ValueError(f"`{name}` must be {bounds}, got {given}.")
    return int(given)


def describe(given: object) -> str:
    """Name a wrong argument without reading a tensor's contents."""
    if isinstance(given, np.ndarray) or (isinstance(given, Tensor) and not given.is_nested):
        return f"{type(given).__name__} of {given.dtype} and shape {list(given.shape)}"
    return "None" if given is None else f"{type(given).__name__} {given!r:.60}"
