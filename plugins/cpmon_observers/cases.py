"""Turns episodes into incidents, so that one fault is one incident across versions, groups, tracks and alphas."""

import math
from collections import defaultdict
from collections.abc import Iterable

from cpmon.plugin import BASELINE, Review, Setup, Stateful
from cpmon_observers.counting import ALL
from cpmon_observers.episodes import Episode, Episodes
from cpmon_observers.evidence import DOUBT, RECOVERY, Span, with_odds
from cpmon_observers.findings import Findings
from cpmon_observers.series import Timelines
from cpmon_observers.standing import standing_of
from cpmon_observers.timeline import RARE, TRACKS

TOPIC, _NEVER = "alarms", 2**62


class Cases(Stateful):
    """Each episode of the served sets holds a `coverage` incident, and one of the baseline a `degraded` one."""

    state = {"own": "_own"}

    def __init__(self, setup: Setup, timelines: Timelines, episodes: Episodes) -> None:
        self._incidents, self._timelines, self._episodes = setup.incidents, timelines, episodes
        self.findings = Findings(setup, timelines, episodes)
        self._own: list[int] = []
        """The incidents that were opened here or left to it, and have been open since the last review."""

    def settle(self, episodes: Iterable[Episode], time: float) -> None:
        """Open, join and close incidents as these episodes now call for."""
        for episode in sorted(episodes, key=lambda each: each["track"] == BASELINE):
            cleared = episode["cleared"]
            if cleared is None or episode["incident"] is None:
                self._place(episode, time)
            if cleared is not None and episode["kind"]:
                self._incidents.revise(episode["incident"] or 0, until=Span(*episode["span"]).last)
                self._incidents.close(episode["incident"] or 0, time, (str(episode["home"]), cleared))
                episode["kind"] = None

    def _place(self, episode: Episode, time: float) -> None:
        kind, id = self._kind(episode), episode["incident"] or 0
        if kind != episode["kind"] or self._is_misplaced(episode):
            if episode["kind"] not in (None, kind) and self._incidents.holders(id) == 1:
                self._incidents.revise(id, advice="Other sets are served now.")
            if episode["kind"]:
                self._incidents.close(id, time)
            id = self._hold(episode, kind, time) if kind else 0
        episode["kind"], episode["incident"] = kind, id

    def _kind(self, episode: Episode) -> str | None:
        served = self.findings.served(episode)
        if episode["track"] in (served, RARE):
            return "coverage"
        if episode["track"] == BASELINE and (episode["kind"] or self._fails_alone(episode, served)):
            return "degraded"
        return None

    def _fails_alone(self, episode: Episode, served: int) -> bool:
        """The served sets may be about to fail too, or may have recovered just before the baseline does.

        A broken input has its own incident, and says nothing of the model.
        """
        timelines, episodes, home = self._timelines, self._episodes, episode["home"]
        evidence = timelines.series["tracks"]["evidence"][episode["members"] or [home]]
        if evidence[:, served].max() >= DOUBT or evidence[:, BASELINE].min() > RECOVERY:
            return False
        others = episodes.at(None if episodes.pools(home) else {ALL, home})
        others += episodes.past.get(str(home), [])[-TRACKS:] * (episode["cleared"] is not None)
        if any(x["track"] == served and (x["cleared"] or math.inf) >= episode["row"] for x in others):
            return False
        failing = self._incidents.find("coverage", TOPIC, timelines.parts_at(home))
        # A failing slice of the served sets can account for no more than a small fall of the baseline.
        span = Span(*episode["span"])
        is_small = span.misses <= span.labels * with_odds(timelines.line(home).alpha, 2.0)
        explained = failing or (is_small and self._explaining(episode)) or self.findings.broken_input(episode)
        return not explained and standing_of(timelines, home, served).labels > 0

    def _explaining(self, episode: Episode) -> int | None:
        """Return an open `slice` incident that explains an episode. If one of several versions fails, it names that."""
        parts = self._timelines.parts_at(episode["home"])
        of_version = episode["rest_holds"] and not self._episodes.pools(episode["home"])
        for each in (x for x in self._incidents.listed if x["explains"] and x["holders"]):
            if of_version and not any(x.get("values") == episode["names"] for x in each["where"]):
                continue
            if parts is None or each["parts"] is None or not set(parts).isdisjoint(each["parts"]):
                return int(each["id"])
        return None

    def _is_misplaced(self, episode: Episode) -> bool:
        """Whether its slice no longer explains it, or all groups together fail only through others than before."""
        if episode["kind"] and self._incidents.kind(episode["incident"] or 0) == "slice":
            return self._explaining(episode) != episode["incident"]
        if not (episode["kind"] and episode["narrowed"] and self._episodes.pools(episode["home"])):
            return False
        others = {
            x["incident"]
            for x in self._episodes.at(None)
            if x["kind"] == episode["kind"] and x["home"] != ALL
        }
        return bool(others) and episode["incident"] not in others

    def _hold(self, episode: Episode, kind: str, time: float) -> int:
        mark = str(episode["home"]), episode["row"] if episode["incident"] is None else _NEVER
        parts = self._timelines.parts_at(episode["home"])
        found = self._incidents.find(kind, TOPIC, parts, episode["since"], mark)
        if found := found or (self._explaining(episode) if kind == "coverage" else None):
            self._incidents.join(found)
            return found
        if kind == "coverage" and (found := self._relapse(episode)):
            self._incidents.join(found)
            self._own.append(found)
            return found
        details = self.findings.details(kind, [episode], None)
        self._own.append(self._incidents.open(kind, at=time, topic=TOPIC, **details))
        return self._own[-1]

    def _relapse(self, episode: Episode) -> int | None:
        """Sets that have adapted to a fault may fail again, as when it ends. That takes up their incident again."""
        home, past = episode["home"], self._episodes.past.get(str(episode["home"]), [])[-2 * TRACKS :]
        faults = [
            x for x in (*past, *self._episodes.at({home})) if x["track"] == BASELINE != episode["track"]
        ]
        start = min(
            (x["since_row"] for x in faults if (x["cleared"] or _NEVER) >= episode["since_row"]),
            default=_NEVER,
        )
        earlier = [
            x["incident"] for x in past if x["track"] == episode["track"] and (x["cleared"] or 0) > start
        ]
        known = {each["id"] for each in self._incidents.listed if each["kind"] == "coverage"}
        return next((id for id in reversed(earlier) if id in known), None)

    def review(self, facts: Review) -> None:
        """Renew the words of the open incidents, and of those that have closed since the last review."""
        incidents, held = self._incidents, defaultdict[int | None, list[Episode]](list)
        for episode in self._episodes.all():
            held[episode["incident"]].append(episode)
        for incident in (each for each in incidents.listed if each["id"] in held and each["kind"] != "slice"):
            id, episodes = incident["id"], held[incident["id"]]
            holding = sum(bool(each["kind"]) for each in episodes)
            # Of several alphas, the one that opened an incident words it for as long as it holds it.
            alone = holding == incident["holders"]
            if (holding or alone) if id in self._own else (holding and alone):
                incidents.revise(id, **self.findings.details(incident["kind"], episodes, facts))
                self._own += [id] * (id not in self._own)
        self._own = [id for id in self._own if incidents.holders(id)]
