"""The observer that estimates coverage on the latest predictions, before their labels come."""

import math
import zlib
from datetime import datetime
from typing import Any

import numpy as np

from cpmon.plugin import (
    BASELINE,
    ISSUED_AT,
    OWN,
    SERVED_ALREADY,
    Calibration,
    Ints,
    Issued,
    Observer,
    Review,
    Setup,
    grown,
    hookimpl,
    negligible_miss_rate,
    prose,
)
from cpmon_observers import matching, samples
from cpmon_observers.evidence import with_odds
from cpmon_observers.outlook import FEWEST, Outlook, Risks
from cpmon_observers.samples import EPOCH, FACTS, KIND, LABEL, MISSED, PART, POSITION, SET, SIZE, STAMP, TIME

_PART = np.dtype([("epoch", "i8"), ("since", "i8"), ("method", "i1")])
"""A checksum of the part's calibration rows, the first row that they hold for, and whose sets it serves."""
_SHORT, _RECOVERED = 1.55, 1.25
"""The odds of a miss, as multiples of alpha's, at which an incident opens and closes."""
_CLEAR, _LIKELY = 4.0, 2.5
"""The standard errors by which the predictions must be riskier than the labelled rows: those of chance, which is
tried anew at every look, and those that include the trees' own error, which is not."""
_ALWAYS = 8
"""One look in so many is never left out. Nor is that before a summary."""
_AMPLE = 800
"""So many predictions end an incident whatever their standard error."""
_GROUP_ROWS = 2000
"""Groups that are calibrated one after another share the sample: after so many rows, each adds fewer."""
_BLAMED = 1000
"""The latest predictions in which the group that has moved most is sought."""
_BORROWED, _ENOUGH = 4000, 1000
"""While an input is broken: the sound rows that lend their labels, and the broken ones that are judged. Once as many
of those have labels of their own, none are borrowed."""
_ADVICE = "Find out why the inputs have moved. If they stay so, get some of these rows labelled, and calibrate on them."
_LIMIT = "This is an estimate from the inputs and outputs: it cannot see a change in the outcomes alone."


