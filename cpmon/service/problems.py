"""Why the service refuses something."""

from http import HTTPStatus

from cpmon.errors import CpmonError


class Refusal(CpmonError):
    """A request was turned down, and changed nothing."""

    def __init__(self, status: HTTPStatus, detail: str) -> None:
        super().__init__(detail)
        self.status = status


class Unavailable(Refusal):
    """A write cannot be taken now. The same one may succeed later."""

    def __init__(self, detail: str) -> None:
        super().__init__(HTTPStatus.SERVICE_UNAVAILABLE, detail)


class StateError(CpmonError):
    """The state folder is in use, damaged, from a newer version, or at odds with the configuration."""
