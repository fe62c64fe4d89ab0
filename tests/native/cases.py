"""Known values for every kernel, for CPUs that run only under emulation.

The reference always runs natively, since an emulator's faults can reach NumPy too. With no argument
this prints the cases for check_kernels.cpp, and with `pickle` for a second run whose argument is
the instruction set that the installed package must have chosen.
"""

import pickle
import sys

import numpy as np

import fusedloss as fl
from fusedloss import reference
from fusedloss._core.calls import plan
from tests.catalogue import ALL
from tests.helpers import TOLERANCE, assert_close


def cases():
    """Ordinary samples, with a NaN that is masked and one that is not, and a masked class."""
    rng = np.random.default_rng(0)
    for entry in ALL:
        for dtype in (np.float32, np.float64):
            outputs, target = entry.draw(rng, 203, dtype)
            weights = rng.random(203) * (np.arange(203) != 5)
            outputs[0][5] = np.nan
            if entry.name.startswith(("cross_entropy_3", "mixture")):
                outputs[0][np.flatnonzero(target != 1), 1] = -np.inf
            if not plan(entry.loss, outputs).outputs[0].core_axes:
                outputs[-1][9] = np.nan
            options = {"sample_weight": weights, "reduction": "none"}
            expected = reference.value_and_grad(entry.loss, outputs, target, **options)
            yield entry.loss, outputs, target, weights, dtype, *expected


def line(array):
    array = np.asarray(array, float)
    print(array.size, *map(repr, array.ravel().tolist()))


def print_for_cpp():
    for loss, outputs, target, weights, dtype, values, grads in cases():
        options = dict(loss.spec.options)
        if "program" in options:  # check_kernels.cpp reads numbers only
            continue
        class_weights = options.pop("class_weight", None) or []
        print(loss.spec.kernel, int(dtype == np.float64), len(outputs), TOLERANCE[dtype])
        print(loss.spec.layer_outputs)
        print(len(options), *(f"{name} {float(value)!r}" for name, value in options.items()))
        for array in (class_weights, target, weights, values):
            line(array)
        for output, grad in zip(outputs, grads, strict=True):
            line(output)
            line(grad)


def check_package(isa):
    assert fl.info()["isa"] == isa
    known = pickle.load(sys.stdin.buffer)
    for loss, outputs, target, weights, dtype, values, grads in known:
        actual = loss.value_and_grad(outputs, target, sample_weight=weights, reduction="none")
        assert_close((actual[0], *actual[1]), (values, *grads), TOLERANCE[dtype])
    print(f"{isa}: {len(known)} passed, 0 failed")


if __name__ == "__main__":
    if len(sys.argv) == 1:
        print_for_cpp()
    elif sys.argv[1] == "pickle":
        pickle.dump(list(cases()), sys.stdout.buffer)
    else:
        check_package(sys.argv[1])
