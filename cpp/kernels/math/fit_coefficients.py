"""Write coefficients.hpp: near-minimax fits of the smooth parts of the math functions.

Run it with mpmath installed, then run clang-format on the result. Each fit takes the lowest
degree whose relative error is within one rounding of the type.
"""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import NamedTuple

import mpmath as mp

mp.mp.dps = 250
Function = Callable[[mp.mpf], mp.mpf]
TOLERANCE = {"float": 2.0**-23 * 1.1, "double": 2.0**-52 * 1.1}


class Fit(NamedTuple):
    name: str
    comment: str
    function: Function
    low: float = 0.0
    high: float = 1.0
    polynomial_for: tuple[str, ...] = ()

    def nodes(self) -> list[mp.mpf]:
        """Chebyshev's, which on a half line are those of x / (3 + x)."""
        shares = [(1 - mp.cos(mp.pi * (i + 0.5) / 80)) / 2 for i in range(80)]
        if self.high == mp.inf:
            return [3 * t / (1 - t) for t in shares]
        return [self.low + (self.high - self.low) * t for t in shares]


def stirling(x: mp.mpf) -> mp.mpf:
    return mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2


def of_reciprocal(function: Function) -> Function:
    """The function of x, as one of w = 1 / (1 + x)."""
    return lambda w: function(1 / w - 1)


def half_step(v: mp.mpf) -> mp.mpf:
    return (1 + v) * (
        mp.loggamma(v / 2) - mp.loggamma((v + 1) / 2) + mp.log(v * v / (2 + 2 * v)) / 2
    )


def half_step_slope(v: mp.mpf) -> mp.mpf:
    return (1 + v) * (v * (mp.psi(0, (v + 1) / 2) - mp.psi(0, v / 2)) - 1) / 2


def df_information(v: mp.mpf) -> mp.mpf:
    trigammas = (mp.psi(1, v / 2) - mp.psi(1, (v + 1) / 2)) / 4
    return ((1 + v) * v) ** 2 * (trigammas - (v + 5) / (2 * v * (v + 1) * (v + 3)))


def mills_fit(x: mp.mpf) -> mp.mpf:
    hazard = mp.npdf(x) / mp.ncdf(-x)
    return (mp.sqrt(2 / mp.pi) / (hazard - x) - 1) / x


def bessel_ratio(x: mp.mpf) -> mp.mpf:
    return mp.besseli(1, x) / mp.besseli(0, x)


def bessel_fits(name: str, comment: str, function: Function) -> list[Fit]:
    """No one fit is short enough. Far out, the asymptotic series makes a polynomial do."""
    far = f"{comment} at w = 1 / (1 + x)"
    return [
        Fit(name, comment, function, high=16.0),
        Fit(f"Far{name}", far, of_reciprocal(function), high=0.059, polynomial_for=BOTH),
    ]


