"""Priors, passes and hyperparameters mean the same for every kind of model."""

import copy
import types

import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import Dirichlet, LogNormal, Normal
from torch.utils.checkpoint import checkpoint

import laplacebnn as lb
from laplacebnn.core.messages import abridged
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt, IdentitySqrt
from laplacebnn.model.joints import make_log_joint
from laplacebnn.model.problem import Problem
from tests.problems import close, randn, small_model, wave

ALPHA = 4.0
NOISE = lb.Gaussian(beta=25.0)


def named_network():
    return small_model(1, (2,), 1, NOISE, parameters={"*": Normal(0.0, ALPHA**-0.5)})


def decay(t, height, rate):
    return height * torch.exp(-rate * t)


def test_a_network_with_named_priors_alone_is_fitted_as_a_network():
    model = named_network()
    assert model.groups == ()
    assert model.defaults == small_model().defaults
    assert Problem(model, wave(40, 1)).has_hidden_units


@pytest.mark.parametrize("optimizer", ["auto", "adam"])
def test_named_normal_priors_give_the_mode_of_the_gaussian_prior(optimizer):
    data = wave(40, 1)
    method = lb.Laplace(optimizer=optimizer, tune=None)
    expected = lb.fit(small_model(1, (2,), 1, NOISE, alpha=ALPHA), data, method)
    found = lb.fit(named_network(), data, method)
    assert found.converged
    # A tanh unit's weights can all change sign, and a search stops within a small part of an error bar of the mode.
    std = expected.covariance().diagonal().sqrt()
    distance = (found.model.weights.abs() - expected.model.weights.abs()) / std
    assert distance.abs().max() < 0.3
    close(found.covariance().diagonal().sqrt(), std, 0.05)
    predictive = expected.predictive(data[0])
    shift = (found.predictive(data[0]).mean - predictive.mean) / predictive.epistemic_variance.sqrt()
    assert shift.abs().max() < 0.3
    assert found.log_evidence == pytest.approx(expected.log_evidence, abs=0.03)


def test_a_curve_refuses_adam():
    t = torch.linspace(0, 5, 20)
    model = lb.curve(decay, {"height": 1.0, "rate": 1.0})
    with pytest.raises(ValueError, match="own search"):
        lb.fit(model, (t, decay(t, 2.0, 0.5)), lb.Laplace(optimizer="adam"))


def test_a_curve_lists_a_parameter_with_a_gaussian_prior_at_the_models_weights():
    model = lb.curve(decay, {"height": 1.0, "rate": 1.0})
    model = model.replace(prior=lb.Prior(parameters={"rate": None}), weights=[2.0, 0.5])
    close(model.named_values(model.weights[None])["height"], [2.0])


def test_ranges_and_a_simplex_map_to_points_and_back():
    parameters = {
        "shares": lb.Parameter([0.2, 0.3, 0.5], prior=Dirichlet(torch.ones(3))),
        "rate": lb.Parameter(2.0, prior=LogNormal(0.0, 1.0)),
        "offset": -1.0,
        "height": lb.Parameter(0.75, bounds=(0, 1)),
    }
    model = lb.curve(lambda t, **values: t, parameters)
    points, inside = model.unconstrain(torch.stack([model.weights, -model.weights]))
    assert inside.tolist() == [True, False]
    assert model.point_names == ["rate", "offset", "height", "shares[0]", "shares[1]"]
    close(points[0, :3], torch.tensor([2.0, torch.e**-1, 3.0]).log(), 1e-6)
    close(model.constrain(points[:1])[0][0], model.weights)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = lb.mlp(2, 3, 2, seed=0)
        self.gate = lb.mlp(2, (), 2, seed=1)

    def forward(self, x):
        return self.value(x) * self.gate(x).sigmoid()


def perceptron_by_hand(w, x):
    hidden = torch.tanh(x @ w[:6].view(3, 2).T + w[6:9])
    return hidden @ w[9:15].view(2, 3).T + w[15:17]


def gated_by_hand(w, x):
    return perceptron_by_hand(w, x) * torch.sigmoid(x @ w[17:21].view(2, 2).T + w[21:])


