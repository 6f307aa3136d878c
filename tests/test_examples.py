import ast
import re
import runpy
import sys
from collections import defaultdict
from copy import deepcopy
from math import exp, log
from shutil import copytree

import numpy as np
import pytest
import torch

from tests.support.programs import ROOT, python, torchrun
from tests.support.watch import read_scalars

EXAMPLES = ROOT / "examples"
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def on_two_ranks(example, *arguments):
    return python(*torchrun(2), EXAMPLES / example, *arguments, env=ON_CPU, deadline=600)


def steps_shown(finished):
    return re.findall(r"step (\d+/\d+) (?:\| \S+ \S+ )?\| loss \d", finished.stderr)


def pretrained_on_one_process(steps, bad_step=7):
    """What the example must log, from its model and its data in plain torch."""
    example, series, interval = runpy.run_path(str(EXAMPLES / "pretraining.py")), defaultdict(list), []
    torch.manual_seed(0)
    model = example["Model"]()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)

    def scored(seeds):
        inputs, labels, domains = zip(*map(example["ragged_text"], seeds), strict=True)
        logits, labels = model.head(model.blocks(model.embedding(torch.cat(inputs)))), torch.cat(labels)
        is_target, is_of_ones = labels != -100, torch.tensor([name == "ones" for names in domains for name in names])
        losses = torch.nn.functional.cross_entropy(logits[is_target], labels[is_target], reduction="none")
        return losses, logits[is_target].logsumexp(-1) ** 2, is_of_ones[:, None].expand_as(labels)[is_target]

    for step in range(1, steps + 1):
        if step != bad_step:
            losses, z_losses, ones = scored([2 * step - 2, 2 * step - 1])
            (losses + 1e-3 * z_losses).mean().backward()
            interval.append((losses, z_losses, ones, torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)[None]))
            optimizer.step()
            optimizer.zero_grad()
        values = {}
        if step % 5 == 0:
            losses, z_losses, ones, norms = map(torch.cat, zip(*interval, strict=True))
            values = {"loss": losses.mean(), "z_loss": z_losses.mean(), "grad_norm": norms.max()}
            for name, chosen in [("ones", ones), ("twos", ~ones)]:
                values |= {f"loss_by/{name}": losses[chosen].mean(), f"tokens_by/{name}": chosen.sum()}
            for name, block in model.blocks.named_children():
                values[f"weight_norm/{name}"] = torch.nn.utils.get_total_norm(list(block.parameters()))
            values["skipped_steps"], interval = torch.tensor(5 - len(interval)), []
        if step % 10 == 0:
            values["val/loss"] = scored(range(10**6, 10**6 + 3))[0].mean()
        for name, value in values.items():
            series[name].append((step, pytest.approx(value.item(), rel=1e-4)))
    return series


@pytest.mark.sweep
@pytest.mark.parametrize(("first", "second"), [((2, 1), (3, 1)), ((4, 2), (2, 1))], ids=["fsdp", "tensor parallel"])
def test_pretraining_logs_what_one_process_does_across_a_resume(tmp_path, first, second):
    # The first run's last checkpoint is that of step 8, inside an interval that has a skipped step.
    logged = defaultdict(list)
    for (size, tensor_parallel), steps in [(first, 8), (second, 15)]:
        options = "--bad-step", 7, "--steps", steps, "--tensor-parallel", tensor_parallel, "--output", tmp_path
        python(*torchrun(size), EXAMPLES / "pretraining.py", *options, env=ON_CPU, deadline=600)
        for name, points in read_scalars(tmp_path).items():
            logged[name] += [point for point in points if point[0] != 8]
        for events in tmp_path.glob("events.*"):
            events.unlink()
    for name in ("peak_memory", "speed/mfu", "speed/steps_per_second", "speed/tokens_per_second"):
        assert [step for step, value in logged.pop(name) if value > 0] == [5, 10, 15]
    assert logged == pretrained_on_one_process(15)


