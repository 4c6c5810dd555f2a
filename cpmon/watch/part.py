"""The summary of one track: one group's model version at one alpha."""

import contextlib
import copy
import json
import math
from collections.abc import Callable
from typing import Any

from cpmon.config import Config
from cpmon.engine.picking import PICKED
from cpmon.errors import PluginError
from cpmon.inputs.layout import Layout
from cpmon.pipeline import tally
from cpmon.pipeline.alarms import EXPECTED_MISSES, ODDS, with_odds
from cpmon.pipeline.audit import RARE, blind
from cpmon.pipeline.forecaster import Forecaster, WarmUp
from cpmon.pipeline.track import Track
from cpmon.plugin.kinds import Regime
from cpmon.watch.figures import Summary, blank, headline, method_names, of_methods, of_slices


def of_track(config: Config, layout: Layout, track: Track, serves: bool) -> Summary:
    counts, names, book = tally.totals(track), method_names(config), track.ledger.books[0]
    counts.update(tally.recent(track))
    methods = of_methods(config, counts, layout.forecasts)
    mark = math.nan if track.sieve.completes else float(book["mark"])
    for method, name in names.items():
        if name in methods:
            verdict = _verdict(track.audit.watches[method], track.alpha, blind(method, mark))
            # If even the sets that are made for the rare class lose it, so do all others.
            verdict = "failing" if track.audit.watches[RARE]["alarm"] else verdict
            methods[name] |= {"verdict": verdict, "alarm": verdict == "failing"}
    result = blank(config) | headline(counts, methods, serves, track.audit.still_logged)
    rare = (
        layout.classes
        and layout.classes.names[1:2]
        and layout.classes.names[int(track.audit.sheet["rare"][0])]
    )
    result |= {
        "alpha": track.alpha,
        "task": "classification" if layout.classes else "regression",
        "method": WarmUp.method if track.warming else result["own"],
        "calibration": track.calibration,
        "calibration_needed": track.quota.wanted if track.warming or not track.calibration else None,
        "warming_up": layout.forecasts and (track.warming or not track.calibration),
        "labelled_share": result["labelled"] / counts["predictions"] if counts["predictions"] else None,
        "labelled_only": bool(mark <= PICKED),
        "label_delay_rows": float(book["delay_rows"]) if book["settled"] > book["expired"] else None,
        "label_delay_seconds": _number(book["delay_seconds"]),
        "label_horizon_seconds": track.sieve.horizon or None,
        "last_label_time": _number(book["last_label"]),
        "regime_changes": copy.deepcopy(track.changes),
        "alarms": [
            alarm
            | (
                {"method": result["served"], "class": rare}
                if alarm["method"] == RARE
                else {"method": names[alarm["method"]]}
            )
            for alarm in track.audit.alarms
        ],
    }
    if isinstance(track.forecaster, Forecaster):
        # A plugin that still fails must not hide the counts.
        with contextlib.suppress(PluginError):
            track.mend()
        result |= _plugins(layout, track.forecaster)
    return result | of_slices(layout, track.audit.slices, result)


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _verdict(watch: Any, alpha: float, blinded: bool) -> str:
    """Without an alarm it is `ok` once there are enough labels, unless these few already look bad."""
    if watch["alarm"]:
        return "failing"
    labels, misses = watch["recent"] + watch["open"], watch["recent_misses"] + watch["open_misses"]
    enough = not blinded and (labels * alpha >= EXPECTED_MISSES or watch["dropped"])
    # The latest batch is not yet evidence, and one bad day is lost among ten.
    latest = (
        watch["open"] * alpha < EXPECTED_MISSES
        or watch["open_misses"] <= with_odds(watch["tolerated"], ODDS[3]) * watch["open"]
    )
    return (
        "ok" if enough and latest and misses <= with_odds(watch["tolerated"], ODDS[1]) * labels else "unknown"
    )


def _plugins(layout: Layout, forecaster: Forecaster) -> Summary:
    """Return the regime, the method that makes the sets now, its promise, and what the plugins report."""
    selector, active = forecaster.selector, forecaster.active()
    details = {
        plugin.name: report
        for plugin in forecaster.plugins()
        if (report := _asked(plugin.name, plugin.report))
    }
    return {
        "regime": selector and Regime(selector.regime).name,
        "method": active.name,
        "guarantee": _asked(active.name, lambda: forecaster.promise()._asdict()),
        "calibration_needed": active.shortfall(),
        "few_batches": forecaster.few_batches,
        "lacking_labels": {layout.schema.classes[k]: count for k, count in active.lacking().items()},
        "shifted_features": details.get(selector.detector.name, {}).get("shifted_features", {})
        if selector
        else {},
        "details": details,
    }


def _asked(name: str, question: Callable[[], Summary]) -> Summary:
    """Return a plugin's answer as JSON values, or else what went wrong, since the counts must still be had."""
    try:
        return dict(
            json.loads(json.dumps(question(), default=lambda value: value.tolist()), parse_constant=str)
        )
    except Exception as error:
        return {"error": f"plugin {name!r} failed to report: {error!r}"}
