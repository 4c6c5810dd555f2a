"""The evidence that a track's sets have begun to fail, when they began, and that they hold again.

A likelihood ratio is taken from each bucket to the newest label, and weighed by the stake on that start. An alarm
rises when their sum reaches 1, as in the rule of Shiryaev and Roberts.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaincinv

from cpmon.plugin import Array, Floats, kernel, negligible_miss_rate, rank, scan
from cpmon_observers.dependence import NOTHING, Past, Stretch, discounted, extended, measure, measured
from cpmon_observers.timeline import RECALIBRATED, TRACKS, Counts, counts_of, locate

_ODDS, _SHARES = (1.3, 2.0, 4.0, 20.0), (0.15, 0.35, 0.35, 0.15)
"""The bets: that the odds of a miss have grown by these factors, with these shares of each stake."""
DOUBT = 0.1
"""With this much of the evidence that an alarm takes, the verdict is no longer `ok`."""
RECOVERY = 0.02
"""The stake on a recovery, spread over all labels since the failure began."""
_STILL_FAILING, _HOLDING = (1.15, 2.0), 1.25
"""Recovery is tested against the failure's own odds, within these multiples of the tolerated ones. It must also go
three quarters of the way back, and come within the last multiple."""
_DATED = 60.0
"""With so many nats of evidence, the start of a failure is revised no more. It would follow a worsening."""
SURE = 2.326
"""The normal quantile of the 99% by which the luck of a calibration is tolerated."""
RECENT, _RECENT_STAMPS = 1000, 10
"""Recent coverage is that of the fewest latest buckets that hold so many labels, of so many timestamps."""

MOMENT = np.dtype([("time", "f8"), ("position", "i8")])
"""Where a bucket begins."""
TRACK = np.dtype(
    [
        ("alarm", "i8"),
        ("dated", "i8"),  # whether `since` is final
        ("excess", "f8"),  # a plain CUSUM of labels as they come, which only says when to look
        ("evidence", "f8"),  # of a failure or, during an alarm, of a recovery; either takes 1
        ("rate", "f8"),  # the miss rate during the failure
        ("null", "f8"),  # and the one that it was tested against
        ("since", MOMENT),
        ("until", MOMENT),  # the failure's last bucket so far
        ("latest", MOMENT),  # the latest that `since` can be, which is the newest label when the alarm rose
    ],
    align=True,
)


class Line(NamedTuple):
    """A timeline, with what it takes to judge it."""

    buckets: Array
    lender: Array
    """The timeline whose past shows how dependent the rows are: the same one, or for a version its group's."""
    borrowed: bool
    alpha: float
    rates: Floats
    """The miss rate that each track tolerates, or NaN if predictions bring their own; then the negligible one."""


class View(NamedTuple):
    """One track of a timeline."""

    line: Line
    track: int
    counts: Counts
    floor: int
    """The first bucket after the calibration rows and the last failure."""
    stop: int
    """The first bucket after the newest label."""


class Span(NamedTuple):
    """What the labels of consecutive buckets show."""

    labels: float
    misses: float
    tolerated: float
    dispersion: float
    first: float
    last: float
    """The times of the first and the last labelled prediction, or NaN."""


@lru_cache(maxsize=1024)
def tolerated_miss_rate(alpha: float, calibration: int) -> float:
    """Return the miss rate that raises no alarm.

    A threshold frozen on n independent scores has a miss rate that follows Beta(n + 1 - k, k). This allows its
    99th percentile.
    """
    tolerated = negligible_miss_rate(alpha)
    if calibration and (k := rank(calibration, alpha)) <= calibration:
        tolerated = max(tolerated, float(betaincinv(calibration + 1 - k, k, 0.99)))
    return min(tolerated, 1 - 1e-9)


@scan
def with_odds(rate: float, factor: float) -> float:
    """Return the rate whose odds are `factor` times those of this one."""
    return factor * rate / (1 - rate + factor * rate)


@scan
def _ratio(labels: float, misses: float, rate: float, other: float) -> float:
    """Return the log likelihood ratio of a miss rate against another."""
    return float(misses * np.log(rate / other) + (labels - misses) * np.log((1 - rate) / (1 - other)))


