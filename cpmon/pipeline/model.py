"""One version of one group's model, with a track for each alpha. A wider level's sets hold a narrower one's."""

from collections.abc import Sequence

from cpmon.engine.events import KIND, PREDICTION, Outcome
from cpmon.engine.jit import Floats, Ints
from cpmon.engine.state import Stateful
from cpmon.pipeline import history
from cpmon.pipeline.alarms import EXPECTED_MISSES
from cpmon.pipeline.audit import NO_SETS
from cpmon.pipeline.tape import Tape
from cpmon.pipeline.track import Attempt, Track


class Model(Stateful):
    state = ("tracks", "last_row")

    def __init__(self, group: int, version: int, tracks: list[Track]) -> None:
        self.group, self.version, self.tracks = group, version, tracks
        self.last_row = 0
        """How many predictions the group had made after this version's last."""
        self._narrowest_first = sorted(range(len(tracks)), key=lambda level: -tracks[level].alpha)

    def count(self, name: str) -> int:
        return self.tracks[0].ledger.count(name)

    @property
    def last_time(self) -> float:
        return float(self.tracks[0].ledger.books["stamp"][0])

    @property
    def judged(self) -> bool:
        """Whether it has had labels enough for a verdict."""
        track = self.tracks[0]
        return bool(track.audit.watches["recent"].max() * track.alpha >= EXPECTED_MISSES)

    def attempt(self, events: Floats, clock: float | None) -> list[Attempt]:
        attempts: list[Attempt] = []
        try:
            for track in self.tracks:
                if clock is not None:
                    track.ledger.books["clock"] = clock
                attempts.append(track.attempt(events))
        except BaseException:
            self.undo(attempts)
            raise
        return attempts

    def undo(self, attempts: Sequence[Attempt]) -> None:
        for track, attempt in zip(self.tracks, attempts, strict=False):
            track.undo(attempt.admitted)

    def commit(
        self, events: Floats, attempts: Sequence[Attempt], numbers: Ints | range, tape: Tape | None
    ) -> list[Floats]:
        """Return each alpha's answers. `numbers` counts the new predictions among their group's, from 1."""
        before, last = self.count("predictions") - len(numbers), self.last_row

        def renumber(count: int) -> int:
            return int(numbers[count - before - 1]) if count > before else last

        answers, inner = [NO_SETS] * len(self.tracks), NO_SETS
        for level in self._narrowest_first:
            track, attempt = self.tracks[level], attempts[level]
            cued = tape.play(len(numbers), track.ledger.answers.shape[1]) if tape else NO_SETS
            track.audit.renumber = renumber
            answers[level] = inner = track.commit(
                events, attempt, cued if len(cued) else inner, len(cued) > 0
            )
            track.audit.renumber = int
            history.place(track.audit.history, track.audit.sheet, numbers)
            if len(inner) > len(numbers):
                inner = inner[attempt.fates[events[:, KIND] == PREDICTION, 0] == Outcome.ISSUED]
            if tape:
                tape.record(inner)
        self.last_row = int(numbers[-1]) if len(numbers) else last
        return answers
