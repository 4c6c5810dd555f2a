"""The ids of the rows and labels that a replay has read and not yet entered, for the incidents' examples."""

from typing import Any

import polars as pl

from cpmon.engine.jit import Floats
from cpmon.engine.state import Stateful
from cpmon.inputs import cells
from cpmon.inputs.ids import Ids
from cpmon.runtime import Runtime

_SCHEMA = {"key": pl.Float64, "id": pl.String}


class HeldIds(Stateful):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._tables = runtime, list[pl.DataFrame]()

    def add(self, keys: Floats, ids: pl.Series) -> None:
        if self._runtime.config.examples:
            self._tables.append(pl.DataFrame({"key": keys.copy(), "id": ids}))

    def publish(self) -> None:
        """Let the monitor's observers find these ids."""
        held = Ids()
        for table in self._tables:
            held.add(table["key"].to_numpy(), table["id"])
        self._runtime.started.ids.hold(held)

    def keep(self, keys: Floats) -> None:
        """Forget all others."""
        wanted = pl.col("key").is_in(pl.Series(keys).implode())
        kept = [table.filter(wanted) for table in self._tables] if len(keys) else []
        kept = [table.with_columns(id=cells.texts(table["id"])) for table in kept]
        self._tables = [pl.concat(kept)] if kept else []

    def export(self) -> dict[str, Any]:
        table = pl.concat([pl.DataFrame(schema=_SCHEMA), *self._tables], how="vertical_relaxed")
        table = table if self._runtime.config.examples else table.clear()
        return {"key": table["key"].to_numpy(), "id": table["id"].to_list()}

    def restore(self, saved: dict[str, Any]) -> None:
        self._tables = [pl.DataFrame(saved, _SCHEMA)]
