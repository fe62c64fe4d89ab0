"""Maximum likelihood for outputs that are linear in X.

It needs SciPy and threadpoolctl, so only the estimators import it.
"""
