"""What the test process and all its ranks need, imported once. The ranks are forked from a process that has done so."""

import gc
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch._dynamo  # noqa: F401

# Both packages come before ours, whose callbacks serve those that are imported by then.
for package, fabric in [("pytorch_lightning", "lightning_fabric"), ("lightning.pytorch", "lightning.fabric")]:
    import_module(package)
    # Each Trainer would search all installed packages for plugins anew, which takes longer than a small fit.
    registry = import_module(f"{fabric}.utilities.registry")
    registry.entry_points = cache(registry.entry_points)
import_module("ddp_metrics.lightning")
if find_spec("transformers"):
    import_module("ddp_metrics.huggingface")

# Or else each full garbage collection walks through all those modules, for half a second.
gc.freeze()
