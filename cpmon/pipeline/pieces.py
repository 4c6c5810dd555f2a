"""A calibration that comes in numbered pieces, and takes effect whole with the last."""

from typing import Any

from cpmon.engine.jit import Ints
from cpmon.engine.state import Stateful
from cpmon.errors import InputError
from cpmon.pipeline.sample import Rows, Sample
from cpmon.pipeline.transaction import Transaction

Piece = tuple[int, int]
"""Its number, from 1, and how many pieces there are."""


def checked(piece: Any) -> Piece:
    numbers = piece if isinstance(piece, tuple | list) and len(piece) == 2 else (0, 0)
    if not (all(hasattr(each, "__index__") for each in numbers) and 1 <= numbers[0] <= numbers[1]):
        raise InputError(
            f"a piece is its number, from 1, and how many there are, as in (1, 3); got {piece!r}"
        )
    return int(numbers[0]), int(numbers[1])


class Pieces(Stateful):
    """The rows of the pieces so far, by their target: a code for the group and the version that they name."""

    state = {"last": "_last", "total": "_total"}

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._last = self._total = 0
        self._samples: dict[int, Sample] = {}

    def begin(self, piece: Piece) -> None:
        """Refuse a piece that is not the next. A first one drops whatever an unfinished calibration has left."""
        number, total = piece
        if number == 1:
            self._transaction.set(self, "_samples", {})
        elif (number, total) != (self._last + 1, self._total):
            due = f"piece {self._last + 1} of {self._total}" if self._last else "a first piece"
            raise InputError(f"this is piece {number} of {total}, but {due} is due; piece 1 starts again")
        self._transaction.set(self, "_last", number % total)
        self._transaction.set(self, "_total", total)

    def add(self, target: int, rows: Rows) -> Ints:
        """Keep the rows whose id is new, and return the outcome of each."""
        sample, outcomes = self._samples.get(target, Sample()).plus_distinct(rows)
        self._transaction.put(self._samples, target, sample)
        return outcomes

    def release(self) -> list[tuple[int, Rows]]:
        """Return all rows and forget them, if the last piece has come."""
        if self._last:
            return []
        samples = self._samples
        self._transaction.set(self, "_samples", {})
        return [(target, Rows(**rows)) for target, sample in samples.items() if (rows := sample.export())]

    def notes(self) -> list[str]:
        note = f"A calibration has {self._last} of its {self._total} pieces, and takes effect with the last."
        return [note] if self._last else []

    def export(self) -> dict[str, Any]:
        return super().export() | {
            "samples": {str(key): each.export() for key, each in self._samples.items()}
        }

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._samples = {int(key): Sample.restored(rows) for key, rows in saved["samples"].items()}
