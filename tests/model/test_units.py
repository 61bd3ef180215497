"""A default fit's answer depends on the units of the data only in its own units."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import laplacebnn as lb

X_SHIFT, X_SCALE = torch.tensor([[2000.0, -0.3], [12.0, 1e-3]], dtype=torch.float64)
Y_SHIFT, Y_SCALE = torch.tensor([[-5e4, 7.0], [300.0, 0.02]], dtype=torch.float64)


def rows(count=40, outputs=1):
    generator = torch.Generator().manual_seed(0)
    x, noise = torch.randn(2, count, 2, generator=generator, dtype=torch.float64)
    return x, (torch.stack([x[:, 0].tanh() + x[:, 1] / 2, x[:, 1].sin()], 1) + 0.2 * noise)[:, :outputs]


def raw_rows(count=40, outputs=1):
    x, y = rows(count, outputs)
    return X_SHIFT + X_SCALE * x, Y_SHIFT[:outputs] + Y_SCALE[:outputs] * y


def fit(network, data, method=None, *parts):
    return lb.fit(lb.Model(network, *parts), data, method, progress=False)


@pytest.fixture(scope="module")
def post():
    return fit(lb.mlp(2, 3, 2, seed=0), raw_rows(outputs=2), lb.Laplace(calibrate=False))


def map_to_raw_weights(x, y, hidden):
    """Return T and c of w = T v + c, by folding the moments into the two layers of a network."""

    def fold(v):
        first, bias, last, last_bias = v.split([2 * hidden, hidden, hidden * y.shape[1], y.shape[1]])
        first = first.view(hidden, 2) / x.std(0, correction=0)
        scale = y.std(0, correction=0)
        last = last.view(-1, hidden) * scale[:, None]
        return torch.cat([first.flatten(), bias - first @ x.mean(0), last.flatten(), last_bias * scale + y.mean(0)])

    zeros = torch.zeros((3 + y.shape[1]) * hidden + y.shape[1], dtype=torch.float64)
    return torch.func.jacrev(fold)(zeros), fold(zeros)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.lists(st.floats(-12, 12), min_size=3, max_size=3), st.floats(-1e4, 1e4), st.sampled_from([(), 3]))
def test_any_units_give_the_same_fit(decades, offset, hidden):
    x, y = rows()
    *x_scale, y_scale = (10**decade for decade in decades)
    x_scale = x.new_tensor(x_scale)
    plain = fit(lb.mlp(2, hidden, 1, seed=0), (x, y))
    other = fit(lb.mlp(2, hidden, 1, seed=0), ((x + offset) * x_scale, (y - offset) * y_scale))
    expected, found = plain.predictive(2 * x), other.predictive((2 * x + offset) * x_scale)
    torch.testing.assert_close(found.mean / y_scale + offset, expected.mean, atol=1e-4, rtol=0)
    torch.testing.assert_close(found.std / y_scale, expected.std, atol=0, rtol=1e-3)
    assert other.beta * y_scale**2 == pytest.approx(plain.beta, rel=1e-3)
    assert other.log_evidence + len(y) * math.log(y_scale) == pytest.approx(plain.log_evidence, abs=1e-2)


def test_the_posterior_is_that_of_the_folded_prior(post):
    x, y = raw_rows(outputs=2)
    matrix, mean = map_to_raw_weights(x, y, hidden=3)
    module, weights = post.model.to_module(), post.model.weights
    torch.testing.assert_close(module(x).detach(), post.predictive(x).mean)

    def outputs(vector):
        return torch.func.functional_call(module, post.model.by_name(vector), x)

    # The raw weights span too many orders of magnitude for an inverse, so A is formed over T^-1 w.
    jacobian = (torch.func.jacrev(outputs)(weights) * post.beta.sqrt()[:, None]).flatten(0, 1) @ matrix
    precision = jacobian.T @ jacobian + post.alpha * torch.eye(len(weights))
    covariance = matrix @ precision.inverse() @ matrix.T
    std = covariance.diagonal().sqrt()
    torch.testing.assert_close(post.covariance() / std / std[:, None], covariance / std / std[:, None])
    torch.testing.assert_close(torch.cat([own.flatten() for own in post.std().values()]), std, rtol=1e-6, atol=0)
    torch.testing.assert_close(post.sample(20_000, seed=0).std(0), std, rtol=0.03, atol=0)
    assert ((post.sample(20_000, seed=0).mean(0) - weights).abs() < 0.03 * std).all()

    standard = torch.linalg.solve(matrix, weights - mean)
    log_likelihood = torch.distributions.Normal(outputs(weights), post.beta.rsqrt()).log_prob(y).sum()
    occam = len(weights) * post.alpha.log() - precision.logdet() - post.alpha * standard.square().sum()
    assert post.log_evidence == pytest.approx(float(log_likelihood + occam / 2), abs=1e-5)
    peak = (precision / math.tau).logdet() / 2 - matrix.slogdet().logabsdet
    assert float(post.log_prob(weights)) == pytest.approx(float(peak), abs=1e-5)


def test_the_model_keeps_its_prior_for_another_fit_a_subset_and_a_file(post, tmp_path):
    x, y = raw_rows(outputs=2)
    kept = lb.Laplace(optimizer=None, tune=None)
    torch.testing.assert_close(lb.fit(post.model, (x, y), kept).predictive(x).std, post.predictive(x).std)

    # The first layer's weights are the first nine, so its posterior alone conditions on the others.
    matrix, _ = map_to_raw_weights(x, y, hidden=3)
    standard = torch.linalg.solve(matrix, torch.linalg.solve(matrix, post.covariance()).T)
    expected = matrix[:9, :9] @ standard.inverse()[:9, :9].inverse() @ matrix[:9, :9].T
    first_layer = lb.fit(post.model.restrict("0.*"), (x, y), kept)
    torch.testing.assert_close(first_layer.covariance(), expected, rtol=1e-4, atol=0)
    for subset in ("0.weight", "*.bias", "last_layer", [1, 6, 10, 16]):
        part = lb.fit(post.model.restrict(subset), (x, y), kept)
        torch.testing.assert_close(part.predictive(x).mean, post.predictive(x).mean)
        torch.testing.assert_close(part.model.to_module()(x).detach(), post.predictive(x).mean)

    lb.save(post, tmp_path / "post")
    for copy in (lb.load(tmp_path / "post"), pickle.loads(pickle.dumps(post))):
        assert torch.equal(copy.predictive(x).std, post.predictive(x).std)
        assert torch.equal(copy.covariance(), post.covariance())


@pytest.mark.parametrize(
    "method", [lb.Laplace(), lb.VI(steps=600), lb.HMC(warmup=80, samples=400), lb.SVGD(100, steps=300)]
)
@pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")
def test_a_trend_by_year_has_the_least_squares_line_and_its_errors(method):
    random = np.random.default_rng(0)
    year = random.uniform(1990, 2020, 60)
    y = 14 + 0.02 * (year - 1990) + 0.03 * random.normal(size=60)
    line, covariance = np.polyfit(year, y, 1, cov=True)
    errors = covariance.diagonal() ** 0.5
    post = fit(lb.mlp(1, (), 1, seed=0), (year, y), method)
    draws = post.sample(4000, seed=0).numpy()
    assert (abs(draws.mean(0) - line) < 0.2 * errors).all()
    assert draws.std(0) == pytest.approx(errors, rel=0.15)
    assert post.beta**-0.5 == pytest.approx((y - np.polyval(line, year)).std(ddof=2), rel=0.01)
    if post.gaussian:
        assert [float(own) for own in post.std().values()] == pytest.approx(errors, rel=0.15)
        assert post.covariance().numpy() == pytest.approx(covariance, rel=0.3)


class Lifetime(lb.Likelihood):
    def distribution(self, output):
        return torch.distributions.Weibull(output.exp(), 3.0)


@pytest.mark.parametrize(
    ("likelihood", "outputs", "shift"),
    [(lb.StudentT(), 1, 50), (lb.HeteroscedasticGaussian(), 2, 50), (lb.LogNormal(), 1, 0), (Lifetime(), 1, 0)],
)
def test_other_likelihoods_follow_the_units(likelihood, outputs, shift):
    x, y = rows()
    y = y.exp()
    plain = fit(lb.mlp(2, (), outputs, seed=0), (x, y), None, likelihood)
    other = fit(lb.mlp(2, (), outputs, seed=0), (X_SHIFT + X_SCALE * x, 1e6 * (y + shift)), None, likelihood)
    expected, found = plain.predictive(x), other.predictive(X_SHIFT + X_SCALE * x)
    torch.testing.assert_close(found.mean / 1e6 - shift, expected.mean, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(found.std / 1e6, expected.std, rtol=1e-3, atol=0)


def test_classes_follow_the_inputs_units():
    x, y = rows()
    labels = y[:, 0] > 0
    plain, other = (fit(lb.mlp(2, 3, 1, seed=0), (own, labels), None, lb.Bernoulli()) for own in (x, raw_rows()[0]))
    torch.testing.assert_close(other.predictive(raw_rows()[0]).probs, plain.predictive(x).probs, atol=1e-3, rtol=0)


def test_a_wild_target_does_not_set_the_scale_under_student_t_noise():
    x, y = rows(80)
    wild = y.index_fill(0, torch.tensor([3, 9]), 99_999.0)
    post = fit(lb.mlp(2, 3, 1, seed=0), (x, wild), None, lb.StudentT())
    assert (post.predictive(x).mean - y).square().mean().sqrt() < 0.25


@pytest.mark.parametrize("groups", ["all", "tensor", "ard"])
def test_targets_with_no_signal_keep_the_error_of_their_mean(groups):
    x, y = rows(200)[0], 100 + torch.arange(200.0).square().sin().double()
    post = fit(lb.mlp(2, (), 1, seed=0), (x, y), None, lb.Gaussian(), lb.Prior(groups=groups))
    found = post.predictive(x.mean(0, keepdim=True)).epistemic_variance.sqrt()
    assert float(found) == pytest.approx(float(y.std()) / 200**0.5, rel=0.06)


@pytest.mark.parametrize(
    ("prior", "method"),
    [
        (lb.Prior(1.0), lb.Laplace()),
        (lb.Prior(), lb.Laplace(tune=lb.Evidence(fixed="alpha"))),
        (lb.Prior(), lb.Laplace(optimizer=None)),
    ],
)
def test_a_stated_or_held_alpha_and_kept_weights_give_the_textbook(prior, method):
    x, y = rows()
    x = 1 + 3 * x
    post = fit(lb.mlp(2, (), 1, seed=0), (x, 2 + y), method, lb.Gaussian(), prior)
    design = torch.cat([x, torch.ones(40, 1)], 1)
    torch.testing.assert_close(post.covariance().inverse(), post.beta * design.T @ design + post.alpha * torch.eye(3))


def test_a_trained_perceptron_is_a_start_in_the_users_units(post):
    again = fit(post.model.to_module(), raw_rows(outputs=2), lb.Laplace(calibrate=False))
    assert again.history[0].log_evidence > post.log_evidence - 15
    assert again.log_evidence == pytest.approx(post.log_evidence, abs=1)


def test_a_float32_network_with_no_bias_takes_times_in_seconds():
    x, y = rows()
    design = torch.cat([1e6 * x, torch.full((40, 1), 1e9)], 1)
    post = fit(nn.Linear(3, 1, bias=False), (design.numpy(), y.numpy()))
    expected = torch.linalg.lstsq(design / 1e6, y).solution[:, 0] / 1e6
    assert ((post.model.weights - expected).abs() < 0.2 * post.std()["weight"][0]).all()


@pytest.mark.parametrize("hidden", [(), 3])
def test_another_module_is_warned_of_an_offset(hidden):
    class Wrapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = lb.mlp(2, hidden, 1, seed=0)

        def forward(self, x):
            return self.layers(x)

    x, y = rows()
    with pytest.warns(lb.FitWarning, match="far from centred .column 1"):
        fit(Wrapped(), (x * x.new_tensor([1, 0.25]) + x.new_tensor([0, 7.4]), y))


@pytest.mark.parametrize("method", [lb.Laplace(), lb.HMC(warmup=20, samples=20)])
@pytest.mark.filterwarnings("ignore::laplacebnn.ConvergenceWarning")
def test_exact_copies_count_once(method):
    x, y = raw_rows()
    repeats = 1 + torch.arange(40) % 3
    once = fit(lb.mlp(2, (), 1, seed=0), (x, y), method)
    copied = fit(lb.mlp(2, (), 1, seed=0), (x.repeat_interleave(repeats, 0), y.repeat_interleave(repeats, 0)), method)
    torch.testing.assert_close(copied.predictive(x).std, once.predictive(x).std)
    assert "39 exact copies" in repr(copied)
    assert "copies" not in repr(once)


def test_rounded_replicates_and_counts_all_count():
    random = np.random.default_rng(0)
    dose = np.repeat(np.arange(12.0), 10)
    y = np.round(dose + random.normal(size=120))
    slope_error = np.polyfit(dose, y, 1, cov=True)[1][0, 0] ** 0.5
    assert float(fit(lb.mlp(1, (), 1, seed=0), (dose, y)).std()["0.weight"]) == pytest.approx(slope_error, rel=0.01)
    counts = fit(lb.mlp(1, (), 1, seed=0), (dose, dose // 2), None, lb.Poisson())
    assert "copies" not in repr(counts)


def test_evidences_of_different_rows_are_not_ranked():
    x, y = (part.repeat(2, 1) for part in rows())
    line = lb.mlp(2, (), 1, seed=0)
    with pytest.raises(ValueError, match="exact copies"), pytest.warns(lb.FitWarning, match="Each row appears"):
        lb.rank_models({"default": lb.Model(line), "stated": lb.Model(line, prior=lb.Prior(2.0))}, (x, y))
