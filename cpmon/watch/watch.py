"""All that watches a monitor's sets: the plain counts, and the observers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cpmon.engine.state import Stateful
from cpmon.pipeline.backlog import Notice
from cpmon.plugin.hosting import OBSERVER_HOOKS, bound, build, register
from cpmon.plugin.kinds import Setup
from cpmon.plugin.observers import Assessment, Issued, Observer
from cpmon.plugin.recipe import Recipe
from cpmon.watch.counters import Counters
from cpmon.watch.incidents import Incidents


class Watchers(Stateful):
    """The counts and the observers of one alpha. An observer that raises is reported, and the others go on."""

    state = {"counters": "counters", "failures": "failures", "failing": "_failing"}

    def __init__(self, recipe: Recipe, setup: Setup) -> None:
        self.counters = Counters(setup.classify, setup.indices.get("segment", -1))
        self.observers: dict[str, Observer] = {
            spec.plugin.name: build(spec, setup) for spec in recipe.observers
        }
        relay = register(
            OBSERVER_HOOKS,
            [
                (each, tuple(hook for hook in OBSERVER_HOOKS if hasattr(each, hook)))
                for each in self.observers.values()
            ],
        )
        self._providers = {
            name: [(each.plugin_name, bound(hook, each)) for each in hook.get_hookimpls()]
            for name in OBSERVER_HOOKS
            for hook in [getattr(relay, name)]
        }
        self.failures: dict[str, str] = {}
        """The last error of each observer that has raised."""
        self._failing: list[str] = []
        """The observers that have raised, and have not taken a batch since."""

    def notify(self, hook: str, arguments: tuple[Any, ...]) -> None:
        if hook in ("observe", "restart", "forget"):
            getattr(self.counters, hook)(arguments[0])
        for name, provider in self._providers[hook]:
            if hook == "observe":
                self._failing = [each for each in self._failing if each != name]
            try:
                provider(*arguments)
            except Exception as error:
                self.failures[name] = _blamed(name, hook, error)
                self._failing = sorted({*self._failing, name})

    def assess(self, part: int) -> tuple[list[Assessment], list[str]]:
        """Return what the observers say of a part, and the errors of those that should have spoken and cannot."""
        assessments, errors = [], []
        for name, provider in self._providers["assess"]:
            errors += [self.failures[name]] if name in self._failing else []
            try:
                if (assessment := provider(part)) is not None:
                    assessments.append(assessment.checked())
            except Exception as error:
                errors.append(_blamed(name, "assess", error))
        return assessments, errors

    def export(self) -> dict[str, Any]:
        return super().export() | {
            "observers": {name: each.export() for name, each in self.observers.items()}
        }

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        for name, state in saved["observers"].items():
            self.observers[name].restore(state)


class Watch(Stateful):
    """The watchers of every alpha, and their incidents. It is changed through `Transaction.run` only."""

    state = {"levels": "levels", "incidents": "incidents"}

    def __init__(self, recipes: Sequence[Recipe], setups: Sequence[Setup]) -> None:
        self.incidents = Incidents()
        self.levels = [
            Watchers(recipe, replace(setup, owner=f"{setup.owner}/observer", incidents=self.incidents))
            for recipe, setup in zip(recipes, setups, strict=True)
        ]

    def notify(self, notices: Sequence[Notice]) -> None:
        for hook, arguments, level in notices:
            if isinstance(issued := arguments[0], Issued) and not level:
                latest = issued.clock if issued.clock == issued.clock else np.fmax.reduce(issued.time)
                self.incidents.now = float(np.fmax(self.incidents.now, latest))
            for watchers in self.levels if level is None else [self.levels[level]]:
                watchers.notify(hook, arguments)
            if hook == "forget":
                self.incidents.forget(arguments[0])


def _blamed(name: str, hook: str, error: Exception) -> str:
    return f"The observer {name!r} failed in {hook}: {error!r}"
