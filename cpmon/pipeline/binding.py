"""The parts of a monitor that follow from the shape of its first rows."""

from dataclasses import asdict
from typing import Any

import polars as pl

from cpmon.config import Config
from cpmon.engine.state import Stateful
from cpmon.inputs.classes import Classes
from cpmon.inputs.columns import Header, discover
from cpmon.inputs.layout import Layout
from cpmon.inputs.single import SingleRows
from cpmon.pipeline.fleet import Fleet
from cpmon.pipeline.forecaster import WarmUp
from cpmon.pipeline.queue import Queue
from cpmon.pipeline.results import Results
from cpmon.plugin.catalogue import Catalogue
from cpmon.plugin.kinds import Schema
from cpmon.plugin.recipe import Recipe


class Binding(Stateful):
    """How rows are read, the tracks that they run on, and how answers are named."""

    state = ("layout", "fleet")

    def __init__(
        self, config: Config, catalogue: Catalogue, schema: Schema, classes: Classes | None, forecasts: bool
    ) -> None:
        """Without `forecasts` there are no outputs to make sets from, and the monitor only audits."""
        recipes = [Recipe(config, catalogue, schema, alpha) for alpha in config.alpha if forecasts]
        needs = {need.name: need for recipe in recipes for need in recipe.needs()}
        self.reliable = all(part.plugin.reliable for recipe in recipes for part in recipe.parts())
        features = schema.features if any(recipe.uses_features() for recipe in recipes) else ()
        self.layout = Layout(config, schema, classes, forecasts, list(needs.values()), features)
        self.single, self.queue = SingleRows(self.layout), Queue(self.layout.width)
        self.fleet = Fleet(self.layout, recipes or [None] * len(config.alpha))
        names = [[blend.name for blend in recipe.blends] for recipe in recipes] or [[]] * len(config.alpha)
        self.results = Results(self.layout, names, WarmUp.method if forecasts else "logged")

    @classmethod
    def discover(cls, frame: pl.DataFrame, config: Config, catalogue: Catalogue) -> "Binding":
        classes, forecasts = discover(frame, config)
        features = tuple(Header(frame.columns, config).features())
        schema = Schema(
            classes is not None, tuple(classes.names if classes else ()), features, tuple(frame.columns)
        )
        return cls(config, catalogue, schema, classes, forecasts)

    def export(self) -> dict[str, Any]:
        return super().export() | {"schema": asdict(self.layout.schema), "forecasts": self.layout.forecasts}

    @classmethod
    def resume(cls, saved: dict[str, Any], config: Config, catalogue: Catalogue) -> "Binding":
        names = (tuple(saved["schema"][part]) for part in ("classes", "features", "available"))
        schema = Schema(saved["schema"]["classify"], *names)
        classes = saved["layout"]["classes"] and Classes(**saved["layout"]["classes"])
        binding = cls(config, catalogue, schema, classes, saved["forecasts"])
        binding.restore(saved)
        return binding
