"""The checks that each variant of a Triton kernel must pass before it sees a user's data.

Each makes small inputs of the variant's types that reach its branches, runs them through the module that launches the
kernel, and compares the outcome with plain torch on the CPU. The inputs are plain arithmetic, so that no check draws
from a random generator.
"""

import struct
from collections.abc import Iterator, Sequence
from math import inf, nan, prod
from typing import Any, Final

import torch
from torch import Tensor

from ddp_metrics.inputs import Operand, joint_shape
from ddp_metrics.kernels import chunked_logits, logit_moments, moments, reference
from ddp_metrics.kernels.reference import Mode
from ddp_metrics.kernels.rows import AGE, BYTES, FADE, HISTOGRAM, KEEP, ROW, SIGN, TICKET, TOTAL
from ddp_metrics.kernels.trial import compare

DType = torch.dtype | None
"""None stands for a Python number."""

# These need several programs, and several rounds of each one's loop.
LONG: Final = (3, 2999)
SMALL: Final = (3, 5, 7)
TINY: Final = (2, 3)
# The residual of moments is nothing but rounding error, which differs with the order of the additions.
_RESIDUAL_NOISE: Final = 1e-6
# The loss of a label out of range. Only float64 is sure to keep the bits that tell it from another NaN.
_BAD_LABEL: Final = struct.unpack("<d", reference.BAD_LABEL_BITS.to_bytes(8, "little"))[0]


