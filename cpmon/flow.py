"""The way of an event, from the ledger to the watchers.

    ledger -> label gate -> router -> pipeline of each part -> issued sets
                                                                   |
                                     counts and observers <- backlog

A monitor makes its `Flow` when its first rows have shown their shape.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from cpmon.config import Config
from cpmon.engine.block import Block
from cpmon.engine.events import Outcome
from cpmon.engine.jit import Floats, Ints, read_only
from cpmon.engine.ledger import ADMIT, Ledger
from cpmon.engine.records import NONE
from cpmon.engine.sets import ORIGIN
from cpmon.engine.state import Stateful
from cpmon.inputs.classes import Classes
from cpmon.inputs.ids import RecentIds
from cpmon.inputs.layout import Layout
from cpmon.inputs.single import SingleRows
from cpmon.labels.gate import Gate
from cpmon.pipeline.backlog import Backlog, Notice
from cpmon.pipeline.calibrator import Recalibration
from cpmon.pipeline.forecaster import WarmUp
from cpmon.pipeline.issuing import Issuer
from cpmon.pipeline.pieces import Piece
from cpmon.pipeline.pipeline import Pipeline
from cpmon.pipeline.queue import Queue
from cpmon.pipeline.results import Results
from cpmon.pipeline.router import Part, Router, Stages
from cpmon.pipeline.transaction import Transaction
from cpmon.plugin.catalogue import Catalogue
from cpmon.plugin.kinds import Schema, Setup
from cpmon.plugin.observers import Calibration, Review, SetAside
from cpmon.plugin.recipe import DEFAULT_OBSERVERS, Recipe
from cpmon.watch.judging import judge, set_aside
from cpmon.watch.watch import Watch

DAY = 86_400.0
BETWEEN_TIDYING, _CELLS_BETWEEN_TIDYING = 2048, 2**21
"""Small calls share one checkpoint, and one visit of the watchers, up to so many events or so many of their cells."""
_MOST_CHECKPOINTS = 64
_EVENTS_PER_COPY = 64
"""The watchers hold state for every part, so they are copied only after so many events for each part, and
in a run of large calls only for every fourth."""


class Flow(Stateful):
    """A monitor's stages. Methods that change them run within a call of the `Transaction`, unless they say not."""

    state = {"layout": "layout", "ledger": "ledger", "gate": "gate", "router": "router", "watch": "watch"}

    def __init__(
        self,
        config: Config,
        catalogue: Catalogue,
        transaction: Transaction,
        schema: Schema,
        classes: Classes | None,
        forecasts: bool,
        keeps_features: bool = True,
    ) -> None:
        """Without `forecasts` there are no outputs to make sets from, and the monitor only audits.

        A monitor of release 0.1.0 kept no features unless its sets needed them, and goes on that way.
        """
        recipes = [Recipe(config, catalogue, schema, alpha, forecasts) for alpha in config.alpha]
        needs = {need.name: need for recipe in recipes for need in recipe.needs()}
        readers = {name for recipe in recipes for name in recipe.feature_readers()}
        features = schema.features if readers and keeps_features else ()
        self.layout = layout = Layout(config, schema, classes, forecasts, list(needs.values()), features)
        layout.needs_features = not readers <= set(DEFAULT_OBSERVERS)
        self.single, self.queue = SingleRows(layout), Queue(layout.width)
        self.ids = RecentIds()
        names = [[spec.name for spec in recipe.candidates if forecasts] for recipe in recipes]
        screen = recipes[0].screen.name if recipes[0].screen else None
        self.results = Results(layout, names, WarmUp.method if forecasts else "logged", screen)

        self.ledger = ledger = Ledger(layout.shape())
        self.gate = Gate(ledger, config.seed, patient=recipes[0].policy is not None)
        self._issuer = Issuer(ledger, schema.classify, layout.cells, len(recipes), forecasts)
        self._transaction, self._backlog = transaction, Backlog(layout.block_widths, transaction)
        shape = config.seed, schema.classify, schema.classes, features, np.zeros(len(features), np.bool_)
        setups = [
            Setup(
                alpha, *shape, layout.indices, ledger.pending, f"alpha {level}", grouped=config.by is not None
            )
            for level, alpha in enumerate(config.alpha)
        ]
        stages = Stages(layout, ledger, self.gate, self._issuer, self._backlog, transaction)
        self.router, self.watch = Router(stages, recipes, setups), Watch(recipes, setups, layout)

        self.room = 0
        """So many events can enter before `tidy` or `make_room` must be called."""
        self.admitted = ledger.scratch(0)
        """What became of the events that entered last."""
        self.clock = math.nan
        self.serves = False
        """Whether callers have taken this monitor's sets, those of the open call included. The runtime keeps it."""
        self._changed_in = self._unwatched = 0
        self.apply_limits()

    def enter(self, events: Floats, clock: float) -> tuple[int, int]:
        """Take events through all stages. Returns how many were predictions, and how many need reporting."""
        transaction, ledger, gate, backlog = self._transaction, self.ledger, self.gate, self._backlog
        call, self.clock = transaction.call, clock
        transaction.undo.append((self._roll_back, call, backlog.stop))
        self._changed_in = call
        self.room -= len(events)
        done = answered = notable = 0
        while True:
            done, answered, made, reported = ADMIT.call(
                ledger.tables, events, done, answered, call, clock, self.admitted
            )
            notable += reported
            if made:
                if backlog.stop + 2 * made + gate.held > backlog.capacity:
                    backlog.new_page(2 * made + gate.held + max(self.room, 0))
                start = backlog.stop
                backlog.stop, all_teach = gate.run(
                    self.admitted.entries, made, backlog.page, start, call, clock
                )
                self.router.run(backlog.view.take(slice(start, backlog.stop)), start, all_teach)
            if done == len(events):
                break
            # The ledger has stopped at a prediction whose part is new, or has yet to be calibrated.
            self.router.prepare(events[done])
        if notable:
            self._report(events, self.admitted.outcomes[: len(events)])
        if len(transaction.checkpoints) > _MOST_CHECKPOINTS:
            self.room = 0
        return answered, notable

    def calibrate(self, events: Floats, piece: Piece | None = None) -> Ints:
        """Collect labelled rows, on which the next prediction calibrates. Returns their outcomes."""
        self._expect_changes()
        self.room -= len(
            events
        )  # checkpoints hold on to samples, so these rows bring the next `tidy` nearer too
        return self.router.calibrate(events, piece)

    def recalibrate(self, last: int | None) -> Recalibration:
        """Calibrate the parts that serve on their latest labelled rows."""
        self._expect_changes()
        self.show_watchers()
        self.room -= self.router.calibrator.recent.size
        return self.router.calibrator.recalibrate(self.router.serving(), last)

    def retire(self, version: str | None) -> None:
        self._expect_changes()
        self.show_watchers()
        self.router.retire(version)

    def start(self) -> None:
        """Add the first part, which holds the calibration of rows that name no group and no version."""
        self._expect_changes()
        self.router.part(NONE, NONE)

    def apply_limits(self) -> None:
        """Take over the settings that may change while a monitor runs."""
        config, rules = self.layout.config, self.ledger.rules
        rules["max_pending"], rules["max_versions"] = config.max_pending, config.max_versions
        rules["max_age"] = DAY * (config.max_age_days or math.inf)
        self.gate.settings["horizon"] = math.nan if config.label_horizon is None else config.label_horizon

    def names(self, number: int, parts: Mapping[int, Part] | None = None) -> tuple[str | None, str | None]:
        """Return the group and the version of a part."""
        part = (parts or self.router.numbered)[number]
        return self.layout.groups.name(part.group), self.layout.versions.name(part.version)

    def _report(self, events: Floats, outcomes: Ints) -> None:
        if len(unused := np.flatnonzero(outcomes > Outcome.UNKNOWN_CLASS)):
            names = self.results.reason, self.layout.groups.name
            rows = set_aside(events, outcomes, unused, *names, self.clock, self.ids.finder())
            self._backlog.notify(Notice("set_aside", (rows,)))

    # Undoing a call

    def _expect_changes(self) -> None:
        self._transaction.undo.append((self._roll_back, self._transaction.call, self._backlog.stop))
        self._changed_in = self._transaction.call

    def _roll_back(self, call: int, stop: int) -> None:
        self._backlog.stop, self.room = stop, 0
        if self._changed_in == call:
            self.ledger.roll_back(call)
            self.gate.roll_back(call)
            self._changed_in = 0

    # Between events

    def show_watchers(self, *more: Notice) -> None:
        """Bring the counts and the observers up to date."""
        # A part's number may have gone to another by the time that a checkpoint repeats these steps.
        notices, names = [], partial(self.names, parts=self.router.numbered.copy())
        parts = self.ledger.parts.rows
        codes = read_only(np.column_stack([parts["group"], parts["version"]]))
        for item in self._backlog.take():
            self._unwatched += len(item) if isinstance(item, Block) else _rows_in(item)
            if isinstance(item, Block):
                if self.layout.forecasts:
                    origin = self.ledger.answers.values[:, ORIGIN][item.tags["record"]]
                    self.router.calibrator.recent.take(item, self.results.is_screened(origin))
                ids = self.ledger.records.values["first"][item.tags["record"]], self.ids.finder()
                for level in range(len(self.watch.levels)):
                    issued = judge(item, self._issuer, level, self.clock, names, codes, *ids)
                    if self.layout.config.max_error:
                        issued = issued._replace(answer=self._issuer.answered(item))
                    notices.append(Notice("observe", (issued,), level))
            elif item.hook == "restart":
                part, calibration = item.arguments
                group, version = names(part)
                notices.append(
                    item._replace(arguments=(part, calibration._replace(group=group, version=version)))
                )
            else:
                notices.append(item)
        self._transaction.set(self.router, "just_dropped", set())
        self._transaction.repair(self.watch)
        if notices := [*notices, *more]:
            facts = self.layout.config, self.serves, self.clock, self.layout.categorical
            self._transaction.run(self.watch, self.watch.notify, notices, *facts)

    def review(self, serves: bool, clock: float) -> None:
        """Before a summary, let the observers judge all that they have seen."""
        self.clock, parts, notices = clock, list(self.router.parts()), []
        unmatched = self.ledger.count("waiting") + int(self.ledger.groups.rows["orphans"].sum())
        for level in range(len(self.watch.levels)):
            pipelines = {part.number: part.pipelines[level] for part in parts if part.pipelines}
            changes = {number: tuple(each.changes) for number, each in pipelines.items() if each.detects()}
            notices.append(
                Notice("review", (Review(frozenset(self.router.retired), changes, unmatched),), level)
            )
        # A later alpha may close an incident that an earlier one words.
        self.show_watchers(*notices, *notices[:-1])

    def catch_up(self) -> None:
        """Let every stage finish with the blocks so far, so that slots may move and state can be saved."""
        self.show_watchers()
        for owner in list(self._transaction.checkpoints):
            if isinstance(owner, Pipeline):
                self._transaction.run(owner, owner.catch_up)

    def tidy(self, events: int = 0) -> None:
        """Between calls: catch up, free the checkpoints, and make room for so many events. No result changes."""
        transaction = self._transaction
        transaction.begin()
        self.catch_up()
        transaction.commit()
        self.ids.age()
        if not events or self._unwatched >= max(_EVENTS_PER_COPY * len(self.router.numbered), 4 * events):
            self._unwatched = 0
        transaction.release([self.watch] if self._unwatched else [])
        self.room = 0
        if events:
            transaction.begin()
            self._make_room(events, None)
            transaction.commit()

    def make_room(self, events: int) -> None:
        """Within a long call, make room for its next events. The caller must `catch_up` before it commits."""
        self.catch_up()
        self._transaction.drop_steps()
        self._make_room(events, self._transaction.call)

    def _make_room(self, events: int, call: int | None) -> None:
        ledger = self.ledger
        # A young monitor gets little room, since most of a service's monitors may stay idle.
        usual = min(BETWEEN_TIDYING, _CELLS_BETWEEN_TIDYING // self.layout.width, 64 + ledger.predictions)
        room = max(events, usual)
        self._expect_changes()
        if ledger.room < room:
            ledger.make_room(room, usual, self.gate.queued(), call)
            self.gate.find_queues()
        self.admitted, self.room = ledger.scratch(room), room

    def rest(self) -> None:
        """Between calls: free the memory that only a busy monitor needs."""
        self.tidy()
        self.ids.age()
        self._transaction.begin()
        self._backlog.new_page(0)
        self._transaction.commit()
        self._transaction.recover()

    # Saving

    def export(self) -> dict[str, Any]:
        return super().export() | {"schema": asdict(self.layout.schema), "forecasts": self.layout.forecasts}

    @classmethod
    def resume(
        cls, saved: dict[str, Any], config: Config, catalogue: Catalogue, transaction: Transaction
    ) -> "Flow":
        names = (tuple(saved["schema"][part]) for part in ("classes", "features", "available"))
        classes = saved["layout"]["classes"] and Classes(**saved["layout"]["classes"])
        schema = Schema(saved["schema"]["classify"], *names)
        flow = cls(
            config,
            catalogue,
            transaction,
            schema,
            classes,
            saved["forecasts"],
            len(saved["layout"]["votes"]) > 0,
        )
        flow.restore(saved)
        return flow


def _rows_in(notice: Notice) -> int:
    """Return how many rows a notice holds on to, and at least 1."""
    held = notice.arguments[-1]
    rows = held.reason if isinstance(held, SetAside) else held.rows if isinstance(held, Calibration) else None
    return max(len(rows or ()), 1)
