"""Follows files through rotation, truncation and half-written lines.

A file is known by its first lines, and not by its name or inode. So one that is renamed, copied or
compressed goes on where it was, and one that is emptied and written again starts anew.
"""

import errno
import glob
import hashlib
import io
import os
import re
import sys
import time
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from cpmon.errors import InputError
from cpmon.inputs.names import Names
from cpmon.logs.delimited import read_rows
from cpmon.logs.logfile import Located, LogFile, records_in
from cpmon.logs.paths import expand
from cpmon.logs.reading import Findings, Reading
from cpmon.service.sources.dead_letters import FOLDER
from cpmon.service.sources.feed import BATCH_BYTES, BATCH_RECORDS, Delivery, Feed

NAMING_LINES = 8
"""So many lines after the header identify a file."""
LONGEST_LINE = 2**27
REMEMBERED = 10_000
"""How many files that are gone are still known, in case they come back."""
WRITING_SECONDS = 30
"""A file that cannot be read is taken to be half written until it has been still for this long."""
_ROTATED = re.compile(r"[.-][0-9][0-9_.-]*(\.gz)?$")


class Mark(NamedTuple):
    """How far a content has been read: in bytes, or in records if it has no lines."""

    offset: int = 0
    lines: int = 0
    last: tuple[int, str] = (0, "")
    """The length and the digest of the line before the offset."""
    path: str = ""
    time: float = 0.0


