"""Finds the columns by name, and from them the task."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import polars as pl

from cpmon.config import Config
from cpmon.errors import InputError
from cpmon.inputs import cells
from cpmon.inputs.classes import Classes
from cpmon.inputs.names import ROLES, plain

MAX_FEATURES = 5000
ID_SEPARATOR = "\x1f"


class Header:
    """The names of some rows' columns, matched without regard to case or surrounding spaces."""

    def __init__(self, names: Iterable[str], config: Config) -> None:
        self.names, self._config = list(names), config
        self._spellings: dict[str, list[str]] = {}
        for name in self.names:
            self._spellings.setdefault(plain(name), []).append(name)

    def find(self, name: str) -> str | None:
        """Return how the rows spell this column, if they have it."""
        spellings = self._spellings.get(plain(name), [])
        if len(spellings) <= 1:
            return spellings[0] if spellings else None
        if name in spellings and plain(name).startswith(plain(self._config.probabilities)):
            return name
        raise InputError(
            f"the columns {' and '.join(map(repr, spellings))} both match {name!r}; drop or rename one"
        )

    def role(self, role: str) -> str | None:
        """Return the column that plays one of the `ROLES`, or else the column of that name."""
        name = getattr(self._config, role) if role in ROLES else role
        return None if name is None else self.find(name)

    def ids(self, purpose: str | None = None) -> list[str]:
        """Return the columns that make up the id. They may all be absent, unless they are needed for a purpose."""
        found = [column for name in self._config.id if (column := self.find(name))]
        if len(found) < len(self._config.id) and (found or purpose):
            missing = next(name for name in self._config.id if not self.find(name))
            raise InputError(
                f"no column {missing!r} ({purpose or 'a part of the id'}); {self.listing()}. Name it with --id or id="
            )
        return found

    def known(self) -> set[str | None]:
        """Return the columns that have a role."""
        return {*map(self.role, ROLES), *map(self.find, self._config.id)}

    def require(self, role: str, purpose: str = "") -> str:
        if (found := self.role(role)) is not None:
            return found
        name = getattr(self._config, role) if role in ROLES else role
        remedy = (
            f"Name it with --{role.replace('_', '-')} or {role}="
            if role in ROLES
            else "Add it, with nulls if need be"
        )
        raise InputError(
            f"no column {name!r}{f' ({purpose})' if purpose else ''}; {self.listing()}. {remedy}"
        )

    def check_renamed(self, *roles: str) -> None:
        """Refuse rows without a column that the user has named: it must be a slip."""
        for role in roles:
            if getattr(self._config, role) not in (role, None):
                self.require(role)

    def listing(self) -> str:
        shown = ", ".join(repr(name[:60]) for name in self.names[:30])
        return f"the rows have {shown or 'no columns'}{', ...' if len(self.names) > 30 else ''}"

    def probabilities(self) -> dict[str, str]:
        """Return the probability column of each class."""
        prefix, taken = plain(self._config.probabilities), self.known()
        found = [name for name in self.names if plain(name).startswith(prefix) and name not in taken]
        return {name.strip()[len(prefix) :].strip() or name.strip(): name for name in found}

    def features(self) -> list[str]:
        """Return the features in the order of their names, so that the order of columns changes nothing."""
        taken = {self.role("label"), self.role("label_timestamp")}
        found: set[str] = set()
        for pattern in self._config.features:
            exact = self.find(pattern)
            matches = {exact} if exact else self._matching(pattern) or self._matching(f"{pattern}.*")
            if exact and exact in taken:
                raise InputError(f"{exact!r} cannot be a feature, since it is not known at the prediction")
            if not matches and pattern not in Config.model_fields["features"].default:
                raise InputError(f"no column matches the feature {pattern!r}; {self.listing()}")
            found |= matches if exact else matches - (self.known() - {self.role("by"), self.role("segment")})
        if len(found) > MAX_FEATURES:
            raise InputError(
                f"{len(found):,} features are more than the limit of {MAX_FEATURES:,}; name fewer"
            )
        return sorted((name.strip() for name in found), key=plain)

    def _matching(self, pattern: str) -> set[str]:
        return {name for name in self.names if fnmatchcase(plain(name), plain(pattern))}


def joined_id(frame: pl.DataFrame, columns: list[str], separator: str) -> pl.Series:
    """Return the id that these columns make up. It is null where any of them is."""
    if len(columns) == 1:
        return frame[columns[0]]
    parts = [cells.texts(frame[name]).str.strip_chars() for name in columns]
    return pl.select(pl.concat_str(parts, separator=separator)).to_series()


def discover(frame: pl.DataFrame, config: Config) -> tuple[Classes | None, bool]:
    """Return the classes, or None for regression, and whether there are outputs to make sets from."""
    header = Header(frame.columns, config)
    header.check_renamed("prediction")
    probabilities, prediction = header.probabilities(), header.role("prediction")
    if probabilities and prediction and config.prediction == "prediction":
        if _names_classes(frame[prediction], list(probabilities)):
            prediction = None
        else:
            raise InputError(
                f"the rows have both {prediction!r} and probabilities such as {next(iter(probabilities.values()))!r}, "
                "so the task is unclear. Drop one, or give another prefix for probabilities with --probabilities"
            )
    if prediction:
        return None, True
    if len(probabilities) == 1:
        label = header.role("label")
        labels = cells.texts(frame[label]).drop_nulls().unique().sort().head(100).to_list() if label else []
        return Classes.binary(next(iter(probabilities)), labels), True
    if probabilities:
        return Classes(list(probabilities)), True
    if header.role("set"):
        return Classes([], "growing"), False
    if header.role("lower") or header.role("upper"):
        return None, config.score is not None
    raise InputError(
        f"no model output found; {header.listing()}. Give {config.prediction!r} for regression (or name it with "
        f"--prediction or prediction=), '{config.probabilities}<class>' for each class, or the served "
        f"{config.lower!r} and {config.upper!r}, or {config.set!r}"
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
