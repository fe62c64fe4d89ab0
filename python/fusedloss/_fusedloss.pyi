from collections.abc import Sequence
from typing import Any

MAX_OUTPUTS: int

class Kernel:
    """`threads` is 0 for the pool's own count; any other count prefers torch's threads."""

    def __init__(
        self,
        name: str,
        title: str,
        output_names: Sequence[str],
        options: Sequence[float] = (),
        axis: int = -1,
        ignore_index: float = -100,
        class_weight: Any = None,
        program: Any = None,
        in_double: bool = False,
    ) -> None: ...
    def check(
        self, outputs: Any, target: Any, sample_weight: Any, /
    ) -> tuple[tuple[int, ...], str]:
        """Checks types and shapes only. Gives the samples' shape and the values' dtype."""
    def value(
        self,
        outputs: Any,
        target: Any,
        sample_weight: Any,
        reduction: str,
        normalizer: float | None,
        threads: int,
        /,
    ) -> Any: ...
    def value_and_grad(
        self,
        outputs: Any,
        target: Any,
        sample_weight: Any,
        reduction: str,
        normalizer: float | None,
        wrt: Sequence[int] | None,
        out: Any,
        threads: int,
        /,
    ) -> tuple[Any, Any]: ...
    def grad_and_hess(
        self, outputs: Any, target: Any, sample_weight: Any, out: Any, /
    ) -> tuple[Any, Any]: ...
    def totals(
        self, outputs: Any, target: Any, sample_weight: Any, threads: int, /
    ) -> tuple[float, float]: ...
    def weigh(
        self, outputs: Any, target: Any, sample_weight: Any, threads: int, /
    ) -> tuple[float, float]: ...

def available_isas() -> list[str]: ...
def current_isa() -> str: ...
def use_isa(name: str, /) -> None: ...
def thread_count() -> int: ...
def set_thread_count(threads: int, /) -> None: ...
def set_torch_launcher(address: int, /) -> None: ...
def operation_names() -> list[str]: ...
