"""The status page: all monitors, or with `?monitor=NAME` the report on one."""

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from starlette.responses import HTMLResponse

from cpmon.report import pages, series
from cpmon.service.registry import Registry

_painter = ThreadPoolExecutor(1, "cpmon-page")
"""Charts are drawn one page at a time, so that many readers cannot take the threads that /metrics needs."""


async def answer(registry: Registry, query: Mapping[str, str]) -> HTMLResponse:
    if name := query.get("monitor"):
        part = query.get("part")
        snapshot = await asyncio.to_thread(
            registry.look, name, lambda monitor: series.capture(monitor, 1, part)
        )
        page = await asyncio.wrap_future(_painter.submit(pages.view, snapshot, live=True))
    else:
        page = await asyncio.to_thread(lambda: pages.overview(registry.summaries()))
    return HTMLResponse(page, headers={"Content-Security-Policy": f"{pages.POLICY}; frame-ancestors 'none'"})
