"""A monitor's models: one for each group and model version. Most monitors have a single one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cpmon.engine.events import KIND, PREDICTION
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.state import Stateful
from cpmon.inputs.layout import Layout
from cpmon.pipeline import routing, tally
from cpmon.pipeline.audit import CELLS
from cpmon.pipeline.model import Model
from cpmon.pipeline.routing import NONE, Routed
from cpmon.pipeline.tape import Tape
from cpmon.pipeline.track import DAY, Track
from cpmon.plugin.recipe import Recipe

IDLE_ROWS, IDLE_DAYS = 10_000, 7
"""A version is left behind once others have made so many predictions since its last, over at least a day if rows
have times, or else after so many days."""
_OUT_OF_USE = 1000

Fed = tuple[Sequence[Floats], Ints, bool]
"""What became of some events: for each alpha an answer to each prediction, for each event a row that starts
with its `Outcome`, and whether any of those may need reporting."""


class Fleet(Stateful):
    """Makes and drops models as rows name them. A call takes effect on all of them or on none."""

    state = ("dropped", "spare_labels")

    def __init__(self, layout: Layout, recipes: Sequence[Recipe | None]) -> None:
        self._layout, self._recipes = layout, recipes
        self._root = root = self._model(NONE, NONE)
        """The model of rows that name none. Until there are such rows, it holds a calibration for the others."""
        self.groups = {NONE: {NONE: root}}
        self.dropped: list[dict[str, float]] = [{} for _ in recipes]
        """For each alpha, the totals of the versions that have been dropped."""
        self.spare_labels = 0
        """How many more labels the ledgers together count as unmatched than really are."""
        self._rows: dict[int, int] = {}
        self._sole: Model | None = None
        self._only = root.tracks[0] if len(recipes) == 1 else None

    def _model(self, group: int, version: int) -> Model:
        pairs = zip(self._recipes, self._layout.config.alpha, strict=True)
        return Model(
            group, version, [Track(self._layout, *pair, keeps_sample=version != NONE) for pair in pairs]
        )

    def models(self) -> Iterator[Model]:
        return (model for versions in self.groups.values() for model in versions.values())

    def shown(self) -> list[Model]:
        """Return the models but those that only hold a calibration, or labels, for others."""
        used = [model for model in self.models() if model.version or model.count("predictions")]
        silent = self.groups.keys() - {model.group for model in used} - {NONE}
        return used + [self.groups[group][NONE] for group in sorted(silent)] or [self._root]

    def tracks(self) -> Iterator[Track]:
        return (track for model in self.models() for track in model.tracks)

    def mend(self) -> None:
        for track in self.tracks():
            track.mend()

    def retired(self, model: Model) -> bool:
        """Whether a version that has taken over from this one has labels enough to be judged in its place."""
        for other in self.groups[model.group].values():
            rows, time = other.last_row - model.last_row, other.last_time - model.last_time
            left = (rows >= IDLE_ROWS and not time < DAY) or (rows > 0 and time >= IDLE_DAYS * DAY)
            if left and (other.judged or not model.judged):
                return True
        return False

    def _has_room(self, group: int) -> bool:
        """Whether a new version can be taken: below the cap, or if one of the others is out of use."""
        named = [model.last_row for model in self.groups.get(group, {}).values() if model.version != NONE]
        return (
            len(named) < self._layout.config.max_versions
            or self._rows.get(group, 0) - min(named) >= _OUT_OF_USE
        )

    def _asleep(self, model: Model) -> bool:
        """Whether labels can pass this model by."""
        if len(self.groups[model.group]) == 1 or model.count("pending"):
            return False
        return (model.version == NONE and not model.count("predictions")) or self.retired(model)

    def calibrate(self, events: Floats) -> Ints:
        """Hand calibration rows to the model that they name, or to all if they name none. Returns their outcomes."""
        outcomes = np.empty(len(events), np.int64)
        for group, version, places in routing.by_model(events):
            if version not in self.groups.get(group, ()):
                self._add(group, version)
            for model in self.models() if group == NONE else self.groups[group].values():
                for track in model.tracks if version in (NONE, model.version) else ():
                    outcomes[places] = track.calibrate(
                        events[places] if len(places) < len(events) else events
                    )[:, 0]
        return outcomes

    def feed(self, events: Floats, clock: float | None, tape: Tape | None) -> Fed:
        # Two short cuts spare single events the routing: for a lone track, and for a lone model that is awake.
        if (track := self._only) and clock is None and tape is None and not self._layout.routed:
            attempt = track.attempt(events)
            return (track.commit(events, attempt),), attempt.fates, attempt.notable > 0
        if self._only:
            self._root.last_row = self._rows[NONE] = self._root.count("predictions")
        if (model := self._sole) and routing.all_of(events, model.version):
            before, attempts = model.count("predictions"), model.attempt(events, clock)
            self._rows[NONE] = rows = model.last_row + model.count("predictions") - before
            answers = model.commit(events, attempts, range(model.last_row + 1, rows + 1), tape)
            return answers, attempts[0].fates, attempts[0].notable > 0

        # A model starts from what its group has at its first event, so the call is cut there.
        parts, done, refused = [], 0, set()
        while newcomers := [each for each in self._newcomers(events[done:]) if each[1:] not in refused]:
            first = done
            for place, group, version in newcomers:
                if self._lacks(group, version, events[first + place, KIND]):
                    parts.append(self._route(events[done : first + place], clock, tape))
                    done = first + place
                    if version != NONE and not self._has_room(group):
                        refused.add((group, version))
                    elif self._add(group, version):
                        break  # the version that was dropped may come back further on
        parts.append(self._route(events[done:], clock, tape))
        levels, outcomes, _ = zip(*parts, strict=True)
        return (
            [np.concatenate(level) for level in zip(*levels, strict=True)],
            np.concatenate(outcomes)[:, None],
            True,
        )

    def _lacks(self, group: int, version: int, kind: float) -> bool:
        return group not in self.groups or (version not in self.groups[group] and kind == PREDICTION)

    def _newcomers(self, events: Floats) -> list[tuple[int, int, int]]:
        """Return the first event and the first prediction of each model that is lacking, in order."""
        return sorted(
            (place, group, version)
            for group, version, places in routing.by_model(events)
            for place in {places.item(0), *places[events[places, KIND] == PREDICTION][:1].tolist()}
            if self._lacks(group, version, events[place, KIND])
        )

    def _route(self, events: Floats, clock: float | None, tape: Tape | None) -> Routed:
        shares = list(routing.share_out(events, self.groups, self._asleep))
        shape = len(self._recipes), CELLS + self._layout.cells
        routed = routing.route(events, shares, shape, self._rows, clock, tape)
        self.spare_labels += routed.spare
        self._sole = None
        if self._layout.config.by is None:
            model, *others = (model for model in self.models() if not self._asleep(model))
            self._sole = model if not others and model.last_row == self._rows.get(NONE, 0) else None
        return routed

    def _add(self, group: int, version: int) -> bool:
        """Make a model that knows the labels that have come, and starts from the latest calibration.

        Returns whether an old version was dropped to make room.
        """
        if self._only:
            self._root.last_row = self._rows[NONE] = self._root.count("predictions")
        self._only = self._sole = None
        versions, model = self.groups.setdefault(group, {}), self._model(group, version)
        model.last_row = self._rows.get(group, 0)
        labels = (
            max(reversed(versions.values()), key=_recency, default=self._root).tracks[0].ledger.known_labels()
        )
        self.spare_labels += len(labels)
        for level, track in enumerate(model.tracks):
            track.commit(labels, track.attempt(labels))
            elders = (each.tracks[level] for each in (*reversed(versions.values()), self._root))
            if elder := next((each for each in elders if len(each.sample) and not each.warming), None):
                track.start_from(elder.sample)

        # A version that makes no predictions has no clock of its own to expire them by.
        now = max(versions.values(), key=_recency, default=model).last_time
        for track in (track for each in versions.values() for track in each.tracks):
            track.ledger.expire(now)
        named = [each for each in versions.values() if each.version != NONE]
        if full := version != NONE and len(named) >= self._layout.config.max_versions:
            oldest = min(
                named, key=lambda each: (each.count("pending") > 0 or not self.retired(each), each.last_row)
            )
            for totals, track in zip(self.dropped, versions.pop(oldest.version).tracks, strict=True):
                totals.update(Counter(totals) + tally.closing(track))
        versions[version] = model
        return full

    def export(self) -> dict[str, Any]:
        models = [[model.group, model.version, model.export()] for model in self.models()]
        return super().export() | {"models": models, "rows": list(self._rows.items())}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._rows = dict(saved["rows"])
        for group, version, state in saved["models"]:
            if (group, version) != (NONE, NONE):
                self._only, self.groups.setdefault(group, {})[version] = None, self._model(group, version)
            self.groups[group][version].restore(state)


def _recency(model: Model) -> int:
    return model.last_row
