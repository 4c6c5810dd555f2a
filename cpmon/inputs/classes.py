"""A classifier's classes, and which of them a label or a served set names."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from cpmon.engine.sets import CLASSES_PER_CELL, cell_count
from cpmon.engine.state import Stateful
from cpmon.errors import InputError
from cpmon.inputs.cells import NAN, NULLS, names_in, parsed
from cpmon.inputs.tables import as_text

MAX_CLASSES = 10_000
MAX_AUDITED_CLASSES = 1024
"""Without probabilities, classes are learned from the labels and sets as they come, up to this many."""
_FLAGS = {
    "0": 0,
    "1": 1,
    "no": 0,
    "yes": 1,
    "n": 0,
    "y": 1,
    "f": 0,
    "t": 1,
    "-1": 0,
    "negative": 0,
    "positive": 1,
}
"""A binary model's labels may only say whether it was the class that has the probability."""
_MOST_ODD = 0.05
"""The share of such labels that may be something else, such as a tie."""
_OPPOSITES = {"1": "0", "true": "false", "yes": "no", "positive": "negative"}


def _plain(name: str) -> str:
    """Spell a name so that case, spaces, and 1, 1.0 and true make no difference."""
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    if name in ("true", "false"):
        return str(int(name == "true"))
    try:
        return str(int(name))
    except ValueError:
        pass
    try:
        return as_text(float(name)) or name
    except ValueError:
        return name


def is_list(label: str) -> bool:
    """Whether a label is a list in JSON's or Python's spelling, and no name in brackets such as [other]."""
    return isinstance(parsed(label), list) or (label.startswith("['") and label.endswith("']"))


class Classes(Stateful):
    """Class names in the order of the probabilities."""

    state = {"names": "names", "kind": "kind"}

    def __init__(self, names: Sequence[str], kind: str = "listed") -> None:
        """`kind` is listed, growing, or one of a lone probability's, where that is the second class's.

        The first is then named (binary), stands for all else (rest), or awaits its name from a label (open).
        """
        if len(names) > MAX_CLASSES:
            raise InputError(f"{len(names):,} classes are more than the limit of {MAX_CLASSES:,}")
        self.names, self.kind = list(names), kind
        self._exact: dict[str, int] = {}
        self._loose: dict[str, int] = {}

    @classmethod
    def binary(cls, positive: str, labels: Iterable[str]) -> "Classes":
        """Return the classes behind a lone probability. The other is named as the labels name it.

        `labels` may be a mapping to their counts.
        """
        counts = Counter(labels)
        others = {_plain(label): label.strip() for label in counts if label.strip().lower() not in NULLS}
        unnamed = others.pop(_plain(positive), None) is None
        odd = sum(count for label, count in counts.items() if _plain(label) in others.keys() - _FLAGS.keys())
        if unnamed and odd <= _MOST_ODD * counts.total():
            others = {plain: label for plain, label in others.items() if plain in _FLAGS}
        if unnamed and len(others) > 1 and not others.keys() <= _FLAGS.keys():
            named = ", ".join(map(repr, list(others.values())[:5]))
            raise InputError(
                f"the one probability is that of {positive!r}, but the labels are {named}; "
                "name its column after the class that it is the probability of"
            )
        opposites = _OPPOSITES | {second: first for first, second in _OPPOSITES.items()}
        flags = others.keys() <= _FLAGS.keys() and _plain(positive) not in _FLAGS
        if positive.casefold() in opposites and set(others) <= {
            _plain(opposites[positive.casefold()]),
            "0",
            "1",
        }:
            return cls([opposites[positive.casefold()], positive], "binary")
        if len(others) == 1 and not flags:
            return cls([*others.values(), positive], "binary")
        return cls([f"not_{positive}", positive], "rest" if others else "open")

    @property
    def most(self) -> int:
        return MAX_AUDITED_CLASSES if self.kind == "growing" else len(self.names)

    @property
    def cells(self) -> int:
        return cell_count(True, self.most)

    @property
    def learns(self) -> bool:
        """Whether a label can still add a class, or name one."""
        return self.kind in ("growing", "open")

    def restore(self, saved: dict[str, Any]) -> None:
        super().restore(saved)
        self._exact, self._loose = {}, {}

    def index(self, label: str | None, learn: bool = True) -> float:
        """Return the label's class: NaN for null, and -1 for none of them.

        Unless it may `learn`, a label that could change the classes raises `KeyError`.
        """
        if len(self._exact) != len(self.names):
            self._exact = {name: place for place, name in enumerate(self.names)}
            self._loose = {_plain(name): place for name, place in reversed(self._exact.items())}
        if label is None or label in self._exact:
            return NAN if label is None else self._exact[label]
        plain = _plain(label)
        if plain in self._loose or plain in NULLS:
            return self._loose.get(plain, NAN)
        flag = (
            self.kind not in ("listed", "growing")
            and plain in _FLAGS
            and _FLAGS.get(_plain(self.names[1]), 1)
        )
        if flag:
            return _FLAGS[plain]
        if self.learns and not learn:
            raise KeyError(label)
        if self.kind == "growing":
            if len(self.names) == MAX_AUDITED_CLASSES:
                raise InputError(
                    f"sets and labels name more than {MAX_AUDITED_CLASSES:,} classes, which is the limit"
                )
            self._exact[label.strip()] = self._loose[plain] = len(self.names)
            self.names.append(label.strip())
            return len(self.names) - 1
        if self.kind == "open":
            self.names[0], self.kind, self._exact = label.strip(), "binary", {}
            return 0
        return 0 if self.kind == "rest" else -1

    def place(self, name: str) -> int:
        """Return the class that an output names, or -1."""
        self.index(None)
        return self._exact[name] if name in self._exact else self._loose.get(_plain(name), -1)

    def of_label(self, label: str | None, learn: bool = True) -> float:
        """As `index`, where a list of one class is that class. Any other list raises `ValueError`."""
        if label and label.startswith("[") and self.place(label) < 0 and is_list(label):
            (label,) = list(names_in(label) or [])
        return self.index(label, learn)

    def bits(self, text: str | None, learn: bool = True) -> list[float]:
        """Return a served set as cells."""
        names = names_in(text)
        if names is None:
            return [NAN] * self.cells
        cells = [0] * self.cells
        for name in names:
            if (place := self.index(name, learn)) >= 0:
                cell, bit = divmod(int(place), CLASSES_PER_CELL)
                cells[cell] |= 1 << bit
        return [float(cell) for cell in cells]
