"""Finds a module's metrics."""

from torch.nn import Module
from torchmetrics import Metric


def metrics_of(module: Module) -> dict[str, Metric]:
    """Each metric once, by attribute path, less those that another metric wraps."""
    found: dict[str, Metric] = {}
    for path, each in module.named_modules():
        if isinstance(each, Metric) and not any(path.startswith(f"{outer}.") for outer in found):
            found[path] = each
    return found
