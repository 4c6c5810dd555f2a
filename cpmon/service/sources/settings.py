"""A `[sources.NAME]` table of the configuration file."""

from collections.abc import Collection
from importlib.util import find_spec
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from cpmon.errors import InputError
from cpmon.logs.reading import TABLE, settle

SourceName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Words = Annotated[
    list[str], pydantic.BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
]


class SourceSettings(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    monitor: str
    holds: Literal["predictions", "labels"] = "predictions"
    files: Words = []
    """Files, folders or patterns to follow."""
    topics: Words = []
    kafka: dict[str, str | int | float | bool] = {}
    """The settings of librdkafka. In them, `${NAME}` stands for a variable of the environment."""
    sink: bool = False
    """Whether a logger posts its events to `/v1/sources/NAME`."""
    format: str = TABLE
    read: dict[str, Any] = {}
    """What `--read` takes."""
    wait_seconds: float = Field(default=30, ge=0)
    """How long a request or a response waits for its other half."""

    def check(self, monitors: Collection[str]) -> None:
        """Raise `InputError` if the keys do not agree. No message shows `kafka`: it may hold a password."""
        if self.monitor not in monitors:
            raise InputError(f"there is no monitor {self.monitor!r}; add a table [monitors.{self.monitor}]")
        if sum(map(bool, (self.files, self.topics, self.sink))) != 1:
            raise InputError("give one of files, topics and sink")
        if bool(self.topics) != ("bootstrap.servers" in self.kafka):
            raise InputError('topics and kafka = { "bootstrap.servers" = "HOST:PORT" } go together')
        if self.topics and not find_spec("confluent_kafka"):
            raise InputError("topics need the extra kafka: pip install 'cpmon[kafka]'")
        settle(self.format, self.read)
