"""The kinds of plugin, and what a monitor tells them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np
import pydantic
from numpy.typing import ArrayLike, DTypeLike

from cpmon.engine.block import Block
from cpmon.engine.jit import Bools, Floats, Ints
from cpmon.engine.pending import Column, Pending
from cpmon.engine.state import Stateful
from cpmon.plugin.adjusters import Adjuster
from cpmon.plugin.screens import Screen

if TYPE_CHECKING:
    import polars as pl

    from cpmon.plugin.observers import Serving
    from cpmon.watch.incidents import Incidents

Task = Literal["regression", "classification"]
MAX_WINDOW = 10_000_000


class Regime(IntEnum):
    stationary = 0
    covariate_shift = 1
    adversarial = 2
    drift = 3


class Options(pydantic.BaseModel):
    """The base of a plugin's settings."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Guarantee(NamedTuple):
    """What a method promises, and on which assumption."""

    promise: str
    assumption: str


@dataclass(frozen=True)
class Need:
    """A numeric column that a plugin reads from `block.columns[:, setup.index(name)]`.

    A row whose value is outside `low` to `high` is set aside. So is one without a value, unless it is `optional`.
    """

    name: str
    hint: str = ""
    """What the column holds, for the error that asks for it."""
    low: float = -np.finfo(np.float64).max.item()
    high: float = np.finfo(np.float64).max.item()
    optional: bool = False
    derive: Callable[["pl.DataFrame"], Mapping[str, ArrayLike]] | None = None
    """Computes it from the user's rows, before anything is changed. Needs that share one get a single call."""


@dataclass(frozen=True)
class Schema:
    """The shape of a model's rows, as the first of them showed it."""

    classify: bool
    classes: tuple[str, ...]
    features: tuple[str, ...]
    available: tuple[str, ...]
    """The names of all columns in those rows."""


@dataclass(frozen=True, eq=False)
class Setup:
    """What a plugin is built with."""

    alpha: float
    seed: int
    classify: bool
    classes: tuple[str, ...]
    features: tuple[str, ...]
    categorical: Bools
    """Which features hold category codes."""
    indices: Mapping[str, int] = field(default_factory=dict, repr=False)
    pending: Pending = field(default_factory=Pending, repr=False)
    owner: str = ""
    window: int | None = None
    """For a method: how many scores slide through its window, or None. Methods joined by `+` share the longest."""
    incidents: "Incidents" = field(default=None, repr=False)  # type: ignore[assignment]
    """For an observer: where it opens and closes incidents."""
    monitor: "Serving" = field(default=None, repr=False)  # type: ignore[assignment]
    """For an observer: the monitor's settings, and whose sets are served."""
    grouped: bool = False
    """Whether the monitor has groups, whose calibration rows may be those of all groups together."""
    max_error: float | None = None
    """For an answerer: the share of its answers that may be wrong."""

    def index(self, name: str) -> int:
        """Return where `block.columns` holds the column that a `Need` asked for, or the code of the `segment`."""
        return self.indices[name]

    def column(self, name: str, width: int | None = None, dtype: DTypeLike = np.float64) -> Column:
        """Declare a pending column: write `values[slot]` at a prediction and read it back at its label.

        The engine grows, saves and frees it.
        """
        return self.pending.column(f"{self.owner}/{name}", width, dtype)


class Plugin(Stateful):
    """The base of all that registers in the entry-point group `cpmon`.

    Each monitor builds its own instances and calibrates each once, before any event. A loaded monitor builds
    them again and restores the attributes named in `state`, without calibrating.
    """

    name: ClassVar[str]
    Options: ClassVar[type[Options]] = Options
    tasks: ClassVar[tuple[Task, ...]] = ("regression", "classification")
    period: int | None = None
    """If set, a block starts wherever `block.start` would be a multiple of it: the place to refit."""

    def __init__(self, setup: Setup, options: Any) -> None:
        self.setup, self.options = setup, options

    @classmethod
    def check(cls, options: Any, alpha: float) -> None:
        """Raise `InputError` if the options make no sense at this alpha."""

    @classmethod
    def needs(cls, options: Any, schema: Schema) -> Sequence[Need]:
        """Return the further columns to read. Raise `InputError` if the rows cannot serve."""
        return ()

    @classmethod
    def uses_features(cls, options: Any) -> bool:
        """Whether `block.features` is read. If no plugin of a monitor says so, it has no columns."""
        return False

    def span(self, block: Block) -> int:
        """Return how many of these events can be taken in one call, at least 1."""
        return len(block) if self.period is None else self.period - block.start % self.period

    def report(self) -> dict[str, Any]:
        """Return JSON values worth showing in the monitor's status."""
        return {}


