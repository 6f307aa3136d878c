"""A checkpoint holds the unfinished interval."""

import json
from math import exp
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version

from ddp_metrics.huggingface import track
from tests.huggingface.setups import (
    IS_VERSION_4,
    close_to,
    llama,
    ours,
    right_values,
    text,
    trainer_for,
    training_logs,
    world_size,
)

# Written once, and never again: it stands for users' files.
VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version_1" / "trainer_state.json"
VERSION_2 = VERSION_1.parents[1] / "version_2" / "Tracker.json"


def train(folder, is_tracked=True, resume_from=None, **options):
    """Saves after each of 4 steps, and logs after the last."""
    schedule = {"logging_steps": 4, "save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
    trainer = trainer_for(llama(), folder, text(32), **schedule, **options)
    if is_tracked:
        track(trainer)
    trainer.train(resume_from and str(folder / f"checkpoint-{resume_from}"))
    return [ours(each) for each in training_logs(trainer)]


def state_file(folder, step):
    return folder / f"checkpoint-{step}" / "trainer_state.json"


def resume(folder):
    if world_size() > 1 and Version(transformers.__version__) < Version("5.27.1"):
        # On several CPU ranks, 5.17 loads the optimizer to a device "cpu:0", which torch refuses. 5.27.1 does not.
        (folder / "checkpoint-3" / "optimizer.pt").unlink(missing_ok=True)
    return train(folder, resume_from=3)


@pytest.mark.sweep
@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 2), (2, 1), (1, 2)])
def test_resuming_inside_an_interval(run_on, before, after):
    if IS_VERSION_4 and before != after:
        pytest.skip("its Trainer resumes with the saved batch size for each rank, and so trains on other samples")
    expected = [close_to(right_values(llama(), text(32)))]
    assert run_on(before, train) == [expected] * before
    assert run_on(after, resume) == [expected] * after


def test_resuming_twice_with_the_callbacks_restored(tmp_path):
    train(tmp_path)
    for step in (1, 3):
        found = train(tmp_path, resume_from=step, restore_callback_states_from_checkpoint=True)
        assert found == [close_to(right_values(llama(), text(32)))]


def test_a_checkpoint_without_the_interval_starts_it_empty(tmp_path):
    train(tmp_path, is_tracked=False)
    assert train(tmp_path, resume_from=3) == [close_to(right_values(llama(), text(32)[24:]))]


@pytest.mark.sweep
@pytest.mark.parametrize("restores", [False, True])
def test_a_trainer_that_is_not_tracked_resumes_and_passes_on_no_stale_interval(tmp_path, restores):
    train(tmp_path)
    assert train(tmp_path, is_tracked=False, resume_from=1, restore_callback_states_from_checkpoint=restores) == [{}]
    assert train(tmp_path, resume_from=3) == [close_to(right_values(llama(), text(32)[24:]))]


def test_a_second_run_starts_empty(tmp_path):
    trainer = trainer_for(llama(), tmp_path, text(24), logging_steps=2)
    track(trainer)
    for _ in range(2):
        trainer.train()
        assert ours(training_logs(trainer)[0]) == close_to(right_values(llama(), text(16)))


def test_version_1_loads(tmp_path):
    # It has 100 tokens with a loss of 2, an entropy of 1 and an accuracy of a quarter, and 6 "aux" of 0.5.
    train(tmp_path, is_tracked=False)
    state = json.loads(state_file(tmp_path, 3).read_text())
    state["stateful_callbacks"]["ddp_metrics"] = json.loads(VERSION_1.read_text())["stateful_callbacks"]["ddp_metrics"]
    state_file(tmp_path, 3).write_text(json.dumps(state))
    last = right_values(llama(), text(32)[24:])
    count = last["target_tokens"]
    saved = {"token_loss": 200, "token_entropy": 100, "token_accuracy": 25}
    expected = {name: (total + last[name] * count) / (100 + count) for name, total in saved.items()}
    expected |= {"perplexity": exp(expected["token_loss"]), "target_tokens": 100 + count}
    assert train(tmp_path, resume_from=3) == [close_to(expected)]
    assert json.loads(state_file(tmp_path, 4).read_text())["log_history"][0]["aux"] == 0.5


@pytest.mark.parametrize(("damage", "cause"), [({"version": 99}, "Upgrade"), ({"keys": [{}]}, "KeyError")])
def test_a_damaged_entry_is_refused_with_the_cure(tmp_path, damage, cause):
    train(tmp_path)
    state = json.loads(state_file(tmp_path, 3).read_text())
    state["stateful_callbacks"]["ddp_metrics"] |= damage
    state_file(tmp_path, 3).write_text(json.dumps(state))
    with pytest.raises(ValueError, match=f"Remove it.*{cause}"):
        train(tmp_path, resume_from=3)


class LoggingEveryWay(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        step, log = self.state.global_step, track(self).log
        log("least", step, reduce_fx="min", group="ab"[step % 2])
        log("root", 3.0 * step - 0.5, transform=torch.sqrt)
        return super().compute_loss(*args, **kwargs)


@pytest.mark.parametrize("is_stored", [False, True])
def test_extremes_groups_and_transforms_resume(tmp_path, is_stored):
    train(tmp_path, kind=LoggingEveryWay)
    if is_stored:
        state = json.loads(state_file(tmp_path, 3).read_text())
        state["stateful_callbacks"]["ddp_metrics"] = json.loads(VERSION_2.read_text())
        state_file(tmp_path, 3).write_text(json.dumps(state))
    state_file(tmp_path, 4).unlink()
    assert train(tmp_path, resume_from=3, kind=LoggingEveryWay) == [close_to(right_values(llama(), text(32)))]
    logs = json.loads(state_file(tmp_path, 4).read_text())["log_history"][0]
    assert (logs["least/a"], logs["least/b"], logs["root"]) == (0, 1, 2)
