"""Finds out whether a model divides its loss by `num_items_in_batch`. The Trainer passes that in any case."""

from typing import Any, Final

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

# Parts of the names of the functions that compute with a number, or hand it to Python or to a kernel.
_USES: Final = ("div", "reciprocal", "pow", "mul", "item", "tolist", "__float__", "__int__", "data_ptr")


class WatchedDivisor(Tensor):
    """The same number, which notes in `uses` when it is computed with. Copies of it, as on another device, do too."""

    uses: list[str]

    @classmethod
    def of(cls, divisor: Tensor, uses: list[str]) -> "WatchedDivisor":
        watched = divisor.as_subclass(cls)
        watched.uses = uses
        return watched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        uses = next(tensor.uses for tensor in tensors if isinstance(tensor, cls))
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001 - torch's documented way to call the plain function
            result = func(*args, **kwargs or {})
            if any(part in func.__name__ for part in _USES):
                uses.append(func.__name__)
            elif type(result) is Tensor and all(isinstance(tensor, cls) for tensor in tensors):
                return cls.of(result, uses)
        return result
