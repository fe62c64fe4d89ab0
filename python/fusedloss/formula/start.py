"""Finds a formula's best constant outputs, though nothing says what those outputs mean."""

import itertools

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._core.loss import Loss
from fusedloss._fitting.constants import MeanLoss, Sample, minimise

_SEARCH_ROWS = 256  # the search for a start reads this many; the start is then judged on all
_STARTS = 3  # one alone may lead to a saddle, as where a mixture's components start alike
_MOST_PATTERNS = 4000
_GROUP = 3  # every combination of guesses is tried for this many outputs at a time


def _guesses(sample: Sample) -> list[float]:
    """What a proportion, a location, a bound or a spread might be, under the usual links."""
    low, high, std = sample.y.min(), sample.y.max(), np.float64(sample.std())
    locations = [*sample.quantiles([0.5, 0.25, 0.75]), low - std, high + std]
    # Beside an outlier, a light tail overflows at any spread much below the whole range.
    spreads = np.array([std, std**2, high - low])
    guesses = [0, 1, 0.5, *locations, *spreads, *np.log([*spreads, abs(sample.mean())])]
    return list(dict.fromkeys(float(guess) for guess in guesses if np.isfinite(guess)))


def _ranked_starts(loss: Loss, sample: Sample) -> list[Array]:
    """Combinations of guesses at which the loss is finite, with the best first."""
    count, guesses = len(loss.output_names), _guesses(sample)
    best, values = (1.0,) * count, dict[tuple[float, ...], float]()
    # The first group is tried again at the end, when the others are no longer arbitrary.
    for first in [*range(0, count, _GROUP), 0]:
        for group in itertools.product(guesses, repeat=min(_GROUP, count - first)):
            trial = (*best[:first], *group, *best[first + _GROUP :])
            if trial not in values:
                value = loss(np.array(trial), sample.target, sample_weight=sample.weights)
                values[trial] = value if np.isfinite(value) else np.inf
        best = min([best, *values], key=lambda trial: values.get(trial, np.inf))
    ranked = sorted(values, key=values.__getitem__)
    return [np.array(trial) for trial in ranked if values[trial] < np.inf]


def _starts_that_use_every_output(loss: Loss, sample: Sample) -> list[Array]:
    """The best fit of a few guesses at a time may switch a mixture's component off for good.

    So here each output is a logit, a probability, a location or a spread, with the locations apart,
    and a start counts only if the loss feels each of them.
    """
    count, std = len(loss.output_names), sample.std()
    kinds = np.array([0, 0.5, np.nan, np.log(std), std])  # NaN stands for a location
    if len(kinds) ** count <= _MOST_PATTERNS:
        trials = np.array(list(itertools.product(kinds, repeat=count)))
    else:
        trials = np.random.default_rng(0).choice(kinds, (_MOST_PATTERNS, count))
    is_location = np.isnan(trials)
    levels = (is_location.cumsum(1) - 0.5) / is_location.sum(1, keepdims=True).clip(1)
    trials[is_location] = sample.quantiles(levels[is_location])

    def value(trial: Array) -> float:
        return float(
            np.nan_to_num(loss(trial, sample.target, sample_weight=sample.weights), nan=np.inf)
        )

    def feels_all(trial: Array) -> bool:
        steps = np.multiply.outer([-0.2, 0.2, -std / 5, std / 5], np.eye(count))
        moved = np.array([[value(trial + step) for step in each] for each in steps])
        changes = np.abs(moved - value(trial)).reshape(2, 2, count).max(1)
        # Only a step that is moderate for an output tells anything.
        return bool(((changes > 1e-4) & (changes < 1)).any(0).all())

    ranked = sorted(trials, key=value)[: _MOST_PATTERNS // 8]
    return list(itertools.islice(filter(feels_all, ranked), 3 * _STARTS))


def _is_spike(loss: Loss, sample: Sample, outputs: Array) -> bool:
    """Whether a component has shrunk onto a row or two, where a mixture's loss has no bound."""
    with np.errstate(all="ignore"):
        least, low, high = np.quantile(
            loss(outputs, sample.target, reduction="none"), [0, 0.05, 0.95]
        )
        return bool(low - least > 10 * (high - low))


def best_constant(loss: Loss, sample: Sample) -> Array:
    """The constant outputs at a minimum of the loss over the whole sample."""
    few, on_all = sample.thinned(_SEARCH_ROWS), MeanLoss(loss, sample)
    with np.errstate(all="ignore"):  # guesses that overflow are dropped
        ranked = _ranked_starts(loss, few)
        is_large = len(loss.output_names) > _GROUP
        others = _starts_that_use_every_output(loss, few) if is_large else []
    usable = (start for start in ranked if on_all.at(start).value < np.inf)
    starts = list(itertools.islice(usable, _STARTS))
    starts += [start for start in others if on_all.at(start).value < np.inf]
    if not starts:
        raise ValueError("found no constant outputs with a finite loss and gradient")
    # A fit to a few rows may be infinite on another, so the best start itself stays in the running.
    candidates = [*(minimise(loss, few, start) for start in starts), starts[0]]
    best = min(candidates, key=lambda x: (is_large and _is_spike(loss, few, x), on_all.at(x).value))
    return minimise(loss, sample, best)
