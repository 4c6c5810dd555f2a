"""Makes every call on a monitor take effect whole or not at all, whether a plugin raises or the user interrupts.

Whoever changes something in a call first says here how to take it back. There are two ways:

- Small changes add a function to `undo`. The ledger and the label gate add one that sets their tables back.
- Objects that hold plugins are changed through `run` only. They get a *checkpoint*: a copy of their state, and the
  steps that they have taken since. To roll back, the copy is restored and the earlier calls' steps are taken again.
  One copy serves for many calls.

A call counts from the single assignment in `commit`. Rolling back can itself be interrupted, and is then done again.
"""

from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, TypeVar

from cpmon.engine.state import Stateful, duplicate

Result = TypeVar("Result")


class Checkpoint:
    __slots__ = ("broken", "call", "saved", "steps")

    def __init__(self, owner: Stateful) -> None:
        self.saved = duplicate(owner.export())
        self.steps: list[tuple[int, Callable[..., Any], tuple[Any, ...]]] = []
        self.call = 0
        """The last call that changed the owner."""
        self.broken = False
        """Whether the owner still holds what a failed call did to it."""

    def drop_steps(self, call: int) -> None:
        while self.steps and self.steps[-1][0] == call:
            self.steps.pop()


class Transaction:
    """The calls of one monitor, one after the other."""

    def __init__(self) -> None:
        self.call = 0
        """The number of the latest call."""
        self.open = False
        """Whether that call has begun, and has been neither committed nor rolled back."""
        self.undo: list[tuple[Any, ...]] = []
        """Functions, each with its arguments, that take back the open call. Running one twice must do no harm."""
        self.checkpoints: dict[Stateful, Checkpoint] = {}
        self.failed = False
        """Whether any checkpoint may be broken."""
        self.unrepeatable = False
        """Whether the checkpoints lack steps of the latest call, and so end with it."""

    def begin(self) -> None:
        if self.open or self.unrepeatable:
            self.recover()
        self.call += 1
        self.undo, self.open = [], True

    def commit(self) -> None:
        self.open = False

    def recover(self) -> None:
        """Roll back the last call if it failed. Checkpoints are restored later, when their owner is needed."""
        if self.open:
            self.failed = True
            for function, *arguments in reversed(self.undo):
                function(*arguments)
            for checkpoint in self.checkpoints.values():
                checkpoint.broken |= checkpoint.call == self.call
                checkpoint.drop_steps(self.call)
        elif self.unrepeatable:
            self.checkpoints = {}
        self.unrepeatable = False
        self.open = False
        self.undo = []

    def set(self, owner: object, name: str, value: Any) -> None:
        self.undo.append((setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)

    def put(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        self.undo.append(
            (mapping.__setitem__, key, mapping[key]) if key in mapping else (mapping.pop, key, None)
        )
        mapping[key] = value

    def append(self, items: list[Any], item: Any) -> None:
        self.undo.append((items.__delitem__, slice(len(items), None)))
        items.append(item)

    def run(self, owner: Stateful, step: Callable[..., Result], *arguments: Any) -> Result:
        """Call a method that changes its owner. Given the same arguments and state, it must do the same again."""
        checkpoint = self.checkpoints.get(owner)
        if checkpoint is None:
            checkpoint = self.checkpoints[owner] = Checkpoint(owner)
        elif checkpoint.broken:
            self.repair(owner)
        checkpoint.call = self.call
        checkpoint.steps.append((self.call, step, arguments))
        return step(*arguments)

    def repair(self, owner: Stateful) -> None:
        """Bring an object back to where the last committed call left it. Call this before reading it."""
        checkpoint = self.checkpoints.get(owner)
        if checkpoint and checkpoint.broken:
            owner.restore(duplicate(checkpoint.saved))
            for _, step, arguments in checkpoint.steps:
                step(*arguments)
            checkpoint.broken = False

    def drop_steps(self) -> None:
        """Free the steps of the open call, which is a long one. It can still be rolled back."""
        self.unrepeatable = True
        for checkpoint in self.checkpoints.values():
            checkpoint.drop_steps(self.call)

    def release(self, kept: Iterable[Stateful]) -> None:
        """Between calls, free all checkpoints but these. None of the others may be broken."""
        self.checkpoints = {owner: self.checkpoints[owner] for owner in kept if owner in self.checkpoints}
        self.failed = any(checkpoint.broken for checkpoint in self.checkpoints.values())
