"""Lightning's loops report each of their events to a private logger connector.

`connect` puts a subclass of it in its place, which passes those events on to a listener under plain names. `compat.py`
lists the private members that this needs.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from importlib import import_module
from math import inf
from typing import Any, Final, Protocol

from ddp_metrics.lightning import compat
from ddp_metrics.patching import preceded_by, wrap

_CLASS_PREFIX: Final = "_Connector_"


class Listener(Protocol):
    """The events of a run. `coordinator.py` says in what order they come, and what happens at each."""

    def running(self) -> AbstractContextManager[None]: ...
    def training_batch_starts(self, batch_idx: int, step: int) -> None: ...
    def batch_has_ended(self) -> None: ...
    def values_to_write_on_step(self) -> dict[str, Any]: ...
    def training_batch_is_done(self) -> None: ...
    def monitor_will_read(self) -> None: ...
    def user_will_read(self) -> None: ...
    def training_epoch_ends(self) -> None: ...
    def module_has_ended_epoch(self) -> None: ...
    def hooks_have_run(self) -> None: ...
    def all_have_ended_epoch(self) -> None: ...
    def values_to_write_on_epoch(self) -> dict[str, Any]: ...
    def training_epoch_is_done(self) -> None: ...
    def evaluation_starts(self, loaders: list[Any], *, are_mixed: bool) -> list[Any]: ...
    def evaluating(self, loader: Any, batch_idx: int) -> AbstractContextManager[None]: ...
    def step_has_taken_several_batches(self) -> None: ...
    def evaluation_batch_is_done(self, step: int) -> None: ...
    def loader_has_ended(self, loader: int | None) -> dict[str, Any]: ...
    def evaluation_epoch_ends(self) -> None: ...
    def results_are_reset(self) -> None: ...
    def run_has_ended(self) -> None: ...
    def add_to_checkpoint(self, checkpoint: dict[str, Any]) -> None: ...
    def take_from_checkpoint(self, checkpoint: dict[str, Any]) -> None: ...


class _Connector:
    """A mixin that goes before Lightning's logger connector among the bases, and passes its events to a listener."""

    trainer: Any
    listener: Listener
    found: dict[str, Callable[..., Any]]
    _more_values: Callable[[], dict[str, Any]] | None = None
    serves_the_mixin = False
    _unpatch_monitors: list[Callable[[], None]] | None = None
    _has_module_ended_epoch = False
    _loaders = _ended_loaders = 0
    """How many loaders an evaluation runs in turn (0 unless it has several, on several ranks), and how many ended."""

    def stock(self) -> Any:
        return super()

    def _pass_on(self, name: str, *args: Any) -> Any:
        """Call what we found: Lightning's method, or a wrapper that another tool had put on this connector."""
        return (self.found.get(name) or getattr(super(), name))(*args)

    def on_batch_start(self, batch: Any, dataloader_idx: int | None = None) -> None:
        self._pass_on("on_batch_start", batch, dataloader_idx)
        if self.trainer.training:
            self._patch_monitors()
            loop = self.trainer.fit_loop.epoch_loop
            self.listener.training_batch_starts(loop.batch_progress.current.ready - 1, loop._batches_that_stepped)

    def on_batch_end(self) -> None:
        self.listener.batch_has_ended()
        self._pass_on("on_batch_end")

    def update_train_step_metrics(self) -> None:
        # Lightning decides whether this step is written, by calling `log_metrics` or not.
        with self._adding(self.listener.values_to_write_on_step if self._do_all_ranks_write() else dict):
            self._pass_on("update_train_step_metrics")
        self.listener.training_batch_is_done()

    def _do_all_ranks_write(self) -> bool:
        """Lightning writes at every step once `should_stop` is set, which it may be on this rank alone."""
        trainer = self.trainer
        if not trainer.should_stop or trainer.world_size == 1:
            return True
        wish, trainer.should_stop = trainer.should_stop, False
        try:
            return bool(self.stock().should_update_logs or trainer.fast_dev_run)
        finally:
            trainer.should_stop = wish

    def epoch_end_reached(self) -> None:
        self._pass_on("epoch_end_reached")
        if self.trainer.training:
            self._patch_monitors()
            self._has_module_ended_epoch = False
            self.listener.training_epoch_ends()

    def on_epoch_end(self) -> None:
        self.listener.hooks_have_run()
        if self.trainer.training:
            self._after_the_module()
        self._pass_on("on_epoch_end")
        if self.trainer.training:
            self.listener.all_have_ended_epoch()

    def update_train_epoch_metrics(self) -> None:
        with self._adding(self.listener.values_to_write_on_epoch):
            self._pass_on("update_train_epoch_metrics")
        self.listener.training_epoch_is_done()

    def update_eval_step_metrics(self, step: int) -> None:
        self._pass_on("update_eval_step_metrics", step)
        self.listener.evaluation_batch_is_done(step)

    def update_eval_epoch_metrics(self) -> dict[str, Any]:
        is_counted = self._ended_loaders < self._loaders
        loader = self._ended_loaders if is_counted else compat.results_of(self.trainer).dataloader_idx
        self._ended_loaders += 1
        ours = self.listener.loader_has_ended(loader)
        return {**self._pass_on("update_eval_epoch_metrics"), **({} if self.trainer.sanity_checking else ours)}

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        more, self._more_values = self._more_values, None
        self._pass_on("log_metrics", metrics if more is None else {**metrics, **more()}, step)

    def reset_results(self) -> None:
        self._pass_on("reset_results")
        self.listener.results_are_reset()

    def teardown(self) -> None:
        # The user may pickle the callbacks, or give them to another trainer.
        for unpatch in reversed(self._unpatch_monitors or ()):
            unpatch()
        self._unpatch_monitors = None
        self.listener.run_has_ended()
        self._pass_on("teardown")

    @property
    def callback_metrics(self) -> Any:
        self.listener.user_will_read()
        return self.stock().callback_metrics

    @property
    def logged_metrics(self) -> Any:
        self.listener.user_will_read()
        return self.stock().logged_metrics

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
        if self._unpatch_monitors is not None or not self.serves_the_mixin:
            return
        monitors = [callback for callback in self.trainer.callbacks if compat.is_monitor(self.trainer, callback)]
        patches = [(monitor, "on_train_epoch_end", self._after_the_module) for monitor in monitors[:1]]
        for monitor in monitors:
            if compat.is_model_checkpoint(self.trainer, monitor):
                patches.append((monitor, "_monitor_candidates", self.listener.monitor_will_read))
        self._unpatch_monitors = [wrap(monitor, name, partial(preceded_by, hook)) for monitor, name, hook in patches]

    def run_loop(self, run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.listener.running():
            return run(*args, **kwargs)

    def reset_evaluation(self, loop: Any, reset: Callable[[], None]) -> None:
        combined = loop._combined_loader
        are_mixed = combined._mode != "sequential" and len(combined.flattened) > 1
        loaders = self.listener.evaluation_starts(combined.flattened, are_mixed=are_mixed)
        if loaders is not combined.flattened:
            combined.flattened = loaders
        is_counted = not are_mixed and len(loaders) > 1 and self.trainer.world_size > 1
        self._loaders, self._ended_loaders = len(loaders) * is_counted, 0
        reset()

    def end_evaluation(self, loop: Any) -> None:
        self.end_loaders_before(loop)
        self.listener.evaluation_epoch_ends()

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
        fetched = loop._data_fetcher.fetched
        index, place = (dataloader_idx, batch_idx) if dataloader_iter is None else _next_batch(loop)
        with self.listener.evaluating(loop._combined_loader.flattened[index], place):
            step(batch, batch_idx, dataloader_idx, dataloader_iter)
        if loop._data_fetcher.fetched > fetched + 1:
            self.listener.step_has_taken_several_batches()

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


def _next_batch(loop: Any) -> tuple[int, int]:
    """The loader and the place in it of the batch that a step will take from its `dataloader_iter`."""
    index, place = 0, loop._data_fetcher.fetched
    while loop._combined_loader._mode == "sequential" and index < len(loop.max_batches) - 1:
        if place < loop.max_batches[index]:
            break
        index, place = index + 1, place - loop.max_batches[index]
    return index, place


def _connector_class(stock: type) -> type:
    # The class is registered in this module, so that pickle finds it.
    name = _CLASS_PREFIX + stock.__module__.partition(".")[0]
    return globals().setdefault(name, type(name, (_Connector, stock), {"__module__": __name__}))  # type: ignore[no-any-return]


def __getattr__(name: str) -> type:
    """A spawned rank unpickles its trainer's connector before anything has been connected there."""
    package = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}.get(
        name.removeprefix(_CLASS_PREFIX)
    )
    if package is None or not name.startswith(_CLASS_PREFIX):
        raise AttributeError(name)
    return _connector_class(import_module(f"{package}.trainer.connectors.logger_connector")._LoggerConnector)


