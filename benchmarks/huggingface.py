"""What `track` adds to a step of a real Hugging Face Trainer on GPT-2 small."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch

from benchmarks.measure import Overhead, Setting, Timing, require_value
from benchmarks.results import Table, Target

PLAIN, TRACKED = "Trainer", "with track"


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
    rounds: dict[str, list[float]] = {PLAIN: [], TRACKED: []}
    order = list(rounds)
    for _ in range(setting.size(8)):
        for name in order:
            rounds[name].append(_step_seconds(model, tokens, name == TRACKED, setting))
        order.reverse()
    added = Overhead.of([100 * (tracked / plain - 1) for plain, tracked in zip(*rounds.values(), strict=True)])
    columns = {"% added": added.median, "95% from": added.low, "to": added.high}
    yield Table(
        f"A Hugging Face step of GPT-2 small on {len(tokens)} tokens",
        {name: _timing(each) for name, each in rounds.items()},
        {heading: {TRACKED: each} for heading, each in columns.items()},
        [] if setting.on_gpu else [Target("the time added by track, in percent,", added.median, "under", 5)],
    )


def _timing(seconds: list[float]) -> Timing:
    median, low, high = np.percentile(seconds, [50, 25, 75]).tolist()
    return Timing(median, low, high, median)


def _step_seconds(model: torch.nn.Module, tokens: torch.Tensor, is_tracked: bool, setting: Setting) -> float:
    """The median step with its log, after one that makes the optimizer's state and checks the shift."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    from ddp_metrics.huggingface import track

    steps, logged_at = 1 + setting.size(3), []

    class Clock(TrainerCallback):
        def on_log(self, *args, **kwargs):
            logged_at.append(perf_counter())

    with TemporaryDirectory() as folder:
        schedule = {"per_device_train_batch_size": 1, "logging_steps": 1, "max_steps": steps}
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
        arguments = TrainingArguments(folder, use_cpu=not setting.on_gpu, **schedule, **quiet)
        samples = [{"input_ids": tokens, "labels": tokens}] * steps
        trainer = Trainer(model, arguments, train_dataset=samples, callbacks=[Clock()])
        trainer.remove_callback(PrinterCallback)
        if is_tracked:
            track(trainer)
        trainer.train()
    for logs in trainer.state.log_history[:steps] if is_tracked else []:
        require_value(TRACKED, logs["target_tokens"], len(tokens) - 1)
        # For GPT-2, the Trainer's divisor counts the first label too, which is never predicted.
        require_value(TRACKED, logs["token_loss"], logs["loss"], tolerance=1.01 / len(tokens))
    return float(np.median(np.diff(logged_at[:steps])))
