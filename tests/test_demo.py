import re
from math import exp

import pytest

from ddp_metrics import demo
from tests.support.programs import python, torchrun


def table(output):
    return {row: [float(each) for each in re.search(f"^{row} +(.*)", output, re.M)[1].split()] for row in demo.ROWS}


def test_it_starts_its_own_ranks_from_any_folder_and_writes_no_file(tmp_path):
    finished = python("-m", "ddp_metrics.demo", cwd=tmp_path)
    for alone, of_means, ours, one_process in table(finished.stdout).values():
        assert ours == one_process
        assert len({alone, of_means, ours}) == 3
    assert re.findall(r"^step (\d+)/300", finished.stderr, re.M) == ["50", "100", "150", "200", "250", "300"]
    assert list(tmp_path.iterdir()) == []


def test_it_joins_torchrun_and_reads_any_bytes(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(256)) * 2)
    output = python(*torchrun(3), "-m", "ddp_metrics.demo", "--text", tmp_path / "bytes").stdout
    assert "Ranks: 3" in output
    assert output.count("agrees to 1e-12") == 1


def test_the_table_and_its_verdict(capsys):
    ranks = [[[1.0], [2.0]], [[3.0, 3.0, 3.0], [5.0, 5.0, 5.0]]]
    assert demo.compare([27 / 8, exp(27 / 8), 17 / 4], ranks)
    found = table(capsys.readouterr().out)
    assert (found["loss"], found["last-step loss"]) == ([1.5, 2.75, 3.375, 3.375], [2, 3.5, 4.25, 4.25])
    assert not demo.compare([27 / 8 + 1e-9, exp(27 / 8), 17 / 4], ranks)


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
