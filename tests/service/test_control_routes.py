"""The controls as routes and in the client, and incidents that outlast a crash."""

import pytest

from cpmon.client import Client, ServiceError
from cpmon.errors import InputError
from cpmon.monitor import runtime_of
from cpmon.service import batches, settings
from cpmon.service.problems import Unavailable
from cpmon.service.registry import Registry
from cpmon.service.settings import Settings
from serving import CALIBRATION, crash, in_thread, send

SPLIT = Settings(defaults={"method": "split"})


def labelled(count, label, version):
    return [
        {"id": f"{version} {i}", "prediction": 0, "label": label, "model_version": version}
        for i in range(count)
    ]


def upper(registry, version):
    return send(registry, "predict", [{"prediction": 0, "model_version": version}])["rows"][0]["upper"]


def retired(registry):
    flow = registry.look("m", runtime_of).flow
    return [flow.names(number)[1] for number in flow.router.retired]


def odd(registry):
    return [
        (x["id"], x["raised"], x["closed"]) for x in registry.summary("m")["incidents"] if x["what"] == "Odd."
    ]


@pytest.mark.parametrize("stop", [crash, Registry.close])
def test_controls_and_pieces_survive_a_restart(tmp_path, stop):
    registry = Registry(tmp_path, SPLIT)
    send(registry, "calibrate", CALIBRATION)
    send(registry, "predict", labelled(150, 5, "v1") + labelled(150, 7, "v2"))
    assert send(registry, "retire", {"version": "v2"}) == {}
    assert send(registry, "recalibrate", {})["calibrated"] == [
        {"group": None, "model_version": "v1", "rows": 150}
    ]
    send(registry, "calibrate", labelled(50, 40, None), piece="1/2")
    stop(registry)
    with Registry(tmp_path, SPLIT) as registry:
        assert (retired(registry), upper(registry, "v1")) == (["v2"], 5)
        send(registry, "calibrate", CALIBRATION[:1], piece="2/2")
        assert upper(registry, "v1") == 40


@pytest.mark.filterwarnings("ignore::cpmon.CalibrationWarning")
def test_the_client_sends_controls_after_what_it_has_logged(api):
    with Client(api.url, "m") as client:
        client.calibrate(CALIBRATION[:10], piece=(1, 2))
        client.calibrate(CALIBRATION[10:], piece=(2, 2))
        client.record(labelled(60, 5, "v1") + labelled(5, 7, 2))
        client.retire(2)
        assert client.recalibrate()["too_few"] == [
            {"group": None, "model_version": "v1", "rows": 60, "needed": 100}
        ]
        assert upper(api.registry, "v1") == 18
        assert client.recalibrate(last=50)["too_few"] == []
        assert (retired(api.registry), upper(api.registry, "v1")) == (["2"], 5)
        with pytest.raises(ServiceError, match=r"422.*no version 'v3'"):
            client.retire("v3")


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("other/retire", b'{"version": "v1"}', 404, "no monitor"),
        ("other/recalibrate", b"", 404, "no monitor"),
        ("m/recalibrate", b"", 200, "calibrated"),
        ("m/retire", b"", 422, "version"),
        ("m/retire", b'["v1"]', 422, "must be an object"),
        ("m/retire", b'{"version": ["v1"]}', 422, "version"),
        ("m/retire", b"{", 400, "not JSON"),
        ("m/recalibrate", b'{"last": -1}', 422, "last must be"),
        ("m/recalibrate", b'{"last": 1000000000000000000000000000000}', 200, "calibrated"),
        ("m/recalibrate", b'{"rows": 5}', 422, "the known ones are last"),
        ("m/calibrate?piece=x", b"[]", 422, "?piece=2/3"),
        ("m/record?piece=1/2", b"[]", 422, "only calibrate"),
        ("m/calibrate?piece=2/2", b'[{"prediction": 0, "label": 1}]', 422, "a first piece is due"),
    ],
)
def test_a_request_for_a_control_gets_a_clear_answer(api, route, body, status, words):
    api.ok("calibrate", CALIBRATION)
    api.ok("record", labelled(100, 5, "v1"))
    answer = api.post(f"/v1/monitors/{route}", content=body)
    assert (answer.status_code, words in answer.text) == (status, True), answer.text


def test_controls_need_the_token_and_are_in_the_document(tmp_path):
    with in_thread(tmp_path, token="a-token-for-this-test") as api:
        assert [api.rows(kind, {}).status_code for kind in ("retire", "recalibrate")] == [401, 401]
        paths = api.get("/openapi.json", headers={"authorization": "Bearer a-token-for-this-test"}).json()[
            "paths"
        ]
    assert {"/v1/monitors/{name}/retire", "/v1/monitors/{name}/recalibrate"} <= paths.keys()


def test_served_is_a_key_that_may_change_at_a_restart(tmp_path):
    (path := tmp_path / "cpmon.toml").write_text('[monitors.m]\nserved = "mine"')
    with pytest.raises(InputError, match=r"\[monitors.m\]: served is 'mine', but must be 'auto'"):
        settings.read(path)
    for served in "auto", "baseline":
        with Registry(tmp_path / "state", Settings(monitors={"m": {"served": served}})) as registry:
            send(registry, "calibrate", CALIBRATION)
            assert registry.look("m", lambda monitor: monitor.config.served) == served


@pytest.mark.usefixtures("reviewer")
def test_incidents_that_summaries_opened_and_closed_outlast_crashes(tmp_path):
    seen = []
    for step in range(5):
        registry = Registry(tmp_path, SPLIT)
        assert step == 0 or odd(registry) == seen
        send(registry, "record", [{"id": step, "prediction": 0}])
        seen = odd(registry)
        crash(registry)
    assert [closed is None for _, _, closed in seen] == [False, False, True]


@pytest.mark.usefixtures("reviewer")
def test_a_summary_goes_by_the_present_and_is_journalled_only_if_it_changes_an_incident(
    tmp_path, monkeypatch
):
    def at(clock):
        monkeypatch.setattr(batches, "now", lambda: clock)
        return odd(registry)

    def journal():
        return [each.kind for each in registry.store.journal(registry.store.monitors()["m"])]

    def full(*_):
        raise Unavailable("the disk is full")

    registry = Registry(tmp_path, SPLIT)
    send(registry, "calibrate", CALIBRATION)
    assert (at(4e9), journal()) == ([], ["calibrate"])
    with monkeypatch.context() as patch:
        patch.setattr(registry.store, "commit", full)
        assert len(at(5e9)) == 1
    seen = at(5e9 + 10)
    assert (at(5e9 + 20), journal()) == (seen, ["calibrate", "review"])
    crash(registry)
    with Registry(tmp_path, SPLIT) as registry:
        assert [each[0] for each in at(5e9 + 30)] == [seen[0][0]]
