"""The losses of independent samples as a textbook has them, over mpmath, torch or JAX as `xp`."""

import math

LOG_2PI = math.log(2 * math.pi)


def gaussian(variance):
    def nll(xp, y, mean, spread):
        v = variance(xp, spread)
        return (xp.log(v) + (mean - y) ** 2 / v + LOG_2PI) / 2

    return nll


def log_variance(xp, y, mean, s):
    return (s + (mean - y) ** 2 * xp.exp(-s) + LOG_2PI) / 2


def binary(xp, y, x, pos_weight=1):
    return pos_weight * y * xp.softplus(-x) + (1 - y) * xp.softplus(x)


def poisson(xp, y, eta):
    return xp.exp(eta) - y * eta + xp.lgamma(y + 1)


def gamma(xp, y, eta, log_k):
    k, log_y = xp.exp(log_k), xp.log(y)
    return xp.lgamma(k) - k * (log_k + log_y - eta - y * xp.exp(-eta)) + log_y


def negative_binomial(xp, y, eta, log_n):
    n, log_ratio = xp.exp(log_n), xp.softplus(eta - log_n)
    log_choices = xp.lgamma(y + n) - xp.lgamma(n) - xp.lgamma(y + 1)
    return (n + y) * log_ratio - y * (eta - log_n) - log_choices


def laplace(xp, y, location, log_b):
    return abs(location - y) * xp.exp(-log_b) + log_b + math.log(2)


def student_t(xp, y, location, log_scale, log_v):
    v, z = xp.exp(log_v), (location - y) * xp.exp(-log_scale)
    constant = xp.lgamma(v / 2) - xp.lgamma((v + 1) / 2) + (log_v + math.log(math.pi)) / 2
    return constant + log_scale + (v + 1) / 2 * xp.log1p(z * z / v)


def fixed(nll, value):
    return lambda xp, *arguments: nll(xp, *arguments, xp.log(xp.scalar(value)))


def quantile(level):
    return lambda xp, y, x: abs(y - x) / 2 + (xp.number(level) - 0.5) * (y - x)


def huber(delta):
    return lambda xp, y, x: xp.where(
        abs(x - y) < delta, (x - y) ** 2 / 2, delta * (abs(x - y) - delta / 2)
    )


def tweedie(power):
    def deviance(xp, y, eta):
        a, b = 2 - xp.number(power), xp.number(power) - 1
        return 2 * (xp.exp(a * eta) / a + y * xp.exp(-b * eta) / b - y**a / (a * b))

    return deviance


def focal(gamma, pos_weight=1):
    def loss(xp, y, x):
        miss = y * xp.sigmoid(-x) + (1 - y) * xp.sigmoid(x)
        return miss**gamma * binary(xp, y, x, pos_weight)

    return loss


def beta(xp, y, x, log_c):
    c = xp.exp(log_c)
    a, b = c * xp.sigmoid(x), c * xp.sigmoid(-x)
    log_beta = xp.lgamma(a) + xp.lgamma(b) - xp.lgamma(c)
    return log_beta - (a - 1) * xp.log(y) - (b - 1) * xp.log1p(-y)


def log_normal(xp, y, location, log_sigma):
    return log_variance(xp, xp.log(y), location, 2 * log_sigma) + xp.log(y)


def weibull(xp, y, log_scale, log_k):
    z = xp.exp(log_k) * (xp.log(y) - log_scale)
    return xp.exp(z) - z + xp.log(y) - log_k


def von_mises(xp, y, location, log_k):
    k = xp.exp(log_k)
    return k * (1 - xp.cos(location - y)) + xp.log(xp.i0e(k)) + LOG_2PI


def binomial(xp, y, x):
    k, n = xp.columns(y)
    log_choices = xp.lgamma(n + 1) - xp.lgamma(k + 1) - xp.lgamma(n - k + 1)
    return n * xp.softplus(x) - k * x - log_choices


def zero_inflated(counts):
    def nll(xp, y, *outputs):
        own, x = counts(xp, y, *outputs[:-1]), outputs[-1]
        return xp.softplus(x) + xp.where(y == 0, -xp.logaddexp(x, -own), own)

    return nll


# The functions of a location and a scale take the log scale. `with_scale` changes that.
def with_scale(loss, log_scale):
    return lambda xp, y, location, x: loss(xp, y, location, log_scale(xp, x))


def log_std(xp, y, location, log_scale):
    return log_variance(xp, y, location, 2 * log_scale)


def _symmetric(log_below):
    """Of an interval, mirrored into the lower tail. An open bound holds a harmless number."""

    def nll(xp, a, b, open_below, open_above):
        mirrors = open_above | (xp.logical_not(open_below) & (a + b > 0))
        near, far = (log_below(xp, xp.where(mirrors, -x, y)) for x, y in ((a, b), (b, a)))
        return -near - xp.where(open_below | open_above, 0, xp.log(-xp.expm1(far - near)))

    return nll


def _laplace_below(xp, z):
    return xp.where(z < 0, z - xp.log(xp.scalar(2)), xp.log1p(-xp.exp(-abs(z)) / 2))


def _between_extremes(xp, a, b, open_below, open_above):
    below = xp.where(open_below, 0, xp.exp(a))
    return below - xp.where(open_above, 0, xp.log(-xp.expm1(below - xp.exp(b))))


def censored(between, exact, of_logs=False):
    def nll(xp, y, location, log_scale):
        lower, upper = xp.columns(y)
        open_below, open_above = lower <= (0 if of_logs else -math.inf), upper == math.inf
        known = xp.where(open_below, upper, lower)
        a, b = (
            ((xp.log(x) if of_logs else x) - location) * xp.exp(-log_scale)
            for x in (known, xp.where(open_above, lower, upper))
        )
        a, b = xp.where(open_below, b - 1, a), xp.where(open_above | (lower == upper), a + 1, b)
        found = between(xp, a, b, open_below, open_above)
        return xp.where(lower == upper, exact(xp, known, location, log_scale), found)

    return nll


def _opposite(xp, x):
    return -x


_between_normals = _symmetric(lambda xp, z: xp.log_ndtr(z))
censored_gaussian = censored(_between_normals, log_std)
censored_laplace = censored(_symmetric(_laplace_below), laplace)
censored_log_normal = censored(_between_normals, log_normal, of_logs=True)
censored_weibull = with_scale(
    censored(_between_extremes, with_scale(weibull, _opposite), of_logs=True), _opposite
)


def crps_gaussian(xp, y, location, log_scale):
    s = xp.exp(log_scale)
    z = (y - location) / (s * xp.root_2)
    return (y - location) * xp.erf(z) + s * (xp.root_2 * xp.exp(-z * z) - 1) / xp.root_pi


def crps_laplace(xp, y, location, log_scale):
    s = xp.exp(log_scale)
    return abs(y - location) + s * (xp.exp(-abs(y - location) / s) - 0.75)


def crps_log_normal(xp, y, location, log_scale):
    s = xp.exp(log_scale)
    z = (xp.log(y) - location) / s
    tails = xp.erfc((s - z) / xp.root_2) - xp.erfc(s / 2)
    return y * xp.erf(z / xp.root_2) - xp.exp(location + s * s / 2) * tails
