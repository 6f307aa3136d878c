"""The code on the manual's pages."""

import ast
import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S))


def recipes_of(page):
    """The functions and classes that a page defines. Its other code is for one process, and does not run."""
    program, names = ast.parse(python_of(DOCS / f"{page}.md")), {}
    definitions = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef)
    program.body = [statement for statement in program.body if isinstance(statement, definitions)]
    exec(compile(program, page, "exec"), names)
    return names
