"""All that this package assumes about Lightning beyond its public hooks, apart from the events in `connector.py`.

Each private member that the two use has no public counterpart. They are listed here, so that a Lightning without one is
refused rather than misunderstood.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from types import FunctionType
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from torch import Tensor

from ddp_metrics.patching import replaced

# Whichever is imported last takes over the logger of the other's messages.
_PACKAGE_NAMES: Final = ("pytorch_lightning", "lightning.pytorch")


def _packages_in_use() -> list[Any]:
    return [package for name in reversed(_PACKAGE_NAMES) if (package := sys.modules.get(name)) is not None]


if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch import LightningModule as LightningModule
    from lightning.pytorch import Trainer as Trainer
else:
    # If we come first, there is no telling which of them the program will use.
    for _name in () if _packages_in_use() else _PACKAGE_NAMES:
        if find_spec(_name.partition(".")[0]):
            import_module(_name)
    if not _packages_in_use():
        raise ModuleNotFoundError("ddp_metrics.lightning needs Lightning: `pip install lightning`.", name="lightning")
    LightningModule, Trainer = attrgetter("LightningModule", "Trainer")(_packages_in_use()[0])

    class Callback(*(package.Callback for package in _packages_in_use())):
        pass


VALIDATION_LOOP: Final = "fit_loop.epoch_loop.val_loop"
_EPOCH_LOOP: Final = "fit_loop.epoch_loop"
EVALUATION_LOOPS: Final = (VALIDATION_LOOP, "validate_loop", "test_loop")
LOOPS_BY_STAGE: Final = {"fit": (_EPOCH_LOOP, VALIDATION_LOOP), "validate": ("validate_loop",), "test": ("test_loop",)}
TRAINING_LOOP: Final = _EPOCH_LOOP

# By path from the trainer: for a method the names of its arguments, else None.
Internals = Mapping[str, tuple[str, ...] | None]
OF_CALLBACKS: Final[Internals] = {
    **{f"_logger_connector.{name}": () for name in ("epoch_end_reached", "on_epoch_end", "update_train_epoch_metrics")},
    "_logger_connector.on_batch_start": ("batch", "dataloader_idx"),
    "_logger_connector._callback_metrics": None,
    **dict.fromkeys(f"{_EPOCH_LOOP}.{name}" for name in ("_batches_that_stepped", "_results", "batch_progress")),
    **dict.fromkeys(f"{loop}._results" for loop in EVALUATION_LOOPS),
}
OF_THE_MIXIN: Final[Internals] = {
    **dict.fromkeys(
        f"_logger_connector.{name}" for name in ("_first_loop_iter", "_logged_metrics", "_progress_bar_metrics")
    ),
    **{
        f"_logger_connector.{name}": ()
        for name in (
            *("on_batch_end", "update_train_step_metrics", "update_eval_epoch_metrics", "reset_results", "teardown"),
        )
    },
    "_logger_connector.update_eval_step_metrics": ("step",),
    "_logger_connector.log_metrics": ("metrics", "step"),
    "_checkpoint_connector.dump_checkpoint": ("weights_only",),
    "_checkpoint_connector.restore_loops": (),
    "_checkpoint_connector._loaded_checkpoint": None,
    f"{_EPOCH_LOOP}._get_monitor_value": ("key",),
    f"{_EPOCH_LOOP}._results.batch": None,
    **dict.fromkeys(
        f"{loop}.{name}"
        for loop in EVALUATION_LOOPS
        for name in ("_results.batch", "_results.dataloader_idx", "_combined_loader", "_data_fetcher")
    ),
    **{
        f"{loop}.{name}": ()
        for loop in EVALUATION_LOOPS
        for name in ("reset", "on_run_end", "_store_dataloader_outputs")
    },
    **{
        f"{loop}._evaluation_step": ("batch", "batch_idx", "dataloader_idx", "dataloader_iter")
        for loop in EVALUATION_LOOPS
    },
}
BEFORE_TRAINING_BATCHES: Final = "_load_combined_loader_states"
"""The method that the fit loop calls once it has combined its loaders, and before it asks for their length."""
OF_LOCKSTEP: Final[Internals] = {
    f"fit_loop.{BEFORE_TRAINING_BATCHES}": (),
    "fit_loop._combined_loader_states_to_load": None,
    **{f"{loop}.reset": () for loop in EVALUATION_LOOPS},
    **dict.fromkeys(
        f"{loop}.{name}" for loop in ("fit_loop", *EVALUATION_LOOPS) for name in ("_combined_loader", "_data_fetcher")
    ),
}
LOG_DEFAULTS: Final = {
    **{"prog_bar": False, "logger": None, "on_step": None, "on_epoch": None, "reduce_fx": "mean"},
    **{"enable_graph": False, "sync_dist": False, "sync_dist_group": None, "add_dataloader_idx": True},
    **{"batch_size": None, "metric_attribute": None, "rank_zero_only": False},
}
"""The arguments of `self.log` after the name and the value."""


def _moved(user: str, what: str) -> RuntimeError:
    return RuntimeError(
        f"{user} relies on `{what}`, which this version of Lightning does not have in that form. Upgrade ddp_metrics, "
        "or use a Lightning version that its README lists."
    )


def internal(trainer: Trainer, path: str, user: object) -> Any:
    """A private part of the trainer. Callbacks ask for theirs in `setup`, so that a change fails at once."""
    try:
        return attrgetter(path)(trainer)
    except AttributeError:
        raise _moved(type(user).__name__, f"trainer.{path}") from None


def _takes(method: Any, arguments: tuple[str, ...]) -> bool:
    """Another tool's wrapper, which passes on whatever it is given, is taken on trust."""
    parameters = inspect.signature(method).parameters.values()
    is_open = any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters)
    return is_open or tuple(parameter.name for parameter in parameters)[1:] == arguments


