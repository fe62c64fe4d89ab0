"""Inputs that a fused loss can easily get wrong, on each way that a call can take."""

import copy
import inspect
import math
import pickle

import numpy as np
import pytest

import fusedloss as fl
from tests.helpers import assert_close

torch = pytest.importorskip("torch")
flt = pytest.importorskip("fusedloss.torch")
F = torch.nn.functional

from tests.torch import transforms as t  # noqa: E402
from tests.torch.cases import CASES, DROP_INS  # noqa: E402
from tests.torch.tensors import traced  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

WAYS = {
    "eager": t.unchanged,
    "checkpoint": t.checkpointed(use_reentrant=False),
    "compile": t.compiled("aot_eager"),
    "export": t.exported(),
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
each_size = pytest.mark.parametrize("rows", [4, 12_000])
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def assert_same_results(actual, expected, tolerance=1e-10):
    for a, b in zip(actual, expected, strict=True):
        assert_close(a.detach(), b.detach(), tolerance)


def by_labels(function):
    return lambda x, live, **options: function(x, torch.where(live, 1, -100), **options)


def by_weights(function):
    def masked(x, live, **options):
        return function(x, torch.ones_like(x), weight=live[:, None].expand_as(x) * 1.0, **options)

    return masked


def with_layer(x, labels, **options):
    return flt.linear_cross_entropy(x, torch.eye(3, dtype=x.dtype), labels, **options)


MASKED = {
    "cross_entropy": by_labels(flt.cross_entropy),
    "layer": by_labels(with_layer),
    "mse": by_weights(flt.mse_loss),
    "binary": by_weights(flt.binary_cross_entropy_with_logits),
}
each_masked = pytest.mark.parametrize("function", MASKED.values(), ids=MASKED)


@each_masked
@each_size
@each_way
def test_a_masked_row_ignores_an_infinite_upstream_gradient(function, rows, way):
    x, live = leaf(rows, 3), torch.arange(rows) % 2 == 0
    run = way(lambda x, live: function(x, live, reduction="none").sqrt().sum(), (x.detach(), live))
    (grad,) = torch.autograd.grad(run(x, live), x)
    alone = function(x[live], live[live], reduction="none").sqrt().sum()
    assert not grad[~live].any()
    assert_same_results([grad], torch.autograd.grad(alone, x))


@each_masked
@each_size
@each_way
def test_an_empty_mean_ignores_an_infinite_upstream_gradient(function, rows, way):
    x, live = leaf(rows, 3), torch.zeros(rows, dtype=torch.bool)
    value = way(function, (x.detach(), live))(x, live)
    assert value == 0
    assert not torch.autograd.grad(value.sqrt(), x)[0].any()


@each_size
@each_way
def test_a_live_sample_passes_an_infinite_upstream_gradient_on(rows, way):
    x, weight = torch.zeros(rows, 3, requires_grad=True), torch.ones(rows, 3)
    run = way(lambda x, w: flt.mse_loss(x, 0 * w, weight=w, reduction="none"), (x.detach(), weight))
    assert torch.autograd.grad(run(x, weight).sqrt().sum(), x)[0].isnan().all()


@each_size
def test_masks_outlast_a_change_of_the_labels(rows):
    x, labels = leaf(rows, 3), torch.arange(rows) % 2 * -100
    values = flt.cross_entropy(x, labels, reduction="none")
    labels.zero_()
    (grad,) = torch.autograd.grad(values.sqrt().sum(), x)
    assert grad[::2].all() and grad.isfinite().all() and not grad[1::2].any()


@each_masked
@each_size
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_nan_in_a_masked_row_reaches_no_derivative(function, rows, reduction):
    live = torch.arange(rows) % 2 == 0
    clean = leaf(rows, 3).detach()
    dirty = torch.where(live[:, None], clean, math.nan)

    def loss(x):
        return function(x, live, reduction=reduction)

    actual, expected = (t.penalty(loss, (x,), ())[:3] for x in (dirty, clean))
    assert all(x.isfinite().all() for x in actual)
    assert_same_results(actual, expected)


@each_size
def test_a_second_derivative_of_a_changed_input_is_an_error(rows):
    x = leaf(rows, 3)
    logits = x * 1
    value = flt.cross_entropy(logits, torch.zeros(rows, dtype=torch.long))
    logits.detach().zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        torch.autograd.grad(value, x, create_graph=True)


def test_one_tensor_in_two_places_has_the_right_second_derivative():
    def of(module):
        return lambda x: module.gaussian_nll_loss(x, 2 * x.detach(), x)

    x = torch.rand(5, dtype=torch.float64) + 1
    assert_same_results(t.penalty(of(flt), (x,), ()), t.penalty(of(F), (x,), ()))


@each_case
@each_size
def test_inputs_stay_resizable(case, rows):
    inputs, constants = case.draw(rows)
    t.backward(case.ours, inputs, constants)
    for x in (*inputs, *constants):
        x.untyped_storage().resize_(0)
        assert x.untyped_storage().nbytes() == 0


@each_size
def test_a_weight_may_be_freed_and_gathered_again_as_in_fsdp(rows):
    hidden, weight, labels = leaf(rows, 3), leaf(5, 3), torch.randint(5, (rows,))
    values = flt.linear_cross_entropy(hidden, weight, labels, reduction="none")
    shard, storage = weight.detach().clone(), weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(shard.nbytes)
    weight.data.copy_(shard)
    expected = F.linear_cross_entropy(hidden, weight, labels, reduction="sum")
    assert_same_results(
        *(torch.autograd.grad(x, (hidden, weight)) for x in (values.sum(), expected))
    )


@each_size
def test_a_target_from_inference_mode(rows):
    x = leaf(rows, 3)
    with torch.inference_mode():
        q = torch.rand(rows, 3, dtype=x.dtype)
    values = flt.cross_entropy(x, q), F.cross_entropy(x, q.clone())
    assert_same_results(*(torch.autograd.grad(value, x) for value in values))


@pytest.mark.parametrize("case", [*DROP_INS, CASES[-1]], ids=lambda case: case.name)
def test_rows_that_depend_on_the_data(case):
    (inputs, constants), letters = case.draw(6), case.inputs + case.constants
    kept = torch.tensor([True, False, True, True, False, True])

    def on_kept_rows(function):
        return lambda *arguments: function(
            *[x if c.isupper() else x[kept] for c, x in zip(letters, arguments, strict=True)]
        ).sum()

    actual = t.backward(traced(on_kept_rows(case.ours)), inputs, constants)
    assert_same_results(actual, t.backward(on_kept_rows(case.own), inputs, constants))


@pytest.mark.parametrize("function", [flt.cross_entropy, flt.Loss(fl.CrossEntropy())])
def test_a_length_that_depends_on_the_data_meets_a_fixed_one(function):
    x, labels = leaf(5, 4), torch.tensor([0, 3, 1])
    kept = torch.tensor([True, False, True, True, False])
    actual = t.backward(traced(lambda x: function(x[kept], labels)), (x,), ())
    assert_same_results(actual, t.backward(lambda x: F.cross_entropy(x[kept], labels), (x,), ()))


@each_way
def test_what_a_kernel_rejects_is_torchs_in_a_graph_too(way):
    x, labels, weight = leaf(4, 3), torch.tensor([0, 1, 2, 0]), torch.tensor([3.0, -1, 2]).double()
    run = way(flt.cross_entropy, (x.detach(), labels, weight.abs()))
    assert_same_results(*(t.backward(f, (x,), (labels, weight)) for f in (run, F.cross_entropy)))
    with pytest.raises(IndexError, match="out of bounds"):
        run(x, labels + 1, weight.abs())


@each_way
def test_float32_soft_labels_with_smoothing(way):
    data = torch.tensor([[1.0, 3]]), torch.tensor([[0.25, 0.75]])
    value = way(lambda x, q: flt.cross_entropy(x, q, label_smoothing=0.1), data)(*data)
    assert_close(value, 0.6769280, 1e-6)


@each_way
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_sum_beyond_the_range_is_infinite(way, dtype):
    x, labels = torch.zeros(100, 3, dtype=dtype), torch.zeros(100, dtype=torch.long)
    x[:, 1] = torch.finfo(dtype).min
    run = way(lambda *a: flt.cross_entropy(*a, label_smoothing=0.1, reduction="sum"), (x, labels))
    assert run(x, labels) == math.inf


def test_an_exported_program_follows_its_inputs_dtype():
    data = torch.randn(4, 3), torch.tensor([0, 1, 2, 0])
    wide = data[0].double(), data[1]
    assert_close(t.exported()(flt.cross_entropy, data)(*wide), F.cross_entropy(*wide), 1e-13)


def test_an_exported_loss_refuses_a_target_that_needs_a_gradient():
    program = t.exported()(flt.Loss(fl.MSE()), (torch.ones(2), torch.ones(2)))
    with pytest.raises(RuntimeError, match="gradient for a target"):
        program(torch.ones(2), torch.ones(2, requires_grad=True))


def test_a_graph_holds_its_loss_as_plain_data():
    graph = t.made_fx()(flt.Loss(fl.GammaNLL(shape=2)), (torch.ones(2), torch.ones(2)))
    assert '"kernel":"gamma' in graph.code


@pytest.mark.parametrize("case", DROP_INS, ids=lambda case: case.name)
def test_patched_over_torch(case, monkeypatch):
    inputs, constants = case.draw(4)
    expected = t.backward(case.own, inputs, constants), t.func_grad(case.own, inputs, constants)
    for name in set(flt.__all__) & set(vars(F)):
        monkeypatch.setattr(F, name, getattr(flt, name))
    for function in (case.ours, t.tagged(case.ours, ()), traced(case.ours)):
        assert_same_results(t.backward(function, inputs, constants), expected[0])
    assert_same_results(t.func_grad(case.ours, inputs, constants), expected[1])
    assert traced(torch.nn.MSELoss())(torch.ones(2), torch.zeros(2)) == 1


def test_a_repeated_call_follows_its_arguments():
    x, labels, weight = leaf(4, 3), torch.tensor([0, 1, 2, 0]), torch.ones(3, dtype=torch.float64)
    for _ in range(12):
        weight[0] += 1
        assert_same_results(*([m.cross_entropy(x, labels, weight)] for m in (flt, F)))
    narrow = x.bfloat16()
    assert flt.cross_entropy(narrow, labels).dtype == torch.bfloat16
    with torch.autocast("cpu"):
        assert flt.cross_entropy(narrow, labels).dtype == torch.float32


def test_a_learnable_option_is_refused():
    with pytest.raises(TypeError, match="temperature"):
        flt.Loss(fl.CrossEntropy(temperature=torch.nn.Parameter(torch.ones(()))))


def test_other_kinds_of_target_for_the_module():
    x, criterion = torch.zeros(2), flt.Loss(fl.MSE(), "sum")
    for target in ([1, 2], np.array([1, 2], ">f4"), np.array([2.0, 1])[::-1]):
        assert criterion(x, target) == 5
    assert traced(lambda x: criterion(x, [1.0, 2.0]))(x) == 5
    with pytest.raises(TypeError, match="sparse"):
        criterion(x, x.to_sparse())
    with pytest.raises(TypeError, match="real numbers"):
        criterion(x, x.to(torch.complex64))


@pytest.mark.parametrize(
    ("name", "options", "case"),
    [
        ("CrossEntropyLoss", {"weight": torch.rand(5).double(), "label_smoothing": 0.1}, "l"),
        ("MSELoss", {"reduction": "sum"}, "p"),
        ("GaussianNLLLoss", {"full": True, "eps": 0.5}, "xp"),
        ("BCEWithLogitsLoss", {"weight": torch.rand(5), "pos_weight": torch.rand(5)}, "p"),
    ],
)
def test_a_stand_in_is_torchs_class(name, options, case):
    ours, own = getattr(flt, name)(**options), getattr(torch.nn, name)(**options)
    assert isinstance(ours, type(own))
    assert repr(ours) == repr(own)
    assert inspect.signature(type(ours)) == inspect.signature(type(own))
    assert [*inspect.signature(ours.forward).parameters] == [
        *inspect.signature(own.forward).parameters
    ]
    torch.testing.assert_close(ours.state_dict(), own.state_dict())
    ours.load_state_dict(own.state_dict())
    stored = pickle.dumps(ours)
    assert b"fusedloss.torch._" not in stored
    data = CASES[0]._replace(constants=case).draw(4)
    for twin in (
        pickle.loads(stored),
        copy.deepcopy(ours),
        ours if name == "GaussianNLLLoss" else torch.jit.script(ours),  # nor can torch's be
        traced(ours),
        torch.fx.symbolic_trace(ours),
    ):
        assert_same_results(t.backward(twin, *data), t.backward(own, *data), 1e-6)


def _classes(function, x, **options):
    return function(x, torch.arange(len(x)) % 3, **options)


def _like(function, x, **options):
    return function(x, torch.full_like(x, 0.25), **options)


CALLS = {
    "cross_entropy": _classes,
    "mse_loss": _like,
    "binary_cross_entropy_with_logits": _like,
    "gaussian_nll_loss": lambda f, x, **options: f(
        x, x.detach() / 2, torch.ones_like(x), **options
    ),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16])
