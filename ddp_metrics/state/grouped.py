"""A tally for each of a fixed set of groups. An update takes time for its own size, however many groups there are."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from ddp_metrics.inputs import Operand, describe, integer_tensor, joint_shape, require_fit, weighted, whole_number
from ddp_metrics.kernels import moments, paths
from ddp_metrics.kernels.devices import CPU, widen
from ddp_metrics.kernels.dispatch import add_groups
from ddp_metrics.kernels.strides import blocks
from ddp_metrics.state.parts import Keys, Part
from ddp_metrics.state.tally import Commit, RowsPart, Tally

MAX_GROUPS: Final = 1 << 20


def checked_groups(groups: object) -> int | tuple[str, ...]:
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


class GroupedTally(Tally):
    """A row of fields for each group, and one more that takes in the ids out of range, which a GPU cannot refuse."""

    is_vector = True

    def __init__(self, groups: int | tuple[str, ...]) -> None:
        self.labels, self._size = (None, groups) if isinstance(groups, int) else (groups, len(groups))
        self._id_of = {name: index for index, name in enumerate(self.labels or ())}
        self._step: Tensor | None = None
        """The `segments` of the latest update, which `moments.add_groups` describes."""
        super().__init__()

    @property
    def shape(self) -> dict[str, Any]:
        return {"groups": self._size if self.labels is None else list(self.labels)}

    def blank(self, device: torch.device) -> Tensor:
        return torch.zeros(len(self.reductions) * (self._size + 1), dtype=torch.float64, device=device)

    def reset(self) -> None:
        self.settle()
        self.data.zero_()

    def totals(self) -> Tensor:
        return self._table(self.data)[:-1]

    def restore(self, values: Mapping[str, Any], keys: Keys) -> None:
        self.reset()
        super().restore(values, keys)

    def snapshot(self) -> list[Part]:
        return [self.part_of(_without_strays(self._table(self.data)))]

    def step_snapshot(self) -> list[Part]:
        table = self._table(self.blank(self.device))
        if self._step is not None:
            segments = widen(self._step, table.device)
            moments.merge_into(table, segments[0].long(), segments[1:].T)
        return [self.part_of(_without_strays(table))]

    def part_of(self, rows: Tensor) -> Part:
        return RowsPart(rows)

    def _table(self, data: Tensor) -> Tensor:
        return data.view(-1, len(self.reductions))

    def prepare(self, value: Any, weight: Any, group: Any) -> Commit:
        values, weights = weighted(value, weight)
        ids = self._checked_ids(group, joint_shape(values, weights))
        # On the CPU, reading the ids costs no host sync.
        is_readable = isinstance(ids, Tensor) and ids.is_cpu and (isinstance(weights, float) or weights.is_cpu)
        if isinstance(ids, Tensor) and is_readable and paths.has_cpu_path and not is_compiling():
            self._refuse_strays(ids, weights)
        self.pass_gate()
        return partial(self._add, values, weights, ids)

    def _checked_ids(self, group: Any, shape: torch.Size) -> int | Tensor:
        if group is None:
            raise TypeError("This metric's update needs `group=`. A `group` is an id, a name, or one for each sample.")
        if isinstance(group, str):
            return self._id_of_name(group)
        if isinstance(group, (int, Integral)):
            return whole_number(group, "group", least=0, most=self._size - 1)
        if type(group) is np.ndarray:
            group = group.tolist() if group.dtype.kind in "UO" else torch.from_numpy(group.copy())
        if isinstance(group, (list, tuple)):
            if len(group) != (samples := shape[0] if shape else 1):
                raise ValueError(
                    f"`group` has {len(group)} names, and `value` has {samples} samples along its first dimension. "
                    "Pass one name for each, with the samples' own losses rather than their mean."
                )
            numbers = [self._id_of_name(name) for name in group]
            return torch.tensor(numbers, dtype=torch.int64, device=CPU).view(shape[:1] + (1,) * (len(shape) - 1))
        ids = integer_tensor(group, "group")
        if ids.numel() == 1 and (ids.ndim == 0 or shape.numel() == 1):
            return ids.reshape(())
        if ids.ndim == 1 and ids.shape == shape[:1]:
            # One id for each sample, as with a list of names.
            return ids.view(ids.shape + (1,) * (len(shape) - 1))
        require_fit(ids, "group", shape)
        return ids

    def _id_of_name(self, name: object) -> int:
        if not isinstance(name, str):
            raise TypeError(f"A list for `group` must hold names, got {describe(name)}. Pass ids as a tensor.")
        if name not in self._id_of:
            raise ValueError(f"`group` is {name!r}, which is none of the groups {self.labels or self._size!r:.200}.")
        return self._id_of[name]

    def _refuse_strays(self, ids: Tensor, weights: Operand) -> None:
        """An id may be out of range where it has no weight, as that of padding is."""
        for part, weight in blocks(ids, weights):
            wide = part.long()
            if (stray := (wide < 0) | (wide >= self._size)).any():
                stray = stray & (torch.as_tensor(weight, device=CPU) > 0)
                if stray.any():
                    first = wide.expand(stray.shape)[stray][0].item()
                    raise ValueError(f"`group` holds the id {first}, which is not between 0 and {self._size - 1}.")

    def _add(self, value: Operand, weight: Operand, group: int | Tensor) -> None:
        self.move_to_input(value, weight, group)
        self._step = add_groups(self.data, len(self.reductions), value, weight, group, self.skips_nonfinite)
        self.log.note_update()


def _without_strays(rows: Tensor) -> Tensor:
    """A copy of the groups' rows, with NaN for every sum and count if an id out of range had any weight."""
    copy = rows[:-1].clone()
    copy[:, :2].masked_fill_((rows[-1, 1:3] != 0).any(), torch.nan)
    return copy
