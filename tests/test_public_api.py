"""The public surface, which outside programs are written against. It may grow, and never shrink.

tests/data/public-api.txt has a line for each public name. To accept an addition, run
`python tests/test_public_api.py > tests/data/public-api.txt`: the diff must take nothing away.
"""

import ast
import enum
import importlib
import inspect
import re
import textwrap
from pathlib import Path

import pytest

import dnnpy as dnn

PINNED = Path(__file__).parent / "data" / "public-api.txt"
MODULES = ("", ".post_ops", ".consumers", ".blas", ".checkpoints", ".torch", ".bench")
INTERNAL_PACKAGES = {"attrs", "cpu", "gpu", "primitives"}
MADE_BY_THE_LIBRARY = (
    dnn.AddressCall,
    dnn.Recording,
    dnn.BoundPrimitive,
    dnn.Descriptor,
    dnn.Pending,
    dnn.Primitive,
    dnn.Tuned,
)


def parameters(function):
    """Names, order, kinds and defaults: what a call depends on."""
    signature = inspect.signature(function)
    kept = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    kept = [p for p in kept if p.name not in ("self", "cls")]
    text = str(signature.replace(parameters=kept, return_annotation=signature.empty))
    return re.sub(r"<function (\w+) at \w+>", r"\1", text)


def member_names(kind):
    """With the attributes that its methods assign, and without those of foreign bases."""
    for base in kind.__mro__:
        if base.__module__.startswith("dnnpy"):
            yield from (*vars(base), *inspect.get_annotations(base))
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
                is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_stored and ast.unparse(node.value) == "self":
                    yield node.attr


def class_lines(path, kind):
    if issubclass(kind, Exception):
        yield f"{path}: {', '.join(base.__name__ for base in kind.__bases__)}"
        return
    is_opaque = kind in MADE_BY_THE_LIBRARY or issubclass(kind, enum.Enum)
    yield path + ("" if is_opaque else parameters(kind.__init__))
    names = set(member_names(kind))
    if issubclass(kind, dnn.Descriptor) and kind is not dnn.Descriptor:
        names -= set(member_names(dnn.Descriptor))
    for name in sorted(n for n in names if not n.startswith("_") or n == "__call__"):
        member = getattr(kind, name, None)
        is_method = inspect.isfunction(member) or inspect.ismethod(member)
        yield f"{path}.{name}{parameters(member) if is_method else ''}"


def surface(module_name):
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__):
        path, value = f"{module_name}:{name}", getattr(module, name)
        if inspect.isclass(value):
            yield from class_lines(path, value)
        else:
            yield path + (parameters(value) if callable(value) else "")


@pytest.mark.parametrize("module", [f"dnnpy{suffix}" for suffix in MODULES])
def test_the_surface_is_the_pinned_one(module):
    pinned = {line for line in PINNED.read_text().splitlines() if line.startswith(f"{module}:")}
    found = set(surface(module))
    assert not pinned - found, "these were removed or changed"
    assert not found - pinned, "these are new: pin them, or give them a leading underscore"


def test_nothing_else_looks_public():
    modules = {suffix.lstrip(".") for suffix in MODULES}
    visible = {name for name in vars(dnn) if not name.startswith("_")}
    assert visible - set(dnn.__all__) <= modules | INTERNAL_PACKAGES
    files = {path.stem for path in Path(dnn.__file__).parent.glob("[a-z]*") if path.stem != "py"}
    assert files <= modules | INTERNAL_PACKAGES


def test_every_descriptor_has_the_common_interface():
    for name in dnn.__all__:
        if name.endswith("Desc") and name != "MemoryDesc":
            kind = getattr(dnn, name)
            assert issubclass(kind, dnn.Descriptor)
            assert re.fullmatch(r"\(engine, .*\*, .*impl=None\)", parameters(kind)), name


if __name__ == "__main__":
    print(*(line for suffix in MODULES for line in surface(f"dnnpy{suffix}")), sep="\n")
