import importlib.util

import pytest

from fusedloss._core import calls

if importlib.util.find_spec("jax") is None:
    collect_ignore_glob = ["*.py"]
else:
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
# The tests compile thousands of tiny programs, and optimising those is most of their time.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def kernel_calls(monkeypatch):
    """A list that gains an entry for each call of a kernel. Wait for the results first."""
    seen, evaluate = [], calls.evaluate

    def counted(*arguments, **options):
        seen.append(options["reduction"])
        return evaluate(*arguments, **options)

    monkeypatch.setattr(calls, "evaluate", counted)
    return seen
