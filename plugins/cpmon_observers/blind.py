"""The observer that says when cpmon cannot tell: labels have stopped or match nothing, or rows are being set aside."""

import math
from collections import Counter
from typing import Any

import numpy as np

from cpmon.plugin import (
    Assessment,
    Calibration,
    Issued,
    Observer,
    Review,
    SetAside,
    Setup,
    Standing,
    hookimpl,
    prose,
)
from cpmon_observers import examples
from cpmon_observers.losses import Losses
from cpmon_observers.silences import ALL, GONE_DAYS, Silences
from cpmon_observers.timeline import DAY

_AMBIGUOUS = "ambiguous_label"
_HARMLESS = ("in_calibration",)
_REPAIR = "Look at the rows that were set aside, and repair the job that writes them."
_REMEDIES = {
    "too_late": "Their predictions have expired, so raise max_age_days, max_pending or max_versions.",
    "past_max_versions": "Check that the version's column holds versions. If so many serve, raise max_versions.",
}


class Blind(Observer):
    """Opens a `blind` incident while too little reaches the monitor for a verdict. It always runs."""

    name = "blind"
    state = {"silences": "silences", "losses": "losses", "reasons": "reasons", "case": "case"}
    state |= {"lost_groups": "lost_groups", "examples": "examples"}

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.silences, self.losses = Silences(), Losses()
        self.reasons: dict[str, int] = {}
        """Why rows have been set aside, since their share was last low."""
        self.examples: list[examples.Example] = []
        """The latest of those rows."""
        self.lost_groups: dict[str, list[float]] = {}
        """For each group whose latest predictions were all set aside: their number, and their first and last time."""
        self.case: dict[str, Any] = {"incident": None, "unmatched": 0, "labels": 0, "strangers": 0}
        """The open incident, the counts at the last review with no trouble, and the unmatched labels since."""

    def restore(self, saved: dict[str, Any]) -> None:
        if "release" in saved:
            for part, old in enumerate(saved["release"]):
                self.silences.enrol(part, old["group"], old["version"], old["rows"], old["labelled"])
        else:
            super().restore(saved)

    @hookimpl
    def restart(self, part: int, calibration: Calibration) -> None:
        self.silences.enrol(part, calibration.group, calibration.version)

    @hookimpl
    def forget(self, part: int) -> None:
        self.silences.forget(part)

    @hookimpl
    def observe(self, issued: Issued) -> None:
        self.losses.accept(issued)
        if self.lost_groups:
            for part in np.unique(issued.part[~issued.block.is_label]).tolist():
                self.lost_groups.pop(issued.names(part)[0] or "", None)
        for time in self.silences.observe(issued, self.setup.monitor.config):
            self._settle(time)

    @hookimpl
    def set_aside(self, rows: SetAside) -> None:
        reasons = np.array(rows.reason, object)
        counted = np.flatnonzero(~np.isin(reasons, _HARMLESS))
        if not self.losses.any():
            self.reasons, self.examples = {}, []
        if self.setup.monitor.config.examples:
            self.examples = [*examples.set_aside(rows, counted), *self.examples][: examples.MOST]
        self.reasons = dict(Counter(self.reasons) + Counter(reasons[counted].tolist()))
        times = np.where(np.isnan(rows.time), rows.clock, rows.time)[counted]
        self.setup.incidents.advance(float(times[-1]) if len(times) and not rows.behind[-1, 0] else math.nan)
        flips = self.losses.lose(
            rows.is_label[counted], times, rows.behind[counted], reasons[counted] == _AMBIGUOUS
        )
        for place in np.flatnonzero(~rows.is_label[counted] & ~rows.followed[counted]).tolist():
            if group := rows.group[counted[place]]:
                run = self.lost_groups.setdefault(group, [0, float(times[place]), math.nan])
                run[0], run[2] = run[0] + 1, float(times[place])
        for time in flips:
            self._settle(time)
        if self.losses.worst():
            self._settle(math.nan, revise=True)

    @hookimpl
    def review(self, facts: Review) -> None:
        self.losses.review()
        self.examples *= self.setup.monitor.config.examples
        gone = self.setup.incidents.now - GONE_DAYS * DAY
        self.lost_groups = {group: run for group, run in self.lost_groups.items() if not run[2] < gone}
        case, labels = self.case, self.silences.labels()
        case["strangers"] = max(facts.unmatched - case["unmatched"], 0)
        self.silences.review(case["strangers"] * (labels == case["labels"]))
        self._settle(math.nan, revise=True)
        if labels != case["labels"] and case["incident"] is None:
            case["unmatched"] = facts.unmatched
        case["labels"] = labels

    @hookimpl
    def assess(self, part: int | None) -> Assessment | None:
        """Overdue labels keep the verdict from `ok` even before they make an incident."""
        if self.silences.are_overdue(part):
            return Assessment([Standing("unknown", 0, 0, math.nan)] * 3, False)
        return None

    def _settle(self, time: float, revise: bool = False) -> None:
        """One incident stands for all causes, since one fault often has several of them."""
        incidents, id = self.setup.incidents, self.case["incident"]
        if not (self.losses.worst() or self.silences.stopped() or self._lost()):
            if id:
                what = next(each["what"] for each in incidents.listed if each["id"] == id)
                incidents.revise(id, what=f"This is over. {what}", advice="Nothing is urgent.")
                incidents.close(id, time)
            self.case["incident"] = None
        elif not id or revise:
            details = self._set_aside() or self._set_aside_in_groups()
            details = details | {"examples": self.examples} if details else self._stopped() | {"examples": []}
            if id:
                incidents.revise(id, **details)
            else:
                self.case["incident"] = incidents.open("blind", at=time, topic=self.name, **details)

    def _set_aside(self) -> dict[str, Any] | None:
        if (loss := self.losses.worst()) is None:
            return None
        config, since = self.setup.monitor.config, prose.moment(loss.since, loss.since_row)
        found = {"since": loss.since, "since_row": loss.since_row, "where": [], "parts": None}
        if loss.ambiguous:
            key = ",".join([*config.id, config.timestamp])
            return found | {
                "what": f"Since {since}, {loss.rows:,} labels were set aside: their ids have several predictions.",
                "advice": f"Send each label with its prediction's {config.timestamp}, or use --id {key}.",
            }
        reasons = prose.some([f"{name} ({count:,})" for name, count in Counter(self.reasons).most_common()])
        kind = "labels" if loss.of_labels else "predictions"
        advice = _REMEDIES.get(max(self.reasons, key=self.reasons.__getitem__, default=""), _REPAIR)
        return found | {
            "what": f"Since {since}, {prose.percent(loss.share)} of the {kind} were set aside, so cpmon cannot tell "
            f"whether coverage holds. The reasons: {reasons}.",
            "advice": advice,
        }

    def _lost(self) -> list[str]:
        runs = self.lost_groups.items()
        return [group for group, (rows, first, last) in runs if rows >= (20 if last - first >= DAY else 1000)]

    def _set_aside_in_groups(self) -> dict[str, Any] | None:
        if not (groups := self._lost()):
            return None
        since = self.lost_groups[groups[0]][1]
        words = f" since {moment}" if (moment := prose.moment(since)) else ""
        return {
            "since": since,
            "since_row": None,
            "where": [{"column": self.setup.monitor.config.by, "values": groups}],
            "parts": self.silences.parts_in(groups),
            "what": f"All predictions of group {prose.some(groups)} have been set aside{words}, so cpmon cannot tell "
            "whether coverage holds there.",
            "advice": _REPAIR,
        }

    def _stopped(self) -> dict[str, Any]:
        stopped, config = self.silences.stopped(), self.setup.monitor.config
        silence, strangers = self.silences.describe(stopped[0]), self.case["strangers"]
        where, place = list[dict[str, Any]](), ""
        names = [] if stopped[0] == ALL else [self.silences.names[each] for each in stopped]
        for word, column, values in zip(
            ("group", "version"), (config.by, config.model_version), zip(*names, strict=True), strict=False
        ):
            if None not in values:
                where.append({"column": column, "values": [*dict.fromkeys(values)]})
                place += f"{', ' if place else ' for '}{word} {prose.some(where[-1]['values'])}"
        since = prose.moment(silence.since, silence.since_row) + place
        advice = "Check the job that sends the labels. If they just take this long, set label_horizon."
        if silence.behind:
            what = f"Labels are falling behind: they have only reached the predictions of {since}"
        elif strangers and 2 * strangers >= (silence.expected or silence.rows * (stopped[0] != ALL) / 10):
            what = f"Since {since}, {strangers:,} labels have matched no prediction"
            advice = "Check that labels carry the ids of their predictions, in the same form."
        else:
            what = f"{'Hardly any' if silence.labels else 'No'} labels have come since {since}"
        return {
            "since": silence.since,
            "since_row": silence.since_row,
            "where": where,
            "parts": self.silences.parts_of(stopped) if names else None,
            "what": f"{what}. So cpmon cannot tell whether coverage still holds.",
            "advice": advice,
        }
