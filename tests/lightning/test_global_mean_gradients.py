import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DeepSpeedStrategy

from ddp_metrics import global_mean
from ddp_metrics.lightning import GlobalMeanGradients, global_mean_gradients
from tests.support import regression
from tests.support.trainers import Idle, own_batches, trainer


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = regression.model()

    def training_step(self, batch, batch_idx):
        return regression.batch_mean(self.network, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), regression.RATE)


class WithoutLength:
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return iter(self.batches)


def fit(rank, steps, clip, loader=own_batches, corrected=True):
    module, callbacks = Regression(), [GlobalMeanGradients(regression.count)] if corrected else []
    fitter = trainer(callbacks=callbacks, accumulate_grad_batches=steps, gradient_clip_val=clip, max_epochs=2)
    fitter.fit(module, loader(regression.batches(rank)))
    return regression.weights(module)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(
    ("steps", "clip", "loader"),
    [(1, None, own_batches), (2, None, own_batches), (2, 0.5, own_batches), (3, None, WithoutLength)],
)
def test_trains_as_one_process(ranks, size, steps, clip, loader):
    expected = pytest.approx(regression.one_process(steps, clip, size, epochs=2), abs=1e-14)
    assert ranks(size, fit, steps, clip, loader) == [expected] * size


@pytest.mark.parametrize("steps", [1, 2])
def test_without_it_training_does_not(ranks, steps):
    expected = pytest.approx(regression.one_process(steps, epochs=2), abs=1e-2)
    assert ranks(2, fit, steps, None, own_batches, False)[0] != expected


@pytest.mark.parametrize(("steps", "expected"), [(1, 7), (2, 4 + 1)])
def test_one_collective_a_step_and_one_to_begin_accumulating(monkeypatch, steps, expected):
    calls, real = [], global_mean_gradients.sum_over_ranks
    monkeypatch.setattr(global_mean_gradients, "sum_over_ranks", lambda *args: calls.append(args) or real(*args))
    trainer(callbacks=[GlobalMeanGradients(regression.count)], accumulate_grad_batches=steps).fit(
        Regression(), own_batches(regression.batches(0))
    )
    assert len(calls) == expected


class Half(Idle):
    def training_step(self, batch, batch_idx):
        return self.weight.half() * batch[0] if batch[0] else None


def fit_in_fp16(rank, steps):
    batches = [[(1.0, 2**20), (3.0, 3 * 2**20)], [(3.0, 3 * 2**20), (1.0, 2**20)]][rank][:steps]
    scaler, module = torch.amp.GradScaler("cpu", init_scale=2.0**10), Half()
    options = {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)], "accumulate_grad_batches": steps}
    trainer(callbacks=[GlobalMeanGradients(lambda batch: batch[1])], **options).fit(module, own_batches(batches))
    return module.weight.item(), scaler.get_scale()


@pytest.mark.parametrize("steps", [1, 2])
def test_large_counts_do_not_overflow_fp16(ranks, steps):
    assert ranks(2, fit_in_fp16, steps) == [(pytest.approx(-0.1 * 2.5), 2**10)] * 2


def test_a_skipped_batch_is_not_counted():
    module, callback = Half(), GlobalMeanGradients(lambda batch: batch[1])
    trainer(callbacks=[callback], accumulate_grad_batches=2).fit(module, own_batches([(0.0, 5), (3.0, 2)]))
    assert module.weight.item() == pytest.approx(-0.1 * 3)


class Manual(Idle):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class AlreadyCorrected(Idle):
    def training_step(self, batch, batch_idx):
        return global_mean(self.weight * batch)


class TakesAnIterator(Idle):
    def training_step(self, dataloader_iter):
        return self.weight * next(dataloader_iter)[0]


class StepsPastLightning(Idle):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.optimizer.step(closure=optimizer_closure)


@pytest.mark.parametrize(
    ("module", "counts", "message"),
    [
        (Manual, [1], "manual optimization.*Use `global_mean`"),
        (AlreadyCorrected, [1], "correct the gradients twice"),
        (TakesAnIterator, [1], "no batch to count"),
        (StepsPastLightning, [1], "stepped without `on_before_optimizer_step`"),
        (Idle, [1, 1], "two of them"),
        (Idle, [(1, 2)], "one denominator"),
        (Idle, [None], r"`count\(batch\)` must be a real number"),
    ],
)
def test_it_never_silently_does_the_wrong_thing(module, counts, message):
    callbacks = [GlobalMeanGradients(lambda batch, count=count: count) for count in counts]
    fitter = trainer(callbacks=callbacks, accumulate_grad_batches=1 if module is Manual else 2)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        fitter.fit(module(), own_batches([1.0, 1.0]))


@pytest.mark.frameworks
def test_deepspeed_is_refused():
    # Lightning itself refuses to fit with DeepSpeed on a CPU, so the hook is called by hand.
    with pytest.raises(ValueError, match=r"DeepSpeedStrategy keeps the gradients.*Use `global_mean`"):
        GlobalMeanGradients(len).setup(trainer(strategy=DeepSpeedStrategy(stage=2)), Idle(), "fit")
