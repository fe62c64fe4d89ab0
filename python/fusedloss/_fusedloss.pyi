from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

MAX_OUTPUTS: int
MAX_TARGETS: int

# The fields of `Placement` in _core/plan.py.
_Placement: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...] | None, str]
# The weighted sum and the total weight, each as a float and a power of two.
_Totals: TypeAlias = tuple[float, int, float, int]

class Kernel:
    """A compiled kernel with its options. `_core/calls.py` describes the arguments."""

    def __init__(
        self,
        name: str,
        title: str,
        output_names: Sequence[str],
        options: Mapping[str, Any],
        in_double: bool = False,
        layer_outputs: int = 0,
        along_vector: bool = False,
        precision: str | None = None,
    ) -> None: ...
    @property
    def takes_one_array(self) -> bool: ...
    @property
    def target_count(self) -> int: ...
    @property
    def class_target(self) -> bool: ...
    @property
    def support(self) -> tuple[float, float, bool, bool]: ...
    @property
    def listed_statistics(self) -> list[tuple[str, bool, bool]]: ...
    def rescale(self, rows: Sequence[Sequence[float]], /) -> None: ...
    def statistics(
        self, outputs: Any, target: Any, wanted: Sequence[int], threads: int, /
    ) -> list[NDArray[Any]]: ...
    def statistics_grad(
        self,
        outputs: Any,
        target: Any,
        upstreams: tuple[Any, ...],
        wrt: Sequence[int] | None,
        out: Any,
        threads: int,
        /,
    ) -> Any: ...
    def plan(
        self, outputs: Any, target: Any, sample_weight: Any, /
    ) -> tuple[
        tuple[int, ...],
        str,
        bool,
        bool,
        tuple[_Placement | None, ...],
        _Placement | None,
        _Placement | None,
    ]: ...
    def value(
        self,
        outputs: Any,
        target: Any,
        sample_weight: Any,
        reduction: str,
        normalizer: Any,
        threads: int,
        /,
    ) -> Any: ...
    def value_and_grad(
        self,
        outputs: Any,
        target: Any,
        sample_weight: Any,
        reduction: str,
        normalizer: Any,
        wrt: Sequence[int] | None,
        out: Any,
        upstream: Any,
        threads: int,
        /,
    ) -> tuple[Any, Any]: ...
    def grad_and_hess(
        self, outputs: Any, target: Any, sample_weight: Any, out: Any, /
    ) -> tuple[Any, Any]: ...
    def totals(self, outputs: Any, target: Any, sample_weight: Any, threads: int, /) -> _Totals: ...
    def weigh(self, outputs: Any, target: Any, sample_weight: Any, threads: int, /) -> _Totals: ...
    def sample_weights(
        self, outputs: Any, target: Any, sample_weight: Any, threads: int, /
    ) -> NDArray[Any]: ...

def add_sparse_gram(
    sum: NDArray[Any],
    values: NDArray[Any],
    columns: NDArray[Any],
    starts: NDArray[Any],
    weights: NDArray[Any],
    /,
) -> None: ...
def view_tensor(tensor: Any, /) -> NDArray[Any]: ...
def copy_tensor(tensor: Any, most: int, /) -> NDArray[Any] | None: ...
def scalar_tensor(tensor_type: type, value: float, wide: bool, /) -> Any: ...
def advise_huge_pages(array: NDArray[Any], /) -> None: ...
def available_isas() -> list[str]: ...
def current_isa() -> str: ...
def use_isa(name: str, /) -> None: ...
def thread_count() -> int: ...
def set_thread_count(threads: int, /) -> None: ...
def set_torch_launcher(address: int, /) -> None: ...
def operations() -> list[tuple[str, int]]: ...
