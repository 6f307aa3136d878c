"""An evaluation counts every sample once, or says why it cannot."""

import warnings

import pytest
from transformers import DataCollatorWithFlattening, EarlyStoppingCallback, TrainerCallback
from transformers.hyperparameter_search import ALL_HYPERPARAMETER_SEARCH_BACKENDS
from transformers.trainer_utils import HPSearchBackend

from ddp_metrics.huggingface import track
from tests.huggingface.setups import (
    IS_VERSION_4,
    OTHER_LOSS,
    LossOnly,
    Stream,
    close_to,
    llama,
    ours,
    right_values,
    text,
    trainer_for,
    warns,
)

SPLIT = {"accelerator_config": {"split_batches": True}, "per_device_eval_batch_size": 6}
SHARDED = {"accelerator_config": {"dispatch_batches": False}}

# What holds the samples, and the Trainer's options.
LOADERS = {
    "list": (list, {}),
    "stream": (Stream, {}),
    "split list": (list, SPLIT),
    "split stream": (Stream, SPLIT),
    "dispatched list": (list, {"accelerator_config": {"dispatch_batches": True}}),
    "sharded stream": (Stream, SHARDED),
    "one-shot sharded stream": (lambda samples: Stream(iter(samples)), SHARDED),
    "grouped by length": (list, {"train_sampling_strategy": "group_by_length"}),
    "padding-free": (list, {"parts": {"data_collator": DataCollatorWithFlattening()}, "per_device_eval_batch_size": 3}),
}


def check_every_size(folder, name):
    holder, options = LOADERS[name]
    trainer = trainer_for(llama(use_cache=False), folder, **options)
    track(trainer)
    for size in range(1, 9):
        expected = right_values(trainer.model, text(size), prefix="eval_")
        with warns():
            assert ours(trainer.evaluate(holder(text(size)))) == close_to(expected)


@pytest.mark.parametrize("name", LOADERS)
def test_sets_of_every_size(everywhere, name):
    everywhere(check_every_size, name)


def check_several_sets(folder):
    sets = {"news": text(5, 1), "code": text(3, 2)}
    trainer = trainer_for(llama(), folder, text(16), sets, eval_strategy="steps", eval_steps=1, logging_steps=2)
    track(trainer)
    with warns():
        trainer.train()
        predicted = trainer.predict(text(7, 3)).metrics
        unlabelled = trainer.predict([{"input_ids": [3, 4]}]).metrics
    news, code = (right_values(trainer.model, each, prefix=f"eval_{name}_") for name, each in sets.items())
    # The evaluations in its middle are no part of the training interval.
    expected = [news, code, right_values(trainer.model, text(16)), news, code, {}]
    assert [ours(each) for each in trainer.state.log_history] == [*map(close_to, expected)]
    assert ours(predicted) == close_to(right_values(trainer.model, text(7, 3), prefix="test_"))
    assert ours(unlabelled) == {}


def test_several_sets_during_training_and_predictions(everywhere):
    everywhere(check_several_sets)


def check_warning(folder, holder, options, cause):
    trainer = trainer_for(llama(), folder, **options)
    track(trainer)
    with warns(cause):
        return [trainer.evaluate(holder(text(5)))["eval_target_tokens"] for _ in range(2)]


def targets(samples):
    return sum(len(each["labels"]) - 1 for each in samples)


@pytest.mark.sweep
def test_a_stream_that_workers_fill_up_warns_once(run_on):
    run_on(2, check_warning, Stream, {**SHARDED, "dataloader_num_workers": 1}, "dataloader_num_workers=0")


def test_dropping_the_last_batch_warns_once(everywhere):
    found = everywhere(check_warning, list, {"dataloader_drop_last": True}, "dataloader_drop_last")
    assert found[0] == [targets(text(4))] * 2


def test_dropping_nothing_does_not_warn(tmp_path):
    trainer = trainer_for(llama(), tmp_path, dataloader_drop_last=True)
    track(trainer)
    with warns():
        assert trainer.evaluate(text(4))["eval_target_tokens"] == targets(text(4))


def check_bare_loss_over_repeats(folder):
    trainer = trainer_for(llama(LossOnly), folder)
    track(trainer)
    with warns("returns no logits", "is not exact"):
        assert [trainer.evaluate(text(5))["eval_target_tokens"] for _ in range(2)] == [targets(text(5))] * 2


