"""Computes a graph's value on arrays."""

from functools import lru_cache
from typing import Any

from fusedloss._fusedloss import Kernel
from fusedloss._programs.graph import Nodes
from fusedloss._programs.program import assemble


@lru_cache(maxsize=64)
def _kernel(nodes: Nodes, count: int) -> Kernel:
    program = assemble(nodes, count, differentiate=False)
    return Kernel("formula", "from_formula", ["x"] * count, {"program": program}, in_double=True)


def evaluate(nodes: Nodes, arrays: tuple[Any, ...]) -> Any:
    """The arrays have one shape, and are the inputs from 1 on."""
    return _kernel(nodes, len(arrays)).value(arrays, arrays[0], None, "none", None, 0)
