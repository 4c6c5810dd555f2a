"""Amazon SageMaker's data capture and ground truth."""

import base64
from typing import Any

from cpmon.plugin import Exchange, LogFormat, Record, rows_of


class SageMaker(LogFormat):
    """The JSON Lines of an endpoint's data capture, and those of Model Monitor's ground truth.

    Ground truth names a capture by its `inferenceId`, or by its `eventId` if the caller gave none.
    """

    name = "sagemaker"

    @classmethod
    def recognises(cls, record: Record) -> bool:
        return "captureData" in record or "groundTruthData" in record

    def read(self, record: Record) -> Exchange:
        event = record["eventMetadata"]
        if truth := record.get("groundTruthData"):
            rows = _rows(truth)
            one_line = len(rows) == 1 and isinstance(rows[0], list)
            return Exchange(str(event["eventId"]), labels=rows[0] if one_line else rows)
        capture = record["captureData"]
        return Exchange(
            str(event.get("inferenceId") or event["eventId"]),
            inputs=_inputs(capture.get("endpointInput")),
            outputs=_rows(capture["endpointOutput"]),
            time=event.get("inferenceTime"),
        )


def _rows(side: Record) -> list[Any]:
    """Each side has an encoding of its own."""
    data = base64.b64decode(side["data"]) if side.get("encoding") == "BASE64" else side["data"]
    if "jsonlines" in (side.get("observedContentType") or ""):
        return [row for line in data.splitlines() if line.strip() for row in rows_of(line)]
    return rows_of(data)


def _inputs(side: Record | None) -> list[Any] | None:
    """Images and other binary inputs have no features to read."""
    kind = (side or {}).get("observedContentType") or "text"
    return _rows(side) if side and any(word in kind for word in ("json", "csv", "text")) else None
