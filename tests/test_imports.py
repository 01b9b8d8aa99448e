"""Rules for the structure of the source. It is parsed, so imports inside functions count too."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import lesionkit
from lesionkit.tasks.registry import TASKS

SOURCE = Path(lesionkit.__file__).parent
# Each package may import only itself and those before it.
LAYERS = (
    *("__version__", "errors", "utils", "config", "data", "metrics", "ops", "nn", "tasks", "runs", "reporting"),
    *("studies", "hardware", "models", "inference", "explanation", "training", "workflows", "api", "server", "cli"),
    "__main__",
)
TORCH_FREE_PACKAGES = ("utils", "config", "data", "metrics", "tasks", "runs", "reporting", "studies")
TREES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_bytes()
    )
    for path in sorted(set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"})
}


def list_imports(tree):
    """Yield the dotted name of everything that `tree` imports from lesionkit."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "relative import"
            prefix = [node.module] if isinstance(node, ast.ImportFrom) else []
            names = (".".join([*prefix, alias.name]) for alias in node.names)
            yield from (name for name in names if name.split(".")[0] == "lesionkit")


def get_layer(name):
    return LAYERS.index([*name.split("."), "cli"][1])  # the bare package reaches everything below the command line


def test_no_package_imports_a_later_layer():
    imports = [(module, name) for module, tree in TREES.items() for name in list_imports(tree)]
    assert [(module, name) for module, name in imports if get_layer(name) > get_layer(module)] == []


def test_modules_have_no_import_cycle():
    graph = {
        module: {name if name in TREES else name.rpartition(".")[0] for name in list_imports(tree)} - {module}
        for module, tree in TREES.items()
    }
    assert set(TREES) <= set(TopologicalSorter(graph).static_order())


def test_torch_free_packages_import_without_torch():
    modules = [module for module in TREES if module.split(".")[1] in TORCH_FREE_PACKAGES]
    subprocess.run(
        [sys.executable, "-c", f"import sys, {', '.join(modules)}; sys.exit('torch' in sys.modules)"], check=True
    )


def test_no_python_code_outside_tasks_compares_a_task_name():
    comparisons = [
        f"{module}:{node.lineno}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if module.split(".")[1] != "tasks"
        and isinstance(node, ast.Compare | ast.MatchValue | ast.Dict | ast.Subscript)
        and any(isinstance(child, ast.Constant) and child.value in TASKS for child in ast.walk(node))
    ]
    assert comparisons == []


def test_no_template_or_script_outside_tasks_quotes_a_task_name():
    paths = [
        path
        for suffix in ("html", "js")
        for path in SOURCE.rglob(f"*.{suffix}")
        if SOURCE / "tasks" not in path.parents
    ]
    assert paths
    assert [path.name for path in paths if re.search(f"[\"']({'|'.join(TASKS)})[\"']", path.read_text("utf-8"))] == []
