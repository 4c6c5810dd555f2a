"""The exported rules, under promtool. Series have one value a minute."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from cpmon.errors import InputError
from cpmon.service import alerts
from cpmon.watch.incidents import KINDS, severity_of

RULES = {rule["alert"]: rule for group in yaml.safe_load(alerts.rules())["groups"] for rule in group["rules"]}
DAY = 27 * 60
STRAYS = ("rejected_rows_total", "expired_predictions_total", "unmatched_labels_total")


def healthy():
    """A monitor whose own sets are served, with 100 labelled rows a minute. `#` stands for the duration."""
    series = {
        "monitors": "1+0x#",
        "state_writable": "1+0x#",
        'ingest_requests_total{route="labels",outcome="ok"}': "0+10x#",
        'ingest_requests_total{route="labels",outcome="refused"}': "0+0x#",
        "target_coverage_ratio{M}": "0.9+0x#",
        "predictions_total{M}": "0+100x#",
        "pending_predictions{M}": "50+0x#",
        'regime{M,regime="adversarial"}': "0+0x#",
        'regime{M,regime="covariate_shift"}': "0+0x#",
    }
    for name in "failing", "warming_up", "weak_classes", *STRAYS:
        series[f"{name}{{M}}"] = "0+0x#"
    for method, served in ("auto", 1), ("baseline", 0), ("logged", 0):
        figures = {"served": f"{served}+0x#", "coverage_ratio": "0.9+0x#", "coverage_alarm": "0+0x#"}
        figures |= {"labels_total": "0+100x#", "sets_total": "0+100x#", "set_size_total": "0+500x#"}
        figures |= {"infinite_sets_total": "0+0x#"}
        series |= {of(method, name): values for name, values in figures.items()}
    return series | {about(kind, "open_incidents"): "0+0x#" for kind in KINDS}


def about(kind, name, labels=""):
    return f'{name}{{M,kind="{kind}",severity="{severity_of(kind)}"{labels}}}'


def incident(kind, values="1+0x#", number=1):
    """The series of an incident that is open while `values` are 1."""
    series = [about(kind, "open_incidents"), about(kind, "incident_open", f',incident="{number}"')]
    return dict.fromkeys(series + ["failing{M}"] * (KINDS[kind] == "failing"), values)


def of(method, name):
    return f'{name}{{M,method="{method}"}}'


LOGGED_IS_SERVED = {of("auto", "served"): "0+0x#", of("logged", "served"): "1+0x#"}
NO_LABELS = {of(method, "labels_total"): "7+0x#" for method in ("auto", "baseline", "logged")}
SET_SYMPTOMS = {
    'regime{M,regime="adversarial"}': "1+0x#",
    of("auto", "set_size_total"): "0+1500x#",
    of("auto", "infinite_sets_total"): "0+20x#",
}
FLOW_SYMPTOMS = NO_LABELS | {f"{name}{{M}}": "0+50x#" for name in STRAYS}
CASES = {
    "healthy": ({}, DAY, None),
    "served sets miss": (incident("coverage") | SET_SYMPTOMS, 60, "CpmonCoverageLow"),
    "answers are wrong": (incident("answers"), 5, "CpmonAnswersWrong"),
    "a slice is missed": (incident("slice"), 5, "CpmonCoverageLow"),
    "a plugin says failing, and opens no incident": ({"failing{M}": "1+0x#"}, 5, "CpmonCoverageLow"),
    "the model is worse": (incident("degraded") | SET_SYMPTOMS, 60, "CpmonModelDegraded"),
    "an input is broken": (incident("data") | SET_SYMPTOMS, 60, "CpmonInputsSuspect"),
    "the inputs have moved": (incident("estimate"), 5, "CpmonInputsSuspect"),
    "nothing can be told": (incident("blind") | FLOW_SYMPTOMS, DAY, "CpmonBlind"),
    "symptoms outlast their incident": (incident("coverage", "1 1 0+0x#") | SET_SYMPTOMS, 120, None),
    "a dip that is noise": ({of("auto", "coverage_ratio"): "0.85+0x#"}, 60, None),
    "a daily job runs late": ({"last_run_timestamp_seconds{M}": "0+0x#"}, 25 * 60, None),
    "a daily job stops": ({"last_run_timestamp_seconds{M}": "0+0x#"}, DAY, "CpmonJobStopped"),
    "a class was always weak": ({"weak_classes{M}": "1+0x#"}, DAY, None),
    "a harmless shift": (
        {'regime{M,regime="covariate_shift"}': "1+0x#", of("auto", "set_size_total"): "0+700x#"},
        120,
        None,
    ),
    "own sets grow": ({of("auto", "set_size_total"): "0+1500x#"}, 60, "CpmonSetsInflated"),
    "logged sets grow": (
        LOGGED_IS_SERVED | {of("logged", "set_size_total"): "0+500x600 300000+1500x90"},
        690,
        "CpmonSetsInflated",
    ),
    "logged sets were always wide": (
        LOGGED_IS_SERVED | {of("logged", "set_size_total"): "0+5000x#"},
        690,
        None,
    ),
    "infinite sets": ({of("auto", "infinite_sets_total"): "0+20x#"}, 60, "CpmonSetsInfinite"),
    "warming up": ({of("auto", "infinite_sets_total"): "0+20x#", "warming_up{M}": "1+0x#"}, 60, None),
    "an attack": ({'regime{M,regime="adversarial"}': "1+0x#"}, 10, "CpmonAdversarialRegime"),
    "labels stop": (NO_LABELS, DAY, "CpmonLabelsStalled"),
    "labels come daily": (NO_LABELS, 24 * 60, None),
    "a retired model": (NO_LABELS | {"predictions_total{M}": "50+0x#"}, DAY, None),
    "labels find nothing": ({"unmatched_labels_total{M}": "0+2x#"}, 60, "CpmonLabelsUnmatched"),
    "predictions expire": ({"expired_predictions_total{M}": "0+2x#"}, 60, "CpmonPredictionsExpiring"),
    "bad rows": ({"rejected_rows_total{M}": "0+2x#"}, 60, "CpmonRowsRejected"),
    "a few strays": ({f"{name}{{M}}": "0+0.5x#" for name in STRAYS}, 120, None),
    "wrong requests": (
        {'ingest_requests_total{route="labels",outcome="refused"}': "0+1x#"},
        30,
        "CpmonRequestsFailing",
    ),
    "a full disk": ({"state_writable": "0+0x#"}, 5, "CpmonStateUnwritable"),
    "a source fails": ({'source_up{M,source="s"}': "0+0x#"}, 20, "CpmonSourceDown"),
    "a monitor goes": ({"target_coverage_ratio{M}": "0.9 0.9 stale"}, 30, "CpmonMonitorAbsent"),
    "the service goes": (
        {"monitors": "1 1 stale", "target_coverage_ratio{M}": "0.9 0.9 stale"},
        30,
        "CpmonDown",
    ),
}
"""How the series differ from healthy ones, the minute at which to look, and the one alert that fires."""


def inputs(series, minutes, labels=""):
    return [
        {
            "series": f"cpmon_{key if '{' in key else key + '{}'}".replace(
                "{M", f'{{monitor="m"{labels}'
            ).replace("{", '{job="cpmon",'),
            "values": values.replace("#", str(minutes)),
        }
        for key, values in series.items()
    ]


def expect(query, minute, found):
    samples = [{"labels": labels, "value": value} for labels, value in found.items()]
    return {"expr": query, "eval_time": f"{minute}m", "exp_samples": samples}


@pytest.fixture
def promtool(tmp_path, require):
    require(shutil.which("promtool"), "needs promtool")

    def run(tests, selector="", interval="1m"):
        (tmp_path / "rules.yml").write_text(alerts.rules(selector))
        plan = {
            "rule_files": ["rules.yml"],
            "evaluation_interval": interval,
            "tests": [{"interval": "1m"} | test for test in tests],
        }
        (tmp_path / "tests.yml").write_text(yaml.safe_dump(plan))
        for words in ("check", "rules", "--lint-fatal", "rules.yml"), ("test", "rules", "tests.yml"):
            done = subprocess.run(
                ["promtool", *words], cwd=tmp_path, capture_output=True, text=True, check=False
            )
            assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.mark.slow
@pytest.mark.parametrize(("selector", "labels"), [("", ""), ('job=~"cp.*"', ',instance="a"')])
def test_each_trouble_raises_its_alert_and_no_other(promtool, selector, labels):
    tests = []
    for name, (changes, minutes, alert) in CASES.items():
        query = f'count by (alertname) (ALERTS{{alertstate="firing"}}) # {name}'
        firing = expect(query, minutes, {f'{{alertname="{alert}"}}': 1} if alert else {})
        tests.append(
            {"input_series": inputs(healthy() | changes, minutes, labels), "promql_expr_test": [firing]}
        )
    promtool(tests, selector, "150s")


def lasted(series, minutes, kind="coverage"):
    """A test that over 100 minutes each incident was one alert, which fired for so many minutes, and no other did."""
    name = {"coverage": "CpmonCoverageLow", "blind": "CpmonBlind"}[kind]
    labels = f'alertname="{name}",alertstate="firing",job="cpmon",monitor="m"'
    labels += f',kind="{kind}",severity="{severity_of(kind)}"'
    found = {f'{{{labels},incident="{number}"}}': count for number, count in minutes.items()}
    query = expect('count_over_time(ALERTS{monitor="m"}[101m])', 100, found)
    return {"input_series": series, "promql_expr_test": [query]}


@pytest.mark.slow
def test_an_incident_is_one_unbroken_alert(promtool):
    gap = "0x9 1x9 stale _x29 1x9 0x40"
    moved = inputs(incident("coverage", "0x9 1x9 stale"), 100, ',instance="a",pod="a"')
    moved += inputs(incident("coverage", "_x25 1x75"), 100, ',instance="b",pod="b"')
    revised = {
        about("coverage", "incident_since_timestamp_seconds", ',incident="1"'): "_x5 900x9 700x9 stale"
    }
    second = incident("coverage", "1x9 0x90") | incident("coverage", "_x10 1x19 0x70", 2)
    second |= dict.fromkeys(["failing{M}", about("coverage", "open_incidents")], "1x29 0x70")
    promtool(
        [
            lasted(inputs(incident("coverage", gap), 100), {1: 50}),
            lasted(inputs(incident("blind", gap), 100), {1: 50}, "blind"),
            lasted(moved, {1: 91}),
            lasted(inputs(incident("coverage", "1x24 0x75") | revised, 100), {1: 25}),
            lasted(inputs(second, 100), {1: 10, 2: 20}),
            lasted(inputs(incident("coverage", "1x9 0x4 stale _x9 0x75"), 100), {1: 10}),
        ]
    )


def test_every_alert_has_a_case_a_severity_and_a_section_of_the_runbook():
    runbook = (Path(__file__).parents[2] / alerts.RUNBOOK).read_text()
    assert {alert for *_, alert in CASES.values() if alert} == set(RULES)
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook_url"] == f"{alerts.RUNBOOK}#{name.lower()}"
        assert f"### {name}\n\n**{rule['labels']['severity'].capitalize()}.**" in runbook


def test_the_command_fits_the_rules_to_a_site(command):
    done = command("export", "rules", "--selector", 'job="a"', "--runbook", "https://wiki.example/cpmon")
    for group in yaml.safe_load(done.stdout)["groups"]:
        for rule in group["rules"]:
            assert not re.search(r'cpmon_\w+\b(?!\{job="a")', rule["expr"])
            assert rule["annotations"]["runbook_url"].startswith("https://wiki.example/cpmon#cpmon")


@pytest.mark.parametrize(
    "given", [{"selector": 'a="b"} or up{'}, {"selector": 'a="\n"'}, {"runbook": '"{{ x }}'}]
)
def test_text_that_would_change_the_rules_is_refused(given):
    with pytest.raises(InputError, match=f"--{next(iter(given))}"):
        alerts.rules(**given)
