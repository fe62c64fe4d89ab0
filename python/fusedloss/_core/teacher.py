"""A target that is itself a linear layer: a teacher's X, weight and bias.

A kernel has one target. So it takes the teacher's X as that, and the weight and the bias as two
further outputs, which get no gradient. The front ends make that change once, as a call comes in.
"""

from typing import Any

from fusedloss._core.spec import Spec
from fusedloss._fusedloss import Kernel

_TEACHER_WEIGHT = 4  # its place among the outputs, after the student's X, weight, bias and offset
_MEMBERS = _TEACHER_WEIGHT + 2


def teacher_members(spec: Spec) -> tuple[int, ...]:
    """The places of the teacher's weight and bias among the outputs, if the loss has them."""
    return tuple(range(_TEACHER_WEIGHT, _MEMBERS)) if spec.has_target_layer else ()


def with_teacher_in_outputs(spec: Spec, outputs: Any, target: Any) -> tuple[Any, Any]:
    """The outputs and the target as the kernel takes them. For most losses they are unchanged."""
    return _moved(outputs, target) if spec.has_target_layer else (outputs, target)


def _moved(outputs: Any, target: Any) -> tuple[Any, Any]:
    if not isinstance(outputs, tuple):
        return outputs, target  # for the kernel to refuse
    if len(outputs) == _MEMBERS and not isinstance(target, tuple):
        return outputs, target  # they have been moved already
    if not 2 <= len(outputs) <= _TEACHER_WEIGHT:
        raise ValueError(
            "the outputs must be the student's layer, (X, weight) or (X, weight, bias), but they "
            f"are a tuple of length {len(outputs)}"
        )
    if target is None:
        return outputs, target
    rule = "target must be the teacher's layer, a tuple (X, weight) or (X, weight, bias)"
    if not isinstance(target, tuple):
        raise TypeError(f"{rule}, not {type(target).__name__}")
    if len(target) not in (2, 3) or target[0] is None or target[1] is None:
        raise ValueError(f"{rule}, but it has {sum(x is not None for x in target)} array(s)")
    X, weight, bias = (*target, None)[:3]
    return (*(*outputs, None, None)[:_TEACHER_WEIGHT], weight, bias), X


class KernelWithTeacher(Kernel):
    """It takes the teacher's layer as the target, too."""

    def plan(self, outputs: Any, target: Any, *others: Any) -> Any:
        return super().plan(*_moved(outputs, target), *others)

    def value(self, outputs: Any, target: Any, *others: Any) -> Any:
        return super().value(*_moved(outputs, target), *others)

    def totals(self, outputs: Any, target: Any, *others: Any) -> Any:
        return super().totals(*_moved(outputs, target), *others)

    def statistics(self, outputs: Any, target: Any, *others: Any) -> Any:
        return super().statistics(*_moved(outputs, target), *others)

    def value_and_grad(self, outputs: Any, target: Any, *others: Any) -> Any:
        members, X = _moved(outputs, target)
        *options, wrt, out, upstream, threads = others
        if members is outputs:
            return super().value_and_grad(outputs, target, *others)
        count = len(outputs)
        if wrt is not None and any(member not in range(count) for member in wrt):
            raise ValueError(
                f"wrt must be a tuple of positions in the tuple of outputs, but it is {wrt}"
            )
        if out is not None:
            if not isinstance(out, tuple) or len(out) != count:
                raise TypeError(f"out must be a tuple of {count} arrays, like the outputs")
            out = (*out, *[None] * (_MEMBERS - count))
        arguments = (*options, wrt, out, upstream, threads)
        value, grads = super().value_and_grad(members, X, *arguments)
        return value, grads[:count]
