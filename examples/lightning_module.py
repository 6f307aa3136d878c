"""A LightningModule that logs global values to TensorBoard, with two validation loaders and all the callbacks.

python examples/lightning_module.py --devices 2
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

from ddp_metrics import EvalSampler, MeanLoss, MetricCollection, Perplexity, token_losses
from ddp_metrics.lightning import EpochReport, GlobalMeanGradients, IsolateValidation, MetricCheckpoint, StepReport

VOCABULARY, IGNORED = 32, -100


def ragged_text(samples, step=1):
    """Stands in for your data: rows that count upward, with labels that are padded from a random length on."""
    tokens = (torch.randint(VOCABULARY, (samples, 1)) + step * torch.arange(17)) % VOCABULARY
    labels = tokens[:, 1:].masked_fill(torch.arange(16) > torch.randint(16, (samples, 1)), IGNORED)
    return torch.utils.data.TensorDataset(tokens[:, :-1], labels)


def count_targets(batch):
    return (batch[1] != IGNORED).sum()


class LanguageModel(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Dropout(0.1), nn.Linear(16, VOCABULARY))
        metrics = MetricCollection({"loss": MeanLoss(), "perplexity": Perplexity()})
        self.epoch_metrics = metrics.clone(prefix="train/")
        self.step_metrics = metrics.clone(prefix="step/")
        # One for each loader: Lightning resets them only after the last.
        self.val_metrics = nn.ModuleList(metrics.clone(prefix=prefix) for prefix in ("val_seen/", "val_unseen/"))

    def training_step(self, batch):
        inputs, labels = batch
        loss = nn.functional.cross_entropy(self.network(inputs).transpose(1, 2), labels)
        targets = count_targets(batch)
        self.step_metrics.update(loss, targets)
        self.epoch_metrics.update(loss, targets)
        self.log_dict(self.epoch_metrics, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx):
        inputs, labels = batch
        metrics = self.val_metrics[dataloader_idx]
        metrics.update(*token_losses(self.network(inputs), labels))
        self.log_dict(metrics, add_dataloader_idx=False)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--samples", type=int, default=4000)
    parser.add_argument("--output", default="runs")
    options = parser.parse_args()

    L.seed_everything(0)
    train_loader = DataLoader(ragged_text(options.samples), 8, shuffle=True)
    val_sets = ragged_text(101), ragged_text(51, step=2)
    val_loaders = [DataLoader(each, 8, sampler=EvalSampler(each)) for each in val_sets]
    trainer = L.Trainer(
        devices=options.devices,
        max_epochs=2,
        accumulate_grad_batches=2,
        logger=TensorBoardLogger(options.output, name="lightning_module"),
        callbacks=[
            GlobalMeanGradients(count_targets),
            StepReport("step_metrics", every=20),
            EpochReport(),
            IsolateValidation(),
            MetricCheckpoint(),
        ],
    )
    trainer.fit(LanguageModel(), train_loader, val_loaders)


if __name__ == "__main__":
    main()
