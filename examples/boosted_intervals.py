"""Boosted prediction intervals for the diabetes data, and a check of their calibration."""

from pathlib import Path

import numpy as np
from lightgbm import LGBMRegressor
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes
from sklearn.model_selection import KFold

import fusedloss as fl
from fusedloss.sklearn import BoostedModel

X, y = load_diabetes(return_X_y=True)
loss = fl.HeteroscedasticNLL()
booster = LGBMRegressor(n_estimators=2000, learning_rate=0.03, num_leaves=3, min_child_samples=30)
model = BoostedModel(loss, booster, random_state=0)

# Each patient is predicted by a model that has not seen them.
outputs = np.empty((len(y), 2))
for train, test in KFold(10, shuffle=True, random_state=0).split(X):
    outputs[test] = model.fit(X[train], y[train]).predict_outputs(X[test])
predicted = loss.distribution(outputs)
low, high = predicted.interval(0.9)
levels = np.linspace(0.05, 0.95, 19)
coverage = [np.mean(np.abs(predicted.cdf(y) - 0.5) < level / 2) for level in levels]
print(
    f"held-out NLL {loss(outputs, y):.3f}, against "
    f"{loss(loss.initial_outputs(y), y):.3f} for a constant"
)
print(f"the 90% interval holds {np.mean((low < y) & (y < high)):.1%} of the patients")

figure = Figure(figsize=(10, 4), layout="constrained")
intervals, calibration = figure.subplots(1, 2, width_ratios=[2, 1])
rank = predicted.mean().argsort().argsort()
intervals.vlines(rank, low, high, alpha=0.3, label="predicted 90% interval")
intervals.plot(rank, y, "k.", markersize=3, label="observed")
intervals.set(xlabel="patients, by predicted mean", ylabel="progress of the disease")
intervals.legend()
calibration.plot([0, 1], [0, 1], color="grey")
calibration.plot(levels, coverage, "o")
calibration.set(xlabel="interval's stated coverage", ylabel="observed coverage")
Path("results").mkdir(exist_ok=True)
figure.savefig("results/intervals.png")
print("saved results/intervals.png")
