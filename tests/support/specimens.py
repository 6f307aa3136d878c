"""One specimen of each public metric: how to build it, feed it, and work out its result in plain Python."""

from collections.abc import Callable
from dataclasses import dataclass
from math import exp, frexp, fsum, ldexp, log, nan, sqrt
from statistics import NormalDist, stdev

import torch
from lightning_utilities import apply_to_collection

import ddp_metrics as dm


def batch(seed):
    """Losses of 2 samples at 3 positions, and a mask that always keeps the first of each. Seed 0 masks all."""
    generator = torch.Generator().manual_seed(seed)
    losses = torch.rand(2, 3, generator=generator, dtype=torch.float64) * 4 + 0.1
    return losses, torch.arange(3) < torch.randint(1, 4, (2, 1), generator=generator) * (seed > 0)


def kept(seeds, sample=slice(None)):
    return [loss for losses, mask in map(batch, seeds) for loss in losses[sample][mask[sample]].tolist()]


def mean(values):
    return fsum(values) / len(values)


def everything(history):
    return [seed for rank in history for seed in rank]


def decayed_mean(history):
    pairs = [(0.5**age, loss) for rank in history for age, seed in enumerate(reversed(rank)) for loss in kept([seed])]
    return fsum(weight * loss for weight, loss in pairs) / fsum(weight for weight, _ in pairs)


def as_logits(losses, mask):
    """Two classes, of which the labelled one has the probability exp(-loss)."""
    return (torch.stack([-losses, (-(-losses).expm1()).log()], -1), torch.where(mask, 0, -100)), {}


def as_guesses(losses, mask):
    """Three classes, of which the labelled one is among the best two if its loss is under 2."""
    logits = torch.stack([torch.full_like(losses, 9), torch.full_like(losses, -2), -losses], -1)
    return (logits, torch.where(mask, 2, -100)), {}


def mean_entropy(history):
    chances = [exp(-loss) for loss in kept(everything(history))]
    return mean([-chance * log(chance) - (1 - chance) * log(1 - chance) for chance in chances])


def per_sample(history):
    return [mean(kept(everything(history), sample)) for sample in range(2)]


def standard_error(history):
    rows = [row for seed in everything(history) for sample in range(2) if (row := kept([seed], sample))]
    values = kept(everything(history))
    squares = fsum((fsum(row) - mean(values) * len(row)) ** 2 for row in rows)
    return sqrt(len(rows) / (len(rows) - 1) * squares) / len(values)


def interval(history):
    middle, margin = mean(kept(everything(history))), NormalDist().inv_cdf(0.975) * standard_error(history)
    return {"low": middle - margin, "mean": middle, "high": middle + margin}


def on_the_grid(number):
    """The nearest of the 50 numbers that `Quantiles` has in each power of two."""
    grid = [ldexp(each, frexp(number)[1] - 7) for each in (*range(64, 100), *range(100, 129, 2))]
    return min(grid, key=lambda each: abs(each - number))


