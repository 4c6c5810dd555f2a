"""A batch: one call on a monitor, as it arrives, as it is applied, and as the journal holds it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from itertools import chain
from typing import Any, Literal

import polars as pl
from pydantic_core import from_json, to_json

from cpmon.config import Config, validated
from cpmon.inputs.columns import Header
from cpmon.inputs.tables import to_frame
from cpmon.pipeline.answer_log import AnswerLog
from cpmon.runtime import Runtime
from cpmon.service.problems import Refusal
from cpmon.service.settings import Limits, Table
from cpmon.service.store import Entry
from cpmon.state.journal_1 import ReleaseLog

Kind = Literal["calibrate", "predict", "record", "labels"]
"""The calls that take rows."""
Control = Literal["retire", "recalibrate"]
"""The calls that take an object of arguments."""
Rows = pl.DataFrame | dict[str, Any]
"""A frame; a single row, for which a frame would cost more than the prediction; or a control's arguments."""

MAX_NESTING = 200
"""The parser's own limit."""
MAX_COLUMNS = 20_000
MAX_KEY = 200
PIECE = r"^[0-9]{1,9}/[0-9]{1,9}$"
_BRACKETS_PER_ROW = 8
_BYTES_PER_CELL = 4
_ROW, _FRAME = "row 2", "arrow 2"
"""An entry's encoding also tells its format. A journal may begin with those of release 0.1.0: "row" and "arrow"."""
_REVIEW = "review"


class Retire(Table):
    version: str | int | float | None


class Recalibrate(Table):
    last: int | None = None


ARGUMENTS: dict[str, type[Table]] = {"retire": Retire, "recalibrate": Recalibrate}


def now() -> float:
    """Return the service's clock."""
    return time.time()


@dataclass(frozen=True)
class Batch:
    """Rows for one monitor. They are stored together with `key` and `positions`, or not at all."""

    kind: Kind | Control
    rows: pl.DataFrame | bytes
    """A frame, or JSON that is parsed in the monitor's turn."""
    key: str | None = None
    """A batch that repeats a recent key gets the first one's reply, and is not applied."""
    positions: Mapping[str, bytes | None] = field(default_factory=dict)
    """How far each named source has read, for `Store.positions`. None forgets a name."""
    arrived: float = field(default_factory=now)
    piece: str = ""
    """Which piece of a calibration it is, as in `2/3`."""

    @property
    def call(self) -> str:
        return f"{self.kind} {self.piece}".strip()

    @property
    def size(self) -> int:
        return len(self.rows) if isinstance(self.rows, bytes) else int(self.rows.estimated_size())


def parse(batch: Batch, limits: Limits) -> Rows:
    """Return a batch's rows. What would take far more memory than its text is refused before it is built."""
    if not isinstance(body := batch.rows, bytes):
        return body
    if body.count(b"{") + body.count(b"[") > _BRACKETS_PER_ROW * limits.rows + MAX_NESTING:
        raise _too_much(f"the body has more objects and arrays than {limits.rows:,} rows need", "rows")
    try:
        # Unlike strict parsers, this takes the NaN and Infinity that Python's json module writes.
        rows = from_json(b"{}" if batch.kind in ARGUMENTS and not body else body, cache_strings="keys")
    except ValueError as error:
        detail = f"the body is not JSON in UTF-8, nested at most {MAX_NESTING} deep: {error}"
        raise Refusal(HTTPStatus.BAD_REQUEST, detail) from None
    if batch.kind in ARGUMENTS:
        if not isinstance(rows, dict):
            detail = (
                f"the body must be an object, with the key {', '.join(ARGUMENTS[batch.kind].model_fields)}"
            )
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, detail)
        return dict(validated(ARGUMENTS[batch.kind], rows))
    if not isinstance(rows, list) or not set(map(type, rows)) <= {dict}:
        detail = 'the body must be an array of objects, even for one row: [{"id": "a", "prediction": 3.2}]'
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, detail)
    if len(rows) > limits.rows:
        raise _too_much(f"{len(rows):,} rows are more than {limits.rows:,}", "rows")
    columns = len(set(chain.from_iterable(rows)))
    if columns > MAX_COLUMNS:
        detail = f"the rows have {columns:,} different keys, and the limit is {MAX_COLUMNS:,}"
        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, detail)
    if columns * len(rows) * _BYTES_PER_CELL > limits.body_bytes:
        raise _too_much(f"{len(rows):,} rows of {columns:,} different keys are too many cells", "body_bytes")
    if rows and not columns:
        raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, "the rows are empty; give them their columns")
    return rows[0] if len(rows) == 1 else to_frame(rows)


