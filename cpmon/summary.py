"""A monitor's summary. The terminal, the pages and the metrics all read this one dict."""

import contextlib
import copy
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from cpmon import notes, tally
from cpmon.binding import Binding
from cpmon.config import Config
from cpmon.engine.picking import PICKED
from cpmon.errors import PluginError
from cpmon.forecaster import Forecaster, WarmUp
from cpmon.kinds import Regime
from cpmon.logs.layout import Layout
from cpmon.regime.alarms import ODDS, with_odds
from cpmon.regime.audit import BASELINE, LISTED, OWN, SERVED_ALREADY, blind
from cpmon.results import rejections
from cpmon.tally import Tally
from cpmon.track import Track

EXPECTED_MISSES = 5
"""The verdict is `unknown` until a healthy method would have missed this many labels."""
OVERFLOW = "(other)"
"""The name of the segments past the cap."""
_VERDICTS = ("failing", "ok", "unknown")
"""Of several models' verdicts, the first of these that any has is the monitor's."""

Summary = dict[str, Any]


def summarise(
    config: Config, binding: Binding | None, reasons: Counter[str], serves: bool, early: int
) -> Summary:
    """Return the figures of the first alpha over all models, and in `parts` those of each model and alpha."""
    parts: list[Summary] = []
    tracks: list[Track] = []
    active: list[tuple[int, int]] = []
    counts: Tally = Counter(waiting=early)
    if binding:
        layout, fleet = binding.layout, binding.fleet
        counts.update(fleet.retired[0])
        models = list(fleet.models())
        # The model without a name stays out of sight while it only holds a calibration for the others.
        used = [each for each in models if each[1] or each[2].tracks[0].ledger.count("predictions")]
        named = [each for each in models if each[0] and all(each[0] != other[0] for other in used)]
        for group, version, model in [*used, *named] or models:
            tracks.append(model.tracks[0])
            retired = fleet.idle(group, model)
            active += [(model.last_row, len(tracks) - 1)] * (not retired)
            key = {"group": layout.groups.name(group), "model_version": layout.versions.name(version)}
            parts += [
                key | {"retired": retired} | _track(config, layout, each, serves) for each in model.tracks
            ]
        for track in tracks:
            counts.update(tally.totals(track))
        lost = counts["waiting"] + counts["orphans"] - fleet.unmatched
        lost += sum(
            each.ledger.count("waiting") + each.ledger.count("orphans") for each in _hidden(binding, tracks)
        )
        counts["waiting"] = max(
            min(lost, max(model.tracks[0].ledger.count("waiting") for *_, model in models)), 0
        )
        counts["orphans"] = max(lost - counts["waiting"], 0)

    main = parts[:: len(config.alpha)]
    live = [main[place] for _, place in sorted(active)]
    for _, place in active:
        counts.update(tally.recent(tracks[place]))
    result = _blank(config) | (live[-1] if live else {}) | _pooled(config, binding, counts, live, serves)
    for name in ("group", "model_version", "retired"):
        result.pop(name, None)
    if len(main) > 1 and binding:
        result |= _slices(binding.layout, sum(each.audit.slices for each in tracks), result)
        for name in ("regime_changes", "alarms"):
            merged = [item | _key(part) for part in main for item in part[name]]
            result[name] = sorted(merged, key=lambda item: item["row"])[-LISTED:]

    rejected = rejections(reasons)
    result |= {"rejected": sum(rejected.values()), "rejected_reasons": rejected}
    result |= {"late_labels": reasons["too_late"], "unknown_classes": reasons["unknown_class"]}
    result["parts"] = parts if len(parts) > 1 or any(map(_key, parts)) else []
    return result | {"notes": notes.write(config, result)}


def _hidden(binding: Binding, shown: Sequence[Track]) -> Iterable[Track]:
    seen = set(map(id, shown))
    return (model.tracks[0] for *_, model in binding.fleet.models() if id(model.tracks[0]) not in seen)


def _key(part: Summary) -> Summary:
    return {name: part[name] for name in ("group", "model_version") if part[name] is not None}


def _blank(config: Config) -> Summary:
    """Return the keys that a track fills, as they are before any row."""
    return {
        "name": config.name,
        "alpha": config.alpha[0],
        "task": None,
        "regime": None,
        "method": config.method,
        "guarantee": None,
        "calibration": 0,
        "calibration_needed": None,
        "warming_up": True,
        "labelled_share": None,
        "labelled_only": False,
        **dict.fromkeys(
            ("label_delay_rows", "label_delay_seconds", "label_horizon_seconds", "last_label_time")
        ),
        **{name: {} for name in ("classes", "segments", "lacking_labels", "shifted_features", "details")},
        **{name: [] for name in ("weak_classes", "regime_changes", "alarms")},
    }


def _names(config: Config) -> dict[int, str]:
    return {OWN: config.method, BASELINE: "baseline", SERVED_ALREADY: "logged"}


def _pooled(
    config: Config, binding: Binding | None, counts: Tally, parts: Sequence[Summary], serves: bool
) -> Summary:
    """Return the figures that these counts give, with the worst verdict of the parts."""
    methods = _methods(config, counts, binding is None or binding.layout.forecasts)
    for name, figures in methods.items():
        verdicts = [part["methods"][name]["verdict"] for part in parts if name in part["methods"]]
        figures["verdict"] = min(verdicts, key=_VERDICTS.index, default="unknown")
        figures["alarm"] = figures["verdict"] == "failing"
    result = _headline(counts, methods, serves, any(part["served"] == "logged" for part in parts))
    return result | {
        "verdict": min((part["verdict"] for part in parts), key=_VERDICTS.index, default="unknown")
    }


