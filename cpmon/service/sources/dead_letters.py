"""The dead-letter file of a source."""

import json
import logging
from contextlib import closing
from datetime import UTC, datetime
from logging.handlers import RotatingFileHandler
from pathlib import Path

from cpmon.logs.reading import Unreadable

FOLDER = "dead-letters"
FILE_BYTES = 8 * 2**20
"""A full file is renamed to end in .1, in place of the one before."""
RECORD_CHARACTERS = 2**16


def write_dead_letters(path: Path, records: list[Unreadable]) -> None:
    """Append each record as a line of JSON, with its place and reason. A long one is cut short."""
    path.parent.mkdir(exist_ok=True)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    with closing(RotatingFileHandler(path, maxBytes=FILE_BYTES, backupCount=1)) as file:
        for where, reason, record in records:
            text = _text(record) if isinstance(record, str | bytes) else json.dumps(record, default=_text)
            line = {
                "time": now,
                "where": where,
                "reason": reason,
                "record": text[:RECORD_CHARACTERS].rstrip(),
            }
            file.emit(logging.makeLogRecord({"msg": json.dumps(line)}))


def _text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
