"""A `logging.Handler` for applications that log their predictions already. It loads none of the engine."""

import contextlib
import logging
from collections.abc import Mapping
from typing import Any, Protocol

from pydantic_core import from_json

from cpmon.config import configure
from cpmon.inputs.names import Names, plain

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class Target(Protocol):
    def record(self, rows: Any, /) -> object: ...
    def observe(self, labels: Any, /) -> object: ...


class MonitorHandler(logging.Handler):
    """Passes the predictions and labels among log records on to a `Monitor`, or a `Client` of the service.

    A record's fields are those of `extra`, of a dict that is its message or its argument, and of a message
    that is a JSON object. One with a model output is a prediction, one with only a label is a label, and any
    other is passed over. An error goes to `handleError`, and never into the application.

    >>> import cpmon
    >>> monitor, logger = cpmon.Monitor(), logging.Logger("eta")
    >>> logger.addHandler(MonitorHandler(monitor))
    >>> logger.info("served", extra={"id": "a", "lower": 2, "upper": 4})
    >>> logger.info({"id": "a", "label": 3})
    >>> monitor.status()["coverage"]
    1.0
    """

    def __init__(self, target: Target, level: int | str = logging.NOTSET, **columns: Any) -> None:
        """A monitor knows its columns. For a client, name those that the service's monitor has renamed."""
        super().__init__(level)
        self._target = target
        self._config = getattr(target, "config", None) or configure(columns)
        self._names = Names(self._config)

    def handle(self, record: logging.LogRecord) -> bool:
        """Targets lock for themselves. A lock here too could deadlock with a client that logs a warning."""
        if wanted := bool(self.filter(record)):
            self.emit(record)
        return wanted

    def emit(self, record: logging.LogRecord) -> None:
        config = self._config
        try:
            row = _fields(record)
            names = set(map(plain, row))
            if self._names.has_outputs(names):
                send, times = self._target.record, [config.timestamp]
            elif names >= self._names.of("label", "id"):
                send, times = self._target.observe, [config.label_timestamp, config.timestamp]
            else:
                return
            send([row if names & set(map(plain, times)) else row | {times[0]: record.created}])
        except Exception:
            self.handleError(record)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {name: value for name, value in vars(record).items() if name not in _STANDARD}
    message = record.msg
    if isinstance(message, str) and message.startswith(("{", "%s")):
        with contextlib.suppress(ValueError):
            message = from_json(record.getMessage())
    for part in record.args, message:
        if isinstance(part, Mapping):
            fields |= {str(name): value for name, value in part.items()}
    return fields
