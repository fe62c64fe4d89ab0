"""Second derivatives of `Loss`, against torch's own check by differences."""

import numpy as np
import pytest

import fusedloss as fl
from tests.catalogue import BY_NAME
from tests.helpers import assert_close, each
from tests.losses.test_hvp import WITH, WITHOUT, like
from tests.losses.test_linear import KINDS, layer_for

torch = pytest.importorskip("torch")

import fusedloss.torch as flt  # noqa: E402

each_reduction = pytest.mark.parametrize("reduction", ["mean", "none"])


def leaves(arrays):
    return tuple(torch.tensor(x, requires_grad=True) for x in arrays if x is not None)


def check_twice(loss, reduction, outputs, y):
    """Also through a function that is not linear, and with the vector's own derivative."""
    module, weights = flt.Loss(loss, reduction=reduction), torch.tensor([0.5, 0, 2.0]).double()

    def function(*outputs):
        return module(outputs, torch.tensor(y), sample_weight=weights)

    def total(*outputs):
        return function(*outputs).square().sum()

    assert torch.autograd.gradgradcheck(function, leaves(outputs), fast_mode=True)
    vector = leaves(like(outputs, np.random.default_rng(0)))
    _, product = torch.autograd.functional.hvp(total, leaves(outputs), vector)
    assert_close(product, torch.autograd.functional.vhp(total, leaves(outputs), vector)[1], 1e-10)


@each(WITH)
@each_reduction
def test_every_loss(entry, reduction, rng):
    check_twice(entry.loss, reduction, *entry.draw(rng, 3))


@each(KINDS)
@each_reduction
def test_after_a_layer(entry, reduction, rng):
    layer, y = layer_for(entry, rng, 3, 2)
    check_twice(fl.Linear(entry.loss), reduction, [x for x in layer if x is not None], y)


@each_reduction
def test_a_shared_output(reduction, rng):
    (mean, _), y = BY_NAME["heteroscedastic"].draw(rng, 3)
    check_twice(fl.HeteroscedasticNLL(), reduction, (mean, np.array(0.3)), y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_hessian(dtype):
    x, module = torch.tensor([1.0, 3], dtype=dtype), flt.Loss(fl.CrossEntropy())
    hessian = torch.autograd.functional.hessian(lambda x: module(x, torch.tensor(0)), x)
    expected = 0.1049935854 * np.array([[1, -1], [-1, 1]])
    assert_close(hessian.double(), expected, torch.finfo(dtype).eps * 2)


@each(WITHOUT)
def test_a_loss_with_no_hvp_is_refused(entry, rng):
    outputs, y = entry.draw(rng, 3)
    value = flt.Loss(entry.loss)(outputs := leaves(outputs), torch.tensor(y))
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(value, outputs, create_graph=True)


def test_a_third_derivative_is_refused():
    (x,) = leaves([np.ones(2)])
    (first,) = torch.autograd.grad(flt.Loss(fl.PoissonNLL())(x, x.detach()), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="third derivative"):
        second.sum().backward()
