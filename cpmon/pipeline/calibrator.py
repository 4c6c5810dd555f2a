"""Gives parts their calibration rows, and sees that too few of them never replace a calibration that works."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cpmon.engine.jit import Ints
from cpmon.engine.state import Stateful
from cpmon.errors import InputError
from cpmon.pipeline.backlog import Notice
from cpmon.pipeline.parts import Part, Stages
from cpmon.pipeline.pipeline import Pipeline
from cpmon.pipeline.recent import RecentLabels
from cpmon.pipeline.results import Receipt
from cpmon.pipeline.sample import MOST, Rows, Sample, coverable, ten_misses, usual_size
from cpmon.plugin.observers import Calibration


class Recalibration(NamedTuple):
    """What `recalibrate` did. Each part that serves is in one of the lists, as `group`, `model_version` and `rows`."""

    calibrated: list[dict[str, Any]]
    too_few: list[dict[str, Any]]
    """The parts that keep their calibration. Each also says how many rows are `needed`."""

    def notes(self) -> list[str]:
        """Return a sentence on each list that is not empty."""
        notes = []
        if done := self.calibrated:
            notes.append(
                f"Recalibrated on {sum(each['rows'] for each in done):,} labelled rows{_naming(done)}."
            )
        if short := self.too_few:
            notes.append(
                f"Not recalibrated{_naming(short)}: there are {max(each['rows'] for each in short):,} usable labelled "
                f"rows, and {short[0]['needed']:,} are needed. The calibration in use stays."
            )
        return notes


def check_usable(receipt: Receipt, advice: Callable[[], str]) -> None:
    """Refuse calibration rows of which none was accepted."""
    if not receipt.accepted:
        raise InputError(f"no calibration row is usable: {receipt.reasons}. {advice()}".rstrip(". "))


def _naming(parts: list[dict[str, Any]]) -> str:
    names = ["/".join(filter(None, (each["group"], each["model_version"]))) for each in parts]
    return f" for {', '.join(filter(None, names[:5]))}{', ...' * (len(names) > 5)}" if any(names) else ""


class Calibrator(Stateful):
    """Calibration rows add up until a part's next prediction, at which its plugins are calibrated on them."""

    state = {"recent": "recent", "first_rows": "_first_rows", "refusals": "_refusals"}

    def __init__(self, stages: Stages) -> None:
        self._layout, self._ledger, self._gate, _, self._backlog, self._transaction = stages
        config = self._layout.config
        size = max(usual_size(min(config.alpha)), min(config.warmup or 0, MOST))
        self.recent = RecentLabels(size, config.seed, self._transaction)
        self.started: list[Pipeline] = []
        """The pipelines that this call has calibrated on given rows."""
        self.refused: list[str] = []
        """A warning for each part whose calibration rows this call has turned down."""
        self._spoilt: set[Pipeline] = set()
        """The pipelines whose plugins have failed on their sample, which the next calibration rows replace."""
        # These three go by the part's number, as text.
        self._drafts: dict[str, Sample | None] = {}
        """Rows that are still too few to replace a calibration that works."""
        self._refusals: dict[str, str | None] = {}
        """Why a part's last calibration rows were turned down."""
        self._first_rows: dict[str, int] = {}
        """The first prediction after the user's latest calibration. Earlier ones may be another model's."""

    def shortfall(self) -> int:
        """Return how many rows a finite set takes if any pipeline in `started` has fewer, and empty that list."""
        fresh, self.started = self.started, []
        return max(
            (each.forecaster.active().shortfall() or 0 for each in fresh if each.forecaster), default=0
        )

    def notes(self, serving: Callable[[], list[Part]]) -> list[str]:
        parts = serving() if any(self._refusals.values()) else []
        return list(dict.fromkeys(filter(None, (self._refusals.get(str(each.number)) for each in parts))))[:5]

    def collect(self, parts: Sequence[Part], rows: Rows) -> Ints:
        """Add rows to each part's sample, and return their outcomes. Parts that share a sample go on sharing it."""
        transaction, added = self._transaction, dict[Sample | None, tuple[Sample, Ints]]()
        for part in parts:
            key, needed, first = str(part.number), self._needed(part), part.pipelines[0]
            before = first.sample if first.collecting and first not in self._spoilt else self._drafts.get(key)
            if before not in added:
                added[before] = (before or Sample()).plus_distinct(rows)
            sample, outcomes = added[before]
            if needed and self._usable(sample) < needed:
                transaction.put(self._drafts, key, sample)
                self._ledger.parts.edit(part.number, transaction.call)["ready"] = False
            else:
                self._reset(key, part.tally(self._ledger, "predictions"))
                self._give(part, sample, collecting=True)
        return outcomes

    def welcome(self, part: Part, elders: Sequence[Part], reused: bool) -> None:
        """Give a new part the calibration rows of the first elder that has any."""
        if reused:
            self._reset(str(part.number), 0)
            self.recent.forget(part.number)
        self._announce(part, None)
        for level in range(len(part.pipelines)):
            for elder in (each.pipelines[level] for each in elders):
                self._transaction.repair(elder)
                if len(elder.sample) and not elder.warm_up:
                    self._give(part, elder.sample, False, [level], elder.bequeath())
                    break

    def start(self, part: Part) -> None:
        """Get a part ready for its next prediction, which ends the collecting of rows."""
        transaction, key = self._transaction, str(part.number)
        if draft := self._drafts.get(key):
            refusal = (
                f"The last calibration had {self._usable(draft):,} usable rows, and a finite set takes at least "
                f"{self._needed(part):,}, so the one before it stays in use. If it came in several calls while "
                "predictions went on, number them with piece."
            )
            transaction.put(self._drafts, key, None)
            transaction.put(self._refusals, key, refusal)
            transaction.append(self.refused, refusal)
        try:
            self._calibrate(part)
        except Exception:
            # The call is rolled back, but rows on which a plugin fails must not block all later ones.
            self._spoilt.update(part.pipelines)
            raise
        self._spoilt.difference_update(part.pipelines)
        self._ledger.parts.edit(part.number, transaction.call)["ready"] = True

    def recalibrate(self, parts: Sequence[Part], last: int | None) -> Recalibration:
        """Calibrate each of these parts on its own latest labelled rows, now, if it has enough."""
        layout, result = self._layout, Recalibration([], [])
        first_rows = {part.number: self._first_rows.get(str(part.number), 0) for part in parts}
        found = self.recent.rows(first_rows, last or self.recent.size)
        enough = min(ten_misses(min(layout.config.alpha)), last or self.recent.size)
        for part in parts:
            sample = Sample().plus(found[part.number]) if part.number in found else Sample()
            needed = max(enough, self._needed(part), *(each.rows_needed() for each in part.pipelines))
            names = {
                "group": layout.groups.name(part.group),
                "model_version": layout.versions.name(part.version),
            }
            if (usable := self._usable(sample)) < needed:
                result.too_few.append(names | {"rows": usable, "needed": needed})
                continue
            self._reset(str(part.number), first_rows[part.number])
            self._give(part, sample, collecting=False)
            self._calibrate(part)
            result.calibrated.append(names | {"rows": len(sample)})
        return result

    def _needed(self, part: Part) -> int:
        """Return how many rows it takes to replace what works in this part, or 0 if nothing does."""
        for pipeline in part.pipelines:
            self._transaction.repair(pipeline)
        working = (each for each in part.pipelines if each.works() and each not in self._spoilt)
        return max((each.rows_needed() for each in working), default=0)

    def _usable(self, sample: Sample) -> int:
        seed, classify = self._layout.config.seed, self._layout.schema.classify
        return int(coverable(sample.block(seed), classify).sum()) if len(sample) else 0

    def _reset(self, key: str, first_row: int) -> None:
        for table in self._drafts, self._refusals:
            if table.get(key):
                self._transaction.put(table, key, None)
        if first_row != self._first_rows.get(key, 0):
            self._transaction.put(self._first_rows, key, first_row)

    def _give(
        self,
        part: Part,
        sample: Sample,
        collecting: bool,
        levels: Sequence[int] = (),
        legacy: dict[str, Any] | None = None,
    ) -> None:
        transaction = self._transaction
        for level in levels or range(len(part.pipelines)):
            pipeline = part.pipelines[level]
            transaction.run(pipeline, pipeline.take_sample, sample, collecting, legacy)
            if pipeline in self._spoilt:
                transaction.set(self, "_spoilt", self._spoilt - {pipeline})
            self._announce(part, level)
        self._ledger.parts.edit(part.number, transaction.call)["ready"] = False

    def _calibrate(self, part: Part) -> None:
        transaction, moment = self._transaction, self._moment(part)
        for level, pipeline in enumerate(part.pipelines):
            transaction.repair(pipeline)
            if pipeline.forecaster or pipeline.warm_up:
                continue
            calibration = transaction.run(pipeline, pipeline.start, *moment, self._layout.categorical)
            if calibration and calibration.rows:
                self._backlog.notify(Notice("restart", (part.number, calibration), level))
                transaction.append(self.started, pipeline)
                self._gate.take_reference(part.number, transaction.call, calibration.rows.outputs)

    def _announce(self, part: Part, level: int | None) -> None:
        self._backlog.notify(Notice("restart", (part.number, Calibration(*self._moment(part))), level))

    def _moment(self, part: Part) -> tuple[int, int]:
        return part.tally(self._ledger, "predictions"), part.tally(self._ledger, "last_row")

    def export(self) -> dict[str, Any]:
        return super().export() | {
            "drafts": {key: each.export() for key, each in self._drafts.items() if each}
        }

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._drafts = {key: Sample.restored(rows) for key, rows in saved["drafts"].items()}
