"""Inference over some of the weights."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import laplacebnn as lb
from tests import reference
from tests.problems import AS_GIVEN, close, randn, small_model, wave


class Net(nn.Module):
    """Layers in the order given, run by `rule`."""

    def __init__(self, rule, **layers):
        super().__init__()
        self.rule = rule
        for name, layer in layers.items():
            self.add_module(name, layer.double())

    def forward(self, x):
        return self.rule(self, x)


def plain(net, x):
    return net.head(net.body(x).tanh())


def tied():
    net = Net(plain, body=nn.Linear(2, 2), head=nn.Linear(2, 2))
    net.head.weight = net.body.weight
    return net


def two_heads(net, x):
    hidden = net.body(x).tanh()
    return torch.cat([net.left(hidden), net.right(hidden)], 1)


HEAD = ["head.weight", "head.bias"]
LAST_LAYERS = {
    "in order": (lambda: Net(plain, body=nn.Linear(2, 4), head=nn.Linear(4, 2)), HEAD),
    "registered first": (lambda: Net(plain, head=nn.Linear(4, 2), body=nn.Linear(2, 4)), HEAD),
    "unused head": (lambda: Net(plain, body=nn.Linear(2, 4), head=nn.Linear(4, 2), spare=nn.Linear(4, 3)), HEAD),
    "discarded head": (
        lambda: Net(
            lambda n, x: (plain(n, x), n.aux(x))[0], body=nn.Linear(2, 4), head=nn.Linear(4, 2), aux=nn.Linear(2, 2)
        ),
        HEAD,
    ),
    "scaled": (lambda: Net(lambda n, x: 10 * plain(n, x) + 5, body=nn.Linear(2, 4), head=nn.Linear(4, 2)), HEAD),
    "two heads": (
        lambda: Net(two_heads, left=nn.Linear(4, 1), body=nn.Linear(2, 4), right=nn.Linear(4, 1)),
        ["left.weight", "left.bias", "right.weight", "right.bias"],
    ),
    "tied": (tied, ["body.weight", "head.bias"]),
}


def only(net, names):
    net = copy.deepcopy(net)
    for name, parameter in net.named_parameters():
        parameter.requires_grad_(name in names)
    return net


def dense_covariance(net, x, y, places=slice(None), alpha=1.0):
    curvature = reference.gauss_newton(net, x, reference.squared_error(y, 10.0))[places][:, places]
    return (curvature + alpha * torch.eye(len(curvature))).inverse()


@pytest.mark.parametrize("method", [AS_GIVEN, lb.Laplace(tune=None)], ids=["as given", "searched"])
@pytest.mark.parametrize("case", LAST_LAYERS)
def test_the_last_layer_is_the_one_that_runs_last(case, method):
    build, names = LAST_LAYERS[case]
    net, x, y = build(), randn(20, 2), randn(20, 2, seed=1)
    post = lb.fit(lb.Model(net).restrict("last_layer"), (x, y), method)
    assert list(post.std()) == names
    fitted = only(post.model.to_module(), names)
    for name, value in net.named_parameters():
        assert name in names or torch.equal(value, fitted.get_parameter(name))
    covariance = dense_covariance(fitted, x, y)
    close(post.covariance(), covariance)
    close(post.predictive(2 * x).output_variance, reference.output_variance(fitted, 2 * x, covariance))


def test_a_corrected_last_layer_keeps_its_own_alpha_and_mean():
    net = LAST_LAYERS["registered first"][0]()
    prior = lb.Prior([2.0, 3.0, 4.0, 5.0], groups="tensor", mean=torch.arange(22.0))
    model = lb.fit(lb.Model(net, prior=prior).restrict("last_layer"), (randn(9, 2), randn(9, 2)), AS_GIVEN).model
    assert dict(zip(model.groups, model.alpha.tolist())) == {"head.weight": 2.0, "head.bias": 3.0}
    close(model.prior.mean, torch.arange(10.0))


@pytest.mark.parametrize(
    ("again", "names"), [("last_layer", HEAD), ("*.bias", HEAD[1:]), ("head.bias", HEAD[1:]), ([8, 9], HEAD[1:])]
)
def test_a_second_restriction_applies_to_the_true_last_layer(again, names):
    model = lb.Model(LAST_LAYERS["in order"][0]()).restrict("last_layer").restrict(again)
    assert list(lb.fit(model, (randn(9, 2), randn(9, 2)), AS_GIVEN).std()) == names


@pytest.mark.parametrize("again", ["last_layer", "*.bias", [0, 1]])
def test_a_wrong_guess_at_the_last_layer_is_never_narrowed_silently(again):
    model = lb.Model(LAST_LAYERS["registered first"][0]()).restrict("last_layer").restrict(again)
    data = randn(9, 2), randn(9, 2)
    if again == "last_layer":
        assert list(lb.fit(model, data, AS_GIVEN).std()) == HEAD
    else:
        with pytest.raises(ValueError, match=r"last layer turns out to be head\.weight"):
            lb.fit(model, data, AS_GIVEN)


@pytest.mark.parametrize("structure", ["full", "diag"])
@given(st.sets(st.integers(0, 24), min_size=1))
def test_any_indices_give_that_block_of_the_curvature(structure, chosen):
    places, model, (x, y) = sorted(chosen), small_model(), wave(12)
    post = lb.fit(model.restrict(places), (x, y), lb.Laplace(structure=structure, optimizer=None, tune=None))
    covariance = dense_covariance(model.network, x, y, places)
    covariance = covariance if structure == "full" else (1 / covariance.inverse().diagonal()).diag()
    slopes = reference.jacobian(model.network, x)[1][..., places]
    close(post.model.weights, model.weights[places])
    close(post.covariance(), covariance)
    close(post.predictive(x).output_variance, (slopes @ covariance * slopes).sum(-1))


def test_every_spelling_of_a_subset_gives_the_same_weights():
    model = small_model()
    mask = torch.arange(25) >= 18
    spellings = ["2.*", ["2.bias", "2.weight"], mask, mask.numpy(), mask.tolist(), range(18, 25), slice(18, None)]
    for subset in [*spellings, np.arange(24, 17, -1), torch.arange(18, 25, dtype=torch.int32), "last_layer"]:
        assert torch.equal(model.restrict(subset).weights, model.weights[18:])


@pytest.mark.parametrize(
    ("subset", "message"),
    [
        ("head.*", "matches no free parameter"),
        ([25], "from 0 to 24"),
        ([-1], "from 0 to 24"),
        ([1.5], "integers"),
        ([0, 1, 1], "repeat"),
        ([], "no weight|empty|no rows"),
        (torch.zeros(25, dtype=torch.bool), "no weight"),
        (torch.ones(7, dtype=torch.bool), "each of the 25"),
    ],
)
def test_a_bad_subset_is_refused(subset, message):
    with pytest.raises(ValueError, match=message):
        small_model().restrict(subset)


@pytest.mark.parametrize(
    ("groups", "alpha", "left"),
    [
        ("tensor", [1.0, 2.0, 3.0, 4.0], {"0.weight": 1.0, "2.weight": 3.0}),
        ("layer", [1.0, 2.0], {"0": 1.0, "2": 2.0}),
        ("ard", [1.0, 2.0, 3.0, 4.0, 5.0], {"0.weight[:, 1]": 2.0, "2.weight": 4.0}),
        ({"w": "*.weight", "b": "*.bias"}, [7.0, 8.0], {"w": 7.0}),
    ],
)
def test_two_restrictions_carry_over_groups_alpha_mean_and_weights(groups, alpha, left):
    mean, weights = randn(25), randn(25, seed=1)
    model = small_model(groups=groups, alpha=alpha, mean=mean).replace(weights=weights)
    narrow, places = model.restrict([1, 2, 3, 13, 19, 24]).restrict([0, 2, 4]), [1, 3, 19]
    assert dict(zip(narrow.groups, narrow.alpha.tolist())) == left
    close(narrow.prior_precision, model.prior_precision[places])
    close(narrow.weight_prior.offset(narrow.weights), (weights - mean)[places])
    moved = narrow.replace(weights=[7.0, 8.0, 9.0]).to_module()
    weights[places] = weights.new_tensor([7, 8, 9])
    close(nn.utils.parameters_to_vector(moved.parameters()), weights)


@pytest.mark.parametrize("structure", ["full", "kron", "diag", lb.LowRank(8)], ids=str)
def test_an_adapter_on_a_frozen_backbone(structure):
    layers = {"down": nn.Linear(2, 1, bias=False), "up": nn.Linear(1, 4, bias=False)}
    net = Net(
        lambda n, x: n.head((n.body(x) + n.up(n.down(x))).tanh()), body=nn.Linear(2, 4), head=nn.Linear(4, 1), **layers
    )
    nn.init.zeros_(net.up.weight)
    net = only(net, ["down.weight", "up.weight"])
    x, y = wave(30)
    post = lb.fit(lb.Model(net), (x, y), lb.Laplace(structure=structure, tune=None))
    fitted = post.model.to_module()
    assert torch.equal(fitted.body.weight, net.body.weight) and fitted.up.weight.any() and not net.up.weight.any()
    close(post.predictive(x).output_variance, reference.output_variance(fitted, x, post.covariance()))
    if structure not in ("kron", "diag"):
        close(post.covariance(), dense_covariance(fitted, x, y), 1e-6)


@pytest.mark.parametrize("spell", [lambda net: net, nn.Module.state_dict, lambda net: lb.Model(net).weights])
def test_a_prior_centred_on_pretrained_weights_is_regression_on_the_residuals(spell):
    net, (x, y) = lb.mlp(2, (6,), 1, seed=0), wave(30)
    post = lb.fit(
        lb.Model(net, prior=lb.Prior(3.0, mean=spell(net))).restrict("last_layer"), (x, y), lb.Laplace(tune=None)
    )
    with torch.no_grad():
        shift, covariance, evidence = reference.linear_posterior(net[:-1](x), y - net(x), 3.0, 10.0)
    close(post.model.weights, lb.Model(net).weights[18:] + shift)
    close(post.covariance(), covariance)
    close(post.log_evidence, evidence)


@pytest.mark.parametrize("optimizer", ["cg", lb.Adam(steps=20, batch_size=100)], ids=["cg", "adam"])
def test_the_body_sees_each_row_once_when_only_the_head_is_free(optimizer):
    seen = []

    def counting(net, x):
        seen.append(len(x))
        return plain(net, x)

    model = lb.Model(Net(counting, body=nn.Linear(2, 4), head=nn.Linear(4, 1))).restrict("last_layer")
    x, y = wave(500)
    post = lb.fit(model, (x, y), lb.Laplace(optimizer=optimizer, tune=None))
    assert 500 <= sum(seen) < 600
    seen.clear()
    assert post.predictive(x, samples=50).mean.shape == (500, 1)
    assert 500 <= sum(seen) < 600
