"""Fits by VI, SVGD and HMC that stop moving, but do not fit their rows."""

import pytest
import torch
from scipy import stats

import laplacebnn as lb
from laplacebnn.diagnostics.underfitting import beta_of_missed_signal, check_fit
from laplacebnn.model.joints import make_log_joint
from tests.problems import blobs, close, plane, randn, small_model, wave


def bumps(rows, seed=0):
    """A sine with noise 0.1, on 60 overlapping basis functions, which mean field takes to be independent."""
    x, y = wave(rows, 1, seed=seed)
    return (-(x - torch.linspace(-3, 3, 60)).square() / 4).exp(), y


def check(model, data, weights, start):
    """Run the check on a posterior that is a point mass at `weights`."""
    check_fit("VI", make_log_joint(model, data), lambda count: weights.expand(count, -1), start, "Blame the method.")


def mode(model, data):
    return lb.fit(model, data, lb.Laplace(tune=None)).model.weights


def test_the_score_is_that_of_the_predictive_mixture():
    (x, y), points = plane(10), randn(7, 4)
    error, statistics = make_log_joint(small_model(3, ()), (x, y)).predictive_fit(points)
    outputs = points[:, :3] @ x.T + points[:, 3:]
    close(error, -torch.tensor(stats.norm.pdf(y.T, outputs, 10**-0.5)).mean(0).log().sum())
    close(statistics.total, [(outputs.mean(0) - y.T).square().sum() / 2])


@pytest.mark.parametrize(
    "method",
    [lb.VI(steps=600), pytest.param(lb.SVGD(), marks=pytest.mark.slow), lb.HMC(warmup=50, samples=100)],
    ids=["vi", "svgd", "hmc"],
)
def test_a_beta_that_the_residuals_contradict_warns(method):
    with pytest.warns(lb.FitWarning, match=r"residuals .* [23]\.\d times the noise.*Lower beta"):
        assert lb.fit(small_model(3, (), likelihood=lb.Gaussian(100.0)), plane(), method).converged


def test_each_output_is_held_to_its_own_beta():
    model, data = small_model(3, (), 2, lb.Gaussian((1.0, 100.0))), plane(outputs=2)
    with pytest.warns(lb.FitWarning, match="Lower beta"):
        check(model, data, mode(model, data), mode(model, data))


def test_outliers_do_not_count_against_student_t_noise_but_a_wrong_scale_does():
    model, (x, y) = small_model(3, (), likelihood=lb.StudentT(beta=10.0)), plane()
    weights = mode(model, (x, y))
    y[:3] += 30
    check(model, (x, y), weights, weights)
    with pytest.warns(lb.FitWarning, match="Lower beta"):
        check(model.replace(beta=1000.0), (x, y), weights, weights)


def test_the_method_is_blamed_where_the_mode_fits():
    model, data = small_model(3, ()), plane()
    with pytest.warns(lb.FitWarning, match="residuals.*Blame the method"):
        check(model, data, 0 * model.weights, mode(model, data))


def test_a_classifier_at_chance_warns():
    model, data = small_model(2, (), 3, lb.Categorical()), blobs(60)
    with pytest.warns(lb.FitWarning, match="underfits"):
        check(model, data, 0 * model.weights, mode(model, data))


def test_a_mode_that_has_memorised_noise_is_no_evidence():
    model, data = small_model(40, (), 1, lb.Bernoulli(), alpha=0.1), (randn(40, 40), (randn(40, seed=1) > 0).double())
    check(model, data, 0 * model.weights, mode(model, data))
    noise = make_log_joint(small_model(40, ()), (randn(40, 40), randn(40, seed=1)))
    assert beta_of_missed_signal(noise.model, noise.problem, torch.ones(1).double()) is None


@pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")
def test_learning_beta_keeps_a_signal_that_the_elbo_calls_noise():
    x_new, y_new = bumps(200, seed=1)
    post = lb.fit(small_model(60, ()), bumps(40), lb.VI("mean_field", learn_beta=True, steps=400))
    assert 40 < post.beta < 200
    assert (post.predictive(x_new).mean - y_new).abs().median() < 0.12


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "function"), [((50,), lambda x: (2 * x).sin()), ((16, 16), lambda x: x.abs() - 1)])
def test_learning_beta_on_a_network_with_more_weights_than_rows(hidden, function):
    x = 4 * torch.rand(560, 1) - 2
    y = function(x) + 0.1 * torch.randn_like(x)
    post = lb.fit(small_model(1, hidden), (x[:60], y[:60]), lb.VI(learn_beta=True))
    assert 40 < post.beta < 200
    assert (post.predictive(x[60:]).mean - y[60:]).square().mean().sqrt() < 0.2


@pytest.mark.slow
def test_mean_field_that_switches_a_whole_classifier_off_warns():
    x = 4 * torch.rand(40, 1) - 2
    with pytest.warns(lb.FitWarning, match="VI underfits"):
        lb.fit(small_model(1, (24, 24), 1, lb.Bernoulli(), alpha=1.0), (x, (x.abs() > 1).double()), lb.VI("mean_field"))