def test_few_lines_of_the_pretraining_example_touch_this_package():
    source = (EXAMPLES / "pretraining.py").read_text(encoding="utf-8")
    assert len(re.findall(r"^.*\b(?:ddp_metrics|dm\.|reporter).*$", source, re.M)) <= 15


@pytest.mark.sweep
def test_lightning_module(tmp_path):
    finished = on_two_ranks("lightning_module.py", "--devices", 2, "--samples", 64, "--output", tmp_path)
    assert len(re.findall(r"epoch \d \| step \d \| train/loss .* val/perplexity", finished.stderr)) == 2
    assert "different values" not in finished.stderr
    assert "repeats" not in finished.stderr
    logged = read_scalars(tmp_path / "lightning_module" / "version_0")
    assert [step for step, _ in logged["train/loss_step"]] == [1, 3]
    assert logged["val/perplexity"] == [(step, pytest.approx(exp(loss), rel=1e-5)) for step, loss in logged["val/loss"]]
    low, high = sorted(logged[f"val/by_domain/{name}"][-1][1] for name in ("ones", "twos"))
    assert low < logged["val/loss"][-1][1] < high


@pytest.mark.frameworks
def test_deepspeed_loop():
    assert steps_shown(on_two_ranks("deepspeed_loop.py", "--samples", 650)) == ["20/22", "22/22"]


@pytest.mark.frameworks
def test_huggingface_trainer(tmp_path):
    output = on_two_ranks("huggingface_trainer.py", "--samples", 64, "--output", tmp_path).stdout
    logs = [ast.literal_eval(each) for each in re.findall(r"\{'.*\}", output)]
    example = runpy.run_path(str(EXAMPLES / "huggingface_trainer.py"))
    torch.manual_seed(0)
    _, *sets = example["tiny_model"](), example["ragged_text"](64), example["ragged_text"](101)
    trained, evaluated = (sum((each["labels"][1:] != -100).sum().item() for each in samples) for samples in sets)
    assert sum(int(each.get("target_tokens", 0)) for each in logs) == trained
    assert [int(each["eval_target_tokens"]) for each in logs if "eval_loss" in each] == [evaluated]
    # Before its first update, the model gives all tokens nearly the same chance.
    assert float(logs[0]["perplexity"]) == pytest.approx(example["VOCABULARY"], rel=0.03)


TEXT = "Ça va? One €, or two.\nYes: 2 × 1 = 2.\n"  # noqa: RUF001


@pytest.fixture(scope="module")
def character_model(tmp_path_factory):
    """A folder with a random GPT-2 whose tokens are the characters of TEXT, and with that text."""
    from tokenizers import Tokenizer, models
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    folder, vocabulary = tmp_path_factory.mktemp("model"), {each: index for index, each in enumerate(sorted({*TEXT}))}
    torch.manual_seed(0)
    sizes = {"vocab_size": len(vocabulary), "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, initializer_range=0.5, bos_token_id=0, eos_token_id=0)).eval()
    model.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocabulary, []))).save_pretrained(folder)
    (folder / "text").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    return folder, model, torch.tensor([vocabulary[each] for each in TEXT])


@pytest.fixture(scope="module")
def other_model(character_model, tmp_path_factory):
    """The same, with less confidence in its predictions."""
    folder, model = tmp_path_factory.mktemp("other"), deepcopy(character_model[1])
    copytree(character_model[0], folder, dirs_exist_ok=True)
    model.transformer.ln_f.weight.data *= 0.5
    model.save_pretrained(folder)
    return folder, model


