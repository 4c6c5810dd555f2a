"""What the loggers that pass on whole HTTP or Kafka messages have in common."""

from typing import Any, NamedTuple

from cpmon.plugin import Exchange, Record, parse_body, rows_of

BODIES = ("body", "value", "payload")
_REQUESTS = ("inputs", "instances")
_RESPONSES = ("outputs", "predictions")


class Message(NamedTuple):
    headers: dict[str, Any]
    """By their names in lower case."""
    body: Any

    @classmethod
    def of(cls, record: Record) -> "Message":
        """Unwrap a message. A record that has no envelope is the body itself."""
        headers = parse_body(record.get("headers") or {})
        if isinstance(headers, list):  # kcat lists names and values in turn
            headers = dict(zip(headers[::2], headers[1::2], strict=True))
        body = next((record[key] for key in BODIES if key in record), record)
        # In Kafka, CloudEvents spells its headers with an underscore.
        named = {name.lower().replace("ce_", "ce-"): value for name, value in headers.items()}
        return cls(named, parse_body(body))

    def field(self, name: str) -> str | None:
        value = self.body.get(name) if isinstance(self.body, dict) else None
        return None if value in (None, "") else str(value)

    def half(self, is_response: bool | None = None) -> Exchange | None:
        """Return the body's rows, or None if it is neither a request nor a response."""
        if is_response is None:
            if not has_rows(self.body):
                return None
            is_response = any(key in self.body for key in _RESPONSES)
        if not is_response:
            return Exchange(inputs=rows_of(self.body))
        return Exchange(outputs=rows_of(self.body), fields={"model_version": self.field("model_version")})


def has_rows(body: Any) -> bool:
    """Whether this is a body of the V1 or the V2 inference protocol."""
    return isinstance(body, dict) and any(key in body for key in _REQUESTS + _RESPONSES)


def is_message(record: Record) -> bool:
    return any(key in record for key in BODIES) and any(key in record for key in ("headers", "key", "topic"))
