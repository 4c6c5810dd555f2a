"""Turns episodes into incidents, so that one fault is one incident across versions, groups, tracks and alphas."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from cpmon.plugin import BASELINE, OWN, Review, Setup, Stateful
from cpmon_observers import words
from cpmon_observers.episodes import Episode, Episodes
from cpmon_observers.evidence import DOUBT, RECENT, RECOVERY, Span
from cpmon_observers.series import ALL, Timelines
from cpmon_observers.standing import standing_of
from cpmon_observers.timeline import RARE

_TOPIC = "alarms"
_BRIEF = 200
"""A regime that gives way to another within so many rows is no cause."""


class Cases(Stateful):
    """Each episode of the served sets holds a `coverage` incident, and one of the baseline a `degraded` one."""

    state = {"own": "_own"}

    def __init__(self, setup: Setup, timelines: Timelines, episodes: Episodes) -> None:
        self._setup, self._timelines, self._episodes = setup, timelines, episodes
        self._own: list[int] = []
        """The incidents that were opened here, and have been open since the last review."""

    def settle(self, episodes: Iterable[Episode], time: float) -> None:
        """Open, join and close incidents as these episodes now call for."""
        incidents = self._setup.incidents
        for episode in sorted(episodes, key=lambda each: each["track"] == BASELINE):
            over = episode["cleared"] is not None
            if not over or episode["incident"] is None:
                kind = self._kind(episode)
                if kind != episode["kind"] or self._is_misplaced(episode):
                    if episode["kind"]:
                        if kind != episode["kind"] and incidents.holders(episode["incident"] or 0) == 1:
                            incidents.revise(episode["incident"] or 0, advice="Other sets are served now.")
                        incidents.close(episode["incident"] or 0, time)
                    episode["kind"], episode["incident"] = (
                        kind,
                        self._hold(episode, kind, time) if kind else 0,
                    )
                episode["incident"] = episode["incident"] or 0
            if over and episode["kind"]:
                incidents.close(
                    episode["incident"] or 0, time, (str(episode["home"]), episode["cleared"] or 0)
                )
                episode["kind"] = None

    def _kind(self, episode: Episode) -> str | None:
        series = self._timelines.series
        served, home = self._served(episode), episode["home"]
        if episode["track"] in (served, RARE):
            return "coverage"
        if episode["track"] != BASELINE or episode["kind"] == "degraded":
            return episode["kind"] if episode["track"] == BASELINE else None
        # The served sets may be about to fail too, or may have recovered just before the baseline does.
        tracks = series["tracks"][episode["members"] or [home]]
        unclear = (
            tracks["evidence"][:, served].max() >= DOUBT or tracks["evidence"][:, BASELINE].min() > RECOVERY
        )
        failing = self._setup.incidents.find("coverage", _TOPIC, self._parts_at(home))
        if unclear or failing or not standing_of(self._timelines, home, served).labels:
            return None
        others = [*self._episodes.at({ALL, home}), *self._episodes.past.get(str(home), [])[-RARE:]]
        if self._episodes.pools(home):
            others += self._episodes.open.values()
        failed = (x["track"] == served and (x["cleared"] or np.inf) >= episode["row"] for x in others)
        return None if any(failed) else "degraded"

    def _served(self, episode: Episode) -> int:
        """Return the served method: that of the latest prediction, in the version that has the alarm."""
        number = episode["members"][-1] if episode["members"] else episode["home"]
        return self._setup.monitor.served(int(self._timelines.series["part"][number]))

    def _is_misplaced(self, episode: Episode) -> bool:
        """Whether all groups together still fail, but only through other groups than those of its incident."""
        if not (episode["kind"] and episode["narrowed"] and self._episodes.pools(episode["home"])):
            return False
        others = [
            x for x in self._episodes.open.values() if x["kind"] == episode["kind"] and x["home"] != ALL
        ]
        return bool(others) and all(each["incident"] != episode["incident"] for each in others)

    def _hold(self, episode: Episode, kind: str, time: float) -> int:
        incidents = self._setup.incidents
        mark = str(episode["home"]), episode["row"] if episode["incident"] is None else 2**62
        if found := incidents.find(kind, _TOPIC, self._parts_at(episode["home"]), episode["since"], mark):
            incidents.join(found)
            return found
        details = self._details(kind, [episode], None)
        self._own.append(incidents.open(kind, at=time, topic=_TOPIC, **details))
        return self._own[-1]

    def _parts_at(self, home: int) -> list[int] | None:
        return None if home == ALL else np.flatnonzero(self._timelines.parts["series"][:, 1] == home).tolist()

    def review(self, facts: Review) -> None:
        """Renew the words of the open incidents, and of those that have closed since the last review."""
        held = defaultdict[int, list[Episode]](list)
        for episode in self._episodes.all():
            held[episode["incident"] or 0].append(episode)
        incidents, kinds = (
            self._setup.incidents,
            {each["id"]: each["kind"] for each in self._setup.incidents.listed},
        )
        for id, episodes in held.items():
            holding = sum(bool(each["kind"]) for each in episodes)
            # Of several alphas, the one that opened an incident words it for as long as it holds it.
            alone = id and holding == incidents.holders(id)
            if id in kinds and ((id in self._own and (holding or alone)) or (holding and alone)):
                incidents.revise(id, **self._details(kinds[id], episodes, facts))
        self._own = [id for id in self._own if incidents.holders(id)]

    def _details(self, kind: str, episodes: list[Episode], facts: Review | None) -> dict[str, Any]:
        timelines, pools, config = self._timelines, self._episodes.pools, self._setup.monitor.config
        wide = [
            x
            for x in episodes
            if pools(x["home"]) and (not x["narrowed"] or self._episodes.are_all(x["suspects"]))
        ]
        narrow = [each for each in episodes if not pools(each["home"])] or episodes
        lead = min(wide or narrow, key=lambda each: (each["track"] == RARE, each["since"], each["since_row"]))
        where: dict[str, list[str]] = {}
        if config.by and not wide:
            homes = lead["suspects"] if pools(lead["home"]) else [each["home"] for each in narrow]
            where[config.by] = (
                [] if self._episodes.are_all(homes) else _distinct(timelines.names[x] for x in homes)
            )
        if not pools(lead["home"]) and all(each["narrowed"] for each in narrow):
            where[config.model_version] = _distinct(name for each in narrow for name in each["names"])
        if all(each["track"] == RARE for each in episodes):
            where[config.label] = [self._rare_class(lead)]

        parts = None
        if not wide and (config.by or config.model_version in where):
            candidates = [(x, self._parts_at(x["home"]) or timelines.live_parts()) for x in narrow]
            parts = sorted(
                {part for x, among in candidates for part in among if self._episodes.concerns(x, part)}
            )
        part = int(timelines.series["part"][lead["home"]])
        strays = timelines.head["strays"][0]
        finding = words.Finding(
            kind=kind,
            track=lead["track"],
            served=self._served(lead),
            span=Span(*lead["span"]),
            since=lead["since"],
            since_row=lead["since_row"],
            is_over=all(each["cleared"] is not None for each in episodes),
            where={column: names for column, names in where.items() if names},
            others=len(narrow) > 1 and not wide and len({each["home"] for each in narrow}) > 1,
            standings=[standing_of(timelines, lead["home"], track) for track in (OWN, BASELINE)],
            sizes=timelines.parts["size"][part].tolist(),
            strays=int(strays[0]) * bool(strays[1] >= lead["since_row"]),
            versions=self._versions(lead, facts),
            changes=facts and self._changes(lead, facts),
        )
        found: dict[str, Any] = {"since": lead["since"], "since_row": lead["since_row"], "parts": parts}
        found["where"] = [{"column": column, "values": names} for column, names in finding.where.items()]
        return found | words.describe(finding, self._setup)

    def _versions(self, episode: Episode, facts: Review | None) -> str:
        """Return whether an episode's suspects are `gone`, came with it and so are `new`, or are `old`."""
        timelines, retired = self._timelines, facts.retired if facts else ()
        serving = [
            each
            for each in episode["suspects"]
            if not (self._episodes.is_idle(each) or int(timelines.series["part"][each]) in retired)
        ]
        if not serving or self._episodes.pools(episode["home"]):
            return "gone"
        buckets = timelines.of(serving[0])
        before = buckets["rows"][buckets["position"] < episode["since_row"]].sum()
        return "old" if before > max(buckets["rows"].sum() / 4, RECENT) else "new"

    def _changes(self, episode: Episode, facts: Review) -> list[Any] | None:
        """Return the changes of regime from the one in force at an episode's start on, or None if none are sought."""
        timelines = self._timelines
        if self._episodes.pools(episode["home"]):
            homes = episode["suspects"][:1] or [timelines.home(timelines.own(timelines.series["part"][ALL]))]
            episode = self._episodes.get(homes[0], episode["track"]) or episode | {
                "home": homes[0],
                "since_row": 0,
            }
        among = self._parts_at(episode["home"]) or timelines.live_parts()
        among = [part for part in among if part in facts.regime_changes]
        found: list[Any] = []
        for changes in (
            facts.regime_changes[part] for part in among if self._episodes.concerns(episode, part)
        ):
            # An abrupt drift looks like corrupted rows for a moment.
            brief = [
                x
                for x, y in pairwise(changes)
                if y["row"] - x["row"] < _BRIEF and y["regime"] != "stationary"
            ]
            changes = [each for each in changes if each not in brief]
            before = [each for each in changes if each["row"] < episode["since_row"]]
            found += [
                each for each in changes[len(before) :] if each["row"] <= (episode["cleared"] or each["row"])
            ]
            found += before[-1:]
        # One that came after the start is likelier to be its cause.
        return (
            sorted(found, key=lambda each: (each["row"] < episode["since_row"], each["row"]))
            if among
            else None
        )

    def _rare_class(self, episode: Episode) -> str:
        rare = self._timelines.parts["rare"]
        own = int(rare[self._timelines.series["part"][episode["home"]]])
        return self._setup.classes[own if own >= 0 else int(rare.max())]

    def as_alarm(self, episode: Episode, named: bool) -> dict[str, Any]:
        """Return an episode as the summary lists it. If `named`, it says whose it is."""
        alarm = {"row": episode["row"], "since_row": episode["since_row"], "method": episode["track"]}
        alarm |= {"cleared": episode["cleared"]}  # type: ignore[dict-item]
        if episode["track"] == RARE:
            alarm |= {"method": None, "class": self._rare_class(episode)}  # type: ignore[dict-item]
        versions = (
            episode["names"] if episode["narrowed"] and not self._episodes.pools(episode["home"]) else []
        )
        names = {"group": self._timelines.names[episode["home"]], "model_version": next(iter(versions), None)}
        return alarm | {key: name for key, name in names.items() if named and name is not None}


def _distinct(names: Iterable[str | None]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name is not None]
