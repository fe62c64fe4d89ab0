"""The module for any loss, and what autograd needs from it and from the drop-ins."""

import copy
import math
import pickle

import numpy as np
import pandas as pd
import pytest

import fusedloss as fl
from fusedloss import reference
from tests.catalogue import ALL, BY_NAME, GUMBEL
from tests.helpers import assert_close, assert_same, each, run_python

torch = pytest.importorskip("torch")
flt = pytest.importorskip("fusedloss.torch")
F = torch.nn.functional

from tests.torch.tensors import arrays, leaves  # noqa: E402


@each(ALL)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_loss_with_any_upstream_gradient(entry, reduction, rng):
    (outputs, target), weights = entry.draw(rng, (4, 5)), rng.random(4)
    upstream = rng.standard_normal((4, 5) if reduction == "none" else ())
    tensors = leaves(outputs)
    value = flt.Loss(entry.loss, reduction)(tensors, torch.tensor(target), torch.tensor(weights))
    assert_close(
        value.detach(),
        entry.loss(outputs, target, sample_weight=weights, reduction=reduction),
        1e-15,
    )
    grads = torch.autograd.grad(value, tensors, torch.tensor(upstream))
    if reduction == "mean":
        _, expected = reference.value_and_grad(entry.loss, outputs, target, sample_weight=weights)
        expected = tuple(upstream * grad for grad in expected)
    else:
        _, expected = reference.value_and_grad(
            entry.loss, outputs, target, sample_weight=weights[:, None] * upstream, reduction="sum"
        )
    assert_close(arrays(grads), expected, 1e-11)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "shapes", [[(3, 4, 2)], [(2,)], [(3, 4, 1), (3, 1)], [(3, 4), ()], [(3, 4), (1, 4)]]
)
def test_packed_and_broadcast_outputs(shapes, reduction, rng):
    y, tensors = (
        torch.tensor(rng.standard_normal((3, 4))),
        leaves(rng.standard_normal(s) for s in shapes),
    )
    for loss in (fl.HeteroscedasticNLL(), GUMBEL):
        module = flt.Loss(loss, reduction)
        with torch.no_grad():
            assert module(tensors if len(tensors) > 1 else tensors[0], y).isfinite().all()
        assert torch.autograd.gradcheck(
            lambda *x, f=module: f(x if len(x) > 1 else x[0], y),
            tensors,
            check_undefined_grad=False,
        )


def test_backward_twice_after_other_steps():
    x = torch.tensor([0.5, -1], requires_grad=True)
    logits = x.tanh()
    before = logits.detach().clone()
    value = 3 * flt.cross_entropy(logits, torch.tensor(0))
    for times in (1, 2):
        value.backward(retain_graph=True)
        assert_close(x.grad, times * np.array([-0.5362409311, 0.2863603296]), 1e-6)
    assert_close(value.detach(), 0.7735310461, 1e-6)
    assert torch.equal(logits, before)


def test_a_leaf_never_shares_a_gradient_that_is_used_again():
    x = torch.tensor([1.0, 3], requires_grad=True)
    value = flt.Loss(fl.MSE())(x, torch.zeros(2))
    value.backward(retain_graph=True)
    x.grad.zero_()
    value.backward()
    assert x.grad.tolist() == [1, 3]
    with pytest.raises(RuntimeError, match="second time"):
        value.backward()


def test_a_different_upstream_gradient_for_each_row():
    x = torch.tensor([[1.0, 3], [2, 1]], requires_grad=True)
    flt.cross_entropy(x, torch.tensor([1, 0]), reduction="none").backward(torch.tensor([2, -0.5]))
    assert_close(x.grad, np.outer([0.2384058440, 0.1344707107], [1, -1]), 1e-6)


def test_an_input_changed_in_place_does_not_change_the_gradient():
    x, y = torch.tensor([1.0, 3], requires_grad=True), torch.zeros(2)
    prediction = x + 0
    value = flt.Loss(fl.MSE())(prediction, y)
    prediction.detach().zero_(), y.add_(7)
    value.backward()
    assert x.grad.tolist() == [1, 3]
    hidden, labels = torch.ones(2, 2, requires_grad=True), torch.tensor([0, 1])
    values = flt.Loss(fl.LinearCrossEntropy(), "none")((hidden, torch.eye(2)), labels)
    labels.zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        values.sum().backward()


def test_forward_mode_is_never_silently_zero():
    with torch.autograd.forward_ad.dual_level():
        x = torch.autograd.forward_ad.make_dual(torch.zeros(1), torch.ones(1))
        value = flt.binary_cross_entropy_with_logits(x, torch.zeros(1))
        assert torch.autograd.forward_ad.unpack_dual(value).tangent == 0.5
        with pytest.raises(RuntimeError, match="forward-mode"):
            flt.Loss(fl.MSE())(x, torch.zeros(1))


