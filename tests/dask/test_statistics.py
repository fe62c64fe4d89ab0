import numpy as np
import pytest

from tests.helpers import assert_close, each
from tests.scoring import SCORERS, TAUGHT

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
fld = pytest.importorskip("fusedloss.dask")


def lazy(x):
    return tuple(map(lazy, x)) if isinstance(x, tuple) else da.from_array(x, chunks=7)


@each(SCORERS)
def test_statistics(entry, rng):
    outputs, target = entry.draw(rng, (20, 3), classes=11)
    (found,) = dask.compute(fld.statistics(entry.loss, lazy(outputs), lazy(target)))
    expected = entry.expected(outputs, target)
    assert [(name, x.dtype) for name, x in found.items()] == [
        (n, x.dtype) for n, x in expected.items()
    ]
    assert_close(tuple(found.values()), tuple(expected.values()), 1e-12)


@each(TAUGHT)
@pytest.mark.parametrize("count", [2, 3])
def test_a_teachers_layer(entry, count, rng):
    outputs, teacher = (x[:count] for x in entry.draw(rng, (20,), classes=11))
    options = {"sample_weight": rng.random(20)}
    value, grads = dask.compute(
        *fld.value_and_grad(entry.loss, lazy(outputs), lazy(teacher), **options)
    )
    expected = entry.reference(outputs, teacher, **options)
    assert_close((value, *grads), (expected[0], *expected[1]), 1e-12)
    assert np.isclose(fld.value(entry.loss, outputs, lazy(teacher), **options).compute(), value)
