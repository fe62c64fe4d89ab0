"""The streaming pass: the time that memory alone takes for a call's bytes."""

import ctypes
import subprocess
import tempfile
import timeit
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import fusedloss as fl
from bench.contest import Contender

LINE = 64  # bytes
# The fields of `Way` in stream.cpp: the piece, and whether to prefetch and to bypass the cache.
WAYS = list(product([4, 16, 1024], [0, 1], [0, 1]))


@cache
def _function() -> Any:
    source = Path(__file__).with_name("stream.cpp")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", f"{folder}/stream.so"], check=True)
        function = ctypes.CDLL(f"{folder}/stream.so").stream
    pointer, count = ctypes.c_void_p, ctypes.c_int
    function.argtypes = [pointer, count, count, pointer, count]
    return function


def _whole_lines(array: np.ndarray) -> tuple[int, int]:
    """The address and the number of the cache lines that lie within a contiguous array."""
    skipped = -array.ctypes.data % LINE
    return array.ctypes.data + skipped, max(0, array.nbytes - skipped) // LINE


def streaming(inputs: list[np.ndarray], written: list[int], reuse: bool) -> Contender:
    """The fastest of several ways to read the inputs, and to write new arrays of so many bytes."""
    reads = [x if x.flags.forc else x.copy() for x in inputs]
    kept = [np.ones(size, np.uint8) for size in written] if reuse else None
    function, threads = _function(), fl.get_num_threads()
    arrays = (ctypes.c_long * 2 * (len(reads) + len(written)))(*map(_whole_lines, reads))

    def run(way: Any) -> None:
        results = kept or [np.empty(size, np.uint8) for size in written]
        for i, result in enumerate(results, len(reads)):
            arrays[i] = _whole_lines(result)
        function(arrays, len(reads), len(written), way, threads)

    passes = [partial(run, (ctypes.c_long * 3)(*way)) for way in WAYS if written or not way[2]]
    return min(passes, key=lambda one: min(timeit.repeat(one, number=1, repeat=4)))
