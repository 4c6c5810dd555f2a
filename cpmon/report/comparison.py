"""Replays one log under each method that can take it, and scores them alike."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from numba.core import event

from cpmon.engine.jit import Floats
from cpmon.errors import CpmonError, InputError
from cpmon.inputs.tables import Rows
from cpmon.plugin.catalogue import Catalogue
from cpmon.plugin.kinds import Method, Plugin, Policy, Score
from cpmon.plugin.observers import negligible_miss_rate
from cpmon.plugin.recipe import find_methods, find_policy
from cpmon.replays import Replay, replay
from cpmon.replays.replayer import Progress
from cpmon.watch.explanation import Summary

WINDOW = 500
"""The worst window is this many consecutive labelled predictions."""
_PLAIN = "split"
"""The method that asks nothing of a log, so that whatever it refuses is a fault of the input."""


def compare(
    log: Rows,
    *,
    methods: Sequence[str] | None = None,
    options: Mapping[str, Any] | None = None,
    plugins: Iterable[type[Plugin]] = (),
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Return each method's figures on a log, best first, as JSON values. `settings` are those of `replay`.

    By default `methods` are all that are installed or among `plugins`; those that cannot take the log are
    `skipped`, with the reason. Each gets the `options` that it declares. `progress` is told the methods done.

    >>> log = {"prediction": [0] * 21, "label": [*range(1, 20), 18, 19]}
    >>> compare(log, methods=["split"], warmup=19)["methods"][0]["interval_score"]
    46.0
    """
    settings["plugins"] = plugins = tuple(plugins)
    catalogue, skipped = Catalogue(plugins), dict[str, str]()
    if not methods:
        loaded, skipped = catalogue.survey()
        methods = [name for name, plugin in loaded.items() if issubclass(plugin, Method | Policy)]
    score = [catalogue.find(settings["score"], "score", Score)] if settings.get("score") else []
    shares = {name: _taken(options or {}, [*_plugins_of(name, catalogue), *score]) for name in methods}
    if unused := set(options or ()).difference(*shares.values()):
        raise InputError(
            f"none of the methods takes the option {min(unused)!r}; `cpmon plugins` lists theirs"
        )

    plain = replay(log, method=_PLAIN, options=_taken(options or {}, score), keep_rows=False, **settings)
    _check(plain)
    rows = []
    for done, (name, own) in enumerate(shares.items()):
        if progress:
            progress(done, len(shares))
        try:
            rows.append(_row(name, *_timed(log, method=name, options=own, **settings)))
        except CpmonError as error:
            skipped[name] = str(error)
    if not rows:
        raise InputError("; ".join(f"{name}: {reason}" for name, reason in skipped.items()))

    summary, classes = plain.summary, len(plain.summary["classes"])
    rows.sort(key=lambda row: (not row["holds"], _loss(row, classes)))
    rows += [_figures("logged", summary)] if "logged" in summary["methods"] else []
    facts = {key: summary[key] for key in ("task", "alpha", "predictions", "labelled", "rejected")}
    notes = {key: summary[key] for key in ("best_case", "warnings", "notes")}
    return facts | {"window": WINDOW, "methods": rows, "skipped": skipped} | notes


def interval_score(lower: Floats, upper: Floats, label: Floats, alpha: float) -> float:
    """Return the mean Winkler score: the width, plus 2 / alpha times how far the label lies outside.

    So that all methods are scored on the same rows, an infinite bound counts as the most extreme label on its
    side, and an empty interval as its midpoint.

    >>> interval_score(np.array([0, -np.inf]), np.array([2, np.inf]), np.array([3.0, 9.0]), 0.5)
    6.0
    """
    lower, upper = (np.nan_to_num(each, neginf=label.min(), posinf=label.max()) for each in (lower, upper))
    with np.errstate(over="ignore", invalid="ignore"):
        middle = lower / 2 + upper / 2
        lower, upper = np.minimum(lower, middle), np.maximum(upper, middle)
        return float(np.mean(upper - lower + 2 / alpha * abs(label - label.clip(lower, upper))))


def _check(plain: Replay) -> None:
    if len(plain.monitor.config.alpha) > 1:
        raise InputError("methods are compared at one alpha; give only one")
    if plain.summary["own"] == "logged":
        raise InputError("the log has served sets only; methods need the prediction or the probabilities")
    if not plain.summary["labelled"]:
        raise InputError(
            " ".join(["no prediction has a label to compare methods on.", *plain.summary["warnings"]])
        )


def _plugins_of(name: str, catalogue: Catalogue) -> list[type[Plugin]]:
    policy = find_policy(name, catalogue)
    return [policy] if policy else [plugin for plugin, _ in find_methods(name, catalogue)]


def _taken(options: Mapping[str, Any], plugins: Sequence[type[Plugin]]) -> dict[str, Any]:
    """Return the options that these plugins declare, as `gamma` or as `aci.gamma`."""
    known = {
        prefix + name
        for each in plugins
        for name in each.Options.model_fields
        for prefix in ("", f"{each.name}.")
    }
    return {key: value for key, value in options.items() if key in known}


def _timed(log: Rows, **settings: Any) -> tuple[Replay, float]:
    """Replay, and return the processor seconds from the end of the warm-up to the last prediction.

    If much of that went into loading compiled code, the replay is run again.
    """
    marks: list[float] = []
    loading: list[float] = []
    for _ in range(2):
        marks.clear()
        loading.clear()
        with event.install_timer("numba:compiler_lock", loading.append):
            result = replay(
                log, keep_labels=True, progress=lambda *_: marks.append(time.process_time()), **settings
            )
        seconds = marks[-1] - marks[0]
        if sum(loading) < seconds / 10:
            break
    return result, seconds


def _figures(name: str, summary: Summary) -> dict[str, Any]:
    """Return the figures that a summary has. A method holds if its excess of misses is small, or chance."""
    method, alpha = summary["methods"][name], summary["alpha"]
    noise = 2 * math.sqrt(alpha * (1 - alpha) / max(method["labelled"], 1))
    return {
        "method": name,
        "holds": 1 - (method["coverage"] or 0) <= max(negligible_miss_rate(alpha), alpha + noise),
        **{key: method[key] for key in ("coverage", "mean_size", "infinite")},
        **dict.fromkeys(("worst_window", "interval_score", "rows_per_second")),
    }


def _row(name: str, result: Replay, seconds: float) -> dict[str, Any]:
    summary, rows = result.summary, result.rows.drop_nulls("covered")
    if summary["repeats"]:
        # A repeated prediction has a result row each time.
        rows = rows.filter(
            pl.col("id").is_null() | pl.struct(pl.exclude("label", "covered")).is_first_distinct()
        )
    row = _figures(summary["own"], summary) | {
        "method": name,
        "worst_window": rows["covered"].cast(pl.Float64).rolling_mean(WINDOW).min(),
        "rows_per_second": summary["predictions"] / seconds if seconds else None,
    }
    if summary["task"] == "regression" and len(rows):
        lower, upper, label = rows.select("lower", "upper", "label").to_numpy().T
        score = interval_score(lower, upper, label, summary["alpha"])
        row["interval_score"] = score if math.isfinite(score) else None
    return row


def _loss(row: Summary, classes: int) -> float:
    """Return what ranks a method: its interval score, or for classes its mean size."""
    if classes:
        return float(row["mean_size"] or 0)
    return math.inf if row["interval_score"] is None else float(row["interval_score"])
