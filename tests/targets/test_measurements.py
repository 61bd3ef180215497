"""Known errors, limits and the parameters of a likelihood, against published values and direct optimisation."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, optimize, stats

import laplacebnn as lb
from tests.problems import AS_GIVEN, close, plane, randn, small_model

FLAT = lb.Prior(alpha=1e-10)
HOLD_ALPHA = lb.Laplace(tune=lb.Evidence(fixed="alpha"))


def linear(inputs, likelihood, outputs=1):
    return lb.Model(lb.mlp(inputs, (), outputs, seed=0), likelihood, FLAT)


def test_the_bcg_trials_give_the_reml_estimate(data_folder):
    table = pd.read_csv(data_folder / "small" / "bcg.csv")
    model = lb.Model(torch.nn.Linear(1, 1, bias=False).double(), lb.Gaussian(), FLAT)
    post = lb.fit(model, (np.ones(len(table)), lb.Targets(table.log_risk_ratio, sigma=table.sigma)), HOLD_ALPHA)
    assert 1 / post.beta == pytest.approx(0.313243, abs=1e-6)
    assert post.model.weights.item() == pytest.approx(-0.714532, abs=1e-6)
    assert post.std()["weight"].item() == pytest.approx(0.179782, abs=1e-6)
    assert "scatter beyond sigma 0.5597" in repr(post)


def test_the_affairs_data_give_the_tobit_estimates(data_folder):
    x = pd.read_csv(data_folder / "small" / "affairs.csv")
    y = x.pop("affairs")
    data = (x, lb.Targets(y, left_censored=y <= 0))
    post = lb.fit(linear(5, lb.Gaussian(8.24708**-2)), data, lb.Laplace(tune=None))
    expected = [-0.17933, 0.55414, -1.68622, 0.32605, -2.28497, 8.1742]
    assert post.model.weights.tolist() == pytest.approx(expected, abs=5e-5)
    assert post.history[-1].error == pytest.approx(705.5762, abs=1e-4)
    assert lb.fit(linear(5, lb.Gaussian()), data, HOLD_ALPHA).beta ** -0.5 == pytest.approx(8.247, rel=0.03)


@pytest.fixture
def quine(data_folder):
    table = pd.read_csv(data_folder / "small" / "quine.csv")
    return pd.get_dummies(table.drop(columns="Days"), drop_first=True), table.Days


def test_quine_gives_the_negative_binomial_estimates(quine):
    post = lb.fit(
        linear(6, lb.NegativeBinomial(1.2749)), quine, lb.Laplace(tune=lb.Evidence(fixed=("alpha", "dispersion")))
    )
    assert post.history[-1].error == pytest.approx(546.5755, abs=1e-4)
    post = lb.fit(linear(6, lb.NegativeBinomial()), quine, HOLD_ALPHA)
    assert post.model.likelihood.dispersion == pytest.approx(1.2103, abs=1e-4)
    assert lb.compare({"fit": post}, quine)["fit"]["coverage"] > 0.93
    assert "dispersion" in repr(post)


@pytest.mark.parametrize("method", [lb.Laplace(), lb.Laplace(tune=None), lb.VI()], ids=["evidence", "fixed", "vi"])
def test_poisson_warns_of_overdispersion(quine, method):
    with pytest.warns(lb.FitWarning, match="overdispersed.*NegativeBinomial"):
        lb.fit(linear(6, lb.Poisson()).replace(alpha=1.0), quine, method)


def test_true_poisson_counts_give_no_warning_and_a_large_dispersion():
    x = randn(400, 1)
    y = torch.poisson((1 + x / 2).exp(), torch.Generator().manual_seed(1))
    poisson = lb.fit(small_model(1, (), 1, lb.Poisson()), (x, y))
    other = lb.fit(small_model(1, (), 1, lb.NegativeBinomial()), (x, y))
    assert other.converged and other.model.likelihood.dispersion > 30
    assert other.log_evidence == pytest.approx(poisson.log_evidence, abs=1)


def exact_evidence(x, y, noise_variances, alpha):
    design = np.c_[x, np.ones(len(x))]
    return stats.multivariate_normal(cov=design @ design.T / alpha + np.diag(noise_variances)).logpdf(y)


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e4])
@pytest.mark.parametrize("by_tuning", [False, True])
def test_the_scatter_beyond_sigma_maximises_the_exact_evidence(unit, by_tuning):
    x, y = (tensor.numpy() for tensor in plane(25))
    sigma = unit * 0.4 * randn(25, seed=5).abs().numpy()
    y = unit * y[:, 0] + sigma * randn(25, seed=6).numpy()
    best = optimize.minimize(
        lambda u: -exact_evidence(x, y, sigma**2 + np.exp(-u[1]), np.exp(u[0])),
        [-2 * math.log(unit)] * 2,
        method="Nelder-Mead",
        options={"xatol": 1e-8, "fatol": 1e-12},
    )
    data = (x, lb.Targets(y, sigma=sigma))
    post = lb.fit(small_model(3, (), alpha=unit**-2), data)
    if by_tuning:
        post = lb.tune(lb.fit(post.model.replace(alpha=5 * post.alpha, beta=post.beta / 7), data, AS_GIVEN))
    close([math.log(post.alpha), math.log(post.beta)] - best.x + 1, [1, 1], 1e-5)
    close(post.log_evidence, -best.fun)


def test_the_evidence_at_another_beta_is_computed_again():
    x, y = plane(25)
    data = (x, lb.Targets(y, sigma=randn(25).abs()))
    post = lb.fit(small_model(3, ()), data, AS_GIVEN)
    close(post.log_evidence_at(beta=2.0), lb.fit(post.model.replace(beta=2.0), data, AS_GIVEN).log_evidence)


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
@pytest.mark.parametrize("likelihood", [lb.Gaussian([10, 10]), lb.StudentT(), lb.LogNormal()])
def test_a_sigma_of_zero_changes_nothing(likelihood, structure):
    x, y = plane(30, outputs=2)
    y = y.exp() if isinstance(likelihood, lb.LogNormal) else y
    model = small_model(3, (), 2, likelihood)
    plain, known = (lb.fit(model, (x, t), lb.Laplace(structure=structure)) for t in (y, lb.Targets(y, sigma=0)))
    close(known.model.betas, plain.model.betas, 1e-6)
    close(known.log_evidence, plain.log_evidence, 1e-7)


def line_with_errors(scatter, rows=60):
    x = randn(rows, 1)
    sigma = 0.1 + 0.2 * randn(rows, seed=1).abs()
    return x, lb.Targets(1 + 2 * x[:, 0] + scatter * sigma * randn(rows, seed=2), sigma=sigma)


def test_with_an_infinite_beta_the_fit_is_weighted_least_squares():
    x, y = line_with_errors(1.0)
    post = lb.fit(linear(1, lb.Gaussian(math.inf)), (x, y), HOLD_ALPHA)
    weights, covariance = np.polyfit(x[:, 0], y.values, 1, w=1 / y.sigma.numpy(), cov="unscaled")
    close(post.model.weights, weights)
    close(post.covariance(), covariance)
    chi_square = ((y.values.numpy() - np.polyval(weights, x[:, 0].numpy())) ** 2 / y.sigma.numpy() ** 2).sum()
    assert f"reduced chi-square  {chi_square / 58:.3g} on 58.0 degrees" in repr(post)
    assert post.beta == math.inf
    predictive = post.predictive(x)
    close(predictive.variance, predictive.output_variance)
    std = (predictive.variance[:, 0] + y.sigma**2).sqrt()
    close(predictive.log_prob(y), torch.distributions.Normal(predictive.mean[:, 0], std).log_prob(y.values))
    in_two = lb.fit(post.model, (x[:20], y[:20]), HOLD_ALPHA).update((x[20:], y[20:]))
    assert f"{chi_square / 58:.3g} on 58.0" in repr(in_two)


@pytest.mark.parametrize(("scatter", "message"), [(2.0, "scatter more"), (0.4, "scatter less")])
def test_an_implausible_chi_square_is_warned_of(scatter, message):
    with pytest.warns(lb.FitWarning, match=f"chi-square.*{message}"):
        lb.fit(small_model(1, (), 1, lb.Gaussian(math.inf)), line_with_errors(scatter))


def test_no_scatter_beyond_sigma_converges_to_none():
    data = line_with_errors(0.9)
    post = lb.fit(small_model(1, ()), data)
    assert post.converged and post.beta > 1e4
    close(post.log_evidence, lb.fit(small_model(1, (), 1, lb.Gaussian(math.inf)), data).log_evidence, 1e-4)


def test_vi_learns_the_scatter_beyond_sigma():
    data = line_with_errors(2.0)
    post = lb.fit(small_model(1, ()), data, lb.VI("full_rank", learn_beta=True))
    assert post.beta == pytest.approx(lb.fit(small_model(1, ()), data, HOLD_ALPHA).beta, rel=0.05)


class Lifetime(lb.Likelihood):
    tuned_parameters = ("shape",)

    def __init__(self, shape=1.0):
        self.shape = shape

    def distribution(self, output):
        return torch.distributions.Weibull(output.exp(), self.shape)


def scipy_cases():
    """For each likelihood: the scipy distribution of an output, with a sigma where it takes one."""
    return {
        "Gaussian": (lb.Gaussian(4.0), lambda f, s: stats.norm(f, np.sqrt(0.25 + s**2))),
        "StudentT": (lb.StudentT(4.0, dof=5), lambda f, s: stats.t(5, f, np.sqrt(0.25 + s**2))),
        "LogNormal": (lb.LogNormal(4.0), lambda f, s: stats.lognorm(np.sqrt(0.25 + s**2), scale=np.exp(f))),
        "Poisson": (lb.Poisson(), lambda f, s: stats.poisson(np.exp(f))),
        "NegativeBinomial": (lb.NegativeBinomial(2.0), lambda f, s: stats.nbinom(2, 2 / (2 + np.exp(f)))),
        "Lifetime": (Lifetime(1.5), lambda f, s: stats.weibull_min(1.5, scale=np.exp(f))),
    }


def scipy_terms(distribution, y, left, right):
    is_count = hasattr(distribution.dist, "pmf")
    density = distribution.logpmf(y) if is_count else distribution.logpdf(y)
    return np.where(left, distribution.logcdf(y), np.where(right, distribution.logsf(y - is_count), density))


def mixed_targets(likelihood):
    y = np.array([1.0, 2, 3, 1, 4, 2])
    left, right = np.arange(6) % 3 == 1, np.arange(6) % 3 == 2
    sigma = np.linspace(0.1, 0.6, 6) if likelihood.has_beta else None
    targets = lb.Targets(y, sigma=sigma, left_censored=left, right_censored=right)
    return y, left, right, np.zeros(6) if sigma is None else sigma, targets


@pytest.mark.parametrize("name", scipy_cases())
def test_the_terms_and_the_curvature_of_limits(name):
    likelihood, of_output = scipy_cases()[name]
    y, left, right, sigma, targets = mixed_targets(likelihood)
    # Each row has a weight of its own, so that the posterior shows each row's curvature.
    model = lb.Model(torch.nn.Linear(6, 1, bias=False).double(), likelihood).replace(weights=0.5 + randn(6) / 3)
    f = model.weights.numpy()

    def terms(shift):
        return scipy_terms(of_output(f + shift, sigma), y, left, right)

    post = lb.fit(model, (torch.eye(6), targets), AS_GIVEN)
    close(post.history[-1].error, f @ f / 2 - terms(0).sum())
    observed = (2 * terms(0) - terms(1e-3) - terms(-1e-3)) / 1e-6
    limits = left | right
    close((1 / post.covariance().diagonal() - 1)[limits], observed.clip(min=0)[limits], 1e-5)
    exact = lb.fit(model, (torch.eye(6), targets), lb.Laplace(curvature="exact", optimizer=None, tune=None))
    close(1 / exact.covariance().diagonal() - 1, observed.clip(min=0), 1e-5)
    f = lb.fit(model, (torch.eye(6), targets), lb.Laplace(tune=None)).model.weights.numpy()
    close((terms(1e-5) - terms(-1e-5)) / 2e-5, f, 1e-5)


@pytest.mark.parametrize("name", scipy_cases())
def test_a_prediction_scores_sigma_limits_and_gaps(name):
    likelihood, of_output = scipy_cases()[name]
    y, left, right, sigma, targets = mixed_targets(likelihood)
    x = randn(6, 1)
    predictive = lb.fit(small_model(1, (), 1, likelihood), (x, y), AS_GIVEN).predictive(x)
    mean, std = predictive.output_mean[:, 0].numpy(), predictive.output_variance[:, 0].sqrt().numpy()
    density = integrate.quad_vec(
        lambda z: np.exp(scipy_terms(of_output(mean + std * z, sigma), y, left, right)) * stats.norm.pdf(z), -9, 9
    )
    close(predictive.log_prob(targets), np.log(density[0]), 1e-6)
    weight = torch.tensor([0, 3, 0.5, 0, 1, 1])
    close(predictive.log_prob(lb.Targets(y, weight=weight)), predictive.log_prob(y) * (weight > 0))


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_prediction_of_several_outputs_is_joint_over_those_that_are_there(calibrated):
    x, y = plane(8, 2, 3)
    post = lb.fit(small_model(2, (2,), 3, lb.Gaussian([20, 30, 40]), alpha=0.3), (x, y), AS_GIVEN)
    dof = 5.0 if calibrated else math.inf
    predictive = post.predictive(x[:1] + 1)
    mixture = predictive._chunks[0].mixture()
    mixture.calibration = lb.Calibration(spread=1.5, dof=dof) if calibrated else lb.Calibration()
    mean = predictive.mean[0].numpy()
    scale = mixture.calibration.spread * (post.output_covariance(x[:1] + 1).numpy() + np.diag(1 / post.beta.numpy()))
    scale += np.diag([0.04, 0, 0.09])
    joint = stats.multivariate_t(mean[[0, 2]], scale[[0, 2]][:, [0, 2]], df=min(dof, 1e9))
    values = mean + [0.3, np.nan, -0.2]
    known = {"weight": [[1, 0, 2]], "sigma": [[0.2, 0, 0.3]]}
    close(predictive.log_prob(lb.Targets([values], **known)), [joint.logpdf(values[[0, 2]])], 1e-5)
    tail = integrate.quad(lambda value: joint.pdf([values[0], value]), values[2], np.inf)[0]
    close(predictive.log_prob(lb.Targets([values], right_censored=[[0, 0, 1]], **known)), [np.log(tail)], 1e-5)
    if not calibrated:
        both = stats.multivariate_normal(joint.loc, joint.shape).logcdf(values[[0, 2]])
        close(predictive.log_prob(lb.Targets([values], left_censored=[[1, 0, 1]], **known)), [both], 5e-3)


def test_heteroscedastic_noise_adds_to_sigma():
    model = lb.Model(torch.nn.Linear(1, 2, bias=False).double(), lb.HeteroscedasticGaussian()).replace(
        weights=[0.2, -1]
    )
    targets = lb.Targets([0.5, 0.1], sigma=[0.3, 0.4], left_censored=[False, True])

    def limit(w):
        return stats.norm.logcdf(0.1, w[0], np.sqrt(np.exp(w[1]) + 0.16))

    post = lb.fit(model, (torch.ones(2), targets), AS_GIVEN)
    w = model.weights.numpy()
    variance = np.exp(-1) + 0.09
    close(post.history[-1].error, w @ w / 2 - stats.norm.logpdf(0.5, 0.2, variance**0.5) - limit(w))
    steps = 1e-3 * np.eye(2)
    observed = -np.array(
        [[limit(w + a + b) - limit(w + a - b) - limit(w - a + b) + limit(w - a - b) for a in steps] for b in steps]
    )
    hessian = observed / 4e-6 + np.diag([1 / variance, (np.exp(-1) / variance) ** 2 / 2])
    values, vectors = np.linalg.eigh(observed / 4e-6)
    hessian += vectors * (-values).clip(min=0) @ vectors.T
    close(post.covariance().inverse(), hessian + np.eye(2), 1e-5)


def test_a_log_normal_is_a_gaussian_on_the_logarithm_with_the_jacobian():
    x, logs = plane(30)
    gaussian = lb.fit(small_model(3, ()), (x, logs))
    post = lb.fit(small_model(3, (), 1, lb.LogNormal()), (x, logs.exp()))
    close(post.beta, gaussian.beta)
    close(post.log_evidence, gaussian.log_evidence - logs.sum())
    of_logs, predictive = gaussian.predictive(x), post.predictive(x)
    expected = stats.lognorm(of_logs.std.numpy(), scale=of_logs.mean.exp().numpy())
    close(predictive.mean, expected.mean())
    close(predictive.variance, expected.var())
    close(predictive.quantile(0.9), expected.ppf(0.9))
    close(predictive.entropy(), expected.entropy()[:, 0])
    close(predictive.log_prob(logs.exp()), expected.logpdf(logs.exp())[:, 0])
    close(predictive.sample(20_000, seed=0).log().std(0), of_logs.std, 0.03)
    ranking = lb.rank_models({"log": post.model, "plain": gaussian.model}, (x, logs.exp()))
    assert ranking.best == "log"


class GammaOfUnknownShape(lb.Likelihood):
    tuned_parameters = ("concentration",)
    concentration = 1.0

    def distribution(self, output):
        return torch.distributions.Gamma(self.concentration, self.concentration * (-output).exp())


def test_the_evidence_chooses_a_users_own_parameter():
    x = randn(30, 2)
    y = torch.tensor(stats.gamma(5, scale=x[:, 0].exp() / 5).rvs(random_state=0))
    post = lb.fit(linear(2, GammaOfUnknownShape()), (x, y), HOLD_ALPHA)
    mean = post.predictive(x).output_mean[:, 0].exp().numpy()

    def negative_evidence(shape):  # the curvature is the shape times X'X
        return 1.5 * np.log(shape) - stats.gamma(shape, scale=mean / shape).logpdf(y).sum()

    best = optimize.minimize_scalar(negative_evidence, bounds=(0.1, 50), options={"xatol": 1e-9}).x
    assert post.model.likelihood.concentration == pytest.approx(best, rel=1e-5)
    held = lb.fit(
        linear(2, GammaOfUnknownShape()), (x, y), lb.Laplace(tune=lb.Evidence(fixed=("alpha", "concentration")))
    )
    assert held.model.likelihood.concentration == 1


def test_a_users_own_parameter_with_limits_and_a_sampled_curvature(tmp_path):
    x = randn(300, 1)
    times = torch.tensor(stats.weibull_min(2.5, scale=(x[:, 0] / 2).exp()).rvs(random_state=0))
    post = lb.fit(small_model(1, (), 1, Lifetime()), (x, lb.Targets(times.clamp(max=1.3), right_censored=times > 1.3)))
    assert post.model.likelihood.shape == pytest.approx(2.5, rel=0.12)
    lb.save(post, tmp_path / "post")
    assert lb.load(tmp_path / "post", likelihood=Lifetime()).model.likelihood.shape == post.model.likelihood.shape


def simulated(kind, rows, seed):
    """Inputs, targets as they were recorded, and new targets as they truly are."""
    random = np.random.default_rng(seed)
    x = random.uniform(-1.7, 1.7, rows)
    f = np.sin(1.5 * x)
    y = f + 0.3 * random.normal(size=rows)
    if kind == "weights":
        counts = random.poisson(1.0, rows)
        return x, lb.Targets(np.where(counts > 0, y, np.nan), weight=counts > 0), y
    if kind == "sigma":
        sigma = random.uniform(0.05, 1.0, rows)
        return x, lb.Targets(y + sigma * random.normal(size=rows), sigma=sigma), y
    if kind == "limits":
        return x, lb.Targets(y.clip(-0.7, 0.9), left_censored=y < -0.7, right_censored=y > 0.9), y
    if kind == "LogNormal":
        return x, np.exp(y), np.exp(y)
    counts = random.negative_binomial(3, 3 / (3 + np.exp(4 + f)))
    return x, counts, counts


@pytest.mark.parametrize(
    "kind", ["weights", "sigma", "limits", "LogNormal", pytest.param("NegativeBinomial", marks=pytest.mark.slow)]
)
def test_intervals_cover_simulated_data(kind):
    model = lb.Model(lb.mlp(1, 8, 1, seed=0), getattr(lb, kind, lb.Gaussian)())
    covered = []
    for seed in range(4):
        post = lb.fit(model, simulated(kind, 400, seed)[:2])
        x, recorded, y = simulated(kind, 500, 100 + seed)
        covered.append([lb.compare({"fit": post}, (x, targets))["fit"]["coverage"] for targets in (y, recorded)])
    assert all(0.93 < share < 0.97 for share in np.mean(covered, 0))
