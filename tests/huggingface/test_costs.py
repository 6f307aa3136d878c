"""Tracking changes nothing about training, and between logs it waits for nothing."""

import pytest
import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback

from ddp_metrics.huggingface import track
from tests.huggingface.setups import NAMES, close_to, gpt2, llama, ours, padded, right_values, text, trainer_for, warns
from tests.huggingface.test_models import Bigrams, padded_with_minus_one
from tests.support.watch import collectives


def outcome(folder, is_tracked):
    options = {"learning_rate": 0.1, "eval_strategy": "steps", "eval_steps": 1, "train_sampling_strategy": "random"}
    trainer, passes = trainer_for(gpt2(dropout=0.2), folder, text(21), text(5, 1), **options), []
    trainer.model.transformer.register_forward_hook(lambda module, *_: passes.append(module.training))
    if is_tracked:
        track(trainer)
    trainer.train()
    is_left_out = (*NAMES, "runtime", "second")
    history = trainer.state.log_history
    logs = [{key: each for key, each in logs.items() if not key.endswith(is_left_out)} for logs in history]
    return [each.tolist() for each in trainer.model.parameters()], passes, logs, torch.get_rng_state().tolist()


def check_same_training(folder):
    tracked = outcome(folder, is_tracked=True)
    assert tracked == outcome(folder, is_tracked=False)
    assert tracked[0] != [each.tolist() for each in gpt2().parameters()]


def test_weights_passes_logs_and_generators_are_those_without_tracking(everywhere):
    everywhere(check_same_training)


def check_moving_weights(folder):
    expected = []

    class Reference(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            # The loader fills the last step up with the first samples, and the model trains on them.
            samples = (text(13) + text(3) * (args.world_size - 1))[8 * state.global_step :][:8]
            expected.append(close_to(right_values(model, samples)))

    trainer = trainer_for(llama(), folder, text(13), learning_rate=0.5, parts={"callbacks": [Reference()]})
    track(trainer)
    trainer.train()
    assert [ours(each) for each in trainer.state.log_history] == [*expected, {}]


def test_training_counts_what_the_model_trains_on_with_the_weights_of_that_time(everywhere):
    everywhere(check_moving_weights)


def collectives_by_step(folder, is_tracked):
    counts = []

    class Counter(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            counts.append(issued())

    trainer = trainer_for(llama(), folder, text(40), logging_steps=3, parts={"callbacks": [Counter()]})
    if is_tracked:
        track(trainer)
    with collectives(dist.group.WORLD) as issued:
        trainer.train()
    return torch.tensor(counts).diff()


def added_collectives(folder):
    return collectives_by_step(folder, is_tracked=True) - collectives_by_step(folder, is_tracked=False)


def test_only_a_log_adds_a_collective(run_on):
    assert run_on(2, added_collectives) == [[0, 0, 1, 0]] * 2


class Watched(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        track(self).log("length", inputs["attention_mask"].sum(1))
        return super().compute_loss(model, inputs, *args, **kwargs)


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["interpreter"], indirect=True)
def test_after_the_check_of_the_shift_a_step_has_no_host_sync(tmp_path, backend):
    trainer = trainer_for(Bigrams(), tmp_path, text(16), kind=Watched, parts={"data_collator": padded_with_minus_one})
    track(trainer)
    step, steps = trainer.training_step, []

    def watched_step(*args):
        steps.append(args)
        if len(steps) == 1:
            return step(*args)
        with backend.no_sync():
            return step(*args)

    trainer.training_step = watched_step
    trainer.train()
    assert len(steps) == 4
    assert ours(trainer.state.log_history[1]) == close_to(right_values(Bigrams(), text(16)[8:]))


def tokens_of_ranks_that_share_a_batch(folder, tensor_parallel, is_split):
    """The Trainer's own answers stand in for a parallel model. Both ranks get the same samples."""

    class Shared(Trainer):
        def get_train_dataloader(self):
            batch = padded(text(8))
            # Context parallelism adds these where it gives each rank other positions.
            return [{**batch, "shift_labels": batch["labels"].roll(-1, 1)} if is_split else batch]

    trainer = trainer_for(llama(), folder, text(8), kind=Shared, gradient_accumulation_steps=1)
    trainer.get_tp_size, trainer.get_cp_size = lambda: tensor_parallel, lambda: 2 // tensor_parallel
    with warns(f"untested under {'context' if tensor_parallel == 1 else 'tensor'} parallelism"):
        track(trainer)
    trainer.train()
    return trainer.state.log_history[0]["target_tokens"]


@pytest.mark.parametrize(
    ("tensor_parallel", "is_split", "copies"), [(2, False, 1), (2, True, 1), (1, False, 1), (1, True, 2)]
)
def test_tokens_that_ranks_share_count_once(run_on, tensor_parallel, is_split, copies):
    tokens = sum(len(sample["labels"]) - (not is_split) for sample in text(8))
    assert run_on(2, tokens_of_ranks_that_share_a_batch, tensor_parallel, is_split) == [tokens * copies] * 2
