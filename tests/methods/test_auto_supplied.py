"""What `auto` picks when it is given acquisition policies, or an attacker's budget."""

import numpy as np
import pytest

import cpmon

ROW = np.arange(3000)
AFTER = ROW >= 1500


def methods_in(log, regime, **options):
    result = cpmon.replay(log, warmup=1000, options=options)
    assert result.summary["coverage"] > 0.88
    return set(result.rows.filter(regime=regime)["method"])


@pytest.mark.slow
def test_policies_select_known_acquisition_under_covariate_shift():
    rng = np.random.default_rng(0)
    log = {"x_1": rng.normal(AFTER), "policy": AFTER * 1, "prediction": 0 * ROW, "label": rng.normal(0 * ROW)}
    policies = [lambda rows: np.ones(len(rows)), lambda rows: rows["x_1"].exp()]
    assert methods_in(log, "covariate_shift") == {"weighted"}
    assert methods_in(log, "covariate_shift", policies=policies) == {"known_acquisition"}
    assert methods_in(log, "covariate_shift", policies=policies, covariate_shift="nexcp") == {"nexcp"}


def test_a_budget_with_the_model_or_its_noised_outputs_selects_rscp_under_attack():
    rng = np.random.default_rng(1)
    x = rng.normal(size=len(ROW))
    log = {"x_1": x, "prediction": x, "label": rng.normal(x) + 20 * (AFTER & (rng.random(len(x)) < 0.06))}
    logged = log | {"noised_prediction": rng.normal(x, 0.2)}
    assert methods_in(logged, "adversarial") == {"lp_robust"}
    assert methods_in(logged, "adversarial", delta=0.1, sigma=0.2) == {"rscp"}
    assert methods_in(log, "adversarial", delta=0.1, model=lambda inputs: inputs) == {"rscp"}
    with pytest.raises(cpmon.InputError, match="Log noised_prediction"):
        methods_in(log, "adversarial", delta=0.1)


def test_noise_without_a_budget_is_refused():
    with pytest.raises(cpmon.InputError, match="needs delta"):
        cpmon.Monitor(options={"sigma": 0.2})