@scan
def place_of(buckets: Array, moment: Any) -> int:
    return max(locate(buckets, moment["time"], moment["position"], False), 0)


@scan
def _mark(moment: Any, bucket: Any) -> None:
    moment["time"], moment["position"] = bucket["first"], bucket["position"]


@kernel
def _view(line: Line, track: int) -> View:
    counts, floor, stop = counts_of(line.buckets, track, line.rates[track]), 0, 0
    for place in range(len(line.buckets)):
        bucket = line.buckets[place]
        floor = place + 1 if bucket["position"] < 0 or bucket["flags"] >> track & 1 else floor
        stop = place + 1 if counts.labels[place] else stop
    return View(line, track, counts, floor, max(floor, stop))


@kernel
def _suffixes(view: View, start: int, stop: int) -> list[Stretch]:
    """Return the stretch from each bucket in this range to its end, at that bucket's place."""
    stretches = [NOTHING] * (max(start, stop) + 1)
    for place in range(stop - 1, start - 1, -1):
        stretches[place] = extended(stretches[place + 1], view.line.buckets, view.counts, place)
    return stretches


@kernel
def _past(view: View, stop: int) -> Past:
    """Return what the traffic before a bucket has shown."""
    line, counts = view.line, view.counts
    if line.borrowed:
        bucket, counts = (
            line.buckets[min(stop, len(line.buckets) - 1)],
            counts_of(line.lender, view.track, line.rates[view.track]),
        )
        stop = max(locate(line.lender, bucket["first"], bucket["position"], False), 0)
    return measure(line.lender, counts, stop, view.track, line.alpha)


@kernel
def _nulls(view: View, stretches: list[Stretch]) -> Floats:
    """Return the miss rate against which a failure from each bucket is tested.

    That is the tolerated rate, less what earlier labels of the same calibration have shown of its luck. As they may
    be dependent, four of them count as one.
    """
    alpha, least = view.line.alpha, view.line.rates[TRACKS]
    nulls, labels, misses = np.full(view.stop, least), 0.0, 0.0
    for place in range(view.stop):
        bucket = view.line.buckets[place]
        tolerated = stretches[place].tolerated / stretches[place].labels if place >= view.floor else 0.0
        if tolerated > least:
            spread = alpha * (1 - alpha)
            rows = SURE**2 * spread / (tolerated - alpha) ** 2
            likely = (rows * alpha + misses) / (rows + labels) + SURE * np.sqrt(spread / (rows + labels))
            nulls[place] = max(least, min(likely, tolerated))
        if bucket["flags"] & RECALIBRATED:
            nulls[:place], labels, misses = 0.0, 0.0, 0.0
        elif view.counts.labels[place] and bucket["position"] >= 0 and not bucket["flags"] >> view.track & 1:
            weight = min(0.25, 50 * bucket["stamps"] / view.counts.labels[place])
            labels += weight * view.counts.labels[place]
            misses += weight * view.counts.misses[place]
    for place in range(view.floor, view.stop):
        nulls[place] = nulls[place] or max(least, stretches[place].tolerated / stretches[place].labels)
    return nulls


@kernel
def _failure(view: View, weight: float) -> tuple[float, int, float, float]:
    """Return the evidence of a failure, and its likeliest start with its miss rate and its null.

    The newest batch may have brought its misses first, so the labels that it awaits count as covered.
    """
    view.counts.labels[view.stop - 1] += view.counts.awaited
    buckets, stretches = view.line.buckets, _suffixes(view, view.floor, view.stop)
    view.counts.labels[view.stop - 1] -= view.counts.awaited
    nulls, ratios = _nulls(view, stretches), np.zeros(view.stop)
    total, most, start = 0.0, 0.0, view.floor
    for bet in range(len(_ODDS)):
        stake, best, first = weight * _SHARES[bet], -np.inf, view.floor
        for place in range(view.floor, view.stop):
            labels, misses, null = stretches[place].labels, stretches[place].misses, nulls[place]
            rate = with_odds(null, _ODDS[bet])
            # Up to a tenth of the way to the bet's rate, the ratio is below 1, and is left out.
            ratios[place] = 0.0
            if misses > labels * (null + (rate - null) / 10) and buckets[place]["stake"]:
                ratios[place] = _ratio(labels, misses, rate, null)
                score = ratios[place] + np.log(buckets[place]["stake"])
                if ratios[place] > 1 and score > best:
                    best, first = score, place
        if best + np.log(stake * (view.stop - view.floor)) < np.log(DOUBT / 10):
            continue
        past = _past(view, first)
        for place in range(view.floor, view.stop):
            if ratios[place] > 1:
                evidence = discounted(ratios[place], past, stretches[place], view.line.borrowed)
                term = (
                    stake * buckets[place]["stake"] * np.exp(min(evidence, 600.0)) * max(evidence - 599, 1.0)
                )
                total, most, start = total + term, max(most, term), place if term > most else start
    return total, start, stretches[start].misses / stretches[start].labels, nulls[start]


