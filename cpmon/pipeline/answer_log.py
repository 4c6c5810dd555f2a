"""A record of the answers of one call, from which a monitor can be made to issue the same again."""

import numpy as np

from cpmon.engine.jit import Floats, Ints
from cpmon.engine.ledger import Ledger
from cpmon.engine.records import NONE
from cpmon.inputs.layout import Layout


class AnswerLog:
    """The service stores `recorded()` with each call in its journal, and gives it back when it replays the call.

    The sets then stand as they were issued, and are judged so, even if this version of cpmon would make others.
    """

    maps_columns = True
    """Whether the call's nested columns are spread, and its titles read, as `read_rows` does."""
    ids_come_once = False
    """Whether an id with a later timestamp was taken for a repeat."""

    def __init__(self, earlier: bytes = b"") -> None:
        self.earlier = np.frombuffer(earlier, "<f8")
        self._recorded: list[bytes] = []

    def recorded(self) -> bytes:
        return b"".join(self._recorded)

    def step(self, layout: Layout, rows: int) -> int | None:
        """Return how many of a call's rows `take` must be given at once, if that matters."""
        return None

    def prepare(self, ledger: Ledger) -> None:
        """Set the rules under which the call was made, before its events enter."""
        ledger.rules["ids_come_once"] = self.ids_come_once

    def take(self, events: Floats, outcomes: Ints, records: Ints, ledger: Ledger) -> None:
        """Note the answers to these events' predictions, which lie in the rows `records` of the ledger's answers.

        Where earlier answers are given, they replace the new.
        """
        answers = ledger.answers.values
        width = answers.shape[1]
        given, self.earlier = np.split(self.earlier, [len(records) * width])
        if len(given) == len(records) * width:
            answers[records[records != NONE]] = given.reshape(-1, width)[records != NONE]
        self._recorded.append(answers[records].astype("<f8").tobytes())
