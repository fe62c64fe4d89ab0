"""For a loss with no layer, whose Hessian has a block for each sample."""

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
    """It takes a vector's members and then the outputs, in which its gradient is the product."""
    if spec not in _kernels:
        names = 2 * [output.name for output in spec.outputs]
        if isinstance(program := spec.options.get("program"), Program):
            options = {"program": along_vector(program)}
            _kernels[spec] = Kernel(spec.kernel, "hvp", names, options, in_double=True)
        else:
            _kernels[spec] = Kernel(spec.kernel, "hvp", names, spec.options, along_vector=True)
    return _kernels[spec]


def of_samples(request: Request) -> list[Any]:
    """A product, or None, for each member."""
    spec, placement = request.loss.spec, request.plan.outputs[0]
    if spec.target.kind == "class":
        return [of_classes(request)]
    count = len(spec.outputs)

    def run(vector: Any, members: Any, *, wrt: Any, out: Any) -> list[Any]:
        _, grads = kernel_along_vector(spec).value_and_grad(
            (*(0.0 if x is None else x for x in vector), *members),
            request.target,
            request.sample_weight,
            request.reduction,
            request.normalizer,
            [count + member for member in wrt],
            out and (*[None] * count, *out),
            request.upstream,
            0,
        )
        return list(grads[count:])

    if not (request.plan.packed and placement):
        return run(request.vector, request.members, wrt=request.wrt, out=None)

    def columns(x: Any) -> list[Any]:
        before = (slice(None),) * placement.core_axes[0]
        return [None if x is None else x[(*before, p, ...)] for p in range(count)]

    outputs = as_array(request.members[0], "outputs")
    product = np.empty_like(outputs, "f8" if placement.grad_dtype == "float64" else "f4")
    run(columns(request.vector[0]), columns(outputs), wrt=range(count), out=columns(product))
    return [request.as_gradient(product, 0)]
