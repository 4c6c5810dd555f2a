"""A part of a monitor, and what all parts share."""

from typing import Any, NamedTuple

from cpmon.engine.ledger import Ledger
from cpmon.engine.records import IDLE_SECONDS
from cpmon.inputs.layout import Layout
from cpmon.labels.gate import Gate
from cpmon.pipeline.backlog import Backlog
from cpmon.pipeline.issuing import Issuer
from cpmon.pipeline.pipeline import Pipeline
from cpmon.pipeline.transaction import Transaction

IDLE_ROWS, _DAY = 10_000, 86_400.0
"""A version is left behind once others have made so many predictions since its last, over at least a day if rows
have times, or else after `IDLE_SECONDS`."""


def is_left_behind(own: Any, other: Any) -> bool:
    """Whether another version has taken over from this one. Both are rows of the ledger's parts."""
    later, time = other["last_row"] - own["last_row"], other["stamp"] - own["stamp"]
    return bool((later >= IDLE_ROWS and not time < _DAY) or (later > 0 and time >= IDLE_SECONDS))


class Part(NamedTuple):
    """One model version of one group. Its number is its row in the tables of the ledger, the gate and the watchers."""

    number: int
    group: int
    version: int
    pipelines: list[Pipeline]
    """One for each alpha, or none if the monitor only audits."""

    def tally(self, ledger: Ledger, name: str) -> int:
        """Return one of the ledger's counts for this part."""
        return int(ledger.parts.versions[name][self.number, 0])


class Stages(NamedTuple):
    """What all parts of a monitor share."""

    layout: Layout
    ledger: Ledger
    gate: Gate
    issuer: Issuer
    backlog: Backlog
    transaction: Transaction
