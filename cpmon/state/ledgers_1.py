"""Merges the ledgers of format 1, where each part had one for each alpha, into the one ledger of format 2.

A part's ledgers hold the same predictions in the same order, but may have been compacted at different times.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cpmon.engine.jit import Array, Ints
from cpmon.engine.records import ANONYMOUS, ANY_GROUP, NO_PART, NO_SLOT, NONE, RECORD, REMEMBERED, SLOT
from cpmon.engine.sets import CELLS
from cpmon.labels.gate import AWAITED, HELD, LABEL_STATE, PASSED
from cpmon.labels.selection_bias import FAIR, LIKE_CALIBRATION, UNREPRESENTATIVE

Tree = dict[str, Any]
_NO_VERSION = -1


def book_of(track: Tree) -> Any:
    return track["ledger"]["books"][0]


def bias_of(mark: Array) -> Array:
    """Format 1 marked a biased label by a propensity of 0 or -1."""
    return np.select([mark == 0, mark < 0], [LIKE_CALIBRATION, UNREPRESENTATIVE], FAIR)


def merged(binding: Tree, grouped: bool) -> tuple[Tree, Ints]:
    """Return the ledger, and how many of each part's predictions are in the label gate's queue."""
    fleet, models = binding["fleet"], binding["fleet"]["models"]
    firsts = [model["tracks"][0] for _, _, model in models]
    books, live = np.array([book_of(track) for track in firsts]), [_live(track) for track in firsts]
    settled = int(books["settled"].sum()) + 1
    # The counts of unmatched labels include copies, and `spare_labels` is an estimate of how many.
    unmatched = books["waiting"].sum() + books["orphans"].sum() + fleet["dropped"][0].get("orphans", 0)
    unmatched = max(int(unmatched) - fleet["spare_labels"], 0)
    forgets = fleet["dropped"][0] or books["settled"].max() > REMEMBERED
    labels = _labels(models, grouped, settled, unmatched if forgets else None)

    slot_ends = np.cumsum([1, *map(len, live)])
    record_ends = np.cumsum(
        [
            1,
            *(
                len(_remembered(t)) + len(s) - book_of(t)["pending"]
                for t, s in zip(firsts, live, strict=True)
            ),
        ]
    )
    records = np.zeros(record_ends[-1] + len(labels), RECORD)
    records["closed"], records[record_ends[-1] :] = ANONYMOUS, labels
    answers = np.full((len(records), len(fleet["dropped"]) * firsts[0]["ledger"]["answers"].shape[1]), np.nan)
    pending = {"slots": np.zeros(slot_ends[-1], SLOT), "label state": np.zeros(slot_ends[-1], LABEL_STATE)}
    pending["slots"]["part"], queued = NO_PART, np.zeros(len(models), np.int64)
    for part, (group, version, model) in enumerate(models):
        own, slots = slice(*record_ends[part : part + 2]), slice(*slot_ends[part : part + 2])
        new = pending["slots"][slots]
        closed = _fill(firsts[part], live[part], records[own], new, pending["label state"][slots], settled)
        records["group"][own], records["version"][own], new["part"] = group, version, part
        records["slot"][own] += slots.start
        new["record"] += own.start
        # Format 1 kept a row's place in its version only. The version's rows are taken to be consecutive.
        new["position"] = new["row"] + max(model["last_row"] - books["predictions"][part], 0)
        queued[part] = np.count_nonzero(new["row"] >= _queued_from(firsts[part]))
        _copy_answers(model["tracks"], closed, answers[own])
        for name, values in _columns(model["tracks"], binding):
            name += f"[{values.shape[1]}]" if values.ndim > 1 else ""
            if name not in pending:
                pending[name] = np.zeros((slot_ends[-1], *values.shape[1:]), values.dtype)
            pending[name][slots] = values

    groups, parts = _groups_and_parts(binding, books, labels["group"][labels["closed"] == 0])
    groups["orphans"][NONE] = max(unmatched - books["waiting"].max(), 0)
    shown = (parts["version"] != NONE) | (books["predictions"] > 0) | (len(models) == 1)
    counters = {"records": len(records), "slots": slot_ends[-1], "settled": settled, "undated": settled}
    counters["waiting"] = groups["waiting"].sum()
    counters["repeats"] = books["repeats"][shown].sum() + fleet["dropped"][0].get("repeats", 0)
    tables = {"counters": {name: np.array([count]) for name, count in counters.items()}, "groups": groups}
    return tables | {"parts": parts, "records": records, "answers": answers, "pending": pending}, queued


def _remembered(track: Tree) -> Ints:
    """Return the records of the predictions that are pending, or among the latest to be settled."""
    records, oldest = track["ledger"]["records"], book_of(track)["settled"] - REMEMBERED
    return np.flatnonzero(
        (records["slot"] != NO_SLOT) & ((records["closed"] == 0) | (records["closed"] > oldest))
    )


def _queued_from(track: Tree) -> float:
    sieve = track["sieve"]["sieves"][0]
    return float(sieve["cursor"]) if sieve["timed"] else np.inf


def _live(track: Tree) -> Ints:
    """Return the slots of the predictions that are pending, or in the queue."""
    records = track["ledger"]["records"]
    live = track["ledger"]["pending"]["slot"]["row"] >= _queued_from(track)
    live[records["slot"][(records["slot"] != NO_SLOT) & (records["closed"] == 0)]] = True
    return np.flatnonzero(live[1:]) + 1


def _fill(track: Tree, live: Ints, records: Array, slots: Array, states: Array, settled: int) -> Ints:
    """Write a part's records and slots, which refer to each other from 0.

    A slot that is only in the queue may have no record any more, so each gets an anonymous one. Returns those slots.
    """
    old, columns, kept = track["ledger"]["records"], track["ledger"]["pending"], _remembered(track)
    named, unnamed, chance = records[: len(kept)], records[len(kept) :], columns["slot"]["chance"][live]
    for name in ("first", "second", "label", "closed", "content"):
        named[name] = old[name][kept]
    for name in ("row", "time", "stamp"):
        slots[name] = columns["slot"][name][live]
    slots["propensity"], records["propensity"] = np.where(chance > 0, chance, np.nan), np.nan
    open_ = np.flatnonzero(named["closed"] == 0)
    named["closed"][named["closed"] > 0] += settled - book_of(track)["settled"]
    named["slot"][open_] = places = np.searchsorted(live, old["slot"][kept[open_]])
    # Format 1 kept no time of a settled prediction. The part's latest stands in, so that a retry stays a repeat.
    named["time"] = np.fmax.reduce(slots["time"], initial=book_of(track)["stamp"])
    named["time"][open_] = slots["time"][places]
    slots["record"] = -1
    slots["record"][places] = open_
    unnamed["slot"] = closed = np.flatnonzero(slots["record"] < 0)
    slots["record"][closed] = np.arange(len(kept), len(records))
    if len(closed):
        # NaN is a label that has not come, and infinity one that is not held.
        unnamed["label"] = held = columns["held label"][live[closed]]
        states["state"][closed] = np.select([np.isnan(held), np.isinf(held)], [AWAITED, PASSED], HELD)
        states["bias"][closed] = bias_of(chance[closed])
    return closed


def _copy_answers(tracks: list[Tree], closed: Ints, answers: Array) -> None:
    for track, own in zip(tracks, np.hsplit(answers, len(tracks)), strict=True):
        kept = _remembered(track)
        own[: len(kept)] = track["ledger"]["answers"][kept]
        own[len(kept) :, CELLS:] = track["audit"]["pending"]["sets"][
            _live(track)[closed], : own.shape[1] - CELLS
        ]


def _columns(tracks: list[Tree], binding: Tree) -> Iterator[tuple[str, Array]]:
    """Yield the name of each of a part's other pending columns, and its live rows."""
    baselines = []
    for level, track in enumerate(tracks):
        live, sets = _live(track), track["audit"]["pending"]["sets"]
        for name in () if level else ("values", "features"):
            yield name, track["ledger"]["pending"][name][live]
        for name, values in (track["columns"] or {}).items():
            yield f"alpha {level}/{name.removeprefix('/')}", values[live]
        baselines += [
            sets[live, sets.shape[1] // 2 :],
            np.zeros((len(live), int(binding["schema"]["classify"]))),
        ]
    if binding["forecasts"]:
        yield "baseline sets", np.hstack(baselines)


def _labels(models: list[Any], grouped: bool, settled: int, most: int | None) -> Array:
    """Return one record for each label that came before its prediction.

    A label was copied to every version, and one that named no group to every group, where it waits although it has
    joined elsewhere. If that prediction is forgotten the copy looks like any other, so only the latest `most` are
    taken to wait. The rest stay known as the settled rows of no version, and can still be joined.
    """
    ledgers = [(group, model["tracks"][0]["ledger"]["records"]) for group, _, model in models]
    found = [old[(old["slot"] == NO_SLOT) & (old["closed"] == 0)] for _, old in ledgers]
    old, labels = np.concatenate(found), np.zeros(sum(map(len, found)), RECORD)
    for name in ("first", "second", "label", "slot"):
        labels[name] = old[name]
    labels["time"] = np.nan
    labels["propensity"] = old["content"].view(np.float32)
    labels["group"] = np.repeat([group for group, _ in ledgers], list(map(len, found)))
    if grouped:
        told = labels["first"] + 1j * labels["label"]
        labels["group"][np.isin(told, told[labels["group"] == NONE])] = ANY_GROUP
    if len(models) == 1 or not len(labels):
        return labels

    labels = labels[np.sort(np.unique(labels["first"] + 1j * labels["group"], return_index=True)[1])]
    keys = [old["first"][old["slot"] != NO_SLOT] for _, old in ledgers]
    predicted, groups = np.concatenate(keys), np.repeat([group for group, _ in ledgers], list(map(len, keys)))
    met = np.isin(predicted, labels["first"])
    labels = labels[~np.isin(labels["first"] + 1j * labels["group"], predicted[met] + 1j * groups[met])]
    joined = (labels["group"] == ANY_GROUP) & np.isin(labels["first"], predicted[met])
    joined[np.flatnonzero(~joined)[::-1][len(labels) if most is None else most :]] = True
    labels["slot"][joined], labels["version"][joined], labels["closed"][joined] = NONE, _NO_VERSION, settled
    return labels


def _groups_and_parts(binding: Tree, books: Array, waiting: Array) -> tuple[Tree, Tree]:
    """`waiting` has the group of each label that waits."""
    models, count = binding["fleet"]["models"], len(binding["layout"]["groups"]["names"]) + 1
    groups = {name: np.zeros(count, np.int64) for name in ("predictions", "orphans", "newest_part")}
    groups["waiting"], rows = np.bincount(np.maximum(waiting, NONE), minlength=count), []
    for part, (group, version, model) in enumerate(models):
        # A monitor of one part did not always keep `last_row` up to date.
        last_row = model["last_row"] if len(models) > 1 else books["predictions"][0]
        ready = all(track["forecaster"] for track in model["tracks"])
        rows.append((group, version, groups["newest_part"][group], last_row, ready, -1))
        groups["newest_part"][group] = part + 1
        groups["predictions"][group] = max(groups["predictions"][group], last_row)
    names = "group", "version", "earlier_part", "last_row", "ready", "restamped_row"
    parts = {name: books[name] for name in ("predictions", "pending", "expired", "repeats", "stamp")}
    parts["last_stamp"] = parts["stamp"]
    return groups, parts | dict(zip(names, np.array(rows, np.int64).T, strict=True))
