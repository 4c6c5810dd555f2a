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
    where = "shop is a, b, c, d, e or 2 more, and km above 0 up to 2.5"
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