def test_only_wanted_gradients_are_made(rng):
    outputs, labels = BY_NAME["linear"].draw(rng, 5)
    hidden, weight, _ = leaves(outputs)
    module = flt.Loss(fl.LinearCrossEntropy())
    value = module((hidden, weight.detach()), labels)
    assert [grad is None for grad in value.grad_fn.saved_tensors] == [False, True]
    with torch.no_grad():
        assert module((hidden, weight), labels).grad_fn is None


def test_loss_scaling_rescues_float16_gradients():
    x = torch.full((100_000,), 1e-3, dtype=torch.float16, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        value = flt.mse_loss(x, torch.zeros_like(x))
    assert value.dtype == torch.float32
    (value * 2.0**16).backward()
    assert_close(x.grad[:1], [2**16 * 2e-8], 1e-3)


def test_targets_that_are_not_tensors():
    x, y = torch.zeros(2, dtype=torch.float64), pd.Series([0.1, 0.3], index=[1, 0])
    assert_same(flt.Loss(fl.MSE(), "none")(x, y, sample_weight=2), 2 * y.to_numpy() ** 2)


def test_the_documented_differences_from_torch():
    def both(name, x, *rest, **options):
        for module in (F, flt):
            leaf = torch.tensor(x, requires_grad=True)
            value = getattr(module, name)(leaf, *map(torch.tensor, rest), **options)
            yield value.item(), torch.autograd.grad(value, leaf)[0].isfinite().all().item()

    inf, nan = math.inf, math.nan
    for results, theirs, ours in [
        (both("cross_entropy", [[1.0, 2]], [-100]), (nan, True), 0),
        (both("cross_entropy", [[0.0, 0], [nan, 0]], [0, -100]), (math.log(2), False), math.log(2)),
        (both("cross_entropy", [0, -inf], [1.0, 0]), (nan, True), 0),
        (both("cross_entropy", [0, -inf], 0, label_smoothing=0.1), (inf, True), 0),
        (both("cross_entropy", [-inf, -inf], 0), (nan, False), inf),
        (both("binary_cross_entropy_with_logits", [inf], [1.0]), (nan, True), 0),
        (both("cross_entropy", [20.0, 0], 0), (0, True), math.exp(-20)),
    ]:
        np.testing.assert_allclose(list(results), [theirs, (ours, True)], rtol=1e-6)


def test_the_modules_errors_and_copies():
    module, x = flt.Loss(fl.MSE(), "sum"), torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match=r"CPU tensors.*meta"):
        module(torch.ones(2, device="meta"), x)
    with pytest.raises(ValueError, match=r"target.detach\(\)"):
        module(x, x)
    with pytest.raises(ValueError, match=r"\(2, 1\).*\(2, 3\)"):
        flt.Loss(fl.MSE(), "none")(x[:, None], torch.ones(2, 3))
    with pytest.raises(ValueError, match="reduction"):
        flt.Loss(fl.MSE(), "max")
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert twin(x, torch.zeros(2)) == 2
    assert flt.Loss(fl.MSE())(x, [0, 0], normalizer=torch.tensor(4)) == 0.5


def test_a_tuple_is_never_read_as_one_output():
    x = torch.ones((), requires_grad=True)
    with pytest.raises(ValueError, match="one output"):
        flt.Loss(fl.MSE())((x, x), torch.zeros(2))


def test_the_loss_can_be_replaced():
    module = flt.Loss(fl.MSE())
    module.loss = fl.LaplaceNLL(scale=0.5)
    assert module(torch.tensor([3.0]), torch.zeros(1)) == 6


def test_a_pickle_holds_public_names_only():
    stored = pickle.dumps(flt.Loss(fl.GammaNLL(shape=2), "sum"))
    assert b"fusedloss.torch._" not in stored
    assert b"_portable" not in stored
    assert repr(pickle.loads(stored)) == "Loss(GammaNLL(shape=2.0), reduction='sum')"


class Losses(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return flt.cross_entropy(torch.zeros(4096, 64), torch.zeros(4096, dtype=torch.long))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers():
    Losses()[0]
    values = list(torch.utils.data.DataLoader(Losses(), num_workers=2, timeout=60))
    assert_close(torch.cat(values), [math.log(64)] * 4, 1e-6)


def test_runs_on_torchs_threads_with_the_same_bits():
    code = """
        import os, torch, fusedloss as fl, fusedloss.torch as flt
        x, y = torch.randn(3000, 1000, dtype=torch.float64), torch.randint(1000, (3000,))
        fl.set_num_threads(8)
        values = []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            x.exp()
            before = len(os.listdir("/proc/self/task"))
            values.append(flt.cross_entropy(x, y).item())
            assert len(os.listdir("/proc/self/task")) == before
        print(values == [fl.CrossEntropy()(x.numpy(), y.numpy())] * 2)
    """
    assert_same(run_python(code), "True")
