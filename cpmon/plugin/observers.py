"""The kind of plugin that watches the issued sets, and what it is shown."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from cpmon.config import Config
from cpmon.engine.block import LOGGED, Block
from cpmon.engine.jit import Bools, Floats, Ints
from cpmon.engine.sets import BASELINE, OWN
from cpmon.plugin.kinds import Plugin

LISTED = 1000
"""How many of the latest alarms, incidents and changes of regime a summary lists."""
EXPECTED_MISSES = 5
"""A verdict is `unknown` until a healthy method would have missed this many labels."""


def negligible_miss_rate(alpha: float) -> float:
    """Return the miss rate up to which sets are always said to hold: a tenth above alpha."""
    return min(1.1 * alpha, (1 + alpha) / 2)


def surprise(labels: Any, misses: Any, rate: Any) -> Floats:
    """Return the log likelihood ratio of independent labels' own miss rate to `rate`, negative if they miss less.

    >>> surprise(np.array([2, 10, 10, 0]), np.array([2, 1, 0, 0]), 0.1).round(2).tolist()
    [4.61, 0.0, -1.05, 0.0]
    """
    ratio = sum(
        count * np.log(np.maximum(count, 1e-300) / np.maximum(labels * share, 1e-300))
        for count, share in ((misses, rate), (labels - misses, 1 - rate))
    )
    return np.asarray(np.sign(misses - labels * rate) * np.abs(ratio))


class Issued(NamedTuple):
    """A block of events from all of a monitor's parts, with the sets that were issued for them.

    Arrays of shape (events, 3) have a column for each watched method: `OWN`, `BASELINE` and `SERVED_ALREADY`.
    A label that is held until its cohort has matured comes twice: first with its weight, and later as evidence.
    """

    block: Block
    part: Ints
    """The number of the event's part, which is one model version of one group."""
    position: Ints
    """How many predictions the group had made before this one or, at a label, up to its version's latest."""
    time: Floats
    """The prediction's timestamp in seconds, or else the clock at its arrival, or NaN."""
    weight: Floats
    """How many rows a label stands for in the counts. It is 0 at a prediction."""
    sets: Floats
    """The monitor's own set, or in an audit the logged one: two bounds, or a bit for each class with 32 to a cell."""
    size: Floats
    """Shape (events, 3): the width or the number of classes, or NaN where the method has no set for the row."""
    missed: Bools
    """Shape (events, 3): whether the event is a label outside the method's set."""
    evidence: Bools
    """Shape (events, 3): whether the event is a label of a fair and matured sample, which can speak for all rows."""
    clock: float
    """The present in seconds, where the caller keeps it, as the service does. Otherwise it is NaN."""
    names: Callable[[int], tuple[str | None, str | None]]
    """Returns the group and the model version of a part."""
    codes: Ints
    """Shape (parts, 2): the codes of each part's group and model version, with 0 for none. They never change."""
    baseline: Floats
    """As `sets`, for those frozen at calibration. In an audit they mean nothing."""
    ids: Callable[[Ints], list[str | None]]
    """Returns the ids of these events. A label that comes a second time, as evidence, may have none."""
    answer: Ints | None = None
    """Under `max_error`: the class that the event's prediction was answered with, or `DEFERRED`."""

    def sets_of(self, method: int) -> Floats:
        """Return the sets of a watched method, in the form of `sets`. They are valid where `size` is."""
        logged = self.block.columns[:, LOGGED : LOGGED + self.sets.shape[1]]
        return self.sets if method == OWN else self.baseline if method == BASELINE else logged

    @property
    def made_at(self) -> Ints:
        """The position of the event's prediction."""
        return self.block.tags["made_at"]

    @property
    def sampled(self) -> Bools:
        """Whether the event is a label that has just come, and belongs to a uniform sample of all rows."""
        return self.block.tags["sampled"]

    @property
    def matured(self) -> Bools:
        """Whether the event is a sampled label whose cohort is complete. It is `evidence` unless it looks picked."""
        return self.block.tags["matured"]

    def events_by_part(self) -> tuple[Ints, Ints]:
        """Return the parts that have events here, and how many each has."""
        counts = np.bincount(self.part)
        return (parts := np.flatnonzero(counts)), counts[parts]


