"""A timeline for all traffic, one for each group and one for each version."""

import numpy as np

from cpmon.plugin import (
    BASELINE,
    ISSUED_AT,
    Array,
    Calibration,
    Issued,
    Ragged,
    Stateful,
    grown,
    negligible_miss_rate,
)
from cpmon_observers import evidence
from cpmon_observers.counting import (
    ALL,
    HEAD,
    NONE,
    PART,
    SERIES,
    SOONEST,
    Events,
    Tables,
    count_events,
    schedule,
    tolerated_of,
)
from cpmon_observers.evidence import Line, tolerated_miss_rate
from cpmon_observers.timeline import (
    BUCKET,
    RECALIBRATED,
    coarsen,
    locate,
    of_calibration,
)

_BUCKETS, _FEWER_BUCKETS = 512, 192
"""How long the timeline of all traffic may be, and how long the others."""


class Timelines(Stateful):
    """The *series* of one alpha, by number. Without groups, that of all traffic is the only group's."""

    state = {name: name for name in ("head", "series", "parts", "due", "buckets", "names", "groups", "free")}

    def __init__(self, alpha: float, classify: bool, grouped: bool) -> None:
        self._alpha, self._classify = alpha, classify
        self.head, self.due = np.array([(0, NONE, np.nan, grouped, 0)], HEAD), np.zeros(0, np.int64)
        self.series, self.parts, self.buckets = np.zeros(0, SERIES), np.zeros(0, PART), Ragged(BUCKET)
        self.names: list[str | None] = []
        """The group or the version of each series."""
        self.groups: dict[str, int] = {}
        self.free: list[int] = []
        least = negligible_miss_rate(alpha)
        # The rare class's window is taken to be as noisy as a short one.
        self._rates = np.array([np.nan, np.nan, least, tolerated_miss_rate(alpha, round(3 / alpha)), least])
        self._last_calibration: tuple[float, Array, float] | None = None
        self._add(NONE, None, False)

    def of(self, number: int) -> Array:
        return self.buckets.of(number)[: self.series["length"][number]]

    def line(self, number: int) -> Line:
        home = self.home(number)
        lender, tracks = self.of(home), self.series["tracks"][home]
        if home != number and tracks["alarm"].any():
            # A failure of the group, which may be another version's, says nothing of how dependent rows are.
            lender = lender[: 1 + min(evidence.place_of(lender, x["since"]) for x in tracks if x["alarm"])]
        return Line(self.of(number), lender, home != number, self._alpha, self._rates)

    def home(self, number: int) -> int:
        """Return a version's group, and any other series itself."""
        return int(self.series["parent"][number]) if self.series["is_version"][number] else number

    def own(self, part: int) -> int:
        """Return the narrowest series that a part's rows count in."""
        return next(int(each) for each in self.parts["series"][part, ::-1] if each != NONE)

    def parts_at(self, home: int) -> list[int] | None:
        """Return the parts of a group, or None for all."""
        return None if home == ALL else np.flatnonzero(self.parts["series"][:, 1] == home).tolist()

    def live_parts(self) -> list[int]:
        return np.flatnonzero(self.parts["series"].any(axis=1)).tolist()

    def has_ended(self, number: int) -> bool:
        return bool(0 < self.series["ended"][number] == self.series["position"][number])

    def excuse_versions(self, home: int, track: int) -> None:
        """A group's failure is over, so late labels of that time raise no new alarm on one of its versions."""
        state, series = self.series["tracks"][home, track], self.series
        first, last = (
            self.of(home)[evidence.place_of(self.of(home), state[name])] for name in ("since", "until")
        )
        quiet = (
            (series["parent"] == home)
            & (series["is_version"] > 0)
            & (series["tracks"]["alarm"][:, track] == 0)
        )
        for number in np.flatnonzero(quiet).tolist():
            buckets = self.of(number)
            start = locate(buckets, first["first"], first["position"], False)
            stop = locate(buckets, last["last"], last["last_position"], False) + 1
            if stop and series["position"][number] > first["position"]:
                buckets["flags"][max(start, 0) : stop] |= 1 << track
                series["tracks"]["evidence"][number, track] = 0

    def tolerated(self, part: int, track: int) -> float:
        return float(self._rates[track] if track > BASELINE else tolerated_of(self.parts[part], self._alpha))

    def restart(self, part: int, calibration: Calibration, classes: int) -> None:
        self.parts = grown(self.parts, part + 1)
        record, rows = self.parts[part], calibration.rows
        if not record["series"].any():
            self._enrol(part, calibration.group, calibration.version)
        if rows is None:
            return
        signature = float(np.nansum(rows.label * (1 + rows.outputs[:, -1])) + len(rows))
        shared = self._last_calibration is not None and self._last_calibration[0] == signature
        if not shared:
            self._last_calibration = signature, *self._measure(calibration)
        _, reference, dispersion = self._last_calibration  # type: ignore[misc]
        size = min(calibration.effective_size, round(len(rows) / dispersion))
        record["tolerated"] = tolerated_miss_rate(self._alpha, max(size, int(np.ceil(1 / self._alpha))))
        record["rare"] = np.mean(rows.label == 1) < 0.5 if calibration.per == "class" and classes == 2 else -1

        home = self.home(self.own(part))
        # A version that starts from the calibration of the one before has the same luck.
        renewed = self.parts["calibration"][self.series["part"][home]] != signature
        known = np.count_nonzero(self.parts["calibration"] == signature)
        record["calibration"] = signature
        for number in (each for each in record["series"].tolist() if each != NONE):
            if len(buckets := self.of(number)):
                buckets["flags"][-1] |= RECALIBRATED * renewed
            elif number == ALL or (number == home and not known):
                self.reserve(number, len(reference) + 1)
                self.buckets.of(number)[: len(reference)] = reference
                self.series["length"][number] = len(reference)

    def _measure(self, calibration: Calibration) -> tuple[Array, float]:
        """Return dated calibration rows as buckets, and the dispersion of their misses."""
        assert calibration.rows is not None
        times, buckets = calibration.rows.columns[:, ISSUED_AT], np.zeros(_FEWER_BUCKETS // 2, BUCKET)
        if calibration.missed is None or np.isnan(times).any():
            return buckets[:0], 1.0
        order = np.argsort(times, kind="stable")
        buckets = buckets[: of_calibration(times[order], calibration.missed[order], buckets)]
        line = Line(buckets, buckets, False, self._alpha, self._rates)
        return buckets, evidence.dispersion_of(line)

    def _enrol(self, part: int, group: str | None, version: str | None) -> None:
        home = ALL
        if (
            self.head["grouped"][0]
            and (home := self.groups.get(key := f"={group}" * (group is not None), 0)) == 0
        ):
            home = self.groups[key] = self._add(ALL, group, False)
        own = NONE if version is None else self._add(home, version, True)
        self.parts[part] = (ALL, home or NONE, own), 0, 0, -1, np.nan, np.nan

    def _add(self, parent: int, name: str | None, is_version: bool) -> int:
        number = self.free.pop() if self.free else len(self.names)
        self.names[number : number + 1] = [name]
        self.series, self.due = grown(self.series, number + 1), grown(self.due, number + 1)
        self.series[number] = 0
        record = self.series[number]
        record["parent"], record["is_version"], record["pause"] = parent, is_version, SOONEST
        self.reserve(number, 2)
        return number

    def forget(self, part: int) -> None:
        """Its group keeps the evidence of a version that is dropped."""
        if self.series["is_version"][own := self.own(part)]:
            self.series[own]["length"] = self.series[own]["changed"] = 0
            self.free.append(own)
        self.parts[part] = 0

    def reserve(self, number: int, length: int) -> None:
        self.buckets.reserve(np.array([number]), np.array([length]), _FEWER_BUCKETS if number else _BUCKETS)

    def events(self, issued: Issued) -> Events:
        block = issued.block
        # Copies are contiguous whatever their length, so the kernel is compiled once.
        where = issued.part.copy(), issued.made_at.copy(), issued.time.copy()
        labels = issued.weight > 0, issued.sampled.copy(), block.label
        return Events(
            *where, *labels, block.columns, issued.size, issued.missed, issued.evidence, float(issued.clock)
        )

    def count(self, events: Events, first: int) -> int:
        """Count events from `first` on. Returns where it stopped: at their end, or since some series are due."""
        head = self.head[0]
        while True:
            tables = Tables(
                self.head, self.series, self.parts, self.due, self.buckets.values, self.buckets.spans
            )
            first = count_events(tables, events, first, self._alpha, self._classify)
            if (full := int(head["full"])) == NONE:
                return first
            length, head["full"] = len(self.of(full)), NONE
            if length < (_FEWER_BUCKETS if full else _BUCKETS):
                self.reserve(full, length + 1)
            else:
                self.series["length"][full] = coarsen(self.of(full))

    def take_due(self) -> list[int]:
        """Return the series that are due for a look, the narrowest first."""
        due, self.head["due"] = self.due[: self.head["due"][0]].tolist(), 0
        self.series["due"][due] = 0
        return self.narrowest_first(due)

    def narrowest_first(self, numbers: list[int]) -> list[int]:
        return sorted(numbers, key=lambda number: (not self.series["is_version"][number], number == ALL))

    def look(self, number: int, tracks: int) -> int:
        """Weigh the evidence on these tracks of a series. Returns a bit for each whose alarm has risen or cleared."""
        record = self.series[number]
        # All groups together get the stakes of one series, and all their versions half as much.
        weight = (0.5 if record["is_version"] else 1.0) / (max(len(self.groups), 1) if number else 1)
        flipped = evidence.look(record["tracks"], self.line(number), tracks, weight)
        schedule(record, flipped, self.head["time"][0])
        return flipped