def _methods(config: Config, counts: Tally, forecasts: bool) -> dict[str, Summary]:
    methods = {}
    for method, name in _names(config).items():
        count = {key.split()[1]: value for key, value in counts.items() if key.startswith(f"{method} ")}
        issued, infinite = int(count.get("issued", 0)), int(count.get("infinite", 0))
        if (issued or not forecasts) if method == SERVED_ALREADY else forecasts:
            methods[name] = {
                "coverage": _rest(count.get("weighted_misses", 0), count.get("weight", 0)),
                "recent_coverage": _rest(count.get("recent_misses", 0), count.get("recent", 0)),
                "mean_size": count.get("size", 0) / (issued - infinite) if issued > infinite else None,
                "infinite": infinite / issued if issued else 0.0,
                "predictions": issued,
                "labelled": int(count.get("labels", 0)),
                "misses": int(count.get("misses", 0)),
                "size_sum": float(count.get("size", 0)),
                "infinite_sets": infinite,
            }
    return methods


def _rest(part: float, whole: float) -> float | None:
    return float((whole - part) / whole) if whole else None


def _headline(counts: Tally, methods: dict[str, Summary], serves: bool, logged: bool) -> Summary:
    own = next(iter(methods))
    served = "logged" if logged or own == "logged" else own if serves else "baseline"
    return {
        "verdict": methods[served]["verdict"],
        "served": served,
        "own": own,
        **{key: methods[own][key] for key in ("coverage", "labelled", "mean_size", "infinite")},
        **{key: int(counts[key]) for key in ("predictions", "pending", "expired", "repeats")},
        "waiting_labels": int(counts["waiting"]),
        "orphan_labels": int(counts["orphans"]),
        "methods": methods,
    }


def _track(config: Config, layout: Layout, track: Track, serves: bool) -> Summary:
    counts, names, book = tally.totals(track), _names(config), track.ledger.books[0]
    counts.update(tally.recent(track))
    methods = _methods(config, counts, layout.forecasts)
    mark = math.nan if track.sieve.horizon else float(book["mark"])
    for method, name in names.items():
        if name in methods:
            verdict = _verdict(track.audit.watches[method], track.alpha, blind(method, mark))
            methods[name] |= {"verdict": verdict, "alarm": verdict == "failing"}
    result = _blank(config) | _headline(counts, methods, serves, track.audit.still_logged)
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
        "alarms": [alarm | {"method": names[alarm["method"]]} for alarm in track.audit.alarms],
    }
    if isinstance(track.forecaster, Forecaster):
        # A plugin that still fails must not hide the counts.
        with contextlib.suppress(PluginError):
            track.mend()
        result |= _plugins(layout, track.forecaster)
    return result | _slices(layout, track.audit.slices, result)


def _number(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None


def _verdict(watch: Any, alpha: float, blinded: bool) -> str:
    """Without an alarm it is `ok` once there are enough labels, unless these few already look bad."""
    if watch["alarm"]:
        return "failing"
    labels, misses = watch["recent"] + watch["open"], watch["recent_misses"] + watch["open_misses"]
    enough = not blinded and (labels * alpha >= EXPECTED_MISSES or watch["dropped"])
    return "ok" if enough and misses <= with_odds(watch["tolerated"], ODDS[1]) * labels else "unknown"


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
        "calibration_needed": active.needed() if active.window.size < active.needed() else None,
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


def shortfall(track: Track) -> str | None:
    """Say how many calibration rows are needed, if there are too few for a finite set."""
    if (
        isinstance(track.forecaster, Forecaster)
        and (active := track.forecaster.active()).window.size < active.needed()
    ):
        return notes.too_few(active.needed())
    return None


def _slices(layout: Layout, slices: Any, summary: Summary) -> Summary:
    """Return each watched method's coverage of each class and segment, and the classes far below target."""
    watched = {name: method for method, name in _names(layout.config).items() if name in summary["methods"]}

    def table(names: Iterable[str], first: int) -> Summary:
        return {
            name: {
                method: {"labelled": int(labels), "coverage": _rest(missed, weight)}
                for method, (labels, weight, missed) in zip(watched, row, strict=True)
            }
            for name, row in zip(names, slices[first:, list(watched.values())].tolist(), strict=False)
        }

    classes = table(layout.classes.names if layout.classes else (), 0)
    segments = table([OVERFLOW, *layout.segments.names], layout.classes.most if layout.classes else 0)
    if segments and not any(each["labelled"] for each in segments[OVERFLOW].values()):
        del segments[OVERFLOW]
    weak = [name for name, each in classes.items() if _far_below(each[summary["served"]], summary["alpha"])]
    return {"classes": classes, "segments": segments, "weak_classes": weak}


def _far_below(figures: Summary, alpha: float) -> bool:
    """Whether coverage is three standard errors below the level at which misses have twice the odds of alpha."""
    low = 1 - with_odds(alpha, 2.25)
    labels = figures["labelled"]
    return bool(labels and figures["coverage"] < low - 3 * np.sqrt(low * (1 - low) / labels))
