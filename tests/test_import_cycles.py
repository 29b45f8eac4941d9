"""No file imports itself by way of others. Unlike import-linter's rules, this counts imports under `TYPE_CHECKING`."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = ["app", "cli", "client", "core", "engine", "kernels", "migrations", "protocol", "store", "workers"]


def import_graph(root):
    files = {
        ".".join(["slackwater", *path.relative_to(root).with_suffix("").parts]).removesuffix(".__init__"): path
        for package in PACKAGES
        for path in (root / package).rglob("*.py")
    }

    def imported(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            return [name if name in files else node.module for name in names]
        return []

    return {
        module: {name for node in ast.walk(ast.parse(path.read_bytes())) for name in imported(node) if name in files}
        for module, path in files.items()
    }


def test_no_file_imports_itself_by_way_of_others():
    graph = import_graph(ROOT)
    assert "slackwater.engine.execution.grammar" in graph["slackwater.engine.execution.request_state"]
    TopologicalSorter(graph).prepare()


def test_a_cycle_through_a_function_and_type_checking_is_found(tmp_path):
    (core := tmp_path / "core").mkdir()
    (core / "a.py").write_text("def f():\n    from slackwater.core import b\n")
    (core / "b.py").write_text("if TYPE_CHECKING:\n    from slackwater.core.a import f\n")
    with pytest.raises(CycleError):
        TopologicalSorter(import_graph(tmp_path)).prepare()
