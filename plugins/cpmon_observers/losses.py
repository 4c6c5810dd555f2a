"""Finds out when so many rows are set aside that the others cannot speak for them.

A CUSUM gains 1 for each row that is set aside, and is level when a tenth of all rows are. There is one for
predictions, one for labels, and one for the labels whose prediction is ambiguous, where a single row is enough.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cpmon.plugin import Array, Bools, Floats, Ints, Issued, Stateful, scan
from cpmon_observers.timeline import DAY

_PREDICTIONS, _LABELS, _AMBIGUOUS = range(3)
_SHARE, _LEVEL = 0.1, 20
_SPELL_ROWS = 1000
"""Between summaries, a loss counts once it has lasted for a day or for so many rows."""
_CALM_SHARE, _CALM_ROWS, _LONG_CALM = 0.05, 200, 10_000
"""It is over after a day with so many rows of which at most this share is lost, or after the larger number."""

LOSS = np.dtype(
    [
        *((name, "i8") for name in ("active", "accepted", "lost", "accepted_before", "since_row")),
        *((name, "f8") for name in ("excess", "since", "calm", "calm_since")),
    ]
)


class Loss(NamedTuple):
    of_labels: bool
    ambiguous: bool
    since: float
    since_row: int
    rows: int
    share: float


class Losses(Stateful):
    state = {"losses": "_losses", "accepted": "_accepted", "now": "_now"}

    def __init__(self) -> None:
        self._losses, self._accepted, self._now = np.zeros(3, LOSS), np.zeros(2, np.int64), np.full(1, np.nan)
        self._times = self._now
        """Those of the latest predictions. A row without a time gets that of the one before it."""

    def accept(self, issued: Issued) -> None:
        predicts = ~issued.block.is_label
        self._accepted += np.count_nonzero(predicts), np.count_nonzero(issued.weight)
        if predicts.any():
            self._times = np.concatenate([self._now, issued.time[predicts]])
            self._now[0] = self._times[-1]

    def lose(self, is_label: Bools, time: Floats, behind: Ints, ambiguous: Bools) -> Iterator[float]:
        """Count rows that were set aside. Yields the time of each at which a loss begins to count, or is over."""
        kinds, done = is_label.astype(np.int64) + ambiguous, 0
        rows, labels = (self._accepted[kind] - behind[:, kind] for kind in (_PREDICTIONS, _LABELS))
        places, earlier = np.where(is_label, labels, rows), self._times.take(~behind[:, 0], mode="wrap")
        time = np.where(np.isnan(time), np.where(behind[:, 0], earlier, self._now), time)
        while (done := _lose(self._losses, kinds, places, rows, time, done)) > 0:
            yield float(time[min(done, len(time)) - 1])

    def review(self) -> None:
        for kind, loss in enumerate(self._losses):
            _pass(loss, self._accepted[min(kind, _LABELS)], self._now[0], kind == _AMBIGUOUS)
            loss["active"] |= loss["excess"] >= _LEVEL

    def any(self) -> bool:
        return bool(self._losses["excess"].any())

    def worst(self) -> Loss | None:
        for kind in (_AMBIGUOUS, _PREDICTIONS, _LABELS):
            if (loss := self._losses[kind])["active"]:
                lost = int(loss["lost"])
                share = lost / (lost + int(loss["accepted"] - loss["accepted_before"]))
                start = float(loss["since"]), int(loss["since_row"])
                return Loss(kind != _PREDICTIONS, kind == _AMBIGUOUS, *start, lost, share)
        return None


@scan
def _pass(loss: Any, accepted: int, time: float, strict: bool) -> None:
    """Count the accepted rows up to this many. A `strict` loss ends only with a calm."""
    rows, loss["accepted"] = max(accepted - loss["accepted"], 0), max(accepted, loss["accepted"])
    loss["calm"] += rows
    if not strict:
        loss["excess"] = max(loss["excess"] - rows * _SHARE / (1 - _SHARE), 0.0)
    # A nightly batch is not calm just because its last rows are.
    lasted = time - loss["calm_since"]
    long = loss["calm"] >= (_SPELL_ROWS if np.isnan(lasted) else _LONG_CALM) and not lasted <= 0
    if not loss["excess"] or long or (loss["calm"] >= _CALM_ROWS and lasted > 1.1 * DAY):
        loss["excess"] = loss["active"] = 0


@scan
def _lose(losses: Array, kinds: Ints, places: Ints, rows: Ints, times: Floats, first: int) -> int:
    """Return where to go on after a loss has begun to count or has ended, or else 0."""
    for i in range(first, len(kinds)):
        loss, strict = losses[kinds[i]], kinds[i] == _AMBIGUOUS
        active = loss["active"]
        _pass(loss, places[i], times[i], strict)
        ended = active > loss["active"]
        if not loss["excess"]:
            loss["since"], loss["since_row"], loss["accepted_before"] = times[i], rows[i], loss["accepted"]
            loss["lost"] = loss["calm"] = 0
        loss["excess"] += 1
        loss["lost"] += 1
        loss["calm"] = 0.0 if strict else max(loss["calm"] - (1 - _CALM_SHARE) / _CALM_SHARE, 0.0)
        if not loss["calm"]:
            loss["calm_since"] = times[i]
        spell = loss["lost"] + loss["accepted"] - loss["accepted_before"]
        lasting = spell >= _SPELL_ROWS or times[i] - loss["since"] >= DAY
        loss["active"] |= strict or (loss["excess"] >= _LEVEL and lasting)
        if ended or loss["active"] != active:
            return i + 1
    return 0
