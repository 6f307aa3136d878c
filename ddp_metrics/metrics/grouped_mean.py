"""One mean for each of a fixed set of groups."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, Final

import numpy as np
import torch
from torch import Tensor

from ddp_metrics.kernels import reference
from ddp_metrics.kernels.devices import CPU, transfer
from ddp_metrics.kernels.dispatch import follow
from ddp_metrics.kernels.inputs import (
    Operand,
    Value,
    describe,
    integer_tensor,
    joint_shape,
    require_fit,
    weighted,
    whole_number,
)
from ddp_metrics.kernels.table import Table
from ddp_metrics.metrics.base import ExactMetric
from ddp_metrics.metrics.options import Options
from ddp_metrics.metrics.plots import plot_breakdown
from ddp_metrics.metrics.results import Keys, Result

if TYPE_CHECKING:
    from typing_extensions import Unpack

MAX_GROUPS: Final = 1 << 20


class GroupedMean(ExactMetric):
    """The weighted mean of each group, for at most 1,048,576 groups. A group with no data is NaN.

    Names give a dict, such as the loss by domain:

    >>> by_domain = GroupedMean(["code", "web"])
    >>> by_domain.update(torch.tensor([[1.0, 3.0], [5.0, 7.0]]), group=torch.tensor([[0], [1]]))
    >>> {name: mean.item() for name, mean in by_domain.compute().items()}
    {'code': 2.0, 'web': 6.0}

    A size gives a tensor, such as the loss by position:

    >>> by_position = GroupedMean(2)
    >>> by_position.update(torch.tensor([[1.0, 3.0], [5.0, 7.0]]), group=torch.arange(2)[None])
    >>> by_position.compute()
    tensor([3., 5.], dtype=torch.float64)
    """

    def __init__(self, groups: int | Sequence[str], **options: Unpack[Options]) -> None:
        self.groups = _checked_groups(groups)
        self._size = self.groups if isinstance(self.groups, int) else len(self.groups)
        super().__init__(**options)

    def update(self, value: Value, weight: Value | None = None, *, group: int | str | Tensor) -> None:
        """Add to one group, given by its id or name, or to many, given by ids that are shaped as a weight may be.

        An id out of range at a positive weight is a `ValueError` on the CPU, and elsewhere makes every group NaN.
        """
        self._update(value, weight, group=group)

    def plot(self, val: Any = None, ax: Any = None) -> Any:
        """Plot a bar for each named group or a line over numbered ones; or, for a list of results, their history."""
        val = self.compute() if val is None else val
        return super().plot(val, ax) if isinstance(val, Sequence) else plot_breakdown(val, ax, self.name or "mean")

    def _new_table(self) -> Table:
        return Table(rows=self._size)

    def _shape(self) -> dict[str, Any]:
        return {"groups": self.groups if isinstance(self.groups, int) else list(self.groups)}

    def _check(self, value: Value, weight: Value | None = None, *, group: Any) -> tuple[Any, ...]:
        values, weights = weighted(value, weight)
        if isinstance(group, str):
            if isinstance(self.groups, int) or group not in self.groups:
                raise ValueError(f"`group` is {group!r}, which is none of the groups {self.groups!r:.200}.")
            return values, weights, self.groups.index(group)
        if isinstance(group, (int, Integral)):
            return values, weights, whole_number(group, "group", least=0, most=self._size - 1)

        ids = integer_tensor(torch.from_numpy(group.copy()) if isinstance(group, np.ndarray) else group, "group").long()
        shape = joint_shape(values, weights)
        if ids.numel() == 1 and (ids.ndim == 0 or shape.numel() == 1):
            ids = ids.reshape(())
        else:
            require_fit(ids, "group", shape)
        readable = ids.is_cpu and (isinstance(weights, float) or weights.is_cpu) and not torch.compiler.is_compiling()
        if readable and (stray := self._strays(ids) & (torch.as_tensor(weights, device=CPU) > 0)).any():
            first = ids.expand(stray.shape)[stray][0].item()
            raise ValueError(f"`group` holds the id {first}, which is not between 0 and {self._size - 1}.")
        return values, weights, ids

    def _strays(self, ids: Tensor) -> Tensor:
        return (ids < 0) | (ids >= self._size)

    def _add(self, value: Operand, weight: Operand, group: int | Tensor) -> None:
        device = follow((self._table,), value, weight, group)
        rows = self._table.data
        terms = reference.terms(value, weight, self._skip, device)
        step = rows.new_zeros(self._size, 3)
        if isinstance(group, int):
            step[group].copy_(terms.unsqueeze(-1).flatten(1).sum(1))
        else:
            ids = transfer(group, device)
            # Add up the elements that share an id first: a scatter with many repeats is slow on a GPU.
            terms = terms.sum_to_size(3, *(ids.shape or [1] * (terms.ndim - 1))).reshape(3, ids.numel()).T
            ids = ids.flatten()
            stray = self._strays(ids)
            # Unlike `index_add_`, this adds in a fixed order on a GPU.
            step.index_put_((ids.clamp(0, self._size - 1),), torch.where(stray[:, None], 0.0, terms), accumulate=True)
            step[:, :2].masked_fill_((stray & (terms[:, 1:] != 0).any(1)).any(), torch.nan)
        reference.fold(rows, step)

    def _evaluate(self, rows: Tensor) -> Tensor:
        return rows[:, 0] / rows[:, 1]

    def _tallies(self, rows: Tensor) -> Tensor:
        return rows

    def _arrange(self, numbers: Tensor, keys: Keys) -> Result:
        return numbers if isinstance(self.groups, int) else dict(zip(self.groups, numbers.unbind(), strict=True))


def _checked_groups(groups: object) -> int | tuple[str, ...]:
    if isinstance(groups, Integral):
        return whole_number(groups, "groups", least=1, most=MAX_GROUPS)
    if isinstance(groups, str) or not isinstance(groups, Sequence):
        raise TypeError(f"`groups` must be a number of groups or a list of their names, got {describe(groups)}.")
    if not 1 <= len(groups) <= MAX_GROUPS:
        raise ValueError(f"`groups` must have between 1 and {MAX_GROUPS:,} names, got {len(groups):,}.")
    seen: set[str] = set()
    for name in groups:
        if not isinstance(name, str):
            raise TypeError(f"The names in `groups` must be strings, got {describe(name)}.")
        if name in seen:
            raise ValueError(f"`groups` has the name {name!r} twice.")
        seen.add(name)
    return tuple(groups)
