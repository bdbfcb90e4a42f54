"""Rules for src/ that the linters cannot see."""

import ast
import graphlib
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "src"
MODULES = {
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text(encoding="utf-8")
    )
    for path in SOURCE.rglob("*.py")
}


def imported_by(tree):
    """Wherever the import stands. A string that names a submodule counts as one."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in MODULES or name == "softnpu._C" else node.module
        elif isinstance(node, ast.Constant) and node.value in MODULES and "." in node.value:
            yield node.value


def undocumented_in(scope):
    for node in scope.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            if not ast.get_docstring(node):
                yield node.name
            if isinstance(node, ast.ClassDef):
                yield from (f"{node.name}.{name}" for name in undocumented_in(node))


def test_no_modules_import_each_other_in_a_circle():
    """import-linter looks among siblings, and not between a package and its own modules."""
    graph = {name: set(imported_by(tree)) & MODULES.keys() for name, tree in MODULES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("softnpu._backend") < order.index("torch_npu")


def test_private_modules_have_docstrings_too():
    """ruff passes over them, though they define all of torch.npu."""
    private = {name: tree for name, tree in MODULES.items() if "._" in name}
    assert [name for name, tree in private.items() if not ast.get_docstring(tree)] == []
    assert [(name, it) for name, tree in private.items() for it in undocumented_in(tree)] == []
