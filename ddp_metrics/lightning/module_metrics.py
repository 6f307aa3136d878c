"""Finds a module's metrics."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Final

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from ddp_metrics.core import torchmetrics_internals as internals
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
    """Every metric that the module or a callback holds, also in plain lists and dicts, by a path that leads to it."""
    found: dict[str, Metric] = {}
    seen: set[int] = set()

    def search(path: str, holder: Any) -> None:
        if id(holder) in seen:
            return
        seen.add(id(holder))
        if isinstance(holder, Metric):
            found[path] = holder
        before = len(found)
        for count, (step, part) in enumerate(_parts_of(holder)):
            if count == _MOST_TO_SEARCH and len(found) == before and not isinstance(holder, Module):
                break
            if isinstance(part, (Module, list, tuple, dict)):
                search(f"{path}{step}".removeprefix("."), part)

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
    return ((f"[{index}]", part) for index, part in enumerate(holder)) if isinstance(holder, (list, tuple)) else ()


def stock_metrics(trainer: Trainer) -> dict[str, Metric]:
    return {path: metric for path, metric in held_metrics(trainer).items() if exact_member_of(metric) is None}


@contextmanager
def metrics_unchanged_afterwards(trainer: Trainer) -> Iterator[None]:
    """Whatever the block adds to the metrics of the module and of the callbacks is discarded."""
    metrics = list(held_metrics(trainer).values())
    stock = [metric for metric in metrics if exact_member_of(metric) is None]
    with ExitStack() as restore:
        restore.enter_context(internals.unchanged_afterwards(stock))
        for metric in stock:
            # An update may work in place, so it gets copies.
            vars(metric).update(
                {name: state.clone() for name, state in metric.metric_state.items() if isinstance(state, Tensor)}
            )
        for member in filter(None, map(exact_member_of, metrics)):
            restore.enter_context(member.states.restored_afterwards())
        caches = [internals.cached_result(metric) for metric in stock]
        yield
        touched = [
            metric for metric, old in zip(stock, caches, strict=True) if internals.cached_result(metric) is not old
        ]
    # On the other ranks, the same batch has made these results out of date.
    for metric in touched:
        internals.forget_cached_result(metric)
    known = set(map(id, metrics))
    for metric in held_metrics(trainer).values():
        if id(metric) not in known:
            metric.reset()
