"""A record of the answers that a monitor issued, from which it can be made to issue the same again."""

import numpy as np

from cpmon.engine.jit import Floats
from cpmon.pipeline.audit import NO_SETS


class Tape:
    """Set it as `Monitor.tape`, and store `take()` with each call in a journal.

    When the journal is replayed, `cue` each call's bytes first. The sets then stand as they were issued, and are
    judged so, even if this version of cpmon would make others.
    """

    def __init__(self) -> None:
        self._recorded: list[bytes] = []
        self._cued = np.zeros(0)

    def take(self) -> bytes:
        """Return the answers issued since the last call of this method."""
        taken, self._recorded = b"".join(self._recorded), []
        return taken

    def cue(self, taken: bytes) -> None:
        self._cued = np.frombuffer(taken, "<f8").astype(np.float64)

    def play(self, count: int, width: int) -> Floats:
        """Return the next cued answers, or `NO_SETS` if there are not so many."""
        answers, self._cued = self._cued[: count * width], self._cued[count * width :]
        return answers.reshape(count, width) if 0 < len(answers) == count * width else NO_SETS

    def record(self, answers: Floats) -> None:
        self._recorded.append(answers.astype("<f8").tobytes())
