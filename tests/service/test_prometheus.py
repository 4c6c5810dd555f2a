"""From rows to a webhook, through real Prometheus and Alertmanager."""

import contextlib
import json
import re
import shutil
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import polars as pl
import pytest
import yaml

from cpmon.service import dashboard, settings
from serving import Process, free_port, install_plugins, until
from traffic import log

COMPOSE = Path(__file__).parents[2] / "examples" / "compose"
CONFIG = """
[monitors.healthy]
segment = 'x_kind'
max_error = 0.2
[monitors.silent]
[monitors.stuck]
observers = 'worrier'
"""
STEPS, ROWS = 40, 150
WORRIER = """
from cpmon.plugin import Observer, hookimpl

class Worrier(Observer):
    name, state, incident = "worrier", ("incident",), None

    @hookimpl
    def observe(self, issued):
        self.incident = self.incident or self.setup.incidents.open("data", "An input is stuck.")
        self.setup.incidents.revise(self.incident, since=1.7e9 + issued.block.row[-1])
"""
"""An observer that opens one warning, and keeps revising when it began."""


@contextlib.contextmanager
def webhook():
    """Yield its address, and the alerts that it receives, each with its status and receiver."""
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["content-length"])))
            for each in message["alerts"]:
                delivery = {"status": each["status"], "receiver": message["receiver"]}
                received.append(each["labels"] | each["annotations"] | delivery)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", received
        server.shutdown()


@contextlib.contextmanager
def program(folder, name, config, *flags):
    """Run Prometheus or Alertmanager on loopback, and yield its address."""
    address = f"127.0.0.1:{free_port()}"
    (folder / f"{name}.yml").write_text(yaml.safe_dump(config))
    line = [name, f"--config.file={name}.yml", f"--web.listen-address={address}", *flags]
    with (
        (folder / f"{name}.log").open("w") as output,
        subprocess.Popen(line, cwd=folder, stderr=output) as process,
    ):
        try:
            until(lambda: httpx.get(f"http://{address}/-/ready", trust_env=False).is_success)
            yield address
        finally:
            process.kill()


def models():
    """Return each monitor's rows. `failing` serves its own intervals; the others take cpmon's sets."""
    count = 1000 + STEPS * ROWS
    random = np.random.default_rng(0)
    x = random.normal(size=count) + 1.5 * (np.arange(count) > 2000)
    bounds = {"lower": pl.col("prediction") - 2, "upper": pl.col("prediction") + 2}
    version = pl.when(pl.int_range(count) < count - 10 * ROWS).then(pl.lit("1")).otherwise(pl.lit("2"))
    return {
        "healthy": log("classification", count).with_columns(model_version=pl.lit("1")),
        "failing": log("regression", count, change=3000).with_columns(model_version=version, **bounds),
        "stuck": log("regression", count),
        "shifted": pl.DataFrame(
            {"id": range(count), "x_a": x, "prediction": x, "label": x + random.normal(size=count)}
        ),
    }


