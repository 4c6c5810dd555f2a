"""An *episode* is a time in which one track had an alarm in a group, or in any of the group's versions.

All groups together have episodes too. Where the rest of the traffic is healthy, an episode is narrowed to the
versions, or the groups, that explain it.
"""

import math
from itertools import chain
from typing import Any, TypedDict

import numpy as np

from cpmon.plugin import EXPECTED_MISSES, LISTED, Stateful
from cpmon_observers import evidence
from cpmon_observers.counting import ALL
from cpmon_observers.evidence import Span, place_of, with_odds
from cpmon_observers.series import Timelines
from cpmon_observers.silences import GONE_DAYS
from cpmon_observers.timeline import DAY, TRACKS, locate

_IDLE_ROWS = 200
"""A version serves no more once others have made so many predictions, and three times as many as ever before."""
_REST_ODDS = 1.3
"""The rest is healthy if, but for luck, its odds of a miss are within this multiple of the tolerated ones."""


class Episode(TypedDict):
    home: int
    track: int
    members: list[int]
    """The series whose alarms are up: the home, and its versions."""
    suspects: list[int]
    """The home's versions, or groups, that have had an alarm since it began, and their `names`."""
    names: list[str | None]
    narrowed: bool
    """Whether the suspects explain it."""
    rest_holds: bool
    """Whether that is because other rows of the same time are healthy."""
    wide: bool
    """Whether the home itself has had an alarm."""
    since: float
    since_row: int
    row: int
    cleared: int | None
    span: list[float]
    """What its labels show, as a `Span`."""
    kind: str | None
    incident: int | None
    """The incident that it holds, or held last. It is None until the episode has been considered, and 0 for none."""


