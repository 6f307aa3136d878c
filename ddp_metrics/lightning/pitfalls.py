"""Warnings about the ways in which most wrong dashboards begin."""

from collections.abc import Mapping, Sequence
from typing import Any

from ddp_metrics.core.exact_member import exact_member_of
from ddp_metrics.lightning.compat import Trainer, flat_loaders
from ddp_metrics.lightning.module_metrics import metrics_of
from ddp_metrics.training.padding import unmasked_repeats
from ddp_metrics.warn_once import WarnOnce


class Pitfalls:
    """Warns at most once about each key, metric and loader."""

    def __init__(self) -> None:
        self._warn_once = WarnOnce()

    def __setstate__(self, _: object) -> None:
        # Earlier releases pickled other attributes here. None of them matters to another run.
        self._warn_once = WarnOnce()

    def check_agreement(self, ranks: Sequence[Mapping[str, float]]) -> None:
        # Compare values as text, so that a NaN equals a NaN. A key that only one rank logs is meant to be local.
        differing = sorted(
            key
            for key in ranks[0]
            if key not in self._warn_once and len({repr(rank[key]) for rank in ranks if key in rank}) > 1
        )
        if differing:
            self._warn_once.about_all(
                differing,
                f"The ranks have different values for {', '.join(map(repr, differing))}, so what is logged is rank 0's "
                "alone. Put `ExactLogging` first among the module's bases. Without it, log a metric such as MeanLoss "
                "in place of a plain number, or pass `sync_dist=True`; and on step, use StepReport or "
                "`dist_sync_on_step=True`.",
            )

    def check_metrics(self, trainer: Trainer, loops: Sequence[set[tuple[int, int | None]]], reported: set[int]) -> None:
        """`loops` holds what each loop of this stage has logged, and `reported` what goes to a `StepReport`."""
        for path, metric in metrics_of(trainer.lightning_module).items():
            if (member := exact_member_of(metric)) is None or id(metric) in reported:
                continue
            uses = [
                loaders
                for loop in loops
                if (loaders := {index for logged_id, index in loop if logged_id == id(metric)})
            ]
            is_unreduced = member.has_shown_a_step and member.latest.value is None and metric.sync_on_compute
            if len(uses) > 1 or any(len(loaders - {None}) > 1 for loaders in uses):
                problem = "is logged for more than one loader, so their data is mixed. Give each its own `clone()`."
            elif not uses and is_unreduced:
                problem = (
                    "is called, but never logged or computed. What the call returns is one batch's value on one rank, "
                    "and logging that gives a mean of means. Pass the metric itself to `self.log`."
                )
            else:
                continue
            self._warn_once(("metric", path), f"The metric {path!r} {problem}")

    def check_padding(self, stage: str, loaders: Any, batches_run: Sequence[float]) -> None:
        for index, (loader, limit) in enumerate(zip(flat_loaders(loaders), batches_run, strict=False)):
            name = f"{stage} loader {index}"
            if ("loader", name) not in self._warn_once and (repeats := unmasked_repeats(loader, limit)):
                self._warn_once(
                    ("loader", name),
                    f"The sampler of {name} repeats {repeats} of its samples to even out the ranks, so its scores "
                    "depend on the number of ranks. Give it `sampler=EvalSampler(dataset)`, or with "
                    "torch's own sampler and batches, weigh each batch by `real_sample_mask(loader, batch_idx)`.",
                )