class SetAside(NamedTuple):
    """Rows that the monitor could not use."""

    reason: Sequence[str]
    is_label: Bools
    time: Floats
    """Each row's own time in seconds, or NaN."""
    behind: Ints
    """Shape (rows, 2): how many predictions, and how many labels, came after it and have been observed already."""
    group: Sequence[str | None]
    followed: Bools
    """Whether a prediction of the row's group is among those."""
    clock: float
    ids: Callable[[Ints], list[str | None]]
    """Returns the ids of the rows at these places."""


class Calibration(NamedTuple):
    """What a part's sets are made from, starting at one of its rows."""

    since: int
    """The first `block.row` that it holds for."""
    position: int
    """The same moment, as `Issued.position` counts."""
    rows: Block | None = None
    """The labelled rows, or None if the part is new or has only been given them, and is not calibrated yet."""
    effective_size: int = 0
    """How many independent rows they are worth."""
    per: str = "pool"
    """What has thresholds of its own: `pool`, `segment` or `class`."""
    missed: Bools | None = None
    """Which of the rows lie outside the baseline's sets."""
    group: str | None = None
    version: str | None = None


class Review(NamedTuple):
    """What a monitor knows beside its events, just before a summary."""

    retired: frozenset[int]
    """The parts whose version the user has ended."""
    regime_changes: Mapping[int, Sequence[Mapping[str, Any]]]
    """Those of each part, as in the summary, or no entry if its regime is not detected."""
    unmatched: int
    """How many labels have found no prediction so far."""


class Serving(Protocol):
    """What `setup.monitor` tells an observer, as of the events that it is being shown."""

    config: Config
    """The monitor's settings, under the names of `Monitor`'s keywords."""
    forecasts: bool
    """Whether cpmon makes sets of its own. Otherwise it only audits."""
    categorical: list[bool]
    """Which features hold category codes."""

    def served(self, part: int) -> int:
        """Return the watched method whose sets the model's users get."""

    def group(self, code: int) -> str | None:
        """Return the name behind a group's code in `Issued.codes`."""

    def version(self, code: int) -> str | None:
        """Return the name behind a version's code in `Issued.codes`."""

    def category(self, feature: int, code: float) -> str | None:
        """Return the name behind a feature's code. Among very many, one that has long not come is forgotten."""

    def segment(self, code: int) -> str | None:
        """Return the name behind a code in the column `segment`, or None for those past `max_segments`."""


class Standing(NamedTuple):
    """How one watched method does of late."""

    verdict: str
    """`ok`, `unknown` or `failing`."""
    labels: int
    misses: int
    tolerated: float
    """The highest miss rate that would never be called failing."""
    interval: tuple[float, float] | None = None
    """Where the miss rate of these labels' period lies, with 95% confidence."""
    period: tuple[float, float] = (np.nan, np.nan)
    """The times of their first and last prediction."""
    verified_until: float = np.nan
    """The prediction time up to which labels are in."""


class Assessment(NamedTuple):
    """What an observer says of one part, or of all traffic."""

    standings: Sequence[Standing]
    """One for each watched method."""
    judged: bool
    """Whether the part has had labels enough to be judged in the place of the versions before it."""
    alarms: Sequence[Mapping[str, Any]] = ()
    """Each has a `row`, a `cleared` row or None, and the number of its `method`, or None for the served one."""
    ended: bool = False
    """Whether the version has failed and serves no more, and later labels have shown that its successor holds."""

    def checked(self) -> "Assessment":
        if [each.verdict in ("ok", "unknown", "failing") for each in self.standings] != [True] * 3:
            raise ValueError("it must return three standings, each with the verdict ok, unknown or failing")
        return self


class Observer(Plugin):
    """A plugin that implements any of the observers' hooks. It changes no set, and if it raises, no answer is lost.

    A monitor has one instance for all its parts. What `report` returns is shown under `details` in the summary.
    """

    gauges: ClassVar[Mapping[str, str]] = {}
    """The keys of `report` that become gauges named `cpmon_<observer>_<key>`, and a sentence on each."""
    summary_keys: ClassVar[tuple[str, ...]] = ()
    """The keys of `report` that stand at the summary's top level instead. The summary's own keys cannot be taken."""
    every_alpha: ClassVar[bool] = False
    """Whether each of several alphas gets an instance. Otherwise only the first is watched."""
