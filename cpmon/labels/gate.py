"""The label gate: the one stage that decides how each label counts.

It turns the ledger's entries into blocks, and tags every label with

- its `weight` in the counts, which is the inverse of its propensity;
- whether it `teaches` the monitor's method: see `sampling`;
- whether it has `matured`, and its `bias`, which together say whether it is evidence: see `maturity` and
  `selection_bias`.

A label that is held is two events: one as it arrives, and one as it matures.
"""

from typing import Any, NamedTuple

import numpy as np

from cpmon.engine.block import ARRIVED_AT, ISSUED_AT, LOGGED, Arrays
from cpmon.engine.jit import Array, Bools, Direct, Floats, inline, scan
from cpmon.engine.ledger import Ledger
from cpmon.engine.records import ANONYMOUS, NO_PART, Tables
from cpmon.engine.state import Stateful
from cpmon.engine.tables import Table, edit
from cpmon.labels import delay, maturity, sampling, selection_bias
from cpmon.labels.selection_bias import FAIR, UNREPRESENTATIVE

_FIELDS = [
    ("rows", "i8"),  # how many predictions the part has made
    ("position", "i8"),  # and how many its group had made after the last of them
    *delay.FIELDS,
    *maturity.FIELDS,
    *sampling.FIELDS,
    *selection_bias.FIELDS,
]
_SETTINGS = np.dtype([("seed", "i8"), ("patient", "i8"), ("horizon", "f8")])
LABEL_STATE = np.dtype([("state", "i1"), ("bias", "i1")])
AWAITED, HELD, PASSED = range(3)
"""The states of a slot's label: it has not come, it waits to mature, or the gate has nothing more to say of it."""


class Findings(NamedTuple):
    """What the gate knows of one part's labels. A figure that is not known is NaN."""

    delay_rows: float
    delay_seconds: float
    horizon_seconds: float
    last_label_time: float
    bias: int


class _State(NamedTuple):
    settings: Array
    gates: Array
    labels: Array


class Gate(Stateful):
    """Keeps one record for each part."""

    state = {"parts": "_gates"}

    def __init__(self, ledger: Ledger, seed: int, patient: bool) -> None:
        """A `patient` method learns from labels as they mature, and any other as they arrive, as in its paper."""
        self.settings = np.array([(seed, patient, np.nan)], _SETTINGS)
        self._ledger, self._gates = ledger, Table(_FIELDS)
        self._labels = ledger.pending.column("label state", dtype=LABEL_STATE)
        self.held = 0
        """How many labels wait to mature."""
        self._gather()

    def _gather(self) -> None:
        self._state = _State(self.settings, self._gates.versions, self._labels.values)

    def run(
        self, entries: Array, count: int, page: Arrays, start: int, call: int, clock: float
    ) -> tuple[int, bool]:
        """Write the events of the first `count` entries to `page`, which needs room for `2 * count + held`.

        Returns where they end, and whether all of them teach.
        """
        stop, held, all_teach = _RUN.call(
            self._ledger.tables, self._state, entries, count, page, start, call, clock
        )
        self.held += held
        return stop, all_teach

    def start_part(self, number: int, call: int) -> None:
        gate = self._gates.cleared(number, call)
        gate["floor"] = gate["lowest"] = gate["complete"] = 1.0
        for name in (
            "delay_seconds",
            "last_label",
            "newest_time",
            "previous_time",
            "now",
            "origin",
            "reference",
        ):
            gate[name] = np.nan
        self._gather()

    def take_reference(self, number: int, call: int, outputs: Floats) -> None:
        selection_bias.take_reference(self._gates.edit(number, call), outputs)

    def queued(self) -> Bools:
        """Return which slots are in a queue, and so must be kept."""
        slots, gates = self._ledger.slots.values[: self._ledger.count("slots")], self._gates.rows
        if not gates["queued"].any():
            return np.zeros(len(slots), np.bool_)
        first = np.where(gates["queued"] > 0, gates["first_row"], np.iinfo(np.int64).max)
        return np.asarray((slots["part"] != NO_PART) & (slots["row"] >= first[slots["part"]]))

    def find_queues(self) -> None:
        """Call this after slots have moved."""
        queued, first_slot = np.flatnonzero(self.queued()), self._gates.rows["first_slot"]
        first_slot[:] = np.iinfo(np.int64).max
        np.minimum.at(first_slot, self._ledger.slots.values["part"][queued], queued)
        self.held = int(np.count_nonzero(self._labels.values["state"][queued] == HELD))
        self._gather()

    def roll_back(self, call: int) -> None:
        """Forget all that a call did. The ledger must have done so first."""
        self._gates.roll_back(call)
        owners = self._ledger.slots.values["record"][: self._ledger.count("slots")]
        self._labels.values["state"][: len(owners)][
            np.isnan(self._ledger.records.values["label"][owners])
        ] = AWAITED
        self.find_queues()

    def findings(self, number: int) -> Findings:
        gate, given = self._gates.rows[number], self.settings["horizon"][0]
        timed = gate["timed_predictions"] > 0
        return Findings(
            float(gate["delay_rows"]) if gate["joined"] else np.nan,
            float(gate["delay_seconds"]),
            (timed and float(delay.horizon(gate, given))) or np.nan,
            float(gate["last_label"]),
            FAIR if timed and maturity.completes(gate, given) else int(gate["bias"]),
        )

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self.find_queues()


