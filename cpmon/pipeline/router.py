"""Makes a part for each group and model version that rows name, and sends each event to its part's pipelines."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cpmon.engine import admission
from cpmon.engine.block import Block
from cpmon.engine.events import (
    FAULT,
    GROUP,
    LABEL,
    LABEL_PROPENSITY,
    NO_LABEL,
    VERSION,
    Outcome,
    codes,
    split,
)
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.ledger import Ledger
from cpmon.engine.records import NONE
from cpmon.engine.state import Stateful
from cpmon.inputs.layout import Layout
from cpmon.labels.gate import Gate
from cpmon.pipeline.backlog import Backlog, Notice
from cpmon.pipeline.issuing import NO_LEVEL, Issuer
from cpmon.pipeline.pipeline import Pipeline
from cpmon.pipeline.sample import Rows, Sample
from cpmon.pipeline.transaction import Transaction
from cpmon.plugin.kinds import Setup
from cpmon.plugin.observers import Calibration
from cpmon.plugin.recipe import Recipe

_FEW = 32
IDLE_ROWS, IDLE_DAYS, _DAY = 10_000, 7, 86_400.0
"""A version is left behind once others have made so many predictions since its last, over at least a day if rows
have times, or else after so many days."""


def is_left_behind(own: Any, other: Any) -> bool:
    """Whether another version has taken over from this one. Both are rows of the ledger's parts."""
    later, time = other["last_row"] - own["last_row"], other["stamp"] - own["stamp"]
    return bool((later >= IDLE_ROWS and not time < _DAY) or (later > 0 and time >= IDLE_DAYS * _DAY))


class Part(NamedTuple):
    """One model version of one group. Its number is its row in the tables of the ledger, the gate and the watchers."""

    number: int
    group: int
    version: int
    pipelines: list[Pipeline]
    """One for each alpha, or none if the monitor only audits."""


class Stages(NamedTuple):
    """What all parts of a monitor share."""

    layout: Layout
    ledger: Ledger
    gate: Gate
    issuer: Issuer
    backlog: Backlog
    transaction: Transaction


