"""Routes events to tracks: one for each group, model version and alpha. Most monitors have a single track."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from cpmon import tally
from cpmon.engine.events import (
    FAULT,
    GROUP,
    KEY,
    KIND,
    LONE_LABEL,
    OWN_LABEL,
    PREDICTION,
    TIME,
    VERSION,
    Outcome,
)
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.state import Stateful
from cpmon.logs.layout import Layout
from cpmon.recipe import Recipe
from cpmon.regime import history
from cpmon.regime.audit import CELLS, NO_SETS
from cpmon.tape import Tape
from cpmon.track import DAY, Attempt, Track

NONE = 0
"""The code of the group or version of a row that names none."""
IDLE_ROWS = 10_000
"""A version retires when others have made this many predictions since its last, over a day if rows have times."""

# Where versions disagree on a label, it takes the first of these fates that any of them gave it.
_PRECEDENCE = np.ones(Outcome.BAD_FIELD + 1, np.int64)
_PRECEDENCE[[Outcome.JOINED, Outcome.UNKNOWN_CLASS]], _PRECEDENCE[Outcome.WAITING] = 0, 2


Fed = tuple[Sequence[Floats], Ints, bool]
"""For each alpha an answer to each prediction; a row for each event that starts with its `Outcome`; and whether any may need reporting."""


class Model(Stateful):
    """One version of one group's model: a track for each alpha."""

    state = ("tracks", "last_row", "last_time")

    def __init__(self, tracks: list[Track]) -> None:
        self.tracks = tracks
        self.last_row, self.last_time = 0, np.nan
        """How many predictions the group had made after this version's last, and that one's time."""


