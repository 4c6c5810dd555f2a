"""One outcome watched against its reference, with the inputs that may explain it."""

from collections.abc import Iterator

import numpy as np

from cpmon.plugin import Array, Bools, Floats, Ints, Stateful, read_only
from cpmon_regimes.bets import Bets
from cpmon_regimes.streams import Streams
from cpmon_regimes.verdict import Verdict
from cpmon_shared import bins


class Watch(Stateful):
    """`streams` sorts events into bins, `bets` wins on those that grew, and `verdict` names the regime."""

    state = ("streams", "bets", "verdict")

    def __init__(self, model_error: float, falls: bool) -> None:
        self.streams, self.bets, self.verdict = Streams(), Bets(model_error, falls), Verdict()

    def fit(
        self, inputs: Array, categorical: Bools, size: Floats, sign: Floats, explaining: int | None = None
    ) -> None:
        """Only the first `explaining` inputs may explain an outcome, or by default all."""
        rows = bins.sample(len(inputs))
        reference = self.streams.fit(
            read_only(inputs[rows]), categorical, read_only(size[rows]), sign[rows], explaining
        )
        self.bets.fit(reference)
        self.verdict.fit(reference)

    def changes(self, found: Array, is_label: Bools, row: Ints, regime: Ints) -> Iterator[int]:
        """Fill in each event's regime. At each change this pauses, with the state as that event left it."""
        event = -1
        while (event := self.verdict.advance(self.bets, found, is_label, row, regime, event + 1)) < len(row):
            yield event

    def run(self, found: Array, is_label: Bools, row: Ints) -> Ints:
        """Return each event's regime."""
        regime = np.empty(len(row), np.int64)
        for _ in self.changes(found, is_label, row, regime):
            pass
        return regime
