"""Runs the recipes of docs/loggers.md on traffic in each logger's format."""

import json
import re
import shlex
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

import logger_traffic as traffic
from cpmon.cli import app
from cpmon.service import settings
from serving import in_thread, until

MANUAL = (Path(__file__).parents[2] / "docs" / "loggers.md").read_text("utf-8")
COMMANDS = re.findall(r"^cpmon (replay .*)", MANUAL, re.MULTILINE)
COMMON, *SOURCES = re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
MADE = traffic.requests(60)
TABLE = pl.DataFrame(traffic.table(MADE))
HITS = TABLE["label"].is_between(TABLE["lower"], TABLE["upper"])
PLACES = {
    "kserve-events/1.json": traffic.kserve_stored,
    "mlserver-messages.jsonl": traffic.mlserver,
    "capture/eta/AllTraffic/2026/03/01/00/a.jsonl": traffic.sagemaker,
    "ground-truth/2026/03/01/01/a.jsonl": traffic.ground_truth,
    "monitoring/eta/data/data.1.log": traffic.bentoml,
    "inference-table/part-0.json": traffic.databricks,
    "vertex-log.jsonl": traffic.vertex,
    "azure-collector/a.jsonl": traffic.azureml,
}


@pytest.fixture(autouse=True)
def _logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.select("id", "label").write_csv("labels.csv")
    for place, writer in PLACES.items():
        Path(place).parent.mkdir(parents=True, exist_ok=True)
        traffic.write(Path(place), traffic.records(writer, MADE))


def format_in(recipe):
    return re.search(r"format\W+(\w+)", recipe)[1]


@pytest.mark.parametrize("command", COMMANDS, ids=format_in)
def test_a_replay(command):
    done = CliRunner().invoke(app, [*shlex.split(command), "--json"], catch_exceptions=False)
    summary = json.loads(done.stdout)
    assert (summary["labelled"] + summary["warmup"], summary["rejected"]) == (len(TABLE), 0)
    assert summary["methods"]["logged"]["coverage"] == pytest.approx(HITS[summary["warmup"] :].mean())


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES, ids=format_in)
def test_a_source(source, request, monkeypatch):
    if "topics" in source:
        broker = request.getfixturevalue("broker")
        monkeypatch.setenv("KAFKA_BROKERS", broker.settings["bootstrap.servers"])
        broker.send(traffic.records(traffic.mlserver, MADE))
    Path("cpmon.toml").write_text(COMMON + source)
    with in_thread(Path("state"), **dict(settings.read(Path("cpmon.toml")))) as api:
        for event in traffic.records(traffic.kserve_v1, MADE) if "sink" in source else ():
            api.post("/v1/sources/eta", headers=event["headers"], content=event["body"]).raise_for_status()
        until(lambda: api.summary("eta")["labelled"] == len(TABLE))
        metrics = api.metrics()
    assert metrics["cpmon_misses_total", "logged", "eta"] == (~HITS).sum()
    assert all(f"`{key[0]}`" in MANUAL for key in metrics if key[0].startswith("cpmon_source"))


def test_the_python_examples():
    names = {}
    for block in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        exec(block, names)
    names["logger"].handlers.clear()
    record = {"trace": "t", "at": 0, "status": 200, "payload": "[[1]]", "upstream_reply": '{"point": 2}'}
    assert names["Gateway"](None).read(record)[:3] == ("t", [[1]], [{"point": 2}])
