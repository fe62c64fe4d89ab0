"""Every front-end function under every transform and under pairs, against torch in float64.

Each run also finds out who did the work, and the manual's table is held to the same answers.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

from fusedloss import _fusedloss
from tests.helpers import assert_close

torch = pytest.importorskip("torch")

from tests.torch import transforms as t  # noqa: E402
from tests.torch.cases import CASES  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning"
)

KERNEL, TORCH, BOTH, REFUSED = "kernel", "torch", "kernel, then torch", "refused"
FEW_ROWS, MANY_ROWS = 6, 7000  # eager mode has a way of its own for small calls

# torch's own gets the variance's gradient wrong under the first two, and cannot be exported.
BEYOND_TORCHS_GAUSSIAN = [("functionalize",), ("jit_trace",), ("vmap", "export")]
GAUSSIANS = ("gaussian", "gaussian_shared", "GaussianNLLLoss")


class Row(NamedTuple):
    """A line of the manual's table."""

    drop_ins: str
    loss: str
    family: str = ""  # which a refusal names


MANUAL = {
    "eager, `no_grad`, inference mode": Row(KERNEL, KERNEL),
    "autocast": Row(KERNEL, KERNEL),
    "a default device, a dispatch mode, anomaly mode": Row(KERNEL, KERNEL),
    "negative-bit views": Row(KERNEL, KERNEL),
    "checkpointing, saved-tensor hooks": Row(KERNEL, KERNEL),
    "`torch.compile`": Row(KERNEL, KERNEL),
    "`torch.export`": Row(KERNEL, KERNEL),
    "`make_fx`": Row(KERNEL, KERNEL),
    "`torch.fx.symbolic_trace`": Row(TORCH, KERNEL),
    "`create_graph=True`": Row(BOTH, KERNEL),
    "a third derivative": Row(BOTH, REFUSED, "third derivative"),
    "a vectorised Hessian": Row(BOTH, REFUSED, "batched backward"),
    "batched backward": Row(KERNEL, KERNEL),
    "forward mode": Row(TORCH, REFUSED, "forward-mode"),
    "`torch.func`": Row(TORCH, REFUSED, "torch.func"),
    "`torch.jit.trace`": Row(TORCH, REFUSED, "torch.jit.trace"),
    "a subclass with `__torch_function__`": Row(TORCH, KERNEL),
    "a subclass with `__torch_dispatch__`": Row(TORCH, REFUSED, "tensor subclasses"),
}
(
    EAGER,
    AUTOCAST,
    MODE,
    NEGATIVE,
    CHECKPOINT,
    COMPILE,
    EXPORT,
    MAKE_FX,
    FX,
    CREATE_GRAPH,
    THIRD,
    VECTORISED,
    BATCHED,
    FORWARD,
    FUNC,
    JIT,
    SUBCLASS,
    WRAPPER_SUBCLASS,
) = MANUAL.values()


class Transform(NamedTuple):
    apply: Callable
    row: Row


