"""For a loss with no layer, whose Hessian has a block for each sample."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from fusedloss._core.arrays import as_array
from fusedloss._core.hessians.classes import of_classes
from fusedloss._core.hessians.request import Request
from fusedloss._core.spec import Spec
from fusedloss._fusedloss import Kernel
from fusedloss._programs.program import Program, along_vector

_kernels: WeakKeyDictionary[Spec, Kernel] = WeakKeyDictionary()


def kernel_along_vector(spec: Spec) -> Kernel:
    """It takes a vector's members and then the outputs, in which its gradient is the product.

    With a layer, those are the layer's outputs, which are twice as many.
    """
    kernel = _kernels.get(spec)
    if kernel is None:
        names, options = [output.name for output in spec.outputs], dict(spec.options)
        if isinstance(program := options.get("program"), Program):
            options["program"] = along_vector(program)
        kernel = Kernel(
            spec.kernel,
            "hvp",
            names if spec.layer_outputs else 2 * names,
            options,
            in_double=spec.in_double,
            layer_outputs=2 * spec.layer_outputs,
            along_vector=True,
        )
        _kernels[spec] = kernel
    return kernel


def needs_no_plan(spec: Spec, members: Any, vector: Any) -> bool:
    """Whether these are an array for each output and its like, which the kernel can check alone."""
    if spec.layer_outputs or spec.target.kind == "class" or type(vector) is not tuple:
        return False
    if not len(members) == len(vector) == len(spec.outputs):
        return False
    for x, v in zip(members, vector, strict=True):
        if not (type(x) is type(v) is np.ndarray and x.shape == v.shape and v.dtype.kind == "f"):
            return False
    return True


def of_arrays(
    spec: Spec,
    members: Any,
    vector: Any,
    target: Any,
    *,
    sample_weight: Any,
    reduction: str,
    normalizer: Any,
    upstream: Any,
    wrt: Iterable[int],
    out: Any = None,
) -> tuple[Any, ...]:
    """A product, or None, for each output of a loss of independent samples."""
    count = len(members)
    _, grads = kernel_along_vector(spec).value_and_grad(
        (*vector, *members),
        target,
        sample_weight,
        reduction,
        normalizer,
        [count + member for member in wrt],
        out and (*[None] * count, *out),
        upstream,
        0,
    )
    return tuple(grads[count:])


def of_samples(request: Request) -> list[Any]:
    """A product, or None, for each member."""
    spec, placement = request.loss.spec, request.plan.outputs[0]
    if spec.target.kind == "class":
        return [of_classes(request)]
    count = len(spec.outputs)

    def run(vector: Any, members: Any, *, wrt: Any, out: Any) -> list[Any]:
        products = of_arrays(
            spec,
            members,
            [0.0 if x is None else x for x in vector],
            request.target,
            sample_weight=request.sample_weight,
            reduction=request.reduction,
            normalizer=request.normalizer,
            upstream=request.upstream,
            wrt=wrt,
            out=out,
        )
        return list(products)

    if not (request.plan.packed and placement):
        return run(request.vector, request.members, wrt=request.wrt, out=None)

    def columns(x: Any) -> list[Any]:
        before = (slice(None),) * placement.core_axes[0]
        return [None if x is None else x[(*before, p, ...)] for p in range(count)]

    outputs = as_array(request.members[0], "outputs")
    product = np.empty_like(outputs, "f8" if placement.grad_dtype == "float64" else "f4")
    run(columns(request.vector[0]), columns(outputs), wrt=range(count), out=columns(product))
    return [request.as_gradient(product, 0)]
