"""The suite at a tiny size. It checks each contender's value itself, and no time is asserted here."""

import json
import sys

import pytest

from benchmarks import suite, update
from benchmarks.measure import Timing, require_value
from benchmarks.results import Table, Target
from tests.support.programs import python, torchrun


def tables_in(folder):
    return {table["title"]: table for table in json.loads((folder / "results.json").read_text())["tables"]}


@pytest.mark.sweep
def test_the_whole_suite(tmp_path):
    output = python(
        "-m", "benchmarks", "--tiny", "--output", tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}, deadline=600
    ).stdout
    tables = tables_in(tmp_path)
    assert len(tables) == 49
    assert all(title in output for title in tables)
    issued = tables["compute() of 16 on 2 gloo ranks"]["columns"]["collectives"]
    assert (issued["ddp_metrics"], issued["torchmetrics"]) == (1, 64)
    assert tables["compute() of 16 of a user's metrics on 2 gloo ranks"]["targets"][0]["bound"] == 10
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.sweep
def test_under_torchrun_one_rank_really_issues_the_collective(tmp_path):
    python(*torchrun(1), "-m", "benchmarks", "--tiny", "--only", "sync", "--output", tmp_path)
    for title, table in tables_in(tmp_path).items():
        assert "one-rank" in title
        assert table["columns"]["collectives"]["ddp_metrics"] == 1


@pytest.mark.parametrize("speedup", [9.0, 11.0])
def test_check_fails_on_a_miss_and_a_missing_peer_is_named(monkeypatch, tmp_path, capsys, speedup):
    table = Table("made up", {"ours": Timing(1, 1, 1, 1)}, targets=[Target("speed-up", speedup, "at least", 10)])
    monkeypatch.setitem(suite.ALONE, "update", lambda setting: [table])
    monkeypatch.setattr(update, "PEERS", ("no_such_peer",))
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--check", "--only", "update", "--output", str(tmp_path)])
    if speedup < 10:
        with pytest.raises(SystemExit, match="made up: speed-up"):
            suite.main()
    else:
        suite.main()
    assert "no_such_peer is not installed" in capsys.readouterr().out


def test_a_wrong_contender_is_not_timed():
    with pytest.raises(RuntimeError, match=r"peer gave 2\.0 where 2\.5 is right"):
        require_value("peer", 2, 2.5)