class Score(Plugin):
    """A plugin that implements the `score` hook."""

    pure: ClassVar[bool] = False
    """Whether the fit follows from the row alone and is returned at labels too. Then it need not be kept."""
    ceiling: float = np.inf
    """For a score that adapts: a policy issues no higher finite threshold unless such sets miss too often."""

    def score(self, block: Block) -> Floats:
        raise NotImplementedError

    def calibrate(self, block: Block) -> Floats:
        """Return the fit of each labelled calibration row. No row's fit may depend on its own label."""
        return self.score(block.unlabelled())


class MethodOptions(Options):
    """The settings that every method has."""

    window: int | None = pydantic.Field(None, ge=1, le=MAX_WINDOW)
    """How many recent scores slide through the window. None keeps the calibration set."""


class SlidingOptions(MethodOptions):
    """The settings of a method that follows the latest scores."""

    window: int | None = pydantic.Field(1000, ge=1, le=MAX_WINDOW)


class Method(Plugin):
    """A plugin that implements any of `weight`, `level_update` and `threshold_correction`."""

    Options: ClassVar[type[Options]] = MethodOptions
    guarantee: ClassVar[Guarantee] = Guarantee("None is stated.", "")
    class_thresholds: ClassVar[bool] = False
    """Whether `threshold_correction` returns a threshold for each class, with shape (events, classes)."""

    @classmethod
    def uses_window_features(cls, options: Any) -> bool:
        """Whether `window.features` is read. Say no to spare the window a copy of each row's features."""
        return cls.uses_features(options)

    @classmethod
    def score_name(cls, options: Any) -> str | None:
        """Return the score that the method cannot do without, if any. It gets the options that it declares."""
        return None

    def calibrate(self, block: Block, score: Floats) -> None:
        """Look at the labelled calibration rows and their scores, oldest first. A segment or class may have none."""

    def promise(self) -> Guarantee:
        """Return the guarantee that is in force with these options, now."""
        return self.guarantee


class Detector(Plugin):
    """A plugin that names the regime from the inputs and a score that never adapts."""

    def calibrate(self, block: Block, score: Floats) -> None:
        """Take the labelled calibration rows and their scores as the reference."""

    def detect(self, block: Block, score: Floats) -> tuple[Ints, Sequence[tuple[int, dict[str, Any]]]]:
        """Return the `Regime` at each event, and for each change its event's index and an explanation.

        An explanation holds JSON values, among them `evidence`, a sentence, and `features`, those that moved most.
        """
        raise NotImplementedError


class Choice(NamedTuple):
    """A method that a policy may pick, and the options it runs with."""

    method: str
    options: Mapping[str, Any] = {}
    why: str = ""
    idles: bool = False
    """Whether it may save work while it is not picked: it then gets single events later, many at a time, and NaN
    for the thresholds that nobody needs. Set it only for a method that learns nothing from its thresholds and
    never raises, since an error would come in a later call than its cause."""


class Policy(Plugin):
    """A plugin that picks a method for each row from the regime. The coverage guard stands behind it."""

    guarantee: ClassVar[Guarantee] = Guarantee("None is stated.", "")
    score: ClassVar[str | None] = None
    """The score of its candidates, unless the user chooses one."""

    @classmethod
    def choices(cls, options: Any, alpha: float, schema: Schema) -> Sequence[Choice]:
        """Return the candidates. All of them follow every event, so each is warm when it takes over."""
        raise NotImplementedError

    @classmethod
    def per_class(cls, setup: Setup, block: Block) -> bool:
        """Whether to calibrate each class apart, given the calibration rows and unless the user has said.

        By default that is done for a binary model with a class rarer than alpha, which could else be missed whole.
        """
        return len(setup.classes) == 2 and min(np.mean(block.label == k) for k in (0, 1)) < setup.alpha

    @classmethod
    def screen(cls, options: Any) -> type[Screen] | None:
        """Return what keeps rows with broken inputs away from the candidates, if anything does."""
        return None

    @classmethod
    def adjuster(cls, options: Any) -> type[Adjuster] | None:
        """Return what moves the picked thresholds before the guard, if anything does."""
        return None

    def select(self, block: Block, regime: Ints) -> Ints:
        """Return the index of the candidate for each event. By default the regime's number is the index."""
        return regime
