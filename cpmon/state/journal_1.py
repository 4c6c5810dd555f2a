"""Replays the calls that release 0.1.0 wrote to a service's journal, with the answers that it issued."""

from typing import TYPE_CHECKING

import numpy as np

from cpmon.config import Config
from cpmon.engine.events import GROUP, KIND, NO_ROOM, PREDICTION, VERSION, Outcome, codes, split
from cpmon.engine.jit import Bools, Floats, Ints
from cpmon.engine.ledger import Ledger
from cpmon.engine.records import NONE
from cpmon.inputs.layout import Layout
from cpmon.pipeline.answer_log import AnswerLog
from cpmon.plugin.catalogue import Catalogue
from cpmon.plugin.recipe import Recipe

if TYPE_CHECKING:
    from cpmon.flow import Flow

_CELLS_AT_ONCE = 2**18
_RELIABLE = (
    "evidence auto split aci dtaci nexcp pid weighted lp_robust absolute normalized cqr lac aps learned"
)
"""The release took a call in steps only if all plugins were these, or said that they were `reliable`."""


class ReleaseLog(AnswerLog):
    """Gives back answers that are in the release's order. One log serves all of a journal's old calls.

    The release cut a call into steps, and those again wherever it made a model, which is its word for a part. Each
    piece has the answers to its new predictions by group, then by the model's age, then by alpha from the largest.
    """

    maps_columns, ids_come_once = False, True

    def __init__(self, config: Config) -> None:
        super().__init__()
        self._levels = np.argsort([-alpha for alpha in config.alpha], kind="stable")
        self._most = config.max_versions
        self._models: dict[int, dict[int, bool]] = {}
        """Each group's versions, oldest first, and whether they have predicted. Bad rows and labels made some too."""
        self._behind = True

    def cue(self, earlier: bytes, flow: "Flow | None", calibrates: bool) -> None:
        """Take the next call's answers. Parts from a snapshot or a calibration show in no event, so look them up."""
        if not flow:
            self._models = {NONE: {NONE: False}}
        elif self._behind:
            predictions = flow.ledger.parts.rows["predictions"]
            for part in flow.router.parts():
                versions, predicted = self._models.setdefault(part.group, {}), predictions[part.number] > 0
                if versions.get(part.version) and not predicted:
                    del versions[part.version]
                versions[part.version] = predicted
        self.earlier, self._behind = np.frombuffer(earlier, "<f8"), calibrates

    def step(self, layout: Layout, rows: int) -> int:
        width = layout.width if layout.needs_features else layout.features_at
        if rows <= (step := max(_CELLS_AT_ONCE // width, 1)) or not layout.forecasts:
            return step
        recipe = Recipe(layout.config, Catalogue(()), layout.schema, layout.config.alpha[0], True)
        plugins = [spec.plugin for spec in recipe.specs() if spec not in recipe.observers]
        return step if all(map(_was_reliable, plugins)) else rows

    def take(self, events: Floats, outcomes: Ints, records: Ints, ledger: Ledger) -> None:
        if not len(records):
            for group in set(codes(events[:, GROUP]).tolist()):
                self._models.setdefault(group, {NONE: False})
            return
        predicts, answers = events[:, KIND] == PREDICTION, ledger.answers.values
        groups, versions = codes(events[predicts, GROUP]), codes(events[predicts, VERSION])
        models, fresh = groups << 32 | versions, np.flatnonzero(outcomes[predicts] == Outcome.ISSUED)
        first = ledger.slots.values["row"][ledger.records.values["slot"][records[fresh]]] == 0
        pieces = self._cuts(models, outcomes[predicts], set(models[fresh[first]])).cumsum()

        given, self.earlier = np.split(self.earlier, [len(fresh) * answers.shape[1]])
        if len(given) < len(fresh) * answers.shape[1]:
            return
        by_level = answers.reshape(len(answers), len(self._levels), -1)
        for _, places in split((pieces << 32 | groups)[fresh]):
            rows = fresh[places]
            ages = list(self._models[groups[rows[0]]])
            for _, own in sorted(split(versions[rows]), key=lambda each: ages.index(each[0])):
                block, given = np.split(given, [len(own) * answers.shape[1]])
                by_level[records[rows[own]], self._levels[:, None]] = block.reshape(
                    len(self._levels), len(own), -1
                )

    def _cuts(self, models: Ints, outcomes: Ints, starts: set[int]) -> Bools:
        """Return the predictions at which the release made or refused a model. Those in `starts` issue their row 0."""
        cuts, issued = np.zeros(len(models), np.bool_), set(models[outcomes == Outcome.ISSUED])
        refused = set(models[outcomes == Outcome.BAD_FIELD + NO_ROOM])
        for model, places in sorted(split(models), key=lambda each: each[1][0]):
            group, version = divmod(model, 2**32)
            versions = self._models.setdefault(group, {})
            if model in starts and versions.get(version):
                del versions[version]  # it had been dropped, since it starts again
            cuts[places[0]] = version not in versions or model in refused
            if model in issued or version == NONE or len(versions.keys() - {NONE}) < self._most:
                versions[version] = versions.get(version) or model in issued
        return cuts


def _was_reliable(plugin: type) -> bool:
    inherited = any(getattr(base, "name", None) in _RELIABLE.split() for base in plugin.__mro__)
    return getattr(plugin, "reliable", inherited)
