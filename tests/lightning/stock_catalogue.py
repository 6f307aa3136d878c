"""Every class of torchmetrics that can be built without a download, with a way to build it and data for it."""

from functools import partial
from importlib import import_module

import torch
import torchmetrics
from torchmetrics import wrappers

from tests.core.stock_classes import (
    STOCK,
    Stock,
    _family,
    binary,
    distributions,
    images,
    labels,
    multiclass,
    multilabel,
    points,
    positive,
    queries,
    sentences,
    signals,
    three_outputs,
    translations,
    values,
)

PACKAGES = (
    *("aggregation", "audio", "classification", "clustering", "detection", "image", "multimodal", "nominal"),
    *("regression", "retrieval", "segmentation", "shape", "text", "wrappers"),
)
NEED_A_DOWNLOAD = {
    *("BERTScore", "InfoLM", "CLIPScore", "CLIPImageQualityAssessment", "DeepImageStructureAndTextureSimilarity"),
    *("ARNIQA", "LearnedPerceptualImagePatchSimilarity", "PerceptualPathLength"),
}
ABSTRACT = {"Metric", "BaseAggregator", "MetricInputTransformer"}


def boxes(size):
    def image(count):
        corners = torch.rand(count, 2) * 4
        return {"boxes": torch.cat([corners, corners + 20], 1), "labels": torch.arange(count) % 2}

    preds = [{**image(1 + index % 3), "scores": torch.rand(1 + index % 3)} for index in range(size)]
    return preds, [image(1 + index % 2) for index in range(size)]


def masks(size):
    def with_masks(image):
        return {**image, "masks": torch.rand(len(image["labels"]), 6, 6) < 0.9}

    return [list(map(with_masks, side)) for side in boxes(size)]


def panoptic(size):
    target = torch.randint(0, 2, (size, 4, 4, 2))
    return torch.where(torch.rand(size, 4, 4, 1) < 0.8, target, 0), target


def segments(size):
    return torch.nn.functional.one_hot(torch.randint(0, 3, (2, size, 6, 6)), 3).movedim(-1, 2).unbind()


def sharpened(size):
    preds, low = torch.rand(size, 3, 32, 32), torch.rand(size, 3, 16, 16)
    return preds, {"ms": low, "pan": torch.rand_like(preds), "pan_lr": torch.rand_like(low)}


def answers(size):
    preds = [{"prediction_text": f"a {index % 3}", "id": str(index)} for index in range(size)]
    return preds, [{"answers": {"answer_start": [0], "text": ["a 1"]}, "id": str(index)} for index in range(size)]


def in_groups(size):
    return *binary(size), torch.arange(size) // 2 % 2


def shaped(*shape):
    return lambda size: positive((size, *shape))


def _for_each_task(names, **options):
    return {
        **_family("classification", binary, names, "Binary", **options),
        **_family("classification", multiclass, names, "Multiclass", num_classes=3, **options),
        **_family("classification", multilabel, names, "Multilabel", num_labels=3, **options),
    }


def _wrapper(name, make_batch, **options):
    return {name: Stock("wrappers", name, make_batch, options)}


class Features(torch.nn.Module):
    def forward(self, images):
        return images.flatten(1)[:, :3]


_BOXES = " ".join(f"{kind}IntersectionOverUnion" for kind in ("", "Complete", "Distance", "Generalized"))
_ERROR = torchmetrics.MeanSquaredError

