"""The calls of `self.log` that involve another `log` than ours: Lightning's, Fabric's, a base class's or a tool's."""

from collections.abc import Callable
from typing import Any, Final
from weakref import WeakSet

import numpy as np
import torch

from ddp_metrics.inputs import weighted
from ddp_metrics.ledger.ledger import Ledger
from ddp_metrics.lightning import compat
from ddp_metrics.lightning.log_call import GivenCall
from ddp_metrics.lightning.loop_log import LoopLog
from ddp_metrics.warn_once import warn_on_main

Log = Callable[..., None]

_WARNED_UNDER_FABRIC: Final[WeakSet[Any]] = WeakSet()


def leave_to_lightning(module: Any, log: Log, call: GivenCall) -> None:
    """For a call outside our loops, or one that asks for Lightning's own way."""
    trainer, name = compat.trainer_and_hook(module)[0], call.name
    warn_under_fabric(module)
    if not call.needs_us:
        log(name, call.value, **call.keywords)
    elif compat.is_under_fabric(module):
        ledger = Ledger()
        ledger.log(name, call.value, call.weight, call.keywords.get("reduce_fx", "mean"), call.transform, call.group)
        for key, value in ledger.values_in(ledger.sheet(), None, may_wait=False).values.items():
            log(key, value, **call.keywords)
    elif trainer is None:
        warn_on_main(f"`self.log({name!r}, ...)` logs nothing: the module has no Trainer.")
    elif not hasattr(trainer.lightning_module, "drop_repeats"):
        raise ValueError(
            f"`self.log({name!r}, ...)` takes a `weight`, a `transform` or a `group` only if the module that the "
            f"Trainer runs has the mixin too. Put ExactLogging first in {type(trainer.lightning_module).__name__}."
        )
    else:
        # Lightning logs nothing here, and its own warning or error says why.
        log(name, 0.0, **call.keywords)


def warn_under_fabric(module: Any) -> None:
    if compat.is_under_fabric(module) and module not in _WARNED_UNDER_FABRIC:
        _WARNED_UNDER_FABRIC.add(module)
        warn_on_main(
            "Under Fabric, ExactLogging has no loop to reduce in, so `self.log` writes this rank's value of this "
            "call. For values over all ranks, log them with a `ddp_metrics.Reporter` in your loop."
        )


def pass_through(loop_log: LoopLog, other_log: Log, our_log: Log, module: Any, call: GivenCall) -> None:
    """Call `other_log`, and take over where that has reached Lightning's records. It may change or drop the call."""
    lightnings_record = loop_log.results.log

    def take(hook: str, name: str, value: Any, **options: Any) -> None:
        if options["rank_zero_only"] or options["enable_graph"]:
            lightnings_record(
                hook, name, value if isinstance(value, torch.nn.Module) else torch.as_tensor(value), **options
            )
            return
        del options["sync_dist_fn"]
        # Lightning has turned None into True, and has warned if there is no logger.
        options["logger"] = None if options["logger"] else False
        loop_log.goes_through_other_log = False
        try:
            our_log(name, value, **options, weight=call.weight, transform=call.transform, group=call.group)
        finally:
            loop_log.goes_through_other_log = True

    is_sequence = call.needs_us and isinstance(call.value, (list, tuple, np.ndarray))
    with compat.diverted(module, take, converts=False):
        other_log(call.name, weighted(call.value, None)[0] if is_sequence else call.value, **call.keywords)


def raise_lightnings_error(module: Any, loop_log: LoopLog, call: GivenCall) -> None:
    """Return only if Lightning would take this call. A program may catch its error, or a user search for the text."""
    place = compat.trainer_and_hook(module)[1], call.name, loop_log.results.dataloader_idx
    calls = []
    for logged in loop_log.logged.values():
        # Lightning also refuses a call whose options differ from those of an earlier one.
        if logged.is_logged_here and (logged.key.hook, logged.name, logged.key.loader) == place:
            options = {name: getattr(logged.key, name) for name in ("on_step", "on_epoch", "prog_bar", "logger")}
            reduce_fx = "mean" if logged.reduction == "metric" else logged.reduction
            calls.append((call.name, 0.0, {**options, "reduce_fx": reduce_fx, "batch_size": 1}))
    compat.rehearse(module, [*calls, (call.name, call.value, call.keywords)])
