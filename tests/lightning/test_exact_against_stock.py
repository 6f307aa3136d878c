"""On one process the logger gets what stock Lightning gives it. The other `test_exact_` files share these modules."""

from collections import defaultdict
from importlib import import_module
from random import Random

import pytest
import torch

from ddp_metrics.lightning import ExactLogging
from tests.support.trainers import own_batches, trainer

PACKAGES = ["lightning.pytorch", "pytorch_lightning"]
both_packages = pytest.mark.parametrize("package", [PACKAGES[0], pytest.param(PACKAGES[1], marks=pytest.mark.sweep)])


def recorder(package=PACKAGES[0]):
    """A logger with `writes`, each ``(step, values)``, and `series`, ``{key: [(step, value), ...]}``."""

    class Recorder(import_module(package).loggers.Logger):
        name, version = "recorder", 0

        def __init__(self):
            super().__init__()
            self.writes, self.series = [], {}

        def log_metrics(self, metrics, step=None):
            self.writes.append((step, dict(metrics)))
            for key in metrics.keys() - {"epoch"}:
                self.series.setdefault(key, []).append((step, metrics[key]))

        def log_hyperparams(self, params):
            pass

    return Recorder()


def scripted(train=None, evaluate=None, package=PACKAGES[0], mixins=(ExactLogging,), **members):
    """A module whose steps call ``train(module, batch)`` and ``evaluate(module, batch)``. It learns nothing."""

    class Steps(import_module(package).LightningModule):
        def training_step(self, batch, batch_idx):
            if train:
                train(self, batch)
            if self.automatic_optimization:
                return self.weight * 0
            self.manual_backward(self.weight * 0)
            self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def evaluation_step(self, batch, batch_idx, dataloader_idx=0):
        evaluate(self, batch)

    if evaluate:
        members.update(validation_step=evaluation_step, test_step=evaluation_step)
    children = {name: members.pop(name) for name in list(members) if isinstance(members[name], torch.nn.Module)}
    module = type("Scripted", (*mixins, Steps), members)()
    module.weight = torch.nn.Parameter(torch.zeros(()))
    for name, child in children.items():
        module.add_module(name, child)
    return module


def recording_trainer(package=PACKAGES[0], **options):
    return trainer(import_module(package), **{"logger": recorder(package), "log_every_n_steps": 1, **options})


def fitted(train, batches, package=PACKAGES[0], members=None, **options):
    """The series that a fit on exactly these batches writes."""
    fitter = recording_trainer(package, **options)
    fitter.fit(scripted(train, package=package, **members or {}), own_batches(batches))
    return fitter.logger and fitter.logger.series


STAGES = ("train", "validation", "test")
EPOCH_HOOKS = [f"on_{stage}_{part}" for stage in STAGES for part in ("start", "epoch_start", "epoch_end")]
BATCH_HOOKS = [
    *(f"on_{stage}_batch_{part}" for stage in STAGES for part in ("start", "end")),
    *(f"{stage}_step" for stage in ("training", "validation", "test")),
    *("on_before_backward", "backward", "on_after_backward", "on_before_optimizer_step", "optimizer_step"),
    *("configure_gradient_clipping", "on_before_zero_grad", "optimizer_zero_grad"),
]
CHOICES = {
    "reduce_fx": ["mean", "sum", "max", "min", torch.mean, torch.sum, torch.max, torch.min],
    "batch_size": [1, 7],
    "prog_bar": [True],
    "logger": [True, False],
    "sync_dist": [True],
}


def random_call(key, random, is_in_batch):
    """No value comes twice, and each is exact in float32."""
    options = {name: random.choice(values) for name, values in CHOICES.items() if random.random() < 0.3}
    if is_in_batch and (levels := random.choice([None, (True, False), (False, True), (True, True)])):
        options.update(on_step=levels[0], on_epoch=levels[1])
    values = iter(random.sample(range(1, 4096), 200))
    kind = random.choice([float, torch.tensor, lambda value: torch.tensor([value])])
    chance = random.choice([1, 1, 0.5]) if is_in_batch else 1
    as_dict = random.random() < 0.3

    def call(module):
        value = kind(next(values) / 64)
        if random.random() < chance:
            module.log_dict({key: value}, **options) if as_dict else module.log(key, value, **options)

    return call


