"""All that this package assumes about the Trainer and about Accelerate. `models.py` has the same for models.

A callback sees neither the model's outputs nor a log before it is recorded. So `connect` shadows some of the Trainer's
methods on the instance, which serves any subclass, and passes them on to a listener under plain names. What it needs is
listed in `_METHODS` and `_FIELDS`, so that a transformers without it is refused rather than misunderstood.
"""

import inspect
from collections.abc import Callable, Container, Sized
from functools import partial, update_wrapper
from operator import attrgetter
from typing import Any, Final, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.data import SequentialSampler

try:
    import transformers
    from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard
    from accelerate.utils import find_batch_size
    from transformers import PreTrainedModel as PreTrainedModel
    from transformers import Trainer as Trainer
    from transformers import TrainerCallback
    from transformers.trainer_utils import default_compute_objective
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ddp_metrics.huggingface needs transformers and Accelerate: `pip install transformers accelerate`.",
        name=error.name,
    ) from error

T = TypeVar("T")

KEYS_OF_EVERY_LOG: Final = ("epoch", "step")
"""`Trainer.log` sets these after it has been called."""

# For each of the Trainer's methods, the first of its arguments.
_METHODS: Final = {
    "training_step": ("model", "inputs"),
    "prediction_step": ("model", "inputs"),
    "evaluation_loop": ("dataloader", "description", "prediction_loss_only", "ignore_keys", "metric_key_prefix"),
    "log": ("logs",),
    "get_tp_size": (),
    "_prepare_inputs": (),
    # No public method is called by all ranks before a log or a checkpoint.
    "_maybe_log_save_evaluate": (),
    "_save_checkpoint": (),
}
_FIELDS: Final = (
    *("state.stateful_callbacks", "state.global_step", "control.should_log"),
    *("args.metric_for_best_model", "args.greater_is_better", "args.dataloader_drop_last"),
)
_CHECKPOINT_KEY: Final = "ddp_metrics"


def require_internals(trainer: Trainer) -> None:
    moved = [f"Trainer.{name}" for name, arguments in _METHODS.items() if not _takes(name, arguments)]
    for path in _FIELDS:
        try:
            attrgetter(path)(trainer)
        except AttributeError:
            moved.append(f"Trainer.{path}")
    moved += [
        f"DataLoaderDispatcher.{name}"
        for name in ("end_of_dataloader", "remainder")
        if not hasattr(DataLoaderDispatcher, name)
    ]
    if moved:
        raise RuntimeError(
            f"track() relies on {', '.join(f'`{member}`' for member in moved)}, which transformers "
            f"{transformers.__version__} does not have in that form. Upgrade ddp_metrics, or use a transformers that "
            "its manual lists."
        )


def _takes(method: str, arguments: tuple[str, ...]) -> bool:
    if not callable(function := getattr(Trainer, method, None)):
        return False
    parameters = list(inspect.signature(function).parameters.values())
    # Other libraries patch the class with functions that pass everything on.
    passes_on = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    return passes_on or tuple(parameter.name for parameter in parameters[1 : 1 + len(arguments)]) == arguments


# The Trainer.


class Listener(Protocol):
    """Receives the Trainer's events. Where a method takes `call`, calling it does the Trainer's own work."""

    def training_starts(self, saved: object) -> None:
        """`saved` is the entry of the checkpoint that training resumes from, or None."""

    def training_step(self, call: Callable[[], T], model: Module, batch: object) -> T: ...

    def evaluation_step(self, call: Callable[[], T], model: Module, batch: object) -> T: ...

    def batch_prepared(self, batch: object) -> None:
        """The Trainer has moved or cast a batch, so its tensors may now be copies."""

    def evaluation(self, call: Callable[[], Any], loader: Any, prefix: str) -> Any: ...

    def interval_ends(self) -> dict[str, float]:
        """The values for a training log. All ranks get here."""

    def log(self, call: Callable[[], T], logs: dict[str, Any], values: dict[str, float]) -> T:
        """`values` are those of `interval_ends` for a training log, and empty for any other."""

    def checkpoint_entry(self) -> object:
        """What to save in a checkpoint. All ranks get here."""


