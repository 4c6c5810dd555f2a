"""The kind of plugin that reads an inference logger's records."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from cpmon.plugin.kinds import Plugin

Record = Mapping[str, Any]
"""A line of JSON, a row of a table, or a message with its `headers` and `body`, and in Kafka its `key`."""


class Exchange(NamedTuple):
    """What one record says of one request. Each list has a value per row: a number, a list or a dict."""

    id: str | None = None
    """What labels call the request. Rows without an id of their own get `id`, `id:1`, `id:2` and so on."""
    inputs: list[Any] | None = None
    outputs: list[Any] | None = None
    labels: list[Any] | None = None
    time: Any = None
    fields: Mapping[str, Any] = {}
    """Further columns, the same for all its rows."""
    pair: str | None = None
    """Where a request and its response are logged apart, in either order, this is the same in both."""


class LogFormat(Plugin):
    """A plugin that reads one logger's records, for both `cpmon replay --format` and `cpmon serve`.

    It only unwraps: decoding files, pairing, splitting rows and naming columns are done for it. What it
    must remember between records goes in `state`, as JSON values, and is stored with a source's position.
    """

    timezone: ClassVar[str | None] = None
    """The zone of the logger's times, if they name none and are not in UTC: a zone's name, or `local`."""

    def __init__(self, options: Any) -> None:
        self.options = options

    @classmethod
    def recognises(cls, record: Record) -> bool:
        """Whether this logger wrote the record. A file with no such record is read as a plain table."""
        raise NotImplementedError

    def read(self, record: Record) -> Exchange | None:
        """Unwrap a record that was recognised. Return None if it is not about a prediction.

        If this raises, the record is set aside with the error as its reason, and the others go on.
        """
        raise NotImplementedError
