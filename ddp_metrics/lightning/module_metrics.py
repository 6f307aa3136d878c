"""Finds a module's metrics."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any, Final

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.exact_member import exact_member_of
from ddp_metrics.core.member import Member
from ddp_metrics.lightning import compat
from ddp_metrics.lightning.compat import Trainer

# A list or a dict that begins with this many things that hold no metric is taken to be data.
_MOST_TO_SEARCH: Final = 100
_OF_ANY_MODULE: Final = frozenset(vars(Module()))


def metrics_of(module: Module) -> dict[str, Metric]:
    """Each metric once, by attribute path, less those that another metric wraps."""
    found: dict[str, Metric] = {}
    for path, submodule in module.named_modules():
        if isinstance(submodule, Metric) and not any(path.startswith(f"{outer}.") for outer in found):
            found[path] = submodule
    return found


def shared_members(module: Module, world_size: int) -> dict[str, Member]:
    """The module's metrics by attribute path, less those that each of several ranks keeps to itself."""
    members = {path: member_for(metric) for path, metric in metrics_of(module).items()}
    return {path: member for path, member in members.items() if world_size == 1 or member.route()}


def held_metrics(trainer: Trainer) -> dict[str, Metric]:
    """Every metric that the module or a callback holds, also in lists, dicts and helpers, by a path to it."""
    found: dict[str, Metric] = {}
    seen: set[int] = set()

    def search(path: str, holder: Any, *, is_in_a_helper: bool = False) -> None:
        if id(holder) in seen:
            return
        seen.add(id(holder))
        if isinstance(holder, Metric):
            found[path] = holder
        before = len(found)
        for count, (step, part) in enumerate(_parts_of(holder)):
            if count == _MOST_TO_SEARCH and len(found) == before and not isinstance(holder, Module):
                break
            # A helper's own helpers are left alone, since those may lead to anything in the process.
            is_helper = not isinstance(part, (Module, list, tuple, dict))
            if not is_helper or (not is_in_a_helper and _may_be_a_helper(part)):
                search(f"{path}{step}".removeprefix("."), part, is_in_a_helper=is_in_a_helper or is_helper)

    # Submodules come first, so that a metric goes by the path that torch gives it.
    for path, metric in trainer.lightning_module.named_modules():
        if isinstance(metric, Metric):
            found[path] = metric
    by_torch = dict(found)
    search("", trainer.lightning_module)
    for callback in compat.callbacks_of(trainer):
        for name, part in vars(callback).items():
            search(f"{type(callback).__name__}.{name}", part)
    known = set(map(id, by_torch.values()))
    return {path: metric for path, metric in found.items() if path in by_torch or id(metric) not in known}


def _parts_of(holder: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(holder, Module):
        # A metric's lists are its data.
        plain = () if isinstance(holder, Metric) else vars(holder).items()
        return [(f".{name}", part) for name, part in (*holder.named_children(), *plain) if name not in _OF_ANY_MODULE]
    if isinstance(holder, dict):
        return ((f"[{key!r}]", part) for key, part in holder.items())
    if isinstance(holder, (list, tuple)):
        return ((f"[{index}]", part) for index, part in enumerate(holder))
    return [(f".{name}", part) for name, part in vars(holder).items()] if _may_be_a_helper(holder) else ()


def _may_be_a_helper(given: object) -> bool:
    is_plain_object = type(given).__dictoffset__ != 0 and not isinstance(given, (Tensor, type, ModuleType))
    return is_plain_object and not compat.is_trainer(given)


def stock_metrics(trainer: Trainer) -> dict[str, Metric]:
    return {path: metric for path, metric in held_metrics(trainer).items() if exact_member_of(metric) is None}
