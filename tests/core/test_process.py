"""The library as a part of a process: threads, fork, signals, memory and the CPU's mode."""

import ctypes
import json
import os
import platform
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl

import fusedloss as fl
from fusedloss import _fusedloss
from fusedloss._core.calls import takes_one_array
from tests.catalogue import ALL
from tests.helpers import assert_same, each, run_python

PRELUDE = """
        import math, os, signal, threading, time
        import numpy as np
        import fusedloss as fl
        fl.set_num_threads(2)
        loss, logits, labels = fl.CrossEntropy(), np.zeros((4096, 64), "f4"), np.zeros(4096, int)
        def right():
            return abs(loss.value_and_grad(logits, labels)[0] - math.log(64)) < 1e-6
        def forever():
            while True:
                right()
"""
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork or mprotect")
unsanitized = pytest.mark.skipif(
    "ASAN_OPTIONS" in os.environ, reason="the sanitizer replaces malloc"
)


def environment(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    return {**kept, **variables}


def test_info_and_the_command():
    command = [sys.executable, "-m", "fusedloss"]
    slowest = fl.info()["available_isas"][0]
    env = environment(FUSEDLOSS_ISA=slowest, FUSEDLOSS_NUM_THREADS="3", OMP_NUM_THREADS="5")
    assert json.loads(subprocess.check_output(command, env=env)) == {
        **fl.info(),
        "isa": slowest,
        "threads": 3,
    }
    assert (
        json.loads(subprocess.check_output(command, env=environment(OMP_NUM_THREADS="5,2")))[
            "threads"
        ]
        == 5
    )
    for name in ("FUSEDLOSS_ISA", "FUSEDLOSS_NUM_THREADS"):
        failed = subprocess.run(
            command, env=environment(**{name: "many"}), capture_output=True, text=True
        )
        assert f"ValueError: {name}" in failed.stderr


def test_the_instruction_sets_are_those_that_numpy_finds():
    features = (
        np._core._multiarray_umath.__cpu_features__
        if np.__version__ >= "2"
        else np.core._multiarray_umath.__cpu_features__
    )
    built = {
        path.stem.removeprefix("libfusedloss_")
        for path in Path(_fusedloss.__file__).parent.glob("libfusedloss_*")
    }
    runs = {"avx2": features["AVX2"] and features["FMA3"], "avx512": features["AVX512_SKX"]}
    assert set(fl.info()["available_isas"]) == {isa for isa in built if runs.get(isa, True)}


@linux
def test_default_threads_follow_the_affinity():
    code = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); import "
        "fusedloss; print(fusedloss.get_num_threads())"
    )
    assert run_python(code, env=environment()) == "1"


def test_threadpoolctl_limits_the_threads():
    fl.set_num_threads(4)
    with threadpoolctl.threadpool_limits(1):
        assert fl.get_num_threads() == 1
    assert fl.get_num_threads() == 4


def test_importing_needs_only_numpy():
    blocked = "threadpoolctl", "scipy", "torch", "jax", "sklearn", "dask", "ml_dtypes"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked})); import fusedloss as "
        "fl, fusedloss.reference, fusedloss.boosting"
    )
    assert run_python(code + "; print(fl.GammaNLL().initial_outputs([1, 2, 4]).shape)") == "(2,)"


def test_many_callers_while_the_thread_count_changes(rng):
    loss, logits, labels = (
        fl.CrossEntropy(),
        rng.standard_normal((2000, 100), np.float32),
        rng.integers(100, size=2000),
    )
    expected = loss.value_and_grad(logits, labels)

    def call(i):
        fl.set_num_threads(1 + i % 7)
        assert_same(loss.value_and_grad(logits, labels), expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(400)))


@posix
def test_fork_while_another_thread_is_in_a_call():
    code = """
        assert right()
        threading.Thread(target=forever, daemon=True).start()
        for _ in range(20):
            if (child := os.fork()) == 0:
                os._exit(0 if right() and right() else 1)
            assert os.waitpid(child, 0)[1] == 0 and right()
        print("done")
    """
    assert run_python(PRELUDE + code) == "done"


