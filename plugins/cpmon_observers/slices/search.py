"""Finds the slice whose misses have risen the most, and describes it as simply as the labels allow."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cpmon.plugin import Array, Bools, Floats
from cpmon_observers.columns import FEATURES, NULL, SEGMENT, VERSION, Columns, Where
from cpmon_observers.slices import scanning
from cpmon_observers.slices.sample import Sample, sums
from cpmon_observers.slices.scanning import FIRST, LAST, LENIENT, NULLS, STRICT, Outcomes
from cpmon_observers.slices.weighing import Doubts, Weighed, gains, weigh

PROOF = 9.0
"""The evidence, in nats, that a slice needs after it has paid for the search."""
_PROMISING, _BEAM = 3.5, 4
"""A second condition is sought for so many of the single ones whose score is within this of paying for them."""
_SHORTEST, _GROWTH = 32, 1.5
"""The windows hold at least so many of the latest rows, and each so many times those of the one before."""
_AT_ONCE, _MOST_VALUES = 4, 10
"""How many slices one look can find, and how many values a condition can have."""
_SERIES = 8
"""A category with more values may name a series. So many such columns are looked at."""


class Condition(NamedTuple):
    column: int
    low: int
    high: int
    """The first and the last bin on which it holds."""


class Finding(NamedTuple):
    where: Where
    inside: Bools
    start: int
    weighed: Weighed
    of_parts: bool
    """Whether it is just some groups or versions."""


class Search:
    """One look at a sample. No slice starts before the row `earliest`."""

    def __init__(self, sample: Sample, columns: Columns, alpha: float, earliest: int) -> None:
        self._sample, self._columns, self._alpha = sample, columns, alpha
        self._earliest = max(earliest, int(np.count_nonzero(sample.position < 0)), 1)
        self._table = table = scanning.binned(sample.values, columns.categorical())
        # Half of the stake is on the columns that the user has named, and half on the features.
        named = np.arange(len(table.sizes)) < FEATURES
        rivals = np.where(named, np.count_nonzero(table.sizes[named] > FIRST + 1), len(named) - FEATURES)
        tests = np.where(table.categorical, table.sizes - FIRST, len(scanning.RANKS))
        self._costs = np.log(np.maximum(2 * rivals * tests, 2))
        self.others = np.ones(len(sample.missed), np.bool_)
        """The rows that belong to no finding so far."""
        self._doubtful = ~self.others
        """Those of slices that could not be proven. They are not scanned again, lest they hide a sound one."""

    def findings(self) -> Iterator[Finding]:
        """Yield the proven slices, the strongest first. Each is sought among the rows outside those before it."""
        starts = self._starts()
        for _ in range(_AT_ONCE if starts else 0):
            net, conditions, start = self._best(starts)
            if net < PROOF / 2:
                return
            # The start and the description are each found best when the other is known.
            start = self._dated(conditions, start)
            net, conditions, start = max((net, conditions, start), self._best([start]))
            tried = (self._proven(each, start) for each in (*self._simpler(conditions, start), conditions))
            finding = next(filter(None, tried), None)
            if finding:
                self.others &= ~finding.inside
                yield finding
            else:
                self._doubtful |= np.logical_and.reduce([*map(self._meets, conditions)])

    def _simpler(self, conditions: list[Condition], start: int) -> Iterator[list[Condition]]:
        """Yield each condition of a pair whose partner leaves out no rows that are clearly healthy."""
        if len(conditions) == 2:
            meets = [self._meets(each) for each in conditions]
            gain = self._gains(meets[0] & meets[1], np.logical_and(*map(self._with_past, conditions)), start)
            for k, partner in enumerate(conditions[::-1]):
                if gain[start:] @ (self.others & meets[k] & ~meets[1 - k])[start:] > -self._cost(partner) / 2:
                    yield [conditions[k]]

    def _proven(self, conditions: list[Condition], start: int) -> Finding | None:
        if (where := self._described(conditions, start)) is None:
            return None
        (inside, before), table = self._rows_of(where), self._table
        start, named = self._best_start(inside, before, start), [each.column for each in conditions]
        series = {
            *named,
            *np.flatnonzero(table.categorical & (table.sizes > FIRST + _SERIES))[:_SERIES].tolist(),
        }
        doubts = Doubts(
            [table.bins[j] for j in named],
            [self._sample.values[:, j] for j in series],
            not table.categorical[named[0]],
        )
        weighed = weigh(self._sample, inside, before, self.others, start, self._alpha, doubts)
        cost = sum(map(self._cost, conditions)) + sum(len(each.get("values", [0])) - 1 for each in where)
        return (
            Finding(where, inside, start, weighed, max(named) < SEGMENT)
            if weighed.evidence - cost >= PROOF
            else None
        )

    def _cost(self, condition: Condition) -> float:
        is_band = (
            condition.low > FIRST and condition.high < LAST and not self._table.categorical[condition.column]
        )
        return float(self._costs[condition.column] + scanning.BAND_COST * is_band)

    def _starts(self) -> list[int]:
        """Return where the nested windows begin, the shortest first."""
        rows, size, found = len(self.others), float(_SHORTEST), {self._earliest}
        while size < rows - self._earliest:
            found.add(self._sample.first_of(rows - int(size)))
            size *= _GROWTH
        return sorted((each for each in found if self._earliest <= each < rows), reverse=True)

    def _best(self, starts: list[int]) -> tuple[float, list[Condition], int]:
        """Return the score that is left after paying for the conditions, those conditions, and their start."""
        sample, others, costs = self._sample, self.others & ~self._doubtful, self._costs
        window = np.repeat(np.arange(len(starts), -1, -1), np.diff([0, *starts[::-1], len(others)]))
        labels = np.bincount(sample.stratum, others)
        rates = np.bincount(sample.stratum, sample.missed * others) / np.maximum(labels, 1)
        sizes = np.cumsum(sums(window, others, len(starts) + 1))
        outcomes = Outcomes(sample.missed, rates[sample.stratum], window.astype(np.uint8), sizes, self._alpha)

        def scanned(given: Condition | None) -> Array:
            rows = np.flatnonzero(others if given is None else others & self._with_past(given))
            best = scanning.best_conditions(self._table, outcomes, rows, given is None)
            best["score"][:FEATURES] *= best["low"][:FEATURES] != NULLS
            best["score"][[VERSION, given.column] if given else []] = 0
            best["score"] = np.where(best["score"] > 0, best["score"] - costs[:, None], -np.inf)
            return best

        def pick(best: Array) -> tuple[float, Condition, int]:
            score, low, high, place = best[column := int(best["score"][:, STRICT].argmax()), STRICT].item()
            return score, Condition(column, low, high), starts[place]

        net, first, start = pick(singles := scanned(None))
        found, leads = [(net, [first], start)], singles[:, LENIENT]
        for column in np.argsort(-leads["score"], kind="stable")[:_BEAM].tolist():
            score, low, high, _ = leads[column].item()
            given = Condition(column, low, high)
            # Once a second condition is known, the first can be chosen better.
            for _ in range(3 if score >= -_PROMISING else 0):
                net, other, start = pick(scanned(given))
                pair = net - self._cost(given), sorted([given, other]), start
                if pair[0] < 0 or pair[1] in (each[1] for each in found if each[0] >= pair[0]):
                    break
                found.append(pair)
                given = other
        return max(found, key=lambda each: each[0])

    def _meets(self, condition: Condition) -> Bools:
        bins = self._table.bins[condition.column]
        return np.asarray((condition.low <= bins) & (bins <= condition.high))

    def _with_past(self, condition: Condition) -> Bools:
        """A version's past is that of the versions before it."""
        meets = self._meets(condition)
        if condition.column == VERSION:
            meets[: meets.argmax()] = True
        return meets

    def _rows_of(self, where: Where) -> tuple[Bools, Bools]:
        """Return the rows of a slice, and the rows that stand for it before it fails."""
        columns, values = self._columns, self._sample.values
        inside = columns.matches(values, where)
        wider = columns.without(where, VERSION)
        return inside, columns.matches(values, wider) if len(wider) < len(where) else inside

    def _dated(self, conditions: list[Condition], start: int) -> int:
        inside = np.logical_and.reduce([self._meets(each) for each in conditions])
        before = np.logical_and.reduce([self._with_past(each) for each in conditions])
        return self._best_start(inside, before, start)

    def _best_start(self, inside: Bools, before: Bools, start: int) -> int:
        """Return the row from which the slice's labels speak most for its failure."""
        for _ in range(2):
            gain = self._gains(inside, before, start) * (inside & self.others)
            from_here = np.cumsum(gain[self._earliest :][::-1])
            start = max(self._sample.first_of(len(gain) - 1 - int(from_here.argmax())), self._earliest)
        return start

    def _gains(self, inside: Bools, before: Bools, start: int) -> Floats:
        weighed = weigh(self._sample, inside, before, self.others, start, self._alpha)
        return gains(self._sample.missed, weighed.usual, weighed.misses / max(weighed.labels, 1))

    def _described(self, conditions: list[Condition], start: int) -> Where | None:
        """Put conditions in the user's terms. Returns None if a category's name is no longer known."""
        meets, found = [self._meets(each) for each in conditions], []
        inside = np.logical_and.reduce(meets)
        gain = self._gains(inside, np.logical_and.reduce([*map(self._with_past, conditions)]), start)
        for place, (column, low, high) in enumerate(conditions):
            among = self.others & (meets[1 - place] if len(meets) == 2 else True)
            entry: dict[str, Any] = {"column": self._columns.names[column]}
            if low == NULLS:
                entry["values"] = [NULL]
            elif self._table.categorical[column]:
                entry["values"] = self._names(conditions[place], among, start, gain)
            else:
                among[:start] = False
                if low > FIRST:
                    entry["above"] = self._cut(
                        column, low - 1, among & (self._table.bins[column] <= high), -gain
                    )
                if high < LAST:
                    among &= self._sample.values[:, column] > np.float32(entry.get("above", -np.inf))
                    entry["up_to"] = self._cut(column, high, among, gain)
            found.append(entry)
        return None if any(None in each.get("values", ()) for each in found) else found

    def _cut(self, column: int, bin: int, among: Bools, gain: Floats) -> float:
        """Return the roundest number near a bin's upper edge, up to which the labels gain about as much as any."""
        edges, values = self._table.edges[column], self._sample.values[:, column]
        edge = edges[bin - FIRST]
        low, high = edges[edges < edge].max(initial=-np.inf), edges[edges > edge].min()
        near = among & (values > low) & (values <= high)
        levels, which = np.unique(
            np.r_[values[near], edge, low if low > -np.inf else edge], return_inverse=True
        )
        fit = np.cumsum(np.bincount(which, np.r_[gain[near], 0, 0]))
        good = np.flatnonzero(fit >= fit.max() - 1)
        beyond = values[values > levels[good[-1]]]
        return roundest(float(levels[good[0]]), float(beyond.min() if len(beyond) else levels[good[-1]]))

    def _names(self, condition: Condition, among: Bools, start: int, gain: Floats) -> list[str | None]:
        """Return a category, and the others of its column whose misses have risen alike."""
        column, sample = condition.column, self._sample
        bins, recent = self._table.bins[column], among & (np.arange(len(among)) >= start)
        fit = np.bincount(bins[recent], gain[recent], self._table.sizes[column])
        chosen, share = [condition.low], np.bincount(bins[start:], minlength=len(fit)) / (len(bins) - start)
        for bin in np.argsort(-fit, kind="stable")[:_MOST_VALUES].tolist():
            if bin >= FIRST and bin != condition.low and fit[bin] > self._costs[column]:
                inside = among & (bins == bin)
                risen = weigh(sample, inside, inside, self.others, start, self._alpha).evidence
                if risen > self._costs[column] and share[[*chosen, bin]].sum() <= scanning.WIDEST:
                    chosen.append(bin)
        return [self._columns.text(column, sample.values[(bins == bin).argmax(), column]) for bin in chosen]


def roundest(low: float, high: float) -> float:
    """Return the number with the fewest digits that is at least `low` and below `high`, as 32-bit floats.

    >>> roundest(63.2, 66.9), roundest(3, 4), roundest(-0.4, 7), roundest(0.1, 0.1), roundest(1234.5, 1301)
    (65.0, 3.0, 0.0, 0.1, 1300.0)
    """
    size = math.floor(math.log10(max(abs(low), abs(high), 1e-30))) + 1
    for digits in range(-size, 8 - size):
        for parts in 1, 2:
            step = 10.0**-digits / parts
            for near in round((low + high) / 2 / step), math.ceil(low / step), round(low / step):
                if np.float32(low) <= np.float32(number := round(near * step, digits + 1)) < np.float32(high):
                    return number + 0.0
    return float(str(np.float32(low)))
