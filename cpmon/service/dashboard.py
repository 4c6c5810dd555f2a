"""The Grafana dashboard."""

import re
from typing import Any

Json = dict[str, Any]
Query = tuple[str, str]
"""A PromQL expression and its legend. The chosen monitors are added to each metric in it."""

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
WIDTH = 24
_WHO = "{{monitor}}"


def _rate(metric: str) -> str:
    return f"rate(cpmon_{metric}_total[$__rate_interval])"


def _states(colours: dict[str, str]) -> Json:
    """Show the values 0, 1 and so on as these words, in these colours."""
    options = {str(i): {"text": text, "color": colour} for i, (text, colour) in enumerate(colours.items())}
    return {"mappings": [{"type": "value", "options": options}]}


def _panel(kind: str, title: str, about: str, size: tuple[int, int], *queries: Query, **field: Any) -> Json:
    def chosen(found: re.Match[str]) -> str:
        own = f",{found[2]}" if found[2] else ""
        return found[0] if found[1].startswith("cpmon_ingest") else f'{found[1]}{{monitor=~"$monitor"{own}}}'

    instant = kind in ("stat", "bargauge")
    targets = [
        {
            "refId": chr(ord("A") + place),
            "datasource": SOURCE,
            "expr": re.sub(r"(cpmon_\w+)(?:\{(.*?)\})?", chosen, expression),
            "legendFormat": legend,
            "instant": instant,
            "range": not instant,
        }
        for place, (expression, legend) in enumerate(queries)
    ]
    return {
        "type": kind,
        "title": title,
        "description": about,
        "gridPos": {"w": size[0], "h": size[1]},
        "datasource": SOURCE,
        "targets": targets,
        "fieldConfig": {"defaults": field, "overrides": []},
        "options": _OPTIONS[kind],
    }


_LAST = {"reduceOptions": {"calcs": ["lastNotNull"]}}
_OPTIONS: Json = {
    "stat": _LAST | {"colorMode": "value", "graphMode": "none"},
    "bargauge": _LAST | {"orientation": "horizontal", "displayMode": "basic"},
    "timeseries": {
        "legend": {"showLegend": True, "displayMode": "list", "placement": "bottom", "calcs": []},
        "tooltip": {"mode": "multi", "sort": "none"},
    },
    "state-timeline": {"showValue": "never", "mergeValues": True, "legend": {"showLegend": False}},
}


def _stat(title: str, about: str, expression: str, **field: Any) -> Json:
    return _panel("stat", title, about, (4, 4), (expression, _WHO), color=_fixed("text"), **field)


def _lines(title: str, about: str, *queries: Query, **field: Any) -> Json:
    return _panel("timeseries", title, about, (12, 8), *queries, **field)


def _timeline(title: str, about: str, metric: str, lane: str, colour: str = "blue") -> Json:
    """One lane for each series, filled while it is 1."""
    query = f"{metric} == 1", f"{_WHO} {lane}"
    return _panel("state-timeline", title, about, (12, 6), query, color=_fixed(colour))


def _fixed(colour: str) -> Json:
    return {"mode": "fixed", "fixedColor": colour}


def _bars(title: str, about: str, query: Query) -> Json:
    colour = _fixed("blue")
    return _panel("bargauge", title, about, (8, 8), query, unit="percentunit", min=0, max=1, color=colour)


def _state() -> list[Json]:
    colours = {"failing": "red", "at_risk": "orange", "unknown": "yellow", "ok": "green"}
    place = " or ".join(
        f'{i} * sum without (verdict) (cpmon_verdict{{verdict="{name}"}} == 1)'
        for i, name in enumerate(colours)
    )
    return [
        _stat(
            "Verdict",
            "The worst that the open incidents say. OK means that none is open, and that recent labels agree.",
            place,
            **_states({name.replace("_", " ").upper(): colour for name, colour in colours.items()}),
        ),
        _stat("Open incidents", "Of all kinds.", "sum without (kind, severity) (cpmon_open_incidents)"),
        _stat(
            "Verified until",
            "The prediction time up to which labels are in. The verdict knows nothing of later predictions.",
            "1000 * cpmon_verified_until_timestamp_seconds",
            unit="dateTimeAsIso",
        ),
        _stat(
            "Served coverage",
            "Recent coverage of the sets that users get.",
            "cpmon_coverage_ratio and cpmon_served == 1",
            unit="percentunit",
            decimals=1,
        ),
        _stat("Pending", "Predictions that await their label.", "cpmon_pending_predictions", unit="short"),
        _stat(
            "Since the last label",
            "While this grows, coverage is not being checked.",
            "time() - cpmon_last_label_timestamp_seconds",
            unit="s",
        ),
    ]


def _incidents() -> list[Json]:
    name = "{{incident}}: {{kind}} ({{severity}})"
    since = _panel(
        "stat",
        "Open incidents began",
        "In prediction time, as best known now. The monitor's page says where, and what to do.",
        (12, 6),
        ("1000 * cpmon_incident_since_timestamp_seconds", f"{_WHO} {name}"),
        unit="dateTimeAsIso",
        noValue="No open incident has a date",
        color=_fixed("text"),
    )
    since["options"] = since["options"] | {"textMode": "value_and_name", "orientation": "horizontal"}
    return [_timeline("Incidents", "While each was open.", "cpmon_incident_open", name, "red"), since]


