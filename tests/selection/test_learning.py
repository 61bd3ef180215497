"""Hyperparameters that climb the evidence, and the wide network."""

import pickle

import pytest
import torch
from scipy import optimize
from torch import nn
from torch.distributions import LogNormal, MultivariateNormal

import laplacebnn as lb
from laplacebnn.evidence.hyperparameters import LearnedParameters, evidence_gradient
from laplacebnn.model.problem import Problem

LEARN = lb.Laplace(tune=lb.Evidence(learn="scales"))


class Scaled(nn.Module):
    """A network on scaled inputs. With `hidden` frozen it is linear in its weights."""

    def __init__(self, hidden, frozen, outputs=1):
        super().__init__()
        self.scales = nn.Parameter(torch.ones(3, dtype=torch.float64))
        self.net = lb.mlp(3, hidden, outputs, seed=0)
        self.net[0].requires_grad_(not frozen)

    def forward(self, x):
        return self.net(x * self.scales)

    def features(self, x, scales):
        return nn.functional.pad(self.net[:2](x * scales), (0, 1), value=1.0).detach()


def data(rows):
    x = torch.randn(rows, 3, dtype=torch.float64)
    return x, (2 * x[:, :1]).sin() + 0.5 * x[:, 1:2] + 0.1 * torch.randn(rows, 1)


def closed_form(network, x, y, scales, alpha, betas):
    features = network.features(x, scales)
    covariances = [features @ features.T / alpha + torch.eye(len(x)).double() / beta for beta in betas]
    return sum(float(MultivariateNormal(0 * own, matrix).log_prob(own)) for own, matrix in zip(y.T, covariances))


@pytest.mark.parametrize("rows", [8, 40], ids=["dual", "primal"])
def test_the_evidences_gradient_agrees_with_finite_differences(rows):
    x, y = data(rows)
    y = torch.cat([y, y.square()], 1)
    network = Scaled(12, frozen=True, outputs=2)
    learned = LearnedParameters(lb.Model(network, lb.Gaussian([20.0, 3.0]), lb.Prior(0.7)), ["scales"])
    problem = Problem(learned.model, (x, y))
    method = lb.Laplace(tune=None)
    weights = lb.fit(learned.model, (x, y), method).model.weights
    operator = method.operator(problem)
    quadratic = operator.expand(problem.model.replace(weights=weights))
    gradient = evidence_gradient(quadratic, operator, ("alpha", "beta"), learned.tensors)
    point = torch.cat([learned.tensors["scales"], problem.model.alpha, problem.model.betas])
    slopes = torch.cat([gradient[name] for name in ("scales", "alpha", "beta")])
    for slope, step in zip(slopes, 1e-5 * torch.eye(6).double()):
        ahead, behind = (closed_form(network, x, y, *(point + sign * step).split([3, 1, 2])) for sign in (1, -1))
        assert float(slope) == pytest.approx((ahead - behind) / 2e-5, rel=1e-5)


@pytest.mark.parametrize("hyperprior", [None, LogNormal(0.0, 0.2)])
def test_a_linear_model_ends_at_the_maximum_of_the_closed_form(hyperprior):
    x, y = data(60)
    network = Scaled(30, frozen=True)
    prior = lb.Prior(parameters=hyperprior and {"scales": hyperprior})
    posterior = lb.fit(lb.Model(network, prior=prior), (x, y), LEARN)
    scales = posterior.model.network.scales.detach()

    def loss(vector):
        vector = torch.from_numpy(vector)
        log_prior = 0 if hyperprior is None else -float((vector[:3].log() / 0.2).square().sum()) / 2
        return -closed_form(network, x, y, vector[:3], vector[3].exp(), vector[4:].exp()) - log_prior

    found = torch.cat([scales, posterior.alpha.log(), posterior.model.betas.log()]).numpy()
    assert posterior.log_evidence == pytest.approx(
        closed_form(network, x, y, scales, posterior.alpha, [posterior.beta])
    )
    assert loss(found) < optimize.minimize(loss, found).fun + 0.1
    assert posterior.model.dim == 31 and torch.equal(network.scales, torch.ones(3).double())


def test_learned_scales_switch_off_noise_inputs_of_a_network_with_hidden_units():
    x, y = data(80)
    model = lb.Model(Scaled(5, frozen=False))
    posterior = lb.fit(model, (x, y), LEARN)
    scales = posterior.model.network.scales.abs()
    assert scales[2] < 0.15 * scales[:2].min()
    assert posterior.log_evidence > lb.fit(model.restrict("net.*"), (x, y)).log_evidence + 3


@pytest.mark.parametrize("task", ["values", "classes"])
def test_a_wide_network_learns_its_scales_by_default(task):
    x, y = data(60)
    likelihood, y = (lb.Gaussian(), y) if task == "values" else (lb.Bernoulli(), (y > 0).double())
    posterior = lb.fit(lb.Model(lb.wide(3, 1, 256), likelihood), (x, y))
    scales = posterior.model.network.scales
    assert scales[2] > 3 * scales[0]
    unlearned = lb.fit(lb.Model(lb.wide(3, 1, 256), likelihood), (x, y), lb.Laplace(tune=lb.Evidence(learn=())))
    assert posterior.log_evidence > unlearned.log_evidence + 1


def test_a_wide_network_returns_to_its_prior_far_away_in_any_units_and_can_be_saved(tmp_path):
    x, y = data(20)
    posterior = lb.fit(lb.Model(lb.wide(3, 1)), (x, y))
    far = posterior.predictive(1e4 * x)
    assert float(far.epistemic_variance.mean() * posterior.alpha) == pytest.approx(1, abs=0.05)
    assert (posterior.predictive(x).epistemic_variance < 0.1 * far.epistemic_variance).all()

    units = torch.tensor([1e-6, 1.0, 1e8])
    other = lb.fit(lb.Model(lb.wide(3, 1)), (units * (x + 50), 1e5 * (y + 1000)))
    torch.testing.assert_close(
        other.predictive(units * (50 - x)).std / 1e5, posterior.predictive(-x).std, rtol=1e-3, atol=0
    )
    lb.save(posterior, tmp_path / "wide")
    for loaded in (lb.load(tmp_path / "wide"), pickle.loads(pickle.dumps(posterior))):
        assert torch.equal(loaded.predictive(-x).std, posterior.predictive(-x).std)


def test_the_features_give_the_matern_kernel():
    network = lb.wide(2, 1, features=4096)
    points = torch.tensor([[0.0, 0.0], [0.6, 0.8], [-2.0, 0.0]], dtype=torch.float64) * network.scales
    phases = network.phases(points)
    r = 5**0.5 * torch.tensor([0.0, 1.0, 2.0], dtype=torch.float64)
    torch.testing.assert_close((phases - phases[0]).cos().mean(1), (1 + r + r**2 / 3) * (-r).exp(), atol=0.01, rtol=0)


def test_bad_input():
    model = lb.Model(Scaled(3, frozen=True))
    with pytest.raises(ValueError, match="'length' matches no parameter"):
        lb.fit(model, data(9), lb.Laplace(tune=lb.Evidence(learn="length")))
    with pytest.raises(ValueError, match="other weights to infer"):
        lb.fit(model, data(9), lb.Laplace(tune=lb.Evidence(learn="*")))
    with pytest.raises(ValueError, match="Give an optimizer"):
        lb.Laplace(optimizer=None, tune=LEARN.tune)
    with pytest.raises(ValueError, match="takes 2"):
        lb.fit(lb.Model(lb.wide(2, 1)), data(9))
