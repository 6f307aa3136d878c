"""Metrics as users write them."""

import torch
from torchmetrics.utilities import dim_zero_cat

from ddp_metrics import ExactMetric


class Mean(ExactMetric):
    full_state_update = False

    def __init__(self, **options):
        super().__init__(**options)
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, value, weight=1.0):
        self.total += (value * weight).sum()
        self.count += (torch.ones_like(value) * weight).sum()

    def compute(self):
        return self.total / self.count


class WordErrorRate(ExactMetric):
    def __init__(self, **options):
        super().__init__(**options)
        self.add_state("errors", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("words", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, errors, words):
        self.errors += errors
        self.words += words

    def compute(self):
        return self.errors / self.words


class OneState(ExactMetric):
    """Its result is its state, itself."""

    def __init__(self, default=0.0, reduction="sum", **options):
        super().__init__(**options)
        self.add_state("held", torch.tensor(default), dist_reduce_fx=reduction)

    def update(self, value):
        raise NotImplementedError

    def compute(self):
        return self.held


class InPlace(OneState):
    def update(self, value):
        self.held += value


class Reassigned(OneState):
    def update(self, value):
        self.held = self.held + value


class Indexed(OneState):
    def __init__(self, default=0.0, **options):
        super().__init__([default] * 2, **options)

    def update(self, value):
        self.held[1] += value

    def compute(self):
        return self.held[1]


ASSIGNMENTS = [InPlace, Reassigned, Indexed]


class Range(ExactMetric):
    def __init__(self, lowest=-torch.inf, highest=torch.inf, **options):
        super().__init__(**options)
        self.add_state("high", torch.tensor(lowest), dist_reduce_fx="max")
        self.add_state("low", torch.tensor(highest), dist_reduce_fx="min")

    def update(self, value):
        self.high, self.low = self.high.maximum(value), self.low.minimum(value)

    def compute(self):
        return {"high": self.high, "low": self.low}


class Products(ExactMetric):
    """The sum of the products of two lists' items, which is wrong unless the lists stay in step."""

    def __init__(self, reduction="cat", **options):
        super().__init__(**options)
        self.add_state("left", [], dist_reduce_fx=reduction)
        self.add_state("right", [], dist_reduce_fx=reduction)

    def update(self, left, right):
        self.left.append(left)
        self.right.append(right)

    def compute(self):
        return (dim_zero_cat(self.left) * dim_zero_cat(self.right)).sum() if len(self.left) else torch.tensor(0.0)
