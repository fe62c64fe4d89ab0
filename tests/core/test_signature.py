"""A loss is checked against its kernel's signature when it is made, and its plan is its call's."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest

import fusedloss as fl
from fusedloss._core import spec
from fusedloss._core.arrays import stand_in
from fusedloss._core.calls import plan
from tests.catalogue import ALL
from tests.helpers import assert_same, each

SQUARES = fl.from_formula(lambda y, p: (y - p) ** 2)
PROGRAM = SQUARES.spec.options["program"]


def declaring(declared):
    @dataclass(frozen=True, kw_only=True, repr=False)
    class Mine(fl.Loss):
        def _declare(self):
            return declared

    return Mine


@pytest.mark.parametrize(
    ("like", "change", "message"),
    [
        (fl.PoissonNLL(), {"kernel": "poison"}, "'poison', which is not listed"),
        (fl.PoissonNLL(), {"kernel": "gamma"}, r"\(log_mean\), but.*\(log_mean, log_shape\)"),
        (fl.GammaNLL(), {"kernel": "poisson"}, r"\(log_mean, log_shape\), but.*\(log_mean\)"),
        (fl.PoissonNLL(), {"outputs": ()}, r"the outputs \(\)"),
        (fl.PoissonNLL(), {"options": {"size": 1}}, r"options \(size\), but.*takes \(\)"),
        (fl.MSE(), {"options": {"curvature": 2}}, r"takes \(curvature, constant\)"),
        (fl.PoissonNLL(), {"target": spec.POSITIVE}, "takes a regression target"),
        (fl.PoissonNLL(), {"target": spec.CLASS}, "takes a regression target"),
        (SQUARES, {"outputs": (spec.Output("x"),) * 33}, "declares the outputs"),
        (SQUARES, {"outputs": (spec.Output("x"),) * 2}, "does not fit"),
        (SQUARES, {"options": {"program": PROGRAM._replace(register_count=2)}}, "does not fit"),
        (SQUARES, {"options": {"program": PROGRAM._replace(value_length=99)}}, "does not fit"),
    ],
)
def test_a_class_that_disagrees_with_its_kernel_cannot_be_made(like, change, message):
    assert declaring(like.spec)().output_names == like.output_names
    with pytest.raises((TypeError, ValueError), match=message):
        declaring(replace(like.spec, **change))()


@each(ALL)
@pytest.mark.parametrize("kind", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(), (5,), (0, 2), (3, 1, 2, 1)])
def test_the_plan_is_what_the_call_does(entry, kind, shape, rng):
    outputs, target = entry.draw(rng, shape, np.float32)
    outputs = tuple(x.astype(kind) for x in outputs)
    empty = tuple(stand_in(x.shape, x.dtype) for x in outputs)
    planned = plan(entry.loss, empty, stand_in(target.shape, target.dtype))
    values, grads = entry.loss.value_and_grad(outputs, target, reduction="none")

    assert (planned.samples, planned.value_dtype) == (values.shape, values.dtype.name)
    assert plan(entry.loss, empty).samples == planned.samples
    for p, (placement, grad) in enumerate(zip(planned.outputs, grads, strict=True)):
        assert (placement.shape, placement.grad_dtype) == (grad.shape, grad.dtype.name)
        assert_same(placement.restore(placement.align(grad)), grad)
        if placement.over_samples is not None:
            assert np.prod(planned.upstream_shape(p)) == values.size


def test_the_plan_of_packed_broadcast_and_shared_outputs():
    loss = fl.StudentTNLL()
    packed = plan(loss, stand_in((4, 5, 3, 1)), stand_in((4, 5)))
    assert (packed.packed, packed.outputs[0].core_axes) == (True, (2,))
    assert packed.upstream_shape(0) == (4, 5, 1, 1)

    broadcast = plan(loss, (0.0, stand_in((1, 5)), stand_in((4, 5))))
    assert broadcast.samples == (4, 5)
    assert [broadcast.upstream_shape(p) for p in range(3)] == [None, None, (4, 5)]

    layer = plan(fl.LinearCrossEntropy(), (stand_in((4, 2)), stand_in((7, 2)), None))
    assert (layer.outputs[1].over_samples, layer.outputs[2]) == (None, None)

    image = plan(fl.CrossEntropy(axis=1), stand_in((2, 3, 4)), stand_in((2, 3, 4)))
    assert (image.samples, image.target.aligned_shape) == ((2, 4), (2, 4, 3))
