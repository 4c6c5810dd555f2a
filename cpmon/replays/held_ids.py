"""The ids of the rows and labels that a replay has read and not yet entered, for the incidents' examples."""

from typing import Any

import numpy as np
import polars as pl

from cpmon.engine.jit import Floats
from cpmon.engine.state import Stateful
from cpmon.inputs.ids import Ids
from cpmon.runtime import Runtime


class HeldIds(Stateful):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._ids = runtime, Ids()
        self._kept = self._ids.among(np.zeros(0))

    def add(self, keys: Floats, ids: pl.Series) -> None:
        """Let the monitor's observers find these ids."""
        if self._runtime.config.examples:
            self._ids.add(keys, ids)
            self._runtime.started.ids.hold(self._ids)

    def keep(self, keys: Floats) -> None:
        """Forget all others."""
        self._start_from(*self._ids.among(keys))

    def _start_from(self, keys: Floats, ids: pl.Series) -> None:
        self._kept, self._ids = (keys, ids), Ids()
        self.add(keys, ids)

    def export(self) -> dict[str, Any]:
        keys, ids = (each[: None if self._runtime.config.examples else 0] for each in self._kept)
        return {"key": keys, "id": list(ids)}

    def restore(self, saved: dict[str, Any]) -> None:
        if saved["id"]:
            self._start_from(saved["key"], pl.Series(saved["id"], dtype=pl.String))