BOTH = ("float", "double")
FITS = [
    Fit(
        "Exp",
        "(exp(f) - 1 - f) / f^2",
        lambda f: (mp.expm1(f) - f) / f**2,
        -0.3467,
        0.3467,
        BOTH,
    ),
    Fit(
        "Log", "(f - log(1 + f)) / f^2", lambda f: (f - mp.log1p(f)) / f**2, -0.25, 0.5, ("float",)
    ),
    Fit(
        "Tanh",
        "(tanh(x) - x) / x^3 at x^2",
        lambda s: (mp.tanh(mp.sqrt(s)) / mp.sqrt(s) - 1) / s,
        polynomial_for=("float",),
    ),
    Fit(
        "LogFactorial", "lgamma(1 + x) / (x (x - 1))", lambda x: mp.loggamma(1 + x) / (x * (x - 1))
    ),
    Fit("Stirling", "x S(x) at u = 1 / x", lambda u: stirling(1 / u) / u),
    Fit(
        "StirlingSlope",
        "-x^2 S'(x) at u = 1 / x",
        lambda u: (-mp.log(u) - mp.psi(0, 1 / u) - u / 2) / u**2,
    ),
    Fit(
        "ShapeInformation",
        "x^2 trigamma(x) - x at w = 1 / (1 + x)",
        of_reciprocal(lambda x: x * x * mp.psi(1, x) - x),
    ),
    Fit("HalfStep", "(H(v) + log(v w) / 2) / w at w = 1 / (1 + v)", of_reciprocal(half_step)),
    Fit("HalfStepSlope", "-v H'(v) / w at w = 1 / (1 + v)", of_reciprocal(half_step_slope)),
    Fit(
        "DfInformation",
        "Student's Fisher information for log v, over w^2",
        of_reciprocal(df_information),
    ),
    Fit("Mills", "(h(0) / (h(x) - x) - 1) / x for the normal hazard h", mills_fit, 0.0, mp.inf),
    Fit(
        "Sine",
        "(r - sin r) / r^3 at s = r^2",
        lambda s: (mp.sqrt(s) - mp.sin(mp.sqrt(s))) / s**1.5,
        high=2.48,
        polynomial_for=BOTH,
    ),
    Fit(
        "Versine",
        "(1 - cos r) / r^2 at s = r^2",
        lambda s: (1 - mp.cos(mp.sqrt(s))) / s,
        high=2.48,
        polynomial_for=BOTH,
    ),
    Fit("Arctan", "arctan(r) / r at s = r^2", lambda s: mp.atan(mp.sqrt(s)) / mp.sqrt(s)),
    *bessel_fits(
        "Bessel", "i0e(x)^2 (1 + x)", lambda x: (mp.besseli(0, x) * mp.exp(-x)) ** 2 * (1 + x)
    ),
    *bessel_fits("BesselGap", "(1 - A(x)) (1 + x)", lambda x: (1 - bessel_ratio(x)) * (1 + x)),
    *bessel_fits(
        "BesselBend",
        "A'(x) (1 + x)^2",
        lambda x: (1 - bessel_ratio(x) / x - bessel_ratio(x) ** 2) * (1 + x) ** 2,
    ),
]


def approximate(xs: list, ys: list, top: int, bottom: int) -> tuple[list, list, mp.mpf]:
    """Linearised least squares, reweighted towards equal ripple (Lawson's iteration)."""
    weights, scales, best = [mp.mpf(1)] * len(xs), list(ys), None
    for _ in range(8):
        roots = [mp.sqrt(w) / s for w, s in zip(weights, scales, strict=True)]
        rows = mp.matrix(
            [
                [r * x**k for k in range(top + 1)] + [-r * y * x**k for k in range(1, bottom + 1)]
                for x, y, r in zip(xs, ys, roots, strict=True)
            ]
        )
        right = mp.matrix([r * y for r, y in zip(roots, ys, strict=True)])
        solution = list(mp.lu_solve(rows.T * rows, rows.T * right))
        p, q = solution[: top + 1], [mp.mpf(1), *solution[top + 1 :]]
        scales = [y * mp.polyval(q[::-1], x) for x, y in zip(xs, ys, strict=True)]
        errors = [abs(mp.polyval(p[::-1], x) / s - 1) for x, s in zip(xs, scales, strict=True)]
        if best is None or max(errors) < best[2]:
            best = p, q, max(errors)
        weights = [w * mp.sqrt(e / max(errors)) for w, e in zip(weights, errors, strict=True)]
    return best


def specialisation(fit: Fit, ctype: str) -> str:
    xs = fit.nodes()
    ys = [fit.function(x) for x in xs]
    for terms in count(2, 2 if fit.high == mp.inf else 1):  # on a half line, the degrees are equal
        bottom = 0 if ctype in fit.polynomial_for else terms // 2
        p, q, error = approximate(xs, ys, terms - bottom, bottom)
        if error < TOLERANCE[ctype]:
            break
    top, below = (", ".join(repr(float(c)) for c in part) for part in (p, q))
    return (
        f"template <>\nstruct {fit.name}Fit<{ctype}> {{  // relative error {float(error):.1e}\n"
        f"  static constexpr double top[] = {{{top}}};\n"
        f"  static constexpr double bottom[] = {{{below}}};\n}};\n"
    )


def main() -> None:
    text = "// Written by fit_coefficients.py. Lowest power first; gamma.hpp defines S and H,\n"
    text += "// and bessel.hpp defines A.\n"
    text += "#pragma once\n\nnamespace fusedloss {\n"
    for fit in FITS:
        text += f"\n// {fit.comment}, on [{fit.low}, {fit.high}]\n"
        text += f"template <class T>\nstruct {fit.name}Fit;\n"
        text += "".join(specialisation(fit, ctype) for ctype in TOLERANCE)
    Path(__file__).with_name("coefficients.hpp").write_text(text + "\n}  // namespace fusedloss\n")


if __name__ == "__main__":
    main()
