"""`track`, and the tracker that it returns."""

from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any, Final

import torch
from torch import Tensor

from ddp_metrics.huggingface import compat
from ddp_metrics.huggingface.means import BUILT_IN
from ddp_metrics.huggingface.run import TrackedRun
from ddp_metrics.inputs import Value, describe
from ddp_metrics.sync.groups import rank_and_size
from ddp_metrics.warn_once import WarnOnce

_ATTRIBUTE: Final = "_ddp_metrics"


class Tracker:
    """What `track` returns. A model may hold it: a copy or a pickle of it leaves the Trainer behind, and logs nothing.

    Args:
        add: Takes each logged value. `track` supplies it.

    >>> from copy import deepcopy
    >>> isinstance(deepcopy(Tracker()), Tracker)
    True
    """

    def __init__(self, add: Callable[..., None] | None = None) -> None:
        self._add, self._warn_once = add, WarnOnce()
        # `DataParallel` runs the model in a thread for each GPU.
        self._lock = Lock()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(
        self,
        name: str,
        value: Value,
        weight: Value | None = None,
        *,
        reduce_fx: str | Callable[..., Any] = "mean",
        transform: Callable[[Tensor], Any] | None = None,
        group: str | Sequence[str] | None = None,
    ) -> None:
        """Add to a value over all ranks, for the evaluation under way or else the next training log.

        Call it from `compute_loss` or from the model, on any of the ranks. It makes no collective and no host sync.

        Args:
            name: The key in the logs. An evaluation puts its prefix before it.
            value: A mean, or a value for each sample or token with the batch as its first dimension.
            weight: The mean's count, or a mask or weights for the values. With none, each element weighs 1.
            reduce_fx: "mean", "sum", "max" or "min", over all calls and ranks.
            transform: A function applied last, to the reduced value, such as `torch.exp`.
            group: A name, or a list with a name for each row of `value`. Each is logged as ``name/group``.
        """
        if not isinstance(name, str):
            raise TypeError(f"`name` must be a string, got {describe(name)}.")
        if name in BUILT_IN:
            raise ValueError(f"track() logs {name!r} itself. Give your value another name.")
        if self._add is None:
            self._warn_once("copy", f"This tracker is a copy with no Trainer, so {name!r} is not logged.")
        elif not _is_recomputing():
            # A function of three arguments is still enough as `add`, for calls that use no more.
            extra = () if (reduce_fx, transform) == ("mean", None) and group is None else (reduce_fx, transform, group)
            with self._lock:
                self._add(name, value, weight, *extra)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracker, ()


def _is_recomputing() -> bool:
    """Gradient checkpointing runs the model's code again during the backward pass."""
    return torch._C._current_graph_task_id() != -1  # noqa: SLF001 - torch has no public way to ask


def track(trainer: compat.Trainer, shift: bool | None = None) -> Tracker:
    """Add exact metrics to every training log, evaluation and prediction of a Trainer.

    They are `token_loss`, `perplexity`, `token_accuracy`, `token_entropy` and `target_tokens`, over all ranks and
    micro-batches. A classifier gets `sample_loss`, `sample_accuracy` and `samples` instead. Call it on every rank.
    Another call returns the same tracker.

    Args:
        trainer: A built `Trainer`, or one of a subclass, with a language model or a classifier.
        shift: Whether the logits at t predict the label at t + 1. None infers it from the model. Either is checked
            against the model's own loss. A batch's `shift_labels` win.

    >>> from tempfile import TemporaryDirectory
    >>> from transformers import GPT2Config, GPT2LMHeadModel, PrinterCallback, Trainer, TrainingArguments
    >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0))
    >>> _ = torch.nn.init.zeros_(model.lm_head.weight)  # every token is as likely as any other
    >>> with TemporaryDirectory() as folder:
    ...     trainer = Trainer(model, TrainingArguments(folder, use_cpu=True, disable_tqdm=True))
    ...     trainer.remove_callback(PrinterCallback)
    ...     tracker = track(trainer)
    ...     metrics = trainer.evaluate([{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}])
    >>> round(metrics["eval_perplexity"], 4), metrics["eval_target_tokens"]
    (8.0, 2)
    """
    if not isinstance(trainer, compat.Trainer):
        raise TypeError(f"`trainer` must be a built transformers.Trainer, got {describe(trainer)}.")
    if shift is not None and not isinstance(shift, bool):
        raise TypeError(f"`shift` must be True, False or None, got {describe(shift)}.")
    if _ATTRIBUTE not in vars(trainer):
        compat.require_internals(trainer)
        if trainer.args.world_size not in (1, rank_and_size(None)[1]):
            raise RuntimeError(
                f"The Trainer runs on {trainer.args.world_size} processes that are not those of torch.distributed's "
                "default group, as on TPUs, so track() cannot add up over them."
            )
        if compat.is_inside_a_step(trainer):
            raise RuntimeError(
                "track() was first called inside a step, which it is too late to count. Call `track(trainer)` before "
                "`train()`, `evaluate()` or `predict()`. Inside a step, it then returns the same tracker."
            )
        run = TrackedRun(trainer, shift)
        compat.connect(trainer, run)
        vars(trainer)[_ATTRIBUTE] = run, Tracker(run.add)
    elif shift is not None:
        vars(trainer)[_ATTRIBUTE][0].use_shift(shift)
    tracker: Tracker = vars(trainer)[_ATTRIBUTE][1]
    return tracker
