"""The pages in headless Chromium. Set CPMON_SCREENSHOTS to a folder to get a picture of each."""

import base64
import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import httpx
import polars as pl
import pytest
from websockets.sync.client import connect

import cpmon
from cpmon import report, simulator
from scripted import START, replayed
from serving import in_thread, until
from traffic import log

pytestmark = pytest.mark.slow

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--hide-scrollbars"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
    "--remote-debugging-port=0",
]
WIDTHS = {"desk": 1000, "phone": 360}
LAYOUT = """(() => {
  const all = [...document.querySelectorAll("svg text")];
  const labels = all.filter(each => each.getBoundingClientRect().width);
  const cut = each => {
    const box = each.getBoundingClientRect(), frame = each.ownerSVGElement.getBoundingClientRect();
    return box.left < frame.left - 1 || box.right > frame.right + 1 || box.bottom > frame.bottom + 1;
  };
  return {
    width: document.documentElement.scrollWidth,
    text: document.body.innerText,
    tiny: labels.filter(each => each.getBoundingClientRect().height < 10).map(each => each.textContent),
    cut: labels.filter(cut).map(each => each.textContent),
  };
})()"""


class Browser:
    """One tab, driven over the DevTools protocol."""

    def __init__(self, socket):
        self._socket, self._ids, self._events = socket, itertools.count(), []
        for domain in "Page", "Network", "Log", "Runtime":
            self._call(f"{domain}.enable")

    def visit(self, url, width, name=None):
        """Return the page's layout and text, what it asked for, and what it wrote to the console."""
        self._call(
            "Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=False
        )
        self._events.clear()
        self._call("Page.navigate", url=url)
        while not self._heard("Page.loadEventFired"):
            self._events.append(json.loads(self._socket.recv(60)))
        seen = self._call("Runtime.evaluate", expression=LAYOUT, returnByValue=True)["result"]["value"]
        picture = self._call("Page.captureScreenshot", captureBeyondViewport=True)["data"]
        if name and (folder := os.environ.get("CPMON_SCREENSHOTS")):
            Path(folder, f"{name}.png").write_bytes(base64.b64decode(picture))
        return seen | {
            "requests": {each["request"]["url"] for each in self._heard("Network.requestWillBeSent")},
            "console": self._heard("Log.entryAdded", "Runtime.consoleAPICalled", "Runtime.exceptionThrown"),
        }

    def _heard(self, *methods):
        return [event["params"] for event in self._events if event.get("method") in methods]

    def _call(self, method, **params):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(60))).get("id") != number:
            self._events.append(message)
        return message["result"]


@pytest.fixture(scope="module")
def browser(require, tmp_path_factory):
    require(shutil.which("chromium"), "needs chromium")
    profile = tmp_path_factory.mktemp("chromium")
    line = [
        "chromium",
        *FLAGS,
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={profile}",
        "about:blank",
    ]
    with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
        try:
            address = profile / "DevToolsActivePort"
            port = until(lambda: address.exists() and address.read_text().split()[:-1])[0]
            tab = httpx.put(f"http://127.0.0.1:{port}/json/new", trust_env=False).json()
            with connect(tab["webSocketDebuggerUrl"], max_size=None, proxy=None) as socket:
                yield Browser(socket)
        finally:
            process.terminate()


def check(browser, url, name, words):
    for screen, width in WIDTHS.items():
        seen = browser.visit(url, width, f"{name}-{screen}")
        assert words in seen.pop("text")
        assert seen == {"requests": {url}, "console": [], "width": width, "tiny": [], "cut": []}


def versions():
    frame = log("regression", 7000, change=5500)
    row = pl.int_range(7000)
    frame = frame.with_columns(
        model_version=pl.when(row < 4000).then(pl.lit("v1")).otherwise(pl.lit("v2")),
        lower=pl.col("prediction") - 2,
        upper=pl.col("prediction") + 2,
    )
    return cpmon.replay(frame, alpha=[0.1, 0.02], segment="x_kind")


def incidents():
    where = [{"column": "x_" + "long" * 30, "values": ["value" * 30]}]
    script = {"kind": "coverage", "closed": True}, {"kind": "estimate", "since": START + 1e6, "where": where}
    example = {"id": "order-" * 6, "time": "2023-11-27T10:00:00+00:00", "output": 3.5, "set": [1.25, None]}
    script[1]["examples"] = [example | {"label": 0.5, "columns": {where[0]["column"]: "value" * 30}}] * 3
    return replayed(*script, detect=True)


SOURCES = {
    "incidents": (incidents, "Since 26 Nov 2023"),
    "regression": (lambda: cpmon.replay(simulator.deliveries(), warmup=2000), "Coverage has been failing"),
    "classification": (lambda: cpmon.replay(log("classification", 4000)), "Coverage holds"),
    "versions": (versions, "version v2, target 90%"),
    "empty": (cpmon.Monitor, "No predictions have come yet"),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_report_loads_nothing_logs_nothing_and_fits_the_screen(browser, tmp_path, name):
    make, words = SOURCES[name]
    report.write(make(), tmp_path / "report.html")
    check(browser, (tmp_path / "report.html").as_uri(), name, words)


def test_users_text_shows_as_it_is(browser, tmp_path, odd_replay, odd_name):
    report.write(odd_replay, tmp_path / "report.html")
    check(browser, (tmp_path / "report.html").as_uri(), "names", odd_name)


def test_so_does_the_status_page(browser, tmp_path, odd_name):
    with in_thread(tmp_path, monitors={"churn": {}}) as api:
        for name, change in {"eta": 2000, "demand": None, odd_name: None}.items():
            rows = log("regression", 3000, change=change).to_dicts()
            api.ok("calibrate", rows[:1000], name)
            api.ok("record", rows[1000:], name)
        check(browser, f"{api.url}/", "status", odd_name)
        check(browser, f"{api.url}/?monitor=eta", "status-eta", "Likely cause")
        check(browser, f"{api.url}/?monitor=churn", "status-empty", "No predictions have come yet")


def test_these_checks_can_fail(browser, tmp_path):
    page = '<img src="gone.png"><svg width="900"><text x="890" y="9" font-size="4">far too far</text></svg>'
    (tmp_path / "bad.html").write_text(page)
    seen = browser.visit((tmp_path / "bad.html").as_uri(), 360)
    assert (tmp_path / "gone.png").as_uri() in seen["requests"]
    assert seen["console"]
    assert seen["width"] > 900
    assert seen["tiny"] == seen["cut"] == ["far too far"]
