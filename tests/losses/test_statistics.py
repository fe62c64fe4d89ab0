import numpy as np
import pytest

import fusedloss as fl
from fusedloss._core.statistics import chosen, gradient
from fusedloss._core.teacher import with_teacher_in_outputs
from tests.helpers import LAYOUTS, TOLERANCE, assert_close, assert_same, each
from tests.scoring import BY_NAME, SCORERS, SMOOTH


def assert_statistics(found, expected, dtype):
    assert list(found) == list(expected)
    for name, x in found.items():
        assert x.dtype == (np.int64 if expected[name].dtype.kind == "i" else dtype)
        assert_close(x, expected[name], 0 if x.dtype.kind == "i" else TOLERANCE[dtype])


# Lanes across and along the rows, tiles and parts of the classes, and blocks of rows.
@each(SCORERS)
@pytest.mark.parametrize(
    ("shape", "classes"),
    [((), 7), ((0,), 5), ((700,), 3), ((5, 13), 33), ((3,), 9001), ((600,), 500), ((2,), 300_007)],
)
def test_every_statistic(entry, shape, classes, dtype, isa, rng):
    outputs, target = entry.draw(rng, shape, dtype, classes)
    found = entry.loss.statistics(outputs, target)
    assert_statistics(found, entry.expected(outputs, target), dtype)
    for name in found:
        assert_statistics(
            entry.loss.statistics(outputs, target, [name]), {name: found[name]}, dtype
        )


@each([BY_NAME["softened"], BY_NAME["kl_mixed"]])
@pytest.mark.parametrize("classes", [5, 3000])
def test_layouts_axes_and_threads(entry, classes, isa, rng):
    (logits,), target = entry.draw(rng, (7, 41), np.float32, classes)
    expected = entry.loss.statistics(logits, target)
    for layout in LAYOUTS.values():
        assert_statistics(entry.loss.statistics(layout(logits), target), expected, np.float32)
    moved = (np.moveaxis(x, -1, 1).copy() if x.ndim == 3 else x for x in (logits, target))
    other = type(entry.loss)(**{**entry.loss.__getstate__(), "axis": 1})
    assert_statistics(other.statistics(*moved), expected, np.float32)
    fl.set_num_threads(5)
    assert_same(tuple(entry.loss.statistics(logits, target).values()), tuple(expected.values()))


@pytest.mark.parametrize("name", ["plain", "softened", "linear_plain", "linear_softened"])
@pytest.mark.parametrize(("rows", "classes"), [(50, 9), (50, 5000), (3, 5000), (2, 300_007)])
def test_ties_and_masked_classes(name, rows, classes, dtype, isa, rng):
    """Whole numbers multiply exactly, and tie often."""
    entry = BY_NAME[name]
    outputs, labels = entry.draw(rng, (rows,), dtype, classes)
    outputs = tuple(x.round() for x in outputs)
    outputs[-1][..., 2::3] = -np.inf
    assert_statistics(
        entry.loss.statistics(outputs, labels), entry.expected(outputs, labels), dtype
    )


@pytest.mark.parametrize("rows", [3, 70])
def test_a_copy_of_the_labels_weights_is_not_likelier(rows, isa, rng):
    (hidden, weight, _), labels = BY_NAME["linear_plain"].draw(rng, (rows,), np.float32, 1000)
    loss, labels = fl.LinearCrossEntropy(), labels % 1000
    once, thrice = (
        loss.statistics((hidden, np.tile(weight, (n, 1))), labels, ["rank", "mode"]) for n in (1, 3)
    )
    assert_same((thrice["rank"], thrice["mode"]), (3 * once["rank"], once["mode"]))


def test_confident_and_huge_rows_keep_their_digits(isa):
    logits = np.float32([[40, 0, 0], [3e38, -3e38, 3e38]])
    found, rest = fl.CrossEntropy().statistics(logits, [0, 2]), 2 * np.exp(-40)
    np.testing.assert_allclose(found["log_prob"], [-rest, -np.log(2)], rtol=1e-6)
    np.testing.assert_allclose(found["entropy"], [41 * rest, np.log(2)], rtol=1e-6)


@each(SCORERS)
@pytest.mark.parametrize(("rows", "classes"), [(4, 5), (37, 301), (2, 300_007)])
def test_gradient_matches_finite_differences(entry, rows, classes, isa, rng):
    outputs, target = entry.draw(rng, (rows,), classes=classes)
    smooth = [x for x in chosen(entry.loss, None) if x.has_grad]
    assert {x.name for x in smooth} == {*SMOOTH} & {*entry.expected(outputs, target)}
    moved = with_teacher_in_outputs(entry.loss.spec, outputs, target)
    for some in (smooth, smooth[-1:]):
        upstream = [(x, rng.standard_normal(rows)) for x in some]
        grads = gradient(entry.loss, *moved, upstream)[: len(outputs)]
        steps = [1e-5 * np.sign(grad) for grad in grads]
        up, down = (
            entry.expected(tuple(x + sign * h for x, h in zip(outputs, steps, strict=True)), target)
            for sign in (1, -1)
        )
        rise = sum(factor @ (up[x.name] - down[x.name]) for x, factor in upstream) / 2
        assert sum(map(np.vdot, grads, steps)) == pytest.approx(rise, rel=1e-6)


def test_class_weights_do_not_count_and_ignore_index_does():
    logits, loss = [[1.0, 3.0], [np.nan, 1.0]], fl.CrossEntropy(class_weight=[0, 2], ignore_index=1)
    found = loss.statistics(logits, [0, 1], ["rank", "log_prob"])
    assert_close(tuple(found.values()), ([1, -1], [-np.logaddexp(0, 2), 0]), 1e-14)


def test_bad_requests():
    loss, logits = fl.CrossEntropy(), np.zeros((2, 3))
    assert loss.statistics(logits, [0, 1], []) == {}
    with pytest.raises(ValueError, match=r"'divergence'.*log_prob, entropy"):
        loss.statistics(logits, [0, 1], ["divergence"])
    with pytest.raises(ValueError, match=r"target\[1\].*3"):
        loss.statistics(logits, [0, 3])
    with pytest.raises(ValueError, match="shape"):
        loss.statistics(logits, logits + 1 / 3)
    with pytest.raises(NotImplementedError, match="MSE"):
        fl.MSE().statistics([1.0], [1.0])


@pytest.mark.parametrize("classes", [9, 301])
@pytest.mark.parametrize("names", [None, ["rank"]])
def test_a_nan_never_ranks_a_label_first(classes, names, isa):
    logits = np.zeros((2, classes))
    logits[0], logits[1, 5] = np.nan, np.nan
    found = fl.CrossEntropy().statistics(logits, [3, 7], names)
    assert found["rank"].tolist() == [classes - 1, 1]