def _too_much(what: str, limit: str) -> Refusal:
    detail = f"{what}; send smaller batches, or raise limits.{limit}"
    return Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, detail)


def apply(runtime: Runtime, batch: Batch, rows: Rows) -> tuple[bytes, Entry]:
    """Make the call, and return its reply as JSON and its entry for the journal."""
    runtime.clock, runtime.answer_log = batch.arrived, (answers := AnswerLog())
    reply = _json(_call(runtime, batch.call, rows))
    if isinstance(rows, dict):
        encoding, body = _ROW, to_json(rows, inf_nan_mode="constants")
    else:
        encoding, body = _FRAME, rows.write_ipc_stream(None).getvalue()
    return reply, Entry(batch.call, batch.arrived, encoding, body, answers.recorded())


def review(clock: float) -> Entry:
    """Return the entry for a summary that has opened or closed an incident."""
    return Entry(_REVIEW, clock, _ROW, b"{}", b"")


def repeat(runtime: Runtime, entry: Entry) -> None:
    """Make a journalled call again. It issues the sets that it did then, whichever version runs now."""
    if entry.encoding in (_ROW, _FRAME):
        runtime.answer_log = AnswerLog(entry.answers)
    else:
        log = runtime.answer_log
        runtime.answer_log = log = log if isinstance(log, ReleaseLog) else ReleaseLog(runtime.config)
        log.cue(entry.answers, runtime.flow, calibrates=entry.kind == "calibrate")
    runtime.clock = entry.arrived
    single = entry.encoding in (_ROW, "row")
    _call(runtime, entry.kind, from_json(entry.rows) if single else pl.read_ipc_stream(entry.rows))


def _json(reply: pl.DataFrame | dict[str, Any]) -> bytes:
    if isinstance(reply, pl.DataFrame):
        # Polars writes JSON much faster, but has no spelling for infinity.
        if not any(column.dtype.is_float() and column.is_infinite().any() for column in reply):
            return b'{"rows":%b}' % reply.write_json().encode()
        reply = {"rows": reply.to_dicts()}
    return to_json(reply, inf_nan_mode="strings")


def _call(runtime: Runtime, call: str, rows: Rows) -> pl.DataFrame | dict[str, Any]:
    kind, _, piece = call.partition(" ")
    if isinstance(rows, dict) and kind in (*ARGUMENTS, _REVIEW):
        result = getattr(runtime, kind)(**rows)
        return {} if result is None else dict(result._asdict())
    if piece:
        number, total = map(int, piece.split("/"))
        return runtime.calibrate([rows] if isinstance(rows, dict) else rows, (number, total))._asdict()
    if kind != "predict":
        take = {"calibrate": runtime.calibrate, "record": runtime.record, "labels": runtime.observe}[kind]
        return take([rows] if isinstance(rows, dict) else rows)._asdict()
    if not (isinstance(rows, dict) and _has_plain_result(runtime.config, rows)):
        return runtime.predict([rows] if isinstance(rows, dict) else rows)
    one = runtime.predict_one(rows)
    sets = ("set",) if runtime.started.layout.classes else ("lower", "upper")
    names = ("id", *sets, "threshold", "method", "regime", *["answer"] * bool(runtime.config.max_error))
    return {"rows": [{name: getattr(one, name) for name in names}]}


def _has_plain_result(config: Config, row: dict[str, Any]) -> bool:
    """Whether `predict` would add no columns to the usual ones, so that `predict_one` can stand in."""
    more = len(config.alpha) > 1 or len(config.id) > 1 or config.by or config.calibrate_per == "segment"
    return not (more or Header(row, config).role("model_version"))