# But for the first, each call reaches NumPy or Python code that lets go of the GIL.
@pytest.mark.parametrize(
    "call",
    [
        "loss.value_and_grad(logits, labels)",
        "loss.value_and_grad(logits, labels - 100)",
        "loss.value_and_grad(logits, labels, normalizer=0)",
        "loss.value_and_grad(Slow(), labels)",
        "loss.value_and_grad(logits, labels, normalizer=Slow())",
        "loss.value_and_grad(logits, labels, wrt=Slow())",
        "loss.value_and_grad(logits, labels, reduction=Slow())",
        "loss.value_and_grad(table[:, ::2], labels, out=table[:, 1::2])",
    ],
)
def test_exit_while_daemon_threads_are_in_calls(call):
    code = f"""
        table = np.zeros((4096, 64), "f4")
        def slowly(result):
            time.sleep(0.001)
            return result
        class Owner(np.ndarray):
            def __del__(self): slowly(None)
        class Slow:
            def __array__(self, dtype=None, copy=None): return slowly(logits.copy().view(Owner))
            def __float__(self): return slowly(2.0)
            def __iter__(self): return slowly(iter([0]))
            def __repr__(self): return slowly("slow")
        def again_and_again():
            while True:
                try:
                    {call}
                except ValueError:
                    pass
        for _ in range(4):
            threading.Thread(target=again_and_again, daemon=True).start()
        time.sleep(0.05)
        print("done")
    """
    for _ in range(3):
        assert run_python(PRELUDE + code) == "done"


@pytest.mark.parametrize(
    "call",
    [
        "fl.MSE()(huge(10**13), huge(10**13))",
        "loss(huge(10**9, 5000), huge(10**9))",
        "loss(huge(10**5, 10**8), huge(10**5))",
        "fl.LinearCrossEntropy()((huge(10**9, 64), huge(50_000, 64)), huge(10**9))",
        "fl.LinearCrossEntropy()((huge(10**10, 64), huge(1000, 64)), huge(10**10))",
        "fl.LinearCrossEntropy(ignore_index=0)((huge(10**13, 1), huge(5000, 1)), huge(10**13))",
        "fl.HeteroscedasticNLL().value_and_grad("
        "(huge(10**7, 10**6), huge(1, 10**6)), huge(10**7, 10**6), wrt=(1,))",
    ],
)
def test_ctrl_c_ends_a_call_that_would_take_hours(call):
    code = f"""
        huge = lambda *shape: np.broadcast_to(np.float32(0), shape)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        try:
            {call}
        except KeyboardInterrupt:
            print(right())
    """
    assert run_python(PRELUDE + code) == "True"


@linux
@unsanitized
def test_no_memory_and_no_threads():
    code = """
        import resource
        layer = np.zeros((2000, 8), "f4"), np.zeros((100_000, 8), "f4")
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 7 * 2**20, -1))  # less than a thread's stack
        before = len(os.listdir("/proc/self/task"))
        assert right() and len(os.listdir("/proc/self/task")) == before
        for call in (
            lambda: fl.LinearCrossEntropy().value_and_grad(layer, labels[:2000], wrt=(0,)),
            lambda: fl.MSE().value_and_grad(*[np.broadcast_to(0.0, 10**8)] * 2),
        ):
            try:
                call()
            except MemoryError:
                print(right())
    """
    assert run_python(PRELUDE + code).split() == ["True", "True"]


@linux
@unsanitized
def test_new_workers_with_little_memory_raise_or_finish():
    """Whichever allocation a limit happens to stop, a worker's thread-local data among them."""
    code = """
        import resource
        layer = np.zeros((600, 300), "f4"), np.zeros((6000, 300), "f4")
        fl.set_num_threads(8)
        for spare in range(8 << 20, 80 << 20, 1_500_000):
            if (child := os.fork()) == 0:
                used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
                resource.setrlimit(resource.RLIMIT_AS, (used + spare, -1))
                try:
                    value = fl.LinearCrossEntropy()(layer, labels[:600])
                    os._exit(int(abs(value - math.log(6000)) > 1e-5))
                except MemoryError:
                    os._exit(0)
            assert os.waitpid(child, 0)[1] == 0, spare
        print("done")
    """
    assert run_python(PRELUDE + code) == "done"


