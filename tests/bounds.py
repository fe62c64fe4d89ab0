"""The error bounds. The tests enforce this table, and docs/accuracy.md shows it."""

# Function: (range of the bound, bound in ulps).
FUNCTIONS = {
    "exp": ("all x", 1.5),
    "expm1": ("all x", 3),
    "log": ("all x", 1.5),
    "log1p": ("all x", 3),
    "tanh": ("all x", 4),
    "tanh_slope": ("normal results", 8),
    "expit": ("normal results", 3),
    "log_expit": ("normal results", 4),
    "gammaln": ("x > 0", 8),
    "digamma": ("x > 0, in ulps of max(1, result)", 4),
    "arctan": ("all x", 4),
    "arcsinh": ("all x", 4),
    "erf": ("normal results", 6),
    "erfc": ("normal results", 8),
    "ndtr": ("normal results", 8),
    "log_ndtr": ("normal results", 8),
    "i0e": ("all x", 6),
}

# Loss: (value, gradient), in units of eps times the scale that docs/accuracy.md defines.
LOSSES = {
    "MSE": (2, 2),
    "GaussianNLL": (2, 2),
    "HeteroscedasticNLL": (4, 4),
    "BinaryCrossEntropy": (4, 4),
    "PoissonNLL": (4, 4),
    "GammaNLL": (8, 8),
    "NegativeBinomialNLL": (8, 8),
    "LaplaceNLL": (4, 4),
    "StudentTNLL": (8, 8),
    "Quantile": (2, 2),
    "Huber": (2, 2),
    "TweedieDeviance": (4, 4),
    "BetaNLL": (8, 8),
    "LogNormalNLL": (4, 4),
    "WeibullNLL": (4, 4),
    "VonMisesNLL": (8, 8),
    "ZeroInflated": (8, 8),
    "Censored": (8, 8),
    "CRPS": (8, 8),
    "CrossEntropy": (4, 4),
    "KLDivergence": (4, 16),
    "GaussianMixtureNLL": (8, 8),
    "FormulaLoss": (4, 4),  # those of the catalogue; a formula is as accurate as it is written
}
