"""Vertex AI's request-response logging."""

from typing import Any

from cpmon.plugin import Exchange, LogFormat, Record, parse_body


class Vertex(LogFormat):
    """An export of the BigQuery table, whose payloads are arrays with one JSON text for each row."""

    name = "vertex"

    @classmethod
    def recognises(cls, record: Record) -> bool:
        return "request_payload" in record and "response_payload" in record

    def read(self, record: Record) -> Exchange:
        return Exchange(
            str(record["request_id"]),
            inputs=_rows(record["request_payload"]) or None,
            outputs=_rows(record["response_payload"]) or None,
            time=record.get("logging_time"),
            fields={"deployed_model_id": record.get("deployed_model_id")},
        )


def _rows(payload: Any) -> list[Any]:
    return [parse_body(f"[{text}]")[0] for text in parse_body(payload) or ()]
