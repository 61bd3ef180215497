"""Several posteriors as one."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from scipy import special, stats

import laplacebnn as lb
from tests.problems import close
from tests.questions.test_sums import numbers

T = np.linspace(0.2, 3, 25)
Y = 2 * np.exp(-0.7 * T) + np.random.default_rng(0).normal(0, 0.08, 25)
LATER = np.array([4.0, 6.0])
THEORIES = {"exponential": lambda t, a, b: a * torch.exp(-b * t), "power": lambda t, a, b: a / (1 + t / 3) ** (3 * b)}
PRIORS = {name: lb.Parameter(1.0, prior=torch.distributions.Normal(1.0, 2.0)) for name in "ab"}


@pytest.fixture(scope="module")
def fits():
    return {name: lb.fit(lb.curve(function, PRIORS), (T, Y)) for name, function in THEORIES.items()}


def test_a_mixture_has_its_members_densities_and_sums(fits):
    mixed = lb.mix(fits, [3, 1])
    shares = np.array([0.75, 0.25])
    densities = np.stack([own.predictive(LATER).log_prob([0.1, 0.1]).exp() for own in fits.values()])
    close(mixed.predictive(LATER).log_prob([0.1, 0.1]).exp(), shares @ densities)
    densities = np.stack([lb.leave_one_out(own, (T, Y)).log_prob(Y).exp() for own in fits.values()])
    close(lb.leave_one_out(mixed, (T, Y)).log_prob(Y).exp(), shares @ densities)
    for ask in (lambda own: lb.total(own, LATER), lambda own: lb.effect(own, LATER, 0)):
        means, stds, *_ = np.array([numbers(ask(own)) for own in fits.values()]).T
        found = ask(mixed)
        close(found["estimate"], shares @ means)
        close(found["std"], np.sqrt(shares @ (stds**2 + (means - shares @ means) ** 2)))
        close(shares @ stats.t.cdf(found["upper"], 23, means, stds), 0.975, 1e-4)


def test_evidence_weights_are_the_models_probabilities(fits):
    close(lb.mix(fits, "evidence").weights, special.softmax([own.log_evidence for own in fits.values()]))


def test_a_mixture_is_compared_plotted_sampled_and_saved(fits, tmp_path):
    mixed = lb.mix(fits, {"power": 1, "exponential": 3})
    assert "exponential  weight 0.75" in repr(mixed)
    row = lb.compare({"mixed": mixed} | fits, (T, Y))["mixed"]
    close(row["log_likelihood"], mixed.predictive(T).log_prob(Y).mean())
    close(mixed.sample_outputs(LATER, 4000, seed=0).mean(0), mixed.predictive(LATER).mean, 0.02)
    assert mixed.sample(3, seed=0).shape == (3, 2) and len(lb.select(mixed, LATER, 1)) == 1
    for draw in (lambda: lb.plots.predictive_band(mixed, T), lambda: lb.plots.effect(mixed, T, 0)):
        close(draw().lines[0].get_ydata(), mixed.predictive(T).mean[:, 0])
    plt.close("all")
    lb.save(mixed, tmp_path / "mixed")
    loaded = lb.load(tmp_path / "mixed", function=list(THEORIES.values()))
    close(loaded.predictive(LATER).std, mixed.predictive(LATER).std)
    assert repr(loaded) == repr(mixed)


def test_likelihoods_and_networks_may_differ():
    y = np.exp(Y)
    members = [
        lb.fit(lb.Model(lb.mlp(1, size, 1, seed=0), own), (T[:, None], y))
        for size, own in ((2, lb.Gaussian()), ((), lb.LogNormal()))
    ]
    predictive = pickle.loads(pickle.dumps(lb.mix(members))).predictive([[1.0]])
    close(predictive.cdf(predictive.quantile(0.9)), [[0.9]], 1e-6)
    close(predictive.log_prob([-1.0]), members[0].predictive([[1.0]]).log_prob([-1.0]) - np.log(2))
    with pytest.raises(ValueError, match="different parameters"):
        lb.mix(members).sample(2)


def test_bad_input_is_refused_by_its_cause(fits):
    first = fits["power"]
    line = lb.curve(lambda t, a, b: a + b * t, {"a": 0.0, "b": 0.0}, lb.Poisson())
    flat = lb.fit(lb.curve(THEORIES["exponential"], {"a": 1.0, "b": 1.0}), (T, Y))
    for members, weights, message in [
        ([first, lb.fit(line, (T, Y.round()))], None, "different targets"),
        ([first, flat], "evidence", "Member 1 has no evidence.*flat prior"),
        ([first, lb.fit(first.model, (T[1:], Y[1:]))], "evidence", "different rows"),
        ([first, flat], [1, -1], "none negative"),
        ([], None, "at least one"),
    ]:
        with pytest.raises(ValueError, match=message):
            lb.mix(members, weights)
