"""Brings plugins back to where they were before a call that failed."""

from typing import Any

from cpmon.engine.block import Block
from cpmon.engine.jit import Array
from cpmon.engine.state import duplicate
from cpmon.pipeline.forecaster import Forecaster, WarmUp

JOURNAL = 512
"""A copy serves for this many events."""


class Rewind:
    """A copy of the plugins' state, and the blocks that they have taken since. Slots must not move meanwhile."""

    def __init__(self, forecaster: Forecaster | WarmUp) -> None:
        self._forecaster = forecaster
        self._copy: dict[str, Any] = duplicate(forecaster.export())
        self.journal: list[tuple[Block, Array]] = []

    def run(self) -> None:
        self._forecaster.restore(duplicate(self._copy))
        for block, roles in self.journal:
            self._forecaster.run(block, roles)
        if isinstance(self._forecaster, Forecaster) and self._forecaster.selector:
            self._forecaster.selector.changes = []