class Episodes(Stateful):
    state = {"open": "open", "past": "past"}

    def __init__(self, timelines: Timelines) -> None:
        self._timelines = timelines
        self.open: dict[str, Episode] = {}
        self.past: dict[str, list[Episode]] = {}
        """Those that are over, by their home."""

    def get(self, home: int, track: int) -> Episode | None:
        return self.open.get(f"{home}/{track}")

    def at(self, homes: set[int] | None) -> list[Episode]:
        """Return the open episodes of these homes, or of all."""
        if homes is None:
            return list(self.open.values())
        return [each for home in sorted(homes) for track in range(TRACKS) if (each := self.get(home, track))]

    def all(self) -> list[Episode]:
        return [*chain(*self.past.values()), *self.open.values()]

    def pools(self, home: int) -> bool:
        """Whether this is the series of several groups."""
        return home == ALL and bool(self._timelines.head["grouped"][0])

    def are_all(self, homes: list[int]) -> bool:
        """Whether these are all the groups that have made predictions, and more than one."""
        others = self._timelines.series[1:]
        return len({*homes}) >= max(int(np.count_nonzero(others["position"] * (1 - others["is_version"]))), 2)

    def begin(self, home: int, track: int, row: int) -> Episode:
        episode: Any = {"home": home, "track": track, "row": row, "since": math.nan, "since_row": row}
        episode |= {name: [] for name in ("members", "suspects", "names", "span")}
        episode |= dict.fromkeys(("narrowed", "rest_holds", "wide"), False)
        self.open[f"{home}/{track}"] = episode | dict.fromkeys(("cleared", "kind", "incident"))
        return self.open[f"{home}/{track}"]

    def end(self, episode: Episode, row: int) -> None:
        episode["cleared"], key = row, str(episode["home"])
        self.past[key] = [*self.past.get(key, [])[1 - LISTED :], self.open.pop(f"{key}/{episode['track']}")]

    def flip(self, number: int, track: int) -> Episode:
        """Take note that the alarm of a series has risen or cleared."""
        timelines, home = self._timelines, self._timelines.home(number)
        row = int(timelines.series["position"][home])
        if not (episode := self.get(home, track)):
            others = [
                each["home"] for each in self.open.values() if self.pools(home) and each["track"] == track
            ]
            episode = self.begin(home, track, row)
            for other in others:
                self._suspect(episode, other)
        if timelines.series["tracks"]["alarm"][number, track]:
            episode["members"].append(number)
            episode["wide"] |= number == home
            if number != ALL and (above := self.get(int(timelines.series["parent"][number]), track)):
                self._suspect(above, number)
            self.revise(episode)
            return episode
        self.revise(episode)
        episode["members"].remove(number)
        if number == home and not self.pools(home):
            timelines.excuse_versions(home, track)
        if not episode["members"]:
            self.end(episode, row)
        return episode

    def _suspect(self, episode: Episode, number: int) -> None:
        if number not in episode["suspects"]:
            episode["suspects"].append(number)
            episode["names"].append(self._timelines.names[number])

    def revise(self, episode: Episode) -> None:
        """Revise where an episode is, when it began, and what its labels show."""
        timelines, track, home = self._timelines, episode["track"], episode["home"]
        members, suspects = episode["members"], episode["suspects"]
        widest = home if episode["wide"] or not suspects else suspects[0]
        if suspects and widest in members and len(suspects) == len(episode["names"]):
            self._narrow(episode, widest)
        leader = suspects[0] if suspects and episode["narrowed"] and not self.pools(home) else widest
        # A version that has taken over a failure does not begin it anew.
        if leader in members:
            episode["since"], episode["since_row"] = timelines.series["tracks"]["since"][leader, track].item()
        if leader in members or not (episode["span"] and episode["narrowed"]):
            episode["span"] = list(self._failure(leader if leader in members else members[0], track))

    def _failure(self, number: int, track: int) -> Span:
        line, state = self._timelines.line(number), self._timelines.series["tracks"][number, track]
        start, last = place_of(line.buckets, state["since"]), place_of(line.buckets, state["until"])
        return evidence.span(line, track, start, last + 1)

    def _during(self, number: int, track: int, since: Any, end: Any) -> Span:
        line = self._timelines.line(number)
        start = max(place_of(line.buckets, since), int(np.count_nonzero(line.buckets["position"] < 0)))
        stop = locate(line.buckets, end["last"], end["last_position"], False) + 1
        return evidence.span(line, track, start, stop)

    def _narrow(self, episode: Episode, widest: int) -> None:
        """The suspects explain an episode if the home's other labels are healthy, or if it came with a new version."""
        timelines, home, track = self._timelines, episode["home"], episode["track"]
        state, buckets = timelines.series["tracks"][widest, track], timelines.of(widest)
        since, end = state["since"], buckets[place_of(buckets, state["until"])]
        whole = self._during(home, track, since, end)
        # Without times, the positions of different groups cannot be compared.
        apart = self.pools(home) and math.isnan(since["time"])
        spans = [
            self._failure(x, track) if apart else self._during(x, track, since, end)
            for x in episode["suspects"]
        ]
        labels = whole.labels - sum(each.labels for each in spans)
        misses = whole.misses - sum(each.misses for each in spans)
        expected = labels * timelines.line(home).alpha
        if expected >= EXPECTED_MISSES and labels >= whole.labels / 20:
            allowed = labels * with_odds(whole.tolerated, _REST_ODDS) + math.sqrt(expected)
            theirs = (whole.misses - misses) / max(whole.labels - labels, 1)
            holds = misses <= min(allowed, labels * (2 * whole.tolerated + theirs) / 3)
            episode["narrowed"] = episode["rest_holds"] = bool(holds)
        elif self.pools(home):
            episode["narrowed"] = labels < whole.labels / 20 and not self.are_all(episode["suspects"])
        else:
            born = int(timelines.of(episode["suspects"][0])["position"][0])
            near = abs(since["position"] - born) <= max((end["last_position"] - born) / 10, 32)
            newer = all(timelines.of(each)["position"][0] >= born for each in episode["suspects"])
            episode["narrowed"], episode["rest_holds"] = bool(born and near and newer), False

    def is_idle(self, version: int) -> bool:
        series = self._timelines.series
        idle = series["position"][self._timelines.home(version)] - series["position"][version]
        return bool(idle > max(3 * series["longest_gap"][version], _IDLE_ROWS))

    def end_group(self, episode: Episode) -> None:
        """Clear the alarms of a group that has long made no prediction, while others have."""
        timelines, home, track = self._timelines, episode["home"], episode["track"]
        absence = timelines.of(ALL)["last"][-1] - timelines.of(home)["last"][-1]
        if absence > max(GONE_DAYS * DAY, 3 * timelines.series["longest_pause"][home]):
            for number in list(episode["members"]):
                series = timelines.series[number]
                evidence.end_failure(series["tracks"][track], timelines.of(number), track, series["length"])
                self.flip(number, track)

    def end_versions(self, episode: Episode, retired: frozenset[int]) -> None:
        """Clear the alarms of versions that serve no more, once others have shown health or taken them over."""
        timelines, home, track = self._timelines, episode["home"], episode["track"]
        for number in [each for each in episode["members"] if each != home]:
            series, line = timelines.series[number], timelines.line(home)
            told = int(series["part"]) in retired
            if not told and not self.is_idle(number):
                continue
            last = timelines.of(number)[-1]
            after = locate(line.buckets, last["last"], last["last_position"], False) + 1
            taken_over = home in episode["members"] or (told and episode["rest_holds"])
            if taken_over or evidence.holds_from(line, track, after):
                evidence.end_failure(series["tracks"][track], timelines.of(number), track, series["length"])
                series["ended"] = series["position"]
                self.flip(number, track)

    def hand_over(self, number: int) -> None:
        """Let a group take over the alarms of a version that is about to be forgotten."""
        tracks, home = self._timelines.series["tracks"], self._timelines.home(number)
        for episode in self.at({home} - {number}):
            if number in episode["members"]:
                episode["members"].remove(number)
                if home not in episode["members"]:
                    tracks[home, episode["track"]] = tracks[number, episode["track"]]
                    episode["members"].append(home)
                    episode["wide"] = True
            episode["suspects"] = [each for each in episode["suspects"] if each != number]

    def concerns(self, episode: Episode, part: int) -> bool:
        """Whether an episode is about a part. The version that serves now inherits one until it has labels."""
        timelines = self._timelines
        own = timelines.own(part)
        home = timelines.home(own)
        if self.pools(episode["home"]):
            if not episode["narrowed"] or home not in episode["suspects"]:
                return not episode["narrowed"]
            return not any(self.get(each, episode["track"]) for each in episode["suspects"])
        if home != episode["home"]:
            return False
        if not episode["narrowed"]:
            cleared, buckets = episode["cleared"], timelines.of(own)
            born = cleared is None or (len(buckets) and buckets["position"][0] < cleared)
            return bool(born and timelines.series["position"][own] > episode["since_row"])
        if own != home and timelines.names[own] in episode["names"]:
            return True
        unjudged = timelines.parts["labels"][part] * timelines.line(own).alpha < EXPECTED_MISSES
        return bool(unjudged and episode["cleared"] is None and timelines.series["part"][home] == part)

    def failing(self, part: int | None) -> set[int]:
        """Return the tracks that have an alarm on a part, or anywhere."""
        if part is None:
            return {each["track"] for each in self.open.values()}
        homes = {ALL, self._timelines.home(self._timelines.own(part))}
        return {each["track"] for each in self.at(homes) if self.concerns(each, part)}

    def of(self, part: int | None) -> list[Episode]:
        """Return a part's episodes, or all but those of all groups together that single groups have had too."""
        if part is None:
            return [each for each in self.all() if not (self.pools(each["home"]) and each["suspects"])]
        home = self._timelines.home(self._timelines.own(part))
        found = [*self.past.get(str(home), []), *self.at({home})]
        return sorted((each for each in found if self.concerns(each, part)), key=lambda each: each["row"])
