"""The evidence loop on networks with hidden layers."""

import pytest
import torch

import laplacebnn as lb
from tests import reference
from tests.problems import blobs, close, randn, small_model, wave


def dense_terms(post, x, y):
    """The gradient of E and the matrix A at the returned values, for one alpha."""
    output, slopes = reference.jacobian(post.model.to_module(), x)
    slopes, weights = slopes[:, 0], post.model.weights
    gradient = post.beta * slopes.T @ (output - y)[:, 0] + post.alpha * weights
    return gradient, post.beta * slopes.T @ slopes + post.alpha * torch.eye(len(weights)), output - y


@pytest.mark.parametrize("optimizer", ["cg", lb.CG(matrix_free=True), "lbfgs", lb.Adam(steps=30)], ids=str)
def test_default_returns_the_mode_and_its_evidence(optimizer):
    x, y = wave()
    post = lb.fit(small_model(alpha=1.0), (x, y), lb.Laplace(optimizer=optimizer))
    gradient, precision, residual = dense_terms(post, x, y)
    assert post.converged
    assert gradient @ torch.linalg.solve(precision, gradient) / 2 < 0.01
    close(post.gradient_norm, gradient.norm(), 1e-6)
    weights, alpha, beta = post.model.weights, post.alpha[0], torch.tensor(post.beta, dtype=torch.float64)
    error = beta / 2 * residual.square().sum() + alpha / 2 * weights @ weights
    constants = len(weights) / 2 * alpha.log() + len(x) / 2 * (beta / (2 * torch.pi)).log()
    close(post.log_evidence, -error - precision.logdet() / 2 + constants)
    assert post.history[-1].log_evidence == post.log_evidence


def test_keep_last_ends_at_the_textbook_fixed_point():
    x, y = wave()
    post = lb.fit(small_model(alpha=1.0), (x, y), lb.Laplace(tune=lb.Evidence(keep="last")))
    _, precision, residual = dense_terms(post, x, y)
    gamma = (1 - post.alpha / torch.linalg.eigvalsh(precision)).sum()
    close(post.gamma[0], gamma)
    close(post.alpha[0], gamma / post.model.weights.square().sum(), 2e-3)
    close(1 / post.beta, residual.square().sum() / (len(x) - gamma), 2e-3)


def test_noise_is_recovered_intervals_cover_and_error_bars_widen():
    post = lb.fit(small_model(1, (12,)), wave(300, 1, noise=0.2))
    assert post.beta**-0.5 == pytest.approx(0.2, rel=0.1)
    x, y = wave(4000, 1, noise=0.2, seed=1)
    low, high = post.predictive(x).interval(0.95)
    assert 0.93 < ((low < y) & (y < high)).double().mean() < 0.97
    near, far = post.predictive([0.0, 6.0]).epistemic_variance
    assert far > 30 * near


def test_ard_switches_off_inputs_that_are_noise():
    post = lb.fit(small_model(4, (8,), groups="ard"), wave(150, 4))
    assert post.groups[:2] == ("0.weight[:, 0]", "0.weight[:, 1]")
    assert post.alpha.isfinite().all()
    assert (post.alpha[1:4] > 100 * post.alpha[0]).all()


def test_a_beta_per_output_recovers_both_noise_levels():
    x = randn(300, 1)
    y = torch.cat([x.sin(), x], 1) + randn(300, 2, seed=1) * torch.tensor([0.1, 2.0])
    post = lb.fit(small_model(1, (8,), 2, lb.Gaussian([10.0, 10.0])), (x, y))
    assert post.beta.rsqrt().tolist() == pytest.approx([0.1, 2.0], rel=0.12)


def test_a_fast_wave_does_not_collapse_to_a_constant():
    x = torch.linspace(-1.7, 1.7, 200, dtype=torch.float64)[:, None]
    y = 1.4 * (8 * x).sin() + 0.1 * randn(200, 1)
    assert lb.fit(small_model(1, (20,)), (x, y)).beta ** -0.5 < 0.15


def test_pure_noise_stays_constant():
    x, y = randn(100, 2), randn(100, 1, seed=1)
    with pytest.warns(lb.FitWarning, match="is a constant"):
        pred = lb.fit(small_model(), (x, y)).predictive(x)
    assert pred.mean.std() < 0.15
    assert pred.std.mean().item() == pytest.approx(y.std().item(), rel=0.1)


def test_fixed_and_warmup_hold_what_they_name():
    method = lb.Laplace(tune=lb.Evidence(fixed=("beta",), warmup=5))
    post = lb.fit(small_model(likelihood=lb.Gaussian(80.0), alpha=0.3), wave(), method)
    assert {entry.beta for entry in post.history} == {80.0}
    assert [float(entry.alpha) for entry in post.history[:5]] == [0.3] * 5
    assert post.alpha != 0.3


def test_tune_reaches_each_groups_fixed_point():
    tuned = lb.tune(lb.fit(small_model(alpha=1.0, groups="layer"), wave(noise=0.02)))
    assert tuned.alpha[1] == pytest.approx(float(tuned.gamma[1] / tuned.model.weights[18:].square().sum()))


@pytest.mark.parametrize("classes", [2, 3])
def test_classifiers_come_near_the_best_possible_loss(classes):
    outputs, likelihood = (1, lb.Bernoulli()) if classes == 2 else (3, lb.Categorical())
    post = lb.fit(small_model(2, (6,), outputs, likelihood), blobs(240, classes))
    x, y = blobs(3000, classes, seed=1)
    centres = torch.stack([x[y == label].mean(0) for label in range(classes)])
    best = torch.nn.functional.cross_entropy(-torch.cdist(x, centres).square() / (2 * 0.8**2), y)
    assert post.beta is None
    assert -post.predictive(x).log_prob(y).mean() < best + 0.05


def test_a_relu_network_gets_adam():
    post = lb.fit(lb.Model(lb.mlp(1, 10, 1, activation="relu", seed=0)), wave(100, 1))
    assert "adam" in repr(post)
    assert post.converged
    assert post.beta**-0.5 == pytest.approx(0.1, rel=0.25)


def test_a_search_cut_short_says_so():
    with pytest.warns(lb.ConvergenceWarning, match="gradient norm"):
        post = lb.fit(
            small_model(likelihood=lb.Gaussian(1e4)), wave(), lb.Laplace(optimizer=lb.CG(max_steps=1), tune=None)
        )
    assert not post.converged
    assert "NOT converged" in repr(post)


def test_interpolating_the_rows_is_warned_of():
    with pytest.warns(lb.FitWarning) as caught:
        model = small_model(3, (20,), 1, lb.Gaussian(1e4), alpha=0.1)
        lb.fit(model, wave(12, 3, noise=0.001), lb.Laplace(tune=lb.Evidence(fixed="alpha", max_rounds=40)))
    assert any("gamma" in str(warning.message) for warning in caught)
