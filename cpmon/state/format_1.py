"""Turns the state that release 0.1.0 stored into format 2.

Format 1 has a *model* for each part, and in it a *track* for each alpha. Every track has its own ledger, label
gate (`sieve`), counts and alarms (`audit`), and plugins. Records are restored by the names of their fields, so one
whose names are unchanged is handed on as it is.
"""

from hashlib import sha256
from typing import Any

import numpy as np

from cpmon.engine.jit import Array, read_only
from cpmon.engine.sets import OWN, SERVED_ALREADY
from cpmon.labels.selection_bias import speaks_of
from cpmon.state.ledgers_1 import Tree, bias_of, book_of, merged

_CHANCE = 2
"""The column of a block that held the propensity."""
_TOTALS = ("issued", "infinite", "size", "labels", "misses", "weight", "weighted_misses")
_METHODS = 3
_SIEVE = {
    **{name: name for name in ("horizon", "lags", "means", "moments", "newest_row", "now", "complete")},
    **{
        "timed_predictions": "timed",
        "tied_predictions": "tied",
        "timed_labels": "labels",
        "lag_count": "total",
    },
    **{"first_row": "cursor", "newest_time": "newest", "previous_time": "previous"},
    **{"floor": "floor", "lowest": "lowest", "announced": "foretold", "propensities": "chances"},
}
_BOOK = {
    **{name: name for name in ("delay_rows", "delay_seconds", "last_label", "origin", "reference", "sums")},
    **{"stride": "stride", "rows": "predictions", "labelled_row": "last_row"},
}
"""The gate's fields, and their names in a sieve and in a ledger's book."""
_NOTHING_HELD = {
    "calibrator": {"recent": {}, "first_rows": {}, "refusals": {}, "drafts": {}},
    "pieces": {"last": 0, "total": 0, "samples": {}},
}


def migrated(old: Tree) -> Tree:
    """Return the tree of a monitor, or that of a replay or a stream, which holds one."""
    if "monitor" in old:
        return old | {"monitor": migrated(old["monitor"])}
    kept = {key: old[key] for key in ("config", "reasons", "serves", "early")}
    return kept | {"flow": old["binding"] and _flow(old["binding"], old["config"])}


def _flow(old: Tree, config: Tree) -> Tree:
    models, dropped = old["fleet"]["models"], old["fleet"]["dropped"]
    ledger, queued = merged(old, grouped=config["by"] is not None)
    tracks, shared = [model["tracks"] for _, _, model in models], dict[Any, Array]()
    parts = [
        {"number": number, "group": group, "version": version}
        | {"pipelines": [_pipeline(track, shared) for track in model["tracks"] if old["forecasts"]]}
        for number, (group, version, model) in enumerate(models)
    ]
    gone = {key: int(dropped[0].get(key, 0)) for key in ("predictions", "expired")}
    gates = _gates([each[0] for each in tracks]) | {"queued": queued, "position": ledger["parts"]["last_row"]}
    facts = [_facts(old["layout"], group, version, gates, k) for k, (group, version, _) in enumerate(models)]
    levels = [
        _watchers([each[level]["audit"] for each in tracks], totals, facts, level == 0)
        for level, totals in enumerate(dropped)
    ]
    now = float(np.fmax.reduce(ledger["parts"]["stamp"]))
    return {key: old[key] for key in ("schema", "forecasts")} | {
        "layout": old["layout"] | {"reads_id_time": False, "spellings": {}},
        "ledger": ledger,
        "gate": {"parts": gates},
        "router": {"free": [], "dropped": gone, "retired": [], "parts": parts} | _NOTHING_HELD,
        "watch": {"levels": levels, "incidents": {"listed": [], "opened": 0, "now": now}},
    }


def _gates(tracks: list[Tree]) -> Tree:
    books = np.array([book_of(track) for track in tracks])
    sieves = np.array([track["sieve"]["sieves"][0] for track in tracks])
    gates = {new: sieves[old] for new, old in _SIEVE.items()} | {
        new: books[old] for new, old in _BOOK.items()
    }
    return gates | {"joined": books["settled"] - books["expired"], "bias": bias_of(books["mark"])}


def _pipeline(track: Tree, shared: dict[Any, Array]) -> Tree:
    old, warming = track["forecaster"], track["warming"]
    return {
        **{key: track[key] for key in ("quota", "changes")},
        **track["build"],
        "legacy": None,
        "calibration_rows": track["calibration"],
        "collecting": track["intake"] is not None,
        "sample": track["sample"]["rows"] and _sample(track["sample"]["rows"], track["intake"], shared),
        "warm_up": {"candidate": _candidate(old["candidate"])} if warming else None,
        "forecaster": _forecaster(old) if old and not warming else None,
    }


