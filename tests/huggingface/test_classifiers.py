"""Models with one class for each sample, and token classification."""

from copy import deepcopy

import pytest
import torch
import transformers
from transformers import Trainer, default_data_collator

from ddp_metrics.huggingface import track
from tests.huggingface.setups import (
    IS_VERSION_4,
    OTHER_LOSS,
    VOCABULARY,
    bert,
    built,
    check_run,
    close_to,
    llama,
    text,
    trainer_for,
    training_logs,
    warns,
)
from tests.support.trainers import our_warnings

KEYS = ("sample_loss", "sample_accuracy", "samples")
SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 3}
SIZES["initializer_range"] = 0.4


def vit():
    return built(transformers.ViTForImageClassification, transformers.ViTConfig(**SIZES, image_size=4, patch_size=2))


def spectrogram_model():
    shape = {"num_mel_bins": 4, "max_length": 4, "patch_size": 2, "frequency_stride": 2, "time_stride": 2}
    return built(transformers.ASTForAudioClassification, transformers.ASTConfig(**SIZES, **shape))


def tokens(*shape):
    return {"input_ids": torch.randint(3, VOCABULARY, shape)}


MODELS = {
    "text": (lambda: bert(transformers.BertForSequenceClassification, num_labels=3), lambda: tokens(5)),
    "decoder": (lambda: llama(transformers.LlamaForSequenceClassification, num_labels=3), lambda: tokens(5)),
    "multiple choice": (lambda: bert(transformers.BertForMultipleChoice), lambda: tokens(3, 5)),
    "image": (vit, lambda: {"pixel_values": torch.randn(3, 4, 4)}),
    "audio": (spectrogram_model, lambda: {"input_values": torch.randn(4, 4)}),
}


def samples_for(name, count):
    torch.manual_seed(count)
    return [{**MODELS[name][1](), "labels": index % 3} for index in range(count)]


def right_values(model, samples, prefix=""):
    model, losses, hits = deepcopy(model).double().eval(), [], []
    for sample in samples:
        inputs = {key: value[None] for key, value in sample.items() if key != "labels"}
        inputs = {key: value.double() if value.is_floating_point() else value for key, value in inputs.items()}
        (logits,) = model(**inputs).logits
        losses.append(-logits.log_softmax(0)[sample["labels"]].item())
        hits.append(logits.argmax().item() == sample["labels"])
    values = sum(losses) / len(samples), sum(hits) / len(samples), len(samples)
    return close_to({prefix + key: value for key, value in zip(KEYS, values, strict=True)})


def classifier_trainer(name, folder, parts=None, **options):
    parts = {"data_collator": default_data_collator, **(parts or {})}
    return trainer_for(MODELS[name][0](), folder, samples_for(name, 8), samples_for(name, 5), parts=parts, **options)


def check_classifier(folder, name):
    trainer, model = classifier_trainer(name, folder), MODELS[name][0]()
    track(trainer)
    with warns():
        trainer.train()
        metrics = trainer.evaluate()
    (logs,) = training_logs(trainer)
    assert {key: logs[key] for key in KEYS} == right_values(model, samples_for(name, 8))
    assert {f"eval_{key}": metrics[f"eval_{key}"] for key in KEYS} == right_values(model, samples_for(name, 5), "eval_")
    assert not any("token" in key or "/" in key for key in (*logs, *metrics))


@pytest.mark.parametrize("name", MODELS)
def test_a_classifier(everywhere, name):
    everywhere(check_classifier, name)


def ratio_of_the_losses(folder):
    trainer = classifier_trainer("text", folder)
    track(trainer)
    with warns(OTHER_LOSS):
        metrics = trainer.evaluate(samples_for("text", 8))
    trainer = classifier_trainer("text", folder)
    trainer.args.metric_for_best_model = "eval_sample_loss"
    track(trainer)
    with our_warnings() as advice:
        trainer.evaluate(samples_for("text", 8))
    assert advice == []
    return metrics["eval_loss"] / metrics["eval_sample_loss"]


@pytest.mark.sweep
@pytest.mark.skipif(IS_VERSION_4, reason="its `eval_loss` is right here")
def test_an_eval_loss_that_is_twice_the_truth_is_named(run_on):
    assert run_on(2, ratio_of_the_losses) == [pytest.approx(2)] * 2


class LogsItsOwn(Trainer):
    def compute_loss(self, *args, **kwargs):
        track(self).log("samples", 0.5)
        return super().compute_loss(*args, **kwargs)


def test_the_users_own_keys_win_without_a_word(tmp_path):
    trainer = classifier_trainer(
        "text", tmp_path, {"compute_metrics": lambda _: {"sample_accuracy": 7}}, kind=LogsItsOwn
    )
    track(trainer)
    with warns():
        metrics = trainer.evaluate()
    assert (metrics["eval_samples"], metrics["eval_sample_accuracy"], "eval_sample_loss" in metrics) == (0.5, 7, True)


def test_a_resume_between_two_logs(tmp_path):
    options = {"max_steps": 2, "logging_steps": 2, "save_strategy": "steps", "save_steps": 1}
    for checkpoint in (None, str(tmp_path / "checkpoint-1")):
        trainer = classifier_trainer("text", tmp_path, **options)
        track(trainer)
        trainer.train(checkpoint)
        assert {key: training_logs(trainer)[0][key] for key in KEYS} == right_values(
            trainer.model, samples_for("text", 8) * 2
        )


def check_token_classification(folder, build):
    train, evaluation = (
        [{**sample, "labels": [id % 2 for id in sample["labels"]]} for sample in text(count)] for count in (16, 5)
    )
    trainer = trainer_for(build(), folder, train, evaluation)
    track(trainer)
    check_run(trainer, train, evaluation, shift=False)


def tagging_encoder():
    return bert(transformers.BertForTokenClassification)


def tagging_decoder():
    return llama(transformers.LlamaForTokenClassification, classifier_dropout=0.0)


@pytest.mark.parametrize("build", [tagging_encoder, tagging_decoder])
def test_token_classification_needs_no_shift(everywhere, build):
    everywhere(check_token_classification, build)
