"""The status page."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from starlette.responses import HTMLResponse

from cpmon import story

POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"
_WORST_FIRST = ("failing", "unknown", "ok")
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>cpmon</title>
<style>body {{ font: 1rem/1.5 system-ui; max-width: 50rem; margin: auto; padding: 1rem }}</style>
<h1>cpmon</h1>
{monitors}
</html>"""


def render(summaries: Iterable[Mapping[str, Any]]) -> HTMLResponse:
    sections = [
        f"<h2>{escape(summary['name'])}: {summary['verdict']}</h2>"
        + "".join(f"<p>{escape(line)}</p>" for line in (story.headline(summary), *summary["notes"]))
        for summary in sorted(summaries, key=lambda summary: _WORST_FIRST.index(summary["verdict"]))
    ]
    page = _PAGE.format(monitors="\n".join(sections) or "<p>No monitors yet.</p>")
    return HTMLResponse(page, headers={"Content-Security-Policy": POLICY})