def quantiles(history):
    ordered = sorted(kept(everything(history)))
    return {f"p{percent}": on_the_grid(ordered[(percent * len(ordered) - 1) // 100]) for percent in (50, 90, 99)}


def rank_spread(history):
    means = {rank: mean(values) for rank, seeds in enumerate(history) if (values := kept(seeds))}
    low, high = min(means, key=means.get), max(means, key=means.get)
    return {"low": means[low], "high": means[high], "low_rank": float(low), "high_rank": float(high)}


@dataclass
class Specimen:
    build: Callable
    expected: Callable
    """From each rank's list of batch seeds."""
    arguments: Callable = lambda losses, mask: ((losses, mask), {})
    collectives: int = 1
    keeps_ranks_apart: bool = False
    """Such a metric is saved as empty, and counts a merged state as this rank's."""

    def kept_by_saving(self, seeds):
        return [] if self.keeps_ranks_apart else seeds

    def merged(self, history):
        return [everything(history)] if self.keeps_ranks_apart else history

    def inputs(self, seed, device="cpu"):
        return self.arguments(*(each.to(device) for each in batch(seed)))

    def feed(self, metric, seeds):
        for seed in seeds:
            args, kwargs = self.inputs(seed)
            metric.update(*args, **kwargs)
        return metric

    def feed_nans(self, metric):
        """One update in which all 6 losses are NaN. To a metric that skips them, it is a batch of seed 0."""
        args, kwargs = self.arguments(torch.full((2, 3), nan, dtype=torch.float64), torch.ones(2, 3, dtype=torch.bool))
        metric.update(*args, **kwargs)
        return metric


SPECIMENS = {
    "MeanLoss": Specimen(dm.MeanLoss, lambda history: mean(kept(everything(history)))),
    "Perplexity": Specimen(dm.Perplexity, lambda history: exp(mean(kept(everything(history))))),
    "LastValue": Specimen(dm.LastValue, lambda history: mean(kept(everything(rank[-1:] for rank in history)))),
    "LogitsPerplexity": Specimen(dm.LogitsPerplexity, lambda history: exp(mean(kept(everything(history)))), as_logits),
    "TokenLoss": Specimen(dm.TokenLoss, lambda history: mean(kept(everything(history))), as_logits),
    "TokenAccuracy": Specimen(
        lambda **options: dm.TokenAccuracy(2, **options),
        lambda history: mean([loss < 2 for loss in kept(everything(history))]),
        as_guesses,
    ),
    "TokenEntropy": Specimen(dm.TokenEntropy, mean_entropy, as_logits),
    "BitsPerByte": Specimen(
        dm.BitsPerByte,
        lambda history: mean(kept(everything(history))) / (4 * log(2)),
        lambda losses, mask: ((losses, mask), {"num_bytes": torch.full_like(losses, 4)}),
    ),
    "WindowedMean": Specimen(
        lambda **options: dm.WindowedMean(2, **options),
        lambda history: mean(kept(everything(rank[-2:] for rank in history))),
    ),
    "MovingAverage": Specimen(lambda **options: dm.MovingAverage(0.5, **options), decayed_mean),
    "GroupedMean": Specimen(
        lambda **options: dm.GroupedMean(["first", "second"], **options),
        lambda history: dict(zip(["first", "second"], per_sample(history), strict=True)),
        lambda losses, mask: ((losses, mask), {"group": torch.arange(2, device=losses.device)[:, None]}),
    ),
    "KeyedMean": Specimen(
        dm.KeyedMean,
        lambda history: {"once": mean(kept(everything(history))), "twice": 2 * mean(kept(everything(history)))},
        lambda losses, mask: (({"twice": 2 * losses, "once": losses}, mask), {}),
    ),
    "Total": Specimen(dm.Total, lambda history: fsum(kept(everything(history)))),
    "Maximum": Specimen(dm.Maximum, lambda history: max(kept(everything(history))), collectives=2),
    "Minimum": Specimen(dm.Minimum, lambda history: min(kept(everything(history))), collectives=2),
    "StandardDeviation": Specimen(dm.StandardDeviation, lambda history: stdev(kept(everything(history)))),
    "StandardError": Specimen(dm.StandardError, standard_error),
    "ConfidenceInterval": Specimen(dm.ConfidenceInterval, interval),
    "Quantiles": Specimen(dm.Quantiles, quantiles),
    "RankSpread": Specimen(dm.RankSpread, rank_spread, keeps_ranks_apart=True),
}
RESUMABLE = [kind for kind, each in SPECIMENS.items() if not each.keeps_ranks_apart]

TAKE_LOGITS = ("LogitsPerplexity", "TokenAccuracy", "TokenEntropy", "TokenLoss")


class WatchedInputs:
    """A specimen's arguments, in which each float tensor is itself a model's weight, and not a result of one.

    A `Parameter` is a subclass, and so may take another path than a plain tensor.
    """

    def __init__(self, kind, as_parameters):
        self._as_parameters, self._before = as_parameters, []
        self.args, self.kwargs = apply_to_collection(SPECIMENS[kind].inputs(1), torch.Tensor, self._watch)

    def _watch(self, tensor):
        given = tensor.clone()
        if given.is_floating_point():
            given = torch.nn.Parameter(given) if self._as_parameters else given.requires_grad_()
        self._before.append((given, self._traits(given)))
        return given

    @staticmethod
    def _traits(tensor):
        # The values too, since a write through `.data` or a raw pointer leaves the version alone.
        return tensor.tolist(), tensor._version, tensor.requires_grad, tensor.grad is None

    def touched(self):
        return [(before, now) for given, before in self._before if (now := self._traits(given)) != before]


def floats(result):
    return {key: floats(each) for key, each in result.items()} if isinstance(result, dict) else result.tolist()
