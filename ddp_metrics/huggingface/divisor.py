"""Finds out whether a model divides its loss by `num_items_in_batch`. The Trainer passes that in any case."""

from math import isclose
from typing import Any, Final

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_DEEPEST: Final = 6
_MEAN_REDUCTION: Final = 1
_DIVISIONS: Final = frozenset(
    ("div", "div_", "true_divide", "reciprocal", "__truediv__", "__rtruediv__", "__itruediv__", "__rdiv__", "__idiv__")
)
_READS: Final = frozenset(
    ("item", "tolist", "numpy", "__float__", "__int__", "__index__", "data_ptr", "pow", "__pow__")
)


def divides_by_its_graph(loss_node: Any, divisor: float, targets: float) -> bool | None:
    """Which of the two the last operations of the loss divided by. None if they do not show, as in a compiled loss."""
    nodes = [loss_node]
    for _ in range(_DEEPEST):
        for node in filter(None, nodes):
            name = node.name()
            if name.startswith("MeanBackward") or getattr(node, "_saved_reduction", None) == _MEAN_REDUCTION:
                return False
            other = getattr(node, "_saved_other", None) if name.startswith(("DivBackward", "MulBackward")) else None
            if other is not None and torch.as_tensor(other).numel() == 1 and (factor := float(other)):
                denominator = factor if name.startswith("Div") else 1 / factor
                if (is_divisor := isclose(denominator, divisor, rel_tol=1e-6)) or isclose(
                    denominator, targets, rel_tol=1e-6
                ):
                    return is_divisor
        nodes = [earlier for node in filter(None, nodes) for earlier, _ in node.next_functions]
    return None


class WatchedDivisor(Tensor):
    """For a pass that has no graph: the same number, which notes what is done with it and with what is made of it."""

    uses: set[str]

    @classmethod
    def of(cls, divisor: Tensor, uses: set[str]) -> "WatchedDivisor":
        watched = divisor.as_subclass(cls)
        watched.uses = uses
        return watched

    @property
    def was_divided_by(self) -> bool | None:
        """None if it has only been read into Python or a kernel, where anything may have been done with it."""
        return True if self.uses & _DIVISIONS else None if self.uses & _READS else False

    def __deepcopy__(self, _: object) -> "WatchedDivisor":
        return self.clone()  # type: ignore[return-value]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        uses = next(tensor.uses for tensor in tensors if isinstance(tensor, cls))
        uses.add(func.__name__)
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001 - torch's documented way to call the plain function
            result = func(*args, **kwargs or {})
            # A copy or a clamped one is still the divisor. A mask made from it is not.
            is_alike = type(result) is Tensor and result.numel() == 1 and result.dtype is not torch.bool
            return cls.of(result, uses) if is_alike and func.__name__ not in _DIVISIONS else result
