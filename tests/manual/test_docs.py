"""The manual's code runs, and the package is what the manual says."""

import ast
import importlib.metadata
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusedloss as fl
from tests.bounds import FUNCTIONS, LOSSES
from tests.helpers import run_python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    printed = run_python("\n".join([*blocks(page), "print('ran')"]), cwd=tmp_path)
    assert printed.endswith("ran")
    for shown in blocks(page, "text"):
        assert " ".join(shown.split()) in " ".join(printed.split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            assert re.search(
                rf"^#+ `?{anchor.replace('-', '[ -]')}`?$",
                target.read_text(),
                re.MULTILINE | re.IGNORECASE,
            )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("demo", "accuracy 9"),
        ("train_torch", "differ by at most"),
        ("boosted_intervals", "90% interval holds"),
    ],
)
def test_examples_run(name, expected, tmp_path):
    assert expected in subprocess.check_output(
        [sys.executable, ROOT / f"examples/{name}.py"], cwd=tmp_path, text=True
    )


def test_the_benchmark_runs(tmp_path):
    options = ["--quick", "--filter", "^cross-entropy/32 x 10,", "--output", tmp_path / "run.json"]
    subprocess.run([sys.executable, "-m", "bench", *options], cwd=ROOT, check=True)
    assert "32 x 10, with gradient" in (tmp_path / "run.md").read_text()
    assert "differs" not in (tmp_path / "run.md").read_text()


def test_all_is_the_documented_interface():
    assert set(re.findall(r"`fl\.(\w+)", (ROOT / "docs/reference.md").read_text())) == set(
        fl.__all__
    )


def test_the_version_is_the_packages():
    assert re.fullmatch(r"\d+\.\d+\.\d+", fl.__version__)
    assert fl.__version__ == fl.info()["version"] == importlib.metadata.version("fusedloss")


def test_the_stub_matches_the_module():
    def declared(nodes):
        """By name. The stub's own type aliases are private."""
        by_name = {
            getattr(node, "name", None) or node.target.id: node
            for node in nodes
            if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.AnnAssign)
        }
        return {name: node for name, node in by_name.items() if is_public(name)}

    def is_public(name):
        return name == "__init__" or not name.startswith("_")

    stub = declared(ast.parse(Path(fl.__file__).with_name("_fusedloss.pyi").read_text()).body)
    module = fl._fusedloss
    for owner, nodes in ((module, stub), (module.Kernel, declared(stub["Kernel"].body))):
        assert set(nodes) == set(filter(is_public, vars(owner)))
        for name, node in nodes.items():
            if not isinstance(node, ast.FunctionDef):
                continue
            is_property = "property" in map(ast.unparse, node.decorator_list)
            assert isinstance(vars(owner)[name], property) == is_property, name
            count = len(node.args.posonlyargs + node.args.args)
            if inspect.ismethoddescriptor(vars(owner)[name]) and not vars(owner)[name].__doc__:
                with pytest.raises(TypeError, match=f"expected {count - 1} arguments"):
                    getattr(fl.MSE()._kernel, name)()
            elif not is_property:
                assert getattr(owner, name).__doc__.splitlines()[0].count(": ") == count, name


def test_the_documented_bounds_are_the_tested_ones():
    page = (ROOT / "docs/accuracy.md").read_text()
    assert all(
        f"| `{name}` | {span} | {bound} |" in page for name, (span, bound) in FUNCTIONS.items()
    )
    assert all(f"| `{name}` | {a} / {b} |" in page for name, (a, b) in LOSSES.items())


def with_the_denominator_of_0_1(loss):
    """The changelog's upgrade step for probabilities with class weights."""

    def call(outputs, target, **options):
        if loss.class_weight is not None and np.ndim(target) == 2:
            options["normalizer"] = (target @ loss.class_weight).sum()
        return loss(outputs, target, **options)

    return call


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/data/*.pickle")), ids=lambda path: path.stem
)
@pytest.mark.filterwarnings("ignore:Trying to unpickle")
def test_stored_pickles_open(path):
    """Each holds triples: an object, an expression in it, and what that gave when it was stored."""
    for stored, expression, expected in pickle.loads(path.read_bytes()):
        if isinstance(stored, fl.CrossEntropy) and expression.startswith("x("):
            stored = with_the_denominator_of_0_1(stored)
        np.testing.assert_allclose(eval(expression, {"x": stored, "np": np}), expected, rtol=1e-12)
