"""Rules of the layout that the import check cannot state."""

import ast
import graphlib
from pathlib import Path

import pytest

import dnnpy

ROOT = Path(dnnpy.__file__).parent
TREES = {path: ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}
NAMED_TUPLES = {"_asdict", "_fields", "_make", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def foreign_reads(tree, ours):
    """A subclass may use what it inherits, through `self`."""
    own = set(defined_names(tree)) | NAMED_TUPLES
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr) and node.attr in ours - own:
            if ast.unparse(node.value) not in ("self", "cls", "super()"):
                yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (alias.name for alias in node.names if is_private(alias.name))


def test_no_module_reads_anothers_private_members():
    ours = {name for tree in TREES.values() for name in defined_names(tree)}
    found = {path.name: reads for path, t in TREES.items() if (reads := [*foreign_reads(t, ours)])}
    assert not found
    assert [*foreign_reads(ast.parse("stream._queue"), ours)] == ["stream._queue"]


def imported_files(path, tree):
    """Those under `if TYPE_CHECKING` do not run."""
    hidden = {
        inner
        for node in ast.walk(tree)
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        for inner in node.body
    }
    for node in set(ast.walk(tree)) - hidden:
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                places = (base / f"{alias.name}.py", base / alias.name / "__init__.py")
                places += (base.with_suffix(".py"), base / "__init__.py")
                yield next(place for place in places if place in TREES)


def test_no_imports_run_in_a_circle():
    graph = {path: set(imported_files(path, tree)) for path, tree in TREES.items()}
    # The package's own file gathers the public names, on which blas is written.
    graph[ROOT / "__init__.py"].discard(ROOT / "blas" / "__init__.py")
    graphlib.TopologicalSorter(graph).prepare()
    graph[ROOT / "_core" / "errors.py"].add(ROOT / "_core" / "dtypes.py")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()


@pytest.mark.parametrize("package", ["bench", "blas", "checkpoints", "torch"])
def test_the_tools_are_written_on_the_public_api(package):
    public = {ROOT / name for name in ("__init__.py", "post_ops.py", "checkpoints/__init__.py")}
    for path, tree in TREES.items():
        if path.is_relative_to(ROOT / package):
            outside = {
                f for f in imported_files(path, tree) if not f.is_relative_to(ROOT / package)
            }
            assert outside <= public, path
