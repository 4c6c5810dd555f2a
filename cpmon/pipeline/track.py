"""The way of an event for one model at one alpha: through the ledger, the sieve, the plugins and the audit.

It has two steps. `attempt` runs all that can fail, and can be undone; `commit` issues the sets and counts.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cpmon.engine.block import CHANCE, Block
from cpmon.engine.events import FAULT, KIND, LABEL, NO_LABEL, PREDICTION, Outcome
from cpmon.engine.jit import Array, Floats, Ints
from cpmon.engine.ledger import Ledger
from cpmon.engine.pending import Pending
from cpmon.engine.picking import take_reference
from cpmon.engine.sieve import ALL_ORDINARY, MATURES, SAMPLED, Sieve
from cpmon.engine.state import Stateful
from cpmon.inputs.layout import Layout
from cpmon.pipeline.audit import CELLS, LISTED, METHODS, NO_FORECAST, NO_SETS, SERVED_ALREADY, Audit, Forecast
from cpmon.pipeline.forecaster import SMALL, Forecaster, WarmUp
from cpmon.pipeline.rewind import JOURNAL, Rewind
from cpmon.pipeline.sample import Quota, Sample, times_of
from cpmon.plugin.kinds import Regime, Setup
from cpmon.plugin.recipe import Recipe

DAY = 86_400.0


class Calibrated(NamedTuple):
    """Plugins that are ready to take over, and what is needed to build them again."""

    forecaster: Forecaster
    build: dict[str, Any]
    rows: Block


class Warming(NamedTuple):
    """What a block does for a warm-up: its labels, and if they complete it, the rest under the new plugins."""

    labels: Block
    rest: tuple[Calibrated, Block, Array, Forecast] | None


@dataclass(slots=True)
class Attempt:
    """A call that the plugins have taken, and that can still be undone."""

    fates: Ints
    notable: int
    admitted: Block
    """The block as the ledger made it; `block` is what the sieve made of that."""
    block: Block
    roles: Array
    forecast: Forecast
    warming: Warming | None


class Track(Stateful):
    """One model's pending predictions, plugins and score sheet."""

    state = ("ledger", "sieve", "audit", "sample", "quota", "calibration", "build", "changes")

    def __init__(self, layout: Layout, recipe: Recipe | None, alpha: float, keeps_sample: bool) -> None:
        """With `keeps_sample` the calibration rows are kept once used, for a later version to start from."""
        config, self.alpha = layout.config, alpha
        self._layout, self._recipe = layout, recipe
        self.ledger = self._ledger()
        self.sieve = Sieve(self.ledger, config.seed)
        self.apply_limits()
        self.audit = Audit(alpha, layout.scope(watches_logged=alpha == config.alpha[0]))
        self.forecaster: Forecaster | WarmUp | None = None
        self.sample, self.quota = Sample(), Quota(config.warmup, alpha)
        self._keeps_sample = keeps_sample
        self.calibration = 0
        """How many rows the present calibration has, so far."""
        self.build: dict[str, Any] = {"per": "pool", "categorical": [False] * len(layout.features)}
        self.changes: list[dict[str, Any]] = []
        self._intake: Ledger | None = None
        self._rewind: Rewind | None = None
        self._fleeting = False
        self._budget, self._most, self._broken = -1, 0, False
        """How many more events, and how many at once, can be taken without `_prepare`."""

    @property
    def warming(self) -> bool:
        return isinstance(self.forecaster, WarmUp)

    def shortfall(self) -> int | None:
        """Return how many calibration rows a finite set takes, if there are fewer."""
        return self.forecaster.active().shortfall() if isinstance(self.forecaster, Forecaster) else None

    def _ledger(self) -> Ledger:
        return Ledger(self._layout.shape(), CELLS + self._layout.cells)

    def apply_limits(self) -> None:
        """Take over the settings that may change while a monitor runs."""
        config, books = self._layout.config, self.ledger.books
        books["max_pending"], books["max_age"] = config.max_pending, DAY * (config.max_age_days or np.inf)
        self.sieve.sieves["given"] = np.nan if config.label_horizon is None else config.label_horizon

    def calibrate(self, events: Floats) -> Ints:
        """Collect labelled rows, on which the next prediction calibrates the plugins. Returns their fates.

        Once a prediction has been made, they start a new calibration.
        """
        events[np.isnan(events[:, LABEL]) & (events[:, FAULT] == 0), FAULT] = NO_LABEL
        intake = self._intake or self._ledger()
        intake.make_room(len(events))
        block, fates, _ = intake.admit(events)
        if len(block):
            issued = fates[:, 0] == Outcome.ISSUED
            block.is_label[:], block.label = True, events[issued, LABEL]
            if self._layout.classes:
                fates[issued & (events[:, LABEL] < 0), 0] = Outcome.UNKNOWN_CLASS
            self.start_from((self.sample if self._intake else Sample()).plus(block))
            self._intake = intake
        return fates

    def start_from(self, sample: Sample) -> None:
        """Drop what has been learned; the next prediction calibrates on these rows."""
        self.forecaster, self.sample, self.calibration = None, sample, len(sample)
        self.audit.restart(self.ledger.count("predictions"), None, METHODS)
        self.audit.watch_class(self.ledger.count("predictions"), -1)
        self._forget()

    def attempt(self, events: Floats) -> Attempt:
        """Run the plugins on the events. If one fails, nothing has changed."""
        if len(events) > self._budget or len(events) > self._most:
            self._prepare(events)
        self._budget -= len(events)
        admitted, fates, notable = self.ledger.admit(events, self._fleeting)
        block, roles, forecaster = admitted, ALL_ORDINARY, self.forecaster
        try:
            if self.ledger.detailed or self.sieve.active:
                block, roles = self.sieve.sift(block)
            if type(forecaster) is WarmUp:
                return Attempt(fates, notable, admitted, *self._warm_up(forecaster, block, roles))
            forecast = forecaster.run(block, roles) if forecaster else NO_FORECAST
        except BaseException:
            self.undo(admitted)
            raise
        return Attempt(fates, notable, admitted, block, roles, forecast, None)

    def undo(self, admitted: Block) -> None:
        self.ledger.undo()
        self.sieve.undo(admitted)
        self._budget, self._broken = -1, True

    def commit(
        self, events: Floats, attempt: Attempt, given: Floats = NO_SETS, exact: bool = False
    ) -> Floats:
        """Return an answer for each prediction among the events. For `given` and `exact`, see `Audit.run`."""
        block, roles, warming = attempt.block, attempt.roles, attempt.warming
        issued = self.audit.run(block, roles, attempt.forecast, given, exact)
        if self._budget < 0:
            self._forget()
        elif self._rewind:
            self._rewind.journal.append((block, roles))

        if warming:
            self.quota.count(times_of(warming.labels))
            self.sample = self.sample.plus(warming.labels)
            self.calibration += len(warming.labels)
            if warming.rest:
                calibrated, tail, tail_roles, later = warming.rest
                self._adopt(calibrated)
                done = int(np.count_nonzero(~block.is_label))
                issued = np.concatenate(
                    [issued[:done], self.audit.run(tail, tail_roles, later, given[done:], exact)]
                )
        if (
            type(self.forecaster) is Forecaster
            and (selector := self.forecaster.selector)
            and selector.changes
        ):
            fresh = [change | {"row": self.audit.renumber(change["row"])} for change in selector.changes]
            self.changes, selector.changes = (self.changes + fresh)[-LISTED:], []
        return self.ledger.answer(events, attempt.fates, issued)

    def mend(self) -> None:
        """After a failed call, bring the plugins back to where they were before it."""
        if self._broken and self._rewind:
            self._rewind.run()
        self._broken = False

    def rest(self) -> None:
        """Free the copy of the plugins' state. The next call makes a new one."""
        self.mend()
        if isinstance(self.forecaster, Forecaster):
            self.forecaster.catch_up()
        self._forget()

    def _prepare(self, events: Floats) -> None:
        """Calibrate if the time has come, make room for the events, and copy the state to return to."""
        self.mend()
        if self.forecaster is None and self._recipe and PREDICTION in events[:, KIND]:
            # Should a plugin fail on these rows, the next ones replace them.
            self._intake = None
            if len(self.sample):
                self._adopt(calibrated := self._calibrated(self.sample, self.ledger.count("predictions")))
                take_reference(self.ledger.books[0], calibrated.rows.outputs)
            else:
                self.forecaster = WarmUp(self._recipe, self._setup(self.build), self.quota.most)
        forecaster = self.forecaster
        if isinstance(forecaster, Forecaster):
            forecaster.catch_up()
        if len(events) > self.ledger.room:
            self.ledger.make_room(len(events), self._tables()[1:], self.sieve.held_from)
        self._budget = min(JOURNAL, self.ledger.room) if forecaster or not self._recipe else -1
        self._rewind, self._most = None, SMALL
        if forecaster and (len(events) > SMALL or not forecaster.reliable):
            self._rewind, self._most = Rewind(forecaster), JOURNAL
        self._fleeting = isinstance(forecaster, Forecaster) and not (self._rewind or forecaster.guard)

    def _tables(self) -> list[Pending]:
        return [owner.pending for owner in (self.ledger, self.audit, self.forecaster) if owner]

    def _forget(self) -> None:
        self._rewind, self._budget, self._broken = None, -1, False

    def _warm_up(self, warm: WarmUp, block: Block, roles: Array) -> tuple[Block, Array, Forecast, Warming]:
        """Issue sets from the labels so far, and calibrate the plugins at the label that completes the sample."""
        usable = (roles & SAMPLED > 0) & (roles & MATURES > 0) if len(roles) else True
        places = np.flatnonzero(block.is_label & usable)
        missing = self.quota.missing(times_of(block)[places])
        labels = block.take(places[:missing])
        labels.columns[:, CHANCE] = np.nan  # the sieve has thinned them already
        if missing is None:
            return block, roles, warm.run(block, roles), Warming(labels, None)

        cut = places[missing - 1] + 1
        head, tail = block.take(slice(cut)), block.take(slice(cut, None))
        since = self.ledger.count("predictions") - int(np.count_nonzero(~tail.is_label))
        calibrated = self._calibrated(self.sample.plus(labels), since)
        rest = calibrated, tail, roles[cut:], calibrated.forecaster.run(tail, roles[cut:])
        return head, roles[:cut], warm.run(head, roles[:cut]), Warming(labels, rest)

    def _calibrated(self, sample: Sample, since: int) -> Calibrated:
        assert self._recipe is not None
        config, policy = self._layout.config, self._recipe.policy
        rows = sample.rows(config.seed)
        build: dict[str, Any] = {"categorical": self._layout.categorical}
        setup = self._setup(build)
        build["per"] = config.calibrate_per or (
            "class" if policy and policy.plugin.per_class(setup, rows) else "pool"
        )
        forecaster = Forecaster(self._recipe, setup, build["per"])
        forecaster.calibrate(rows, since)
        return Calibrated(forecaster, build, rows)

    def _adopt(self, calibrated: Calibrated) -> None:
        forecaster, self.build, self.calibration = (
            calibrated.forecaster,
            calibrated.build,
            len(calibrated.rows),
        )
        self.forecaster, self.sample = forecaster, self.sample if self._keeps_sample else Sample()
        if self.changes and self.changes[-1]["regime"] != Regime.stationary.name:
            change = {"row": self.audit.renumber(forecaster.since), "regime": Regime.stationary.name}
            words = {"why": "", "evidence": "It was calibrated again.", "features": []}
            self.changes.append(change | {"method": forecaster.active().name} | words)
        self.audit.restart(forecaster.since, forecaster.worth, METHODS[:SERVED_ALREADY])
        if self.build["per"] == "class" and len(self._layout.schema.classes) == 2:
            self.audit.watch_class(forecaster.since, int(np.mean(calibrated.rows.label == 1) < 0.5))
        self._forget()

    def _setup(self, build: dict[str, Any]) -> Setup:
        layout = self._layout
        return Setup(
            self.alpha,
            layout.config.seed,
            layout.schema.classify,
            layout.schema.classes,
            tuple(layout.features),
            np.array(build["categorical"], np.bool_),
            layout.indices,
            Pending(self.ledger.pending.capacity),
        )

    def export(self) -> dict[str, Any]:
        self.mend()
        forecaster = self.forecaster
        for table in self._tables():
            table.used = self.ledger.count("slots")
        return super().export() | {
            "intake": self._intake and self._intake.export(),
            "warming": self.warming,
            "forecaster": forecaster and forecaster.export(),
            "columns": forecaster and forecaster.pending.export(),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        if saved["intake"]:
            self._intake = self._ledger()
            self._intake.restore(saved["intake"])
        if saved["forecaster"] and self._recipe:
            setup = self._setup(self.build)
            if saved["warming"]:
                self.forecaster = WarmUp(self._recipe, setup, self.quota.most)
            else:
                self.forecaster = Forecaster(self._recipe, setup, self.build["per"])
            self.forecaster.restore(saved["forecaster"])
            self.forecaster.pending.restore(saved["columns"])
