"""Finds the columns by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property

import polars as pl

from cpmon.config import Config
from cpmon.errors import InputError
from cpmon.inputs import cells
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

    @property
    def config(self) -> Config:
        return self._config

    def find(self, name: str) -> str | None:
        """Return how the rows spell this column, if they have it."""
        spellings = self._spellings.get(plain(name), [])
        if len(spellings) <= 1:
            return spellings[0] if spellings else None
        if name in spellings and plain(name).startswith(plain(self._config.output_prefix)):
            return name
        raise InputError(
            f"the columns {' and '.join(map(repr, spellings))} both match {name!r}; drop or rename one"
        )

    def role(self, role: str) -> str | None:
        """Return the column that plays one of the `ROLES`, or else the column of that name."""
        name = getattr(self._config, role) if role in ROLES else role
        if name is None or (role == "prediction" and plain(name) == plain(self._config.output_prefix)):
            return None
        return self.find(name)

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

    @cached_property
    def prefix(self) -> str:
        """What the columns of a classifier's outputs start with."""
        named, spare = self._config.output_prefix, self._config.spare_logits
        return spare if spare and not self._starting(named) and self._starting(spare) else named

    @property
    def has_logits(self) -> bool:
        return self.prefix in (self._config.logits, self._config.spare_logits)

    def outputs(self) -> dict[str, str]:
        """Return the column of each class's probability or logit. `classes` names columns that are numbered."""
        start, classes = len(plain(self.prefix)), self._config.classes
        found = {name.strip()[start:].strip() or name.strip(): name for name in self._starting(self.prefix)}
        numbers = [str(place) for place in range(len(classes))]
        if found.keys() == set(numbers) != set(classes):
            return {name: found[number] for name, number in zip(classes, numbers, strict=True)}
        return found

    def all_outputs(self) -> str | None:
        """Return the column that holds the outputs by itself, if the prefix is a column's whole name."""
        return None if (name := self.find(self.prefix)) in self.known() else name

    def _starting(self, prefix: str) -> list[str]:
        prefix, taken = plain(prefix), self.known()
        return [name for name in self.names if plain(name).startswith(prefix) and name not in taken]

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
