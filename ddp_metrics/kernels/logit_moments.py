"""What a pass over the logits leaves for each token, and the statistics that follow from it."""

from collections.abc import Sequence
from math import e, inf, log2, nan
from typing import Final, NamedTuple

import torch
from torch import Tensor

from ddp_metrics.kernels.devices import widest_dtype
from ddp_metrics.kernels.reference import bad_label_pattern

LOG2_E: Final = log2(e)
STATISTICS: Final = ("losses", "entropy", "label_rank", "log_partition")

Columns = dict[str, Tensor]
"""Tensors in the target's shape, by name: some of the `STATISTICS` and the "mask", or some of the moments.

The moments, with ``d = logits - shift``, are:

- "shift": the largest logit, or one near enough to it. It is the largest if that is NaN or infinite;
- "total": the sum of ``exp(d)``;
- "weighted": the sum of ``exp(d) * d``;
- "beating": the number of classes that beat the label.
"""


class Labels(NamedTuple):
    """All that a pass needs to know of each token's label."""

    column: Tensor
    """The label's index in the row. Classes before that index win a tie with the label."""
    logit: Tensor
    is_scored: Tensor


def moments_for(wanted: Sequence[str]) -> list[str]:
    names = ["shift"]
    if any(name != "label_rank" for name in wanted):
        names.append("total")
    if "entropy" in wanted:
        names.append("weighted")
    if "label_rank" in wanted:
        names.append("beating")
    return names


def empty_columns(names: Sequence[str], target: Tensor) -> Columns:
    dtype = widest_dtype(target.device)
    return {name: target.new_empty(target.shape, dtype=torch.bool if name == "mask" else dtype) for name in names}


def mask_of(target: Tensor, ignore_index: int | None) -> Tensor:
    # Widen the labels first, or in 8 bits -100 would wrap around and match a real label.
    return torch.ones_like(target, dtype=torch.bool) if ignore_index is None else target.long() != ignore_index


def out_of_range(target: Tensor, vocabulary: int, ignore_index: int | None) -> Tensor:
    """Where a label is neither a class nor ignored. On the CPU, where looking costs no sync, that is an error."""
    labels = target.long()
    is_bad = mask_of(labels, ignore_index) & (labels.clamp(0, vocabulary - 1) != labels)
    if target.is_cpu and not torch.compiler.is_compiling() and is_bad.any():
        raise ValueError(
            f"`target` holds the label {labels[is_bad][0].item()}, which is neither in [0, {vocabulary}) nor "
            f"ignore_index={ignore_index}. Logits that are sharded over the vocabulary must be passed as a DTensor."
        )
    return is_bad


def merged(parts: Columns) -> Columns:
    """The moments of a vocabulary, from those of its parts along the first dimension."""
    shifts = parts["shift"]
    whole = {"shift": shifts.amax(0)}
    if "total" in parts:
        # A part that is empty or all -inf adds nothing. It is masked out, since -inf - -inf made its own sums NaN.
        is_empty, gaps = shifts == -inf, shifts - whole["shift"]
        scales = gaps.exp()
        whole["total"] = torch.where(is_empty, 0.0, scales * parts["total"]).sum(0)
        if "weighted" in parts:
            terms = scales * (parts["weighted"] + gaps * parts["total"])
            whole["weighted"] = torch.where(is_empty | (scales == 0), 0.0, terms).sum(0)
    if "beating" in parts:
        whole["beating"] = parts["beating"].sum(0)
    return whole


def statistics_from(
    moments: Columns, label_logit: Tensor, mask: Tensor, is_bad: Tensor, wanted: Sequence[str]
) -> Columns:
    """The `wanted` statistics and the mask. They are 0 where ignored, and a marked NaN where `is_bad`."""
    shift, found = moments["shift"], {}
    if "total" in moments:
        log_total = moments["total"].log()
        if "losses" in wanted:
            found["losses"] = (shift - label_logit) + log_total
        if "entropy" in wanted:
            found["entropy"] = (log_total - moments["weighted"] / moments["total"]).clamp(min=0.0)
        if "log_partition" in wanted:
            found["log_partition"] = torch.where(shift.isinf(), shift, shift + log_total)
    if "label_rank" in wanted:
        found["label_rank"] = torch.where(shift.isnan(), nan, moments["beating"])
    return {
        **{name: marked(torch.where(mask, statistic, 0.0), is_bad) for name, statistic in found.items()},
        "mask": mask,
    }


def marked(values: Tensor, is_bad: Tensor) -> Tensor:
    """`values` with the NaN that stands for a bad label, which `nonfinite="skip"` does not hide."""
    integers, bits = bad_label_pattern(values.dtype)
    return values.view(integers).masked_fill(is_bad, bits).view(values.dtype)
