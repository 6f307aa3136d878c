"""All that this package assumes about Lightning beyond its public hooks.

Lightning's loops report each of their events to a private logger connector. `connect` puts a subclass of it in its
place, which passes those events on to a listener under plain names. Each private member used here has no public
counterpart, and is listed in `_REQUIRED`, so that a Lightning without it is refused rather than misunderstood.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from math import inf
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Protocol

if TYPE_CHECKING:
    from lightning.pytorch import Callback as Callback
    from lightning.pytorch import LightningModule as LightningModule
    from lightning.pytorch import Trainer as Trainer

    _PACKAGES: list[Any]
else:
    _PACKAGES = [
        import_module(name) for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.split(".")[0])
    ]
    if not _PACKAGES:
        raise ModuleNotFoundError("ddp_metrics.lightning needs Lightning: `pip install lightning`.", name="lightning")
    LightningModule, Trainer = _PACKAGES[0].LightningModule, _PACKAGES[0].Trainer

    # The two packages have separate classes, and each Trainer accepts only its own.
    class Callback(*(package.Callback for package in _PACKAGES)):
        pass


MODULE_CLASSES: Final = tuple(package.LightningModule for package in _PACKAGES)
VALIDATION_LOOP: Final = "fit_loop.epoch_loop.val_loop"
_EPOCH_LOOP: Final = "fit_loop.epoch_loop"
_EVALUATION_LOOPS: Final = (VALIDATION_LOOP, "validate_loop", "test_loop")
LOOPS_BY_STAGE: Final = {"fit": (_EPOCH_LOOP, VALIDATION_LOOP), "validate": ("validate_loop",), "test": ("test_loop",)}
TRAINING_LOOP: Final = _EPOCH_LOOP

# By path from the trainer: for a method the names of its arguments, else None.
_REQUIRED: Final[dict[str, tuple[str, ...] | None]] = {
    **dict.fromkeys(
        f"_logger_connector.{name}"
        for name in ("_first_loop_iter", "_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
    ),
    **{
        f"_logger_connector.{name}": ()
        for name in (
            *("on_batch_end", "update_train_step_metrics", "epoch_end_reached", "on_epoch_end"),
            *("update_train_epoch_metrics", "update_eval_epoch_metrics", "reset_results", "teardown"),
        )
    },
    "_logger_connector.on_batch_start": ("batch", "dataloader_idx"),
    "_logger_connector.update_eval_step_metrics": ("step",),
    "_logger_connector.log_metrics": ("metrics", "step"),
    "_checkpoint_connector.dump_checkpoint": ("weights_only",),
    "_checkpoint_connector.restore_loops": (),
    "_checkpoint_connector._loaded_checkpoint": None,
    f"{_EPOCH_LOOP}._get_monitor_value": ("key",),
    **dict.fromkeys(f"{_EPOCH_LOOP}.{name}" for name in ("_batches_that_stepped", "_results.batch", "batch_progress")),
    **dict.fromkeys(
        f"{loop}.{name}"
        for loop in _EVALUATION_LOOPS
        for name in ("_results.batch", "_results.dataloader_idx", "_combined_loader")
    ),
    **{
        f"{loop}.{name}": ()
        for loop in _EVALUATION_LOOPS
        for name in ("reset", "on_run_end", "_store_dataloader_outputs")
    },
    **{
        f"{loop}._evaluation_step": ("batch", "batch_idx", "dataloader_idx", "dataloader_iter")
        for loop in _EVALUATION_LOOPS
    },
}
LOG_ARGUMENTS: Final = (
    *("name", "value", "prog_bar", "logger", "on_step", "on_epoch", "reduce_fx", "enable_graph", "sync_dist"),
    *("sync_dist_group", "add_dataloader_idx", "batch_size", "metric_attribute", "rank_zero_only"),
)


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


def _arguments(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(name for name in inspect.signature(function).parameters if name != "self")


def _package_of(trainer: Trainer) -> Any:
    return next(package for package in _PACKAGES if isinstance(trainer, package.Trainer))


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


def _require_internals(trainer: Trainer, user: str) -> None:
    _require_version(trainer, user)
    for path, arguments in _REQUIRED.items():
        try:
            found = attrgetter(path)(trainer)
        except AttributeError:
            raise _moved(user, f"trainer.{path}") from None
        if arguments is not None and _arguments(found) != arguments:
            raise _moved(user, f"trainer.{path}")
    package = _package_of(trainer)
    try:
        _part(trainer, *_VALIDATOR).check_logging_and_get_default_levels  # noqa: B018 - raises if it is gone
        _part(trainer, *_BATCH_SIZES)
        package.callbacks.ModelCheckpoint._monitor_candidates  # noqa: B018
        _part(trainer, "utilities", "CombinedLoader")([])._mode  # noqa: B018
        trainer_and_hook(trainer.lightning_module)
    except (ImportError, AttributeError) as error:
        raise _moved(user, str(error.name)) from None
    if _arguments(package.LightningModule.log) != LOG_ARGUMENTS:
        raise _moved(user, "LightningModule.log")


class Values(NamedTuple):
    """Logged values by name, for each of the three places where Lightning keeps them."""

    callback: dict[str, Any]
    logger: dict[str, Any]
    progress_bar: dict[str, float]


class Listener(Protocol):
    """The events of a run. `coordinator.py` says in what order they come, and what happens at each."""

    def training_batch_starts(self, batch_idx: int, step: int) -> None: ...
    def batch_has_ended(self) -> None: ...
    def values_to_write_on_step(self) -> dict[str, Any]: ...
    def training_batch_is_done(self) -> None: ...
    def monitor_will_read(self) -> None: ...
    def user_will_read(self) -> None: ...
    def training_epoch_ends(self) -> None: ...
    def module_has_ended_epoch(self) -> None: ...
    def all_have_ended_epoch(self) -> None: ...
    def values_to_write_on_epoch(self) -> dict[str, Any]: ...
    def training_epoch_is_done(self) -> None: ...
    def evaluation_starts(self, loaders: list[Any] | None) -> list[Any] | None: ...
    def evaluating(self, loader: Any, batch_idx: int) -> AbstractContextManager[None]: ...
    def evaluation_batch_is_done(self, step: int) -> None: ...
    def loader_has_ended(self, loader: int | None) -> dict[str, Any]: ...
    def results_are_reset(self) -> None: ...
    def run_has_ended(self) -> None: ...
    def add_to_checkpoint(self, checkpoint: dict[str, Any]) -> None: ...
    def take_from_checkpoint(self, checkpoint: dict[str, Any]) -> None: ...


class _Connector:
    """A mixin that goes before Lightning's logger connector among the bases, and passes its events to a listener."""

    trainer: Any
    listener: Listener
    _more_values: Callable[[], dict[str, Any]] | None = None
    _patched_callbacks: list[tuple[Any, str]] | None = None
    _has_module_ended_epoch = False
    _loaders = _ended_loaders = 0
    """How many loaders an evaluation runs in turn (0 unless it has several, on several ranks), and how many ended."""

    def _stock(self) -> Any:
        return super()

    def on_batch_start(self, batch: Any, dataloader_idx: int | None = None) -> None:
        self._stock().on_batch_start(batch, dataloader_idx)
        if self.trainer.training:
            self._patch_monitors()
            loop = self.trainer.fit_loop.epoch_loop
            self.listener.training_batch_starts(loop.batch_progress.current.ready - 1, loop._batches_that_stepped)

    def on_batch_end(self) -> None:
        self.listener.batch_has_ended()
        self._stock().on_batch_end()

    def update_train_step_metrics(self) -> None:
        # Lightning decides whether this step is written, by calling `log_metrics` or not.
        with self._adding(self.listener.values_to_write_on_step):
            self._stock().update_train_step_metrics()
        self.listener.training_batch_is_done()

    def epoch_end_reached(self) -> None:
        self._stock().epoch_end_reached()
        if self.trainer.training:
            self._patch_monitors()
            self._has_module_ended_epoch = False
            self.listener.training_epoch_ends()

    def on_epoch_end(self) -> None:
        if self.trainer.training:
            self._after_the_module()
        self._stock().on_epoch_end()
        if self.trainer.training:
            self.listener.all_have_ended_epoch()

    def update_train_epoch_metrics(self) -> None:
        with self._adding(self.listener.values_to_write_on_epoch):
            self._stock().update_train_epoch_metrics()
        self.listener.training_epoch_is_done()

    def update_eval_step_metrics(self, step: int) -> None:
        self._stock().update_eval_step_metrics(step)
        self.listener.evaluation_batch_is_done(step)

    def update_eval_epoch_metrics(self) -> dict[str, Any]:
        is_counted = self._ended_loaders < self._loaders
        loader = self._ended_loaders if is_counted else results_of(self.trainer).dataloader_idx
        self._ended_loaders += 1
        ours = self.listener.loader_has_ended(loader)
        return {**self._stock().update_eval_epoch_metrics(), **({} if self.trainer.sanity_checking else ours)}

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        more, self._more_values = self._more_values, None
        self._stock().log_metrics(metrics if more is None else {**metrics, **more()}, step)

    def reset_results(self) -> None:
        self._stock().reset_results()
        self.listener.results_are_reset()

    def teardown(self) -> None:
        # The user may pickle the callbacks, or give them to another trainer.
        for callback, name in self._patched_callbacks or ():
            vars(callback).pop(name, None)
        self._patched_callbacks = None
        self.listener.run_has_ended()
        self._stock().teardown()

    @property
    def callback_metrics(self) -> Any:
        self.listener.user_will_read()
        return self._stock().callback_metrics

    @property
    def logged_metrics(self) -> Any:
        self.listener.user_will_read()
        return self._stock().logged_metrics

    @contextmanager
    def _adding(self, values: Callable[[], dict[str, Any]]) -> Iterator[None]:
        self._more_values = values
        try:
            yield
        finally:
            self._more_values = None

    def _after_the_module(self) -> None:
        if not self._has_module_ended_epoch:
            self._has_module_ended_epoch = True
            self.listener.module_has_ended_epoch()

    def _patch_monitors(self) -> None:
        """Only these callbacks run after the module's `on_train_epoch_end`, and no hook lies between."""
        if self._patched_callbacks is not None:
            return
        kinds = _package_of(self.trainer).callbacks
        monitors = [
            callback
            for callback in self.trainer.callbacks
            if isinstance(callback, (kinds.Checkpoint, kinds.EarlyStopping))
        ]
        patches = [(monitor, "on_train_epoch_end", self._after_the_module) for monitor in monitors[:1]]
        for monitor in monitors:
            if isinstance(monitor, kinds.ModelCheckpoint):
                patches.append((monitor, "_monitor_candidates", self.listener.monitor_will_read))
        for callback, name, hook in patches:
            _wrap(callback, name, partial(_preceded_by, hook))
        self._patched_callbacks = [(callback, name) for callback, name, _ in patches]

    def reset_evaluation(self, loop: Any, reset: Callable[[], None]) -> None:
        combined = loop._combined_loader
        # In any other mode, one batch mixes several loaders.
        is_one_by_one = combined._mode == "sequential" or len(combined.flattened) == 1
        if (loaders := self.listener.evaluation_starts(combined.flattened if is_one_by_one else None)) is not None:
            combined.flattened = loaders
        is_counted = is_one_by_one and len(combined.flattened) > 1 and self.trainer.world_size > 1
        self._loaders, self._ended_loaders = len(combined.flattened) * is_counted, 0
        reset()

    def end_loaders_before(self, loop: Any, index: float = inf) -> None:
        """Lightning passes over a loader that has no batch for this rank, while the others reduce its values."""
        while self._ended_loaders < min(index, self._loaders):
            loop._store_dataloader_outputs()

    def evaluation_step(
        self,
        loop: Any,
        step: Callable[..., None],
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
        dataloader_iter: Any,
    ) -> None:
        self.end_loaders_before(loop, dataloader_idx)
        loader = loop._combined_loader.flattened[dataloader_idx] if dataloader_iter is None else None
        with self.listener.evaluating(loader, batch_idx):
            step(batch, batch_idx, dataloader_idx, dataloader_iter)

    def dump_checkpoint(self, dump: Callable[..., dict[str, Any]], *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = dump(*args, **kwargs)
        # A weights-only checkpoint cannot be resumed, so it needs nothing of ours.
        if "optimizer_states" in checkpoint or "lr_schedulers" in checkpoint:
            self.listener.add_to_checkpoint(checkpoint)
        return checkpoint

    def restore_loops(self, restore: Callable[[], None]) -> None:
        restore()
        if self.trainer.state.fn == "fit":
            self.listener.take_from_checkpoint(self.trainer._checkpoint_connector._loaded_checkpoint or {})


def _preceded_by(hook: Callable[[], None], method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    hook()
    return method(*args, **kwargs)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """`wrapper` gets the class's method and its arguments. Unlike a closure, this pickles with the trainer."""
    vars(owner)[name] = partial(wrapper, partial(getattr(type(owner), name), owner))


def _connector_class(stock: type) -> type:
    # The class is registered in this module, so that pickle finds it.
    name = f"_Connector_{stock.__module__.partition('.')[0]}"
    return globals().setdefault(name, type(name, (_Connector, stock), {"__module__": __name__}))  # type: ignore[no-any-return]


for _package in _PACKAGES:
    _connectors = import_module(f"{_package.__name__}.trainer.connectors.logger_connector")
    if hasattr(_connectors, "_LoggerConnector"):
        _connector_class(_connectors._LoggerConnector)


def is_trainer(given: object) -> bool:
    return any(isinstance(given, package.Trainer) for package in _PACKAGES)


def listener_of(trainer: Any) -> Any:
    return getattr(getattr(trainer, "_logger_connector", None), "listener", None)


def connect(trainer: Any, listener: Listener, user: str) -> None:
    """From now on, tell `listener` of the trainer's events. Call it once for a trainer."""
    _require_internals(trainer, user)
    connector = trainer._logger_connector
    connector.__class__ = _connector_class(type(connector))
    connector.listener = listener
    _wrap(trainer.fit_loop.epoch_loop, "_get_monitor_value", partial(_preceded_by, listener.monitor_will_read))
    _wrap(trainer._checkpoint_connector, "dump_checkpoint", connector.dump_checkpoint)
    _wrap(trainer._checkpoint_connector, "restore_loops", connector.restore_loops)
    for loop in (attrgetter(path)(trainer) for path in _EVALUATION_LOOPS):
        _wrap(loop, "reset", partial(connector.reset_evaluation, loop))
        _wrap(loop, "_evaluation_step", partial(connector.evaluation_step, loop))
        _wrap(loop, "on_run_end", partial(_preceded_by, partial(connector.end_loaders_before, loop)))


def publish(trainer: Any, values: Values) -> None:
    connector = trainer._logger_connector
    connector._callback_metrics.update(values.callback)
    connector._logged_metrics.update(values.logger)
    connector._progress_bar_metrics.update(values.progress_bar)


def write(trainer: Any, values: dict[str, Any], step: int) -> None:
    trainer._logger_connector.log_metrics(values, step)


def compute_logged_metrics(trainer: Any) -> None:
    """Lightning computes what it was given to log when this is first read, and that may be a collective."""
    _ = trainer.callback_metrics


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