@pytest.fixture(scope="module")
def stack(tmp_path_factory, require, command):
    require(shutil.which("prometheus") and shutil.which("prometheus-alertmanager"), "needs Prometheus")
    folder = tmp_path_factory.mktemp("stack")
    # The expressions are as exported. Without their waiting times they fire sooner, and more easily.
    rules = yaml.safe_load(command("export", "rules").stdout)
    for group in rules["groups"]:
        group["rules"] = [rule | {"for": "0s"} for rule in group["rules"] if rule["alert"] != "CpmonDown"]
    (folder / "rules.yml").write_text(yaml.safe_dump(rules))

    with contextlib.ExitStack() as running:
        install_plugins(folder, WORRIER, "Worrier")
        service = running.enter_context(Process(folder, CONFIG))
        hook, received = running.enter_context(webhook())
        routing = yaml.safe_load((COMPOSE / "alertmanager.yml").read_text())
        routing["route"] |= {"group_wait": "0s", "group_interval": "1s"}
        for receiver in routing["receivers"]:
            receiver["webhook_configs"] = [{"url": hook}]
        flags = "--storage.path=alerts", "--data.retention=8760h", "--cluster.listen-address="
        alertmanager = running.enter_context(program(folder, "prometheus-alertmanager", routing, *flags))
        scraping = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yml"],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]},
            "scrape_configs": [{"job_name": "cpmon", "static_configs": [{"targets": [service.url[7:]]}]}],
        }
        prometheus = running.enter_context(
            program(folder, "prometheus", scraping, "--storage.tsdb.path=data")
        )

        def ask(path, **given):
            answer = httpx.get(f"http://{prometheus}/api/v1/{path}", params=given, trust_env=False).json()
            assert answer["status"] == "success", answer
            return answer["data"]

        streams = models()
        for name, rows in streams.items():
            service.ok("calibrate", rows[:1000].to_dicts(), name)
        service.ok("predict", [dict.fromkeys(streams["failing"].columns)], "failing")
        until(lambda: ask("query", query="cpmon_monitors == 5")["result"])
        for step in range(STEPS):
            for name, rows in streams.items():
                part = rows.slice(1000 + step * ROWS, ROWS)
                service.ok("predict", part.drop("label").to_dicts(), name)
                service.ok("labels", part.select("id", "label").to_dicts(), name)
            time.sleep(0.3)
            if step == STEPS - 15:
                until(lambda: len(received) >= 2)
                service.kill()
                until(lambda: ask("query", query="max_over_time(up[4s]) == 0")["result"])
                service.start()
        # Every rule has then seen the last rows, and what it raised has been delivered.
        until(
            lambda: ask("query", query=f"min_over_time(cpmon_predictions_total[4s]) == {STEPS * ROWS}")[
                "result"
            ]
        )
        yield SimpleNamespace(service=service, ask=ask, received=received)


@pytest.mark.slow
def test_each_fault_is_one_notification_across_a_restart_and_a_new_version(stack):
    keys = "monitor", "alertname", "status", "receiver"
    assert sorted(tuple(each[key] for key in keys) for each in stack.received) == [
        ("failing", "CpmonCoverageLow", "firing", "pager"),
        ("stuck", "CpmonInputsSuspect", "firing", "tickets"),
    ]
    [ticket] = (each["description"] for each in stack.received if each["monitor"] == "stuck")
    assert re.fullmatch(
        r"It began at 2023-11-1.* UTC\. The monitor's page says where, and what to do\.", ticket
    )
    assert stack.service.summary("shifted")["regime"] == "covariate_shift"
    assert {rule["health"] for group in stack.ask("rules")["groups"] for rule in group["rules"]} == {"ok"}


@pytest.mark.slow
def test_every_query_of_the_dashboard_returns_numbers(stack, command):
    document = json.loads(command("export", "grafana").stdout)
    monitors = stack.ask("label/monitor/values", **{"match[]": "cpmon_target_coverage_ratio"})
    assert monitors == ["failing", "healthy", "shifted", "silent", "stuck"]
    for panel in document["panels"]:
        for target in panel["targets"]:
            query = target["expr"].replace("$monitor", "|".join(monitors)).replace("$__rate_interval", "1m")
            values = [float(series["value"][1]) for series in stack.ask("query", query=query)["result"]]
            assert values, query
            assert np.isfinite(values).all(), query


@pytest.mark.slow
def test_the_services_metrics_pass_promtool(stack):
    text = stack.service.get("/metrics").text
    done = subprocess.run(["promtool", "check", "metrics"], input=text, text=True, capture_output=True)
    assert (done.returncode, done.stderr, "_created" in text) == (0, "", False)


def test_panels_fill_the_grid_and_follow_the_variables():
    document, cells = dashboard.document(), []
    assert [variable["name"] for variable in document["templating"]["list"]] == ["datasource", "monitor"]
    for panel in document["panels"]:
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += [(x + across, y + down) for across in range(width) for down in range(height)]
        assert {target["datasource"]["uid"] for target in panel["targets"]} == {"${datasource}"}
        assert all("$monitor" in target["expr"] or "ingest" in target["expr"] for target in panel["targets"])
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) == dashboard.WIDTH - 1


def test_the_compose_examples_configurations_are_valid(require):
    require(shutil.which("promtool"), "needs promtool")
    assert "eta" in settings.read(COMPOSE / "cpmon.toml").monitors
    subprocess.run(["promtool", "check", "config", "--syntax-only", COMPOSE / "prometheus.yml"], check=True)
