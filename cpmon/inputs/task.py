"""Tells the task and the classes from a monitor's first rows."""

import numpy as np
import polars as pl

from cpmon.config import Config
from cpmon.errors import InputError
from cpmon.inputs import cells, outputs
from cpmon.inputs.classes import Classes, is_list
from cpmon.inputs.columns import Header

_ENOUGH_ROWS = 20
_MOST_LISTS = 0.05
"""The share of labels that may be lists of several classes, and are then set aside one by one."""


def discover(frame: pl.DataFrame, config: Config) -> tuple[Classes | None, bool]:
    """Return the classes, or None for regression, and whether there are outputs to make sets from."""
    header = Header(frame.columns, config)
    header.check_renamed("prediction")
    prediction, bounds = header.role("prediction"), header.role("lower") or header.role("upper")
    # Columns that merely start with logit_ do not make a regression's log that of a classifier.
    by_chance = header.prefix == config.spare_logits
    names = [] if (prediction and config.prediction != "prediction") else _class_names(frame, header, config)
    if names and prediction and not _names_classes(frame[prediction], names):
        if not by_chance:
            first = next(iter(header.outputs().values()))
            raise InputError(
                f"the rows have both {prediction!r} and probabilities such as {first!r}, "
                "so the task is unclear. Drop one, or give another prefix for probabilities with --probabilities"
            )
        names = []
    if names and not (by_chance and bounds):
        return _classes(names, _labels(frame, header), config), True
    if prediction:
        if config.score is None and not bounds:
            _refuse_flags(frame, prediction, header.role("label"))
        return None, True
    if header.role("set"):
        _labels(frame, header)
        return Classes([], "growing"), False
    if bounds:
        return None, config.score is not None
    raise InputError(
        f"no model output found; {header.listing()}. Give {config.prediction!r} for regression (or name it with "
        f"--prediction or prediction=), '{header.prefix}<class>' for each class (or name the column or prefix with "
        f"probabilities= or logits=), or the served {config.lower!r} and {config.upper!r}, or {config.set!r}"
    )


def _class_names(frame: pl.DataFrame, header: Header, config: Config) -> list[str]:
    """Return the classes that have an output. A binary model may have a lone one."""
    if (name := header.all_outputs()) and (config.classes or outputs.is_packed(frame[name])):
        return outputs.classes_in(frame[name], config.classes)
    found = list(header.outputs())
    return list(config.classes) if config.classes and len(found) > 1 else found


def _classes(names: list[str], labels: dict[str, int], config: Config) -> Classes:
    if len(names) > 1:
        return Classes(names)
    if not config.classes:
        return Classes.binary(names[0], labels)
    if len(config.classes) > 2 or names[0] not in config.classes:
        raise InputError(
            f"the rows have an output for {names[0]!r} alone, but classes names {config.classes}"
        )
    return Classes(sorted(config.classes, key=names[0].__eq__), "binary")


def _labels(frame: pl.DataFrame, header: Header) -> dict[str, int]:
    """Return how often the commonest of a classifier's labels come, in the order of their names."""
    if not (label := header.role("label")):
        return {}
    counts = cells.texts(frame[label]).drop_nulls().alias("label").value_counts()
    common = dict(sorted(counts.sort(-pl.col("count").cast(pl.Int64), "label").head(100).rows()))
    tags = [text for text in common if is_list(text) and len(cells.names_in(text) or ()) != 1]
    if sum(common[text] for text in tags) > max(_MOST_LISTS * sum(common.values()), 1):
        raise InputError(
            f"a row must have one label, but {label!r} holds lists such as {tags[0][:60]}. If several classes can be "
            "true at once, monitor each as a binary model; if the lists are one-hot, give the class's name"
        )
    return common


def _refuse_flags(frame: pl.DataFrame, prediction: str, label: str | None) -> None:
    """As a regression, a binary model's decisions would get intervals that hold both classes and never miss."""

    def values(name: str) -> set[float]:
        numbers = cells.numbers(frame[name]).values
        return set(np.unique(numbers[~np.isnan(numbers)])[:3].tolist())

    if len(frame) >= _ENOUGH_ROWS and values(prediction) == {0, 1} and (not label or values(label) <= {0, 1}):
        raise InputError(
            f"{prediction!r} holds only 0 and 1, as a classifier's decisions do. Name the column of its "
            "probabilities with --probabilities or probabilities=. If it is a regression, say so with "
            "--score absolute or score='absolute'"
        )


def _names_classes(column: pl.Series, names: list[str]) -> bool:
    """Whether a prediction column only holds the predicted class, as classifiers often log it."""
    predicted = cells.texts(column).drop_nulls().unique()
    if len(predicted) > max(len(names), 2):
        return False
    if len(names) == 1:
        return cells.is_categorical(column) is not False or set(predicted) <= {"0", "1", "true", "false"}
    classes = Classes(names)
    return all(classes.index(value) >= 0 for value in predicted)
