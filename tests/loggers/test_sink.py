import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import cpmon
import logger_traffic as traffic
from cpmon.service.sources import sink
from serving import Process, in_thread, until

MADE = traffic.requests(40)
TABLE = traffic.table(MADE)
LABELS = [{"id": row["id"], "label": row["label"]} for row in TABLE]
SETTINGS = {
    "monitors": {"m": {"method": "split"}},
    "sources": {"eta": {"monitor": "m", "sink": True, "format": "kserve"}},
}


def post(api, event, **options):
    return api.post("/v1/sources/eta", headers=event["headers"], content=event["body"], **options)


def assert_all_counted(api):
    until(lambda: api.summary()["predictions"] == len(TABLE))
    api.ok("labels", LABELS)
    summary = api.summary()
    assert (summary["labelled"], summary["repeats"], summary["rejected"]) == (len(TABLE), 0, 0)
    assert summary["coverage"] == cpmon.replay(TABLE).summary["coverage"]


def test_events_from_five_workers_in_any_order(tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "SEGMENT_BYTES", 3000)
    events = traffic.records(traffic.kserve_v1, MADE[:20]) + traffic.records(traffic.kserve_v2, MADE[20:])
    random.Random(0).shuffle(events)
    with in_thread(tmp_path, **SETTINGS) as api, ThreadPoolExecutor(5) as workers:
        assert set(workers.map(lambda event: post(api, event).status_code, events)) == {200}
        assert_all_counted(api)
        until(lambda: len(list((tmp_path / "spool" / "eta").iterdir())) == 1)
        metrics = api.metrics()
    assert metrics["cpmon_source_records_total", "m", "eta"] == len(events)
    assert metrics["cpmon_source_waiting_records", "m", "eta"] == 0
    assert metrics["cpmon_source_up", "m", "eta"] == 1


def test_an_event_that_cannot_be_read_still_gets_200(tmp_path):
    request, response = traffic.kserve_v1(MADE[0])
    with in_thread(tmp_path, **SETTINGS) as api:
        for event in response | {"body": b'{"outputs": \xff\x00'}, request, response:
            assert post(api, event).status_code == 200
        until(lambda: api.summary()["predictions"] == len(MADE[0]["rows"]))
        assert api.metrics()["cpmon_source_dead_letters_total", "m", "eta"] == 1
        assert api.post("/v1/sources/other", content="{}").status_code == 404


def test_the_token_is_asked_for_and_never_stored(tmp_path):
    event = next(traffic.kserve_v1(MADE[0]))
    with in_thread(tmp_path, token="made-up", **SETTINGS) as api:
        assert post(api, event).status_code == 401
        assert post(api, event, auth=("kserve", "made-up")).status_code == 200
    (segment,) = (tmp_path / "spool" / "eta").iterdir()
    assert "authorization" not in segment.read_text().lower()


def test_a_full_spool_is_no_200(tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "MOST_SEGMENTS", 0)
    with in_thread(tmp_path, **SETTINGS) as api:
        assert post(api, next(traffic.kserve_v1(MADE[0]))).status_code == 503


@pytest.mark.slow
def test_what_got_200_survives_a_kill(tmp_path):
    config = 'defaults.method = "split"\nmonitors.m = {}\n'
    config += 'sources.eta = {monitor = "m", sink = true, format = "kserve"}'
    with Process(tmp_path, config) as service:
        for place, event in enumerate(traffic.records(traffic.kserve_v2, MADE)):
            assert post(service, event).status_code == 200
            if place == 20:
                until(lambda: service.metrics()["cpmon_source_records_total", "m", "eta"] == 21)
            if place in (20, 50):
                service.kill()
                service.start()
        assert_all_counted(service)
