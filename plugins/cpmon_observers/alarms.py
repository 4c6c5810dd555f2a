"""The observer that raises coverage alarms, opens their incidents, and gives each watched method its verdict."""

from typing import Any

import numpy as np

from cpmon.plugin import (
    EXPECTED_MISSES,
    Assessment,
    Calibration,
    Issued,
    Observer,
    Review,
    Setup,
    hookimpl,
)
from cpmon_observers import release
from cpmon_observers.cases import Cases
from cpmon_observers.counting import ALL
from cpmon_observers.episodes import Episode, Episodes
from cpmon_observers.series import Timelines
from cpmon_observers.standing import standing_of
from cpmon_observers.timeline import RARE, TRACKS


class Alarms(Observer):
    """Raises an alarm on strong evidence that a watched method covers less than its target. It always runs."""

    name = "alarms"
    every_alpha = True
    state = {"timelines": "timelines", "episodes": "episodes", "cases": "cases"}

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.timelines = Timelines(setup.alpha, setup.classify, setup.monitor.config.by is not None)
        self.episodes = Episodes(self.timelines)
        self.cases = Cases(setup, self.timelines, self.episodes)

    def restore(self, saved: dict[str, Any]) -> None:
        if "release" in saved:
            release.take_over(saved["release"], self.timelines, self.episodes)
        else:
            super().restore(saved)

    @hookimpl
    def restart(self, part: int, calibration: Calibration) -> None:
        self.timelines.restart(part, calibration, len(self.setup.classes))

    @hookimpl
    def forget(self, part: int) -> None:
        self.episodes.hand_over(self.timelines.own(part))
        self.timelines.forget(part)

    @hookimpl
    def observe(self, issued: Issued) -> None:
        events, done = self.timelines.events(issued), 0
        while (done := self.timelines.count(events, done)) < len(events.part):
            self._look(self.timelines.take_due(), float(events.time[done]))

    @hookimpl
    def review(self, facts: Review) -> None:
        self.timelines.take_due()
        changed = np.flatnonzero(self.timelines.series["changed"]).tolist()
        self._look(self.timelines.narrowest_first(changed), np.nan, facts.retired)
        self.cases.review(facts)

    def _look(self, numbers: list[int], time: float, retired: frozenset[int] | None = None) -> None:
        """Judge these series. A review, which knows the `retired` parts, also revises every open episode."""
        timelines, episodes, flipped = self.timelines, self.episodes, list[Episode]()
        for number in numbers:
            tracks = int(timelines.series["changed"][number])
            # Late labels may show a failure and its end at once.
            while tracks := timelines.look(number, tracks):
                flipped += [episodes.flip(number, track) for track in range(TRACKS) if tracks >> track & 1]
        if not (flipped or episodes.open):
            return
        found = episodes.at(None if retired is not None else {timelines.home(number) for number in numbers})
        for episode in found:
            if retired is not None:
                episodes.revise(episode)
                episodes.end_group(episode)
            episodes.end_versions(episode, retired or frozenset())
        self.cases.settle([*flipped, *found], time)

    @hookimpl
    def assess(self, part: int | None) -> Assessment:
        number, failing = ALL if part is None else self.timelines.own(part), self.episodes.failing(part)
        standings = [standing_of(self.timelines, number, track) for track in range(RARE)]
        # If even the sets that are made for the rare class lose it, so do all others.
        for track in range(RARE) if RARE in failing else failing:
            standings[track] = standings[track]._replace(verdict="failing")
        judged = max(each.labels for each in standings) * self.setup.alpha >= EXPECTED_MISSES
        listed = [self.cases.findings.as_alarm(each, part is None) for each in self.episodes.of(part)]
        return Assessment(standings, judged, listed, self.timelines.has_ended(number))
