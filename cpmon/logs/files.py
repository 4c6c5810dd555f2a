"""Reads logs as they are: tables or a logger's records, from files, folders and patterns, in bounded chunks.

The way of a file: `paths` -> `logfile` -> `formats` and `assembler` -> `nested` -> `spelling` -> `chunks`.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any

import polars as pl

from cpmon.config import Config
from cpmon.errors import EmptyLog, InputError
from cpmon.inputs.names import Names
from cpmon.inputs.nested import Mapper
from cpmon.inputs.tables import Rows, to_frame
from cpmon.logs import chunks
from cpmon.logs.advice import no_outputs
from cpmon.logs.assembler import Assembler
from cpmon.logs.logfile import LogFile, frames_of
from cpmon.logs.paths import files_of
from cpmon.logs.reading import Findings, Reading, settle
from cpmon.logs.spelling import Spelling
from cpmon.plugin.catalogue import Catalogue
from cpmon.plugin.formats import LogFormat

_FOR_LABELS = "labels."
_SAMPLED_RECORDS = 100


class Reader:
    """Reads the logs of one monitor.

    `reading` holds the fields of `Reading` and the format's options. A key such as `labels.dates` or
    `labels.format` is for the labels alone.
    """

    def __init__(
        self, config: Config, format: str | None = None, reading: Mapping[str, Any] | None = None
    ) -> None:
        given = dict(reading or {})
        own = {
            key.removeprefix(_FOR_LABELS): given.pop(key)
            for key in list(given)
            if key.startswith(_FOR_LABELS)
        }
        shared = {
            key: value for key, value in given.items() if "format" not in own or key in Reading.model_fields
        }
        self._config = config
        self._settings = {False: (format, given), True: (own.pop("format", format), shared | own)}
        for settings in self._settings.values():
            settle(*settings)
        self._findings: dict[object, Findings] = {}

    def predictions(self, source: Rows) -> Iterator[pl.DataFrame]:
        """Yield the rows of a log in file order, in chunks that all have the same columns and types."""
        return self._chunks(source, labels=False)

    def labels(self, source: Rows) -> Iterator[pl.DataFrame]:
        """Yield labels that are logged apart, likewise."""
        return self._chunks(source, labels=True)

    @property
    def rejected(self) -> Counter[str]:
        """The records that never became rows. Reading a source again does not count them again."""
        return +Counter(unreadable_record=sum(found.unreadable for found in self._findings.values()))

    @property
    def notes(self) -> list[str]:
        """What the user should know of the files that were read."""
        notes = [note for found in self._findings.values() for note in found.notes()]
        if len({zoned for found in self._findings.values() for zoned in found.zoned}) > 1:
            notes.append(
                "Some times name a zone. The others were taken as UTC; --read timezone= changes that."
            )
        return notes

    def _chunks(self, source: Rows, labels: bool) -> Iterator[pl.DataFrame]:
        paths = files_of(source)

        def start() -> _Pass:
            started = _Pass(self._config, *settle(*self._settings[labels]), labels)
            self._findings[labels, tuple(paths) if paths else id(source)] = started.findings
            return started

        first = start()
        if paths is None:
            yield first.in_memory(source)
            return
        pieces = first.pieces(paths)
        if (head := next(pieces, None)) is None:
            yield first.nothing(paths)
            return
        pieces = chain([head], pieces)
        if len(paths) == 1 and first.is_regular:
            pieces = chunks.like_first(pieces)
        else:
            pieces = chunks.aligned(pieces, lambda: start().pieces(paths), first.names.of("id"))
        del head
        for place, chunk in enumerate(chunks.joined(pieces)):
            if not (place or labels or first.names.has_outputs(chunk.columns)):
                raise first.without_outputs(paths[0], chunk)
            yield chunk


class _Pass:
    """One reading of a source, from its start to its end."""

    def __init__(self, config: Config, reading: Reading, format: LogFormat | None, labels: bool) -> None:
        self.names, self.findings = Names(config), Findings()
        self.is_regular = True
        """Whether all that was read so far is a table, whose first rows show all its columns."""
        self._reading, self._labels = reading, labels
        self._mapper = Mapper(config, () if labels else reading.classes)
        self._assembler = Assembler(format, config, reading, labels, self.findings) if format else None

    def in_memory(self, source: Rows) -> pl.DataFrame:
        frame = to_frame(source)
        if assembler := self._assembler:
            records = source if isinstance(source, list) else frame.to_dicts()
            if any(map(assembler.format.recognises, records[:_SAMPLED_RECORDS])):
                rows = list(assembler.rows((f"row {n}", record) for n, record in enumerate(records, 1)))
                frame = to_frame(rows + assembler.release(assembler.waiting))
        return Spelling("the rows", self.names, self._reading, self.findings)(self._mapper(frame))

    def pieces(self, paths: list[Path]) -> Iterator[pl.DataFrame]:
        for path in paths:
            file = LogFile(path, self.names, self._reading)
            delimiter = file.dialect.delimiter if file.dialect else None
            spelling = Spelling(str(path), self.names, self._reading, self.findings, delimiter)
            for frame in self._frames(file, last=path is paths[-1]):
                self.is_regular &= not any(map(self._mapper.spreads, frame.iter_columns()))
                absent = {
                    name: pl.lit(value) for name, value in file.partitions().items() if name not in frame
                }
                if len(frame):
                    yield spelling(self._mapper(frame.with_columns(**absent)))

    def _frames(self, file: LogFile, last: bool) -> Iterator[pl.DataFrame]:
        """Calibration rows and labels are mostly plain tables, whichever logger wrote the predictions."""
        assembler = self._assembler
        self.is_regular &= not (assembler or file.is_json)
        if assembler and _is_written_by(type(assembler.format), file):
            yield from frames_of(assembler.rows(file.records(self.findings)))
        else:
            yield from file.frames(self.findings)
        if assembler and last:
            yield from frames_of(assembler.release(assembler.waiting))

    def nothing(self, paths: list[Path]) -> pl.DataFrame:
        """There may be no labels yet, but a log without rows is a mistake."""
        if self._labels and not self.findings.unreadable:
            return pl.DataFrame(schema=dict.fromkeys(sorted(self.names.of("id", "label")), pl.String))
        where = f"{paths[0]} has" if len(paths) == 1 else f"{paths[0]} and the other files have"
        error = InputError if self.findings.unreadable else EmptyLog
        raise error(" ".join([f"{where} no rows.", *self.findings.notes()]).rstrip("."))

    def without_outputs(self, path: Path, chunk: pl.DataFrame) -> InputError:
        file, chosen = LogFile(path, self.names, self._reading), self._assembler and self._assembler.format
        if not (chosen and _is_written_by(type(chosen), file)):
            formats = [each for each in Catalogue().survey()[0].values() if issubclass(each, LogFormat)]
            if fitting := " or ".join(each.name for each in formats if _is_written_by(each, file)):
                return InputError(f"no model output found in {path}; it looks like --format {fitting}")
        return InputError(f"{path}: {no_outputs(chunk.row(0, named=True), self.names)}")


def _is_written_by(format: type[LogFormat], file: LogFile) -> bool:
    return any(format.recognises(record) for _, record in islice(file.records(Findings()), _SAMPLED_RECORDS))
