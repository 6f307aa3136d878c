"""Takes a batch's outputs apart into columns, each with a row or an item for each sample, and joins them again."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddp_metrics.inputs import describe

Column = Tensor | np.ndarray[Any, Any] | list[Any]
ARRAY = "a NumPy array"


def map_columns(entry: Any, function: Callable[[str, Any], Any], path: str = "") -> Any:
    """The same dicts and tuples around ``function(path, column)``. A path reads as Python would index the entry."""
    if isinstance(entry, Mapping):
        return {key: map_columns(part, function, f"{path}[{key!r}]") for key, part in entry.items()}
    # torch collates the strings of a batch into a tuple, which then holds items and no columns.
    if isinstance(entry, tuple) and any(isinstance(part, (Tensor, np.ndarray, list, tuple, Mapping)) for part in entry):
        parts = [map_columns(part, function, f"{path}[{index}]") for index, part in enumerate(entry)]
        return getattr(type(entry), "_make", tuple)(parts)
    return function(path, entry)


def filled(form: Any, columns: Mapping[str, Column]) -> Any:
    """`form` with each path in it replaced by its column."""
    if isinstance(form, dict):
        return {key: filled(part, columns) for key, part in form.items()}
    if isinstance(form, tuple):
        return getattr(type(form), "_make", tuple)([filled(part, columns) for part in form])
    return columns[form]


def columns_of(entry: Any, name: str) -> dict[str, Column]:
    """By path. A scalar counts as one row, since `squeeze()` makes one of a batch of one."""
    columns: dict[str, Column] = {}

    def take(path: str, column: Any) -> None:
        if isinstance(column, Tensor) and column.layout is torch.strided and not column.is_nested:
            columns[path] = column if column.ndim else column[None]
        elif isinstance(column, (np.ndarray, np.generic)):
            columns[path] = np.atleast_1d(column)
        elif isinstance(column, (list, tuple)):
            columns[path] = list(column)
        else:
            raise TypeError(
                f"`{name}{path}` is {describe(column)}. It must be a tensor or a NumPy array with a row for each "
                "sample of the batch, a list with an item for each, or a dict or tuple of those."
            )

    map_columns(entry, take)
    return columns


def kind_of(column: Column) -> str:
    return "a tensor" if isinstance(column, Tensor) else "a list" if isinstance(column, list) else ARRAY


def for_travel(column: Column) -> Column:
    """An array of numbers becomes a tensor."""
    if isinstance(column, np.ndarray) and column.dtype.kind in "biufc":
        return torch.from_numpy(np.array(column, column.dtype.newbyteorder("="), order="C"))
    return column


def joined(pieces: Sequence[Any], path: str, pad: Any) -> Column:
    """The rows of all pieces, which are of one kind."""
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
    if isinstance(pieces[0], list):
        return [item for piece in pieces for item in piece]
    if any(isinstance(piece, np.ndarray) for piece in pieces):
        return np.concatenate(pieces)
    shapes = sorted({tuple(piece.shape[1:]) for piece in pieces})
    if len(shapes) == 1 and len({piece.device for piece in pieces}) == 1:
        return torch.cat(list(pieces))
    if len(set(map(len, shapes))) > 1 or (len(shapes) > 1 and pad is None):
        cure = "Pass `pad`, the number to fill them up with" if len(set(map(len, shapes))) == 1 else "Use a list"
        raise ValueError(f"The rows of `outputs[i]{path}` have different shapes, among {shapes!r:.200}. {cure}.")
    dtype = reduce(torch.promote_types, {piece.dtype for piece in pieces})
    whole = pieces[0].new_empty((sum(map(len, pieces)), *map(max, zip(*shapes, strict=True))), dtype=dtype)
    if len(shapes) > 1:
        if not (dtype.is_floating_point or dtype.is_complex) and not _holds(dtype, pad):
            raise ValueError(f"`pad` is {pad}, which the {dtype} of `outputs[i]{path}` cannot hold.")
        whole.fill_(pad)
    for rows, piece in zip(whole.split(list(map(len, pieces))), pieces, strict=True):
        rows[tuple(map(slice, piece.shape))] = piece
    return whole  # type: ignore[no-any-return]


def _holds(dtype: torch.dtype, number: Any) -> bool:
    least, most = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return bool(least <= number <= most and number == int(number))


def in_order(pieces: list[Any], order: Tensor, path: str, pad: Any) -> Column:
    """The rows of all pieces, taken in this order. It empties `pieces`, so that their memory can go early."""
    first = pieces[0]
    if all(
        isinstance(piece, Tensor) and _row_layout(piece) == _row_layout(first) and piece.numel() for piece in pieces
    ):
        # Each row goes straight to its place. As bytes, since torch cannot index every dtype.
        whole = first.new_empty((len(order), *first.shape[1:]))
        places = torch.empty_like(order).index_copy_(0, order, torch.arange(len(order), device=order.device))
        for piece, rows in zip(pieces, places.split(list(map(len, pieces))), strict=True):
            _bytes_by_row(whole)[rows.numpy()] = _bytes_by_row(piece)
        pieces.clear()
        return whole  # type: ignore[no-any-return]
    column = joined(pieces, path, pad)
    del first, pieces[:]
    if isinstance(column, list):
        return [column[row] for row in order.tolist()]
    return column[order if isinstance(column, Tensor) else order.numpy()]


def _row_layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape[1:]


def _bytes_by_row(tensor: Tensor) -> Any:
    return tensor.reshape(-1).view(torch.uint8).view(len(tensor), -1).numpy()
