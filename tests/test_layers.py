"""Imports point one way: that of the table in docs/architecture.md."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "polyhead"
APART = [{"cpu", "cuda"}, {"nn", "hf"}, {"inspect", "convert", "distributed", "bench"}]
UPWARDS = ("nn.attention", "distributed.layer")  # The one exception, made on first use.


def imported(node, modules):
    """The modules of polyhead that a file imports, other than for annotations. Its `__init__` is ""."""
    if isinstance(node, (ast.Import, ast.ImportFrom)):
        assert not getattr(node, "level", 0), "imports are absolute"
        for alias in node.names:
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            package, _, inner = name.partition(".")
            if package == "polyhead":
                yield inner if inner in modules else inner.rpartition(".")[0]
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported(child, modules)


@pytest.fixture(scope="module")
def imports():
    files = {
        ".".join(part for part in path.relative_to(SOURCE).with_suffix("").parts if part != "__init__"): path
        for path in SOURCE.rglob("*.py")
    }
    found = {name: set(imported(ast.parse(path.read_bytes()), files)) for name, path in files.items()}
    found[UPWARDS[0]].remove(UPWARDS[1])
    return found


@pytest.fixture(scope="module")
def layers():
    """The row of each package or top-level module. `__init__` offers those of `public`."""
    section = (ROOT / "docs" / "architecture.md").read_text("utf-8").split("## Packages")[1].split("\n## ")[0]
    cells = [line.split("|")[2] for line in section.splitlines() if line.startswith("|")]
    rows = {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)`", cell)}
    return {**rows, "": rows["public"]}


def top(module):
    return module.partition(".")[0]


def test_the_table_lists_every_module(imports, layers):
    assert not set(map(top, imports)) - set(layers)


def test_imports_keep_to_the_layers(imports, layers):
    def allowed(user, used):
        return user == used or (layers[used] <= layers[user] and not any({user, used} <= x for x in APART))

    assert not [(user, x) for user, used in imports.items() for x in used if not allowed(top(user), top(x))]


@pytest.mark.parametrize("unit", [str, top], ids=["modules", "packages"])
def test_no_import_goes_in_a_circle(imports, unit):
    order = graphlib.TopologicalSorter()
    for user, used in imports.items():
        order.add(unit(user), *set(map(unit, used)) - {unit(user)})
    assert set(order.static_order()) == set(map(unit, imports))
