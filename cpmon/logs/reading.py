"""The settings of `--read`, and what a reader has to report."""

import codecs
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import pydantic

from cpmon.config import class_names, validated
from cpmon.errors import InputError
from cpmon.plugin.catalogue import Catalogue
from cpmon.plugin.formats import LogFormat

TABLE = "table"
"""The name of the format in which each record is a row."""
_DATES = ("day-first", "month-first", "serial", "seconds")
_WORDS = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


class Reading(pydantic.BaseModel):
    """How files are spelled. What is left out follows from each file, or the reader asks for it."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True)

    encoding: str | None = None
    delimiter: str | None = None
    header: int | None = pydantic.Field(default=None, ge=1)
    """The line that holds the names of the columns."""
    decimal: Literal["point", "comma"] | None = None
    dates: str | None = None
    """One of `_DATES`, or a pattern for `strptime`."""
    timezone: str | None = None
    """The zone of times that name none, or `local` for this machine's. By default it is UTC."""
    classes: tuple[str, ...] = ()
    """The classes of a vector of probabilities, in its order. A lone probability is that of the last."""
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    """The names of the values in a request's or a response's rows, where these are bare lists or CSV."""

    @pydantic.field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError("no such encoding; try utf-8, utf-16 or cp1252") from None
        return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name

    @pydantic.field_validator("delimiter")
    @classmethod
    def _one_character(cls, word: str) -> str:
        mark = _WORDS.get(word, word)
        if len(mark.encode()) != 1 or mark in '"\r\n':
            raise ValueError("give one character, or the word tab")
        return mark

    @pydantic.field_validator("dates")
    @classmethod
    def _known_dates(cls, word: str) -> str:
        fields = re.findall("%[^%]", word)
        if word not in _DATES and not 0 < len(fields) == len(set(fields)):
            raise ValueError(f"choose from {', '.join(_DATES)}, or give a pattern such as %d%m%Y")
        return word

    @pydantic.field_validator("timezone")
    @classmethod
    def _known_zone(cls, name: str) -> str:
        try:
            return name if name == "local" else ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError("no such zone; give local, UTC or a name such as Europe/Berlin") from None

    @pydantic.field_validator("classes", "inputs", "outputs", mode="before")
    @classmethod
    def _distinct_names(cls, given: Any) -> tuple[str, ...]:
        return class_names(given)


def settle(format: str | None, given: Mapping[str, Any]) -> tuple[Reading, LogFormat | None]:
    """Part the settings into the reader's and the format's, and build both."""
    own = {key: value for key, value in given.items() if key in Reading.model_fields and value is not None}
    rest = {key: value for key, value in given.items() if key not in Reading.model_fields}
    kind = None if format in (None, TABLE) else Catalogue().find(str(format), "log format", LogFormat)
    known = [*Reading.model_fields, *(kind.Options.model_fields if kind else ())]
    if unknown := [key for key in rest if key not in known]:
        raise InputError(f"--read has no setting {unknown[0]!r}; the known ones are {', '.join(known)}")
    if kind and kind.timezone:
        own.setdefault("timezone", kind.timezone)
    reading = validated(Reading, own, "--read ")
    return reading, kind(validated(kind.Options, rest, "--read ")) if kind else None


class Unreadable(NamedTuple):
    """A record that never became a row."""

    where: str
    reason: str
    record: Any


@dataclass
class Findings:
    """What came up in reading, beside the rows."""

    keep: int = 1
    """How many unreadable records are kept as well as counted."""
    unreadable: int = 0
    examples: list[Unreadable] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    """How often each thing happened that is worth a note."""
    zoned: set[bool] = field(default_factory=set)
    """Whether times with a zone were seen, times without, or both."""

    def set_aside(self, where: str, reason: object, record: Any, count: int = 1) -> None:
        self.unreadable += count
        if len(self.examples) < self.keep:
            self.examples.append(Unreadable(where, str(reason)[:300], record))

    def notes(self) -> list[str]:
        notes = [f"{what}: {count:,}." for what, count in self.counts.items() if count]
        for where, reason, _ in self.examples[:1]:
            notes.append(f"Records that cannot be read: {self.unreadable:,}. The first is {where}: {reason}.")
        return notes