WRAPPERS = {
    "eager": Transform(t.unchanged, EAGER),
    "autocast": Transform(t.inside(t.autocast), AUTOCAST),
    "default_device": Transform(t.inside(t.on_meta_by_default), MODE),
    "dispatch_mode": Transform(t.inside(t.Watching), MODE),
    "negative_bits": Transform(t.negative_bits, NEGATIVE),
    "checkpoint": Transform(t.checkpointed(use_reentrant=False), CHECKPOINT),
    "reentrant_checkpoint": Transform(t.checkpointed(use_reentrant=True), CHECKPOINT),
    "selective_checkpoint": Transform(
        t.checkpointed(use_reentrant=False, context_fn=t.saving_everything), CHECKPOINT
    ),
    "offloading": Transform(t.inside(torch.autograd.graph.save_on_cpu), CHECKPOINT),
    "compile_eager": Transform(t.compiled("eager"), COMPILE),
    "compile_aot": Transform(t.compiled("aot_eager"), COMPILE),
    "compile_dynamic": Transform(t.compiled("aot_eager", dynamic=True), COMPILE),
    "export": Transform(t.exported(), EXPORT),
    "export_strict": Transform(t.exported(strict=True), EXPORT),
    "export_decomposed": Transform(t.exported(then=lambda p: p.run_decompositions({})), EXPORT),
    "export_reloaded": Transform(t.exported(then=t.reloaded), EXPORT),
    "make_fx": Transform(t.made_fx(), MAKE_FX),
    "make_fx_symbolic": Transform(t.made_fx(tracing_mode="symbolic"), MAKE_FX),
    "make_fx_pre_dispatch": Transform(t.made_fx(pre_dispatch=True), MAKE_FX),
    "fx": Transform(t.symbolically_traced, FX),
    "jit_trace": Transform(t.jit_traced, JIT),
    "vmap": Transform(t.vmapped, FUNC),
    "functionalize": Transform(t.functionalized, FUNC),
    "subclass": Transform(t.tagged, SUBCLASS),
    "wrapper_subclass": Transform(t.paired, WRAPPER_SUBCLASS),
}
USES = {
    "backward": Transform(t.backward, EAGER),
    "backward_twice": Transform(t.backward_twice, EAGER),
    "no_grad": Transform(t.value_under(torch.no_grad), EAGER),
    "inference_mode": Transform(t.value_under(torch.inference_mode), EAGER),
    "anomaly_mode": Transform(t.backward_under(t.detecting_anomalies), MODE),
    "backward_in_dispatch_mode": Transform(t.backward_under(t.Watching), MODE),
    "create_graph": Transform(t.penalty, CREATE_GRAPH),
    "batched_backward": Transform(t.batched_backward, BATCHED),
    "vmap_of_backward": Transform(t.vmap_of_backward, BATCHED),
    "batched_hessian": Transform(t.batched_hessian, VECTORISED),
    "third": Transform(partial(t.penalty, order=3), THIRD),
    "forward_mode": Transform(t.forward_mode, FORWARD),
    "grad": Transform(t.func_grad, FUNC),
    "jvp": Transform(t.func_jvp, FUNC),
    "hessian": Transform(t.func_hessian, FUNC),
}
ALL = WRAPPERS | USES

# Outermost first. A list with no use is differentiated by `backward`.
SINGLES = [(name,) for name in ALL]
PAIRS = [
    *(
        (use, wrapper)
        for use in ("create_graph", "batched_backward", "forward_mode", "grad", "jvp")
        for wrapper in ("autocast", "export", "make_fx", "fx")
    ),
    *((use, "compile_eager") for use in ("create_graph", "batched_backward", "inference_mode")),
    *((use, "checkpoint") for use in ("create_graph", "batched_backward", "backward_twice")),
    ("backward_in_dispatch_mode", "checkpoint"),
    ("create_graph", "subclass"),
    ("create_graph", "default_device"),
    ("inference_mode", "autocast"),
    ("inference_mode", "export"),
    ("inference_mode", "subclass"),
    ("jvp", "export_decomposed"),
    ("grad", "vmap"),
    *(("compile_aot", inner) for inner in ("grad", "jvp", "vmap", "autocast", "checkpoint")),
    ("compile_eager", "jvp"),
    ("compile_eager", "forward_mode"),
    ("make_fx", "grad"),
    ("make_fx", "jvp"),
    ("make_fx", "backward"),
    *((outer, "export") for outer in ("vmap", "compile_aot", "checkpoint", "wrapper_subclass")),
    ("checkpoint", "autocast"),
    ("checkpoint", "compile_eager"),
    ("default_device", "compile_eager"),
    ("export", "autocast"),
    ("negative_bits", "compile_eager"),
]


def combined(names):
    """One use, which applies all of these transforms."""
    if not any(name in USES for name in names):
        names = ("backward", *names)
    split = next(i for i, name in enumerate(names) if name in USES)
    use = USES[names[split]].apply
    for name in names[:split][::-1]:
        use = t.around(WRAPPERS[name].apply, use)

    def run(function, inputs, constants, *, examples):
        for name in names[:split:-1]:
            function = WRAPPERS[name].apply(function, examples)
        return use(function, inputs, constants)

    return run, USES[names[split]].apply


@pytest.fixture
def workers(monkeypatch):
    """Collects who does the work: a kernel, or one of torch's own functions."""
    from fusedloss.torch import _own

    found = set()

    def spy(owner, name, worker):
        original = getattr(owner, name)

        def noted(*arguments, **keywords):
            found.add(worker)
            return original(*arguments, **keywords)

        monkeypatch.setattr(owner, name, noted)

    spy(_fusedloss.Kernel, "value_and_grad", KERNEL)
    for name in (
        "cross_entropy",
        "linear_cross_entropy",
        "mse_loss",
        "gaussian_nll_loss",
        "binary_cross_entropy_with_logits",
    ):
        spy(_own, name, TORCH)
    return found


