"""Pareto smoothing and `to_arviz`, against the real ArviZ."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import laplacebnn as lb
from laplacebnn.checking import pareto
from tests.curves.problems import line
from tests.densities import conjugate
from tests.problems import small_model, wave

pytestmark = [pytest.mark.xdist_group("arviz"), pytest.mark.filterwarnings("ignore::FutureWarning")]


@pytest.fixture
def az():
    import arviz

    return arviz


@pytest.mark.parametrize("draws", [100, 4000])
@pytest.mark.parametrize("spread", [0.3, 1.5, 6.0])
def test_pareto_k_and_the_smoothed_weights_agree_with_arviz(az, draws, spread):
    log_weights = spread * np.random.default_rng(0).standard_t(10, draws) - 500
    expected, expected_k = az.psislw(log_weights.copy(), reff=1.0)
    found, k = pareto.smoothed(log_weights)
    assert k == pytest.approx(float(expected_k), abs=1e-9)
    np.testing.assert_allclose(found - special.logsumexp(found), expected, atol=1e-9)


def test_chains_names_and_statistics(az, tmp_path):
    density = lb.Density(lambda z: -(z - torch.arange(3)).square().sum(1) / 2, 3, names=("mu", "theta[0]", "theta[1]"))
    posterior = lb.fit(density, method=lb.HMC(warmup=100, samples=200))
    lb.save(posterior, tmp_path / "hmc")
    data = lb.to_arviz(lb.load(tmp_path / "hmc", density=density))
    table = az.summary(data, round_to="none")
    assert list(table.index) == list(posterior.parameters()) == ["mu", "theta[0]", "theta[1]"]
    np.testing.assert_allclose(table["mean"], [0, 1, 2], atol=0.15)
    np.testing.assert_allclose(table["ess_bulk"], posterior.ess, rtol=0.1)
    np.testing.assert_allclose(data.sample_stats["lp"], density.log_prob(posterior.draws.flatten(0, 1)).view(4, 200))
    assert data.sample_stats["diverging"].dtype == bool and (az.bfmi(data) > 0.5).all()


@pytest.mark.slow
def test_a_trace_plot(az):
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    axes = az.plot_trace(lb.to_arviz(lb.fit(*conjugate(), lb.HMC(samples=200))))
    assert [ax.get_title() for ax in axes[:, 0]] == ["0.weight", "0.bias"]
    pyplot.close("all")


def test_loo_equals_a_linear_models_exact_leave_one_out(az):
    model, (x, y) = conjugate(60)
    found = az.loo(lb.to_arviz(lb.fit(model, (x, y), lb.Laplace(tune=None)), (x, y)), pointwise=True)
    design = np.c_[x, np.ones(60)]
    inverse = np.linalg.inv(design @ design.T + np.eye(60) / 4)
    variances = 1 / inverse.diagonal()
    exact = stats.norm(0, variances**0.5).logpdf(inverse @ y[:, 0].numpy() * variances)
    np.testing.assert_allclose(found.loo_i, exact, atol=0.08)


@pytest.mark.slow
def test_loo_allows_for_a_noise_level_that_was_integrated_out(az):
    x = np.linspace(-1, 1, 12)
    y = x + np.random.default_rng(0).normal(size=12)
    posterior = lb.fit(lb.curve(line, {"intercept": 0.0, "slope": 0.0}), (x, y), lb.HMC())
    model = lb.curve(line, {"intercept": 0.0, "slope": 0.0})
    exact = [
        float(lb.fit(model, (np.delete(x, i), np.delete(y, i))).predictive(x[[i]]).log_prob(y[[i]])) for i in range(12)
    ]
    np.testing.assert_allclose(az.loo(lb.to_arviz(posterior, (x, y)), pointwise=True).loo_i, exact, atol=0.08)


def test_loo_of_a_laplace_curve_counts_its_estimated_noise(az):
    x = np.linspace(-1, 1, 16)
    y = x + np.random.default_rng(0).normal(size=16)
    exact = []
    for row in range(16):
        rest = np.delete(x, row), np.delete(y, row)
        weights, covariance = np.polyfit(*rest, 1, cov=True)
        noise = np.square(np.polyval(weights, rest[0]) - rest[1]).sum() / 13
        scale = np.sqrt(noise + [x[row], 1] @ covariance @ [x[row], 1])
        exact.append(stats.t(13, np.polyval(weights, x[row]), scale).logpdf(y[row]))
    data = lb.to_arviz(lb.fit(lb.curve(line, {"intercept": 0.0, "slope": 0.0}), (x, y)), (x, y))
    np.testing.assert_allclose(az.loo(data, pointwise=True).loo_i, exact, atol=0.1)
    variance = np.polyfit(x, y, 1, cov=True)[1][0, 0] * 14 / 12
    assert float(data.posterior["slope"].var()) == pytest.approx(variance, rel=0.07)


def test_a_laplace_networks_log_likelihood_is_that_of_its_linearised_predictive():
    data = wave(40)
    posterior = lb.fit(small_model(), data)
    by_draw = lb.to_arviz(posterior, data).log_likelihood["y"].to_numpy().reshape(-1, 40)
    expected = posterior.predictive(data[0]).log_prob(data[1])
    np.testing.assert_allclose(special.logsumexp(by_draw, 0) - np.log(len(by_draw)), expected, atol=0.08)
    with pytest.raises(ValueError, match="no rows"):
        lb.to_arviz(lb.fit(lb.Density(lambda z: -z.square().sum(1), 1)), data)
