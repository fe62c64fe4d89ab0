"""Classifiers to score, and their statistics as a textbook has them, over NumPy, torch or JAX."""

from typing import NamedTuple

import numpy as np

import fusedloss as fl
from fusedloss import reference

SMOOTH = ("log_prob", "entropy", "logsumexp", "divergence")
SOFTENED = {"temperature": 1.7, "softcap": 4.0}


class Scorer(NamedTuple):
    name: str
    loss: fl.Loss

    @property
    def inner(self):
        return getattr(self.loss, "loss", self.loss)

    @property
    def has_layer(self):
        return isinstance(self.loss, fl.Linear)

    def draw(self, rng, shape, dtype=np.float64, classes=45):
        """A tuple of outputs and a target. The last label is ignored."""

        def model(depth):
            sizes = [(*shape, classes)]
            if self.has_layer:
                sizes = [(*shape, depth), (classes, depth), (classes,)]
            scale = 0.7 if self.has_layer else 1
            return tuple(rng.normal(0, scale, size).astype(dtype) for size in sizes)

        if isinstance(self.inner, fl.KLDivergence):
            return model(6), model(9) if self.has_layer else model(9)[0]
        labels = rng.integers(classes, size=shape)
        labels.flat[-1:] = -100
        return model(6), labels

    def logits(self, arrays):
        return arrays[0] @ arrays[1].T + arrays[2] if self.has_layer else arrays[0]

    def textbook(self, xp, outputs, target):
        """Every statistic. `xp` has `exp`, `log`, `tanh`, `where`, `amax` and `arange`."""
        loss = self.inner

        def normalised(raw):
            x = raw / loss.temperature
            if getattr(loss, "softcap", None):
                x = xp.where(x == -np.inf, x, loss.softcap * xp.tanh(x / loss.softcap))
            top = xp.amax(x, -1)
            total = top + xp.log(xp.exp(x - top[..., None]).sum(-1))
            return x - total[..., None], total

        def mean(log_p, x):
            return (xp.exp(log_p) * xp.where(log_p == -np.inf, 0, x)).sum(-1)

        raw = self.logits(outputs)
        log_s, total = normalised(raw)
        if isinstance(loss, fl.KLDivergence):
            teacher = self.logits(target if self.has_layer else [target])
            log_p, beta = normalised(teacher)[0], loss.beta
            log_m = xp.log(beta * xp.exp(log_p) + (1 - beta) * xp.exp(log_s))
            of_p = beta if 0 < beta < 1 else 1 - beta
            value = of_p * mean(log_p, log_p - log_m) + (1 - of_p) * mean(log_s, log_s - log_m)
            return {"divergence": value, "mode": raw.argmax(-1), "target_mode": teacher.argmax(-1)}

        is_label = xp.arange(raw.shape[-1]) == target[..., None]
        found = {
            "log_prob": xp.where(is_label, log_s, 0).sum(-1),
            "entropy": -mean(log_s, log_s),
            "logsumexp": total,
            "mode": raw.argmax(-1),
            "mode_log_prob": xp.amax(log_s, -1),
            "rank": (raw > xp.where(is_label, raw, 0).sum(-1)[..., None]).sum(-1),
        }
        blank = {"mode": -1, "rank": -1}
        return {name: xp.where(target == -100, blank.get(name, 0), x) for name, x in found.items()}

    def expected(self, outputs, target):
        with np.errstate(all="ignore"):
            return self.textbook(np, widened(outputs), widened(target))

    def reference(self, outputs, target, **options):
        return reference.value_and_grad(self.loss, outputs, target, **options)


def widened(x):
    if isinstance(x, tuple):
        return tuple(map(widened, x))
    return x if x.dtype.kind == "i" else x.astype(np.float64)


_OF_LOGITS = [
    Scorer("plain", fl.CrossEntropy()),
    Scorer("softened", fl.CrossEntropy(label_smoothing=0.2, z_loss=0.1, **SOFTENED)),
    Scorer("kl", fl.KLDivergence()),
    Scorer("kl_reverse", fl.KLDivergence(beta=1, temperature=2)),
    Scorer("kl_mixed", fl.KLDivergence(beta=0.3)),
]
SCORERS = [*_OF_LOGITS, *(Scorer(f"linear_{x.name}", fl.Linear(x.loss)) for x in _OF_LOGITS)]
TAUGHT = [x for x in SCORERS if x.name.startswith("linear_kl")]
BY_NAME = {x.name: x for x in SCORERS}
