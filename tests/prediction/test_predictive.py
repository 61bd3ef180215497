import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import laplacebnn as lb
from laplacebnn.likelihoods.categorical import pairwise_log_probs
from tests import reference
from tests.problems import AS_GIVEN, blobs, close, randn, small_model

X, LABELS = blobs(30)
Y, POINTS = randn(30, 2, seed=1), 2 * randn(5, 2, seed=2)


def output_gaussians(post):
    output, slopes = reference.jacobian(post.model.to_module(), POINTS)
    return output, slopes @ post.covariance() @ slopes.mT


def test_regression_follows_the_joint_gaussian():
    post = lb.fit(small_model(2, (4,), 2, lb.Gaussian([4.0, 25.0])), (X, Y), AS_GIVEN)
    (mean, covariance), pred = output_gaussians(post), post.predictive(POINTS)
    noise = torch.tensor([0.25, 0.04], dtype=torch.float64)
    joint = torch.distributions.MultivariateNormal(mean, covariance + noise.diag())
    close(pred.epistemic_variance, covariance.diagonal(dim1=1, dim2=2))
    close(pred.aleatoric_variance, noise.expand(5, 2))
    close(pred.std, joint.stddev)
    close(pred.log_prob(Y[:5]), joint.log_prob(Y[:5]))
    close(pred.entropy(), joint.entropy())
    close(pred.mutual_information(), joint.entropy() - (2 * math.pi * math.e * noise).log().sum() / 2)
    for found, expected in zip(pred.interval(0.9), stats.norm.interval(0.9, mean, joint.stddev)):
        close(found, expected)
    close(pred.sample(40_000, seed=0)[:, 0].T.cov(), joint.covariance_matrix[0], 0.03)
    assert not pred.variance.requires_grad


@pytest.mark.filterwarnings("ignore:The network is far from linear")
def test_sampled_weights_give_a_mixture_and_not_a_matched_gaussian():
    post = lb.fit(small_model(2, (4,), 1, lb.Gaussian(100.0)), (X[:3], Y[:3, 0]), AS_GIVEN)
    pred = post.predictive(POINTS, samples=4, seed=3)
    outputs = torch.stack([post.model.replace(weights=w).to_module()(POINTS) for w in post.sample(4, seed=3)]).detach()
    each = torch.distributions.Normal(outputs, 0.1)
    close(pred.variance, outputs.var(0, correction=0) + 0.01)
    close(pred.log_prob(Y[:5, 0]), each.log_prob(Y[:5, :1]).logsumexp(0)[:, 0] - math.log(4), 1e-6)
    close(each.cdf(pred.quantile(0.8)).mean(0), torch.full((5, 1), 0.8), 1e-6)


def test_the_moderated_sigmoid():
    post = lb.fit(small_model(2, (4,), 1, lb.Bernoulli()), (X, LABELS > 0), AS_GIVEN)
    (logit, covariance), pred = output_gaussians(post), post.predictive(POINTS)
    probs = (logit / (1 + math.pi * covariance[:, 0] / 8).sqrt()).sigmoid()
    close(pred.probs, probs)
    close(pred.variance, probs * (1 - probs))
    close(pred.log_prob([0] * 5), (1 - probs[:, 0]).log())
    close(pred.entropy(), torch.distributions.Bernoulli(probs).entropy()[:, 0])


def test_class_probabilities_and_information_are_near_monte_carlo():
    post = lb.fit(small_model(2, (4,), 3, lb.Categorical()), (X, LABELS), lb.Laplace(tune=None))
    pred = post.predictive(POINTS)
    draws = torch.distributions.MultivariateNormal(*output_gaussians(post)).sample((100_000,)).softmax(-1)
    assert (pred.probs - draws.mean(0)).abs().max() < 0.03 < (pred.output_mean.softmax(1) - draws.mean(0)).abs().max()
    information = torch.special.entr(draws.mean(0)).sum(1) - torch.special.entr(draws).sum(2).mean(0)
    close(pred.mutual_information(), information, 0.05)
    close(torch.eye(3)[pred.sample(20_000, seed=0)].mean(0), pred.probs, 0.02)


@given(st.integers(2, 6), st.integers(0, 100), st.floats(0, 30))
def test_pairwise_probabilities_ignore_what_all_logits_share(classes, seed, shift):
    logits, root = 3 * randn(classes, seed=seed), randn(classes, classes, seed=seed + 1)
    plain = pairwise_log_probs(logits, root @ root.T)
    close(pairwise_log_probs(logits + shift, root @ root.T + shift), plain)
    close(pairwise_log_probs(logits, 0 * root), logits.log_softmax(0))
    if classes == 2:
        variance = (root[0] - root[1]).square().sum()
        close(plain[0].exp(), ((logits[0] - logits[1]) / (1 + math.pi * variance / 8).sqrt()).sigmoid())


def test_sampling_works_where_the_output_covariance_is_singular():
    net = torch.nn.Sequential(lb.mlp(2, (), 1, seed=0), torch.nn.Linear(1, 3).double().requires_grad_(False))
    pred = lb.fit(lb.Model(net, lb.Categorical()), (X, LABELS), AS_GIVEN).predictive(POINTS)
    assert pred.sample(10).shape == (10, 5)
    assert (pred.mutual_information() > 0).all()


def test_bad_questions_name_the_cause():
    pred = lb.fit(small_model(2, (4,), 2), (X, Y), AS_GIVEN).predictive(POINTS)
    with pytest.raises(ValueError, match="between 0 and 1"):
        pred.interval(95)
    with pytest.raises(ValueError, match="30 rows"):
        pred.log_prob(Y)
    with pytest.raises(AttributeError, match="for classes"):
        _ = pred.probs