def random_module(seed, package, mixins, is_manual):
    def logging_hook(name):
        calls = [random_call(f"{name}/{each}", Random(f"{seed}{name}{each}"), name in BATCH_HOOKS) for each in "ab"]

        def hook(self, *args, **kwargs):
            for call in calls:
                call(self)
            return getattr(super(type(self), self), name)(*args, **kwargs)

        return hook

    hooks = {name: logging_hook(name) for name in EPOCH_HOOKS + BATCH_HOOKS}
    training, validation, test = (hooks.pop(f"{stage}_step") for stage in ("training", "validation", "test"))
    module = scripted(None, None, package, mixins, training_step=training, **hooks)
    steps = type(module).__bases__[-1]
    steps.validation_step = steps.test_step = lambda self, *args: None
    type(module).validation_step = lambda self, batch, batch_idx, dataloader_idx=0: validation(self)
    type(module).test_step = lambda self, batch, batch_idx, dataloader_idx=0: test(self)
    module.automatic_optimization = not is_manual
    return module


def by_key(writes):
    series = defaultdict(list)
    for step, values in writes:
        for key in values.keys() - {"epoch"}:
            series[key].append((step, values.get("epoch", -1), values[key]))
    return series


def run(seed, package, mixins, options):
    options, random = dict(options), Random(seed)
    module = random_module(seed, package, mixins, options.pop("manual", False))
    train, *loaders = (
        own_batches([torch.zeros(random.randint(1, 4)) for _ in range(size)])
        for size in (6, 4, 3)[: 1 + options.pop("loaders", 1)]
    )
    logger, seen = recorder(package), []
    if options.get("barebones"):
        runner = import_module(package).Trainer(accelerator="cpu", max_epochs=2, **options)
    else:
        defaults = {"logger": logger, "max_epochs": 2, "log_every_n_steps": random.randint(1, 3)}
        runner = recording_trainer(package, **{**defaults, **options})
    runner.fit(module, train, loaders)
    for stage in (None, runner.validate, runner.test):
        if stage:
            seen += stage(module, loaders, verbose=False)
        seen += [{key: float(value) for key, value in runner.callback_metrics.items()}]
        seen += [dict(runner.progress_bar_metrics)]
    return logger.writes, seen


SETTINGS = {
    "plain": {},
    "two loaders": {"loaders": 2},
    "sanity check": {"num_sanity_val_steps": 2, "loaders": 2},
    "mid-epoch validation": {"val_check_interval": 2},
    "max_steps": {"max_steps": 8},
    "limits": {"limit_train_batches": 3, "limit_val_batches": 2, "limit_test_batches": 0.5},
    "fast_dev_run": {"fast_dev_run": 2},
    "barebones": {"barebones": True},
    "no logger": {"logger": False},
    "manual": {"manual": True},
}


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore")
@both_packages
@pytest.mark.parametrize("setting", SETTINGS)
def test_each_key_step_and_value_is_lightnings(package, setting):
    seed = f"{package} {setting}"
    (writes, seen), (stock_writes, stock_seen) = (
        run(seed, package, mixins, SETTINGS[setting]) for mixins in ((ExactLogging,), ())
    )
    found, stock = by_key(writes), by_key(stock_writes)
    assert bool(stock) == (setting not in ("fast_dev_run", "barebones", "no logger"))
    assert sorted(found) == sorted(stock)
    for key, points in stock.items():
        assert without_repeats(found[key]) == [pytest.approx(each, rel=1e-5) for each in without_repeats(points)], key
        assert len(found[key]) <= len(points), key
    assert seen == [pytest.approx(each, rel=1e-5) for each in stock_seen]


def without_repeats(points):
    """Lightning writes a step value again until there is a new one."""
    return [point for index, point in enumerate(points) if not index or point[2] != points[index - 1][2]]


@both_packages
def test_values_are_float64(package):
    def train(module, batch):
        module.log("x", batch, on_epoch=True, batch_size=1)

    found = fitted(train, [2.0**40 + 1, 2.0**40 + 3], package, log_every_n_steps=2)
    assert found == {"x_step": [(1, 2**40 + 3)], "x_epoch": [(1, 2**40 + 2)]}


@both_packages
def test_calls_with_one_key_in_one_step_are_combined(package):
    def train(module, batch):
        for value in (1.0, 5.0):
            module.log("x", value)

    assert fitted(train, [0], package) == {"x": [(0, 3)]}


@both_packages
def test_a_step_value_is_written_once_at_the_next_write(package):
    def train(module, batch):
        if batch in (3, 4):
            module.log("x", float(batch))

    assert fitted(train, list(range(9)), package, log_every_n_steps=3) == {"x": [(5, 4)]}