def scored_tokens(model, ids, stride):
    """Each token's place, window and loss, with one forward pass for it in the first window that holds it."""
    starts = {at: next(start for start in range(0, at + 1, stride) if at < start + 8) for at in range(len(ids))}
    return [
        (at, start // stride, -model(ids[None, start:at]).logits[0, -1].log_softmax(0)[ids[at]].item())
        for at, start in starts.items()
        if at > start
    ]


def token_by_token(model, ids, stride):
    """Perplexity, bits per byte and tokens."""
    scored, _, losses = zip(*scored_tokens(model, ids, stride), strict=True)
    nats = sum(losses)
    return [exp(nats / len(scored)), nats / log(2) / sum(len(TEXT[at].encode()) for at in scored), len(scored)]


def right_intervals(model, other, ids, stride):
    """Of the two perplexities, the difference in loss and the ratio, with errors clustered in 50 stretches."""
    from statsmodels.regression.linear_model import OLS

    (_, windows, first), (_, _, second) = (np.array(scored_tokens(each, ids, stride)).T for each in (model, other))
    clusters = {"groups": np.unique(windows * 50 // (windows.max() + 1), return_inverse=True)[1]}
    fits = [OLS(each, np.ones(len(each))).fit("pinv", "cluster", clusters) for each in (first, second, first - second)]
    first, second, difference = (np.append(fit.params, fit.conf_int()) for fit in fits)
    numbers = np.concatenate([np.exp(first), np.exp(second), difference, np.exp(difference)])
    return pytest.approx(numbers.tolist(), rel=1e-4, abs=1e-5)


def printed_intervals(output):
    return [float(each) for line in re.findall(r"(\S+) \(95% interval (\S+) to (\S+)\)", output) for each in line]


def printed(output):
    return [
        float(each) for each in re.search(r"perplexity (\S+) \| bits per byte (\S+) \| tokens (\S+)", output).groups()
    ]


def run_perplexity(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["perplexity.py", *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / "perplexity.py"), run_name="__main__")


@pytest.mark.parametrize("stride", [8, 3, 1])
def test_perplexity(character_model, monkeypatch, capsys, stride):
    folder, model, ids = character_model
    run_perplexity(monkeypatch, "--model", folder, "--text", folder / "text", "--stride", stride, "--batch-size", 3)
    assert printed(capsys.readouterr().out) == pytest.approx(token_by_token(model, ids, stride), rel=1e-5)


@pytest.mark.sweep
def test_perplexity_on_ranks_with_unequal_shares(character_model, other_model):
    folder, model, ids = character_model
    arguments = "--model", folder, "--text", folder / "text", "--against", other_model[0]
    output = on_two_ranks("perplexity.py", *arguments).stdout
    assert printed(output) == pytest.approx(token_by_token(model, ids, 8), rel=1e-5)
    assert printed_intervals(output) == right_intervals(model, other_model[1], ids, 8)
    assert "only 5 windows" in output


def test_the_intervals_of_a_long_text_pool_its_windows(character_model, other_model, monkeypatch, capsys, tmp_path):
    folder, model, ids = character_model
    (tmp_path / "text").write_text(TEXT * 3, encoding="utf-8")
    arguments = "--model", folder, "--text", tmp_path / "text", "--stride", 1, "--batch-size", 16
    run_perplexity(monkeypatch, *arguments, "--against", other_model[0])
    output = capsys.readouterr().out
    assert printed_intervals(output) == right_intervals(model, other_model[1], ids.repeat(3), 1)
    assert "too narrow" not in output
    run_perplexity(monkeypatch, *arguments)
    assert capsys.readouterr().out.splitlines() == output.splitlines()[:2]


def test_a_model_with_another_tokenizer_is_not_paired(character_model, monkeypatch, tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    folder, vocabulary = character_model[0], {each: index for index, each in enumerate(sorted({*TEXT})[::-1])}
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocabulary, []))).save_pretrained(tmp_path)
    with pytest.raises(SystemExit, match=r"other tokens.*bits per byte"):
        run_perplexity(monkeypatch, "--model", folder, "--text", folder / "text", "--against", tmp_path)


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), (b"\xff", "UTF-8"), (b"", "fewer than 2")])
def test_perplexity_of_a_useless_file(character_model, monkeypatch, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run_perplexity(monkeypatch, "--model", character_model[0], "--text", tmp_path / "text")
