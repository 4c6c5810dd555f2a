"""The observer that gives each incident some rows that show it."""

from typing import Any

import numpy as np

from cpmon.plugin import (
    BASELINE,
    Floats,
    Ints,
    Issued,
    Observer,
    Review,
    SetAside,
    Setup,
    hookimpl,
    members,
    prose,
    read_only,
)
from cpmon_observers.columns import GROUP, VERSION, Columns
from cpmon_observers.reservoir import Reservoir, Rows, moments, taken

MOST = 20
_DENSE, _PREDICTIONS, _CLASSES = 256, MOST, 10
"""So many of the latest misses are all kept, and so many predictions. A set names at most so many classes."""
_OF_MISSES = ("coverage", "slice", "degraded", "answers")

Example = dict[str, Any]


def rows_of(issued: Issued, events: Ints, columns: Columns) -> Rows:
    """Return what an example shows of these events."""
    block, outputs = issued.block, issued.block.outputs[events]
    top = outputs.argmax(axis=1) if outputs.size else np.zeros(len(events), np.int64)
    has_set = ~np.isnan(issued.size[events])
    sets = np.stack([issued.sets_of(method)[events] for method in range(3)], axis=1)
    return {
        "id": np.array([id or "" for id in issued.ids(events)], np.str_),
        "time": issued.time[events],
        "position": issued.made_at[events],
        "top": top,
        "output": outputs[np.arange(len(top)), top] if outputs.size else np.full(len(events), np.nan),
        "sets": np.where(has_set[:, :, None], sets, np.nan),
        "missed": issued.missed[events],
        "label": block.label[events],
        "values": columns.values(block, events, issued.codes[issued.part[events]]),
    }


def examples_of(rows: Rows, method: int, names: list[Any], columns: Columns, setup: Setup) -> list[Example]:
    """Return rows with the sets of a watched method, and their values in the columns of these names."""
    shown = [columns.place(name, True) for name in names if name in columns.names]
    found = []
    for row, (top, output, label) in enumerate(
        zip(*(rows[x].tolist() for x in ("top", "output", "label")), strict=True)
    ):
        if setup.classify:
            output = {"class": setup.classes[top], "probability": output} if output == output else np.nan
            label = (
                setup.classes[int(label)] if label >= 0 else "(none of the classes)" if label < 0 else label
            )
        found.append(
            {
                "id": str(rows["id"][row]) or None,
                "time": prose.iso(float(rows["time"][row])),
                "row": int(rows["position"][row]),
                "output": output if output == output else None,
                "set": _set(rows["sets"][row, method], setup),
                "label": label if label == label else None,
                "columns": {columns.names[j]: columns.shown(j, rows["values"][row, j]) for j in shown},
            }
        )
    return found


def _set(cells: Floats, setup: Setup) -> list[Any] | None:
    if np.isnan(cells).any():
        return None
    if setup.classify:
        return [setup.classes[k] for k in members(np.array([cells]), 0)[0][:_CLASSES]]
    return [bound if np.isfinite(bound) else None for bound in cells.tolist()]


def set_aside(rows: SetAside, places: Ints) -> list[Example]:
    """Return the last of these rows, the newest first. All that is known of them is why they were set aside."""
    places, blank = places[: -MOST - 1 : -1], dict.fromkeys(("row", "output", "set", "label"))
    times = np.where(np.isnan(rows.time), rows.clock, rows.time)
    return [
        {"id": id, "time": prose.iso(float(times[place])), **blank, "columns": {"reason": rows.reason[place]}}
        for place, id in zip(places.tolist(), rows.ids(places), strict=True)
    ]


def _identity(example: Example) -> tuple[Any, ...]:
    return example["id"], example["time"], example["row"]


