"""A user's own classes. The fixtures name them, so they keep their names and this module."""

import torch

from ddp_metrics import ExactMetric, MeanLoss, MetricCollection, Perplexity, Total
from ddp_metrics.lightning import ExactLogging
from tests.support.trainers import Idle


class ScaledLoss(MeanLoss):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def compute(self):
        return super().compute() * self.factor


class EveryKindOfState(ExactMetric):
    def __init__(self):
        super().__init__()
        self.add_state("columns", torch.zeros(1), dist_reduce_fx="sum")
        self.add_state("rows", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("highest", torch.tensor(-torch.inf), dist_reduce_fx="max")
        self.add_state("firsts", [], dist_reduce_fx="cat")

    def update(self, row):
        self.columns = self.columns + row
        self.rows += 1
        self.highest = torch.maximum(self.highest, row.max())
        self.firsts.append(row[:1])

    def compute(self):
        means = self.columns / self.update_count
        return {"means": means, "rows": self.rows, "highest": self.highest, "firsts": torch.cat(list(self.firsts))}


class LogsEveryWay(ExactLogging, Idle):
    def __init__(self):
        super().__init__()
        self.logged, self.unlogged, self.local = MeanLoss(), Total(), Total(sync_on_compute=False)

    def observe(self, value):
        on_epoch = {"on_step": False, "on_epoch": True}
        self.log("mean", value, weight=2, **on_epoch)
        self.log("root", value, weight=2, transform=torch.sqrt, **on_epoch)
        for reduction in ("sum", "min", "max"):
            self.log(reduction, value, reduce_fx=reduction, **on_epoch)
        for metric in (self.logged, self.unlogged, self.local):
            metric.update(value)
        self.log("metric", self.logged, **on_epoch)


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
