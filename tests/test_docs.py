"""Runs each page's Python blocks in order, and checks what their `print(...)  # comments` promise."""

import code
import io
import re
from functools import partial

import pytest

import ddp_metrics
import ddp_metrics.huggingface
import ddp_metrics.lightning
import ddp_metrics.testing
from tests.support.manual import python_of
from tests.support.programs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def promised(program):
    return re.findall(r"print\(.*\)  # (.*)", program)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.sweep] * ("check_metric" in python_of(page)))
        for page in PAGES[1:]
        if python_of(page)
    ],
)
def test_the_code_runs_and_prints_what_it_says(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The frameworks print much of their own.
    program, printed = python_of(page), io.StringIO()
    exec(compile(program, page, "exec"), {"__name__": "docs", "print": partial(print, file=printed)})
    assert printed.getvalue().splitlines() == promised(program)
    assert program.count("\nassert ") == program.count("L.Trainer(")


def test_the_readme_can_be_pasted_into_an_interpreter(capsys):
    program, console = python_of(PAGES[0]), code.InteractiveConsole()
    for line in [*program.splitlines(), ""]:
        console.push(line)
    assert capsys.readouterr() == ("".join(f"{line}\n" for line in promised(program)), "")
    assert promised(program)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


PUBLIC = {
    name: getattr(module, name)
    for module in (ddp_metrics, ddp_metrics.huggingface, ddp_metrics.lightning, ddp_metrics.testing)
    for name in module.__all__
}


def test_every_public_name_is_in_the_reference():
    text = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in PUBLIC if not re.search(rf"`{name}[`(]", text)] == []


def test_every_public_name_has_an_example_and_describes_its_arguments():
    assert [name for name, each in PUBLIC.items() if ">>> " not in each.__doc__] == []
    take_none = {"ExactLogging", "MetricCheckpoint"}
    assert {name for name, each in PUBLIC.items() if "Args:" not in each.__doc__} == take_none
