"""The service's configuration file."""

import tomllib
from http import HTTPStatus
from pathlib import Path
from typing import Any

import pydantic
from pydantic import Field

from cpmon.config import validated
from cpmon.errors import InputError
from cpmon.monitor import Monitor
from cpmon.service.problems import Refusal
from cpmon.service.sources.settings import SourceName, SourceSettings

MAX_NAME = 200


class Table(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class Limits(Table):
    """The `[limits]` table."""

    monitors: int = Field(default=2000, ge=1)
    body_bytes: int = Field(default=64 * 2**20, ge=1024)
    rows: int = Field(default=250_000, ge=1)
    replay_seconds: float = Field(default=8, gt=0)
    """Snapshots are taken so that a restart after a crash replays the journal in about this time."""


class Settings(Table):
    """The whole file. A monitor's table holds the keyword arguments of `Monitor`."""

    create_monitors: bool = True
    """Whether a monitor that the file does not name is created on first use."""
    limits: Limits = Limits()
    defaults: dict[str, Any] = {}
    monitors: dict[str, dict[str, Any]] = {}
    sources: dict[SourceName, SourceSettings] = {}

    def of(self, name: str) -> dict[str, Any]:
        """Return the settings given for a monitor. TOML has no null, so an age of `inf` is no limit."""
        given = self.defaults | self.monitors.get(name, {})
        return given | {"max_age_days": None} if given.get("max_age_days") == float("inf") else given


def check_name(name: str) -> None:
    if not (0 < len(name) <= MAX_NAME and name.isprintable() and "/" not in name and name.strip(".")):
        raise Refusal(
            HTTPStatus.UNPROCESSABLE_ENTITY,
            f"{name[:MAX_NAME]!r} cannot name a monitor: use up to {MAX_NAME} printable characters, "
            "with no slash and not only dots",
        )


def read(path: Path) -> Settings:
    """Read the file, and build each monitor once, so that a wrong key stops the start and not a request."""
    try:
        with path.open("rb") as file:
            settings = validated(Settings, tomllib.load(file), f"{path}: ")
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
    if len(settings.monitors) > settings.limits.monitors:
        raise InputError(f"{path} names {len(settings.monitors):,} monitors; raise limits.monitors")

    for name in (None, *settings.monitors):
        table = "defaults" if name is None else f"monitors.{name}"
        try:
            check_name("model" if name is None else name)
            given = settings.of(name or "")
            if taken := sorted({"name", "plugins"} & set(given)):
                raise InputError(f"{taken[0]} cannot be set here")
            Monitor(**given)
        except (InputError, Refusal) as error:
            raise InputError(f"{path}, [{table}]: {error}") from None
    for name, source in settings.sources.items():
        try:
            source.check(settings.monitors)
        except InputError as error:
            raise InputError(f"{path}, [sources.{name}]: {error}") from None
    return settings
