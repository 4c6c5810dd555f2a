"""One file of Parquet, CSV or JSON, read in bounded pieces."""

import gzip
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from io import StringIO, TextIOWrapper
from pathlib import Path
from typing import IO, Any, TextIO, cast
from urllib.parse import unquote

import polars as pl
from pydantic_core import from_json

from cpmon.errors import InputError
from cpmon.inputs.names import Names, plain
from cpmon.inputs.tables import to_frame
from cpmon.logs.delimited import SEARCHED_LINES, Dialect, find_dialect, read_rows
from cpmon.logs.reading import Findings, Reading

CHUNK_ROWS = 250_000
CHUNK_CELLS = 8_000_000
HEAD = 2**19
"""The bytes from which a file's kind, encoding and header are told."""
_JSON = re.compile(r'^[ \t]*+(\[\s*+)?\{\s*+"[^"]', re.MULTILINE)
_DOCUMENT = re.compile(r"\s*+(\[\s*+\{|\{[ \t]*+\n)")

Located = tuple[str, dict[str, Any]]
"""A record, after the words that say where it is."""


class LogFile:
    """A file is Parquet if it starts so, JSON if a line does, and else CSV. The ending .gz means gzip."""

    def __init__(self, path: Path, names: Names, reading: Reading) -> None:
        self.path, self._names, self._reading = path, names, reading
        self.is_compressed = path.suffix.lower() == ".gz"
        with self.binary() as file:
            self._head = file.read(HEAD)
        if self._head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise InputError(f"{path} is a workbook or a zip archive; save or unpack it as CSV")
        self.is_parquet = self._head.startswith(b"PAR1") or path.suffix.lower() in (".parquet", ".pq")

    @cached_property
    def encoding(self) -> str:
        import chardet

        usual = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252"]
        found = self._reading.encoding or chardet.detect(self._head, include_encodings=usual)["encoding"]
        return found if found and found != "ascii" else "utf-8"

    @cached_property
    def _start(self) -> str:
        with self._explained():
            return StringIO(self._head.decode(self.encoding, "replace"), newline=None).read()

    @cached_property
    def is_json(self) -> bool:
        named_csv = {".csv", ".tsv"} & set(map(str.lower, self.path.suffixes[-2:]))
        return not (self.is_parquet or named_csv) and bool(_JSON.search(self._start))

    @property
    def is_document(self) -> bool:
        """Whether it is one JSON value over many lines."""
        return self.is_json and bool(_DOCUMENT.match(self._start))

    @property
    def has_lines(self) -> bool:
        """Whether its bytes can be cut into records at line feeds."""
        return not (self.is_parquet or self.is_document) and b"\0" not in "\n".encode(self.encoding)

    @cached_property
    def dialect(self) -> Dialect | None:
        if self.is_parquet or self.is_json:
            return None
        lines = self._start.split("\n", self._reading.header or SEARCHED_LINES)
        lines = lines[: self._reading.header or SEARCHED_LINES]
        return find_dialect(lines, str(self.path), self._names, self._reading)

    def frames(self, findings: Findings) -> Iterator[pl.DataFrame]:
        if self.is_parquet:
            with self._explained():
                table = pl.scan_parquet(self.path.absolute(), glob=False, hive_partitioning=False)
                rows = max(min(CHUNK_ROWS, CHUNK_CELLS // max(len(table.collect_schema()), 1)), 1)
                yield from table.collect_batches(chunk_size=rows)
        elif self.is_json:
            yield from frames_of(record for _, record in self.records(findings))
        elif dialect := self.dialect:
            with self._text(findings, "strict") as text:
                for _ in range(dialect.line):
                    text.readline()
                yield from read_rows(text, dialect, str(self.path), findings)

    def records(self, findings: Findings) -> Iterator[Located]:
        if not self.is_json:
            rows = (row for frame in self.frames(findings) for row in frame.iter_rows(named=True))
            yield from ((f"{self.path}, row {number}", row) for number, row in enumerate(rows, 1))
            return
        # A line with bytes that are no text is then not JSON, and is set aside alone.
        with self._text(findings, "surrogateescape") as text:
            if self.is_document:
                yield from records_in(text.read(), str(self.path), findings)
            for number, line in enumerate(text, 1):
                yield from records_in(line, f"{self.path}, line {number}", findings)

    def partitions(self) -> dict[str, str]:
        """Return the columns that folders such as model_version=3 stand for, if the monitor reads them."""
        pairs = (part.split("=", 1) for part in self.path.parent.parts if "=" in part)
        return {name: unquote(value) for name, value in pairs if plain(name) in self._names.named}

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        with self._explained(), gzip.open(self.path) if self.is_compressed else self.path.open("rb") as file:
            yield cast(IO[bytes], file)

    @contextmanager
    def _text(self, findings: Findings, errors: str) -> Iterator[TextIO]:
        if "1252" in self.encoding and not self._reading.encoding:
            findings.counts["Files read as Windows-1252, for want of --read encoding="] += 1
        with self.binary() as file:
            yield TextIOWrapper(file, self.encoding, errors)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise InputError(
                f"{self.path} is not text in {self.encoding} ({error}); "
                "name its encoding, as in --read encoding=cp1252"
            ) from None
        except (
            OSError,
            EOFError,
            zlib.error,
            pl.exceptions.PolarsError,
            pl.exceptions.PanicException,
        ) as error:
            raise InputError(f"cannot read {self.path}: {error}") from error


def records_in(text: str | bytes, where: str, findings: Findings) -> list[Located]:
    """Return the object that a text holds, or those of its array. NaN and Infinity are taken."""
    try:
        value = from_json(text, cache_strings="keys")
    except (ValueError, TypeError) as error:
        if text.strip():
            findings.set_aside(where, f"it is not JSON: {error}", text)
        return []
    if isinstance(value, dict):
        return [(where, value)]
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return [(f"{where}, item {number}", item) for number, item in enumerate(value, 1)]
    findings.set_aside(where, "it is not a JSON object", text)
    return []


def frames_of(rows: Iterable[dict[str, Any]]) -> Iterator[pl.DataFrame]:
    """Gather rows into frames. Cells take several times more room as Python objects than in a frame."""
    gathered: list[dict[str, Any]] = []
    names: set[str] = set()
    for row in rows:
        gathered.append(row)
        names.update(row)
        if len(gathered) * len(names) >= CHUNK_CELLS // 16:
            yield to_frame(gathered)
            gathered, names = [], set()
    if gathered:
        yield to_frame(gathered)