@kernel
def _date(state: Any, view: View) -> None:
    """Revise where a failure ends so far, then where it began, then its miss rate."""
    buckets, counts, line = view.line.buckets, view.counts, view.line
    start = min(max(place_of(buckets, state["since"]), view.floor), view.stop - 1)
    stretch = _suffixes(view, start, view.stop)[start]
    tolerated = stretch.tolerated / stretch.labels
    usual = (line.alpha + tolerated) / 2
    rate = min(max(state["rate"], with_odds(tolerated, _ODDS[0])), 1 - (1 - tolerated) / 100)
    total, best, stop = 0.0, -np.inf, start + 1
    for place in range(start, view.stop):
        total += _ratio(counts.labels[place], counts.misses[place], rate, usual)
        if total > best and counts.labels[place]:
            best, stop = total, place + 1

    stretches = _suffixes(view, view.floor, stop)
    if not state["dated"]:
        dispersion = measured(_past(view, start), stretches[start], line.borrowed)[0]
        latest = min(max(place_of(buckets, state["latest"]), view.floor) + 1, stop)
        chances, best, total = np.zeros(latest), -np.inf, 0.0
        for place in range(view.floor, latest):
            chances[place] = _ratio(stretches[place].labels, stretches[place].misses, rate, usual)
            chances[place] /= dispersion
            best = max(best, chances[place])
        # The start is the posterior's median, with all days equally likely.
        for place in range(view.floor, latest):
            days = max(buckets[place]["days"], 1e-9) if place > view.floor else buckets[place]["days"] or 1.0
            chances[place] = total = total + days * np.exp(chances[place] - best)
        start = view.floor
        while chances[start] < total / 2:
            start += 1
        state["dated"] = best >= _DATED
        _mark(state["since"], buckets[start])
    _mark(state["until"], buckets[stop - 1])
    state["rate"] = stretches[start].misses / stretches[start].labels


@kernel
def _health(stretch: Stretch, past: Past, failing: float, null: float, borrowed: bool) -> float:
    """Return the evidence in nats that a stretch misses as is tolerated, and not at about the `failing` rate.

    A `null` other than 0 takes the place of the tolerated rate.
    """
    labels, misses, tolerated = stretch.labels, stretch.misses, stretch.tolerated / stretch.labels
    tolerated = null or tolerated
    odds = max(failing / (1 - failing) / (tolerated / (1 - tolerated)), 1.0)
    if not misses <= labels * with_odds(tolerated, min(odds**0.25, _HOLDING)):
        return -np.inf
    least, most = with_odds(tolerated, _STILL_FAILING[0]), with_odds(tolerated, _STILL_FAILING[1])
    return discounted(
        _ratio(labels, misses, tolerated, min(max(failing, least), most)), past, stretch, borrowed
    )


@kernel
def _recovery(state: Any, view: View) -> float:
    """Return the evidence that the labels after a failure's last bucket, or some later one, are healthy."""
    buckets = view.line.buckets
    start, first = place_of(buckets, state["since"]), place_of(buckets, state["until"]) + 1
    stop = view.stop - (view.counts.awaited > 0)
    if first >= stop:
        return 0.0
    stretches, past, total = _suffixes(view, start, stop), _past(view, start), 0.0
    null = state["null"]
    for place in range(start, stop):
        null *= not buckets[place]["flags"] & RECALIBRATED
    for place in range(first, stop):
        health = _health(stretches[place], past, state["rate"], null, view.line.borrowed)
        if place == first and health == -np.inf:
            return 0.0
        total += view.counts.labels[place] * np.exp(min(health, 600.0))
    return float(RECOVERY * total / stretches[start].labels)