def _package_of(trainer: Trainer) -> Any:
    return next(package for package in _packages_in_use() if isinstance(trainer, package.Trainer))


def _part(trainer: Trainer, module: str, name: str) -> Any:
    return getattr(import_module(f"{_package_of(trainer).__name__}.{module}"), name)


_VALIDATOR: Final = "trainer.connectors.logger_connector.fx_validator", "_FxValidator"
_BATCH_SIZES: Final = "utilities.data", "_extract_batch_size"


def _require_version(trainer: Trainer, user: str) -> None:
    """Lightning 2.4 has all the internals that we use, but restores a run's progress in another way."""
    version = _package_of(trainer).__version__
    if tuple(map(int, version.split(".")[:2])) < (2, 5):
        raise RuntimeError(
            f"{user} needs Lightning 2.5 or later, and this is {version}. On it, a resumed run would get wrong totals."
        )


def require_internals(trainer: Trainer, user: str, internals: Internals) -> None:
    _require_version(trainer, user)
    for path, arguments in internals.items():
        owner, _, name = path.rpartition(".")
        try:
            attrgetter(path)(trainer)
            # Our own subclass of the connector would hide that Lightning's has changed.
            kind = next(
                kind for kind in type(attrgetter(owner)(trainer)).__mro__ if "ddp_metrics" not in kind.__module__
            )
            fits = arguments is None or _takes(getattr(kind, name), arguments)
        except AttributeError:
            fits = False
        if not fits:
            raise _moved(user, f"trainer.{path}")


def require_internals_of_the_mixin(trainer: Trainer, user: str) -> None:
    require_internals(trainer, user, OF_THE_MIXIN)
    package = _package_of(trainer)
    try:
        _part(trainer, *_VALIDATOR).check_logging_and_get_default_levels  # noqa: B018 - raises if it is gone
        _part(trainer, *_BATCH_SIZES)
        package.callbacks.ModelCheckpoint._monitor_candidates  # noqa: B018
        _part(trainer, "utilities", "CombinedLoader")([])._mode  # noqa: B018
        trainer_and_hook(trainer.lightning_module)
    except (ImportError, AttributeError) as error:
        raise _moved(user, str(error.name)) from None
    if not _takes(package.LightningModule.log, ("name", "value", *LOG_DEFAULTS)):
        raise _moved(user, "LightningModule.log")


class Values(NamedTuple):
    """Logged values by name, for each of the three places where Lightning keeps them."""

    callback: dict[str, Any]
    logger: dict[str, Any]
    progress_bar: dict[str, float]


def is_trainer(given: object) -> bool:
    return any(isinstance(given, package.Trainer) for package in _packages_in_use())


def is_module_class(kind: type) -> bool:
    return any(kind is package.LightningModule for package in _packages_in_use())


