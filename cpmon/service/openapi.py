"""The OpenAPI document of the routes."""

from importlib.metadata import version
from typing import Any

from cpmon.service.batches import MAX_KEY, PIECE
from cpmon.service.settings import MAX_NAME
from cpmon.watch.incidents import KINDS

Schema = dict[str, Any]

STATES = ("open", "closed")


def _either(*types: str, about: str = "") -> Schema:
    return {"type": list(types)} | ({"description": about} if about else {})


def _record(required: Schema, **optional: Schema) -> Schema:
    return {"type": "object", "required": list(required), "properties": required | optional}


def _array(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _named(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


_COUNT: Schema = {"type": "integer", "minimum": 0}
_TEXT: Schema = {"type": "string"}
_REAL = {"anyOf": [_either("number", "null"), {"enum": ["Infinity", "-Infinity"]}]}
_VERDICT = {"enum": ["ok", "at_risk", "failing", "unknown"]}
_ID = _either("string", "integer", "null", about="Joins a label to its prediction.")
_LABEL = _either("number", "string", "boolean", "null", about="The outcome; null if it is not known yet.")
_TIME = _either("string", "number", "null", about="ISO 8601, or time since 1970.")
_PART = {"group": _either("string", "null"), "model_version": _either("string", "null"), "rows": _COUNT}

SCHEMAS = {
    "Row": _record(
        {},
        id=_ID,
        prediction=_either("number", "null", about="The model's number, in regression."),
        lower=_REAL,
        upper=_REAL,
        set=_array(_either("string", "integer")),
        label=_LABEL,
        timestamp=_TIME,
    )
    | {
        "description": "Also `p_<class>` for each class's probability, or `logit_<class>`, and `x_*` for features. "
        "A monitor's settings can rename any column."
    },
    "Label": _record({}, id=_ID, label=_LABEL, label_timestamp=_TIME),
    "Receipt": _record(
        {
            "accepted": _COUNT,
            "rejected": _COUNT,
            "reasons": {"type": "object", "additionalProperties": _COUNT},
        }
    ),
    "Retire": _record(
        {"version": _either("string", "number", "null", about="Null for the rows that name no version.")}
    ),
    "Recalibrate": _record(
        {}, last=_either("integer", "null", about="Use only so many of the latest rows.") | {"minimum": 1}
    ),
    "Recalibration": _record(
        {"calibrated": _array(_record(_PART)), "too_few": _array(_record(_PART | {"needed": _COUNT}))}
    ),
    "Result": _record(
        {
            "id": {},
            "threshold": _REAL,
            "method": _either("string", "null"),
            "regime": _either("string", "null"),
        },
        lower=_REAL,
        upper=_REAL,
        set=_either("array", "null") | {"items": _TEXT},
        answer=_either("string", "null", about="With `max_error`: the likeliest class, or null to defer."),
    )
    | {"description": "Null for a row that was set aside. Several alphas add columns such as `lower_80`."},
    "Example": _record(
        {},
        id=_either("string", "null"),
        time=_either("string", "null", about="The prediction's time, in ISO 8601."),
        row=_either("integer", "null"),
        output={"anyOf": [_REAL, _record({"class": _TEXT, "probability": {"type": "number"}})]},
        set=_either("array", "null", about="The two bounds, null where infinite; or up to 10 classes."),
        label=_LABEL,
        columns={"type": "object", "additionalProperties": _either("string", "number", "null")},
    ),
    "Incident": _record(
        {
            "id": _COUNT,
            "kind": {"enum": list(KINDS)},
            "severity": {"enum": ["critical", "warning"]},
            **dict.fromkeys(("since", "raised", "closed"), _either("string", "null")),
            "since_row": _either("integer", "null"),
            "where": _array(_record({"column": _TEXT}, values=_array(_TEXT), above=_REAL, up_to=_REAL)),
            **dict.fromkeys(("what", "cause", "advice"), _TEXT),
            "examples": _array(_named("Example")) | {"description": "Up to 20 rows, newest first."},
        }
    ),
    "Summary": _record(
        {
            "name": _TEXT,
            "verdict": _VERDICT,
            "served": _TEXT,
            "coverage": _either("number", "null"),
            **dict.fromkeys(("predictions", "labelled", "pending", "rejected"), _COUNT),
            "regime": _either("string", "null"),
            "methods": {"type": "object"},
            "incidents": _array(_named("Incident")),
            "notes": _array(_TEXT),
        }
    ),
    "Problem": _record({"type": _TEXT, "title": _TEXT, "status": _COUNT, "detail": _TEXT}),
}

_PROBLEMS = {
    400: "The body is not JSON, or is nested too deep.",
    401: "The token is missing or wrong.",
    403: "The request came from another site's page, or under another host name.",
    404: "There is no such monitor, incident or source.",
    408: "The body came too slowly.",
    409: "The service has as many monitors as it may.",
    413: "The body is past a limit.",
    415: "The body is not marked as JSON.",
    422: "The rows, the arguments or the name are wrong. Nothing was changed.",
    500: "A plugin failed. Nothing was changed.",
    503: "The disk is full, or too much is waiting. Nothing was changed; send again.",
}
_NAME = {
    "name": "name",
    "in": "path",
    "required": True,
    "schema": _TEXT | {"minLength": 1, "maxLength": MAX_NAME, "pattern": "^[^/]+$"},
    "example": "eta",
}
_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A request that repeats a recent key gets the first one's answer, and is not applied.",
    "schema": _TEXT | {"maxLength": MAX_KEY},
}
_PIECE = {
    "name": "piece",
    "in": "query",
    "description": "Numbers the requests of one calibration, from 1/3 to 3/3. It takes effect with the last.",
    "schema": _TEXT | {"pattern": PIECE},
    "example": "1/1",
}
_STATE = {
    "name": "state",
    "in": "query",
    "description": "Lists only these.",
    "schema": {"enum": list(STATES)},
}
_INCIDENT = {"name": "id", "in": "path", "required": True, "schema": _COUNT, "example": 1}


def _operation(
    name: str, summary: str, answer: Schema | None, *problems: int, media: str = "application/json"
) -> Schema:
    responses: Schema = {"204": {"description": "Done."}}
    if answer:
        responses = {"200": {"description": "Done.", "content": {media: {"schema": answer}}}}
    for status in sorted({401, 403, *problems}):
        content = {"application/problem+json": {"schema": _named("Problem")}}
        responses[str(status)] = {"description": _PROBLEMS[status], "content": content}
    return {"operationId": name, "summary": summary, "responses": responses}


def _post(kind: str, summary: str, body: Schema, example: Any, answer: Schema, *more: Schema) -> Schema:
    content = {"application/json": {"schema": body, "example": example}}
    post = _operation(kind, summary, answer, *_PROBLEMS)
    request = {"required": kind != "recalibrate", "content": content}
    post |= {"parameters": [_NAME, _KEY, *more], "requestBody": request}
    return {f"/v1/monitors/{{name}}/{kind}": {"post": post}}


def _ingest(kind: str, summary: str, row: str, example: Schema, answer: Schema, *more: Schema) -> Schema:
    return _post(kind, summary, _array(_named(row)), [example], answer, *more)


def document() -> Schema:
    receipt, row = _named("Receipt"), {"id": "a", "prediction": 31.5, "x_distance": 4.2}
    results = _record({"rows": _array(_named("Result"))})
    listing = _record({"monitors": _array(_record({"name": _TEXT, "verdict": _VERDICT}))})
    incidents = _record({"incidents": _array(_named("Incident"))})
    health = _operation("health", "Answers once the state is read.", _TEXT, media="text/plain")
    sink = _operation("sink", "Store a logger's event for a source.", _record({}), 404, 408, 413, 503)
    event: Schema = {"content": {"application/json": {"schema": {}}}}
    paths = {
        **_ingest("calibrate", "Calibrate on labelled rows.", "Row", row | {"label": 29}, receipt, _PIECE),
        **_ingest("predict", "Return each row's interval or set.", "Row", row, results),
        **_ingest("record", "Log predictions without taking their sets.", "Row", row, receipt),
        **_ingest("labels", "Take labels, by id.", "Label", {"id": "a", "label": 35}, receipt),
        **_post("retire", "End a model version.", _named("Retire"), {"version": "v2"}, _record({})),
        **_post(
            "recalibrate",
            "Calibrate on the latest labelled rows.",
            _named("Recalibrate"),
            {},
            _named("Recalibration"),
        ),
        "/v1/monitors/{name}": {
            "parameters": [_NAME],
            "get": _operation("summary", "Return a monitor's summary.", _named("Summary"), 404),
            "delete": _operation("delete", "Erase a monitor's state.", None, 404, 503),
        },
        "/v1/monitors/{name}/incidents": {
            "parameters": [_NAME, _STATE],
            "get": _operation("incidents", "List a monitor's incidents, oldest first.", incidents, 404, 422),
        },
        "/v1/monitors/{name}/incidents/{id}": {
            "parameters": [_NAME, _INCIDENT],
            "get": _operation("incident", "Return an incident with its examples.", _named("Incident"), 404),
        },
        "/v1/sources/{name}": {"post": sink | {"parameters": [_NAME], "requestBody": event}},
        "/v1/monitors": {"get": _operation("monitors", "List the monitors.", listing)},
        "/metrics": {"get": _operation("metrics", "Prometheus metrics.", _TEXT, media="text/plain")},
        "/healthz": {"get": health | {"security": []}},
        "/openapi.json": {"get": _operation("openapi", "This document.", {"type": "object"})},
        "/": {
            "get": _operation(
                "page", "The status page; ?monitor=NAME opens one.", _TEXT, 404, media="text/html"
            )
        },
    }
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "cpmon",
            "version": version("cpmon"),
            "description": "Rows that were answered with 200 are on disk.",
        },
        "paths": paths,
        "security": [{}, {"token": []}],
        "components": {
            "schemas": SCHEMAS,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
