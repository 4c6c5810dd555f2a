"""Incidents on the terminal and the pages."""

import re

import pytest

from cpmon import report
from cpmon.cli import terminal
from cpmon.report import incidents, pages
from cpmon.report.series import capture
from scripted import START, replayed

DAY = 86400
SCRIPT = (
    {"kind": "coverage", "since": START, "what": "It missed.", "advice": "Too late.", "closed": True},
    {
        "kind": "data",
        "since_row": 1200,
        "where": [{"column": "x_age"}],
        "what": "Stuck.",
        "advice": "Unstick.",
    },
    {
        "kind": "slice",
        "since": START + 10 * DAY,
        "where": [{"column": "shop", "values": [*"abcdefg"]}, {"column": "km", "above": 0, "up_to": 2.5}],
        "what": "Short trips miss.",
        "advice": "Roll back.",
    },
)


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")

    def show(result):
        terminal.show(result, as_json=False)
        return capsys.readouterr().out

    return show


def test_open_incidents_come_first_and_say_when_where_what_and_what_to_do(shown, parse):
    result = replayed(*SCRIPT)
    where = "shop is a, b, c, d, e or 2 more, and km is above 0 and up to 2.5"
    in_order = "slice", "ince 24 Nov 2023 22:13 UTC", where, "data", "ince row 1,200", "x_age"
    closed = "Stuck.", "Unstick.", "coverage", "ince 14 Nov 2023 22:13 UTC, closed ", "all traffic"
    for text in " ".join(shown(result).split()), parse(report.html(result)).text:
        assert re.search(
            ".*".join(map(re.escape, ("Short trips miss.", "Roll back.", *in_order, *closed))), text
        )
        assert "Too late." not in text
    assert shown(result).count("Roll back.") == 1
    overview = parse(pages.overview([result.summary])).text
    assert re.search(".*".join(map(re.escape, in_order)), overview)
    assert "14 Nov" not in overview.partition("predictions")[0]


def test_without_times_an_incident_is_open_or_closed():
    result = replayed({"kind": "data", "closed": True}, {"kind": "blind"}, dated=False)
    assert [each.when for each in incidents.entries(result.summary)] == ["open", "closed"]


def test_at_risk_and_the_end_of_the_evidence_are_told(shown, parse):
    result = replayed({"kind": "degraded"})
    result.summary["verified_until"] = "2024-03-05T06:00:00+00:00"
    overview = parse(pages.overview([result.summary])).text
    for text in " ".join(shown(result).split()), parse(report.html(result)).text, overview:
        assert "at risk model" in text.lower()
        assert "verified until 5 mar 2024 06:00 utc" in text.lower()
    assert "0 of 1 failing, 1 at risk" in overview


def test_users_text_stays_text(shown, parse, odd_name):
    odd = f"{odd_name}[red]\x1b[2J\u202e"
    words = {"where": [{"column": odd, "values": [odd]}], "what": f"what {odd}", "advice": f"advice {odd}"}
    result = replayed({"kind": "coverage"}, {"kind": "data", **words})
    spelt, page = rf"{odd_name}[red]\x1b[2J\u202e", parse(report.html(result))
    overview, printed = parse(pages.overview([result.summary])), shown(result)
    assert [text.count(spelt) for text in (page.text, " ".join(printed.split()), overview.text)] == [4, 4, 2]
    assert not page.values("onerror") + overview.values("onerror")
    assert not {"\x1b", "\u202e"} & set(printed)


@pytest.mark.slow
def test_many_incidents_are_cut_short(shown, parse):
    result = replayed(*[{"kind": "data", "closed": number % 2} for number in range(300)])
    assert "and 287 more" in shown(result)
    assert "the 100 most urgent of 150" in parse(report.html(result)).text
    assert "and 147 more" in parse(pages.overview([result.summary])).text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("since", "settings", "rows"),
    [
        ({"since_row": 250}, {}, [250]),
        ({"since": START + 10 * DAY}, {}, [240]),
        ({"since": START + 10 * DAY, "since_row": 240}, {"by": "shop"}, [120]),
        ({"since_row": 9000}, {}, []),
        ({}, {}, []),
    ],
)
def test_the_coverage_chart_marks_when_an_incident_began(since, settings, rows, parse):
    result = replayed({"kind": "coverage", **since}, **settings)
    assert capture(result.monitor, 1).drawn[0].onsets() == pytest.approx(rows, abs=1)
    assert ("incident began" in parse(report.html(result)).text) == bool(rows)


@pytest.mark.slow
def test_examples_show_the_rows_that_missed(shown, parse):
    interval = {"time": "2024-03-05T06:00:00+00:00", "row": 7, "output": 30.0, "set": [None, 34.25]}
    interval |= {"label": 34.251, "columns": {"shop": "Oslo", "code": 1234567890.0, "km": None}}
    classes = {"id": None, "time": None, "row": 1200, "output": {"class": "cat", "probability": 0.75}}
    classes |= {"set": ["cat", "fox"], "label": "dog", "columns": {}}
    result = replayed(
        {"kind": "slice", "examples": [interval | {"id": f"order-{k}"} for k in range(20)]},
        {"kind": "data", "examples": [classes]},
        {"kind": "data", "examples": [{"id": "over"}], "closed": True},
    )
    printed, page = " ".join(shown(result).split()), " ".join(parse(report.html(result)).text.split())
    for text in printed, page:
        assert "id time output set label shop code km order-0 5 Mar 2024 06:00 UTC 30 -inf to 34.25" in text
        assert "34.251 Oslo 1234567890 –" in text
        assert "row output set label 1,200 cat (75.0%) {cat, fox} dog" in text
    assert [(text.count(" order-"), "id over" in text) for text in (printed, page)] == [
        (3, False),
        (20, True),
    ]


@pytest.mark.slow
def test_examples_stay_text_whatever_a_plugin_puts_in_them(shown, parse):
    odd = "<i id=x>[red]\x1b[2J\u202e"
    examples = [{"id": odd, "label": odd, "set": [odd], "columns": {odd: odd}}, "no row"]
    examples += [{"time": "noon", "row": "last", "output": [1], "set": 5, "label": "x" * 999, "columns": 3}]
    for each, count in (examples[:2], 5), (examples[2:], 0):
        result = replayed({"kind": "slice", "examples": each})
        printed, page = shown(result), parse(report.html(result))
        assert printed.count("[red]") == count
        assert page.text.count(r"<i id=x>[red]\x1b[2J\u202e") == count
        assert "x" not in page.values("id")
        assert not {"\x1b", "\u202e"} & set(printed)
        assert "x" * 100 not in page.text
