"""A user's own classes. The files in fixtures/version_1/pickles name them, so they keep their names and this module."""

import torch

from ddp_metrics import MeanLoss, MetricCollection, Perplexity, Total
from tests.support.trainers import Idle


class ScaledLoss(MeanLoss):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def compute(self):
        return super().compute() * self.factor


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 1)
        self.loss = MeanLoss()
        self.metrics = MetricCollection({"loss": self.loss, "perplexity": Perplexity()}, prefix="train/")

    def forward(self, features):
        output = self.linear(features)
        self.metrics.update(output)
        return output


class TakesAMetric(Idle):
    """Each step lowers the weight by 0.1."""

    def __init__(self, metric):
        super().__init__()
        self.save_hyperparameters()
        self.metric, self.whole_run = metric, Total()

    def training_step(self, batch, batch_idx):
        self.metric.update(batch)
        self.whole_run.update(batch)
        return self.weight * 1
