import pickle

import pytest

from ddp_metrics.lightning import EpochReport, GlobalMeanGradients, IsolateValidation, MetricCheckpoint, StepReport
from tests.support.programs import python

ALL_CALLBACKS = """
import sys, torch
from ddp_metrics import MeanLoss
from ddp_metrics.lightning import EpochReport, GlobalMeanGradients, IsolateValidation, MetricCheckpoint, StepReport
import pytorch_lightning as pl

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.loss, self.stepped = torch.nn.Parameter(torch.zeros(())), MeanLoss(), MeanLoss()

    def training_step(self, batch):
        self.loss.update(batch)
        self.stepped.update(batch)
        self.log("loss", self.loss, on_step=False, on_epoch=True)
        return self.weight * batch.mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

if __name__ == "__main__":
    callbacks = [EpochReport(), GlobalMeanGradients(len), IsolateValidation(), MetricCheckpoint()]
    callbacks.append(StepReport("stepped", 1))
    module, loader = Module(), torch.utils.data.DataLoader(torch.tensor([1.0, 1.0, 1.0, 1.0, 7.0, 7.0]), 2)
    options = {"max_epochs": 1, "accumulate_grad_batches": 4, "default_root_dir": sys.argv[1]}
    pl.Trainer(accelerator="cpu", devices=2, strategy="ddp_fork", callbacks=callbacks, **options).fit(module, loader)
    print("weight", module.weight.item())
"""


def hiding(*packages):
    return f"import sys; sys.modules.update(dict.fromkeys({packages}))\n"


@pytest.mark.parametrize("hidden", [(), ("lightning",)], ids=["beside lightning", "alone"])
@pytest.mark.sweep
def test_the_callbacks_work_under_pytorch_lightning(tmp_path, hidden):
    pytest.importorskip("pytorch_lightning")
    finished = python("-c", hiding(*hidden) + ALL_CALLBACKS, tmp_path, env={"MASTER_ADDR": "127.0.0.1"})
    assert finished.stderr.count("epoch 0 | step 1 | loss 3\n") == 1
    assert "weight -3.0" in finished.stdout


@pytest.mark.sweep
def test_without_lightning_the_import_says_what_to_install():
    program = hiding("lightning", "pytorch_lightning") + "import ddp_metrics.lightning"
    assert "pip install lightning" in python("-c", program, status=1).stderr


def test_the_callbacks_pickle_for_spawned_ranks():
    callbacks = [EpochReport(), GlobalMeanGradients(len), IsolateValidation(), MetricCheckpoint(), StepReport("m", 1)]
    assert list(map(type, pickle.loads(pickle.dumps(callbacks)))) == list(map(type, callbacks))