def expected_workers(case, names):
    """The sets that may do the work. Of two transforms, the one that allows less decides."""
    answers = {ALL[name].row.drop_ins for name in names}
    if not case.is_drop_in:
        return [{KERNEL}]
    if TORCH in answers:  # `make_fx` runs the function while it traces it
        return [{TORCH}, {KERNEL, TORCH}] if "make_fx" in names else [{TORCH}]
    if case.name == "MSELoss":  # torch's is quicker for few elements, and gives the same
        return [{TORCH}, {KERNEL}, {KERNEL, TORCH}]
    was_traced = any(ALL[name].row in (EXPORT, MAKE_FX) for name in names)
    if was_traced and case.name in ("mse", "GaussianNLLLoss"):
        # The target needs a gradient, which it did not when the graph was made.
        return [{TORCH}, {KERNEL}, {KERNEL, TORCH}]
    if BOTH in answers:
        return [{KERNEL, TORCH}]
    sums_over_samples = case.name in ("layer_none", "gaussian_shared")
    if "vmap_of_backward" in names or ("batched_backward" in names and sums_over_samples):
        return [{KERNEL}, {KERNEL, TORCH}]
    return [{KERNEL}]


def refused_families(case, names):
    families = [ALL[name].row.family for name in names if ALL[name].row.loss == REFUSED]
    if case.name == "Loss_mixture" and {*names} & {"create_graph", "third", "batched_hessian"}:
        families += ["create_graph"]
    if case.name == "Loss_layer":  # its gradient needs one upstream gradient before the sum
        families += ["batched backward"] * ("batched_backward" in names)
        families += ["torch.func"] * ("vmap_of_backward" in names)
    return [] if case.is_drop_in else families


def check(case, names, rows, workers):
    run, plain_use = combined(names)
    # Autocast leaves float64 alone. In float32, a narrowed input would be far outside 1e-5.
    dtype, tolerance = (torch.float32, 1e-5) if "autocast" in names else (torch.float64, 1e-10)
    inputs, constants = case.draw(rows, dtype)
    examples = sum(case.draw(rows, dtype, seed=1), ())
    if dtype is torch.float32:  # with digits that bfloat16 would lose
        inputs = tuple(x * (1 + 2**-9) for x in inputs)

    if case.name in GAUSSIANS and (names in BEYOND_TORCHS_GAUSSIAN):
        pytest.skip("torch's own function cannot serve as the reference here")
    if families := refused_families(case, names):
        with pytest.raises(
            RuntimeError, match="does not support (a )?(" + "|".join(families) + ")"
        ):
            run(case.ours, inputs, constants, examples=examples)
        return
    try:
        actual = run(case.ours, inputs, constants, examples=examples)
    except Exception as error:
        if not case.is_drop_in or workers == {KERNEL}:
            raise
        if case.name == "GaussianNLLLoss" and names == ("compile_aot", "export"):
            pytest.skip("torch's own function, which serves this target, cannot be compiled")
        with pytest.raises(type(error)) as caught:  # then it must be torch's own error
            run(case.own, inputs, constants, examples=examples)
        assert str(caught.value)[:40] == str(error)[:40]
        return
    assert workers in expected_workers(case, names)
    wide = [
        tuple(x.double() if x.is_floating_point() else x for x in group)
        for group in (inputs, constants)
    ]
    for a, b in zip(actual, plain_use(case.own, *wide), strict=True):
        assert (a.dtype, a.device.type) == (dtype, "cpu")
        assert_close(a.detach().resolve_neg(), b.detach(), tolerance)


each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


@each_case
@pytest.mark.parametrize("names", [*SINGLES, *PAIRS], ids="-of-".join)
def test_the_result_is_torchs(case, names, workers):
    check(case, names, FEW_ROWS, workers)


@each_case
@pytest.mark.parametrize(
    "name", [name for name in USES if "hessian" not in name] + ["autocast", "default_device"]
)
def test_the_result_is_torchs_for_many_rows(case, name, workers):
    check(case, (name,), MANY_ROWS, workers)


def test_the_manual_has_this_table():
    page = (Path(__file__).parents[2] / "docs/torch.md").read_text()
    table = page.partition("## Transforms")[2].partition("\n## ")[0]
    lines = re.findall(r"^\| (.*?) \| (.*?) \| (.*?) \|", table, re.MULTILINE)[2:]
    assert lines == [(name, row.drop_ins, row.loss) for name, row in MANUAL.items()]
