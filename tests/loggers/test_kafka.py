"""The Kafka source, against the mock broker that librdkafka runs on loopback."""

import json
import socket

import cpmon
import logger_traffic as traffic
from serving import until


def test_mlserver_topics_and_a_topic_of_labels_across_restarts(broker, follow):
    made = traffic.requests(60)
    table, messages = traffic.table(made), traffic.records(traffic.mlserver, made)
    labels = [
        {"topic": "truth", "value": json.dumps({"id": row["id"], "label": row["label"]})} for row in table
    ]
    # The first stop falls between a request and its response.
    broker.send([*messages[:41], *labels[:10]])
    app = follow(
        app={"topics": ["mlserver-input", "mlserver-output"], "kafka": broker.settings, "format": "mlserver"},
        truth={"topics": "truth", "kafka": broker.settings, "holds": "labels"},
    )
    until(lambda: app.read()["labelled"] == 10 and app.runners["app"].records == 41)
    assert (app.counts(), app.runners["app"].waiting_records) == (len(traffic.table(made[:20])), 1)

    app.restart()
    junk = [{"topic": "mlserver-output", "value": value} for value in (b"\xff\x00", None)]
    broker.send([*junk, *messages[41:], *labels[10:]])
    until(lambda: app.read()["labelled"] == len(table) and app.runners["app"].dead_letters)
    assert app.counts() == len(table)
    assert app.read()["coverage"] == cpmon.replay(table).summary["coverage"]
    assert (app.runners["app"].records, app.runners["app"].incomplete) == (len(messages) - 41 + 1, 0)
    (dead_letter,) = app.dead_letters("app")
    assert dead_letter["where"].startswith("mlserver-output/")


def test_a_logger_whose_lines_are_shipped_to_a_topic(broker, follow, monkeypatch):
    monkeypatch.setenv("BROKERS", broker.settings["bootstrap.servers"])
    made = traffic.requests(5)
    broker.send(
        {"topic": "t", "value": json.dumps(each)} for each in traffic.records(traffic.sagemaker, made)
    )
    app = follow(app={"topics": "t", "kafka": {"bootstrap.servers": "${BROKERS}"}, "format": "sagemaker"})
    until(lambda: app.counts() == len(traffic.table(made)))


def test_a_broker_that_is_away_marks_the_source_as_down(broker, follow, monkeypatch, caplog):
    monkeypatch.setattr("cpmon.service.sources.kafka.PATIENCE", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        app = follow(
            app={"topics": "t", "kafka": {"bootstrap.servers": f"127.0.0.1:{closed.getsockname()[1]}"}}
        )
        assert (app.counts(), app.runners["app"].up) == (0, False)
    assert "Kafka does not answer" in caplog.text