def test_a_bare_loss_over_a_partly_repeated_batch_warns_once(run_on):
    run_on(2, check_bare_loss_over_repeats)


class Scaling(TrainerCallback):
    """Gives the head another scale at each step. The smaller, the lower a random model's perplexity."""

    SCALES = (1.0, 0.1, 2.0, 3.0, 4.0)

    def on_step_end(self, args, state, control, model, **kwargs):
        model.lm_head.weight.data = llama().lm_head.weight.data * self.SCALES[state.global_step - 1]


def check_best_model(folder, metric, evaluation, options):
    schedule = {"max_steps": 5, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best = {"metric_for_best_model": metric, "load_best_model_at_end": True, **options}
    parts = {"callbacks": [Scaling(), EarlyStoppingCallback(2)]}
    trainer = trainer_for(llama(), folder, text(16), evaluation, parts=parts, **schedule, **best)
    with warns(*[] if options else ["greater_is_better=False"]):
        track(trainer)
        trainer.train()
    assert (trainer.state.best_global_step, trainer.state.global_step) == (2, 4)
    assert trainer.state.best_metric == close_to(right_values(trainer.model, text(5, 1))["perplexity"])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("size", "metric", "evaluation", "options"),
    [
        (1, "perplexity", text(5, 1), {}),
        (2, "eval_perplexity", text(5, 1), {}),
        (1, "news_perplexity", {"news": text(5, 1)}, {}),
        (1, "perplexity", text(5, 1), {"greater_is_better": False}),
    ],
)
def test_the_best_model_has_the_lowest_perplexity(run_on, size, metric, evaluation, options):
    run_on(size, check_best_model, metric, evaluation, options)


def test_a_lower_entropy_is_better(tmp_path):
    trainer = trainer_for(llama(), tmp_path, metric_for_best_model="token_entropy")
    with warns("greater_is_better=False"):
        track(trainer)
    assert not trainer.args.greater_is_better


@pytest.mark.parametrize(
    ("batch_size", "options", "parts"),
    [(1, {}, [OTHER_LOSS]), (2, {}, [OTHER_LOSS] * IS_VERSION_4), (1, {"label_smoothing_factor": 0.5}, [])],
)
def test_an_eval_loss_that_should_be_ours_and_is_off_warns_once(tmp_path, batch_size, options, parts):
    # Version 4 also divides by the first labels, which are no targets.
    # One sample has one hard target, and the other nine easier ones.
    samples = [{"input_ids": ids, "labels": ids} for ids in ([3, 4], [5] * 10)]
    trainer = trainer_for(llama(), tmp_path, per_device_eval_batch_size=batch_size, **options)
    track(trainer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        metrics, _ = (trainer.evaluate(samples) for _ in range(2))
    found = [str(warning.message) for warning in caught if OTHER_LOSS in str(warning.message)]
    wanted = (
        f"{metrics['eval_loss']:.4g}",
        f"{metrics['eval_token_loss']:.4g}",
        "metric_for_best_model='eval_token_loss'",
    )
    assert [all(part in message for part in wanted) for message in found] == [True] * len(parts)


def test_a_higher_accuracy_stays_better(tmp_path):
    trainer = trainer_for(llama(), tmp_path, metric_for_best_model="token_accuracy")
    with warns():
        track(trainer)
    assert trainer.args.greater_is_better


class OneTrial:
    """A backend of `hyperparameter_search` that does for one trial what those of Optuna and Ray do."""

    def ensure_available(self):
        pass

    def run(self, trainer, n_trials, direction):
        trainer.train()
        metrics = trainer.evaluate()
        return trainer.compute_objective(metrics), metrics


@pytest.mark.parametrize(
    ("parts", "objective", "key"),
    [
        ({}, None, "eval_loss"),
        ({"compute_metrics": lambda _: {"score": 3.0}}, None, "eval_score"),
        ({}, lambda metrics: metrics["eval_perplexity"], "eval_perplexity"),
    ],
)
def test_the_objective_of_a_search_is_the_same_as_without_tracking(tmp_path, monkeypatch, parts, objective, key):
    monkeypatch.setitem(ALL_HYPERPARAMETER_SEARCH_BACKENDS, HPSearchBackend.OPTUNA, OneTrial)
    trainer = trainer_for(None, tmp_path, text(8), text(3), parts={"model_init": lambda: llama(), **parts})
    track(trainer)
    found, metrics = trainer.hyperparameter_search(lambda _: {}, objective, backend="optuna")
    assert found == metrics[key]
