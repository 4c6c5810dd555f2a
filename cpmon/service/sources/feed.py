"""What a source asks of the place that it reads."""

from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

from cpmon.logs.logfile import Located
from cpmon.logs.reading import Findings

BATCH_RECORDS, BATCH_BYTES = 10_000, 4 * 2**20


class Delivery(NamedTuple):
    records: list[Located]
    delimiter: str | None = None
    """What parted the cells, if they come from CSV."""


class Feed:
    """Reads on from a position. One thread calls it."""

    has_messages: ClassVar[bool] = False
    """Whether its records are messages with `headers` and a `body`."""

    def __init__(self, position: dict[str, Any]) -> None:
        self.position = position
        """JSON values that say how far the deliveries so far have got. Replace a value to change it."""
        self.behind = False
        """Whether there is more to read than the last `deliveries` could get."""

    def deliveries(self, findings: Findings) -> Iterator[Delivery]:
        """Yield what is new, and end when nothing is left."""
        raise NotImplementedError

    def stored(self) -> None:
        """Note that the position is durable."""

    def close(self) -> None:
        pass
