"""One classifier's log, in each form that outputs are logged in."""

from functools import cache

import numpy as np
import polars as pl

import cpmon

NAMES = ["cat", "dog", "elk", "fox", "gnu"]
_RNG = np.random.default_rng(0)
_LOGITS = 2 * _RNG.normal(size=(180, len(NAMES)))
_P = np.exp(_LOGITS) / np.exp(_LOGITS).sum(axis=1, keepdims=True)
_LABELS = [NAMES[_RNG.choice(len(NAMES), p=row)] for row in _P]


def _top(p):
    return {NAMES[k]: p[k] for k in np.argsort(p)[:-4:-1]}


def _listed(scores):
    return [{"label": name, "score": score} for name, score in scores.items()]


FORMS = {
    "logit columns": (lambda z, p: {f"logit_{name}": z[k] for k, name in enumerate(NAMES)}, {}),
    "numbered": (lambda z, p: {f"z{k}": each for k, each in enumerate(z)}, {"logits": "z", "classes": NAMES}),
    "logit list": (lambda z, p: {"z": z}, {"logits": "z", "classes": NAMES}),
    "logit mapping": (lambda z, p: {"z": dict(zip(NAMES, z, strict=True))}, {"logits": "z"}),
    "list": (lambda z, p: {"prediction": p}, {"probabilities": "prediction", "classes": NAMES}),
    "top mapping": (lambda z, p: {"top": _top(p)}, {"probabilities": "top", "classes": NAMES}),
    "top few": (lambda z, p: {"top": _listed(_top(p))}, {"probabilities": "top", "classes": NAMES}),
    "top inside": (
        lambda z, p: {"reply": {"top": _listed(_top(p))}},
        {"probabilities": "reply.top", "classes": NAMES},
    ),
}


def logged(form):
    """Return the rows, and the settings that read them."""
    make, settings = FORMS[form]
    rows = zip(_LOGITS.tolist(), _P.tolist(), _LABELS, strict=True)
    return [{"id": i, **make(z, p), "label": label} for i, (z, p, label) in enumerate(rows)], settings


@cache
def plain(form):
    """Return the same log with a probability column for each class."""
    p = _P.copy()
    for row in p if form.startswith("top") else ():
        lowest = np.argsort(row)[:2]
        row[lowest] = row[lowest].mean()
    return pl.DataFrame(p, schema=[f"p_{name}" for name in NAMES]).with_columns(label=pl.Series(_LABELS))


def sets_of(log, first):
    """Return the split conformal sets of the rows after the `first`."""
    monitor = cpmon.Monitor(method="split")
    monitor.calibrate(log[:first])
    return monitor.predict(log[first:])["set"].to_list()