def _pattern(shape: Sequence[int], period: int) -> Tensor:
    """The whole numbers below the prime `period`, shuffled and repeated."""
    index = torch.arange(prod(shape), dtype=torch.int64)
    return ((index * 37 + index // period + 2) % period).view(tuple(shape))


def _values(dtype: DType, shape: Sequence[int]) -> Operand:
    if dtype is None:
        return 2.7
    pattern = _pattern(shape, 13)
    return (pattern.double() / 3 - 1.1 if dtype.is_floating_point else pattern - int(dtype.is_signed)).to(dtype)


def _weights(dtype: DType, shape: Sequence[int]) -> Operand:
    if dtype is None:
        return 1.7
    pattern = _pattern(shape, 5)
    return (pattern.double() / 3 if dtype.is_floating_point else pattern).to(dtype)


def _nothing(weight: Operand) -> Operand:
    return 0.0 if isinstance(weight, float) else torch.zeros_like(weight)


def _spoiled(operand: Operand, *faults: float) -> Operand:
    """A copy that begins with those of the `faults` that its type can hold."""
    if isinstance(operand, float):
        return faults[0]
    fitting = [fault for fault in faults if operand.is_floating_point() or (fault == -1 and operand.dtype.is_signed)]
    spoiled = operand.clone(memory_format=torch.contiguous_format)
    spoiled.view(-1)[: len(fitting)] = torch.tensor(fitting[: operand.numel()], dtype=torch.float64)
    return spoiled


def _reversed(operand: Any) -> Any:
    """The same numbers, laid out so that no two dimensions can be walked as one."""
    if not isinstance(operand, Tensor):
        return operand
    order = list(reversed(range(operand.ndim)))
    return operand.permute(order).contiguous().permute(order)


def _inputs(value_dtype: DType, weight_dtype: DType) -> Iterator[tuple[Operand, Operand]]:
    """Values with their weights: of each size, as views, with odd numbers, with no weight, and with bad weights."""
    yield _values(value_dtype, LONG), _weights(weight_dtype, LONG)
    value, weight = _values(value_dtype, SMALL), _weights(weight_dtype, SMALL)
    yield _reversed(value), weight
    yield _values(value_dtype, TINY), _weights(weight_dtype, TINY)
    yield _reversed(_spoiled(_values(value_dtype, LONG), nan, inf, nan, inf)), _weights(weight_dtype, LONG)
    if value_dtype is not None and value_dtype.is_floating_point:
        yield _spoiled(value, nan, inf, -inf, nan, inf, nan), _reversed(weight)
    if value_dtype is torch.float64:
        yield _spoiled(value, _BAD_LABEL), weight
    yield _spoiled(value, nan), _nothing(weight)
    if weight_dtype is not None and weight_dtype.is_signed:
        yield value, _spoiled(weight, -1, inf)


def _on(device: torch.device, *operands: Any) -> list[Any]:
    """Copies on `device`, with the same strides."""
    return [operand.to(device, copy=True) if isinstance(operand, Tensor) else operand for operand in operands]


def _tables(layout: tuple[int, bool, Mode]) -> Tensor:
    """As many rows as lead to this layout. They hold totals already, and differ in what they keep of them."""
    slots, is_listed, mode = layout
    number = 1 if slots == 1 else slots + 2 if is_listed else slots - 1
    cells = {"bytes": BYTES + 1, "histogram": HISTOGRAM.stop}.get(mode.extra, ROW)
    tables, kind = _pattern((number, cells), 7).double() + 1, torch.arange(number, dtype=torch.int64)
    tables[:, KEEP] = torch.tensor([0.5, 1.0, 0.0], dtype=torch.float64)[kind % 3]
    tables[:, SIGN], tables[:, AGE], tables[:, FADE], tables[:, TICKET] = 1 - kind % 2 * 2, 1 - kind // 2 % 2, 0.25, 0
    return tables


def _check_update(
    kernels: Any, device: torch.device, layout: Any, value: Operand, weight: Operand, third: Operand
) -> None:
    (_, is_listed, mode), expected = layout, _tables(layout)
    found, *operands = _on(device, expected, value, weight, third)
    kernels.accumulate(found.unbind(), *operands[:2], mode, device, is_listed, operands[2])
    reference.accumulate(expected.unbind(), value, weight, mode, third)
    compare("a sum", found, expected)


def _check_each(kernels: Any, device: torch.device, variant: Any, shape: tuple[int, ...]) -> None:
    """Each of the tables takes an input of its own."""
    value_dtype, weight_dtype, _, layout = variant
    (slots, is_listed, mode), expected = layout, _tables(layout)
    if value_dtype is None or slots == 1:
        return
    # Of many tables, a few that still lead to this layout.
    expected = expected[: 9 if is_listed else slots // 2 + 1]
    values, weights = _values(value_dtype, (len(expected), *shape)), _weights(weight_dtype, (len(expected), *shape))
    found, *operands = _on(device, expected, values, weights)
    kernels.accumulate_each(found.unbind(), *operands, weight_dtype is None, mode, device, is_listed)
    for index in (0, 1, -1):
        value, weight = (operand[index] if isinstance(operand, Tensor) else operand for operand in (values, weights))
        reference.accumulate([expected[index]], value, weight, mode)
        compare("the sums of several inputs", found[index], expected[index])


def check_scalars(kernels: Any, device: torch.device, variant: Any) -> None:
    value_dtype, weight_dtype, _, layout = variant
    value, weight = _values(value_dtype, ()), _weights(weight_dtype, ())
    _check_update(kernels, device, layout, value, weight, 0.0)
    _check_update(kernels, device, layout, _spoiled(value, nan), weight, 0.0)
    if value_dtype is torch.float64:
        _check_update(kernels, device, layout, _spoiled(value, _BAD_LABEL), weight, 0.0)
    _check_update(kernels, device, layout, _spoiled(value, inf), _nothing(weight), 0.0)
    if weight_dtype is not None and weight_dtype.is_signed:
        _check_update(kernels, device, layout, value, _spoiled(weight, -1), 0.0)
    _check_each(kernels, device, variant, ())


def check_elements(kernels: Any, device: torch.device, variant: Any) -> None:
    value_dtype, weight_dtype, third_dtype, layout = variant
    for value, weight in _inputs(value_dtype, weight_dtype):
        shape = joint_shape(value, weight) if layout[2].extra == "bytes" else ()
        _check_update(kernels, device, layout, value, weight, _weights(third_dtype, shape))
    if layout[2].extra == "histogram":
        beyond_the_buckets = _spoiled(_values(value_dtype, SMALL), 1e-30, 1e30, 0.0)
        _check_update(kernels, device, layout, beyond_the_buckets, _weights(weight_dtype, SMALL), 0.0)
    if layout[2].extra == "bytes" and third_dtype is not None:
        # The other two rules: the bytes of a whole batch, and those of each element beside one mean.
        weight = _weights(weight_dtype, SMALL)
        _check_update(kernels, device, layout, _values(value_dtype, SMALL), weight, _weights(third_dtype, ()))
        if weight_dtype is not None:
            _check_update(kernels, device, layout, _values(value_dtype, ()), weight, _weights(third_dtype, SMALL))
        bad_bytes = _spoiled(_weights(third_dtype, ()), -1)
        _check_update(kernels, device, layout, _values(value_dtype, SMALL), weight, bad_bytes)
    _check_each(kernels, device, variant, (4099,))


def check_shift_window(kernels: Any, device: torch.device, _: None) -> None:
    expected = _pattern((TOTAL.start + 3 * 700,), 101).double()
    (found,) = _on(device, expected)
    kernels.shift_window(found, device)
    reference.shift_window(expected)
    compare("a window", found, expected)


def check_segments(kernels: Any, device: torch.device, variant: Any) -> None:
    value_dtype, weight_dtype, id_dtype, (skip, fields, is_grouped) = variant
    inputs = list(_inputs(value_dtype, weight_dtype))
    # Many short segments, which take several programs in the first kernel and several rounds in the second.
    inputs.append((_values(value_dtype, (1031, 2)), _weights(weight_dtype, (1031, 2))))
    for index, (value, weight) in enumerate(inputs):
        # The table has taken an update before, at another center.
        expected = torch.zeros(fields * (4 if is_grouped else 2), dtype=torch.float64)
        earlier = torch.tensor([5.0, 7.0, 8.0], dtype=torch.float64)
        if not is_grouped:
            moments.add(expected, earlier, 1.0, skip)
            found, *operands = _on(device, expected, value, weight)
            kernels.add_moments(found, *operands, skip, device)
            moments.add(expected, value, weight, skip)
            compare("moments", found, expected, absolute=_RESIDUAL_NOISE)
            continue
        moments.add_groups(expected, fields, earlier, 1.0, 1, skip)
        ids = _ids(id_dtype, joint_shape(value, weight), is_by_element=index == 1)
        found, *operands = _on(device, expected, value, weight, ids)
        segments = moments.add_groups(expected, fields, value, weight, ids, skip)
        found_segments = found.new_zeros(segments.shape)
        kernels.add_groups(found, found_segments, *operands, skip, device)
        compare("groups", found, expected, absolute=_RESIDUAL_NOISE)
        compare("the groups of one update", found_segments, segments, absolute=_RESIDUAL_NOISE)


def _ids(dtype: DType, shape: Sequence[int], *, is_by_element: bool) -> Tensor | int:
    """Of three groups, with some that are out of range: one id for each row, or for each element."""
    if dtype is None:
        return 1
    ids = _pattern(shape if is_by_element else [*shape[:1], *[1] * len(shape[1:])], 5)
    return (ids - int(dtype.is_signed)).to(dtype)


def check_logits(kernels: Any, device: torch.device, variant: Any) -> None:
    dtype, target_dtype, label_dtype, names, (ignores, is_contiguous, lanes, *_) = variant
    # An odd size, so that the rows begin at every alignment. The widest variant goes round its loop three times.
    vocabulary = 8 * lanes + 37 if lanes == kernels.MAX_LANES else 4 * lanes - 3
    # Few distinct numbers, so that many classes tie with the label.
    whole = (_pattern((2, 5, vocabulary, 1 if is_contiguous else 2), 61).double() / 7 - 3).to(dtype)
    whole[0, 2, ::3], whole[0, 3, -1], whole[1, 1, vocabulary // 2] = -inf, 30.0, nan
    last = min(vocabulary - 1, torch.iinfo(target_dtype).max - 1)
    target = torch.tensor([[0, 3, last, last // 2], [2, 1, last + 1, 17]], dtype=target_dtype)
    ignore_index = 1 if ignores else None

    logits, column = whole[:, 1:, :, 0], target.long().clamp(max=vocabulary - 1)
    mask = logit_moments.mask_of(target, ignore_index)
    labels = logit_moments.Labels(column, logits.gather(-1, column[..., None])[..., 0].double(), mask)
    if label_dtype is None:
        wanted = [name for name in names if name != "mask"]
        exact = chunked_logits.moments(logits.double(), labels, logit_moments.moments_for(wanted))
        expected = logit_moments.statistics_from(exact, labels.logit, mask, target.long() >= vocabulary, wanted)
        label_logits = None
    else:
        exact = chunked_logits.moments(logits.double(), labels._replace(column=target.long()), names)
        expected = {name: torch.where(mask, moment, 0.0) for name, moment in exact.items()}
        label_logits = labels.logit.to(label_dtype)

    whole, target, label_logits = _on(device, whole, target, label_logits)
    found = logit_moments.empty_columns(names, target)
    kernels.write_columns(whole[:, 1:, :, 0], target, ignore_index, label_logits, found)
    for name, result in found.items():
        # The kernel adds its exponentials in float32.
        compare(f"the {name} of tokens", result.double(), expected[name].double(), relative=1e-5, absolute=2e-5)