@kernel
def end_failure(state: Any, buckets: Array, track: int, stop: int) -> None:
    """Clear an alarm. No later failure begins before the bucket `stop`."""
    for place in range(place_of(buckets, state["since"]), stop):
        buckets[place]["flags"] |= 1 << track
    state["alarm"] = state["dated"] = 0
    state["evidence"] = state["excess"] = 0.0


@kernel
def look(tracks: Array, line: Line, wanted: int, weight: float) -> int:
    """Weigh the evidence on the tracks that have a bit in `wanted`, with this multiple of the usual stakes.

    Returns a bit for each track whose alarm has risen or cleared. Then it needs another look.
    """
    flipped = 0
    for track in range(TRACKS):
        if not wanted >> track & 1:
            continue
        view, state = _view(line, track), tracks[track]
        if view.floor == view.stop:
            continue
        if state["alarm"]:
            _date(state, view)
            state["evidence"] = _recovery(state, view)
            if state["evidence"] >= 1:
                end_failure(state, line.buckets, track, place_of(line.buckets, state["until"]) + 1)
                flipped |= 1 << track
            continue
        state["evidence"], start, state["rate"], state["null"] = _failure(view, weight)
        if state["evidence"] >= 1:
            state["alarm"], state["evidence"], flipped = 1, 0.0, flipped | 1 << track
            _mark(state["since"], line.buckets[start])
            _mark(state["latest"], line.buckets[view.stop - 1])
            _date(state, view)
    return flipped


@kernel
def span(line: Line, track: int, start: int, stop: int) -> Span:
    """Return what these buckets show. Their dispersion is as the traffic before them has shown it."""
    view = _view(line, track)
    stretch, first, last = _suffixes(view, start, stop)[start], np.nan, np.nan
    for place in range(start, stop):
        if view.counts.labels[place]:
            first, last = np.fmin(first, line.buckets[place]["first"]), line.buckets[place]["labelled_until"]
    labels = stretch.labels
    dispersion = measured(_past(view, start), stretch, line.borrowed)[0] if labels else 1.0
    return Span(labels, stretch.misses, stretch.tolerated / labels, dispersion, first, last)


@kernel
def recent(line: Line, track: int) -> tuple[Span, float, bool]:
    """Return what the latest labels show, but none of a failure that is over, and the time up to which labels are in.

    That time leaves out the first few labels of later rows. The last value says that many later rows have labels, but
    no sets of this track.
    """
    view = _view(line, track)
    start, labels, stamps, until = view.stop, 0.0, 0.0, np.nan
    while start > view.floor and (labels < RECENT or stamps < _RECENT_STAMPS):
        start -= 1
        labels += view.counts.labels[start]
        stamps += min(view.counts.labels[start], line.buckets[start]["stamps"])
    whole = _suffixes(view, 0, view.stop)[0]
    for place in range(view.stop):
        if view.counts.labels[place] / line.buckets[place]["rows"] >= 0.1 * whole.labels / whole.rows:
            until = line.buckets[place]["labelled_until"]
    lacking = 0.0
    for place in range(view.stop, len(line.buckets)):
        sampled = line.buckets[place]["labels"]
        lacking += 0 if sampled[track] else line.buckets[place]["arrived"] * (sampled[0] + sampled[2] > 0)
    return span(line, track, start, view.stop), until, lacking >= RECENT / 5


@kernel
def holds_from(line: Line, track: int, start: int) -> bool:
    """Whether the labels from this bucket on make health 20 times as likely as a failure."""
    view = _view(line, track)
    stretch = _suffixes(view, start, view.stop - (view.counts.awaited > 0))[start]
    return bool(_health(stretch, _past(view, start), 1.0, 0.0, line.borrowed) >= np.log(20.0))


@kernel
def dispersion_of(line: Line) -> float:
    """Return the dispersion of all of a timeline's labels together, as they show it themselves."""
    view = _view(line, 0)
    return measured(_past(view, view.stop), _suffixes(view, 0, view.stop)[0], False)[0]
