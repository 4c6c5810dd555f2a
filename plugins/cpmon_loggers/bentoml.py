"""BentoML's monitoring logs."""

from typing import Any

from cpmon.plugin import Exchange, LogFormat, Record

_RECENT_REQUESTS = 64
_STAMPS = ("timestamp", "request_id", "trace_id")


class BentoML(LogFormat):
    """The lines that `bentoml.monitor` writes, one for each row, in the local time of its machine.

    The log has the request's id in decimal. Here it is in hexadecimal, as the caller got it in the header
    `X-BentoML-Request-ID`.
    """

    name = "bentoml"
    timezone = "local"
    state = ("rows_seen",)

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self.rows_seen: dict[str, int] = {}
        """How many rows each of the latest requests has had."""

    @classmethod
    def recognises(cls, record: Record) -> bool:
        return all(name in record for name in _STAMPS) or ("meta_data" in record and "columns" in record)

    def read(self, record: Record) -> Exchange:
        if "request_id" not in record:  # the schema, which lies beside the data
            return Exchange(outputs=[])
        row = {name: value for name, value in record.items() if name not in _STAMPS}
        return Exchange(self._row_id(str(record["request_id"])), outputs=[row], time=record["timestamp"])

    def _row_id(self, request: str) -> str | None:
        if not request.isdecimal():  # "None", for rows that were logged outside a request
            return None
        place = self.rows_seen.pop(request, 0)
        self.rows_seen[request] = place + 1
        if len(self.rows_seen) > _RECENT_REQUESTS:
            del self.rows_seen[next(iter(self.rows_seen))]
        return f"{int(request):016x}:{place}" if place else f"{int(request):016x}"
