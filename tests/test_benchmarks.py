"""The benchmarks are too slow for CI, but a renamed import must not break them unnoticed."""

import ast
from pathlib import Path
from pkgutil import resolve_name

import pytest

BENCHMARKS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("path", BENCHMARKS, ids=lambda path: path.name)
def test_benchmark_imports_only_names_that_exist(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(("lesionkit", "benchmarks", "tests")):
            for alias in node.names:
                assert resolve_name(f"{node.module}.{alias.name}") is not None
