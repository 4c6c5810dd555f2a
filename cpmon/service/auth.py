"""Who may use the service: holders of its token, or else this machine; never another site's page."""

import base64
import contextlib
import hmac
import ipaddress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.requests import Request

from cpmon.service.problems import Refusal


def is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def admit(request: Request, token: str | None) -> None:
    """Raise `Refusal` unless the request may go on."""
    headers = request.headers
    if token is not None:
        if not hmac.compare_digest(_credential(headers.get("authorization", "")), token.encode()):
            raise Refusal(HTTPStatus.UNAUTHORIZED, "send the service's token: 'Authorization: Bearer TOKEN'")
    elif not is_loopback(_hostname(headers.get("host", "localhost"))):
        # A site can point its own name at 127.0.0.1, and would then be of the same origin.
        detail = "without a token the service answers only to localhost; to use another name, set CPMON_TOKEN"
        raise Refusal(HTTPStatus.FORBIDDEN, detail)

    # Browsers set these headers, and pages cannot. A link from another site may still open a page here.
    reads = request.method in ("GET", "HEAD")
    foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    opens = reads and headers.get("sec-fetch-dest") == "document"
    origin = headers.get("origin")
    if (foreign and not opens) or (origin is not None and origin.partition("://")[2] != headers.get("host")):
        raise Refusal(HTTPStatus.FORBIDDEN, "pages of other sites may not use this service")


def _credential(header: str) -> bytes:
    """Return a bearer token, or the password of basic authentication, which is what a browser can send."""
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).partition(b":")[2]
    return value.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


def _hostname(header: str) -> str:
    with contextlib.suppress(ValueError):
        return urlsplit(f"//{header}").hostname or ""
    return ""
