"""Feeds misses straight to `Tallies`, so that years of a large panel take seconds."""

from statistics import NormalDist
from types import SimpleNamespace

import numpy as np

from cpmon_observers.tallies import Tallies

DAY, START = 86400.0, 1.7e9
EDGE = NormalDist().inv_cdf(0.95)


def fresh():
    monitor = SimpleNamespace(served=lambda part: 0)
    shape = {"classify": False, "classes": (), "grouped": False, "indices": {"segment": 0}}
    return Tallies(SimpleNamespace(alpha=0.1, monitor=monitor, index=lambda name: 0, **shape))


class Block(SimpleNamespace):
    def __len__(self):
        return len(self.columns)


def feed(tallies, codes, missed, time, made_at):
    evidence = np.zeros((len(codes), 3), bool)
    evidence[:, 0] = True
    issued = SimpleNamespace(
        block=Block(columns=np.asarray(codes, float)[:, None]),
        part=np.zeros(len(codes), int),
        evidence=evidence,
        missed=evidence & np.asarray(missed)[:, None],
        time=np.zeros(len(codes)) + time,
        made_at=np.asarray(made_at),
    )
    tallies.observe(issued)


def nights(seed, values, rows, count, memory=0.0, shock=0.0, lasting=0.0, skew=0.0, fault=None):
    """Yield each night and what has risen by then. Each of `values` has `rows` series, whose errors are AR(`memory`).

    A value's series share the part `shock` of their variance, which is AR(`lasting`). `skew` spreads the values'
    scales. `fault(night, codes, errors)` returns other errors.
    """
    rng, tallies = np.random.default_rng(seed), fresh()
    codes = np.repeat(np.arange(values), rows)
    own, shared = rng.normal(size=len(codes)), rng.normal(size=values)
    scale = np.exp(skew * rng.normal(size=values) - skew**2)[codes]
    for night in range(count):
        own = memory * own + np.sqrt(1 - memory**2) * rng.normal(size=len(codes))
        shared = lasting * shared + np.sqrt(1 - lasting**2) * rng.normal(size=values)
        errors = scale * (np.sqrt(1 - shock) * own + np.sqrt(shock) * shared[codes])
        errors = fault(night, codes, errors) if fault else errors
        made_at = night * len(codes) + np.arange(len(codes))
        feed(tallies, codes, abs(errors) > EDGE, START + night * DAY, made_at)
        yield night, tallies.risen()
