"""What the latest labels say of a method that has no alarm."""

import numpy as np

from cpmon.plugin import EXPECTED_MISSES, Standing
from cpmon_observers import evidence
from cpmon_observers.evidence import DOUBT, Span, with_odds
from cpmon_observers.series import Timelines
from cpmon_observers.timeline import RARE

_NEAR, _RULED_OUT = 1.5, 2.2
"""For `ok`, the odds of a miss must be within the first multiple of alpha's, and with 90% confidence the second."""


def interval(span: Span, z: float = 1.96) -> tuple[float, float]:
    """Return Wilson's interval of the miss rate, for as many independent labels as these are worth."""
    rate, pull = span.misses / span.labels, z**2 * span.dispersion / span.labels
    half = np.sqrt(pull * rate * (1 - rate) + pull**2 / 4)
    return max(float(rate + pull / 2 - half) / (1 + pull), 0.0), min(
        float(rate + pull / 2 + half) / (1 + pull), 1.0
    )


def standing_of(timelines: Timelines, number: int, track: int) -> Standing:
    """It is `ok` if enough recent labels are near the target, and little evidence for an alarm has gathered."""
    line, series = timelines.line(number), timelines.series[number]
    states, tolerated = series["tracks"], timelines.tolerated(int(series["part"]), track)
    doubted = states[track]["alarm"] or max(states[track]["evidence"], states[RARE]["evidence"]) >= DOUBT
    span, until, stale = evidence.recent(line, track)
    if not span.labels:
        return Standing("unknown", 0, 0, tolerated, verified_until=until)
    alpha = line.alpha
    near = span.misses <= span.labels * with_odds(alpha, _NEAR)
    shown = span.labels * alpha >= EXPECTED_MISSES and interval(span, 1.282)[1] < with_odds(alpha, _RULED_OUT)
    verdict = "ok" if near and shown and not (doubted or stale) else "unknown"
    counts = round(span.labels), round(span.misses)
    return Standing(verdict, *counts, tolerated, interval(span), (span.first, span.last), until)