#: A model, the same function written out, and whether its passes skip autograd.
KINDS = {
    "perceptron": (lambda: small_model(2, (3,), 2), perceptron_by_hand, True),
    "module": (lambda: lb.Model(Gated()), gated_by_hand, False),
    "formula": (
        lambda: lb.curve(decay, {"height": [1.5, -2.0], "rate": 0.3}),
        lambda w, x: decay(x, w[:2], w[2]),
        False,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_products_of_a_pass_agree_with_a_dense_jacobian(kind):
    make, by_hand, is_written_out = KINDS[kind]
    x = randn(7, 2)
    problem = Problem(make(), (x, randn(7, 2, seed=1)))
    weights = problem.model.weights + 0.1 * randn(problem.model.dim, seed=2)
    dense = torch.autograd.functional.jacobian(lambda w: by_hand(w, x), weights)
    vector = randn(len(weights), seed=3)
    cotangent = randn(7, 2, seed=4)
    assert problem.passes.is_written_out == is_written_out
    for found in (problem.passes(weights, x, plain_kernels=True), problem.network.linearise(weights, x)):
        close(found.output, by_hand(weights, x))
        close(found.jvp(vector), dense @ vector)
        close(found.vjp(cotangent), torch.einsum("nc,ncp->p", cotangent, dense))
        close(found.vjp(2 * cotangent), 2 * found.vjp(cotangent))


@pytest.mark.parametrize("rows", [4, 40], ids=["fewer rows than weights", "more rows"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_networks_jacobian_agrees_with_a_dense_one(kind, rows):
    make, by_hand, _ = KINDS[kind]
    x = randn(rows, 2)
    problem = Problem(make(), (x, randn(rows, 2, seed=1)))
    weights = problem.model.weights + 0.1 * randn(problem.model.dim, seed=2)
    dense = torch.autograd.functional.jacobian(lambda w: by_hand(w, x), weights)
    output, plain = problem.network.jacobian(weights, x, IdentitySqrt)
    close(output, by_hand(weights, x))
    close(plain, dense)
    directions = randn(rows, 3, 2, seed=3)
    close(problem.network.jacobian(weights, x, lambda _: HessianSqrt(directions))[1], directions @ dense)


#: A model, and the values of its hyperparameters.
HYPERPARAMETERS = {
    "groups and betas": (
        lambda: small_model(2, (3,), 2, lb.Gaussian([2.0, 3.0]), alpha=[0.5, 7.0], groups="layer"),
        {"alpha": [0.5, 7.0], "beta": [2.0, 3.0]},
    ),
    "a dispersion": (lambda: small_model(likelihood=lb.NegativeBinomial(3.0)), {"alpha": [1.0], "dispersion": [3.0]}),
    "classes": (lambda: small_model(likelihood=lb.Bernoulli(), alpha=2.0), {"alpha": [2.0]}),
    "a curve": (lambda: lb.curve(decay, {"height": 1.0, "rate": 1.0}, lb.StudentT(5.0)), {"beta": [5.0]}),
}


def values_of(model):
    return {name: own.value.tolist() for name, own in model.hyperparameters().items()}


@pytest.mark.parametrize("case", HYPERPARAMETERS)
def test_hyperparameters_round_trip(case):
    make, expected = HYPERPARAMETERS[case]
    model = make()
    doubled = model.with_hyperparameters({name: 2 * own.value for name, own in model.hyperparameters().items()})
    assert values_of(doubled) == {name: [2 * value for value in values] for name, values in expected.items()}
    close(doubled.prior_precision, 2 * model.prior_precision)
    for start in (model, doubled):
        back = start.with_hyperparameters(model.hyperparameters())
        assert values_of(back) == expected
        assert back.likelihood == model.likelihood
        close(back.prior_precision, model.prior_precision)


def test_a_long_list_in_a_message_keeps_its_ends():
    assert abridged(range(3)) == "0, 1, 2"
    assert abridged(range(100)) == "0, 1, 2, 3, 4, 5, ..., 94, 95, 96, 97, 98, 99"


class TwoTerms(nn.Module):
    """Two weight matrices, and no hidden units."""

    def __init__(self):
        super().__init__()
        self.first, self.third = (nn.Linear(1, 1, bias=False).double() for _ in range(2))

    def forward(self, x):
        return self.first(x) + self.third(x**3)


@pytest.mark.parametrize("prior", [None, Normal(0.0, 100.0)])
def test_a_linear_module_with_named_priors_keeps_its_student_t_interval(prior):
    x = randn(6, 1)
    y = x - x**3 + 0.1 * randn(6, 1, seed=1)
    model = lb.Model(TwoTerms(), prior=lb.Prior(parameters={"*": prior}))
    lower, upper = lb.fit(model, (x, y)).predictive(x).interval(0.95)
    design = torch.cat([x, x**3], 1)
    hat = design @ torch.linalg.pinv(design)
    variance = (y - hat @ y).square().sum() / 4
    close((upper - lower)[:, 0] / 2, stats.t.ppf(0.975, 4) * (variance * (1 + hat.diagonal())).sqrt(), 1e-3)
    assert lb.fit(model, (x, y), lb.Laplace(optimizer="adam")).converged


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_block_that_is_checkpointed_by_patching_has_the_right_gradient(reentrant):
    plain = nn.Sequential(nn.Linear(2, 3), nn.Sequential(nn.Linear(3, 3), nn.Tanh()), nn.Linear(3, 1)).double()
    patched = copy.deepcopy(plain)
    patched[1].forward = types.MethodType(
        lambda block, x: checkpoint(nn.Sequential.forward, block, x, use_reentrant=reentrant), patched[1]
    )
    data = (randn(9, 2), randn(9, 1, seed=1))
    points = randn(2, 25, seed=2)
    expected, found = (make_log_joint(lb.Model(net), data).value_and_grad(points)[1] for net in (plain, patched))
    close(found, expected, 1e-8)


def test_hyperparameters_are_copies():
    model = small_model(alpha=ALPHA)
    model.hyperparameters()["alpha"].value.mul_(5)
    assert float(model.alpha) == ALPHA
