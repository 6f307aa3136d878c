"""`tracker.log`, the Trainer's own keys, and what `track` refuses."""

import pickle
from copy import deepcopy
from statistics import fmean

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers import DataCollatorWithFlattening, Trainer, TrainerCallback

from ddp_metrics.huggingface import track
from tests.huggingface.setups import (
    IGNORED,
    close_to,
    llama,
    ours,
    padded,
    right_values,
    text,
    trainer_for,
    training_logs,
    warns,
)


class Logging(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        track(self).log("label", inputs["labels"], inputs["labels"] != IGNORED)
        if "attention_mask" in inputs:
            track(self).log("length", inputs["attention_mask"].sum(1))
        if self.args.process_index == self.args.world_size - 1 and model.training:
            track(self).log("last_rank_only", self.state.global_step, 3)
        return super().compute_loss(model, inputs, *args, **kwargs)


def mean_label(samples, first=0):
    return close_to(fmean(label for each in samples for label in each["labels"][first:]))


def mean_length(samples):
    return close_to(fmean(len(each["labels"]) for each in samples))


def check_own_values(folder):
    trainer = trainer_for(llama(), folder, text(16), text(5, 1), kind=Logging)
    assert track(trainer) is track(trainer)
    with warns():
        trainer.train()
        metrics = trainer.evaluate()
    found = [(each["label"], each["length"], each["last_rank_only"]) for each in training_logs(trainer)]
    steps = [text(16)[:8], text(16)[8:]]
    assert found == [(mean_label(samples), mean_length(samples), step) for step, samples in enumerate(steps)]
    assert (metrics["eval_label"], metrics["eval_length"]) == (mean_label(text(5, 1)), mean_length(text(5, 1)))
    assert "eval_last_rank_only" not in metrics

    trainer.data_collator = DataCollatorWithFlattening()
    with warns():
        assert trainer.evaluate()["eval_label"] == mean_label(text(5, 1), first=1)


def test_own_values_join_the_logs_without_the_repeats(everywhere):
    everywhere(check_own_values)


class LoggingAMean(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        track(self).log("length", inputs["attention_mask"].sum(1).double().mean(), len(inputs["labels"]))
        return super().compute_loss(model, inputs, *args, **kwargs)


def check_own_mean(folder):
    trainer = trainer_for(llama(), folder, kind=LoggingAMean)
    track(trainer)
    with warns():
        assert trainer.evaluate(text(6))["eval_length"] == mean_length(text(6))
    with warns("'length' is not exact"):
        trainer.evaluate(text(5))


def test_a_batch_mean_warns_only_over_a_partly_repeated_batch(run_on):
    run_on(2, check_own_mean)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_does_not_log_twice(tmp_path, reentrant):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    trainer = trainer_for(llama(), tmp_path, text(8), **options)
    tracker, calls = track(trainer), []

    def log_the_call(module, inputs):
        tracker.log("call", len(calls))
        calls.append(module)

    trainer.model.model.layers[0].mlp.register_forward_pre_hook(log_the_call)
    trainer.train()
    # Calls 1 and 3 are the recomputations.
    assert (len(calls), training_logs(trainer)[0]["call"]) == (4, (0 + 2) / 2)


def test_a_model_that_holds_the_tracker_can_be_copied_and_pickled(tmp_path):
    trainer = trainer_for(llama(), tmp_path, text(8))
    trainer.model.tracker = track(trainer)
    trainer.train()
    for model in (deepcopy(trainer.model), pickle.loads(pickle.dumps(trainer.model))):
        with warns("a copy with no Trainer"):
            model.tracker.log("aux", 1.0)


class Preferring(Trainer):
    """Like DPO, it makes labels of its own."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        track(self).log("margin", 0.25)
        return model(**inputs, labels=inputs["input_ids"]).loss


def test_another_kind_of_step_has_only_own_values_and_one_warning(tmp_path):
    trainer = trainer_for(llama(), tmp_path, [{"input_ids": [3, 4, 5]}] * 16, kind=Preferring)
    track(trainer)
    with warns("no `labels`"):
        trainer.train()
    assert [(ours(each), each["margin"]) for each in training_logs(trainer)] == [({}, 0.25)] * 2


class OwnPerplexity(Trainer):
    def log(self, logs, *args, **kwargs):
        logs["perplexity"] = -1.0
        super().log(logs, *args, **kwargs)


def test_the_trainers_own_keys_win_with_one_warning_each(tmp_path):
    parts = {"compute_metrics": lambda prediction: {"token_accuracy": -2.0}}
    trainer = trainer_for(llama(), tmp_path, text(16), text(5), kind=OwnPerplexity, parts=parts)
    track(trainer)
    with warns("'perplexity' of its own", "'eval_token_accuracy' of its own"):
        trainer.train()
        assert [trainer.evaluate()["eval_token_accuracy"] for _ in range(2)] == [-2, -2]
    assert ours(training_logs(trainer)[0]) == close_to(right_values(llama(), text(8)) | {"perplexity": -1})


class LoggingOnOneRank(Trainer):
    def compute_loss(self, *args, **kwargs):
        if self.is_world_process_zero():
            self.log({"loss": 0.0, "is_stray": True})
        return super().compute_loss(*args, **kwargs)


def check_stray_logs(folder):
    trainer = trainer_for(llama(), folder, text(16), kind=LoggingOnOneRank, logging_steps=2)
    track(trainer)
    trainer.train()
    strays = [{}] * 4 if dist.get_rank() == 0 else []
    assert [ours(each) for each in training_logs(trainer)] == [*strays, close_to(right_values(llama(), text(16)))]


def test_a_log_on_one_rank_neither_hangs_nor_ends_the_interval(run_on):
    run_on(2, check_stray_logs)


def test_integrations_get_the_values_and_a_stray_prediction_does_not_count(tmp_path):
    seen = []

    class Integration(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.append(ours(logs))

        def on_step_end(self, args, state, control, model, **kwargs):
            trainer.prediction_step(model, padded(text(2, 5)), prediction_loss_only=True)

    trainer = trainer_for(llama(), tmp_path, text(8), parts={"callbacks": [Integration()]})
    track(trainer)
    trainer.train()
    assert seen == [close_to(right_values(llama(), text(8))), {}]


def test_a_failed_evaluation_leaves_nothing_behind(tmp_path):
    trainer = trainer_for(llama(), tmp_path)
    track(trainer)
    with pytest.raises(IndexError):
        trainer.evaluate([*text(2), {"input_ids": [99], "labels": [99]}])
    assert ours(trainer.evaluate(text(3, 1))) == close_to(right_values(llama(), text(3, 1), prefix="eval_"))


@pytest.mark.parametrize("call", ["train", "evaluate"])
def test_a_first_call_inside_a_step_is_refused(tmp_path, call):
    trainer = trainer_for(llama(), tmp_path, text(8), text(3), kind=Logging)
    with pytest.raises(RuntimeError, match="first called inside a step"):
        getattr(trainer, call)()


def test_bad_arguments(tmp_path):
    trainer = trainer_for(llama(), tmp_path)
    with pytest.raises(TypeError, match=r"a built transformers\.Trainer"):
        track(Trainer)
    with pytest.raises(TypeError, match="`shift` must be True, False or None"):
        track(trainer, shift=1)
    with pytest.raises(TypeError, match="`name` must be a string"):
        track(trainer).log(1, 1.0)
    with pytest.raises(ValueError, match="logs 'perplexity' itself"):
        track(trainer).log("perplexity", 1.0)
    with pytest.raises(ValueError, match="`weight` is a scalar"):
        track(trainer).log("aux", torch.ones(3), 3)


@pytest.mark.parametrize(
    ("name", "replacement"), [("_maybe_log_save_evaluate", None), ("training_step", lambda self, batch, model: None)]
)
def test_a_transformers_whose_internals_have_moved_gets_one_error(tmp_path, monkeypatch, name, replacement):
    trainer = trainer_for(llama(), tmp_path)
    monkeypatch.setattr(Trainer, name, replacement)
    with pytest.raises(RuntimeError, match=f"`Trainer.{name}`, which transformers {transformers.__version__}"):
        track(trainer)
    assert ours(trainer.evaluate(text(2))) == {}