def connect(trainer: Trainer, listener: Listener) -> None:
    connection = _Connection(trainer, listener)
    shadows: dict[str, Callable[..., Any]] = {
        "training_step": partial(_step, listener.training_step),
        "prediction_step": partial(_step, listener.evaluation_step),
        "evaluation_loop": connection.evaluation_loop,
        "log": connection.log,
        "_prepare_inputs": connection.prepare_inputs,
        "_maybe_log_save_evaluate": connection.log_save_evaluate,
        "_save_checkpoint": connection.save_checkpoint,
    }
    for name, shadow in shadows.items():
        original = getattr(trainer, name)
        setattr(trainer, name, update_wrapper(partial(shadow, original), original))
    trainer.add_callback(connection)


def _step(
    around: Callable[..., T], original: Callable[..., T], /, model: Module, inputs: object, *args: Any, **kwargs: Any
) -> T:
    return around(partial(original, model, inputs, *args, **kwargs), model, inputs)


class _Connection(TrainerCallback):
    def __init__(self, trainer: Trainer, listener: Listener) -> None:
        self._trainer, self._listener = trainer, listener
        self._logged_step = 0
        self._values_to_log: dict[str, float] = {}
        self._all_ranks_are_here = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._logged_step = state.global_step
        self._listener.training_starts(state.stateful_callbacks.pop(_CHECKPOINT_KEY, None))

    def evaluation_loop(self, original: Callable[..., Any], /, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(_METHODS["evaluation_loop"][1:], args, strict=False)), **kwargs}
        call = partial(original, dataloader, *args, **kwargs)
        return self._listener.evaluation(call, dataloader, given.get("metric_key_prefix", "eval"))

    def prepare_inputs(self, original: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        batch = original(*args, **kwargs)
        self._listener.batch_prepared(batch)
        return batch

    def log_save_evaluate(self, original: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        # The reduction is here and not in `log`, which a subclass may call on one rank alone.
        step = self._trainer.state.global_step
        if self._trainer.control.should_log and step > self._logged_step:
            self._logged_step, self._values_to_log = step, self._listener.interval_ends()
        self._all_ranks_are_here = True
        try:
            return original(*args, **kwargs)
        finally:
            self._all_ranks_are_here, self._values_to_log = False, {}

    def log(self, original: Callable[..., T], /, logs: dict[str, Any], *args: Any, **kwargs: Any) -> T:
        values: dict[str, float] = {}
        if "loss" in logs:
            values, self._values_to_log = self._values_to_log, {}
        return self._listener.log(partial(original, logs, *args, **kwargs), logs, values)

    def save_checkpoint(self, original: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        # A checkpoint on SIGTERM comes from elsewhere: on some ranks only, or in the middle of a step.
        if not self._all_ranks_are_here:
            return original(*args, **kwargs)
        # As an `ExportableState`, this callback would be built anew on resuming, with no trainer.
        saved: Any = self._trainer.state.stateful_callbacks
        saved[_CHECKPOINT_KEY] = self._listener.checkpoint_entry()
        try:
            return original(*args, **kwargs)
        finally:
            del saved[_CHECKPOINT_KEY]


def is_inside_a_step(trainer: Trainer) -> bool:
    """Whether the caller runs inside a step or an evaluation, which it is then too late to shadow."""
    frame = inspect.currentframe()
    while frame is not None:
        is_step = frame.f_code.co_name in ("training_step", "prediction_step", "evaluation_loop")
        if is_step and frame.f_locals.get("self") is trainer:
            return True
        frame = frame.f_back
    return False


def step_gave_a_loss(result: object) -> bool:
    """Whether the result of `training_step` or `prediction_step` holds a loss."""
    return (result[0] if isinstance(result, tuple) else result) is not None


def best_model_goes_by(trainer: Trainer, name: str) -> bool:
    """Whether `metric_for_best_model` is that value, of any of the evaluation sets."""
    sets = trainer.eval_dataset
    keys = [f"{set_name}_{name}" for set_name in sets] if isinstance(sets, dict) else [name]
    return (trainer.args.metric_for_best_model or "").removeprefix("eval_") in keys


def keep_out_of_the_default_objective(trainer: Trainer, keys: Container[str]) -> None:
    """`hyperparameter_search` goes by the loss only if there is no other metric, and else by the sum of the others."""
    if getattr(trainer, "compute_objective", None) is default_compute_objective:
        trainer.compute_objective = partial(_objective_without, keys)


def _objective_without(keys: Container[str], metrics: dict[str, float]) -> float:
    return default_compute_objective({key: value for key, value in metrics.items() if key not in keys})


def _size_of_parallelism(trainer: Trainer, kind: str) -> int:
    """Before version 5, only Accelerate tells."""
    if (size_of := getattr(trainer, f"get_{kind}_size", None)) is not None:
        return int(size_of())
    return getattr(getattr(trainer.accelerator, "parallelism_config", None), f"{kind}_size", 1)


def untested_parallelism(trainer: Trainer) -> list[str]:
    """The kinds in use that do not run on a CPU, and so have never been tried with `track`."""
    in_use = {
        "DeepSpeed on several ranks": trainer.is_deepspeed_enabled and trainer.args.world_size > 1,
        "FSDP": trainer.is_fsdp_enabled,
        "tensor parallelism": trainer.get_tp_size() > 1,
        "context parallelism": _size_of_parallelism(trainer, "cp") > 1,
        "sequence parallelism": _size_of_parallelism(trainer, "sp") > 1,
    }
    return [kind for kind, is_used in in_use.items() if is_used]


def reports_the_models_loss(trainer: Trainer) -> bool:
    """Whether `eval_loss` is meant to be the mean of the loss that the model returns, or TRL's plain equal of it."""
    if trainer.label_smoother is not None or trainer.compute_loss_func is not None or "compute_loss" in vars(trainer):
        return False
    is_plain_sft = type(trainer).compute_loss.__qualname__ == "SFTTrainer.compute_loss" and (
        "nll" in str(getattr(trainer.args, "loss_type", "nll"))
    )
    return is_plain_sft or type(trainer).compute_loss is Trainer.compute_loss


def ranks_with_one_batch(trainer: Trainer) -> int:
    """How many neighbouring ranks the loader gives the same batch, for tensor and context parallelism."""
    return trainer.get_tp_size() * _size_of_parallelism(trainer, "cp")


def repeats_a_neighbour(trainer: Trainer, *, has_shift_labels: bool) -> bool:
    """Whether a lower rank has the same tokens. Context parallelism adds `shift_labels` where it splits a batch."""
    copies = trainer.get_tp_size() if has_shift_labels else ranks_with_one_batch(trainer)
    return bool(trainer.args.process_index % copies)


# Accelerate's loaders.


def is_dispatched(loader: object) -> bool:
    """Whether rank 0 reads the batches and deals out their rows, as it does for a stream."""
    return isinstance(loader, DataLoaderDispatcher)


def real_dispatched_rows(loader: Any, batch: object, rank: int) -> Tensor:
    """One bool for each row of the batch that the loader has just given. It pads the last round with repeats."""
    rows = find_batch_size(batch)
    places = torch.arange(rank * rows, (rank + 1) * rows, device="cpu")
    return places < loader.remainder if loader.end_of_dataloader else torch.ones_like(places, dtype=torch.bool)


def may_drop_samples(trainer: Trainer, loader: Any) -> bool:
    if not trainer.args.dataloader_drop_last:
        return False
    is_known = isinstance(loader, DataLoaderShard) and isinstance(loader.dataset, Sized) and loader.batch_sampler
    return not is_known or loader.total_dataset_length % loader.total_batch_size > 0


def reads_in_order(loader: object) -> bool:
    return isinstance(loader, DataLoaderShard) and isinstance(loader.get_sampler(), SequentialSampler)
