"""The time that `track` spends in a step of a real Hugging Face Trainer on GPT-2 small."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from time import perf_counter
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.measure import Setting, Timing, require_value
from benchmarks.results import Table, Target

STEP, OURS = "a whole step with its log", "in the hooks of track"


def run(setting: Setting) -> Iterator[Table]:
    if not (find_spec("transformers") and find_spec("accelerate")):
        print("\nThe `huggingface` extra is not installed, and is skipped.")
        return
    if "RANK" in os.environ:
        print("\nUnder torchrun a Trainer would wait for the other ranks, so Hugging Face is skipped.")
        return
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1) if setting.tiny else GPT2Config())
    tokens = torch.randint(model.config.vocab_size, (256,))
    steps, ours = np.diff(_clock_at_each_log(model, tokens, setting), axis=0).T
    target = Target("the share of its hooks in a step, in percent,", 100 * float(np.median(ours / steps)), "under", 3)
    title = f"A Hugging Face step of GPT-2 small on {len(tokens)} tokens"
    yield Table(title, {STEP: _timing(steps), OURS: _timing(ours)}, targets=[] if setting.on_gpu else [target])


def _timing(seconds: np.ndarray) -> Timing:
    median, low, high = np.percentile(seconds, [50, 25, 75]).tolist()
    return Timing(median, low, high, median)


def _clock_at_each_log(model: torch.nn.Module, tokens: torch.Tensor, setting: Setting) -> list[tuple[float, float]]:
    """The time, and how much has been spent in our code so far. The first step, with its checks, is left out."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    from ddp_metrics.huggingface import track
    from ddp_metrics.huggingface.run import TrackedRun
    from ddp_metrics.huggingface.step import WatchedStep

    steps, readings, ours = 1 + setting.size(7), [], [0.0]

    class Clock(TrainerCallback):
        def on_log(self, *args, **kwargs):
            readings.append((perf_counter(), ours[0]))

    def timed(function, sign: int = 1):
        def wrapper(*args, **kwargs):
            start = perf_counter()
            result = function(*args, **kwargs)
            ours[0] += sign * (perf_counter() - start)
            return result

        return wrapper

    with TemporaryDirectory() as folder, ExitStack() as timers:
        schedule = {"per_device_train_batch_size": 1, "logging_steps": 1, "max_steps": steps}
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        arguments = TrainingArguments(folder, use_cpu=not setting.on_gpu, **schedule, **quiet)
        samples = [{"input_ids": tokens, "labels": tokens}] * steps
        trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[Clock()])
        trainer.remove_callback(PrinterCallback)
        # Our step holds the Trainer's, which is taken out again. That in turn holds our forward hooks.
        trainer.training_step = timed(trainer.training_step, sign=-1)
        parts = {TrackedRun: ("training_step", "interval_ends"), WatchedStep: ("_before_forward", "_after_forward")}
        for kind, name in ((kind, name) for kind, names in parts.items() for name in names):
            timers.enter_context(patch.object(kind, name, timed(getattr(kind, name))))
        track(trainer)
        trainer.train()
    for logs in trainer.state.log_history[:steps]:
        require_value("track", logs["target_tokens"], len(tokens) - 1)
        # For GPT-2, the Trainer's divisor counts the first label too, which is never predicted.
        require_value("track", logs["token_loss"], logs["loss"], tolerance=1.01 / len(tokens))
    return readings[:steps]
