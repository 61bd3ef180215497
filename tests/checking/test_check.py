"""`check` passes what is right and fails what is wrong, with widths and a ln Z that match closed forms."""

import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import constraints

import laplacebnn as lb
from laplacebnn.checking.stein import stein_test
from tests.curves.problems import decay, decay_data
from tests.densities import banana, conjugate, correlated, funnel, hard_cases, site_terms
from tests.problems import small_model, wave

METHODS = {
    "laplace": lb.Laplace(),
    "mean_field": lb.VI("mean_field"),
    "full_rank": lb.VI("full_rank"),
    "svgd": lb.SVGD(),
    "hmc": lb.HMC(samples=500),
}
CASES = ("eight_schools_noncentered", "kidiq_momiq", "arK", "funnel 2", "funnel 10", "banana", "gaussian")


def fit_and_warnings(density, method, seed=0):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", lb.FitWarning)
        return lb.fit(density, method=method, seed=seed, progress=False), caught


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("case", CASES)
def test_every_method_is_right_or_warns(data_folder, case, method):
    density, reported, mean, std = hard_cases(data_folder)[case]
    posterior, caught = fit_and_warnings(density, METHODS[method])
    draws = reported(posterior.sample(8000, seed=0))
    is_right = ((draws.mean(0) - mean).abs() < std).all() and ((draws.std(0) / std).log().abs() < math.log(2)).all()
    assert is_right or (caught and not lb.check(posterior).ok)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["laplace", "full_rank"])
@pytest.mark.parametrize("case", ["gaussian", "kidiq_momiq", "arK"])
def test_a_good_fit_draws_no_warning(data_folder, case, method):
    density = hard_cases(data_folder)[case][0]
    for seed in range(20):
        assert lb.check(lb.fit(density, method=METHODS[method], seed=seed, progress=False)).ok


@settings(max_examples=10)
@given(st.integers(0, 1000), st.integers(1, 6))
def test_steins_identity_gives_the_variance_ratios_and_the_shift_of_two_gaussians(seed, dim):
    torch.manual_seed(seed)
    root, target_root = torch.randn(2, dim, dim, dtype=torch.float64) + 3 * torch.eye(dim)
    precision = (target_root @ target_root.T).inverse()
    points = torch.randn(50, dim, dtype=torch.float64) @ root.T
    test = stein_test(points, -(points - 1) @ precision, root)
    torch.testing.assert_close(test.ratios, torch.linalg.eigvalsh(root.T @ precision @ root))
    torch.testing.assert_close(test.shifts, (1 - points.mean(0)) / root.norm(dim=1))


def test_mean_field_on_a_correlated_pair_is_named_and_measured():
    def log_prob(z):
        return correlated(2, 0.99).log_prob(z[:, 1:]) - z[:, 0] ** 2 / 2

    with pytest.warns(lb.FitWarning, match="fails its check.*times its target's width"):
        posterior = lb.fit(lb.Density(log_prob, 3, names=("free", "a", "b")), method=lb.VI("mean_field"))
    report = lb.check(posterior)
    assert not report.ok and not report and set(report.worst) == {"a", "b"}
    assert report.widths == pytest.approx((0.01**0.5, 1.99**0.5), rel=0.1)
    assert "FAILS" in repr(report)


@pytest.mark.parametrize("density", [lb.Density(funnel, 4), lb.Density(banana, 2)], ids=["funnel", "banana"])
def test_the_best_gaussian_satisfies_steins_identity_and_still_fails(density):
    with pytest.warns(lb.FitWarning, match="Short chains"):
        posterior = lb.fit(density, method=lb.VI("full_rank"))
    assert lb.check(posterior).widths == pytest.approx((1, 1), abs=0.25)


def test_importance_sampling_corrects_laplaces_ln_z():
    density = lb.Density(lambda z: (2 * z.log() - z).sum(1), 3, support=constraints.positive)
    posterior = lb.fit(density)
    report = lb.check(posterior)
    assert report.ok and "mode that it never visits" in report.verdict
    assert abs(report.log_evidence - 3 * math.log(2)) < 0.04 < abs(posterior.log_evidence - 3 * math.log(2))


def test_too_few_particles():
    with pytest.warns(lb.FitWarning, match="5 particles cannot describe 8 dimensions"):
        lb.fit(lb.Density(lambda z: -z.square().sum(1), 8), method=lb.SVGD(5))


@pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")
def test_what_cannot_be_judged_says_why_and_does_not_pass(tmp_path):
    switches = lb.Density(lambda z: site_terms(z).sum(1), 20, support=constraints.boolean)
    report = lb.check(lb.fit(switches, method=lb.VI("hierarchical", steps=5)))
    assert not report.ok and "no gradient" in report.verdict and report.pareto_k is report.log_evidence is None

    model, data = conjugate()
    posterior = lb.fit(model, data, lb.Laplace(tune=None))
    lb.save(posterior, tmp_path / "linear")
    loaded = lb.load(tmp_path / "linear")
    assert not lb.check(loaded).ok and "data=" in lb.check(loaded).verdict
    assert lb.check(loaded, data).ok
    assert lb.check(loaded, data).log_evidence == pytest.approx(posterior.log_evidence, abs=1e-6)


@pytest.mark.filterwarnings("ignore:The residuals are correlated")  # a line is fitted to a decay
def test_a_curve_is_checked_by_name():
    t, y = decay_data()
    assert lb.check(lb.fit(lb.curve(decay, {"height": 3.0, "rate": 0.3}), (t, y))).ok
    line = lb.curve(lambda year, level, slope: level + slope * year, {"level": 0.0, "slope": 0.0})
    with pytest.warns(lb.FitWarning, match="fails its check.*'(level|slope)', '(level|slope)'"):
        lb.fit(line, (2000 + t, y), lb.VI("mean_field"))


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
def test_a_network_is_judged_by_its_predictions_and_compare_shows_it():
    data = wave(60)
    good = lb.fit(small_model(hidden=(8,)), data)
    wide = lb.fit(good.model.replace(alpha=1e-6), data, lb.Laplace(structure=lb.LowRank(2), optimizer=None, tune=None))
    brief = lb.fit(good.model, data, lb.HMC(warmup=5, samples=8, max_leapfrog=2))
    assert lb.check(good).pareto_k is None and "HMC" in lb.check(good).verdict
    with pytest.warns(lb.ConvergenceWarning, match="reference 'hmc' has not converged"):
        table = lb.compare({"good": good, "wide": wide, "hmc": brief}, data, reference="hmc")
    assert [row["verdict"] for row in table.values()] == ["ok", "FAILS", "FAILS"]
    assert "has not converged" in repr(table) and "has not converged" in table._repr_html_()


def test_a_check_changes_nothing_and_repeats():
    posterior = lb.fit(*conjugate(), lb.Laplace(structure="diag", tune=None))
    state = torch.get_rng_state()
    first, second = (lb.check(posterior, conjugate()[1]) for _ in range(2))
    assert first == second and not first.ok and np.isfinite(first.pareto_k)
    assert torch.equal(torch.get_rng_state(), state)
