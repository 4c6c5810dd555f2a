"""Carries a feed's records to a monitor. Rows are stored with the position, so none is lost or doubled."""

import sys
import time
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

import polars as pl
from pydantic_core import from_json, to_json

from cpmon.config import Config
from cpmon.errors import InputError
from cpmon.inputs.names import plain
from cpmon.inputs.nested import Mapper
from cpmon.inputs.tables import to_frame
from cpmon.logs.advice import no_outputs
from cpmon.logs.assembler import Assembler, Row
from cpmon.logs.logfile import CHUNK_CELLS, Located, records_in
from cpmon.logs.reading import Findings, settle
from cpmon.logs.spelling import Spelling
from cpmon.plugin.formats import Exchange
from cpmon.service.batches import Batch
from cpmon.service.problems import Unavailable
from cpmon.service.registry import Registry
from cpmon.service.sources.feed import Feed
from cpmon.service.sources.settings import SourceSettings


class _NoOutputs(InputError):
    """None of the rows has a model output."""


class Source:
    """A source as its stored state left it. After an error, build it again: it may be ahead of the store.

    The state has the feed's position, the halves that wait, the format's state and the columns, each under
    keys of its own, so that a batch stores only what it changed.
    """

    def __init__(
        self,
        name: str,
        settings: SourceSettings,
        config: Config,
        registry: Registry,
        feed: Callable[[dict[str, Any]], Feed],
    ) -> None:
        self._settings, self._registry, self._prefix = settings, registry, f"{settings.monitor}/{name}/"
        self._stored = {
            key.removeprefix(self._prefix): from_json(value)
            for key, value in registry.store.positions().items()
            if key.startswith(self._prefix)
        }
        self.findings = Findings(keep=sys.maxsize)
        self.refused = False
        """Whether the monitor has refused rows and never taken any, which points to a wrong mapping."""
        self._labels = settings.holds == "labels"
        self._reading, format = settle(settings.format, settings.read)
        self._mapper = Mapper(config, () if self._labels else self._reading.classes)
        self._spellings: dict[str | None, Spelling] = {}
        self._columns: list[str] = self._stored.get("columns", [])
        self._since: dict[str, float] = {}
        self._assembler = format and Assembler(format, config, self._reading, self._labels, self.findings)
        if self._assembler:
            self.waiting.update((pair, Exchange(*half)) for pair, half in self._part("waiting/").items())
            if self._stored.get("format"):
                self._assembler.format.restore(from_json(self._stored["format"]))
        self.feed = feed(self._part("feed/"))

    @property
    def waiting(self) -> dict[str, Exchange]:
        return self._assembler.waiting if self._assembler else {}

    def steps(self) -> Iterator[int]:
        """Read what is new. Yield how many records were parsed, before their rows are stored."""
        for delivery in self.feed.deliveries(self.findings):
            records = self._opened(delivery.records) if self.feed.has_messages else delivery.records
            rows = list(self._assembler.rows(records)) if self._assembler else [row for _, row in records]
            yield len(delivery.records)
            self._send(rows, delivery.delimiter)
        self._send(self._overdue(), None)
        yield 0

    def _opened(self, messages: list[Located]) -> list[Located]:
        """A format reads either whole messages, or the records in their bodies."""
        records = []
        for where, message in messages:
            whole = self._assembler and self._assembler.format.recognises(message)
            records += [(where, message)] if whole else records_in(message["body"], where, self.findings)
        return records

    def _overdue(self) -> list[Row]:
        """Give up on the other halves that have not come, although all that there is has been read."""
        now = time.monotonic()
        self._since = {pair: self._since.get(pair, now) for pair in self.waiting}
        if not self._assembler or self.feed.behind:
            return []
        latest = now - self._settings.wait_seconds
        return self._assembler.release(takewhile(lambda pair: self._since[pair] <= latest, self.waiting))

    def _send(self, rows: list[Row], delimiter: str | None) -> None:
        """Store rows with the state. Until the monitor has taken some, a restart reads all again."""
        if not (rows or self._columns) or (error := self._try(rows, delimiter, last=True)) is None:
            return
        if not rows:
            raise error
        self._sift(rows, delimiter, error)
        self.refused = not self._columns
        self._send([], None)

    def _sift(self, rows: list[Row], delimiter: str | None, error: Exception) -> None:
        """Halve refused rows until those at fault stand alone, and set these aside.

        The others are stored ahead of the position. After a kill in between, their ids show them as repeats.
        """
        if len(rows) == 1 or isinstance(error, _NoOutputs):
            for row in rows:
                self.findings.set_aside("a row that was refused", error, row)
            return
        for half in rows[: len(rows) // 2], rows[len(rows) // 2 :]:
            if again := self._try(half, delimiter, last=False):
                self._sift(half, delimiter, again)

    def _try(self, rows: list[Row], delimiter: str | None, last: bool) -> Exception | None:
        """Return why the rows were refused, if they were. The last of a delivery take the state along."""
        try:
            frame = self._frame(rows, delimiter) if rows else pl.DataFrame()
            new = [name for name in frame.columns if name not in self._columns]
            roles = self._mapper.names.named
            columns = self._columns + [name for name in new if not self._columns or plain(name) in roles]
            state = self._state(columns) if last else self._stored
            if (changes := self._changes(state) if last else {}) or rows:
                batch = Batch("labels" if self._labels else "record", frame, positions=changes)
                self._registry.submit(self._settings.monitor, batch).result()
        except Unavailable:
            raise
        except Exception as error:
            return error
        self._stored, self._columns, self.refused = state, columns, False
        if last:
            self.feed.stored()
        return None

    def _frame(self, rows: list[Row], delimiter: str | None) -> pl.DataFrame:
        names = self._mapper.names
        if len(rows) * len({name for row in rows for name in row}) > 4 * CHUNK_CELLS:
            raise InputError("the records have too many different fields")
        if delimiter not in self._spellings:
            self._spellings[delimiter] = Spelling("the rows", names, self._reading, self.findings, delimiter)
        frame = self._spellings[delimiter](self._mapper(to_frame(rows)))
        present = set(map(plain, frame.columns))
        absent = [pl.lit(None).alias(name) for name in self._columns if plain(name) not in present]
        frame = frame.with_columns(absent)
        if not (self._labels or names.has_outputs(frame.columns)):
            raise _NoOutputs(no_outputs(rows[0], names))
        return frame

    def _state(self, columns: list[str]) -> dict[str, Any]:
        state: dict[str, Any] = {"columns": columns}
        state |= {f"feed/{key}": value for key, value in self.feed.position.items()}
        state |= {f"waiting/{pair}": half for pair, half in self.waiting.items()}
        if self._assembler:
            state["format"] = _json(self._assembler.format.export()).decode()
        return state

    def _changes(self, state: dict[str, Any]) -> dict[str, bytes | None]:
        changed = {
            key: _json(value) for key, value in state.items() if not _same(self._stored.get(key), value)
        }
        gone = dict.fromkeys(self._stored.keys() - state.keys())
        return {self._prefix + key: value for key, value in (changed | gone).items()}

    def _part(self, prefix: str) -> dict[str, Any]:
        return {
            key.removeprefix(prefix): value for key, value in self._stored.items() if key.startswith(prefix)
        }


def _json(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="constants")


def _same(old: Any, new: Any) -> bool:
    return old is new or bool(old == new)
