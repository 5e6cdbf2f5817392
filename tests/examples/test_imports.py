import ast
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_examples_import_only_public_names():
    reference = (ROOT / "docs/api.md").read_text()
    imports = [
        (path.name, node.module, alias.name)
        for path in ROOT.glob("examples/*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("greenroom")
        for alias in node.names
    ]
    private = [
        (file, module, name)
        for file, module, name in imports
        if f"## `{module}`" not in reference or name not in import_module(module).__all__
    ]
    assert imports and not private
