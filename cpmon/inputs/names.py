"""The names by which a monitor's settings refer to columns."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from cpmon.config import Config

ROLES = (
    *("prediction", "lower", "upper", "set", "label", "timestamp", "label_timestamp"),
    *("label_probability", "model_version", "by", "segment"),
)
"""The columns that a setting of the same name can name, beside the id."""


def plain(name: str) -> str:
    return name.strip().casefold()


class Names:
    """Tells what a column is to a monitor, from its name alone."""

    def __init__(self, config: Config) -> None:
        self.prefix = plain(config.output_prefix)
        self._prefixes = (self.prefix, *filter(None, [config.spare_logits]))
        self.patterns = [plain(pattern) for pattern in config.features]
        self._roles: dict[str, set[str]] = {}
        for role in ("id", *ROLES):
            given = getattr(config, role) or ()
            self._roles[role] = set(map(plain, [given] if isinstance(given, str) else given))
        self.named = self.of(*self._roles)
        """The columns that play a role."""
        self.outputs = self.of("prediction", "lower", "upper", "set")
        self.times = self.of("timestamp", "label_timestamp")
        self.keys = self.of("id", "set", "model_version", "by", "segment")
        """The columns that hold names, however much these look like numbers."""

    def of(self, *roles: str) -> set[str]:
        return {name for role in roles for name in self._roles[role]}

    def has_outputs(self, columns: Iterable[str]) -> bool:
        return any(name in self.outputs or name.startswith(self._prefixes) for name in map(plain, columns))

    def is_feature(self, name: str) -> bool:
        return any(fnmatchcase(plain(name), pattern) or plain(name) == pattern for pattern in self.patterns)

    def is_known(self, name: str) -> bool:
        return plain(name) in self.named or plain(name).startswith(self._prefixes) or self.is_feature(name)

    def reaches_into(self, name: str) -> bool:
        """Whether a setting names a part of this column, as `interval.0` does of `interval`."""
        return any(each.startswith(plain(name) + ".") for each in (*self.named, *self.patterns, self.prefix))
