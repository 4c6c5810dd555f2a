"""KServe's inference logger."""

import base64
from typing import Any

from cpmon.plugin import Exchange, LogFormat, Options, Record, parse_body
from cpmon_loggers.messages import Message, is_message

_REQUEST = "org.kubeflow.serving.inference.request"
_RESPONSE = "org.kubeflow.serving.inference.response"
_STORED = {
    "id": "ce-id",
    "reqtype": "ce-type",
    "component": "ce-component",
    "inferenceservice": "ce-inferenceservicename",
    "namespace": "ce-namespace",
    "metadata": "ce-metadata",
}
"""The header that each field of a record in blob storage stands for."""


class KServeOptions(Options):
    request_id: str | None = None
    """What labels call a request: `body`, `Ce-Id`, or a header in the logger's metadata such as
    `X-Request-Id`. By default it is the id in the request's body if there is one, and else `Ce-Id`."""
    component: str = "predictor"
    """Whose events count. A transformer and an explainer log the same requests again."""
    service: str | None = None
    """The InferenceService to read, where several log to one place."""


class KServe(LogFormat):
    """The CloudEvents of KServe's logger, with V1 or V2 bodies, as it posts them or stores them in a bucket.

    A request and its response share `Ce-Id`, and come in either order.
    """

    name = "kserve"
    Options = KServeOptions

    @classmethod
    def recognises(cls, record: Record) -> bool:
        return is_message(record) or "reqType" in record or "ReqType" in record

    def read(self, record: Record) -> Exchange | None:
        message = Message.of(record if is_message(record) else _as_message(record))
        headers, options = message.headers, self.options
        kind, service = headers.get("ce-type"), headers.get("ce-inferenceservicename")
        if (
            kind not in (_REQUEST, _RESPONSE, None)
            or (headers.get("ce-component") or options.component) != options.component
            or options.service not in (None, service)
            or not message.body
            or (kind != _REQUEST and _is_status(message.body))
        ):
            return None
        half = message.half(kind == _RESPONSE if kind else None)
        if half is None:
            return None
        event = headers.get("ce-id")
        return half._replace(
            id=self._id(message, is_response=half.outputs is not None),
            time=headers.get("ce-time"),
            fields={**half.fields, "service": service},
            pair=f"{headers.get('ce-namespace')}/{service}/{event}" if event else None,
        )

    def _id(self, message: Message, is_response: bool) -> str | None:
        wanted, event = (self.options.request_id or "").lower(), message.headers.get("ce-id")
        if wanted == "body":
            return message.field("id")
        if not wanted:
            # A response's id may be the server's invention, which the event's id beats.
            return (event or message.field("id")) if is_response else (message.field("id") or event)
        if wanted == "ce-id":
            return str(event) if event else None
        metadata = parse_body(message.headers.get("ce-metadata") or "{}")
        values = [value for name, value in metadata.items() if name.lower() == wanted]
        return str(values[0][0]) if values else None


def _as_message(stored: Record) -> Record:
    fields = {name.lower(): value for name, value in stored.items()}
    headers = {header: fields.get(name) or None for name, header in _STORED.items()}
    if headers["ce-metadata"] == "null":
        del headers["ce-metadata"]
    return {"headers": headers, "body": base64.b64decode(fields.get("bytes") or "")}


def _is_status(body: Any) -> bool:
    """The logger also passes on the answers to calls for a model's readiness and metadata."""
    return isinstance(body, dict) and any(
        key in body for key in ("ready", "live", "platform", "models", "extensions")
    )