class Router(Stateful):
    """A monitor's parts. Most monitors have only the first, whose rows name no group and no version."""

    state = {"free": "_free", "dropped": "dropped", "retired": "retired"}

    def __init__(self, stages: Stages, recipes: Sequence[Recipe], setups: Sequence[Setup]) -> None:
        self._layout, self._ledger, self._gate, self._issuer, self._backlog, self._transaction = stages
        self._plans = list(zip(recipes, setups, strict=True)) if self._layout.forecasts else []
        self._narrowest_first = sorted(range(len(self._plans)), key=lambda level: -recipes[level].alpha)
        self.groups: dict[int, dict[int, Part]] = {}
        """The parts of each group by version, oldest first."""
        self.numbered: dict[int, Part] = {}
        """The latest part to have each number. Those of dropped versions are in `_free`."""
        self._free: list[int] = []
        self.just_dropped: set[int] = set()
        """The free numbers whose last events have yet to be watched. No new part may take one."""
        self.dropped = {"predictions": 0, "expired": 0}
        """The totals of the versions that have been dropped."""
        self.retired: list[int] = []
        """The numbers of the parts whose version the user has ended."""
        self.calibrated: list[Pipeline] = []
        """The pipelines that this call has calibrated on given rows."""
        self._spoilt: set[Pipeline] = set()
        """The pipelines whose plugins have failed on their sample, which the next calibration rows replace."""

    def parts(self) -> Iterator[Part]:
        return (part for versions in self.groups.values() for part in versions.values())

    def shortfall(self) -> int:
        """Return how many rows a finite set takes if any pipeline in `calibrated` has fewer, and empty that list."""
        fresh, self.calibrated = self.calibrated, []
        return max(
            (each.forecaster.active().shortfall() or 0 for each in fresh if each.forecaster), default=0
        )

    # Live events

    def run(self, block: Block, start: int, all_teach: bool) -> None:
        """Issue the sets of a block that lies on the backlog's page from `start` on."""
        if not self._plans:
            self._issuer.echo(block)
            return
        numbers = None if len(self.numbered) == 1 else block.tags["part"]
        if numbers is None or (len(numbers) <= _FEW and len(set(numbers.tolist())) == 1):
            ends = self._run_part(self.numbered[0 if numbers is None else numbers.item(0)], block, all_teach)
        else:
            ends = []
            for number, places in split(numbers):
                own = block if len(places) == len(numbers) else block.take(places)
                found = self._run_part(self.numbered[number], own, all_teach)
                ends += [(int(places[cut - 1]) + 1, notice) for cut, notice in found]
        if ends:
            for cut, notice in sorted(ends, key=lambda end: end[0]):
                self._backlog.notify(notice, start + cut)

    def _run_part(self, part: Part, block: Block, all_teach: bool) -> list[tuple[int, Notice]]:
        """Run each alpha, so that wider sets hold narrower ones. Returns a notice of each warm-up that ends."""
        transaction, inner, ends = self._transaction, NO_LEVEL, []
        for level in self._narrowest_first:
            pipeline = part.pipelines[level]
            if transaction.failed:
                transaction.repair(pipeline)
            if pipeline.warm_up is None:
                forecasts: Sequence[Any] = transaction.run(pipeline, pipeline.run, block, all_teach)
            else:
                rows, categorical = self._count(part, "predictions"), self._layout.categorical
                forecasts, end = transaction.run(pipeline, pipeline.run_warm_up, block, rows, categorical)
                ends += [(end[0], Notice("restart", (part.number, end[1]), level))] if end else []
            for forecast in forecasts:
                self._issuer.issue(forecast, level, inner)
            inner = level
        return ends

    def prepare(self, event: Floats) -> None:
        """Make the part of a prediction ready to take it: add the part if it is new, and calibrate it."""
        part, call = self.part(*codes(event[[GROUP, VERSION]]).tolist()), self._transaction.call
        moment = self._count(part, "predictions"), self._count(part, "last_row")
        for level, pipeline in enumerate(part.pipelines):
            self._transaction.repair(pipeline)
            if pipeline.forecaster or pipeline.warm_up:
                continue
            try:
                calibration = self._transaction.run(
                    pipeline, pipeline.start, *moment, self._layout.categorical
                )
            except Exception:
                # The call is rolled back, but rows on which a plugin fails must not block all later ones.
                self._spoilt.update(part.pipelines)
                raise
            self._spoilt.discard(pipeline)
            if calibration and calibration.rows:
                self._backlog.notify(Notice("restart", (part.number, calibration), level))
                self._transaction.append(self.calibrated, pipeline)
                self._gate.take_reference(part.number, call, calibration.rows.outputs)
        self._ledger.parts.edit(part.number, call)["ready"] = True

    # Calibration rows

    def calibrate(self, events: Floats) -> Ints:
        """Hand labelled rows to the part that they name, or to all if they name none. Returns their outcomes."""
        events[np.isnan(events[:, LABEL]) & (events[:, FAULT] == 0), FAULT] = NO_LABEL
        faults, contents = admission.inspect(events, self._ledger.limits)
        outcomes, sound = Outcome.BAD_FIELD + faults, np.flatnonzero(faults == 0)
        propensity = events[:, LABEL_PROPENSITY]
        propensity = np.where(propensity >= admission.SMALLEST_PROPENSITY, propensity, np.nan).astype(
            np.float32
        )
        for code, among in split(codes(events[sound, GROUP]) << 32 | codes(events[sound, VERSION])):
            (group, version), places = divmod(code, 2**32), sound[among]
            own = events if len(places) == len(events) else events[places]
            rows = Rows.of_events(
                own, contents[places], propensity[places].astype(float), self._layout.block_widths
            )
            self.part(group, version)
            parts = self.parts() if group == NONE else self.groups[group].values()
            outcomes[places] = self._collect(
                [part for part in parts if version in (NONE, part.version)], rows
            )
        if self._layout.classes:
            outcomes[(outcomes == Outcome.ISSUED) & (events[:, LABEL] < 0)] = Outcome.UNKNOWN_CLASS
        return outcomes

    def _collect(self, parts: list[Part], rows: Rows) -> Ints:
        """Add rows to each part's sample. Parts that have the same sample go on sharing it."""
        added: dict[Sample | None, tuple[Sample, Ints]] = {}
        for part in parts:
            for level, pipeline in enumerate(part.pipelines):
                self._transaction.repair(pipeline)
                before = pipeline.sample if pipeline.collecting and pipeline not in self._spoilt else None
                if before not in added:
                    added[before] = (before or Sample()).plus_distinct(rows)
                sample, outcomes = added[before]
                self._give(part, level, sample, collecting=True)
        return outcomes

    def _give(self, part: Part, level: int, sample: Sample, collecting: bool) -> None:
        transaction, pipeline = self._transaction, part.pipelines[level]
        transaction.run(pipeline, pipeline.take_sample, sample, collecting)
        if pipeline in self._spoilt:
            transaction.set(self, "_spoilt", self._spoilt - {pipeline})
        self._ledger.parts.edit(part.number, transaction.call)["ready"] = False
        self._announce(part, level)

    def _announce(self, part: Part, level: int | None) -> None:
        calibration = Calibration(self._count(part, "predictions"), self._count(part, "last_row"))
        self._backlog.notify(Notice("restart", (part.number, calibration), level))

    # Adding and dropping parts

    def part(self, group: int, version: int) -> Part:
        """Return a part. A new one starts from its group's latest calibration rows, or else from the monitor's."""
        versions, transaction = self.groups.get(group, {}), self._transaction
        if version in versions:
            return versions[version]
        elders = [*reversed(versions.values()), *([self.numbered[0]] if self.numbered else [])]
        free = (each for each in self._free if each not in self.just_dropped and self._ledger.is_unused(each))
        number = next(free, len(self.numbered))
        part = self._build(number, group, version)
        self._ledger.add_part(number, group, version, transaction.call)
        self._gate.start_part(number, transaction.call)
        if number in self._free:
            transaction.set(self, "_free", [each for each in self._free if each != number])
        transaction.put(self.numbered, number, part)
        self._announce(part, None)
        for level in range(len(part.pipelines)):
            for elder in (each.pipelines[level] for each in elders):
                transaction.repair(elder)
                if len(elder.sample) and not elder.warm_up:
                    self._give(part, level, elder.sample, collecting=False)
                    break
        transaction.put(self.groups, group, self._with_room(versions, version) | {version: part})
        return part

    def _with_room(self, versions: dict[int, Part], newcomer: int) -> dict[int, Part]:
        """Return a group's versions, less the one to drop if they are at the cap: the oldest, or a finished one."""
        if not versions:
            return versions
        # A version that makes no predictions has no clock of its own to expire them by.
        latest = max(versions.values(), key=lambda part: self._count(part, "last_row"))
        now, transaction = float(self._ledger.parts.rows["stamp"][latest.number]), self._transaction
        for part in versions.values():
            self._ledger.expire(part.number, now, transaction.call, self._layout.config.max_pending)
        named = [part for part in versions.values() if part.version != NONE]
        if newcomer == NONE or len(named) < self._layout.config.max_versions:
            return versions

        # A version that is still serving has nothing pending either, if its labels come at once.
        rows = self._ledger.parts.rows
        done = [
            part
            for part in named
            if not rows["pending"][part.number]
            and any(is_left_behind(rows[part.number], rows[other.number]) for other in versions.values())
        ]
        oldest = min(done or named, key=lambda part: self._count(part, "last_row"))
        self._ledger.drop_part(oldest.number, transaction.call)
        self._gate.start_part(oldest.number, transaction.call)
        self._backlog.notify(Notice("forget", (oldest.number,)))
        transaction.set(
            self, "dropped", {key: count + self._count(oldest, key) for key, count in self.dropped.items()}
        )
        transaction.set(self, "_free", [*self._free, oldest.number])
        transaction.set(self, "just_dropped", self.just_dropped | {oldest.number})
        transaction.put(self.numbered, oldest.number, oldest._replace(pipelines=[]))
        return {version: part for version, part in versions.items() if part is not oldest}

    def _build(self, number: int, group: int, version: int) -> Part:
        pipelines = [Pipeline(recipe, setup, keeps_sample=version != NONE) for recipe, setup in self._plans]
        return Part(number, group, version, pipelines)

    def _count(self, part: Part, name: str) -> int:
        return int(self._ledger.parts.versions[name][part.number, 0])

    def export(self) -> dict[str, Any]:
        parts = [
            {
                "number": number,
                "group": group,
                "version": version,
                "pipelines": [each.export() | {"sample": each.sample.export()} for each in pipelines],
            }
            for number, group, version, pipelines in self.parts()
        ]
        return super().export() | {"parts": parts}

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self.numbered = {number: Part(number, NONE, NONE, []) for number in self._free}
        for each in saved["parts"]:
            part = self.numbered[each["number"]] = self._build(each["number"], each["group"], each["version"])
            self.groups.setdefault(part.group, {})[part.version] = part
            for pipeline, state in zip(part.pipelines, each["pipelines"], strict=True):
                pipeline.restore(state | {"sample": Sample.restored(state["sample"])})
