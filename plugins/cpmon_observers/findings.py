"""What the episodes of one incident show: where it is, since when, and what may have caused it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from cpmon.plugin import BASELINE, OWN, Review, Setup, prose
from cpmon_observers import words
from cpmon_observers.counting import ALL
from cpmon_observers.episodes import Episode, Episodes
from cpmon_observers.evidence import RECENT, Span
from cpmon_observers.series import Timelines
from cpmon_observers.standing import standing_of
from cpmon_observers.timeline import DAY, RARE

Change = Mapping[str, Any]
_BRIEF = 200
"""A regime that gives way to another within so many rows is no cause. Abrupt drift looks like corruption at first."""


class Findings:
    def __init__(self, setup: Setup, timelines: Timelines, episodes: Episodes) -> None:
        self._setup, self._timelines, self._episodes = setup, timelines, episodes
        self.describe = words.describe
        """Puts a finding into words."""

    def served(self, episode: Episode) -> int:
        """Return the served method: that of the latest prediction, in the version that has the alarm."""
        number = episode["members"][-1] if episode["members"] else episode["home"]
        return self._setup.monitor.served(int(self._timelines.series["part"][number]))

    def broken_input(self, episode: Episode) -> str | None:
        """Return what a `data` incident says, if one lasted up to an episode's newest failing label."""
        incidents = self._setup.incidents
        if id := incidents.find("data", "data", self._timelines.parts_at(episode["home"])):
            return str(next(each["what"] for each in incidents.listed if each["id"] == id))
        end = prose.iso(Span(*episode["span"]).last - DAY) or "never"
        past = (x for x in reversed(incidents.listed) if x["kind"] == "data" and x["since"] and x["closed"])
        return next(
            (
                x["what"]
                for x in past
                if x["since"] <= (prose.iso(episode["since"] + DAY) or "") and end <= x["closed"]
            ),
            None,
        )

    def details(self, kind: str, episodes: list[Episode], facts: Review | None) -> dict[str, Any]:
        """Return all that can be revised of the incident that these episodes hold."""
        timelines, strays = self._timelines, self._timelines.head["strays"][0]
        widest = self._widest(episodes)
        lead = min(widest, key=lambda each: (each["track"] == RARE, each["since"], each["since_row"]))
        latest = [x for x in widest if (x["home"], x["track"]) == (lead["home"], lead["track"])][-1]
        where = self._where(widest)
        parts = {part for each in widest for part in self._parts(each)} if where else None
        if all(each["track"] == RARE for each in episodes):
            where[self._setup.monitor.config.label] = [self._rare_class(lead)]
        finding = words.Finding(
            kind=kind,
            track=lead["track"],
            served=self.served(lead),
            span=Span(*latest["span"]),
            since=lead["since"],
            since_row=lead["since_row"],
            is_over=all(each["cleared"] is not None for each in episodes),
            where=where,
            others=len({each["home"] for each in widest}) > 1,
            standings=[standing_of(timelines, lead["home"], track) for track in (OWN, BASELINE)],
            sizes=timelines.parts["size"][timelines.series["part"][lead["home"]]].tolist(),
            broken_input=self.broken_input(lead),
            strays=int(strays[0]) * bool(strays[1] >= lead["since_row"]),
            versions=self._versions(lead, facts.retired if facts else frozenset()),
            changes=facts and self._changes(lead, facts),
        )
        return self.describe(finding, self._setup) | {
            "since": lead["since"],
            "since_row": lead["since_row"],
            "where": [{"column": column, "values": names} for column, names in where.items()],
            "parts": None if parts is None else sorted(parts),
        }

    def _widest(self, episodes: list[Episode]) -> list[Episode]:
        """Return the episodes of all groups together unless some groups explain them, and otherwise the groups'."""
        pooled = [each for each in episodes if self._episodes.pools(each["home"])]
        wide = [each for each in pooled if not each["narrowed"] or self._episodes.are_all(each["suspects"])]
        return wide or [each for each in episodes if not self._episodes.pools(each["home"])] or pooled

    def _where(self, widest: list[Episode]) -> dict[str, list[str]]:
        config, first = self._setup.monitor.config, widest[0]
        homes, versions = [each["home"] for each in widest], list[str]()
        if self._episodes.pools(first["home"]):
            homes = first["suspects"] * first["narrowed"]
        elif all(each["narrowed"] for each in widest):
            versions = _distinct(name for each in widest for name in each["names"])
        groups = (
            [] if self._episodes.are_all(homes) else _distinct(self._timelines.names[home] for home in homes)
        )
        return {
            column: names
            for column, names in ((config.by, groups), (config.model_version, versions))
            if column and names
        }

    def _parts(self, episode: Episode) -> list[int]:
        among = self._timelines.parts_at(episode["home"]) or self._timelines.live_parts()
        return [part for part in among if self._episodes.concerns(episode, part)]

    def _versions(self, episode: Episode, retired: frozenset[int]) -> str:
        """Return whether an episode's suspects are `gone`, came with it and so are `new`, or are `old`."""
        timelines, idle = self._timelines, self._episodes.is_idle
        serving = [
            x for x in episode["suspects"] if not (idle(x) or int(timelines.series["part"][x]) in retired)
        ]
        if not serving or self._episodes.pools(episode["home"]):
            return "gone"
        buckets = timelines.of(serving[0])
        before = buckets["rows"][buckets["position"] < episode["since_row"]].sum()
        return "old" if before > max(buckets["rows"].sum() / 4, RECENT) else "new"

    def _changes(self, episode: Episode, facts: Review) -> list[Change] | None:
        """Return the changes of regime around an episode, the likeliest cause first, or None if none are sought."""
        timelines = self._timelines
        if self._episodes.pools(episode["home"]):
            # Rows and regimes are each group's own, so one group speaks for all.
            home = [*episode["suspects"], timelines.home(timelines.own(timelines.series["part"][ALL]))][0]
            stand_in: Any = {"home": home, "since_row": 0, "cleared": None, "narrowed": False}
            episode = self._episodes.get(home, episode["track"]) or episode | stand_in
        if not facts.regime_changes:
            return None
        found = [
            x for part in self._parts(episode) for x in _during(facts.regime_changes.get(part, ()), episode)
        ]
        # One that came after the start is likelier to be its cause.
        return sorted(found, key=lambda each: (each["row"] < episode["since_row"], each["row"]))

    def _rare_class(self, episode: Episode) -> str:
        rare = self._timelines.parts["rare"]
        own = int(rare[self._timelines.series["part"][episode["home"]]])
        return self._setup.classes[own if own >= 0 else int(rare.max())]

    def as_alarm(self, episode: Episode, named: bool) -> dict[str, Any]:
        """Return an episode as the summary lists it. If `named`, it says whose it is."""
        alarm: dict[str, Any] = {"row": episode["row"], "since_row": episode["since_row"]}
        alarm |= {"method": episode["track"], "cleared": episode["cleared"]}
        if episode["track"] == RARE:
            alarm |= {"method": None, "class": self._rare_class(episode)}
        by_version = episode["narrowed"] and not self._episodes.pools(episode["home"])
        names = {"group": self._timelines.names[episode["home"]]}
        names["model_version"] = episode["names"][0] if by_version else None
        return alarm | {key: name for key, name in names.items() if named and name is not None}


def _during(changes: Sequence[Change], episode: Episode) -> list[Change]:
    """Return the changes within an episode, and the one that was in force at its start."""
    brief = {
        x["row"] for x, y in pairwise(changes) if y["row"] - x["row"] < _BRIEF and y["regime"] != "stationary"
    }
    lasting = [x for x in changes if x["row"] not in brief and x["row"] <= (episode["cleared"] or x["row"])]
    return lasting[max(sum(each["row"] < episode["since_row"] for each in lasting) - 1, 0) :]


def _distinct(names: Iterable[str | None]) -> list[str]:
    return [name for name in dict.fromkeys(names) if name is not None]
