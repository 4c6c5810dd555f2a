"""The observer that estimates coverage on the latest predictions, before their labels come."""

import math
import zlib
from typing import Any

import numpy as np

from cpmon.plugin import (
    BASELINE,
    ISSUED_AT,
    OWN,
    SERVED_ALREADY,
    Calibration,
    Floats,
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
from cpmon_observers import samples
from cpmon_observers.evidence import with_odds
from cpmon_observers.outlook import FEWEST, Outlook, Risks
from cpmon_observers.samples import EPOCH, FACTS, METHOD, MISSED, PART, POSITION, SIZE, STAMP, TIME

_PART = np.dtype([("epoch", "i8"), ("since", "i8"), ("method", "i1")])
"""A checksum of the part's calibration rows, the first row that they hold for, and whose sets it serves."""
_SHORT, _RECOVERED = 1.45, 1.25
"""The odds of a miss, as multiples of alpha's, at which an incident opens and closes."""
_CLEAR = 4.0
"""The standard errors by which the predictions must be riskier than the labelled rows."""
_GROUP_ROWS = 2000
"""Groups that are calibrated one after another share the sample: after so many rows, each adds fewer."""
_LIMIT = "This is an estimate from the inputs and outputs: it cannot see a change in the outcomes alone."


class Estimate(Observer):
    """Estimates what the served sets cover on the latest predictions, and opens an incident if that falls short.

    It always runs, and reads the features that the monitor keeps. It cannot see a change in the outcomes alone.
    """

    name = "estimate"
    state = {"risks": "risks", "parts": "parts", "case": "case"}
    summary_keys = ("estimate",)
    gauges = {
        "coverage": "What the served sets are expected to cover on the latest predictions, labelled or not.",
        "low": "The low end of the range of the estimated coverage.",
        "high": "The high end of the range of the estimated coverage.",
    }

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self.risks = Risks(samples.width_of(len(setup.features), len(setup.classes) > 1))
        self.parts = np.zeros(0, _PART)
        self.case: dict[str, Any] = {"incident": None, "method": BASELINE, "unexplained": 0, "offered": 0}
        """The open incident; whose sets are served; the kept predictions since any incident last accounted for
        them; and the calibration rows since the last look."""
        config = setup.monitor.config
        self._learns = config.method == "auto" or config.score == "learned"

    @hookimpl
    def restart(self, part: int, calibration: Calibration) -> None:
        self.parts, rows, missed = grown(self.parts, part + 1), calibration.rows, calibration.missed
        if rows is None or missed is None:
            return
        epoch, risks = 1 + (zlib.crc32(rows.label.tobytes() + missed.tobytes()) >> 8), self.risks
        is_new = epoch not in self.parts["epoch"]
        self.parts["epoch"][part], self.parts["since"][part] = epoch, calibration.since
        if is_new and self._frozen(method := self._serve([part])):
            self.case["offered"] += len(rows)
            room = risks.labelled.most if calibration.group is None else _GROUP_ROWS
            kept = samples.evenly(len(rows), room / self.case["offered"])
            facts = np.zeros((len(kept), FACTS))
            facts[:, EPOCH], facts[:, METHOD], facts[:, MISSED] = epoch, method, missed[kept]
            risks.add(risks.labelled, samples.inputs_of(rows, kept, np.zeros(len(kept))), facts)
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
                risks.fit(method)
            elif due == samples.LOOK:
                risks.end_stretch()
                self.case["offered"] = 0
                self._judge(float(risks.predicted.facts[-1, TIME]))

    @hookimpl
    def review(self, facts: Review) -> None:
        self._judge(math.nan)

    def report(self) -> dict[str, Any]:
        method, alpha = self.case["method"], self.setup.alpha
        if outlook := self.risks.outlook(method, self._frozen(method)):
            rows, missed, (least, most) = outlook.rows, outlook.missed, outlook.bounds()
        elif method == OWN and self._learns and len(self.risks.predicted):
            # Sets that learn have no labels of their own yet, so their aim is all that is known.
            rows, missed, least, most = len(self.risks.predicted), alpha, alpha / 2, with_odds(alpha, 3)
        else:
            return {}
        # A broken input says nothing of the row, so its sets may miss any number of labels.
        low = 0.0 if self.setup.incidents.find("data", "data", None) else 1 - most
        figures = {"coverage": 1 - missed, "low": low, "high": 1 - least}
        return figures | {"estimate": figures | {"rows": rows}}

    def _frozen(self, method: int) -> bool:
        """Whether these sets are the baseline's but for their threshold, so that calibration rows speak for them."""
        return method == BASELINE or (method == OWN and not self._learns)

    def _serve(self, parts: list[int]) -> int:
        """Note whose sets these parts serve, and return the method that the monitor's verdict follows."""
        self.parts, served = grown(self.parts, max(parts) + 1), self.setup.monitor.served
        self.parts["method"][parts] = [served(part) for part in parts]
        method = SERVED_ALREADY if SERVED_ALREADY in self.parts["method"] else served(parts[0])
        if method != self.case["method"]:
            self.case["method"], self.risks.pace["needed"] = method, FEWEST
        return method

    def _keep(self, issued: Issued, kept: Ints, method: int) -> None:
        block, risks, facts = issued.block, self.risks, np.empty((len(kept), FACTS))
        sizes = issued.size[kept].clip(1e-30, 1e30) + 0.5 * self.setup.classify
        size = np.log(sizes[:, method] / (sizes[:, BASELINE] if self._frozen(method) else 1.0))
        part = issued.part[kept]
        facts[:, SIZE], facts[:, TIME], facts[:, POSITION] = size, issued.time[kept], issued.position[kept]
        facts[:, PART], facts[:, METHOD], facts[:, MISSED] = part, method, issued.missed[kept, method]
        facts[:, EPOCH] = np.where(
            block.row[kept] >= self.parts["since"][part], self.parts["epoch"][part], -1
        )
        facts[:, STAMP] = block.columns[kept, ISSUED_AT]
        inputs, is_label = samples.inputs_of(block, kept, size), block.is_label[kept]
        risks.add(risks.labelled, inputs[is_label], facts[is_label])
        risks.add(risks.predicted, inputs[~is_label], facts[~is_label])
        self.case["unexplained"] += len(kept) - int(is_label.sum())

    def _judge(self, time: float) -> None:
        case, incidents, alpha = self.case, self.setup.incidents, self.setup.alpha
        id, method, parts = case["incident"], case["method"], self._latest_parts()
        if incidents.find("data", "data", parts):
            self._close(time, "See the incident on the broken input, which explains it.")
        elif not id and incidents.find("coverage", "alarms", parts):
            case["unexplained"] = 0
        elif case["unexplained"] >= FEWEST:
            outlook = self.risks.outlook(method, self._frozen(method), case["unexplained"])
            if id and (outlook is None or outlook.missed < with_odds(alpha, _RECOVERED)):
                self._close(time, "Nothing is urgent, since it is over.")
            elif id:
                incidents.revise(id, parts=parts)
            elif outlook and self._falls_short(outlook):
                case["incident"] = incidents.open(
                    "estimate", at=time, topic=self.name, parts=parts, **self._details(outlook)
                )

    def _latest_parts(self) -> list[int]:
        return np.flatnonzero(np.bincount(self.risks.predicted.facts[:, PART].astype(np.int64))).tolist()

    def _falls_short(self, outlook: Outlook) -> bool:
        """Only a move counts: what the labels show by themselves is for the alarms to say."""
        alpha = self.setup.alpha
        short = min(outlook.level, negligible_miss_rate(alpha)) + outlook.move >= with_odds(alpha, _SHORT)
        clear = outlook.move > _CLEAR * outlook.move_error
        return short and clear and outlook.bounds()[0] > negligible_miss_rate(alpha)

    def _close(self, time: float, advice: str) -> None:
        if id := self.case["incident"]:
            self.setup.incidents.revise(id, advice=advice)
            self.setup.incidents.close(id, time)
        self.case["incident"], self.case["unexplained"] = None, 0

    def _details(self, outlook: Outlook) -> dict[str, Any]:
        first = self.risks.predicted.facts[-_lasted(outlook.risks[-self.case["unexplained"] :], outlook.move)]
        since, row, (least, most) = float(first[TIME]), int(first[POSITION]), outlook.bounds()
        name = {OWN: self.setup.monitor.config.method, BASELINE: "baseline"}.get(
            self.case["method"], "logged"
        )
        return {
            "since": since,
            "since_row": row,
            "what": f"Since {prose.moment(since, row)}, the model is asked about harder cases, on which "
            f"{prose.sets_of(name)} are expected to cover {prose.coverage(1 - outlook.missed, 1 - most, 1 - least)}, "
            f"against a target of {prose.target(self.setup.alpha)}. {_LIMIT}",
            "advice": "Find out why the inputs have moved. If they will stay so, get some of these rows labelled, "
            "and calibrate on them.",
        }


def _lasted(risks: Floats, move: float) -> int:
    """Return how many of the latest rows are best taken for moved ones."""
    return 1 + int(np.argmax(np.cumsum(risks[::-1] - move / 2)))
