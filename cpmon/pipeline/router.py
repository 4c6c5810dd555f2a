"""Makes a part for each group and model version that rows name, and sends each event to its part's pipelines."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cpmon.engine import admission, inspection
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
from cpmon.engine.records import NONE
from cpmon.engine.state import Stateful
from cpmon.errors import InputError
from cpmon.pipeline.backlog import Notice
from cpmon.pipeline.calibrator import Calibrator
from cpmon.pipeline.issuing import NO_LEVEL
from cpmon.pipeline.parts import Part, Stages, is_left_behind
from cpmon.pipeline.pieces import Piece, Pieces
from cpmon.pipeline.pipeline import Pipeline
from cpmon.pipeline.sample import Rows, Sample
from cpmon.plugin.kinds import Setup
from cpmon.plugin.recipe import Recipe

_FEW = 32
__all__ = ["Part", "Router", "Stages", "is_left_behind"]


class Router(Stateful):
    """A monitor's parts. Most monitors have only the first, whose rows name no group and no version."""

    state = {
        "free": "_free",
        "dropped": "dropped",
        "retired": "retired",
        "calibrator": "calibrator",
        "pieces": "_pieces",
    }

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
        self.calibrator, self._pieces = Calibrator(stages), Pieces(self._transaction)

    def parts(self) -> Iterator[Part]:
        return (part for versions in self.groups.values() for part in versions.values())

    def serving(self) -> list[Part]:
        """Return the parts that have predicted, and whose version has been neither retired nor left behind."""
        rows, retired, found = self._ledger.parts.rows, set(self.retired), []
        for versions in self.groups.values():
            used = [part for part in versions.values() if self._count(part, "predictions")]
            used = [part for part in used if part.number not in retired]
            found += [
                part
                for part in used
                if not any(is_left_behind(rows[part.number], rows[other.number]) for other in used)
            ]
        return found

    def notes(self) -> list[str]:
        """Return a sentence on each calibration that has not taken effect."""
        return [*self._pieces.notes(), *self.calibrator.notes(self.serving)]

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
        part = self.part(*codes(event[[GROUP, VERSION]]).tolist())
        if part.number in self.retired:
            self._unretire(part)
        self.calibrator.start(part)

    # Calibration rows

    def calibrate(self, events: Floats, piece: Piece | None = None) -> Ints:
        """Hand labelled rows to the part that they name, or to all if they name none. Returns their outcomes."""
        if piece:
            self._pieces.begin(piece)
        events[np.isnan(events[:, LABEL]) & (events[:, FAULT] == 0), FAULT] = NO_LABEL
        faults, contents = inspection.inspect(events, self._ledger.limits)
        outcomes, sound = Outcome.BAD_FIELD + faults, np.flatnonzero(faults == 0)
        propensity = events[:, LABEL_PROPENSITY]
        propensity = np.where(propensity >= admission.SMALLEST_PROPENSITY, propensity, np.nan).astype(
            np.float32
        )
        for target, among in split(codes(events[sound, GROUP]) << 32 | codes(events[sound, VERSION])):
            places = sound[among]
            own = events if len(places) == len(events) else events[places]
            rows = Rows.of_events(
                own, contents[places], propensity[places].astype(float), self._layout.block_widths
            )
            outcomes[places] = (self._pieces.add if piece else self._collect)(target, rows)
        for target, rows in self._pieces.release() if piece else ():
            self._collect(target, rows)
        if self._layout.classes:
            outcomes[(outcomes == Outcome.ISSUED) & (events[:, LABEL] < 0)] = Outcome.UNKNOWN_CLASS
        return outcomes

    def _collect(self, target: int, rows: Rows) -> Ints:
        group, version = divmod(target, 2**32)
        self.part(group, version)
        parts = self.parts() if group == NONE else self.groups[group].values()
        return self.calibrator.collect([part for part in parts if version in (NONE, part.version)], rows)

    # Adding, retiring and dropping parts

    def retire(self, version: str | None) -> None:
        """End a version in every group, until it predicts again. None stands for the rows that name no version."""
        name = self._layout.versions.name
        known = [part for part in self.parts() if part.version != NONE or self._count(part, "predictions")]
        if not (ended := [part.number for part in known if name(part.version) == version]):
            raise unknown_version(version, [name(part.version) for part in known])
        self._transaction.set(self, "retired", sorted({*self.retired, *ended}))
        for number in ended:
            # The ledger then stops at the part's next prediction, and `prepare` brings it back.
            self._ledger.parts.edit(number, self._transaction.call)["ready"] = False

    def _unretire(self, part: Part) -> None:
        self._transaction.set(self, "retired", [each for each in self.retired if each != part.number])

    def part(self, group: int, version: int) -> Part:
        """Return a part. A new one starts from its group's latest calibration rows, or else from the monitor's."""
        versions, transaction = self.groups.get(group, {}), self._transaction
        if version in versions:
            return versions[version]
        elders = [*reversed(versions.values())]
        elders.sort(key=self._is_idle)
        elders += [self.numbered[0]] if self.numbered else []
        free = (each for each in self._free if each not in self.just_dropped and self._ledger.is_unused(each))
        number = next(free, len(self.numbered))
        part = self._build(number, group, version)
        self._ledger.add_part(number, group, version, transaction.call)
        self._gate.start_part(number, transaction.call)
        if reused := number in self._free:
            transaction.set(self, "_free", [each for each in self._free if each != number])
        transaction.put(self.numbered, number, part)
        self.calibrator.welcome(part, elders, reused)
        transaction.put(self.groups, group, self._with_room(versions, version) | {version: part})
        return part

    def _is_idle(self, part: Part) -> bool:
        """Whether a part is retired, or only holds a calibration for others."""
        return part.number in self.retired or (part.version == NONE and not self._count(part, "predictions"))

    def _with_room(self, versions: dict[int, Part], newcomer: int) -> dict[int, Part]:
        """Return a group's versions, less the one to drop if they are at the cap: a finished, retired or old one."""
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
        ended = [part for part in named if part.number in self.retired]
        oldest = min(done or ended or named, key=lambda part: self._count(part, "last_row"))
        self._unretire(oldest)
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
        pipelines = [Pipeline(recipe, setup) for recipe, setup in self._plans]
        return Part(number, group, version, pipelines)

    def _count(self, part: Part, name: str) -> int:
        return part.tally(self._ledger, name)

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


def unknown_version(version: str | None, known: Sequence[str | None]) -> InputError:
    names = [repr(name) for name in dict.fromkeys(reversed(known))]
    others = f"the monitor has {', '.join(names[:10])}{', ...' * (len(names) > 10)}"
    return InputError(
        f"there is no version {version!r} to retire; {others if any(known) else 'no row has had a model_version'}"
    )
