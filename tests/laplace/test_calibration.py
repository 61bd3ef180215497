"""Tuning on validation rows, and calibration by leave-one-out."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import laplacebnn as lb
from laplacebnn.data.batch import Batch
from tests import reference
from tests.problems import AS_GIVEN, blobs, close, plane, randn, small_model, wave

FIXED = lb.Laplace(tune=None)


def score(posterior, data):
    return posterior.predictive(data[0]).log_prob(data[1]).sum().item()


def heavy_tailed(rows, seed):
    x = randn(rows, 2, seed=seed)
    return x, x[:, :1] + 0.2 * torch.tensor(stats.t(4).rvs((rows, 1), random_state=seed))


def test_leaving_out_equals_refitting_a_linear_model():
    x, y = plane(12)
    posterior = lb.fit(lb.Model(lb.mlp(3, (), 1), lb.Gaussian(5.0), lb.Prior(2.0)), (x, y), FIXED)
    found = posterior.linearised.held_out(Batch(x, lb.Targets(y)), posterior.linearised.route(x))
    for row in range(12):
        others = torch.arange(12) != row
        mean, covariance, _ = reference.linear_posterior(x[others], y[others], 2.0, 5.0)
        design = torch.cat([x[row], x.new_ones(1)])
        close(found.means[0, row, 0], design @ mean, 1e-6)
        close(found.covariances[0, row, 0, 0, 0], design @ covariance @ design, 1e-6)


def test_leaving_out_a_class_label_is_close_to_refitting():
    x, y = blobs(45)
    model = small_model(2, (), 3, lb.Categorical())
    posterior = lb.fit(model, (x, y), FIXED)
    row = int(posterior.predictive(x).log_prob(y).argmin())
    others = torch.arange(45) != row
    expected = lb.fit(model, (x[others], y[others]), FIXED).predictive(x[row, None]).output_mean[0]
    found = posterior.linearised.held_out(Batch(x, lb.Targets(y)), posterior.linearised.route(x)).means[0, row]
    assert (found - expected).norm() < 0.2 * (posterior.predictive(x).output_mean[row] - expected).norm()


@pytest.mark.parametrize("how", ["validation", "leave_one_out"])
def test_student_tails_are_recovered(how):
    train = heavy_tailed(4000, 0)
    posterior = lb.fit(small_model(2, ()), train)
    tuned = lb.tune(posterior, **{how: train if how == "leave_one_out" else heavy_tailed(4000, 1)})
    assert tuned.calibration.dof == pytest.approx(4, abs=0.7)
    assert math.sqrt(tuned.calibration.spread / tuned.beta) == pytest.approx(0.2, rel=0.06)
    x, y = heavy_tailed(4000, 2)
    assert score(tuned, (x, y)) > score(posterior, (x, y)) + 100
    lower, upper = tuned.predictive(x).interval(0.5)
    assert ((lower < y) & (y < upper)).double().mean() == pytest.approx(0.5, abs=0.03)
    assert "Student-t" in repr(tuned) and torch.equal(tuned.model.weights, posterior.model.weights)


@pytest.mark.parametrize("structure", ["full", "kron"])
def test_a_temperature_cures_underconfidence_on_separable_classes(structure):
    def separable(seed):
        x, y = blobs(seed=seed)
        return x - 0.6 * randn(90, 2, seed=seed), y

    method = lb.Laplace(structure=structure, calibrate=False)
    posterior = lb.fit(small_model(2, (8,), 3, lb.Categorical()), separable(0), method)
    tuned = lb.tune(posterior, leave_one_out=separable(0))
    assert 1.5 < tuned.calibration.temperature <= 3
    assert score(tuned, separable(1)) > score(posterior, separable(1)) / 2
    assert torch.equal(tuned.alpha, posterior.alpha)
    assert lb.tune(tuned).calibration.temperature == 1


def test_validation_undoes_overconfident_logits():
    x = randn(3000, 2)
    logits = x @ randn(2, 3, seed=1)
    y = torch.distributions.Categorical(logits=logits).sample()
    net = torch.nn.Linear(2, 3, bias=False).double()
    net.weight.data = 4 * randn(2, 3, seed=1).T
    posterior = lb.fit(lb.Model(net, lb.Categorical()), (x[:1500], y[:1500]), AS_GIVEN)
    assert lb.tune(posterior, validation=(x[1500:], y[1500:])).calibration.temperature == pytest.approx(0.25, abs=0.04)


@given(st.floats(-12, 12), st.sampled_from(["full", "kron", "diag"]), st.sampled_from([0, 1, 2]))
@pytest.mark.slow
def test_validation_is_never_worse_than_before(log_alpha, structure, kind):
    likelihood = (lb.Gaussian(), lb.Poisson(), lb.Bernoulli())[kind]
    train, held = ((x, (y, y.exp().round(), y > 0)[kind]) for x, y in (wave(20), wave(15, seed=1)))
    held[0][0] *= 1e3  # at a small alpha this row's count scores infinity
    method = lb.Laplace(structure=structure, optimizer=None, tune=None)
    posterior = lb.fit(small_model(2, (3,), 1, likelihood, alpha=math.exp(log_alpha)), train, method)
    assert score(lb.tune(posterior, validation=held), held) >= score(posterior, held) - 1e-9


def test_validation_finds_a_student_likelihood_s_beta_and_holds_what_is_fixed():
    posterior = lb.fit(small_model(2, (), 1, lb.StudentT(1.0)), heavy_tailed(500, 0), FIXED)
    assert lb.tune(posterior, validation=heavy_tailed(300, 1)).beta == pytest.approx(25, rel=0.3)
    posterior = lb.fit(small_model(2, ()), heavy_tailed(500, 0), FIXED)
    assert lb.tune(posterior, lb.Evidence(fixed="beta"), validation=heavy_tailed(300, 1)).beta == 10
    assert lb.tune(posterior, lb.Evidence(fixed="alpha"), validation=heavy_tailed(300, 1)).alpha == 1


def test_misuse_is_refused():
    data = wave(10)
    posterior = lb.fit(small_model(2, (20,), 1, lb.Gaussian(1e3), alpha=0.1), data, AS_GIVEN)
    with pytest.raises(ValueError, match="rows that the posterior was fitted on"):
        lb.tune(posterior, leave_one_out=wave(40, seed=5))
    with pytest.raises(ValueError, match="not both"):
        lb.tune(posterior, validation=data, leave_one_out=data)
    with pytest.raises(TypeError, match="by keyword"):
        lb.tune(posterior, data)
