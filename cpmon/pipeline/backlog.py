"""What has happened since the watchers last looked: blocks, and notices between them.

Watching a single event would cost as much as answering it. So blocks are written end to end on a *page*, and are
watched many at a time.
"""

from typing import Any, NamedTuple

from cpmon.engine.block import Arrays, Block
from cpmon.engine.jit import read_only
from cpmon.pipeline.transaction import Transaction


class Notice(NamedTuple):
    """A call of one of the observers' hooks."""

    hook: str
    arguments: tuple[Any, ...]
    level: int | None = None
    """The alpha that it concerns, by its place, or None for all."""


class Backlog:
    def __init__(self, widths: tuple[int, int, int], transaction: Transaction) -> None:
        """`widths` are those of a block's outputs, features and columns."""
        self._widths, self._transaction = widths, transaction
        self._items: list[Block | Notice] = []
        self.page = Arrays.blank(0, *widths)
        self.view = Block.of(self.page)
        """The page, read-only."""
        self._start = self.stop = self.capacity = 0
        """The events of the page from `_start` to `stop` follow the items."""

    def new_page(self, capacity: int) -> None:
        self._cut(self.stop)
        page = Arrays.blank(capacity, *self._widths)
        view = Block.of([read_only(array.view()) for array in page])
        for name, value in {"page": page, "view": view, "_start": 0, "stop": 0, "capacity": capacity}.items():
            self._transaction.set(self, name, value)

    def notify(self, notice: Notice, after: int | None = None) -> None:
        """Add a notice after so many events of the page, or after all."""
        self._cut(self.stop if after is None else after)
        self._transaction.append(self._items, notice)

    def take(self) -> list[Block | Notice]:
        """Return all that there is, oldest first, and forget it."""
        self._cut(self.stop)
        items = self._items
        self._transaction.set(self, "_items", [])
        return items

    def _cut(self, place: int) -> None:
        if place > self._start:
            self._transaction.append(self._items, self.view.take(slice(self._start, place)))
            self._transaction.set(self, "_start", place)