CATALOGUE = {
    **STOCK,
    **_family("aggregation", values, "RunningMean RunningSum"),
    **_family("audio", signals, "ScaleInvariantSignalDistortionRatio"),
    **_family("audio", signals, "SignalDistortionRatio", filter_length=4),
    **_family("audio", shaped(2, 16), "SourceAggregatedSignalDistortionRatio"),
    **_family("audio", shaped(4, 4, 2), "ComplexScaleInvariantSignalNoiseRatio"),
    **_family(
        "audio",
        shaped(2, 16),
        "PermutationInvariantTraining",
        metric_func=torchmetrics.functional.audio.signal_noise_ratio,
    ),
    **_for_each_task("EER LogAUC NegativePredictiveValue"),
    **_for_each_task("FBetaScore", beta=2.0),
    **_for_each_task("PrecisionAtFixedRecall", min_recall=0.5),
    **_for_each_task("RecallAtFixedPrecision", min_precision=0.5),
    **_for_each_task("SensitivityAtSpecificity", min_specificity=0.5),
    **_for_each_task("SpecificityAtSensitivity", min_sensitivity=0.5),
    **_family("classification", multiclass, "ExactMatch HingeLoss", "Multiclass", num_classes=3),
    **_family("classification", multilabel, "RankingAveragePrecision", "Multilabel", num_labels=3),
    **_family("classification", in_groups, "Fairness GroupStatRates", "Binary", num_groups=2),
    **_family(
        "clustering",
        labels,
        "AdjustedMutualInfoScore FowlkesMallowsIndex CompletenessScore HomogeneityScore NormalizedMutualInfoScore "
        "RandScore",
    ),
    **_family("clustering", labels, "ClusterAccuracy", num_classes=3),
    **_family("clustering", points, "DunnIndex"),
    **_family("detection", panoptic, "PanopticQuality ModifiedPanopticQuality", things={0}, stuffs={1}),
    **_family("detection", boxes, f"MeanAveragePrecision {_BOXES}"),
    **_family("detection", masks, "MeanAveragePrecision", variant="-masks", iou_type="segm"),
    **_family(
        "image",
        images,
        "SpectralDistortionIndex ErrorRelativeGlobalDimensionlessSynthesis RelativeAverageSpectralError "
        "RootMeanSquaredErrorUsingSlidingWindow SpatialCorrelationCoefficient",
    ),
    **_family("image", sharpened, "SpatialDistortionIndex QualityWithNoReference"),
    **_family("image", shaped(1, 16, 16), "PeakSignalNoiseRatioWithBlockedEffect", data_range=2.0),
    **_family("image", shaped(1, 41, 41), "VisualInformationFidelity"),
    **_family(
        "image",
        shaped(1, 16, 16),
        "MultiScaleStructuralSimilarityIndexMeasure",
        betas=(0.5, 0.5),
        sigma=0.5,
        kernel_size=3,
        data_range=2.0,
    ),
    **_family("image", images, "MemorizationInformedFrechetInceptionDistance", feature=Features()),
    **_family("multimodal", shaped(4, 3), "LipVertexError", mouth_map=[0, 2]),
    **_family("nominal", labels, "PearsonsContingencyCoefficient TschuprowsT", num_classes=3),
    **_family("nominal", lambda size: (torch.randint(1, 9, (size, 3)),), "FleissKappa"),
    **_family("regression", lambda size: (torch.rand(size, 4), torch.rand(size)), "ContinuousRankedProbabilityScore"),
    **_family("regression", positive, "CriticalSuccessIndex", threshold=1.0),
    **_family("regression", positive, "NormalizedRootMeanSquaredError"),
    **_family("regression", distributions, "JensenShannonDivergence"),
    **_family("retrieval", queries, "AUROC PrecisionRecallCurve RecallAtFixedPrecision", "Retrieval"),
    **_family("segmentation", segments, "DiceScore GeneralizedDiceScore HausdorffDistance MeanIoU", num_classes=3),
    **_family("shape", shaped(4, 2), "ProcrustesDisparity"),
    **_family("text", sentences, "ROUGEScore", rouge_keys=("rouge1", "rougeL")),
    **_family("text", translations, "SacreBLEUScore"),
    **_family("text", answers, "SQuAD"),
    **_wrapper("BootStrapper", positive, base_metric=_ERROR(), num_bootstraps=2),
    **_wrapper("ClasswiseWrapper", multiclass, metric=torchmetrics.Recall("multiclass", num_classes=3, average=None)),
    **_wrapper("MinMaxMetric", positive, base_metric=_ERROR()),
    **_wrapper("MultioutputWrapper", three_outputs, base_metric=torchmetrics.SpearmanCorrCoef(), num_outputs=3),
    **_wrapper("MultitaskWrapper", lambda size: [{"a": side} for side in positive(size)], task_metrics={"a": _ERROR()}),
    **_wrapper("Running", positive, base_metric=_ERROR(), window=9),
    **_wrapper("BinaryTargetTransformer", queries, wrapped_metric=torchmetrics.retrieval.RetrievalMRR()),
    **_wrapper("LambdaInputTransformer", positive, wrapped_metric=_ERROR(), transform_pred=partial(torch.mul, other=2)),
}


def uncatalogued():
    """The classes of the installed torchmetrics that are missing here. A task wrapper only picks another class."""
    known = {stock.name for stock in CATALOGUE.values()} | NEED_A_DOWNLOAD | ABSTRACT
    return {
        name
        for package in PACKAGES
        for name, kind in vars(import_module(f"torchmetrics.{package}")).items()
        if torchmetrics.Metric in getattr(kind, "__mro__", ()) and name not in known
        if not issubclass(kind, torchmetrics.classification.base._ClassificationTaskWrapper)
    } - {wrappers.MetricTracker.__name__}
