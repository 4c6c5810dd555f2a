"""Numbers for the values of a column, in the order in which they first came."""

from cpmon.engine.state import Stateful

LONGEST_NAME = 200


class Vocabulary(Stateful):
    """Codes count from 1. A name is cut at 200 characters, and spaces around it do not count."""

    state = {"names": "names"}

    def __init__(self) -> None:
        self.names: list[str] = []
        self._codes: dict[str, int] = {}

    def code(self, name: str, most: int, learn: bool = True) -> int:
        """Return the name's code, or 0 if it is new and there are `most` already.

        Unless it may `learn`, a name that would be added raises `KeyError`.
        """
        if len(self._codes) != len(self.names):
            self._codes = {known: code for code, known in enumerate(self.names, 1)}
        name = name.strip()[:LONGEST_NAME]
        if name not in self._codes and len(self.names) < most:
            if not learn:
                raise KeyError(name)
            self.names.append(name)
            self._codes[name] = len(self.names)
        return self._codes.get(name, 0)

    def truncate(self, count: int) -> None:
        for name in self.names[count:]:
            self._codes.pop(name, None)
        del self.names[count:]

    def name(self, code: int) -> str | None:
        return self.names[code - 1] if code else None
