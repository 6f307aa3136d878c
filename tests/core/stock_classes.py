"""A catalogue of torchmetrics' classes that download nothing, with batches for each and its result on one process."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from random import Random

import pytest
import torch

# The seeds of each rank's batches, before and after a checkpoint. A batch's size depends on its seed.
BEFORE, AFTER = [[], [1, 2, 3], [4]], [[5], [], [6, 7]]


def binary(size):
    preds = torch.rand(size)
    return preds, (torch.rand(size) < preds).long()


def multiclass(size):
    preds = torch.randn(size, 3).softmax(1)
    return preds, preds.multinomial(1)[:, 0]


def multilabel(size):
    return binary((size, 3))


def positive(size):
    target = torch.rand(size) + 0.5
    return target + 0.4 * torch.rand(size), target


def three_outputs(size):
    return positive((size, 3))


def distributions(size):
    return torch.randn(2, size, 3).softmax(2).unbind()


def labels(size):
    preds, target = multiclass(size)
    return preds.argmax(1), target


def points(size):
    return torch.randn(size, 2), torch.arange(size) % 3


def values(size):
    return (torch.randn(size),)


def queries(size):
    return *binary(size), torch.randint(0, 5, (size,))


def tokens(size):
    return torch.randn(size, 4, 5), torch.randint(0, 5, (size, 4))


def sentences(size):
    choose = Random(size).choices
    target = [choose(["the", "cat", "sat", "on", "a", "mat"], k=7) for _ in range(size // 4)]
    preds = [words[:5] + choose(words, k=index % 3) for index, words in enumerate(target)]
    return [" ".join(words) for words in preds], [" ".join(words) for words in target]


def translations(size):
    preds, target = sentences(size)
    return preds, [[each] for each in target]


def images(size):
    return positive((size // 4, 3, 16, 16))


def image(size):
    return images(size)[:1]


def signals(size):
    return positive((size, 32))


@dataclass
class Stock:
    package: str
    name: str
    make_batch: Callable
    options: dict = field(default_factory=dict)

    @property
    def kind(self):
        return getattr(import_module(f"torchmetrics.{self.package}"), self.name)

    def batch(self, seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return self.make_batch(8 + 3 * seed)

    def feed(self, metric, seeds):
        for seed in seeds:
            metric.update(*self.batch(seed))
        return metric

    def on_one_process(self, *histories):
        seeds = [seed for history in histories for rank in history for seed in rank]
        expected = numbers(self.feed(self.kind(**self.options), seeds).compute())
        assert expected
        return pytest.approx(expected, rel=2e-4, abs=1e-6)


def numbers(result):
    """All the numbers of a result in one list, a dict's in the order of its keys."""
    if isinstance(result, Mapping):
        result = [result[key] for key in sorted(result)]
    if isinstance(result, (list, tuple)):
        return [number for part in result for number in numbers(part)]
    return torch.as_tensor(result).double().flatten().tolist()


def _family(package, make_batch, names, prefix="", variant="", **options):
    return {f"{prefix}{name}{variant}": Stock(package, prefix + name, make_batch, options) for name in names.split()}


_COUNTS = "Accuracy Precision Recall F1Score Specificity HammingDistance StatScores"
_MATRICES = "ConfusionMatrix JaccardIndex MatthewsCorrCoef"
_CURVES = "AUROC AveragePrecision ROC PrecisionRecallCurve"
_SCORES = f"{_COUNTS} {_MATRICES} {_CURVES}"

STOCK = {
    **_family("classification", binary, f"{_SCORES} CohenKappa HingeLoss CalibrationError", "Binary"),
    **_family("classification", binary, "AUROC ROC", "Binary", "-binned", thresholds=9),
    **_family("classification", multiclass, f"{_SCORES} CohenKappa CalibrationError", "Multiclass", num_classes=3),
    **_family(
        "classification", multilabel, f"{_SCORES} ExactMatch RankingLoss CoverageError", "Multilabel", num_labels=3
    ),
    **_family("classification", multilabel, "Accuracy", "Binary", "-samplewise", multidim_average="samplewise"),
    **_family(
        "regression",
        positive,
        "MeanSquaredError MeanAbsoluteError MeanSquaredLogError MeanAbsolutePercentageError LogCoshError R2Score "
        "SymmetricMeanAbsolutePercentageError WeightedMeanAbsolutePercentageError ExplainedVariance "
        "RelativeSquaredError TweedieDevianceScore SpearmanCorrCoef KendallRankCorrCoef PearsonCorrCoef "
        "ConcordanceCorrCoef",
    ),
    **_family("regression", positive, "MinkowskiDistance", p=3),
    **_family("regression", three_outputs, "R2Score ExplainedVariance", variant="-growing", multioutput="raw_values"),
    **_family("regression", three_outputs, "CosineSimilarity"),
    **_family("regression", distributions, "KLDivergence"),
    **_family(
        "text", sentences, "WordErrorRate CharErrorRate MatchErrorRate WordInfoLost WordInfoPreserved EditDistance"
    ),
    **_family("text", translations, "BLEUScore CHRFScore TranslationEditRate ExtendedEditDistance"),
    **_family("text", tokens, "Perplexity"),
    **_family("retrieval", queries, "MAP MRR NormalizedDCG Precision Recall HitRate FallOut RPrecision", "Retrieval"),
    **_family("aggregation", values, "SumMetric MeanMetric MaxMetric MinMetric CatMetric"),
    **_family("clustering", labels, "MutualInfoScore AdjustedRandScore VMeasureScore"),
    **_family("clustering", points, "CalinskiHarabaszScore DaviesBouldinScore"),
    **_family("nominal", labels, "CramersV TheilsU", num_classes=3),
    **_family("image", images, "PeakSignalNoiseRatio StructuralSimilarityIndexMeasure", data_range=2.0),
    **_family("image", images, "UniversalImageQualityIndex SpectralAngleMapper"),
    **_family("image", image, "TotalVariation"),
    **_family("audio", signals, "SignalNoiseRatio ScaleInvariantSignalNoiseRatio"),
}

# They reduce a tensor by None or by "mean", so that one rank cannot stand for several.
UNSAVABLE = {"PearsonCorrCoef", "ConcordanceCorrCoef", "PeakSignalNoiseRatio"}
