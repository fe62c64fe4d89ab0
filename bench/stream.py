"""The streaming pass: the time that memory alone takes for a call's bytes."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import fusedloss as fl
from bench.contest import Contender


@cache
def _function() -> Any:
    source = Path(__file__).with_name("stream.cpp")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", f"{folder}/stream.so"], check=True)
        function = ctypes.CDLL(f"{folder}/stream.so").stream
    pointer, count, size = ctypes.c_void_p, ctypes.c_int, ctypes.c_long
    function.argtypes = [pointer, count, count, size, pointer, size, count]
    return function


def streaming(inputs: list[np.ndarray], written: int, reuse: bool) -> Contender:
    """Reads copies of the inputs, and writes `written` bytes to arrays that NumPy allocates."""
    size = min(max(x.nbytes for x in inputs), written or 2**62)
    reads = [np.ones(size // 4, np.uint32) for x in inputs for _ in range(x.nbytes // size)][
        :5
    ] or [np.ones(size // 4, np.uint32)]
    side = np.ones(max(0, sum(x.nbytes for x in inputs) - size * len(reads)) // 4, np.uint32)
    writes = min(3, round(written / size))
    kept = [np.ones_like(reads[0]) for _ in range(writes * reuse)]
    function, threads = _function(), fl.get_num_threads()
    pointers, side_pointer = (
        (ctypes.c_void_p * 8)(*(x.ctypes.data for x in reads)),
        side.ctypes.data,
    )

    def run() -> None:
        results = kept or [np.empty_like(reads[0]) for _ in range(writes)]
        for i, result in enumerate(results, len(reads)):
            pointers[i] = result.ctypes.data
        function(pointers, len(reads), writes, size // 4, side_pointer, side.size, threads)

    return run