def test_calls_keep_no_references(rng):
    loss, x, y, out = fl.HeteroscedasticNLL(), rng.random(9), rng.random(9), np.empty(9)
    watched = x, y, out, x.dtype, loss
    before = [sys.getrefcount(item) for item in watched]
    for _ in range(100):
        loss.value_and_grad((x, 0.5), y, sample_weight=y, reduction="none", out=(out, None))
        loss.grad_and_hess((x, x), list(y))
        with pytest.raises(ValueError, match="sample_weight"):
            loss.value_and_grad((x, x), y, sample_weight=-1)
    assert [sys.getrefcount(item) for item in watched] == before


@linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the constant is x86's")
def test_the_callers_rounding_mode_is_ignored_and_kept(isa, rng):
    libm, upward = ctypes.CDLL("libm.so.6"), 0x800
    logits, labels = rng.standard_normal((5000, 40), np.float32), rng.integers(40, size=5000)
    expected = fl.CrossEntropy().value_and_grad(logits, labels)
    libm.fesetround(upward)
    try:
        actual, tiny = fl.CrossEntropy().value_and_grad(logits, labels), 1e-30
        still_upward = 1 + tiny > 1
    finally:
        libm.fesetround(0)
    assert still_upward
    assert_same(actual, expected)


def test_subnormals_survive_import_and_calls():
    code = """
        tiny = 2.2250738585072014e-308
        print(tiny / 4 > 0, right(), tiny / 4 > 0)
    """
    assert run_python(PRELUDE + code) == "True True True"


def test_memory_map_to_memory_map_without_a_copy(tmp_path, rng):
    logits = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float16, (40_000, 50))
    logits[:], labels = rng.standard_normal(logits.shape), rng.integers(50, size=40_000)
    out = np.lib.format.open_memmap(tmp_path / "grad.npy", "w+", np.float32, logits.shape)
    tracemalloc.start()
    value, grad = fl.CrossEntropy().value_and_grad(
        np.load(tmp_path / "x.npy", mmap_mode="r"), labels, out=out
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert grad is out
    assert peak < labels.nbytes
    assert_same(
        (value, np.load(tmp_path / "grad.npy")),
        fl.CrossEntropy().value_and_grad(np.array(logits), labels),
    )


def at_page_edge(array, at_end):
    """A copy that touches a page which may be neither read nor written."""
    import mmap

    page = mmap.PAGESIZE
    size = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
        )
    start = page + (size - array.nbytes) * at_end
    copy = np.ndarray(array.shape, array.dtype, memory, start, array.strides)
    copy[...] = array
    return copy


@posix
@each(ALL)
def test_no_tail_touches_memory_past_an_array(entry, dtype, isa, rng):
    for n in (1, 3, 17, 35, 64):
        outputs, target = entry.draw(rng, n, dtype)
        if n == 35 and takes_one_array(entry.loss) and len(outputs) > 1:
            outputs = (np.stack(outputs, -1),)
        for at_end, kind, order in [
            (True, dtype, "C"),
            (True, np.float16, "C"),
            (True, dtype, "F"),
            (False, dtype, "C"),
        ]:
            plain = tuple(x.astype(kind, order) for x in outputs)
            x, out = (tuple(at_page_edge(x, at_end) for x in plain) for _ in range(2))
            if len(x) == 1:
                plain, x, out = plain[0], x[0], out[0]
            y, w = at_page_edge(target, at_end), at_page_edge(np.ones(n, dtype), at_end)
            value, _ = entry.loss.value_and_grad(x, y, sample_weight=w, out=out)
            assert value == entry.loss.value_and_grad(plain, target, sample_weight=w)[0]
