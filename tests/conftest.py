import gc

import numpy as np
import pytest

import fusedloss as fl
from fusedloss import _fusedloss


def pytest_collection_finish():
    """Otherwise every full collection walks through torch, JAX and all the tests."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(params=_fusedloss.available_isas())
def isa(request):
    """Runs the test on every instruction set that this CPU has."""
    before = _fusedloss.current_isa()
    _fusedloss.use_isa(request.param)
    yield request.param
    _fusedloss.use_isa(before)


@pytest.fixture(params=[np.float32, np.float64], ids=["f32", "f64"])
def dtype(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _restore_threads():
    before = fl.get_num_threads()
    yield
    fl.set_num_threads(before)