def _panels() -> list[Json]:
    by_method = f"{_WHO} {{{{method}}}}"
    coverage = _lines(
        "Coverage against target",
        "Coverage of the latest labels under each watched method.",
        ("cpmon_coverage_ratio", by_method),
        ("cpmon_target_coverage_ratio", f"{_WHO} target"),
        unit="percentunit",
        max=1,
    )
    dashed = [{"id": "custom.lineStyle", "value": {"fill": "dash", "dash": [10, 10]}}]
    coverage["fieldConfig"]["overrides"] = [
        {"matcher": {"id": "byFrameRefID", "options": "B"}, "properties": dashed}
    ]
    return [
        *_state(),
        *_incidents(),
        coverage,
        _lines(
            "Set size",
            "Mean width of finite intervals, or mean number of classes.",
            (f"{_rate('set_size')} / ({_rate('sized_sets')} > 0)", by_method),
            min=0,
        ),
        _lines(
            "Estimated coverage",
            "What the served sets are expected to cover on the latest predictions, before their labels come.",
            *((f"cpmon_estimate_{key}", f"{_WHO} {key}") for key in ("coverage", "low", "high")),
            unit="percentunit",
            max=1,
        ),
        _lines(
            "Model performance",
            "The model's mean absolute error, or for classes its accuracy.",
            ("cpmon_performance_mae or cpmon_performance_accuracy", f"{_WHO} recent"),
            (
                "cpmon_performance_calibration_mae or cpmon_performance_calibration_accuracy",
                f"{_WHO} at calibration",
            ),
        ),
        _lines(
            "Error among answers",
            "With max_error: the share of the latest labelled answers that were wrong.",
            ("cpmon_answers_recent_error", f"{_WHO} recent"),
            ("cpmon_answers_target", f"{_WHO} target"),
            unit="percentunit",
            min=0,
        ),
        _lines(
            "Rows answered",
            "With max_error: the share of the latest predictions that were answered. The rest were deferred.",
            ("cpmon_answers_recent_share", _WHO),
            unit="percentunit",
            min=0,
            max=1,
        ),
        _timeline("Regime", "What the evidence says of the traffic.", "cpmon_regime", "{{regime}}"),
        _timeline("Active method", "The method that makes the sets.", "cpmon_active_method", "{{method}}"),
        _bars(
            "Worst segments",
            "Recent served coverage of the ten segments with the most evidence against them.",
            (_worst("segment"), f"{_WHO} {{{{segment}}}}"),
        ),
        _bars(
            "Worst classes",
            "Recent served coverage of the ten true classes with the most evidence against them.",
            (_worst("class"), f"{_WHO} {{{{class}}}}"),
        ),
        _bars(
            "Moved features",
            "How far each feature's recent values lie from those at calibration.",
            ("topk(10, cpmon_feature_shift_ratio)", f"{_WHO} {{{{feature}}}}"),
        ),
        _lines(
            "Label flow",
            "Rows a second.",
            (_rate("predictions"), f"{_WHO} predictions"),
            (f"max without (method) ({_rate('labels')})", f"{_WHO} labels"),
            (_rate("unmatched_labels"), f"{_WHO} unmatched labels"),
            (_rate("expired_predictions"), f"{_WHO} expired"),
            (_rate("rejected_rows_by_reason"), f"{_WHO} {{{{reason}}}}"),
            unit="short",
            min=0,
        ),
        _lines(
            "Label delay",
            "Mean time from a prediction to its label.",
            ("cpmon_label_delay_seconds", _WHO),
            unit="s",
            min=0,
        ),
        _lines(
            "Infinite sets",
            "The share of intervals that are unbounded.",
            (f"{_rate('infinite_sets')} / ({_rate('sets')} > 0)", by_method),
            unit="percentunit",
            min=0,
        ),
        _lines(
            "Versions, groups and alphas",
            "Served coverage of the ten with the most evidence against them.",
            (
                "cpmon_part_coverage_ratio and cpmon_part_served == 1"
                " and ignoring (method) cpmon_part_rank <= 10",
                _WHO + " {{model_version}} {{group}} alpha {{alpha}}",
            ),
            unit="percentunit",
            max=1,
        ),
        _lines(
            "Ingest latency",
            "The 99th percentile of the time until a request's rows are durable, over the whole service.",
            (
                "histogram_quantile(0.99, sum by (le, route) "
                "(rate(cpmon_ingest_duration_seconds_bucket[$__rate_interval]))) >= 0",
                "{{route}}",
            ),
            unit="s",
            min=0,
        ),
    ]


def _worst(kind: str) -> str:
    """The first term only picks the series, and puts them in order."""
    return f"0 * sort(cpmon_{kind}_rank <= 10) + cpmon_{kind}_recent_coverage_ratio"


def document() -> Json:
    panels, x, y = _panels(), 0, 0
    for number, panel in enumerate(panels, 1):
        place = panel["gridPos"]
        panel["id"], place["x"], place["y"] = number, x, y
        x = (x + place["w"]) % WIDTH
        y += 0 if x else place["h"]
    monitors = "label_values(cpmon_target_coverage_ratio, monitor)"
    variables = [
        {"type": "datasource", "name": "datasource", "label": "Data source", "query": "prometheus"},
        # Grafana escapes a variable for use in a regular expression only if it can have several values.
        {"type": "query", "name": "monitor", "label": "Monitor", "query": monitors, "multi": True}
        | {"datasource": SOURCE, "refresh": 2, "sort": 1},
    ]
    return {
        "uid": "cpmon",
        "title": "cpmon: coverage",
        "tags": ["cpmon"],
        "schemaVersion": 39,
        "time": {"from": "now-6h", "to": "now"},
        "refresh": "1m",
        "graphTooltip": 1,
        "templating": {"list": variables},
        "panels": panels,
    }