def is_monitor(trainer: Trainer, callback: object) -> bool:
    """Whether it is of a kind that Lightning runs after the module's own hook at the end of a training epoch."""
    kinds = _package_of(trainer).callbacks
    return isinstance(callback, (kinds.Checkpoint, kinds.EarlyStopping))


def is_model_checkpoint(trainer: Trainer, callback: object) -> bool:
    return isinstance(callback, _package_of(trainer).callbacks.ModelCheckpoint)


def listener_of(trainer: Any) -> Any:
    return getattr(getattr(trainer, "_logger_connector", None), "listener", None)


def publish(trainer: Any, values: Values) -> None:
    connector = trainer._logger_connector
    connector._callback_metrics.update(values.callback)
    connector._logged_metrics.update(values.logger)
    connector._progress_bar_metrics.update(values.progress_bar)


def write(trainer: Any, values: dict[str, Any], step: int | None) -> None:
    trainer._logger_connector.log_metrics(values, step)


def compute_logged_metrics(trainer: Any) -> None:
    """Lightning computes what it was given to log when this is first read, and that may be a collective."""
    _ = trainer._logger_connector.stock().callback_metrics


def published_so_far(trainer: Any) -> dict[str, Any]:
    """`callback_metrics` without computing anything."""
    return dict(trainer._logger_connector._callback_metrics)


def is_in_batches(trainer: Any) -> bool:
    """Whether a loop is between its first batch and its end, so that values are those of a step."""
    return trainer._logger_connector._first_loop_iter is not None


def results_of(trainer: Any, loop: str | None = None) -> Any:
    """Lightning's record of that loop or else of the running one. It has the `batch` and the `dataloader_idx`."""
    return trainer._results if loop is None else attrgetter(loop)(trainer)._results


def logged_by_lightning(results: Any) -> set[tuple[int, int | None]]:
    """The id of each thing that Lightning's own `self.log` was given, with the loader's index if there are several."""
    return {(id(entry.value), entry.meta.dataloader_idx) for entry in results.values()}


def steps_done(trainer: Any) -> int:
    """The steps so far, as the axis of `self.log` counts them: under manual optimization, one for each batch."""
    if trainer.lightning_module.automatic_optimization:
        return int(trainer.global_step)
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def is_epoch_cut_short(trainer: Trainer) -> bool:
    """Whether `max_steps` or early stopping has ended the epoch early. A resumed run goes on with the next batch."""
    return not trainer.is_last_batch and trainer.fit_loop.batch_idx + 1 < trainer.num_training_batches


def trainer_and_hook(module: Any) -> tuple[Any, str | None]:
    """The module's trainer and its running hook. The trainer is None under Fabric, or before one is attached."""
    return module._trainer if module._fabric is None else None, module._current_fx_name


def is_under_fabric(module: Any) -> bool:
    return module._fabric is not None


def is_lightnings_own(method: Any) -> bool:
    """Whether it is neither an override nor another tool's patch. A wrapper may copy a name, but not its globals."""
    function = getattr(method, "__func__", None)
    packages = tuple(f"{name}." for name in _PACKAGE_NAMES)
    return type(function) is FunctionType and function.__globals__.get("__name__", "").startswith(packages)


@contextmanager
def diverted(module: Any, take: Callable[..., None], *, converts: bool) -> Iterator[None]:
    """Inside the block, Lightning's own `self.log` checks a call, and then gives it to `take` instead of its records.

    That is called with the hook, the name, the value, and all options by keyword. Unless it `converts`, the value is
    the one that was given, and no float32 tensor of one element.
    """
    with ExitStack() as stack:
        stack.enter_context(replaced(module._trainer._results, "log", take))
        if not converts:
            stack.enter_context(replaced(module, "_LightningModule__to_tensor", lambda value, _: value))
        yield


