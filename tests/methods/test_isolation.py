"""A built-in method is written as a plug-in is, and nothing else depends on its name."""

import ast
from pathlib import Path

import pytest

import muskox
from muskox.config import names

SOURCE = Path(muskox.__file__).parent
MODULES = [path for path in SOURCE.rglob("*.py") if not path.stem.startswith("__")]
METHODS = [
    path
    for package in names.PACKAGES.values()
    for path in (SOURCE / package.replace(".", "/")).glob("*.py")
] + sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


@pytest.mark.parametrize("path", METHODS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_method_uses_the_public_interface_and_its_own_arithmetic_alone(path):
    imported = {node.module for node in nodes(path) if isinstance(node, ast.ImportFrom)}
    imported |= {
        each.name for node in nodes(path) if isinstance(node, ast.Import) for each in node.names
    }
    helpers = {
        "muskox.attacks.gradient.loop",
        "muskox.attacks.gradient.norms",
        "muskox.methods.objectives._terms",
        "muskox.methods.aggregators._robust",
    }
    assert {name for name in imported if name.startswith("muskox.")} <= {"muskox.plugins", *helpers}


def test_nothing_but_its_own_file_and_the_defaults_names_an_objective_or_a_rule():
    own = {*names.BUILT_IN["objective.name"], *names.BUILT_IN["server.aggregator"]} - {"fatcc"}
    naming = {
        path.name
        for path in MODULES
        if any(name in path.read_text() for name in own)  # parsing every file is slow
        for node in nodes(path)
        if isinstance(node, ast.Constant) and node.value in own
    }
    assert naming == {"settings.py", "surrogates.py"}  # a surrogate's recipe. fatcc is a suite too
