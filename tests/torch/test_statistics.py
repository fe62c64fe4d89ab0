"""`statistics`, and a teacher's layer as the target, against torch's own derivatives."""

import numpy as np
import pytest

import fusedloss as fl
from tests.helpers import assert_close, each
from tests.scoring import BY_NAME, SCORERS, SMOOTH, TAUGHT

torch = pytest.importorskip("torch")
flt = pytest.importorskip("fusedloss.torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from tests.torch.tensors import arrays, leaves, traced  # noqa: E402


def draw(entry, rng, shape=(3, 5)):
    outputs, target = entry.draw(rng, shape)
    is_layer = isinstance(target, tuple)
    return leaves(outputs), tuple(map(torch.tensor, target)) if is_layer else torch.tensor(target)


def with_gradients(found, outputs):
    smooth = [x for name, x in found.items() if name in SMOOTH]
    total = sum(
        (x * torch.arange(x.numel()).add(i).cos().view(x.shape)).sum() for i, x in enumerate(smooth)
    )
    return arrays([*found.values(), *torch.autograd.grad(total, outputs)])


def exported(function):
    class Module(torch.nn.Module):
        def forward(self, outputs, target):
            return function(outputs, target)

    return lambda *arguments: torch.export.export(Module(), arguments).module()(*arguments)


WAYS = {
    "eager": lambda function: function,
    "compile": lambda function: traced(function, dynamic=True),
    "export": exported,
    "checkpoint": lambda function: lambda *x: checkpoint(function, *x, use_reentrant=False),
    "autocast": torch.autocast("cpu"),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@each(SCORERS)
@each_way
def test_every_statistic_and_its_gradient(entry, way, rng):
    (outputs, target), loss = draw(entry, rng), entry.loss
    found = way(lambda x, y: flt.statistics(loss, x, y))(outputs, target)
    expected = entry.textbook(torch, outputs, target)
    assert [x.dtype for x in found.values()] == [x.dtype for x in expected.values()]
    assert [x.requires_grad for x in found.values()] == [name in SMOOTH for name in found]
    assert_close(with_gradients(found, outputs), with_gradients(expected, outputs), 1e-11)


def test_two_losses_in_one_compiled_graph(rng):
    plain, softened = BY_NAME["linear_plain"].loss, BY_NAME["linear_softened"].loss
    outputs, labels = draw(BY_NAME["linear_plain"], rng)

    def both(first, second):
        found = flt.statistics(first, outputs, labels, ["entropy", "rank"])
        return found | flt.statistics(second, outputs, labels, ["log_prob"])

    compiled = torch.compile(both, fullgraph=True)
    for losses in ((plain, softened), (softened, plain)):
        results = (with_gradients(function(*losses), outputs) for function in (compiled, both))
        assert_close(*results, 1e-12)


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_a_narrow_frozen_layer_and_an_ignored_row(narrow, rng):
    entry = BY_NAME["linear_plain"]
    outputs, labels = draw(entry, rng)
    hidden, weight, bias = (x.detach().to(narrow) for x in outputs)
    wide = tuple(x.double().requires_grad_() for x in (hidden, weight, bias))
    entry.textbook(torch, wide, labels)["entropy"].sum().backward()
    hidden[-1, -1] = torch.nan
    found = flt.statistics(entry.loss, (hidden.requires_grad_(), weight, bias), labels, "entropy")
    found["entropy"].backward(torch.where(labels == -100, torch.inf, 1))
    assert (found["entropy"].dtype, hidden.grad.dtype) == (torch.float32, narrow)
    assert_close(arrays([hidden.grad]), arrays([wide[0].grad]), torch.finfo(narrow).eps)


def test_a_symbolic_trace():
    loss, logits, labels = fl.CrossEntropy(), torch.eye(2, 3), torch.tensor([0, 2])
    traced = torch.fx.symbolic_trace(lambda x, y: flt.statistics(loss, x, y)["log_prob"])
    assert_close(
        arrays([traced(logits, labels)]), arrays([logits.log_softmax(1)[[0, 1], labels]]), 1e-6
    )


def test_what_is_not_supported_says_so():
    logits, labels = torch.zeros(2, 3, requires_grad=True), torch.tensor([0, 1])

    def entropy(x):
        return flt.statistics(fl.CrossEntropy(), x, labels)["entropy"].sum()

    with pytest.raises(RuntimeError, match=r"statistics does not support torch\.func"):
        torch.func.grad(entropy)(logits)
    with pytest.raises(RuntimeError, match="statistics does not support create_graph"):
        torch.autograd.grad(entropy(logits), logits, create_graph=True)
    with pytest.raises(ValueError, match=r"target\.detach"):
        flt.statistics(fl.KLDivergence(), logits, logits)


@each(TAUGHT)
@each_way
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_module_with_a_teachers_layer(entry, way, reduction, rng):
    outputs, teacher = draw(entry, rng)
    module, weights = flt.Loss(entry.loss, reduction), torch.tensor([1, 0, 2.0]).double()
    found = way(lambda x, y: module(x, y, weights))(outputs, teacher)
    losses = entry.textbook(torch, outputs, teacher)["divergence"] * weights[:, None]
    expected = losses if reduction == "none" else losses.sum() / 15
    assert_close(*(with_gradients({"divergence": x}, outputs) for x in (found, expected)), 1e-11)


def test_a_teacher_that_requires_a_gradient_is_refused(rng):
    entry = BY_NAME["linear_kl"]
    outputs, (X, weight, _) = draw(entry, rng)
    module = flt.Loss(entry.loss)
    with pytest.raises(ValueError, match=r"target\[1\]\.detach"):
        module(outputs, (X, weight.requires_grad_()))
    with torch.no_grad():
        assert np.isclose(module(outputs[:2], (X, weight)), entry.loss(outputs[:2], (X, weight)))