class Fleet(Stateful):
    """The tracks of one monitor. A call takes effect on all of them or on none."""

    state = ("rows", "retired", "unmatched")

    def __init__(self, layout: Layout, recipes: Sequence[Recipe | None]) -> None:
        self._layout, self._recipes = layout, recipes
        alphas = layout.config.alpha
        self._narrowest_first = sorted(range(len(alphas)), key=lambda level: -alphas[level])
        self.groups: dict[int, dict[int, Model]] = {NONE: {NONE: self._model(versioned=False)}}
        self.rows: dict[str, int] = {}
        """How many predictions each group has made, once there are several tracks."""
        self.retired: list[dict[str, float]] = [{} for _ in alphas]
        """For each alpha, the totals of the versions that have been dropped."""
        self.unmatched = 0
        """How many fewer labels found no prediction than the ledgers together count."""
        self.only = self.groups[NONE][NONE].tracks[0] if len(alphas) == 1 else None
        """The one track, while no row has named a group or a version."""
        self._tape: Tape | None = None
        self._clock: float | None = None

    def _model(self, versioned: bool) -> Model:
        pairs = zip(self._recipes, self._layout.config.alpha, strict=True)
        model = Model([Track(self._layout, recipe, alpha) for recipe, alpha in pairs])
        for track in model.tracks:
            track.keeps_sample = versioned
        return model

    def models(self) -> Iterator[tuple[int, int, Model]]:
        for group, versions in self.groups.items():
            for version, model in versions.items():
                yield group, version, model

    def tracks(self) -> Iterator[Track]:
        return (track for _, _, model in self.models() for track in model.tracks)

    def mend(self) -> None:
        for track in self.tracks():
            track.mend()

    def idle(self, group: int, model: Model) -> bool:
        """Whether other versions have taken over from this one."""
        latest = max(self.groups[group].values(), key=_recency)
        return latest.last_row - model.last_row >= IDLE_ROWS and not latest.last_time - model.last_time < DAY

    def calibrate(self, events: Floats) -> Ints:
        """Hand calibration rows to the model that they name, or to all if they name none. Returns their outcomes."""
        outcomes = np.empty(len(events), np.int64)
        for group, version, places in _by_model(events):
            if version not in self.groups.get(group, ()):
                self._add(group, version)
            scope = self.groups.values() if group == NONE else [self.groups[group]]
            for model in (
                each for versions in scope for code, each in versions.items() if version in (NONE, code)
            ):
                for track in model.tracks:
                    outcomes[places] = track.calibrate(events[places])[:, 0]
        return outcomes

    def feed(self, events: Floats, clock: float | None, tape: Tape | None) -> Fed:
        self._clock, self._tape = clock, tape
        if (track := self.only) and clock is None and tape is None and not self._layout.routed:
            attempt = track.attempt(events)
            return (track.commit(events, attempt),), attempt[0], attempt[1] > 0

        # A model starts from what its group has at its first event, so the call is cut there.
        parts = []
        while True:
            done = -1
            for start, group, version in self._newcomers(events):
                parts.append(self._route(events[max(done, 0) : start]))
                self._add(group, version)
                done = start
            if done < 0:
                break
            events = events[done:]
        answers, outcomes = zip(*parts, self._route(events), strict=True)
        return (
            [np.concatenate(level) for level in zip(*answers, strict=True)],
            np.concatenate(outcomes)[:, None],
            True,
        )

    def _newcomers(self, events: Floats) -> Iterator[tuple[int, int, int]]:
        """Yield the first prediction of each model that has no tracks by then, and the first event of a new group."""
        firsts = []
        for group, version, places in _by_model(events):
            predictions = places[events[places, KIND] == PREDICTION]
            firsts += [(place, group, version) for place in {*places[:1].tolist(), *predictions[:1].tolist()}]
        for place, group, version in sorted(firsts):
            versions = self.groups.get(group)
            if versions is None or (version not in versions and events[place, KIND] == PREDICTION):
                full = len(versions or ()) >= self._layout.config.max_versions
                yield place, group, version
                if full:
                    # The version that was dropped to make room may come back further on.
                    return

    def _add(self, group: int, version: int) -> Model:
        """Make a model's tracks. They know the labels that have come, and start from the latest calibration."""
        root = self.groups[NONE][NONE]
        if self.only:
            root.last_row = self.rows[str(NONE)] = self.only.ledger.count("predictions")
            self.only = None
        versions = self.groups.setdefault(group, {})
        model = self._model(versioned=version != NONE)
        model.last_row = self.rows.get(str(group), 0)
        labels = max(versions.values(), key=_recency, default=root).tracks[0].ledger.known_labels()
        self.unmatched += len(labels)
        for level, track in enumerate(model.tracks):
            track.commit(labels, track.attempt(labels))
            elders = (each.tracks[level] for each in (*reversed(versions.values()), root))
            if elder := next((each for each in elders if len(each.sample) and not each.warming), None):
                track.start_from(elder.sample)

        if len(versions.keys() - {NONE}) >= self._layout.config.max_versions and version != NONE:
            oldest = min(versions.keys() - {NONE}, key=lambda code: (_recency(versions[code]), code))
            for totals, track in zip(self.retired, versions.pop(oldest).tracks, strict=True):
                totals.update(Counter(totals) + tally.closing(track))
        versions[version] = model
        return model

    def _route(self, events: Floats) -> tuple[list[Floats], Ints]:
        shares = list(self._shares(events))
        attempts: list[tuple[Track, Attempt]] = []
        try:
            for _, model, _, part, _ in shares:
                for track in model.tracks:
                    if self._clock is not None:
                        track.ledger.books["clock"] = self._clock
                    attempts.append((track, track.attempt(part)))
        except BaseException:
            for track, attempt in attempts:
                track.undo(attempt[2])
            raise

        levels, predictions = len(self._recipes), events[:, KIND] == PREDICTION
        outcomes, ranks = np.full(len(events), int(Outcome.SKIPPED)), np.full(len(events), 3)
        waits = np.zeros(len(events), np.int64)
        for (_, _, places, _, copied), (_, attempt) in zip(shares, attempts[::levels], strict=True):
            fates = attempt[0][:, 0]
            rank = _PRECEDENCE[np.minimum(fates, Outcome.BAD_FIELD)]
            better = ~copied & (rank < ranks[places])
            outcomes[places[better]], ranks[places[better]] = fates[better], rank[better]
            waits[places] += fates == Outcome.WAITING
        self.unmatched += int(waits.sum() - np.count_nonzero(outcomes == Outcome.WAITING))

        answers = [
            np.full((int(predictions.sum()), CELLS + self._layout.cells), np.nan) for _ in range(levels)
        ]
        fresh, answer_of = outcomes == Outcome.ISSUED, np.cumsum(predictions) - 1
        numbers = self._numbers(events, fresh)
        for index, (group, model, places, part, _) in enumerate(shares):
            own, issued = places[predictions[places]], places[fresh[places]]
            renumber = _renumbering(model, numbers[issued])
            inner = NO_SETS
            for level in self._narrowest_first:
                track, attempt = attempts[index * levels + level]
                track.audit.renumber = renumber
                cued = self._tape.play(len(issued), answers[0].shape[1]) if self._tape else NO_SETS
                found = track.commit(part, attempt, cued if len(cued) else inner, exact=len(cued) > 0)
                answers[level][answer_of[own]], inner = found, found[fresh[own]]
                track.audit.renumber = int
                history.place(track.audit.history, track.audit.sheet, numbers[issued])
                if self._tape:
                    self._tape.record(inner)
            if len(issued):
                model.last_row, model.last_time = int(numbers[issued[-1]]), float(events[issued[-1], TIME])
                self.rows[str(group)] = max(self.rows.get(str(group), 0), model.last_row)
        return answers, outcomes

    def _shares(self, events: Floats) -> Iterator[tuple[int, Model, Ints, Floats, Any]]:
        """Yield each model that has a part in the events, with their places, the events, and which are copies.

        A label reaches every version of its group, and every group if it names none.
        """
        kind, version = events[:, KIND], codes(events[:, VERSION])
        spreads = (kind == LONE_LABEL) | (
            (kind == OWN_LABEL) & ~np.isnan(events[:, KEY]) & (events[:, FAULT] == 0)
        )
        by_group = dict(split(codes(events[:, GROUP])))
        everywhere = by_group.get(NONE, np.zeros(0, np.int64))
        everywhere = everywhere[kind[everywhere] == LONE_LABEL]
        for group in self.groups if len(everywhere) else by_group:
            members = by_group.get(group, everywhere)
            members = np.union1d(members, everywhere) if group != NONE and len(everywhere) else members
            versions = self.groups[group]
            for code, model in versions.items():
                own = (version[members] == code) & (kind[members] != LONE_LABEL)
                asleep = len(versions) > 1 and not own.any() and self._asleep(group, model)
                if not asleep and len(places := members[own | spreads[members]]):
                    part = events[places]
                    copied = (version[places] != code) & (part[:, KIND] == OWN_LABEL)
                    part[copied, KIND] = LONE_LABEL
                    yield group, model, places, part, copied

    def _asleep(self, group: int, model: Model) -> bool:
        return not model.tracks[0].ledger.count("pending") and self.idle(group, model)

    def _numbers(self, events: Floats, fresh: Any) -> Ints:
        """Return how many predictions each event's group has made up to and with it."""
        numbers = np.zeros(len(events), np.int64)
        for group, places in split(codes(events[:, GROUP])):
            before = self.only.ledger.books[1]["predictions"] if self.only else self.rows.get(str(group), 0)
            numbers[places] = before + np.cumsum(fresh[places])
        return numbers

    def export(self) -> dict[str, Any]:
        return super().export() | {
            "models": [[group, version, model.export()] for group, version, model in self.models()]
        }

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        for group, version, state in saved["models"]:
            if (group, version) != (NONE, NONE):
                self.only, self.groups.setdefault(group, {})[version] = None, self._model(version != NONE)
            self.groups[group][version].restore(state)


def _recency(model: Model) -> int:
    return model.last_row


def codes(field: Floats) -> Ints:
    """Return the groups or versions that a field holds."""
    return np.fmax(field, NONE).astype(np.int64)


def split(values: Ints) -> list[tuple[int, Ints]]:
    """Return each value with its places, in order."""
    if not len(values) or (values == values[0]).all():
        return [(int(values[0]), np.arange(len(values)))] if len(values) else []
    order = np.argsort(values, kind="stable")
    found, starts = np.unique(values[order], return_index=True)
    return list(zip(found.tolist(), np.split(order, starts[1:]), strict=True))


def _by_model(events: Floats) -> list[tuple[int, int, Ints]]:
    pairs = split(codes(events[:, GROUP]) << 32 | codes(events[:, VERSION]))
    return [(code >> 32, code & 0xFFFFFFFF, places) for code, places in pairs]


def _renumbering(model: Model, numbers: Ints) -> Callable[[int], int]:
    """Return what turns a count of one version's predictions into its group's count, during one call."""
    before, last = int(model.tracks[0].ledger.books[1]["predictions"]), model.last_row
    return lambda count: int(numbers[count - before - 1]) if before < count <= before + len(numbers) else last