class Files(Feed):
    """Its position has a `Mark` for each content, and the state and content of each path that is read."""

    def __init__(
        self, position: dict[str, Any], places: Sequence[str], names: Names, reading: Reading
    ) -> None:
        super().__init__(position)
        self._places, self._names, self._reading = places, names, reading
        self._content = ""

    def deliveries(self, findings: Findings) -> Iterator[Delivery]:
        found = self._look()
        for path, state in sorted(found.items(), key=lambda item: item[1][0]):
            if self.position.get(_key(path), [])[:-1] == state:
                continue
            self._content = ""
            try:
                file = LogFile(path, self._names, self._reading)
                yield from (self._by_line if file.has_lines else self._by_record)(file, findings)
            except InputError as error:
                # What the system refuses, as for want of permission, is no fault of the content.
                if getattr(error.__cause__, "errno", None) not in (None, errno.ENOENT):
                    raise
                if time.time() - state[0] / 1e9 < WRITING_SECONDS or not path.exists():
                    continue
                findings.set_aside(str(path), error, None)
            self.position[_key(path)] = [*state, self._content]
        if found:
            self._forget(set(map(_key, found)))

    def is_read(self, path: Path) -> bool:
        return bool(self.position.get(_key(path), [])[:-1] == _state(path))

    def _look(self) -> dict[Path, list[int]]:
        """Find the files, and those that rotation made of them by adding a number or a date."""
        paths = []
        for place in self._places:
            pattern = glob.escape(place) if Path(place).exists() else place
            rotated = [] if Path(place).is_dir() else expand(f"{pattern}[.-][0-9]*")
            paths += [*(path for path in rotated if _ROTATED.search(path.name)), *expand(place)]
        # Following its own dead letters, a service would never come to an end.
        paths = [path for path in paths if path.parent.name != FOLDER]
        return {path: state for path in paths if (state := _state(path))}

    def _by_line(self, file: LogFile, findings: Findings) -> Iterator[Delivery]:
        naming = NAMING_LINES + (file.dialect.line if file.dialect else 0)
        with file.binary() as stream:
            head = list(islice(_lines(stream, file.is_json), naming if file.is_json or file.dialect else 0))
            # A content is named by as many of the first lines as have been read of it.
            names = [_digest(b"\n".join(map(bytes.rstrip, head[: n + 1]))) for n in range(len(head))]
            mark = self._resume(stream, names, _key(file.path)) if head else None
            # Lines that came after a short head was read wait for the next look, which gives a longer name.
            last = len(head) if len(head) < naming else sys.maxsize
            while mark and (lines := _batch(stream, file, min(BATCH_RECORDS, last - mark.lines))):
                records = _records(file, lines, mark.lines, findings)
                offset, count = mark.offset + sum(map(len, lines)), mark.lines + b"".join(lines).count(b"\n")
                mark = Mark(offset, count, (len(lines[-1]), _digest(lines[-1])), _key(file.path), time.time())
                self._note(names[min(max(count, 1), len(names)) - 1], mark)
                yield _delivery(file, records)
                # A file that was emptied meanwhile has something else at the offset.
                if not _continues(stream, mark, file.is_compressed):
                    return

    def _resume(self, stream: IO[bytes], names: list[str], path: str) -> Mark | None:
        """Move to where this content was left. Return None if it is an older copy of what was read."""
        for name in reversed(names):
            if (saved := self.position.get(f"content/{name}")) is None:
                continue
            self._content, mark = name, Mark(*saved)
            if _continues(stream, mark):
                return mark
            if stream.seek(0, io.SEEK_END) < mark.offset and path != mark.path and name == names[-1]:
                return None
        stream.seek(0)
        return Mark()

    def _by_record(self, file: LogFile, findings: Findings) -> Iterator[Delivery]:
        """Parquet and whole documents do not grow, so they are known by all their bytes."""
        with file.binary() as stream:
            self._content = name = hashlib.file_digest(stream, "sha256").hexdigest()[:32]  # type: ignore[call-overload]
        done = Mark(*self.position.get(f"content/{name}", ())).offset
        records = islice(file.records(findings), done, None)
        while batch := list(islice(records, BATCH_RECORDS)):
            done += len(batch)
            self._note(name, Mark(done, path=_key(file.path), time=time.time()))
            yield _delivery(file, batch)

    def _note(self, name: str, mark: Mark) -> None:
        self._content, self.position[f"content/{name}"] = name, mark

    def _forget(self, present: set[str]) -> None:
        for key in [key for key in self.position if key.startswith("path/") and key not in present]:
            del self.position[key]
        if len(self.position) > 2 * len(present) + REMEMBERED:
            held = {f"content/{self.position[key][-1]}" for key in present if key in self.position}
            gone = sorted(
                self.position.keys() - present - held, key=lambda key: Mark(*self.position[key]).time
            )
            for key in gone[: -REMEMBERED // 2]:
                del self.position[key]


def _delivery(file: LogFile, records: list[Located]) -> Delivery:
    if partitions := file.partitions():
        records = [(where, partitions | record) for where, record in records]
    return Delivery(records, file.dialect.delimiter if file.dialect else None)


def _key(path: Path) -> str:
    return f"path/{os.fsencode(path).decode(errors='backslashreplace')}"


def _state(path: Path) -> list[int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return [status.st_mtime_ns, status.st_size, status.st_ino] if path.is_file() else None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _continues(stream: IO[bytes], mark: Mark, trusted: bool = False) -> bool:
    """Move to the mark, and tell whether the line before it is still the one that was read."""
    length, digest = mark.last
    if trusted:
        return stream.seek(mark.offset) == mark.offset
    stream.seek(mark.offset - length)
    return _digest(stream.read(length)) == digest


def _lines(stream: IO[bytes], is_json: bool) -> Iterator[bytes]:
    """Yield lines that are whole. A JSON object that is closed is whole without its line end."""
    while (line := stream.readline(LONGEST_LINE)).endswith(b"\n") or len(line) == LONGEST_LINE:
        yield line
    if is_json and records_in(line, "", Findings()):
        yield line


def _batch(stream: IO[bytes], file: LogFile, most: int) -> list[bytes]:
    lines, size = [], 0
    for line in islice(_lines(stream, file.is_json), max(most, 0)):
        lines.append(line)
        if (size := size + len(line)) >= BATCH_BYTES:
            break
    return lines


def _records(file: LogFile, lines: list[bytes], before: int, findings: Findings) -> list[Located]:
    if not (dialect := file.dialect):
        numbered = enumerate((line.removeprefix(BOM_UTF8) for line in lines), before + 1)
        return [each for n, line in numbered for each in records_in(line, f"{file.path}, line {n}", findings)]
    start = max(before, dialect.line)
    text = io.StringIO(b"".join(lines[start - before :]).decode(file.encoding, "replace"), newline=None)
    frames = read_rows(text, dialect._replace(line=start), str(file.path), findings)
    return [(str(file.path), row) for frame in frames for row in frame.to_dicts()]
