"""The HTTP routes. `openapi` describes them."""

import asyncio
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from typing import Any, get_args

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic_core import to_json
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from cpmon.errors import CpmonError, InputError
from cpmon.plugin.observers import LISTED
from cpmon.report import pages, series
from cpmon.service import auth, openapi
from cpmon.service.batches import MAX_KEY, PIECE, Batch, Control, Kind
from cpmon.service.problems import Refusal
from cpmon.service.registry import Registry
from cpmon.service.sources.runner import Sources
from cpmon.service.store import log
from cpmon.service.telemetry import Telemetry

Handler = Callable[[Request], Awaitable[Response]]

BODY_SECONDS = 60
"""How long a body may take to arrive."""
_EVERY_ANSWER = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_BY_STATUS = {
    HTTPStatus.UNAUTHORIZED: [("WWW-Authenticate", f'{way} realm="cpmon"') for way in ("Bearer", "Basic")],
    HTTPStatus.SERVICE_UNAVAILABLE: [("Retry-After", "1")],
}
_painter = ThreadPoolExecutor(1, "cpmon-page")
"""Charts are drawn one page at a time, so that many readers cannot take the threads that /metrics needs."""


class Routes:
    """Whatever can take long runs on another thread, so that the event loop stays free for the rest."""

    def __init__(self, registry: Registry, token: str | None, sources: Sources) -> None:
        self._registry, self._token, self._sources = registry, token, sources
        self._telemetry = Telemetry(registry, get_args(Kind), sources)

    def application(self) -> Starlette:
        monitor = "/v1/monitors/{name}"
        routes = [
            *(
                self._route(f"{monitor}/{kind}", kind, partial(self._ingest, kind), "POST")
                for kind in (*get_args(Kind), *get_args(Control))
            ),
            self._route("/v1/sources/{name}", "sink", self._sink, "POST"),
            self._route(monitor, "monitor", self._monitor, "GET", "DELETE"),
            self._route(f"{monitor}/incidents", "incidents", self._incidents, "GET"),
            self._route(f"{monitor}/incidents/{{id}}", "incident", self._incident, "GET"),
            self._route("/v1/monitors", "monitors", self._monitors, "GET"),
            self._route("/metrics", "metrics", self._metrics, "GET"),
            self._route("/openapi.json", "openapi", self._openapi, "GET"),
            self._route("/", "page", self._page, "GET"),
            Route("/healthz", _health),
        ]
        application = Starlette(routes=routes, exception_handlers={HTTPException: _no_route})
        application.router.redirect_slashes = False
        return application

    def _route(self, path: str, name: str, handler: Handler, *methods: str) -> Route:
        """Check a request before its handler, and turn its errors into problem documents."""

        async def endpoint(request: Request) -> Response:
            start = time.perf_counter()
            try:
                auth.admit(request, self._token)
                response = await handler(request)
            except Refusal as error:
                response = problem(error.status, str(error))
            except InputError as error:
                response = problem(HTTPStatus.UNPROCESSABLE_ENTITY, str(error))
            except CpmonError as error:
                response = problem(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
            except Exception:
                log.exception("A request to the route %s failed.", name)
                response = problem(HTTPStatus.INTERNAL_SERVER_ERROR, "cpmon failed; its log has the cause")
            response.headers.update(_EVERY_ANSWER)
            self._telemetry.count(name, response.status_code, time.perf_counter() - start)
            return response

        return Route(path, endpoint, methods=list(methods))

    async def _ingest(self, kind: Kind | Control, request: Request) -> Response:
        media = request.headers.get("content-type", "application/json").partition(";")[0].strip().lower()
        if media != "application/json" or request.headers.get("content-encoding", "identity") != "identity":
            detail = "send uncompressed JSON, with the header 'Content-Type: application/json'"
            raise Refusal(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, detail)
        key = request.headers.get("idempotency-key") or None
        if key and len(key) > MAX_KEY:
            raise Refusal(HTTPStatus.BAD_REQUEST, f"an Idempotency-Key has at most {MAX_KEY} characters")
        piece = request.query_params.get("piece")
        if piece is not None and not (kind == "calibrate" and re.fullmatch(PIECE, piece)):
            detail = "only calibrate takes a piece: its number and how many there are, as in ?piece=2/3"
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, detail)
        body = await read_body(request, self._registry.settings.limits.body_bytes)
        batch = Batch(kind, body, key, piece=piece or "")
        reply = await asyncio.wrap_future(self._registry.submit(request.path_params["name"], batch))
        return Response(reply, media_type="application/json")

    async def _sink(self, request: Request) -> Response:
        spool = self._sources.spool(request.path_params["name"])
        body = await read_body(request, self._registry.settings.limits.body_bytes)
        await asyncio.to_thread(spool.append, request.headers, body)
        return _json({})

    async def _monitor(self, request: Request) -> Response:
        name = request.path_params["name"]
        if request.method == "DELETE":
            await asyncio.to_thread(self._registry.delete, name)
            return Response(status_code=HTTPStatus.NO_CONTENT)
        return await asyncio.to_thread(lambda: _json(self._registry.summary(name)))

    async def _incidents(self, request: Request) -> Response:
        state = request.query_params.get("state")
        if state not in (None, *openapi.STATES):
            raise Refusal(HTTPStatus.UNPROCESSABLE_ENTITY, "state is open or closed; leave it out for both")
        found = [x for x in await self._listed(request) if state in (None, openapi.STATES[bool(x["closed"])])]
        return await asyncio.to_thread(_json, {"incidents": found})

    async def _incident(self, request: Request) -> Response:
        for incident in await self._listed(request):
            if str(incident["id"]) == request.path_params["id"]:
                return _json(incident)
        detail = f"the monitor has no such incident among its latest {LISTED:,}; /incidents lists them"
        raise Refusal(HTTPStatus.NOT_FOUND, detail)

    async def _listed(self, request: Request) -> list[dict[str, Any]]:
        summary = await asyncio.to_thread(self._registry.summary, request.path_params["name"])
        return list(summary["incidents"])

    async def _monitors(self, _: Request) -> Response:
        summaries = await asyncio.to_thread(self._registry.summaries)
        return _json({"monitors": [{key: each[key] for key in ("name", "verdict")} for each in summaries]})

    async def _metrics(self, _: Request) -> Response:
        return Response(await asyncio.to_thread(self._telemetry.render), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _openapi(self, _: Request) -> Response:
        return _json(openapi.document())

    async def _page(self, request: Request) -> Response:
        """The status page: all monitors, or with `?monitor=NAME` the report on one."""
        if name := request.query_params.get("monitor"):
            part = request.query_params.get("part")
            snapshot = await asyncio.to_thread(
                self._registry.look, name, lambda monitor: series.capture(monitor, 1, part)
            )
            page = await asyncio.wrap_future(_painter.submit(pages.view, snapshot, live=True))
        else:
            page = await asyncio.to_thread(lambda: pages.overview(self._registry.summaries()))
        return HTMLResponse(
            page, headers={"Content-Security-Policy": f"{pages.POLICY}; frame-ancestors 'none'"}
        )


async def read_body(request: Request, most: int) -> bytes:
    """Return a request's body, and refuse one of more than `most` bytes as soon as that shows."""
    chunks, size = [], 0
    try:
        if int(request.headers.get("content-length", 0)) <= most:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    chunks.append(chunk)
                    if (size := size + len(chunk)) > most:
                        break
                else:
                    return b"".join(chunks)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, f"the body did not arrive in {BODY_SECONDS} s") from None
    detail = f"the body has more than {most:,} bytes; send smaller batches, or raise limits.body_bytes"
    raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, detail)


def problem(status: HTTPStatus, detail: str, headers: Mapping[str, str] | None = None) -> Response:
    """Return an RFC 9457 problem document."""
    document = {"type": "about:blank", "title": status.phrase, "status": status.value, "detail": detail}
    response = Response(to_json(document), status.value, headers, "application/problem+json")
    for header in _BY_STATUS.get(status, ()):
        response.headers.append(*header)
    return response


def _json(value: Any) -> Response:
    return Response(to_json(value, inf_nan_mode="strings"), media_type="application/json")


async def _health(_: Request) -> Response:
    return PlainTextResponse("ok\n")


async def _no_route(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    detail = "there is no such route; /openapi.json lists them. A monitor's name has no slash"
    if error.headers:
        detail = f"this route takes {error.headers['Allow']}"
    return problem(HTTPStatus(error.status_code), detail, error.headers)
