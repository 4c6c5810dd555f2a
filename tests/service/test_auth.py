import pytest

from cpmon.errors import InputError
from cpmon.service import server
from cpmon.service.settings import Settings
from serving import in_thread

ROW = [{"prediction": 1}]
READS = ("/", "/metrics", "/v1/monitors", "/v1/monitors/m", "/openapi.json")
READS += ("/v1/monitors/m/incidents", "/v1/monitors/m/incidents/1")


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"},
        {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"},
        {"host": "rebound.example", "origin": "http://rebound.example"},
        {"host": "127.0.0.1.rebound.example"},
        {"host": "["},
    ],
    ids=str,
)
def test_another_sites_page_can_neither_write_nor_read(api, headers):
    api.ok("record", ROW)
    answers = [api.get(path, headers=headers) for path in READS]
    answers += [api.rows("record", ROW, **headers), api.delete("/v1/monitors/m", headers=headers)]
    assert {answer.status_code for answer in answers} == {403}
    assert api.summary()["predictions"] == 1


@pytest.mark.parametrize("media", ["text/plain", "application/x-www-form-urlencoded", "multipart/form-data"])
def test_what_a_form_can_send_is_refused(api, media):
    assert api.rows("record", ROW, content_type=media).status_code == 415


def test_no_other_origin_is_ever_allowed(api):
    headers = {"origin": "https://other.example", "access-control-request-method": "POST"}
    answer = api.options("/v1/monitors/m/record", headers=headers)
    assert not answer.is_success
    assert not [name for name in answer.headers if name.startswith("access-control")]


def test_a_link_opens_the_page_and_every_name_of_loopback_works(api):
    assert api.get("/", headers={"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}).is_success
    assert all(api.get("/", headers={"host": host}).is_success for host in ("localhost:1", "[::1]:1"))


def test_a_token_guards_all_but_health(tmp_path):
    with in_thread(tmp_path, token="sesame") as api:
        assert api.rows("record", ROW, authorization="Bearer sesame", host="cpmon.example").is_success
        for wrong in "", "Bearer", "Bearer sesam", "sesame", "Basic !", b"Bearer s\xe9same":
            answers = [api.get(path, headers={"authorization": wrong}) for path in READS]
            answers += [api.rows("record", ROW, authorization=wrong)]
            assert {answer.status_code for answer in answers} == {401}
        assert api.get("/healthz").is_success
        # A browser asks for a password, and then sends it with other sites' requests too.
        assert api.get("/", auth=("anyone", "sesame")).is_success
        foreign = {"origin": "https://other.example"}
        assert api.delete("/v1/monitors/m", auth=("", "sesame"), headers=foreign).status_code == 403


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "cpmon.example"])
def test_any_other_address_needs_a_token(tmp_path, monkeypatch, host):
    monkeypatch.setattr(server, "_bind", lambda *_: pytest.fail("it went on to listen"))
    with pytest.raises(InputError, match="CPMON_TOKEN"):
        server.serve(Settings(), tmp_path, host, 0, None, ())
