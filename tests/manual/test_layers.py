"""Each layer of the source uses only those before it, and knows a loss only by what it declares."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest

import fusedloss as fl
from tests.catalogue import ALL

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python/fusedloss"

ADAPTERS = ["torch", "transformers", "jax", "dask", "boosting", "sklearn"]
PYTHON_LAYERS = [
    *["_fusedloss", "_programs", "_core", "_fitting", "losses", "formula", "__init__", "reference"],
    *ADAPTERS,
    "__main__",
]
KERNEL_LAYERS = ["simd", "math", "memory", "loops", "losses", "formula"]


def each_file(paths):
    return pytest.mark.parametrize("path", sorted(paths), ids=lambda p: str(p.relative_to(ROOT)))


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def nodes_of(path):
    return ast.walk(ast.parse(path.read_text()))


def imported_layers(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, second, *_ in ((*name.split("."), None) for name in names):
            if top == "fusedloss":
                yield second if second in PYTHON_LAYERS else "__init__"


@each_file(PACKAGE.rglob("*.py"))
def test_python_imports_only_earlier_layers(path):
    allowed = PYTHON_LAYERS[: PYTHON_LAYERS.index(layer_of(path)) + 1]
    assert set(imported_layers(path)) <= set(allowed)


def folders_allowed_in(parts):
    """For a file with this path under cpp/. "" is cpp/ itself, which holds the interface."""
    if parts[0] == "kernels":
        count = KERNEL_LAYERS.index(parts[1]) + 1 if len(parts) > 2 else len(KERNEL_LAYERS)
        own = ["kernels"] if len(parts) == 2 else []
        return {"", *own, *(f"kernels/{name}" for name in KERNEL_LAYERS[:count])}
    if len(parts) == 1:
        return {""}
    runtime = {"", "runtime", "runtime/platform"}
    return {"runtime": runtime, "bindings": {"", "runtime", "bindings"}}[parts[0]]


@each_file((ROOT / "cpp").rglob("*.[ch]pp"))
def test_cpp_includes_only_earlier_layers(path):
    """Includes are written from cpp/, so each names its layer."""
    parts, text = path.relative_to(ROOT / "cpp").parts, path.read_text()
    for name in re.findall(r'^\s*#\s*include\s*"(.*?)"', text, re.MULTILINE):
        assert (ROOT / "cpp" / name).is_file(), name
        assert "/".join(name.split("/")[:-1][:2]) in folders_allowed_in(parts), name
    if parts[0] != "bindings":
        assert not re.search(r"#\s*include\s*<(pybind11|Python\.h)", text)


def private_names_of_losses():
    names = {name for entry in ALL for name in dir(entry.loss)}
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def is_a_loss(node):
    return bool(re.search(r"loss\)?$", ast.unparse(node)))


@each_file(path for path in PACKAGE.rglob("*.py") if layer_of(path) in ["_fitting", *ADAPTERS])
def test_adapters_know_a_loss_only_by_what_is_public(path):
    private = private_names_of_losses()
    classes = {type(entry.loss).__name__ for entry in ALL}
    assert {"_kernel", "_declare"} <= private
    assert fl.CrossEntropy.__name__ in classes
    for node in nodes_of(path):
        where = f"line {getattr(node, 'lineno', '')}"
        if isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-z]\w*", node.attr):
            assert not is_a_loss(node.value), where
            assert node.attr not in private or ast.unparse(node.value) in ("self", "cls"), where
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            if node.func.id in ("getattr", "hasattr"):
                assert not is_a_loss(node.args[0]), where
            if node.func.id in ("isinstance", "issubclass"):
                assert not classes & set(re.findall(r"\w+", ast.unparse(node.args[1]))), where
