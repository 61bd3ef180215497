"""The deep members' written-out passes and losses, against autograd and scipy."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import laplacebnn as lb
from laplacebnn.estimators import forms
from laplacebnn.estimators.deep_network import DeepNetworks
from laplacebnn.estimators.deep_passes import Weights
from laplacebnn.estimators.level_effects import EffectsFit
from laplacebnn.estimators.ranges import Range
from laplacebnn.estimators.scales import Real
from tests.problems import close, randn

ROWS = 30
LIMITS = {"left_censored": torch.arange(ROWS) % 5 == 0, "right_censored": torch.arange(ROWS) % 5 == 1}
Y = lb.Targets(randn(ROWS, 1, seed=0), sigma=randn(ROWS, seed=1).abs(), weight=randn(ROWS, seed=2).abs(), **LIMITS)
MODES = forms.SeveralModes(lb.Gaussian(), floor=0.1)


def test_the_passes_are_those_of_the_networks_and_of_autograd():
    x = torch.cat([randn(ROWS, 3, seed=0), randn(ROWS, 1, seed=1).round(), randn(ROWS, 1, seed=2).sign()], 1)
    networks = DeepNetworks.for_features(x, torch.tensor([0, 2, 3, 4])).to(torch.float64)
    weights = Weights.new(networks, torch.zeros(2), torch.ones(2))
    weights.flat.add_(0.1 * randn(len(weights.flat), seed=3))
    output, backward = weights.forward(weights.inputs(x).expand(8, -1, -1))
    close(output.mT, next(weights.as_networks().in_batches(x))[1])

    direction, found = randn(*output.shape, seed=4), weights.copy()
    backward(direction, found)
    leaves = {name: view.clone().requires_grad_() for name, view in weights.views.items()}
    heights = leaves["steps"].cumsum(3)
    sizes = torch.logspace(-3, 1, 8, base=2).view(-1, 1, 1, 1) / 48**0.5
    networks.parameters.update(leaves, table=(heights - heights.mean(3, keepdim=True)) * sizes)
    (next(networks.in_batches(x))[1].mT * direction).sum().backward()
    for name, leaf in leaves.items():
        close(found.views[name], leaf.grad, 1e-6)


def test_the_loss_of_several_modes_is_a_logistic_mixtures():
    output = randn(ROWS, 12, seed=3)
    means, log_stds, logits = np.split(output.numpy(), 3, 1)
    noise = stats.logistic(means, np.hypot(np.exp(log_stds) + 0.1, Y.sigma.numpy()) * 3**0.5 / np.pi)
    terms = np.select(
        [Y.left_censored.numpy(), Y.right_censored.numpy()],
        [noise.cdf(Y.values), noise.sf(Y.values)],
        noise.pdf(Y.values),
    )
    close(MODES.loss(output, Y), -Y.weight[:, 0].numpy() * np.log((special.softmax(logits, 1) * terms).sum(1)))


@pytest.mark.parametrize(("form", "floor", "size"), [(forms.OneMode(lb.Gaussian()), 1e-3, 2), (MODES, 0.1, 12)])
def test_a_gradient_is_the_losss_with_each_mean_scaled_by_its_noise(form, floor, size):
    output = randn(ROWS, size, seed=3).requires_grad_()
    (expected,) = torch.autograd.grad(form.loss(output, Y).sum(), output)
    found = form.gradient(output.detach(), Y)
    close(found[:, form.modes :], expected[:, form.modes :])
    factors = (
        found[:, : form.modes] / expected[:, : form.modes] / (output[:, form.modes : 2 * form.modes].exp() + floor)
    )
    assert factors.min() > 0
    close(factors, factors[:1, :1].expand_as(factors), 1e-6)


def test_the_levels_effects_are_those_of_a_mixed_model():
    level = torch.arange(200) % 40 // (1 + torch.arange(200) % 2)
    y = randn(40, seed=0)[level] + 0.7 * randn(200, seed=1)
    fit = EffectsFit(0, 40, level[:, None].double(), torch.ones(1, 200), 1)
    fit.refit(y.float().view(1, -1, 1) / 0.49, torch.full((1, 200, 1), 1 / 0.49))
    design = np.eye(40)[level]

    def covariance(variance):
        return variance * design @ design.T + 0.49 * np.eye(200)

    variance = float(fit.effects.variances[0, -1])
    evidences = [stats.multivariate_normal(cov=covariance(factor * variance)).logpdf(y) for factor in (0.98, 1, 1.02)]
    assert np.argmax(evidences) == 1
    precision = np.linalg.inv(covariance(variance))
    close(fit.effects.means[0, :-1, 0], variance * design.T @ precision @ y.numpy(), 1e-5)
    close(fit.offsets.flatten(), y.numpy() - precision @ y.numpy() / precision.diagonal(), 1e-5)


def test_one_members_noise_cannot_swamp_the_mean():
    y = lb.Targets(randn(ROWS, 1, seed=0).clamp(min=0))
    scale = Real.of(y, Range.of(y, (0, None), infers=False))
    output = torch.tensor([[-4.0, -1.0]] * 7 + [[-13.0, 6.0]], dtype=torch.float64)[:, None]
    mixture = scale.heads(y)[0].form.mixture(output, 0 * output[..., :1])
    assert scale.in_user_units(mixture, None).mean() < 0.01
