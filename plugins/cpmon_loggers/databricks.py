"""The inference tables of Databricks, whose requests are MLflow's."""

from typing import Any

from cpmon.plugin import Exchange, LogFormat, Record, parse_body, rows_of

# The three generations of the table name these differently.
_IDS = ("client_request_id", "databricks_request_id", "request_id")
_TIMES = ("request_time", "timestamp_ms", "event_time")


class Databricks(LogFormat):
    """An exported inference table, whose columns `request` and `response` hold JSON.

    Labels name a request by its `client_request_id`, or by Databricks' own id if the caller gave none.
    Failed requests are passed over.
    """

    name = "databricks"

    @classmethod
    def recognises(cls, record: Record) -> bool:
        return {"request", "response"} <= _plain(record).keys()

    def read(self, record: Record) -> Exchange | None:
        record = _plain(record)
        if int(float(record.get("status_code") or 200)) != 200:
            return None
        request, response = _first(record, "request"), _first(record, "response")
        if response is None:
            raise ValueError(
                f"its response was not logged ({record.get('logging_error_codes') or 'no reason given'})"
            )
        name = _first(record, *_IDS)
        return Exchange(
            None if name is None else str(name),
            inputs=None if request is None else rows_of(request),
            outputs=rows_of(response),
            time=_first(record, *_TIMES),
            fields={"model_version": _version(_first(record, "request_metadata"))},
        )


class MLflow(Databricks):
    """Any table with MLflow's scoring requests and responses in the columns `request` and `response`."""

    name = "mlflow"


def _plain(record: Record) -> Record:
    """A table that went through a spreadsheet may have its names in capitals or in words."""
    return {name.lower().replace(" ", "_"): value for name, value in record.items()}


def _first(record: Record, *names: str) -> Any:
    """A CSV export spells null out."""
    return next((record[name] for name in names if record.get(name) not in (None, "", "null")), None)


def _version(metadata: Any) -> Any:
    metadata = parse_body(metadata)
    if isinstance(metadata, list):  # Parquet holds a map as a list of entries
        metadata = {entry["key"]: entry["value"] for entry in metadata}
    return (metadata or {}).get("model_version")