def connect(trainer: Any, listener: Listener, user: str) -> None:
    """From now on, tell `listener` of the events that the callbacks need. Call it once for a trainer."""
    compat.require_internals(trainer, user, compat.OF_CALLBACKS)
    connector = trainer._logger_connector
    # A wrapper on the instance would hide our method, and call Lightning's.
    connector.found = {name: vars(connector).pop(name) for name in vars(connector).keys() & vars(_Connector).keys()}
    connector.__class__ = _connector_class(type(connector))
    connector.listener = listener


def connect_the_mixin(trainer: Any, user: str) -> None:
    """Tell the listener of all the other events too."""
    connector = trainer._logger_connector
    if connector.serves_the_mixin:
        return
    compat.require_internals_of_the_mixin(trainer, user)
    connector.serves_the_mixin = True
    wrap(trainer.fit_loop.epoch_loop, "_get_monitor_value", partial(preceded_by, connector.listener.monitor_will_read))
    wrap(trainer._checkpoint_connector, "dump_checkpoint", connector.dump_checkpoint)
    wrap(trainer._checkpoint_connector, "restore_loops", connector.restore_loops)
    for loop in (trainer.fit_loop, trainer.validate_loop, trainer.test_loop):
        wrap(loop, "run", connector.run_loop)
    for loop in compat.evaluation_loops(trainer):
        wrap(loop, "reset", partial(connector.reset_evaluation, loop))
        wrap(loop, "_evaluation_step", partial(connector.evaluation_step, loop))
        wrap(loop, "on_run_end", partial(preceded_by, partial(connector.end_evaluation, loop)))
