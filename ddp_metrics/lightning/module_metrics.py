"""Finds a module's metrics."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from ddp_metrics.core.adapters import member_for
from ddp_metrics.core.exact_member import exact_member_of
from ddp_metrics.core.member import Member
from ddp_metrics.core.torchmetrics_internals import unchanged_afterwards


def metrics_of(module: Module) -> dict[str, Metric]:
    """Each metric once, by attribute path, less those that another metric wraps."""
    found: dict[str, Metric] = {}
    for path, each in module.named_modules():
        if isinstance(each, Metric) and not any(path.startswith(f"{outer}.") for outer in found):
            found[path] = each
    return found


def shared_members(module: Module, world_size: int) -> dict[str, Member]:
    """The module's metrics by attribute path, less those that each of several ranks keeps to itself."""
    members = {path: member_for(metric) for path, metric in metrics_of(module).items()}
    return {path: member for path, member in members.items() if world_size == 1 or member.route()}


@contextmanager
def metrics_unchanged_afterwards(module: Module, callbacks: Iterable[object]) -> Iterator[None]:
    """Whatever the block adds to the metrics of the module and of the callbacks is discarded."""
    owners = [module, *(each for callback in callbacks for each in vars(callback).values() if isinstance(each, Module))]
    # By identity, since metrics overload `==`.
    metrics = list(
        {id(each): each for owner in owners for each in owner.modules() if isinstance(each, Metric)}.values()
    )
    with ExitStack() as restore:
        stock = [each for each in metrics if exact_member_of(each) is None]
        restore.enter_context(unchanged_afterwards(stock))
        for metric in stock:
            # An update may work in place, so it gets copies.
            vars(metric).update(
                {name: each.clone() for name, each in metric.metric_state.items() if isinstance(each, Tensor)}
            )
        for member in filter(None, map(exact_member_of, metrics)):
            restore.enter_context(member.states.restored_afterwards())
        yield