def test_a_program_exported_in_16_bits_follows_a_later_autocast(name, kind):
    class Criterion(torch.nn.Module):
        def forward(self, x):
            return CALLS[name](getattr(flt, name), x, reduction="sum")

    x = torch.linspace(-30, 30, 900).reshape(300, 3).to(kind)
    program = torch.export.export(Criterion(), (x,)).module()
    assert program(x).dtype == kind
    with torch.autocast("cpu", dtype=kind):
        found, eager = program(x), Criterion()(x)
        assert found.dtype == CALLS[name](getattr(F, name), x, reduction="sum").dtype
    assert found == eager


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("rows", [4, 2000])
@pytest.mark.parametrize("transform", ["vmap", "dual level"])
def test_a_checkpoint_whose_backward_pass_alone_is_transformed(name, rows, transform):
    x = torch.linspace(-2, 2, 3 * rows, dtype=torch.float64).reshape(rows, 3).requires_grad_()
    (expected,) = torch.autograd.grad(CALLS[name](getattr(F, name), x), x)
    value = torch.utils.checkpoint.checkpoint(
        CALLS[name], getattr(flt, name), x, use_reentrant=False
    )
    if transform == "vmap":
        found = torch.vmap(lambda u: torch.autograd.grad(value, x, u)[0])(x.new_ones(2))[1]
    else:
        with torch.autograd.forward_ad.dual_level():
            (found,) = torch.autograd.grad(value, x)
    assert_close(found, expected, 1e-12)


