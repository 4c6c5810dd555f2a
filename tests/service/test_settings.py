import pytest

from cpmon.errors import InputError
from cpmon.service import settings
from cpmon.service.problems import StateError
from cpmon.service.registry import Registry
from serving import CALIBRATION, crash, send


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "cpmon.toml").write_text(text)
        return settings.read(tmp_path / "cpmon.toml")

    return read


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[monitors.eta]\nalpha = 2", r"\[monitors.eta\]: alpha = 2"),
        ("[monitors.eta]\nalpah = 0.1", r"\[monitors.eta\]: unknown setting 'alpah'"),
        ("[monitors.eta]\nmethod = 'acy'", r"\[monitors.eta\].*acy"),
        ("[monitors.eta]\nmethod = 'aci'\noptions = {gama = 1}", r"\[monitors.eta\].*gama"),
        ("[monitors.eta]\nname = 'other'", "name cannot be set"),
        ("[monitors.'a/b']", "cannot name a monitor"),
        ("[defaults]\nalpha = inf", r"\[defaults\]: alpha"),
        ("[monitor.eta]", "unknown setting 'monitor'"),
        ("[limits]\nrows = 0", "limits.rows = 0"),
        ("[limits]\nmonitors = 1\n[monitors.a]\n[monitors.b]", "limits.monitors"),
        ("alpha =", "not TOML.*line 1|not TOML.*end of document"),
    ],
)
def test_errors_name_the_key(read, text, words):
    with pytest.raises(InputError, match=words):
        read(text)


def test_a_monitor_takes_the_defaults_that_it_does_not_set(read):
    chosen = read("[defaults]\nalpha = 0.2\nmethod = 'aci'\n[monitors.a]\nalpha = 0.3\nmax_age_days = inf")
    assert chosen.of("a") == {"alpha": 0.3, "method": "aci", "max_age_days": None}
    assert chosen.of("b") == {"alpha": 0.2, "method": "aci"}


@pytest.fixture(params=[Registry.close, crash])
def state(request, tmp_path, read):
    """A folder in which `m` has ten pending predictions, in its snapshot or in its journal."""
    registry = Registry(tmp_path / "state", read("[monitors.m]\nmethod = 'split'"))
    send(registry, "calibrate", CALIBRATION)
    send(registry, "record", [{"id": i, "prediction": 0} for i in range(10)])
    request.param(registry)
    return tmp_path / "state"


def test_a_changed_limit_is_applied_for_good(state, read):
    changed = read("[monitors.m]\nmethod = 'split'\nalpha = 0.1\nmax_pending = 4")
    registry = Registry(state, changed)
    send(registry, "record", [{"id": "new", "prediction": 0}])
    crash(registry)
    with Registry(state, changed) as registry:
        assert [registry.summary("m")[key] for key in ("pending", "expired")] == [4, 7]


@pytest.mark.parametrize("text", ["[monitors.m]\nmethod = 'split'\nalpha = 0.2", ""])
def test_any_other_change_is_refused_until_the_monitor_is_reset(state, read, text):
    with pytest.raises(StateError, match=r"'m' cannot be resumed.*(alpha|method).*--reset"):
        Registry(state, read(text), reset=["other"])
    with Registry(state, read("[monitors.m]\nmethod = 'split'"), reset=["m"]) as registry:
        assert registry.summary("m")["pending"] == 10
    with Registry(state, read(text), reset=["*"]) as registry:
        assert sum(summary["pending"] for summary in registry.summaries()) == 0
