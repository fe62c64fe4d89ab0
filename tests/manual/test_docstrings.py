"""Every public name has a docstring with its parameters and an example, and the example runs."""

import dataclasses
import doctest
import importlib
import inspect
import pydoc
import re

import pytest

import fusedloss as fl

MODULES = [
    "fusedloss",
    *(
        f"fusedloss.{name}"
        for name in ("reference", "torch", "transformers", "jax", "dask", "boosting", "sklearn")
    ),
]


def members_of(cls):
    """The public methods and properties that a class has from this package, with their owners."""
    for name in dir(cls):
        if name.startswith("_") and name != "__call__":
            continue
        owner = next(base for base in cls.__mro__ if name in vars(base))
        member = vars(owner)[name]
        is_code = isinstance(member, property) or inspect.isroutine(member)
        # scikit-learn generates these for each estimator.
        is_generated = re.fullmatch(r"set_\w+_request", name)
        if is_code and not is_generated and owner.__module__.startswith("fusedloss"):
            yield f"{owner.__name__}.{name}", member


def public_names():
    found = {"FormulaLoss": fl.FormulaLoss}  # which `from_formula` returns
    for module in map(importlib.import_module, MODULES):
        found |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for thing in list(found.values()):
        if inspect.isclass(thing):
            found |= members_of(thing)
    return {name: code_of(thing) for name, thing in found.items()}


def code_of(thing):
    if isinstance(thing, property):
        return thing.fget
    # scikit-learn's `available_if` keeps a method as `fn`.
    return inspect.unwrap(getattr(thing, "fn", thing))


def section(docstring, title):
    found = re.search(rf"^{title}\n-+\n(.*?)(?=^[\w ]+\n-+\n|\Z)", docstring, re.M | re.S)
    return found[1] if found else ""


def run_examples(name, docstring):
    """In an empty namespace, so that each example has its own imports. Returns how many ran."""
    test = doctest.DocTestParser().get_doctest(docstring, {}, name, None, 0)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert not failed, "".join(report)
    return attempted


PUBLIC = public_names()
each_name = pytest.mark.parametrize("name", PUBLIC)


def test_the_walk_finds_classes_functions_methods_and_properties():
    expected = "Meter.mean Loss.__call__ fusedloss.softmax fusedloss.torch.Loss Objective.outputs"
    assert set(expected.split()) <= set(PUBLIC)
    assert any(name.endswith(".predict_proba") for name in PUBLIC)


@each_name
def test_the_example_runs(name):
    docstring = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    assert ">>>" in section(docstring, "Examples")
    assert run_examples(name, docstring)


@each_name
def test_each_argument_is_described(name):
    thing = PUBLIC[name]
    # Only `from_formula` makes a FormulaLoss.
    title = "Attributes" if thing is fl.FormulaLoss else "Parameters"
    entries = re.findall(r"^(\S[^:\n]*)", section(inspect.cleandoc(thing.__doc__), title), re.M)
    described = {word for entry in entries for word in re.findall(r"\w+", entry)}
    assert described == set(inspect.signature(thing).parameters) - {"self", "cls"}


@each_name
def test_the_source_can_be_read(name):
    thing = PUBLIC[name]
    assert re.search(rf"(def|class) {thing.__name__}\b", inspect.getsource(thing))


@each_name
def test_the_signature_is_readable(name):
    """An alias such as ArrayLike, once expanded, runs to hundreds of characters."""
    for parameter in inspect.signature(PUBLIC[name]).parameters.values():
        assert len(str(parameter)) < 80
        assert " at 0x" not in str(parameter)


@pytest.mark.parametrize("name", MODULES)
def test_a_modules_own_docstring(name):
    docstring = importlib.import_module(name).__doc__
    assert docstring
    run_examples(name, docstring)


def test_help_reads_as_the_manual_does():
    text = pydoc.render_doc(fl.CrossEntropy, renderer=pydoc.plaintext)
    assert "CrossEntropy(*, class_weight: 'ArrayLike | None' = None, ignore_index: 'int'" in text
    assert all(f"{item.name} : " in text for item in dataclasses.fields(fl.CrossEntropy))
    assert "numpy._typing" not in pydoc.render_doc(fl, renderer=pydoc.plaintext)
    assert set(fl.__all__) <= set(re.findall(r"\w+", fl.__doc__))