def test_batched_backward_through_a_compiled_layer():
    layer = [torch.randn(n, 5, dtype=torch.float64, requires_grad=True) for n in (4, 3)]

    def rows_of_the_jacobian(function):
        losses = function(*layer, torch.tensor([0, 1, 2, 0]), reduction="none")
        return torch.autograd.grad(losses, layer, torch.eye(4).double(), is_grads_batched=True)

    compiled = torch.compile(flt.linear_cross_entropy, backend="aot_eager", fullgraph=True)
    assert_close(
        rows_of_the_jacobian(compiled), rows_of_the_jacobian(F.linear_cross_entropy), 1e-12
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_scripting_when_patched_over_torch(monkeypatch):
    monkeypatch.setattr(F, "cross_entropy", flt.cross_entropy)
    x, labels = torch.tensor([[1.0, 3.0]]), torch.tensor([0])
    assert torch.jit.script(torch.nn.CrossEntropyLoss())(x, labels) == pytest.approx(2.126928)


def test_options_that_torch_refuses():
    x, labels = torch.ones(2, 3), torch.tensor([0, 2])
    flt.cross_entropy(x, labels, ignore_index=2)
    for bad in (2.0, 2**63):
        with pytest.raises((TypeError, ValueError, RuntimeError)):
            flt.cross_entropy(x, labels, ignore_index=bad)
    with pytest.raises((TypeError, AttributeError)):
        flt.linear_cross_entropy(x, torch.ones(3, 3), labels, options=3)