@inline
def _recall(tables: Tables, slot: int, label: float, arrived: float, page: Arrays, i: int) -> None:
    """Write event i of the page, with the values that its prediction's slot holds."""
    kept, values, outputs, columns = tables.slots[slot], tables.values, page.outputs, page.columns
    page.is_label[i], page.slot[i], page.row[i], page.label[i] = not np.isnan(label), slot, kept["row"], label
    columns[i, ISSUED_AT], columns[i, ARRIVED_AT] = kept["time"], arrived
    for j in range(outputs.shape[1]):
        outputs[i, j] = values[slot, j]
    for j in range(columns.shape[1] - LOGGED):
        columns[i, LOGGED + j] = values[slot, outputs.shape[1] + j]
    for j in range(page.features.shape[1]):
        page.features[i, j] = tables.features[slot, j]
    page.tags[i]["record"], page.tags[i]["time"] = kept["record"], kept["stamp"]
    page.tags[i]["made_at"], page.tags[i]["sampled"] = kept["position"], False


@scan
def _tag(tag: Any, part: int, position: int, weight: float, teaches: bool, matured: bool, bias: int) -> None:
    tag["part"], tag["position"], tag["weight"] = part, position, weight
    tag["teaches"], tag["matured"], tag["bias"] = teaches, matured, bias


@inline
def _bias(gate: Any, classify: int, propensity: float, page: Arrays, i: int) -> int:
    """Note an event's output, and return how a label's is biased. A propensity makes up for any bias."""
    # Where the monitor only audits, the served upper bound, or set, stands for the output.
    audits = page.outputs.shape[1] == 0
    value = page.columns[i, LOGGED + 1 - classify] if audits else selection_bias.output(page.outputs, i)
    if np.isnan(propensity) and np.isfinite(value):
        return selection_bias.note(gate, value, page.row[i], page.is_label[i])
    return FAIR


@scan
def _take_prediction(gate: Any, entry: Any, kept: Any, label: Any, tag: Any) -> None:
    _tag(tag, entry["part"], kept["position"], 0.0, True, False, FAIR)
    gate["rows"], gate["position"], label["state"] = kept["row"] + 1, kept["position"] + 1, AWAITED
    if entry["propensity"] > 0:
        sampling.announce(gate, np.float64(entry["propensity"]))
    if kept["part"] != NO_PART:
        maturity.enqueue(gate, entry["slot"], kept["row"], kept["time"])


@inline
def _take_label(
    settings: Any, gate: Any, entry: Any, kept: Any, label: Any, bias: int, page: Arrays, i: int
) -> bool:
    """Tag a label as it arrives, and return whether it is in the uniform sample."""
    propensity, early = np.float64(entry["propensity"]), False
    sampled = np.isnan(propensity) or sampling.is_sampled(gate, settings["seed"], kept["row"], propensity)
    if not np.isnan(kept["time"]):
        lag = maturity.note_label(gate, kept, entry, page.outputs, i)
        early = kept["row"] >= gate["first_row"]
        if (
            lag
            and not early
            and np.isnan(propensity)
            and maturity.stragglers_are_biased(gate, settings["horizon"])
        ):
            bias = UNREPRESENTATIVE
    weight, matured = 1 / propensity if propensity > 0 else 1.0, sampled and not early
    teaches = matured if settings["patient"] else sampled
    _tag(page.tags[i], entry["part"], gate["position"], weight, teaches, matured, bias)
    page.tags[i]["sampled"] = sampled
    label["state"] = HELD if sampled and early else PASSED
    label["bias"] = bias if early else FAIR
    return bool(sampled)


@scan
def _run(
    tables: Tables,
    state: _State,
    entries: Array,
    count: int,
    page: Arrays,
    start: int,
    call: int,
    clock: float,
) -> tuple[int, int, bool]:
    """Returns where the events end, by how many the held labels have grown, and whether all events teach."""
    settings, rules, labels = state.settings[0], tables.rules[0], state.labels
    i, held, all_teach = start, 0, True
    for place in range(count):
        entry, tag, sampled = entries[place], page.tags[i], True
        slot, gate = entry["slot"], edit(state.gates, entry["part"], call)
        kept = tables.slots[slot]
        _recall(tables, slot, entry["label"], entry["arrived"], page, i)
        bias = _bias(gate, rules["classify"], entry["propensity"], page, i)
        if not page.is_label[i]:
            _take_prediction(gate, entry, kept, labels[slot], tag)
        else:
            if tables.records[kept["record"]]["closed"] != ANONYMOUS:
                rows = gate["rows"] - kept["row"] - 1
                delay.count_delay(gate, rows, kept["stamp"], entry["arrived"], clock)
            sampled = _take_label(settings, gate, entry, kept, labels[slot], bias, page, i)
            held += labels[slot]["state"] == HELD
        i = after_own = i + 1

        # The event may let predictions leave the queue, and their labels mature.
        while gate["queued"]:
            first = gate["first_slot"]
            waiting, label = tables.slots[first], labels[first]
            if label["state"] == AWAITED and not maturity.is_overdue(
                gate, rules, settings["horizon"], waiting
            ):
                break
            maturity.dequeue(gate, waiting, label["state"] != AWAITED)
            if label["state"] == AWAITED:
                continue
            bias = (
                label["bias"] if label["bias"] and not maturity.completes(gate, settings["horizon"]) else FAIR
            )
            held -= label["state"] == HELD
            if first == slot and i == after_own:
                # It has come in order, so it need not be a second event.
                tag["teaches"], tag["matured"], tag["bias"] = sampled, sampled, bias
            elif label["state"] == HELD:
                _recall(tables, first, tables.records[waiting["record"]]["label"], np.nan, page, i)
                _tag(page.tags[i], entry["part"], gate["position"], 0.0, settings["patient"] > 0, True, bias)
                all_teach &= page.tags[i]["teaches"]
                i += 1
        all_teach &= tag["teaches"]
    return i, held, all_teach


_RUN = Direct(_run)
