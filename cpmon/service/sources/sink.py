"""Takes the events that a logger posts. KServe never sends one again, so each is on disk before its 200."""

import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from cpmon.inputs.names import Names
from cpmon.logs.reading import Reading
from cpmon.service.problems import Unavailable
from cpmon.service.sources.files import Files
from cpmon.service.store import sync_folder

SEGMENT_BYTES = 16 * 2**20
MOST_SEGMENTS = 256


class Spool:
    """Numbered files of events, one in each line. Any thread may append."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self._lock = folder, threading.Lock()
        self._number = max((int(path.stem) for path in self.segments()), default=0)
        self._room = 0

    def segments(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9]*.jsonl"))

    def append(self, headers: Mapping[str, str], body: bytes) -> None:
        """Only the headers of CloudEvents are kept, so that no credential reaches the disk."""
        kept = {name: value for name, value in headers.items() if name.startswith("ce-")}
        line = to_json({"headers": kept, "body": body.decode(errors="replace")}) + b"\n"
        try:
            with self._lock:
                # After a start or a failure comes a new file, so that a torn line spoils no other.
                room, self._room = self._room, 0
                if room <= 0:
                    room = self._begin()
                with self._path().open("ab") as file:
                    file.write(line)
                    handle = os.dup(file.fileno())
                self._room = room - len(line)
            try:
                os.fsync(handle)
            finally:
                os.close(handle)
        except OSError as error:
            raise Unavailable(f"the event cannot be stored: {error.strerror}") from error

    def _path(self) -> Path:
        return self.folder / f"{self._number:012}.jsonl"

    def _begin(self) -> int:
        if len(self.segments()) >= MOST_SEGMENTS:
            raise Unavailable("too many events wait to be read; the service's log says why")
        self._number += 1
        self._path().touch()
        for folder in self.folder, self.folder.parent, self.folder.parent.parent:
            sync_folder(folder)
        return SEGMENT_BYTES


class Sink(Files):
    """Follows a spool, and removes the files that are done with."""

    has_messages = True

    def __init__(self, position: dict[str, Any], spool: Spool, names: Names) -> None:
        super().__init__(position, [str(spool.folder)], names, Reading(encoding="utf-8"))
        self._spool = spool

    def stored(self) -> None:
        for path in filter(self.is_read, self._spool.segments()[:-1]):
            path.unlink()
