"""The lab's packages import in one direction, and its functions are short."""

import ast
from pathlib import Path

import pytest

import ddqn_lab

ROOT = Path(ddqn_lab.__file__).parent
LAYERS = "errors config runtime envs learning evaluation storage training cli report plot".split()
MODULES = [path for path in ROOT.rglob("*.py") if not path.name.startswith("__")]
MAX_FUNCTION_LINES = 40


def get_layer(name):
    return LAYERS.index(name.removesuffix(".py"))


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.stem)
def test_source_imports_only_lower_layers(path):
    nodes = ast.walk(ast.parse(path.read_bytes()))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    layers = [get_layer(name.split(".")[1]) for name in names if name.startswith("ddqn_lab")]
    assert max(layers, default=0) <= get_layer(path.relative_to(ROOT).parts[0])


def test_source_functions_are_within_line_limit():
    nodes = [node for path in MODULES for node in ast.walk(ast.parse(path.read_bytes()))]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    lengths = {node.name: node.end_lineno - node.lineno + 1 for node in functions}
    assert {name: length for name, length in lengths.items() if length > MAX_FUNCTION_LINES} == {}
