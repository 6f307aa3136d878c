"""Index arithmetic that lets a kernel walk any view without copying it."""

from collections.abc import Sequence


def collapse(shape: Sequence[int], *strides: Sequence[int]) -> tuple[tuple[int, ...], ...]:
    """Merge the dimensions that every tensor steps through evenly.

    Returns the sizes, then each tensor's strides, all innermost first and never empty.

    >>> collapse((2, 3, 4), (12, 4, 1), (4, 0, 1))
    ((4, 3, 2), (1, 4, 12), (1, 0, 4))
    >>> collapse((2, 3, 4), (12, 4, 1))
    ((24,), (1,))
    """
    merged: list[list[int]] = []
    for size, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if size == 1:
            continue
        if merged and steps == [merged[-1][0] * inner for inner in merged[-1][1:]]:
            merged[-1][0] *= size
        else:
            merged.append([size, *steps])
    return tuple(zip(*(merged or [[1] * (1 + len(strides))]), strict=True))
