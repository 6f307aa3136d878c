import re
from math import exp

import pytest
import torch

from ddp_metrics import demo
from tests.support.programs import python, torchrun

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
INTERPRETED = {**NO_GPU, "TRITON_INTERPRET": "1"}


def table(output):
    return {row: [float(each) for each in re.search(f"^{row} +(.*)", output, re.M)[1].split()] for row in demo.ROWS}


@pytest.mark.sweep
def test_it_starts_its_own_ranks_from_any_folder_and_writes_no_file(tmp_path):
    finished = python("-m", "ddp_metrics.demo", cwd=tmp_path, env=NO_GPU)
    assert finished.stdout.startswith("Device: CPU. Backend: gloo. Updates: the CPU path. Ranks: 2.\n")
    for alone, of_means, ours, one_process in table(finished.stdout).values():
        assert ours == pytest.approx(one_process, rel=1e-6, abs=1.5e-6)
        assert len({alone, of_means, ours}) == 3
    assert re.findall(r"^step (\d+)/300", finished.stderr, re.M) == ["50", "100", "150", "200", "250", "300"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.sweep
def test_it_joins_torchrun_and_reads_any_bytes(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(256)) * 2)
    output = python(*torchrun(3), "-m", "ddp_metrics.demo", "--text", tmp_path / "bytes", "--steps", 20).stdout
    assert "Ranks: 3" in output
    assert output.count("agrees with") == 1


@pytest.mark.sweep
def test_it_runs_through_the_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    output = python("-m", "ddp_metrics.demo", "--steps", 2, env=INTERPRETED).stdout
    assert output.startswith("Device: CPU. Backend: gloo. Updates: Triton kernels in the interpreter. Ranks: 2.\n")
    assert "agrees with" in output
    assert f"Versions: torch {torch.__version__}," in output
    assert output.endswith("The Triton kernels ran on every rank, and each passed its check against plain torch.\n")


@pytest.mark.sweep
def test_it_fails_if_plain_torch_stands_in_for_the_interpreter():
    environment = {**INTERPRETED, "DDP_METRICS_PLAIN_TORCH": "1"}
    finished = python("-m", "ddp_metrics.demo", "--steps", 1, "--ranks", 1, env=environment, status=1)
    assert "Updates: plain torch." in finished.stdout
    assert "Plain torch stood in" in finished.stderr
    assert "passed its check" not in finished.stdout


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (0, ["cpu gloo"] * 3),
        (1, ["cuda:0 gloo"] * 3),
        (2, ["cuda:0 gloo", "cuda:1 gloo", "cuda:0 gloo"]),
        (4, ["cuda:0 nccl", "cuda:1 nccl", "cuda:2 nccl"]),
    ],
)
def test_ranks_share_the_gpus_over_gloo_if_there_are_too_few(monkeypatch, gpus, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    assert ["{} {}".format(*demo.place(rank, 3)) for rank in range(3)] == expected


@pytest.mark.parametrize(("flag", "number"), [("--steps", 0), ("--steps", 10**9), ("--ranks", 65)])
def test_numbers_out_of_range(monkeypatch, capsys, flag, number):
    monkeypatch.setattr("sys.argv", ["demo", flag, str(number)])
    with pytest.raises(SystemExit):
        demo.main()
    assert f"{flag} must be between 1 and" in capsys.readouterr().err


def test_the_table_and_its_verdict(capsys):
    ranks = [[[1.0], [2.0]], [[3.0, 3.0, 3.0], [5.0, 5.0, 5.0]]]
    assert demo.compare([27 / 8, exp(27 / 8), 17 / 4], ranks)
    found = table(capsys.readouterr().out)
    assert (found["loss"], found["last-step loss"]) == ([1.5, 2.75, 3.375, 3.375], [2, 3.5, 4.25, 4.25])
    assert not demo.compare([27 / 8 + 1e-4, exp(27 / 8), 17 / 4], ranks)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "No such file"), (b"", "it has 0 bytes"), (b"a\n" * 999, "it has 0 bytes"), (b"short", "it has 5 bytes")],
    ids=["missing", "empty", "nothing to predict", "short"],
)
def test_a_useless_file_gets_one_line(tmp_path, content, message):
    path = tmp_path / "a\nb.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message) as caught:
        demo.read_lines(str(path))
    assert caught.value.code.isprintable()