class Estimate(Observer):
    """Estimates what the served sets cover on the latest predictions, and opens an incident if that falls short.

    It always runs, and reads the features that the monitor keeps. It cannot see a change in the outcomes alone.
    """

    name = "estimate"
    state = {"risks": "risks", "parts": "parts", "groups": "groups", "case": "case", "reading": "reading"}
    summary_keys = ("estimate",)
    gauges = {
        "coverage": "What the served sets are expected to cover on the latest predictions, labelled or not.",
        "low": "The low end of the range of the estimated coverage.",
        "high": "The high end of the range of the estimated coverage.",
    }

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self._classes = len(setup.classes)
        self._features = samples.features_read(setup.features)
        self.risks = Risks(len(self._features), len(setup.classes), setup.grouped)
        self.reading = [float(setup.alpha), 1.0]
        """The least probability of a class in the first calibration's sets, and the power that makes the model's
        probabilities fit its labels best."""
        self.parts = np.zeros(0, _PART)
        self.groups: list[str | None] = []
        """The group of each part."""
        self.case: dict[str, Any] = {"incident": None, "group": None, "since": ""}
        """The open incident, with its group and its start in words; whose sets are served; the kept predictions since
        it began, or since another ended, and the time `from` which those count; and the calibration rows since the
        last look, and how many looks there have been."""
        self.case |= {"method": BASELINE, "unexplained": 0, "offered": 0, "from": 0.0, "looks": 0}
        config = setup.monitor.config
        self._learns = config.method == "auto" or config.score == "learned"

    @hookimpl
    def restart(self, part: int, calibration: Calibration) -> None:
        self.parts, rows, missed = grown(self.parts, part + 1), calibration.rows, calibration.missed
        self.groups += [None] * (part + 1 - len(self.groups))
        self.groups[part] = calibration.group
        if rows is None or missed is None:
            return
        epoch, risks = 1 + (zlib.crc32(rows.label.tobytes() + missed.tobytes()) >> 8), self.risks
        is_new = epoch not in self.parts["epoch"]
        self.parts["epoch"][part], self.parts["since"][part] = epoch, calibration.since
        self._serve([part])
        if is_new and self._kind() == BASELINE:
            if self._classes and not len(risks.labelled):
                self.reading = [
                    matching.least_held(rows.outputs, rows.label, missed),
                    samples.best_power(rows),
                ]
            self.case["offered"] += len(rows)
            room = risks.labelled.most if calibration.group is None else _GROUP_ROWS
            kept = samples.evenly(len(rows), room / self.case["offered"])
            facts = np.zeros((len(kept), FACTS))
            facts[:, EPOCH], facts[:, KIND], facts[:, MISSED] = epoch, BASELINE, missed[kept]
            facts[:, TIME] = np.nan if calibration.position else -np.inf
            facts[:, POSITION], facts[:, LABEL] = -1, rows.label[kept].clip(-1e38, 1e38)
            sets = matching.frozen_sets(rows.outputs, rows.label, missed, self._classes)[kept]
            facts[:, SET : SET + 2] = matching.kept_sets(sets, self._classes)
            risks.add(
                risks.labelled,
                samples.inputs_of(rows, kept, self._features, np.zeros(len(kept)), *self.reading),
                facts,
            )
            risks.pace["unfitted"] += len(kept)

    @hookimpl
    def forget(self, part: int) -> None:
        self.parts[part : part + 1] = 0

    @hookimpl
    def observe(self, issued: Issued) -> None:
        method, risks, done = self._serve(issued.events_by_part()[0].tolist()), self.risks, 0
        times = issued.time.copy(), issued.block.columns[:, ISSUED_AT].copy()
        events = issued.block.is_label, issued.evidence, issued.size, times
        while done < len(issued.block):
            kept, done, due = samples.pick(risks.pace, *events, method, done)
            if len(kept):
                self._keep(issued, kept, method)
            if due == samples.FIT:
                risks.fit(self._kind())
            elif due == samples.LOOK:
                risks.end_stretch()
                self.case["offered"] = 0
                if not self._is_calm():
                    self._judge(float(risks.predicted.facts[-1, TIME]))

    @hookimpl
    def review(self, facts: Review) -> None:
        self._judge(math.nan)

    def report(self) -> dict[str, Any]:
        alpha = self.setup.alpha
        if outlook := self.risks.outlook(self._kind()):
            rows, missed, (least, most) = outlook.rows, outlook.missed, outlook.bounds()
        elif self._kind() == OWN and len(self.risks.predicted):
            # Sets that learn have no labels of their own yet, so their aim is all that is known.
            rows, missed, least, most = len(self.risks.predicted), alpha, alpha / 2, with_odds(alpha, 3)
        else:
            return {}
        if broken := [x for x in self.setup.incidents.listed if x["kind"] == "data" and x["holders"]]:
            # A broken input says nothing of the row, so its sets may miss any number of labels.
            covered, least, most = self._while_broken(broken), 0.0, 1.0
            missed = missed if covered is None else 1 - covered
        figures = {"coverage": 1 - missed, "low": 1 - most, "high": 1 - least}
        return figures | {"estimate": figures | {"rows": rows}}

    def _while_broken(self, incidents: list[dict[str, Any]]) -> float | None:
        """Return the coverage that borrowed labels show, unless the broken rows have labels enough of their own."""
        risks, first = (
            self.risks,
            min(incidents, key=lambda each: (each["since"] or "", each["since_row"] or 0)),
        )
        fact, start = POSITION, first["since_row"]
        if first["since"]:
            fact, start = TIME, datetime.fromisoformat(first["since"]).timestamp()
        if start is None or self._classes > matching.MOST_CLASSES:
            return None
        known, live = risks.labelled, risks.predicted
        own, late = known.facts[:, KIND] == self._kind(), known.facts[:, fact] >= start
        sound = np.flatnonzero(own & ~late)[-_BORROWED:]
        latest = np.flatnonzero(live.facts[:, fact] >= start)[-_ENOUGH:]
        if min(len(sound), len(latest)) < FEWEST or np.count_nonzero(own & late) >= _ENOUGH:
            return None
        columns = {condition["column"] for each in incidents for condition in each["where"]}
        names = [self.setup.features[j] for j in self._features.tolist()]
        named = np.array([name in columns or name.rpartition(".")[0] in columns for name in names], np.bool_)
        rows = (known.inputs[sound], known.facts[sound]), (live.inputs[latest], live.facts[latest])
        slow = risks.slow[: len(names)] if len(risks.slow) else np.zeros_like(named)
        return matching.Matching(*rows, len(names), self._classes).coverage(named, slow, self._kind() != OWN)

    def _kind(self) -> int:
        """Return the served method. Sets that differ from the baseline's by their threshold alone count as those."""
        return BASELINE if self.case["method"] == OWN and not self._learns else int(self.case["method"])

    def _serve(self, parts: list[int]) -> int:
        """Note whose sets these parts serve, and return the method that the monitor's verdict follows."""
        self.parts, served = grown(self.parts, max(parts) + 1), self.setup.monitor.served
        self.parts["method"][parts] = [served(part) for part in parts]
        method = SERVED_ALREADY if SERVED_ALREADY in self.parts["method"] else served(parts[0])
        if method != self.case["method"]:
            self.case["method"], self.risks.pace["needed"] = method, FEWEST
        return method

    def _keep(self, issued: Issued, kept: Ints, method: int) -> None:
        block, risks, kind, facts = issued.block, self.risks, self._kind(), np.empty((len(kept), FACTS))
        is_label = block.is_label[kept]
        kept, labels = np.concatenate([kept[is_label], kept[~is_label]]), int(np.count_nonzero(is_label))
        sizes = issued.size[kept].clip(1e-30, 1e30) + 0.5 * self.setup.classify
        size = np.log(sizes[:, method] / (sizes[:, BASELINE] if kind == BASELINE else 1.0))
        part = issued.part[kept]
        facts[:, SIZE], facts[:, TIME], facts[:, POSITION] = size, issued.time[kept], issued.made_at[kept]
        facts[:, PART], facts[:, KIND], facts[:, MISSED] = part, kind, issued.missed[kept, method]
        facts[:, EPOCH] = np.where(
            block.row[kept] >= self.parts["since"][part], self.parts["epoch"][part], -1
        )
        facts[:, STAMP], facts[:, LABEL] = block.columns[kept, ISSUED_AT], block.label[kept].clip(-1e38, 1e38)
        facts[:, SET : SET + 2] = matching.kept_sets(issued.sets_of(method)[kept], self._classes)
        inputs = samples.inputs_of(block, kept, self._features, size, *self.reading)
        risks.add(risks.labelled, inputs[:labels], facts[:labels])
        risks.add(risks.predicted, inputs[labels:], facts[labels:])
        self.case["unexplained"] += len(kept) - labels

    def _is_calm(self) -> bool:
        """Whether a look may be left out, as most are while the predictions are no riskier than the labelled rows."""
        case, alpha = self.case, self.setup.alpha
        case["looks"] += 1
        if case["incident"] or self.setup.grouped or not case["looks"] % _ALWAYS:
            return False
        return self.risks.rise() < (with_odds(alpha, _SHORT) - negligible_miss_rate(alpha)) / 2

    def _judge(self, time: float) -> None:
        case, incidents = self.case, self.setup.incidents
        id, group = case["incident"], case["group"]
        parts = self._latest_parts(group)
        if incidents.find("data", "data", parts):
            self._close(time, "See the incident on the broken input, which explains it.")
        elif not id and incidents.find("coverage", "alarms", parts):
            self._count_from_now()
        elif self._unexplained() >= FEWEST:
            outlook = self._outlook(group)
            if id and (outlook is None or self._has_recovered(outlook)):
                self._close(time, "Nothing is urgent, since it is over.")
            elif id and outlook and outlook.missed >= with_odds(self.setup.alpha, _RECOVERED):
                if group is not None and (whole := self._outlook(None)) and self._falls_short(whole):
                    outlook, case["group"] = (whole, None) if self._blame(whole) is None else (outlook, group)
                incidents.revise(id, **self._details(outlook))
            elif outlook and not id:
                self._open(outlook, time)

    def _outlook(self, group: str | None) -> Outlook | None:
        parts = None if group is None else np.isin(np.arange(len(self.parts)), self._latest_parts(group))
        return self.risks.outlook(self._kind(), self._unexplained(), parts)

    def _unexplained(self) -> int:
        """Return how many of the latest predictions may be judged. Groups may come out of order, so times decide."""
        times = self.risks.predicted.facts[:, TIME]
        if self.setup.grouped and not np.isnan(times).any():
            return int(np.count_nonzero(times >= self.case["from"]))
        return int(self.case["unexplained"])

    def _latest_parts(self, group: str | None) -> list[int]:
        parts = np.flatnonzero(np.bincount(self.risks.predicted.facts[:, PART].astype(np.int64)))
        return [part for part in parts.tolist() if group is None or self._group_of(part) == group]

    def _group_of(self, part: int) -> str | None:
        """A part that release 0.1.0 began has not been announced."""
        return self.groups[part] if part < len(self.groups) else None

    def _falls_short(self, outlook: Outlook | None) -> bool:
        """Only a move counts: what the labels show by themselves is for the alarms to say."""
        if outlook is None:
            return False
        tolerated = negligible_miss_rate(self.setup.alpha)
        short = min(outlook.level, tolerated) + outlook.move >= with_odds(self.setup.alpha, _SHORT)
        sure = outlook.missed - 2 * math.hypot(outlook.level_error, outlook.move_error) > tolerated
        return (
            short and sure and outlook.move > max(_CLEAR * outlook.chance_error, _LIKELY * outlook.move_error)
        )

    def _has_recovered(self, outlook: Outlook) -> bool:
        """A few easy rows are not enough."""
        alpha = self.setup.alpha
        sure = outlook.rows >= _AMPLE or outlook.missed + 2 * outlook.move_error < with_odds(alpha, _SHORT)
        return sure and outlook.missed < with_odds(alpha, _RECOVERED)

    def _blame(self, outlook: Outlook) -> str | None:
        """Return the group that accounts for most of the move of all traffic, if one does."""
        if self.setup.monitor.config.by is None:
            return None
        excess = np.bincount(outlook.facts[-_BLAMED:, PART].astype(np.int64), outlook.risks[-_BLAMED:])
        return self._group_of(int(excess.argmax())) if 2 * excess.max() > excess.sum() else None

    def _open(self, outlook: Outlook, time: float) -> None:
        """Open an incident if all traffic falls short, or the group that accounts for most of its move."""
        case, group, judged = self.case, None, len(outlook.risks)
        if (
            (name := self._blame(outlook)) is not None
            and (own := self._outlook(name))
            and self._falls_short(own)
        ):
            outlook, group = own, name
        if not self._falls_short(outlook):
            return
        first = outlook.facts[-outlook.lasted()]
        since, row = float(first[TIME]), int(first[POSITION])
        # The rows before its start must not dilute it.
        case["unexplained"] = max(outlook.lasted(), outlook.rows) * judged // len(outlook.risks)
        case["group"], case["since"] = group, prose.moment(since, row)
        case["from"] = case["from"] if math.isnan(since) else since
        details: dict[str, Any] = self._details(outlook) | {
            "since": since,
            "since_row": row,
            "advice": _ADVICE,
        }
        case["incident"] = self.setup.incidents.open("estimate", at=time, topic=self.name, **details)

    def _details(self, outlook: Outlook) -> dict[str, Any]:
        group = self.case["group"]
        where = [{"column": self.setup.monitor.config.by, "values": [group]}] * (group is not None)
        return {"what": self._what(outlook), "parts": self._latest_parts(group), "where": where}

    def _count_from_now(self) -> None:
        self.case |= {"unexplained": 0, "from": math.nextafter(self.risks.pace["newest"][0], math.inf)}

    def _close(self, time: float, advice: str) -> None:
        if id := self.case["incident"]:
            self.setup.incidents.revise(id, advice=advice)
            self.setup.incidents.close(id, time)
        self.case |= {"incident": None, "group": None}
        self._count_from_now()

    def _what(self, outlook: Outlook) -> str:
        case, (least, most) = self.case, outlook.bounds()
        sets = prose.sets_of((self.setup.monitor.config.method, "baseline", "logged")[case["method"]])
        whose = "" if case["group"] is None else f" of group {case['group']}"
        return (
            f"From {case['since']} on, the model was asked about harder cases{whose}, on which {sets} are expected "
            f"to cover {prose.coverage(1 - outlook.missed, 1 - most, 1 - least)}, against a target of "
            f"{prose.target(self.setup.alpha)}. {_LIMIT}"
        )
