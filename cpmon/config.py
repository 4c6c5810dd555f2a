"""A monitor's settings. Python, the command line and the service all end here."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import pydantic
from pydantic import Field

from cpmon.errors import InputError

Model = TypeVar("Model", bound=pydantic.BaseModel)


def _split(names: Any) -> Any:
    return [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else names


Names = Annotated[tuple[str, ...], pydantic.BeforeValidator(_split)]


class Config(pydantic.BaseModel):
    """The keyword arguments of `Monitor`."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    name: str = Field("model", min_length=1, max_length=200)
    alpha: float = Field(0.1, gt=0, lt=1)
    """The target miss rate."""
    method: str = "auto"
    """A method or policy, or methods joined by `+`."""
    score: str | None = None
    options: dict[str, Any] = {}
    """The plugins' settings, as `gamma` or, where two share a name, `aci.gamma`."""
    detect: bool = False
    """Whether a pinned method also reports the regime."""
    detector: str = "evidence"
    seed: int = Field(0, ge=0, lt=2**63)
    warmup: int = Field(1000, ge=1)
    """How many first labels calibrate a monitor that was given no calibration rows."""
    max_pending: int = Field(10_000_000, ge=1, le=1_000_000_000)
    max_age_days: float | None = Field(120, gt=0)
    """How long, in event time, a prediction waits for its label."""

    # The user's names for the columns.
    id: str = "id"
    prediction: str = "prediction"
    probabilities: str = Field("p_", min_length=1)
    """What comes before the class in the name of a probability column."""
    features: Names = ("x_*",)
    lower: str = "lower"
    upper: str = "upper"
    set: str = "set"
    label: str = "label"
    timestamp: str = "timestamp"
    label_timestamp: str = "label_timestamp"


def validated(model: type[Model], values: Mapping[str, Any], context: str = "") -> Model:
    """Build a pydantic model, or raise an `InputError` that names each wrong key."""
    try:
        return model.model_validate(values)
    except pydantic.ValidationError as error:
        problems = []
        for problem in error.errors():
            key, message = ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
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
