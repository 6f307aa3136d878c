"""A LightningModule whose plain `self.log` is exact on any number of devices, with the validation loss by domain.

python examples/lightning_module.py --devices 2
"""

import argparse

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import nn
from torch.utils.data import DataLoader

from ddp_metrics import GroupedMean, token_losses
from ddp_metrics.lightning import EpochReport, ExactLogging, GlobalMeanGradients

VOCABULARY, IGNORED = 32, -100
DOMAINS = {"ones": 1, "twos": 2}


def ragged_text(samples, domain):
    """Stands in for your data: rows that count upward, with labels that are padded from a random length on."""
    tokens = (torch.randint(VOCABULARY, (samples, 1)) + DOMAINS[domain] * torch.arange(17)) % VOCABULARY
    labels = tokens[:, 1:].masked_fill(torch.arange(16) > torch.randint(16, (samples, 1)), IGNORED)
    return [(*sample, domain) for sample in zip(tokens[:, :-1], labels, strict=True)]


def count_targets(batch):
    return (batch[1] != IGNORED).sum()


class LanguageModel(ExactLogging, L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Dropout(0.1), nn.Linear(16, VOCABULARY))
        self.by_domain = GroupedMean(list(DOMAINS))

    def training_step(self, batch):
        inputs, labels, _ = batch
        loss = nn.functional.cross_entropy(self.network(inputs).transpose(1, 2), labels)
        # The loss is a mean over tokens, so it needs their number as its weight.
        self.log("train/loss", loss, weight=count_targets(batch), on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch):
        inputs, labels, domains = batch
        losses, mask = token_losses(self.network(inputs), labels)
        self.log("val/loss", losses, weight=mask)
        self.log("val/perplexity", losses, weight=mask, transform=torch.exp)
        self.by_domain.update(losses, mask, group=domains)
        self.log("val/by_domain", self.by_domain)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--samples", type=int, default=4000)
    parser.add_argument("--output", default="runs")
    options = parser.parse_args()

    L.seed_everything(0)
    train_loader = DataLoader(ragged_text(options.samples, "ones"), 8, shuffle=True)
    val_loader = DataLoader(ragged_text(100, "ones") + ragged_text(51, "twos"), 8)
    trainer = L.Trainer(
        devices=options.devices,
        max_epochs=2,
        accumulate_grad_batches=2,
        log_every_n_steps=2,
        logger=TensorBoardLogger(options.output, name="lightning_module"),
        # Logging needs neither. The first weighs each token alike in the gradients, and the second prints each epoch.
        callbacks=[GlobalMeanGradients(count_targets), EpochReport()],
    )
    trainer.fit(LanguageModel(), train_loader, val_loader)


if __name__ == "__main__":
    main()
