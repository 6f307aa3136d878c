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
    for path, submodule in module.named_modules():
        if isinstance(submodule, Metric) and not any(path.startswith(f"{outer}.") for outer in found):
            found[path] = submodule
    return found


def shared_members(module: Module, world_size: int) -> dict[str, Member]:
    """The module's metrics by attribute path, less those that each of several ranks keeps to itself."""
    members = {path: member_for(metric) for path, metric in metrics_of(module).items()}
    return {path: member for path, member in members.items() if world_size == 1 or member.route()}


@contextmanager
def metrics_unchanged_afterwards(module: Module, callbacks: Iterable[object]) -> Iterator[None]:
    """Whatever the block adds to the metrics of the module and of the callbacks is discarded."""
    owners = [
        module,
        *(value for callback in callbacks for value in vars(callback).values() if isinstance(value, Module)),
    ]
    # Drop duplicates by identity, since metrics overload `==`.
    metrics = list(
        {id(inner): inner for owner in owners for inner in owner.modules() if isinstance(inner, Metric)}.values()
    )
    with ExitStack() as restore:
        stock = [metric for metric in metrics if exact_member_of(metric) is None]
        restore.enter_context(unchanged_afterwards(stock))
        for metric in stock:
            # An update may work in place, so it gets copies.
            vars(metric).update(
                {name: state.clone() for name, state in metric.metric_state.items() if isinstance(state, Tensor)}
            )
        for member in filter(None, map(exact_member_of, metrics)):
            restore.enter_context(member.states.restored_afterwards())
        yield