def _sample(block: list[Array], intake: Tree | None, shared: dict[Any, Array]) -> Tree:
    """`intake` is the ledger that told repeats among calibration rows. Equal arrays are `shared`."""
    label, outputs, features, columns = block[3:]
    identity = np.full((len(label), 3), np.nan)
    if intake:
        records = intake["records"]
        rows = intake["pending"]["slot"]["row"][records["slot"]]
        identity[rows] = np.column_stack([records[name] for name in ("first", "second", "content")])
    sample = {"label": label, "outputs": outputs, "features": features, "identity": identity}
    sample["columns"] = np.delete(columns, _CHANCE, axis=1)
    sample["propensity"] = np.where(columns[:, _CHANCE] > 0, columns[:, _CHANCE], np.nan)
    return {
        name: shared.setdefault((name, each.shape, sha256(each.tobytes()).digest()), read_only(each.copy()))
        for name, each in sample.items()
    }


def _forecaster(old: Tree) -> Tree:
    if selector := old["selector"]:
        detector = {"plugin": selector["detector"], "pacer": selector["detecting"], "explanation": {}}
        selector = {key: selector[key] for key in ("policy", "regime", "pick")} | {
            "detectors": [detector | {"regime": selector["regime"]}],
            "pacer": selector["selecting"],
        }
    return {key: old[key] for key in ("scorers", "guard", "baseline", "since", "few_batches")} | {
        "candidates": [_candidate(each) for each in old["candidates"]],
        "selector": selector,
        "screen": None,
        "adjuster": None,
        "batches": {"runs": old["runs"], "detected": old["witnesses"]},
    }


def _candidate(old: Tree) -> Tree:
    window = {name: old["window"][f"_{name}"] for name in ("cursor", "ordered", "weights", "arrival")}
    scores = old["window"]["_tape"]
    window |= {"scores": scores, "labels": np.full(len(scores), np.nan)}
    window["features"] = np.zeros((len(scores), 0), np.float32)
    window["weights"] = np.zeros(0) if window["weights"] is None else window["weights"]
    slices = (
        {"slices": {code: _candidate(each) for code, each in old["slices"].items()}}
        if "slices" in old
        else {}
    )
    return old | {"window": window} | slices


def _ragged(arrays: list[Array]) -> Tree:
    lengths = np.array([len(each) for each in arrays])
    values = np.ascontiguousarray(np.concatenate(arrays))
    return {"values": values, "spans": np.column_stack([lengths.cumsum() - lengths, lengths])}


def _facts(layout: Tree, group: int, version: int, gates: Tree, part: int) -> Tree:
    """Return what the built-in observers need to know of a part, beside its audit."""
    return {
        "group": layout["groups"]["names"][group - 1] if group else None,
        "version": layout["versions"]["names"][version - 1] if version else None,
        "rows": int(gates["rows"][part]),
        "position": int(gates["position"][part]),
        "distinct": 1 - gates["tied_predictions"][part] / max(gates["timed_predictions"][part], 1),
        "fair": [speaks_of(method, int(gates["bias"][part])) for method in (OWN, SERVED_ALREADY)],
    }


def _watchers(audits: list[Tree], dropped: Tree, facts: list[Tree], is_first: bool) -> Tree:
    """Return the counts of one alpha, and what its observers take over. Timelines are cut to what has been used."""

    def stacked(key: str, place: Any = slice(None)) -> Array:
        return np.stack([audit[key][place] for audit in audits])

    sheets, watches = stacked("sheet", 0), stacked("watches")
    by_class, by_segment = np.split(stacked("slices"), sheets["classes"][:1], axis=1)
    progress = zip(sheets["rows"], sheets["logged_until"], sheets["shift"] - 2, strict=True)
    counters = {
        "totals": np.stack([watches[name][:, :_METHODS] for name in _TOTALS], axis=2),
        "classes": by_class.copy(),
        "segments": by_segment.copy(),
        "progress": np.array(list(progress), [(name, "i8") for name in ("rows", "logged_until", "halvings")]),
        "timeline": _ragged([each["history"][: (each["sheet"]["rows"][0] >> 2) + 1] for each in audits]),
        "dropped": np.array(
            [[dropped.get(f"{m} {name}", 0) for name in _TOTALS] for m in range(_METHODS)], float
        ),
    }
    labels, weights = (watches[name][:, :_METHODS].max(axis=1) for name in ("labels", "weight"))
    parts = [
        known
        | {
            "history": audit["history"],
            "alarms": audit["alarms"],
            "rare": sheets["rare"][k],
            "labelled": labels[k],
        }
        | {name: watches[name][k, OWN] for name in ("tolerated", "since")}
        | {"weight": weights[k] / labels[k] if labels[k] else 1.0}
        for k, (known, audit) in enumerate(zip(facts, audits, strict=True))
    ]
    observers = {name: {"release": parts} for name in ("alarms", "blind", "data")[: None if is_first else 1]}
    return {"counters": counters, "failures": {}, "failing": [], "observers": observers}
