"""Known values for every kernel, for CPUs that run only under emulation.

With no arguments it prints them for check_kernels.cpp. With `--check ISA` it checks the installed
package, which must have chosen that instruction set.
"""

import sys

import numpy as np

import fusedloss as fl
from fusedloss import reference
from tests.catalogue import ALL
from tests.helpers import TOLERANCE, check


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
            if entry.loss._row_axis is None:
                outputs[-1][9] = np.nan
            yield entry.loss, outputs, target, weights, dtype


def line(array):
    array = np.asarray(array, float)
    print(array.size, *map(repr, array.ravel().tolist()))


def main():
    for loss, outputs, target, weights, dtype in cases():
        if sys.argv[1:]:
            assert fl.info()["isa"] == sys.argv[2]
            check(loss, outputs, target, dtype, sample_weight=weights, reduction="none")
            continue
        spec = loss._kernel_spec()
        values, grads = reference.value_and_grad(
            loss, outputs, target, sample_weight=weights, reduction="none"
        )
        print(spec["name"], int(dtype == np.float64), len(outputs), TOLERANCE[dtype])
        for array in (
            spec.get("options", []),
            spec.get("class_weight") or [],
            target,
            weights,
            values,
        ):
            line(array)
        for output, grad in zip(outputs, grads, strict=True):
            line(output), line(grad)
    print(f"known values on {fl.info()['isa']}: done", file=sys.stderr)


if __name__ == "__main__":
    main()
