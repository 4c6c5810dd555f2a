"""All that watches a monitor's sets: the plain counts, and the observers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cpmon.config import Config
from cpmon.engine.block import ARRIVED_AT
from cpmon.engine.sets import BASELINE, OWN, SERVED_ALREADY
from cpmon.engine.state import Stateful
from cpmon.inputs.layout import Layout
from cpmon.pipeline.backlog import Notice
from cpmon.plugin.hosting import OBSERVER_HOOKS, bound, build, register
from cpmon.plugin.kinds import Setup
from cpmon.plugin.observers import Assessment, Issued, Observer
from cpmon.plugin.recipe import Recipe
from cpmon.watch.counters import Counters
from cpmon.watch.incidents import Incidents


def served(config: Config, forecasts: bool, serves: bool, logged: bool) -> int:
    """Return the method that the verdict follows. `serves` says that callers take the monitor's own sets."""
    if not forecasts or config.served == "logged" or (logged and not config.served):
        return SERVED_ALREADY
    return OWN if (config.served != "baseline" if config.served else serves) else BASELINE


class Watchers(Stateful):
    """The counts and the observers of one alpha. An observer that raises is reported, and the others go on."""

    state = {"counters": "counters", "failures": "failures", "failing": "_failing"}

    def __init__(self, recipe: Recipe, setup: Setup, layout: Layout) -> None:
        self._layout = layout
        self.counters = Counters(setup.classify, setup.indices.get("segment", -1))
        self.config, self.forecasts, self.serves = recipe.config, recipe.forecasts, False
        self.categorical = [False] * len(setup.features)
        setup = replace(setup, monitor=self)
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

    def served(self, part: int) -> int:
        return served(self.config, self.forecasts, self.serves, self.counters.still_logged(part))

    def group(self, code: int) -> str | None:
        return self._layout.groups.name(int(code))

    def version(self, code: int) -> str | None:
        return self._layout.versions.name(int(code))

    def category(self, feature: int, code: float) -> str | None:
        return self._layout.spellings.name(feature, float(code))

    def segment(self, code: int) -> str | None:
        return self._layout.segments.name(int(code))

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

    def assess(self, part: int | None) -> tuple[list[Assessment], list[str]]:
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

    def __init__(self, recipes: Sequence[Recipe], setups: Sequence[Setup], layout: Layout) -> None:
        self.incidents = Incidents()
        self.levels = [
            Watchers(
                recipe, replace(setup, owner=f"{setup.owner}/observer", incidents=self.incidents), layout
            )
            for recipe, setup in zip(recipes, setups, strict=True)
        ]

    def notify(
        self, notices: Sequence[Notice], config: Config, serves: bool, clock: float, categorical: list[bool]
    ) -> None:
        self.incidents.clock = clock
        for watchers in self.levels:
            watchers.config, watchers.serves, watchers.categorical = config, serves, categorical
        for hook, arguments, level in notices:
            if isinstance(issued := arguments[0], Issued) and not level:
                self.incidents.advance(_newest(issued))
            for watchers in self.levels if level is None else [self.levels[level]]:
                watchers.notify(hook, arguments)
            if hook == "forget":
                self.incidents.forget(arguments[0])
        if not config.examples:
            self.incidents.drop_examples()


def _newest(issued: Issued) -> float:
    """Return the time of the last prediction, or of a label that has come since."""
    block = issued.block
    last = len(block) - 1 - int(np.argmin(block.is_label[::-1]))
    if block.is_label[last]:
        return float(np.fmax.reduce(block.columns[:, ARRIVED_AT]))
    return float(np.fmax.reduce(block.columns[last:, ARRIVED_AT], initial=issued.time[last]))


def _blamed(name: str, hook: str, error: Exception) -> str:
    return f"The observer {name!r} failed in {hook}: {error!r}"
