"""Sets a tree's leaves by a line search, where a Newton step cannot be trusted."""

from functools import partial

import numpy as np

from fusedloss._core.arrays import Array
from fusedloss._fitting.search import line_search, summed_by
from fusedloss._fitting.state import State
from fusedloss.boosting._coordinates import LONGEST_STEP
from fusedloss.boosting._forest import Tree

# Shares of a leaf's summed gradient that may remain. Counts of signs never tie with them.
_AFTER_SEARCH = 0.0999
_AFTER_KINKS = 0.0099  # an extreme quantile hangs on the last few rows
_AFTER_NEWTON = 0.499  # a good Newton step leaves up to 1 / e, in a leaf of one class


def searched_values(
    tree: Tree,
    state: State,
    column: int,
    *,
    grad: Array,
    hess: Array,
    scale: float,
    at_kinks: bool,
    is_monotone: bool,
) -> Array:
    """New values for the leaves of a tree that was grown on `grad` and `hess`.

    At kinks the search alone sets them, as in the boosters' own L1 and quantile objectives.
    Otherwise a leaf keeps its value if its Newton step does well. The booster has shrunk that value
    by its penalties and smoothing, so a searched step is shrunk in the same proportion.
    """

    def values_for(group_of_leaf: Array) -> Array:
        count, groups = group_of_leaf.max() + 1, group_of_leaf[tree.train_leaves]
        slopes = summed_by(groups, at_start, count)
        search = partial(
            line_search,
            state,
            column,
            groups=groups,
            slopes=slopes,
            longest=longest,
            most_trials=40,
        )
        if at_kinks:
            balance = slopes / np.bincount(groups, np.abs(at_start), count).clip(1e-300)
            steps = search(first=-balance * scale, tolerance=_AFTER_KINKS)
            return np.asarray(tree.rate * np.clip(steps / scale, -tree.longest, tree.longest))

        curvatures = np.bincount(groups, hess, count)
        newton = -summed_by(groups, grad, count) / np.where(curvatures > 0, curvatures, np.inf)
        steps = search(first=newton * scale, tolerance=_AFTER_SEARCH, first_tolerance=_AFTER_NEWTON)
        own = np.bincount(group_of_leaf, tree.values) / np.bincount(group_of_leaf)
        shrinkage = np.clip(own / np.where(newton, tree.rate * newton, np.inf), 0, 1)
        searched = tree.rate * np.clip(shrinkage * steps / scale, -tree.longest, tree.longest)
        return np.where(steps == newton * scale, own, searched)

    at_start, longest = state.grad(column), LONGEST_STEP if scale == 1 else np.inf
    if not is_monotone:
        return values_for(np.arange(len(tree.values)))
    # Any values in the same order as the booster's meet its constraints. So neighbours in that
    # order share a value until none is out of line.
    groups = np.unique(tree.values, return_inverse=True)[1]
    while not (rises := np.diff(values := values_for(groups)) >= 0).all():
        groups = np.append(0, np.cumsum(rises))[groups]
    return np.asarray(values[groups])
