import subprocess
import sys
import textwrap

import numpy as np
import pytest

from fusedloss import reference

# Against the float64 reference, on ordinary data. tests/bounds.py has the strict bounds.
TOLERANCE = {np.float32: 1e-5, np.float64: 1e-11}


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


def members(x):
    return x if isinstance(x, tuple) else (x,)


def assert_close(actual, expected, tolerance):
    """Relative to each element, plus the typical element, since gradients pass through 0."""
    for a, b in zip(members(actual), members(expected), strict=True):
        a, b = np.asarray(a).astype(np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        sizes = np.abs(b[np.isfinite(b) & (b != 0)])
        floor = tolerance * sizes.mean() if sizes.size else 0
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=floor)


def assert_same(actual, expected):
    for a, b in zip(members(actual), members(expected), strict=True):
        if isinstance(a, tuple):
            assert_same(a, b)
        else:
            np.testing.assert_array_equal(a, b)


def check(loss, outputs, target, dtype, **options):
    """Compares value and gradient with the reference, and returns them."""
    value, grad = loss.value_and_grad(outputs, target, **options)
    expected_value, expected_grad = reference.value_and_grad(loss, outputs, target, **options)
    assert_close(value, expected_value, TOLERANCE[dtype])
    assert_close(grad, expected_grad, TOLERANCE[dtype])
    assert_close(loss(outputs, target, **options), value, 1e-14)
    return value, grad


def _unaligned(x):
    moved = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def _inside(index):
    def view(x):
        larger = np.zeros([2 * n + 2 for n in x.shape], x.dtype)
        part = larger[(*(index(n) for n in x.shape), ...)]
        part[...] = x
        return part

    return view


# Each returns the same numbers, held in another way.
LAYOUTS = {
    "plain": lambda x: x.copy(),
    "fortran": lambda x: np.array(x, order="F"),
    "reversed": lambda x: np.flip(np.flip(x).copy()) if x.ndim else x,
    "strided": _inside(lambda n: slice(0, 2 * n, 2)),
    "sliced": _inside(lambda n: slice(1, n + 1)),
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()) if x.dtype.kind != "V" else x,
    "unaligned": _unaligned,
    "read_only": _read_only,
}


def run_python(code, timeout=120, **options):
    """What a fresh interpreter prints."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()
