"""A monitor's settings. Python, the command line and the service all end here."""

import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal, Self, TypeVar

import pydantic
from pydantic import Field

from cpmon.errors import InputError

Model = TypeVar("Model", bound=pydantic.BaseModel)
_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}


def _split(names: Any) -> Any:
    return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else names


def class_names(given: Any) -> tuple[str, ...]:
    """Read classes as they come: `cat,dog`, a list, or an array such as scikit-learn's `classes_`."""
    listed = (
        given.split(",") if isinstance(given, str) else given.tolist() if hasattr(given, "tolist") else given
    )
    names = tuple(
        name.strip() if isinstance(name, str) else str(name).lower().removesuffix(".0")
        for name in (listed if isinstance(listed, Iterable) else [listed])
    )
    if not all(names) or len(set(names)) < len(names):
        raise ValueError("give each name once, as in cat,dog,fox")
    return names


def _several(alpha: Any) -> Any:
    return alpha if isinstance(alpha, list | tuple) else (alpha,)


def seconds(duration: Any) -> Any:
    """Return a timedelta, or text such as `90m`, `1.5h` or `2 days`, in seconds. A number is returned as it is."""
    if isinstance(duration, str) and (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]+)\s*", duration)):
        units = [size for name, size in _UNITS.items() if name.startswith(match[2].removesuffix("s") or "s")]
        if len(units) != 1 or match[2] == "ms":
            raise ValueError(f"{duration!r} has no unit that is known; use s, m, h, d or w")
        return float(match[1]) * units[0]
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


Seconds = Annotated[float, Field(ge=0), pydantic.BeforeValidator(seconds)]
Alphas = Annotated[
    tuple[Annotated[float, Field(gt=0, lt=1)], ...],
    Field(min_length=1, max_length=10),
    pydantic.BeforeValidator(_several),
]
Names = Annotated[tuple[str, ...], pydantic.BeforeValidator(_split)]


class Config(pydantic.BaseModel):
    """The keyword arguments of `Monitor`."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str = Field("model", min_length=1, max_length=200)
    alpha: Alphas = (0.1,)
    """The target miss rate, or several for nested sets. The first is the monitor's main one."""
    method: str = "auto"
    """A method or policy, or methods joined by `+`."""
    score: str | None = None
    options: dict[str, Any] = {}
    """The plugins' settings, as `gamma` or, where two share a name, `aci.gamma`."""
    detect: bool = False
    """Whether a pinned method also reports the regime."""
    detector: Names = Field(("evidence",), min_length=1)
    """The regime's detector, or several. The first that sees a change names the regime."""
    observers: Names = ()
    """Observers to run beside the default ones."""
    examples: bool = True
    """Whether incidents show some of their rows, with ids, outputs and labels."""
    served: str | None = None
    """The watched method that the verdict follows: the monitor's method, `baseline` or `logged`. By default the
    rows and calls show which sets the model's users get."""
    max_error: float | None = Field(None, gt=0, lt=1)
    """The share of a classifier's answers that may be wrong. It adds the result column `answer`."""
    answerer: str = "selective"
    """The plugin that decides, under `max_error`, which rows are answered."""
    seed: int = Field(0, ge=0, lt=2**63)
    warmup: int | None = Field(None, ge=1, le=1_000_000)
    """How many first labels calibrate a monitor that was given no calibration rows. By default about 1,000."""

    by: str | None = None
    """A column whose values are monitored independently."""
    segment: str | None = None
    """A column for whose values coverage is reported."""
    calibrate_per: Literal["segment", "class", "pool"] | None = None
    """What gets thresholds of its own. By default all rows are pooled, unless the policy decides otherwise."""
    max_groups: int = Field(10_000, ge=1, le=1_000_000)
    max_segments: int = Field(100, ge=1, le=10_000)
    max_versions: int = Field(32, ge=2, le=1000)

    max_pending: int = Field(10_000_000, ge=1, le=1_000_000_000)
    max_age_days: float | None = Field(120, gt=0)
    """How long, in event time, a prediction waits for its label."""
    label_horizon: Seconds | None = None
    """The time within which nearly all labels come, in seconds or as in `36h`. By default it is estimated."""

    # The user's names for the columns.
    id: Names = Field(("id",), min_length=1)
    prediction: str = "prediction"
    probabilities: str = Field("p_", min_length=1)
    """What comes before the class in the name of a probability column, or one column that holds them all."""
    logits: str | None = Field(None, min_length=1)
    """The same for logits. By default it is `logit_`, for rows that have no probabilities."""
    classes: Annotated[tuple[str, ...], pydantic.BeforeValidator(class_names)] = ()
    """The names for a list or matrix of outputs, in order, or all those that the top few are drawn from."""
    features: Names = ("x_*",)
    lower: str = "lower"
    upper: str = "upper"
    set: str = "set"
    label: str = "label"
    timestamp: str = "timestamp"
    label_timestamp: str = "label_timestamp"
    label_probability: str = "label_probability"
    model_version: str = "model_version"

    @pydantic.model_validator(mode="after")
    def _agree(self) -> Self:
        if self.calibrate_per == "segment" and self.segment is None:
            raise ValueError("calibrating per segment needs the segment's column; name it with segment")
        if self.served not in (None, self.method, "baseline", "logged"):
            raise ValueError(
                f"served is {self.served!r}, but must be {self.method!r}, 'baseline' or 'logged'"
            )
        if len(self.alpha) != len({*self.alpha}):
            raise ValueError("an alpha is given twice")
        if self.logits and self.probabilities != "p_":
            raise ValueError("name either probabilities or logits, not both")
        if len(self.classes) == 1:
            raise ValueError("classes must name at least two, as in legit,fraud")
        return self

    @property
    def output_prefix(self) -> str:
        """The name of a classifier's outputs, or what their columns start with."""
        return self.logits or self.probabilities

    @property
    def spare_logits(self) -> str | None:
        """The prefix to look for in rows without those, if the user has named none."""
        return "logit_" if (self.logits, self.probabilities) == (None, "p_") else None

    def check_served(self, forecasts: bool) -> None:
        """Without `forecasts` the rows have no outputs to make sets from, and only the logged sets are watched."""
        if not forecasts and self.served not in (None, "logged"):
            raise InputError(
                f"served is {self.served!r}, but the rows have no prediction or probabilities, so this monitor only "
                "audits the sets that they bring; leave served out, or make it 'logged'"
            )


ADJUSTABLE = (
    "name",
    "max_pending",
    "max_age_days",
    "label_horizon",
    "max_groups",
    "max_versions",
    "served",
    "examples",
)
"""The settings that can change while a monitor runs."""


def configure(settings: Mapping[str, Any]) -> Config:
    """Check a monitor's settings. None stands for the default, except that it lifts the age limit."""
    return validated(
        Config, {key: v for key, v in settings.items() if v is not None or key == "max_age_days"}
    )


def validated(model: type[Model], values: Mapping[str, Any], context: str = "") -> Model:
    """Build a pydantic model, or raise an `InputError` that names each wrong key."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"])).removesuffix(".0")
            message = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                known = (
                    f"; the known ones are {', '.join(model.model_fields)}"
                    if len(problem["loc"]) == 1
                    else ""
                )
                problems.append(f"unknown setting {key!r}{known}")
            elif key and problem["type"] != "missing":
                problems.append(f"{key} = {problem['input']!r}: {message}")
            else:
                problems.append(f"{key}: {message}" if key else message)
        raise InputError(context + "; ".join(problems)) from None
