"""The way of an event: through the ledger, the plugins and the audit, as one step that fails or succeeds whole."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from cpmon.engine.block import Block
from cpmon.engine.events import FAULT, KIND, LABEL, PREDICTION
from cpmon.engine.jit import Array, Floats, Ints
from cpmon.engine.ledger import Ledger
from cpmon.engine.pending import SCRATCH, Pending
from cpmon.engine.state import Stateful, duplicate
from cpmon.errors import CalibrationWarning
from cpmon.forecaster import Forecaster, WarmUp
from cpmon.kinds import Setup
from cpmon.logs.layout import Layout
from cpmon.recipe import Recipe
from cpmon.regime.audit import BASELINE, CELLS, HISTORY, NO_FORECAST, OWN, SERVED_ALREADY, Audit, Forecast

JOURNAL = 512
"""After this many events the plugins' state is copied anew. A failed call is undone from that copy."""
DAY = 86_400.0

Pieces = list[tuple[Block, Forecast]]


class Fed(NamedTuple):
    """What became of some events."""

    answers: Floats
    """One for each prediction among them."""
    fates: Ints
    notable: int
    """How many of the fates need reporting."""
    block: Block
    marks: Array
    """For each event of the block, its mark under each watched method."""


class Track(Stateful):
    """One model's pending predictions, plugins and score sheet."""

    state = ("ledger", "audit", "since", "calibration", "categorical", "changes", "stale_sample")

    def __init__(self, layout: Layout, recipe: Recipe | None) -> None:
        config = layout.config
        self._layout, self._recipe = layout, recipe
        self.ledger = self._ledger()
        self.audit = Audit(config.alpha, layout.classes is not None, layout.cells, layout.forecasts)
        self.forecaster: Forecaster | WarmUp | None = None
        self.since = 0
        """The first prediction of the present calibration. Labels of earlier ones are judged, and teach nothing."""
        self.calibration = 0
        """How many rows the present calibration has, so far."""
        self.categorical: list[bool] = []
        self.changes: list[dict[str, Any]] = []
        self.stale_sample = False
        """Whether plugins have failed on the calibration rows, so that new ones replace them."""
        self._sample: list[Block] = []
        self._intake: Ledger | None = None
        self._checkpoint: dict[str, Any] | None = None
        self._journal: list[Block] = []
        self._budget, self._broken = -1, False

    def _ledger(self) -> Ledger:
        config, days = self._layout.config, self._layout.config.max_age_days
        age = np.inf if days is None else days * DAY
        return Ledger(self._layout.shape(), CELLS + self._layout.cells, config.max_pending, age)

    def calibrate(self, events: Floats) -> Ints:
        """Collect labelled rows, on which the next prediction calibrates the plugins. Returns their fates.

        Once predictions have been made, they start a new calibration.
        """
        events[np.isnan(events[:, LABEL]) & (events[:, FAULT] == 0), FAULT] = LABEL
        fresh = self._intake is None or self.stale_sample
        intake = self._ledger() if fresh or self._intake is None else self._intake
        intake.make_room(len(events), ())
        block, fates, _ = intake.admit(events)
        if len(block):
            if fresh:
                self.forecaster, self._intake, self._sample, self.calibration = None, intake, [], 0
                self.since, self.stale_sample = self.ledger.count("predictions"), False
                self.audit.restart(self.since, None, (OWN, BASELINE, SERVED_ALREADY))
                self._forget()
            self._collect(block)
        return fates

    def feed(self, events: Floats) -> Fed:
        """Take in events. If a plugin fails, nothing has changed."""
        begins = len(events) > self._budget and self._prepare(events)
        block, fates, notable = self.ledger.admit(events)
        self._budget -= len(events)
        forecaster = self.forecaster
        try:
            if type(forecaster) is WarmUp:
                issued, marks = self._warm_up(forecaster, block)
            else:
                issued, marks = self._judge(self._forecast(forecaster, self.since, block))
        except BaseException:
            self.ledger.undo()
            self._budget, self._broken = -1, True
            raise

        if self._budget < 0:
            self._forget()
        else:
            self._journal.append(block)
        if type(forecaster := self.forecaster) is Forecaster and forecaster.changes:
            self.changes, forecaster.changes = (self.changes + forecaster.changes)[-HISTORY:], []
        fed = Fed(self.ledger.answer(events, fates, issued), fates, notable, block, marks)
        if begins and (shortfall := self.shortfall()):
            warnings.warn(shortfall, CalibrationWarning, stacklevel=4)
        return fed

    def shortfall(self) -> str | None:
        """Say how many scores are needed, if there are too few for a finite set."""
        if isinstance(self.forecaster, Forecaster) and (needed := self.forecaster.active().shortfall()):
            return (
                f"There are too few calibration rows, so sets are infinite: at least {needed:,} are needed."
            )
        return None

    def _prepare(self, events: Floats) -> bool:
        """Make room for the events, and copy the state to return to. Returns whether plugins were calibrated."""
        self.mend()
        begins = self.forecaster is None and self._recipe is not None and PREDICTION in events[:, KIND]
        if begins and self._sample:
            self.stale_sample = True
            self._adopt(self._calibrated(self._sample, self.since), self.since)
        elif begins:
            self.forecaster = self._build(WarmUp)
        if len(events) > self.ledger.room:
            tables = [self.audit.pending] + ([self.forecaster.pending] if self.forecaster else [])
            self.ledger.make_room(len(events), tables)
        self._forget()
        if self.forecaster:
            self._checkpoint = duplicate(self.forecaster.export())
        if self.forecaster or self._recipe is None:
            self._budget = min(JOURNAL, self.ledger.room)
        return begins

    def _forget(self) -> None:
        self._checkpoint, self._journal, self._budget, self._broken = None, [], -1, False

    def mend(self) -> None:
        """After a failed call, bring the plugins back to where they were before it."""
        if self._broken and self.forecaster and self._checkpoint is not None:
            self.forecaster.restore(duplicate(self._checkpoint))
            for block in self._journal:
                self._forecast(self.forecaster, self.since, block)
            if isinstance(self.forecaster, Forecaster):
                self.forecaster.changes = []
        self._broken = False

    def _forecast(self, forecaster: Forecaster | WarmUp | None, since: int, block: Block) -> Pieces:
        if forecaster is None or not len(block.slot):
            return [(block, NO_FORECAST)]
        if not since or (current := block.row >= since).all():
            return forecaster.run(block)
        if not current.any():
            return [(block, NO_FORECAST)]
        # The plugins see current events only. Their forecast is then spread over the whole block.
        pieces = forecaster.run(block.take(current))
        fields = [
            [np.broadcast_to(part, (len(piece), *part.shape[1:])) for part in each] for piece, each in pieces
        ]
        places = np.maximum(np.cumsum(current) - 1, 0)
        return [(block, Forecast(*(np.concatenate(parts)[places] for parts in zip(*fields, strict=True))))]

    def _judge(self, pieces: Pieces) -> tuple[Floats, Array]:
        if len(pieces) == 1:
            return self.audit.run(*pieces[0])
        answers, marks = zip(*(self.audit.run(*piece) for piece in pieces), strict=True)
        return np.concatenate(answers), np.concatenate(marks)

    def _warm_up(self, warming: WarmUp, block: Block) -> tuple[Floats, Array]:
        """Issue sets from the labels so far, and calibrate the plugins at the label that completes the sample."""
        missing, labels = self._layout.config.warmup - self.calibration, np.flatnonzero(block.is_label)
        cut = labels[missing - 1] + 1 if len(labels) >= missing else len(block)
        head, tail = block.take(slice(cut)), block.take(slice(cut, None))
        pieces = self._forecast(warming, 0, head)
        if len(labels) < missing:
            self._collect(head)
            return self._judge(pieces)

        since = self.ledger.count("predictions") - int(np.count_nonzero(~tail.is_label))
        forecaster = self._calibrated([*self._sample, head.take(head.is_label)], since)
        later = self._forecast(forecaster, since, tail)
        self._collect(head)
        first = self._judge(pieces)
        self._adopt(forecaster, since)
        second = self._judge(later)
        return np.concatenate([first[0], second[0]]), np.concatenate([first[1], second[1]])

    def _collect(self, block: Block) -> None:
        if count := int(np.count_nonzero(block.is_label)):
            self._sample.append(block.take(block.is_label))
            self.calibration += count
            if len(self._sample) > 64:
                self._sample = [Block.join(self._sample)]

    def _calibrated(self, sample: list[Block], since: int) -> Forecaster:
        rows = Block.join(sample)
        rows.slot[:], rows.row = SCRATCH, np.arange(-len(rows), 0)
        self.categorical = [bool(kind) for kind in self._layout.categorical]
        forecaster = self._build(Forecaster)
        assert isinstance(forecaster, Forecaster)
        forecaster.calibrate(rows, since)
        return forecaster

    def _adopt(self, forecaster: Forecaster, since: int) -> None:
        self.forecaster, self.since, self._sample, self._intake = forecaster, since, [], None
        self.stale_sample = False
        self.audit.restart(since, self.calibration, (OWN, BASELINE))
        self._forget()

    def _build(self, kind: type[Forecaster | WarmUp]) -> Forecaster | WarmUp:
        layout, config = self._layout, self._layout.config
        assert self._recipe is not None
        setup = Setup(
            config.alpha,
            config.seed,
            layout.classes is not None,
            layout.schema.classes,
            tuple(layout.features),
            np.array(self.categorical or [False] * len(layout.features), np.bool_),
            layout.indices,
            Pending(self.ledger.pending.capacity),
        )
        return (
            Forecaster(self._recipe, setup)
            if kind is Forecaster
            else WarmUp(self._recipe, setup, config.warmup)
        )

    def export(self) -> dict[str, Any]:
        self.mend()
        forecaster = self.forecaster
        return super().export() | {
            "sample": Block.join(self._sample).arrays() if self._sample else None,
            "intake": self._intake and self._intake.export(),
            "warming": isinstance(forecaster, WarmUp),
            "forecaster": forecaster and forecaster.export(),
            "columns": forecaster and forecaster.pending.export(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._sample = [Block.of(saved["sample"])] if saved["sample"] else []
        if saved["intake"]:
            self._intake = self._ledger()
            self._intake.restore(saved["intake"])
        if saved["forecaster"]:
            self.forecaster = self._build(WarmUp if saved["warming"] else Forecaster)
            self.forecaster.restore(saved["forecaster"])
            self.forecaster.pending.restore(saved["columns"])
