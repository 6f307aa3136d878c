"""Index arithmetic that lets a kernel walk a view without copying it."""

from collections.abc import Sequence


def three_dimensions(shape: Sequence[int], first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """Merge the dimensions that both tensors' strides step through evenly. None if more than three remain.

    Returns the inner and the middle size, then each tensor's three strides, innermost first.

    >>> three_dimensions((2, 3, 4), (12, 4, 1), (4, 0, 1))
    (4, 3, 1, 4, 12, 1, 0, 4)
    >>> three_dimensions((2, 3, 4), (12, 4, 1), (24, 8, 2))
    (24, 1, 1, 0, 0, 2, 0, 0)
    """
    merged: list[list[int]] = []
    for size, *steps in reversed(list(zip(shape, first, second, strict=True))):
        if size == 1:
            continue
        if merged and steps == [merged[-1][0] * inner for inner in merged[-1][1:]]:
            merged[-1][0] *= size
        else:
            merged.append([size, *steps])
    if len(merged) > 3:
        return None
    sizes, first, second = zip(*merged, *[[1, 0, 0]] * (3 - len(merged)), strict=True)
    return *sizes[:2], *first, *second