@contextmanager
def records_unchanged(trainer: Any, logged_on_step: Callable[[str, bool], None]) -> Iterator[None]:
    """Inside the block, what Lightning's own `self.log` is given counts for nothing.

    The calls still run, since each may be a collective or make one due. `logged_on_step` is told the name of each value
    that was meant for a step, and whether it has reached the other ranks.
    """
    results = trainer._results
    found = results.log

    def log(hook: str, name: str, value: Any, **options: Any) -> None:
        before = {key: entry.metric_state for key, entry in results.items() if entry.meta.name == name}
        found(hook, name, value, **options)
        is_synced = isinstance(value, Tensor) and options["sync_dist"] and not options["rank_zero_only"]
        if options["on_step"]:
            logged_on_step(name, is_synced)
        for key, entry in results.items():
            if entry.meta.name == name:
                states = before.get(key, entry._defaults).items()
                vars(entry).update({field: state.to(entry.device, copy=True) for field, state in states})
                # Lightning would write an earlier step's value again.
                entry._forward_cache = entry._forward_cache if is_synced else None

    with replaced(results, "log", log):
        yield


def rehearse(module: Any, calls: list[tuple[str, Any, dict[str, Any]]]) -> None:
    """Raise whatever Lightning's own `self.log` would for these names, values and options. It records nothing."""
    results = module._trainer._results
    scratch = type(results)(results.training)
    scratch.batch, scratch.dataloader_idx = results.batch, results.dataloader_idx
    with diverted(module, scratch.log, converts=True):
        for name, value, options in calls:
            _package_of(module._trainer).LightningModule.log(module, name, value, **options)


def overrides(trainer: Trainer, hook: str) -> bool:
    """Whether the trainer's module has that hook of its own."""
    return getattr(type(trainer.lightning_module), hook) is not getattr(_package_of(trainer).LightningModule, hook)


def logging_levels(trainer: Trainer, hook: str, on_step: bool | None, on_epoch: bool | None) -> tuple[bool, bool]:
    """`on_step` and `on_epoch` with the hook's defaults. Raises Lightning's error for what the hook may not log."""
    levels: tuple[bool, bool] = _part(trainer, *_VALIDATOR).check_logging_and_get_default_levels(
        hook, on_step, on_epoch
    )
    return levels


def misconfiguration(trainer: Trainer, message: str) -> Exception:
    """The class of error that Lightning's `self.log` raises."""
    error: Exception = _part(trainer, "utilities.exceptions", "MisconfigurationException")(message)
    return error


def batch_size_functions(trainer: Trainer) -> tuple[Callable[[Any], int], Callable[[Any], Iterator[int | None]]]:
    """Lightning's way to infer a batch's size, which may warn or raise; and the sizes that it looks at."""
    return _part(trainer, "utilities.data", "extract_batch_size"), _part(trainer, *_BATCH_SIZES)


def evaluation_loops(trainer: Trainer) -> list[Any]:
    return [attrgetter(path)(trainer) for path in EVALUATION_LOOPS]


def running_evaluation_loop(trainer: Any) -> Any:
    return trainer._evaluation_loop


def combined_loader_of(loop: Any) -> Any:
    return loop._combined_loader


def forget_training_loader(trainer: Any) -> None:
    """So that Lightning sets it up again. Reading `estimated_stepping_batches` may have done that already."""
    trainer.fit_loop._combined_loader = None


def batches_read_ahead(loop: Any) -> int:
    """Lightning reads one ahead where there is no length, to know which is the last."""
    return len(loop._data_fetcher.batches)


def has_loader_states_to_load(trainer: Any) -> bool:
    return bool(trainer.fit_loop._combined_loader_states_to_load)


def communicates_in_evaluation(trainer: Trainer) -> bool:
    """Only plain DDP lets each rank run its own number of forward passes."""
    strategies = _package_of(trainer).strategies
    is_ddp = isinstance(trainer.strategy, strategies.DDPStrategy)
    return not is_ddp or isinstance(trainer.strategy, strategies.DeepSpeedStrategy)


def flat_loaders(loaders: Any) -> list[Any]:
    """The iterables in what a `*_dataloader` hook returned, in the order of `dataloader_idx`."""
    loaders = getattr(loaders, "flattened", loaders)
    if isinstance(loaders, (dict, list, tuple)):
        parts = loaders.values() if isinstance(loaders, dict) else loaders
        return [loader for part in parts for loader in flat_loaders(part)]
    return [] if loaders is None else [loaders]


def callbacks_of(trainer: Any) -> list[Any]:
    # Lightning sets this public attribute from outside the class, so type checkers do not see it.
    return list(trainer.callbacks)


def set_callbacks(trainer: Any, callbacks: list[Any]) -> None:
    trainer.callbacks = callbacks
