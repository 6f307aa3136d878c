"""Index arithmetic that lets a kernel walk a view without copying it, and the CPU read one in blocks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final

from torch import Tensor

from ddp_metrics.inputs import joint_shape

# As float64 this many elements take 1 MiB, so the temporaries of a block stay in the processor's cache.
BLOCK_ELEMENTS: Final = 1 << 17

Layout = tuple[Sequence[int], Sequence[int]]
"""A tensor's shape and strides."""


def layout_of(operand: object) -> Layout:
    return (operand.shape, operand.stride()) if isinstance(operand, Tensor) else ((), ())


def broadcast(*layouts: Layout) -> tuple[list[int], list[list[int]]]:
    """The joint shape of operands that fit each other, and the strides with which each covers it.

    >>> broadcast(((2, 3), (3, 1)), ((2, 1), (1, 1)), ((), ()))
    ([2, 3], [[3, 1], [1, 0], [0, 0]])
    """
    shape = [1] * max(len(sizes) for sizes, _ in layouts)
    strides = [[0] * len(shape) for _ in layouts]
    for steps, (sizes, given) in zip(strides, layouts, strict=True):
        for dimension in range(-len(sizes), 0):
            if sizes[dimension] != 1:
                shape[dimension], steps[dimension] = sizes[dimension], given[dimension]
    return shape, strides


def three_dimensions(shape: Sequence[int], *strides: Sequence[int]) -> tuple[int, ...] | None:
    """Merge the dimensions that all tensors' strides step through evenly. None if more than three remain.

    Returns the inner and the middle size, then each tensor's three strides, innermost first.

    >>> three_dimensions((2, 3, 4), (12, 4, 1), (4, 0, 1))
    (4, 3, 1, 4, 12, 1, 0, 4)
    >>> three_dimensions((2, 3, 4), (12, 4, 1), (24, 8, 2))
    (24, 1, 1, 0, 0, 2, 0, 0)
    """
    merged: list[list[int]] = []
    for size, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if size == 1:
            continue
        if merged and steps == [merged[-1][0] * inner for inner in merged[-1][1:]]:
            merged[-1][0] *= size
        else:
            merged.append([size, *steps])
    if len(merged) > 3:
        return None
    sizes, *walks = zip(*merged, *[[1] + [0] * len(strides)] * (3 - len(merged)), strict=True)
    return *sizes[:2], *(step for walk in walks for step in walk)


def blocks(*operands: Any, most: int = BLOCK_ELEMENTS) -> Iterable[tuple[Any, ...]]:
    """Views of operands that broadcast against each other, which together cover them in `most` elements at a time.

    A dimension of size 1 stays so, and rows along the first dimension stay whole unless they are longer than `most`.

    >>> import torch
    >>> [[list(view.shape) for view in block] for block in blocks(torch.ones(3, 4), torch.ones(3, 1), most=8)]
    [[[2, 4], [2, 1]], [[1, 4], [1, 1]]]
    """
    for operand in operands:
        if isinstance(operand, Tensor) and operand.numel() > most:
            return _cut(operands, most)
    return (operands,)


def _cut(operands: tuple[Any, ...], most: int) -> Iterator[tuple[Any, ...]]:
    shape = joint_shape(*operands)
    axis = next(axis for axis in range(-len(shape), 0) if shape[axis] > 1)
    step = max(1, most * shape[axis] // shape.numel())
    is_cut = [isinstance(operand, Tensor) and operand.numel() > 1 and operand.shape[axis] > 1 for operand in operands]
    for start in range(0, shape[axis], step):
        length = min(step, shape[axis] - start)
        views = [
            operand.narrow(axis, start, length) if cut else operand
            for operand, cut in zip(operands, is_cut, strict=True)
        ]
        yield from blocks(*views, most=most)
