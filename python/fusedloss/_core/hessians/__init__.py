"""Exact Hessians times a vector. They go by a loss's spec, so a recorded graph has them too."""

from collections.abc import Sequence
from typing import Any

from fusedloss._core import calls
from fusedloss._core.arrays import refuse_list
from fusedloss._core.hessians.layer import of_layer
from fusedloss._core.hessians.request import Request, checked_members, checked_vector
from fusedloss._core.hessians.samples import needs_no_plan, of_arrays, of_samples
from fusedloss._core.loss import Loss


def has_hessian(loss: Loss) -> bool:
    return loss.spec.has_hessian and loss.spec.exact_gradient


def hessian_product(
    loss: Loss,
    outputs: Any,
    target: Any,
    vector: Any,
    *,
    sample_weight: Any = None,
    reduction: str = "mean",
    normalizer: Any = None,
    upstream: Any = None,
    wrt: Sequence[int] | None = None,
    slopes: Any = None,
) -> Any:
    """`loss.hvp`, with `upstream` and `wrt` as `calls.evaluate` takes them.

    For a loss with a layer, a vector `slopes` gets each sample's weighted gradient times `vector`.
    """
    if not has_hessian(loss):
        reason = "" if loss.spec.exact_gradient else ", because its gradient is not its value's"
        raise NotImplementedError(f"{loss!r} has no hvp{reason}")
    is_tuple = type(outputs) is tuple
    members, moves = (outputs, vector) if is_tuple else ((outputs,), (vector,))
    try:
        if needs_no_plan(loss.spec, members, moves):
            products: Sequence[Any] = of_arrays(
                loss.spec,
                members,
                moves,
                target,
                sample_weight=sample_weight,
                reduction=reduction,
                normalizer=normalizer,
                upstream=upstream,
                wrt=checked_members(wrt, len(members)),
            )
            return products if is_tuple else products[0]
        layout = calls.plan(loss, outputs, target, sample_weight)
        calls.check_loss(loss, reduction)
        refuse_list(vector, len(loss.spec.outputs), name="vector")
        members = outputs if layout.is_tuple else (outputs,)
        request = Request(
            loss=loss,
            plan=layout,
            members=members,
            vector=checked_vector(vector, layout),
            target=target,
            sample_weight=sample_weight,
            reduction=reduction,
            normalizer=normalizer,
            upstream=upstream,
            wrt=checked_members(wrt, len(members)),
        )
        products = of_layer(request, slopes) if loss.spec.layer_outputs else of_samples(request)
    except (ValueError, TypeError):
        # The loss itself names a bad value by its place among the caller's arrays.
        calls.totals(loss, outputs, target, sample_weight=sample_weight)
        raise
    products = [x if member in request.wrt else None for member, x in enumerate(products)]
    return tuple(products) if layout.is_tuple else products[0]