class Examples(Observer):
    """Fills in the `examples` of every incident whose own observer has given none. It always runs."""

    name = "examples"
    state = {name: name for name in ("misses", "predictions", "filled", "newest", "latest_part")}

    def __init__(self, setup: Setup, options: Any) -> None:
        super().__init__(setup, options)
        self._columns = Columns(setup)
        self.newest = self.latest_part = 0
        """The id of the newest incident that has been considered."""
        self._clear()

    @classmethod
    def uses_features(cls, options: Any) -> bool:
        return True

    def _clear(self) -> None:
        self.misses = Reservoir(_DENSE, self.setup.seed)
        self.predictions: Rows = {}
        self.filled: dict[str, Any] = {}
        """For each open incident that is filled here, the `first` of its examples and `where` they were chosen."""

    @hookimpl
    def observe(self, issued: Issued) -> None:
        if not self.setup.monitor.config.examples:
            return self._clear()
        self.latest_part = int(issued.part[-1])
        missed = issued.missed[:, self.setup.monitor.served(self.latest_part)] | issued.missed[:, BASELINE]
        if len(made := np.flatnonzero(~issued.block.is_label)[-_PREDICTIONS:]):
            rows = rows_of(issued, made, self._columns)
            self.predictions = {
                name: read_only(np.concatenate([self.predictions.get(name, new[:0]), new])[-_PREDICTIONS:])
                for name, new in rows.items()
            }
        events = np.flatnonzero(missed & (issued.weight > 0))
        thinned = [*self.misses.offer(events, lambda some: rows_of(issued, some, self._columns))]
        return self._fill(top_up=bool(thinned))

    @hookimpl
    def review(self, facts: Review) -> None:
        self._fill(top_up=True) if self.setup.monitor.config.examples else self._clear()

    def _fill(self, top_up: bool) -> None:
        """Examples stay for as long as they fit their incident, so those from before a recovery outlast it.

        Unless it is time to `top_up`, only the incidents that have just opened or closed get any.
        """
        incidents, filled = self.setup.incidents, {}
        for incident in map(incidents.standing, self._considered()):
            id, where, present = incident["id"], incident["where"], incident["examples"]
            before = self.filled.get(str(id), {})
            if before and incident["holders"] and not top_up:
                filled[str(id)] = before
            if str(id) in filled or (present and present[0] != before.get("first")):
                continue
            kept = [each for each in present if before["where"] == where and self._is_of(each, incident)]
            if len(kept) < MOST:
                known = {_identity(each) for each in kept}
                kept += [each for each in self._choose(incident) if _identity(each) not in known]
                present = sorted(
                    kept[:MOST], key=lambda each: (each["time"] or "", each["row"]), reverse=True
                )
                incidents.revise(id, examples=present)
            if incident["holders"]:
                filled[str(id)] = {"where": where, "first": next(iter(present), None)}
        self.filled, self.newest = filled, incidents.listed[-1]["id"] if incidents.listed else 0

    def _is_of(self, example: Example, incident: dict[str, Any]) -> bool:
        if incident["since"] and example["time"]:
            return bool(example["time"] >= incident["since"])
        return self.setup.grouped or example["row"] >= (incident["since_row"] or 0)

    def _considered(self) -> list[dict[str, Any]]:
        listed = self.setup.incidents.listed
        return [x for x in listed if x["holders"] or x["id"] > self.newest or str(x["id"]) in self.filled]

    def _choose(self, incident: dict[str, Any]) -> list[Example]:
        """Return the rows of an incident's time and place that came last before it was raised."""
        kind, where = incident["kind"], incident["where"]
        method = BASELINE if kind == "degraded" else self.setup.monitor.served(self.latest_part)
        if not (rows := self.misses.rows() if kind in _OF_MISSES else self.predictions):
            return []
        wanted = self._columns.matches(rows["values"], where) & (
            rows["missed"][:, method] | (kind not in _OF_MISSES)
        )
        when, dated = moments(rows)
        if dated and incident["since"]:
            wanted &= when >= prose.seconds(incident["since"]) - 1e-6
        elif not self.setup.grouped:
            wanted &= rows["position"] >= (incident["since_row"] or 0)
        places = np.flatnonzero(wanted)
        places = places[np.argsort(when[places], kind="stable")]
        stop = len(places) if incident["holders"] or kind not in _OF_MISSES else 0
        if dated and incident["raised"] and kind in _OF_MISSES:
            stop = int(np.searchsorted(when[places], prose.seconds(incident["raised"]), "right"))
        places = places[: max(stop, MOST)][-MOST:]
        names = [self._columns.names[j] for j in (GROUP, VERSION) if not np.isnan(rows["values"][:, j]).all()]
        names = [*(each["column"] for each in where), *names]
        return examples_of(taken(rows, places), method, names, self._columns, self.setup)
