"""A user's own likelihood gets its own curvature, beta and predictions, and never its parent's formulas."""

import math

import pytest
import torch
from scipy import optimize
from torch import distributions
from torch.nn import functional

import laplacebnn as lb
from tests.problems import close, randn

X = randn(200, 1, seed=3)
DESIGN = functional.pad(X, (0, 1), value=1)
Y = 2 * X + 0.5 * randn(200, 1, seed=4)
HOLD = lb.Laplace(tune=None)


def line(likelihood, outputs=1):
    return lb.Model(lb.mlp(1, (), outputs, seed=0), likelihood, lb.Prior(1.0))


def covariance(information, alpha=1.0):
    """Of the slope and the intercept, where each row has this information on its output."""
    return torch.linalg.inv((information * DESIGN).T @ DESIGN + alpha * torch.eye(2))


def normal(self, output):
    return distributions.Normal(output, self.beta_like(output).rsqrt())


class NormalMixin:
    distribution = normal


class ByMixin(NormalMixin, lb.StudentT):
    pass


class Heavy(lb.Gaussian):
    def __init__(self, dof):
        super().__init__()
        self.dof = dof

    def distribution(self, output):
        return distributions.StudentT(self.dof, output, self.beta**-0.5)


class Censored(lb.Gaussian):
    """A target of 0 means at most 0."""

    def log_prob(self, output, y):
        below = torch.special.log_ndtr(-output * self.beta**0.5)[:, 0]
        return below.where(y[:, 0] <= 0, super().log_prob(output, y))


@pytest.mark.parametrize(("own", "library"), [(ByMixin(), lb.Gaussian()), (Heavy(3.0), lb.StudentT(dof=3.0))])
def test_a_new_distribution_gives_the_fit_of_that_distribution(own, library):
    found, expected = (lb.fit(line(likelihood), (X[:60], Y[:60])) for likelihood in (own, library))
    close(found.beta, expected.beta, 1e-3)
    close(found.covariance(), expected.covariance(), 0.02)
    close(found.log_evidence, expected.log_evidence, 1e-3)
    close(found.predictive(X[:3]).variance, expected.predictive(X[:3]).variance, 1e-3)
    close(found.predictive(X[:3]).log_prob(Y[:3] + 2), expected.predictive(X[:3]).log_prob(Y[:3] + 2), 1e-2)


@pytest.mark.parametrize("searched", [True, False])
def test_an_overridden_log_prob_sets_the_curvature_and_beta(searched):
    y = Y.clamp(min=0)
    post = lb.fit(line(Censored()), (X, y))
    if not searched:
        post = lb.fit(post.model.replace(beta=100.0), (X, y), lb.Laplace(optimizer=None))

    def error(weights, beta):
        return -Censored(beta).log_prob(DESIGN @ weights[:, None], y).sum()

    weights = post.model.weights
    hessian = torch.autograd.functional.hessian(lambda w: error(w, post.beta), weights)
    close(post.covariance(), torch.linalg.inv(hessian + post.alpha * torch.eye(2)), 1e-6)
    best = optimize.minimize_scalar(lambda beta: float(error(weights, beta)), bounds=(0.1, 100)).x
    assert post.beta == pytest.approx(best, rel=0.03)


def test_a_subclass_that_changes_no_formula_keeps_the_shortcuts():
    class Named(lb.Gaussian):
        label = "mine"

    assert Named.predictive is lb.Gaussian.predictive and Named.statistics is lb.Gaussian.statistics


def test_a_subclass_of_a_classifier_predicts_by_its_own_distribution():
    class Halved(lb.Bernoulli):
        def distribution(self, output):
            return distributions.Bernoulli(logits=output / 2)

    post = lb.fit(line(Halved()), (X, Y > 1), HOLD)
    probs = (DESIGN @ post.model.weights[:, None] / 2).sigmoid()
    close(post.covariance(), covariance(probs * (1 - probs) / 4), 1e-6)
    expected = (post.sample_outputs(X[:5], 20_000, seed=0) / 2).sigmoid().mean(0)
    close(post.predictive(X[:5]).probs, expected, 0.01)


class Shifted(distributions.Normal):
    """Its location is three times what torch's divergence would take it for."""

    def log_prob(self, value):
        return super().log_prob(value - 2 * self.loc)

    def sample(self, sample_shape=()):
        return super().sample(sample_shape) + 2 * self.loc


class Unsampled(distributions.Distribution):
    def __init__(self, mean):
        super().__init__(mean.shape, validate_args=False)
        self.normal = distributions.Normal(mean, 0.5)

    def log_prob(self, value):
        return self.normal.log_prob(value)


def moved(output):
    steps = [distributions.AffineTransform(output, 0.5, cache_size=1), distributions.ExpTransform(cache_size=1)]
    return distributions.TransformedDistribution(distributions.Normal(torch.zeros_like(output), 1.0), steps)


#: A distribution, and its Fisher information in the output.
DISTRIBUTIONS = {
    "a transform that holds the output": (moved, 4.0),
    "weibull": (lambda output: distributions.Weibull(output.exp(), 3.0), 9.0),
    "gumbel": (lambda output: distributions.Gumbel(output, 2.0), 0.25),
    "a subclass of Normal": (lambda output: Shifted(output, 1.0), 9.0),
    "no sampler and no support": (Unsampled, 4.0),
}


def likelihood_of(make):
    return type("Own", (lb.Likelihood,), {"distribution": staticmethod(make)})()


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_any_distribution_has_its_fisher_information(name):
    make, information = DISTRIBUTIONS[name]
    post = lb.fit(line(likelihood_of(make)), (X, (0.3 * Y).exp()), lb.Laplace(optimizer=None, tune=None))
    close(post.covariance(), covariance(information), 0.03)


def test_a_distribution_without_moments_has_a_predictive_mean_and_variance():
    post = lb.fit(line(likelihood_of(moved)), (X, Y.exp()), HOLD)
    predictive = post.predictive(X[:3])
    expected = distributions.LogNormal(predictive.output_mean, (predictive.output_variance + 0.25).sqrt())
    close(predictive.mean, expected.mean, 1e-5)
    close(predictive.variance, expected.variance, 1e-5)


class Absolute(lb.Likelihood):
    def distribution(self, output):
        return distributions.Normal(output, 1.0)

    def log_prob(self, output, y):
        return -(output - y).abs().sum(1) - math.log(2)


class IgnoresBeta(lb.Gaussian):
    def distribution(self, output):
        return distributions.Normal(output, 0.5)


@pytest.mark.parametrize(("likelihood", "message"), [(Absolute(), "no second derivative"), (IgnoresBeta(), "no beta")])
def test_a_likelihood_that_would_give_wrong_error_bars_is_refused(likelihood, message):
    with pytest.raises(ValueError, match=message):
        lb.fit(line(likelihood), (X, Y))
