"""Finds a module's metrics."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor
from torch.nn import Module
from torchmetrics import Metric

from ddp_metrics.core.exact_member import exact_member_of
from ddp_metrics.core.torchmetrics_internals import unchanged_afterwards


def metrics_of(module: Module) -> dict[str, Metric]:
    """Each metric once, by attribute path, less those that another metric wraps."""
    found: dict[str, Metric] = {}
    for path, each in module.named_modules():
        if isinstance(each, Metric) and not any(path.startswith(f"{outer}.") for outer in found):
            found[path] = each
    return found


@contextmanager
def metrics_unchanged_afterwards(module: Module) -> Iterator[None]:
    """Whatever the block adds to the module's metrics is discarded."""
    metrics = [each for each in module.modules() if isinstance(each, Metric)]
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
