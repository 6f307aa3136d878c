"""Imports point one way."""

import ast
from graphlib import TopologicalSorter

from tests.support.programs import ROOT

LAYERS = [
    {"demo", "testing", "fresh_ranks"},
    {"lightning", "huggingface"},
    {"reporting"},
    {"ledger"},
    {"training"},
    {"metrics"},
    {"tokens"},
    {"core"},
    {"sync"},
    {"state"},
    {"kernels"},
    {"inputs", "patching", "warn_once"},
]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "ddp_metrics").rglob("*.py")
}


def imports_of(module):
    """Also those inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            names = (f"{node.module}.{each.name}" for each in node.names)
            yield from (name if name in FILES else node.module for name in names)


def depth(module):
    # The package's own `__init__` is below the programs that use it, and above the rest.
    part = module.partition(".")[2].partition(".")[0].lstrip("_")
    return next(index for index, layer in enumerate(LAYERS) if part in layer) if part else 0.5


def test_imports_point_down_the_layers_and_form_no_circle():
    graph = {module: {each for each in imports_of(module) if each in FILES} for module in FILES}
    assert [(module, each) for module in graph for each in graph[module] if depth(each) < depth(module)] == []
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_only_the_callbacks_import_lightning_and_only_the_kernels_triton():
    for package, layer in [("lightning", "lightning"), ("pytorch_lightning", "lightning"), ("triton", "kernels")]:
        importers = {module for module in FILES if any(each.split(".")[0] == package for each in imports_of(module))}
        assert {module.split(".")[1] for module in importers} <= {layer}


def test_only_one_file_imports_transformers_and_nothing_outside_its_folder_imports_that():
    packages = {"transformers", "accelerate", "peft", "trl"}
    importers = {module for module in FILES if packages & {each.split(".")[0] for each in imports_of(module)}}
    assert importers == {"ddp_metrics.huggingface.compat"}
    users = {module for module in FILES if any("ddp_metrics.huggingface" in each for each in imports_of(module))}
    assert {module.removeprefix("ddp_metrics.").split(".")[0] for module in users} == {"huggingface"}


def test_only_sync_issues_collectives():
    collectives = {"all_reduce", "all_gather", "all_gather_object", "broadcast", "broadcast_object_list", "barrier"}
    issuers = {
        module.split(".")[1]
        for module, path in FILES.items()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute)
        and node.attr in collectives
        # The mixin overrides the module's `all_gather`, and passes the user's own call on.
        and ast.unparse(node) != "super().all_gather"
    }
    assert issuers == {"sync"}
