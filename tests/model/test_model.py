import copy

import pytest
import torch
from torch import nn

import laplacebnn as lb
from tests.problems import AS_GIVEN, blobs, close, small_model, wave


@pytest.mark.parametrize(
    ("groups", "names", "sizes"),
    [
        ("all", ("all",), [13]),
        ("layer", ("0", "2"), [9, 4]),
        ("tensor", ("0.weight", "0.bias", "2.weight", "2.bias"), [6, 3, 3, 1]),
        ("ard", ("0.weight[:, 0]", "0.weight[:, 1]", "0.bias", "2.weight", "2.bias"), [3, 3, 3, 3, 1]),
        ({"biases": "*.bias", "rest": ["0.w*", "2.w*"]}, ("biases", "rest"), [4, 9]),
    ],
)
def test_groups(groups, names, sizes):
    model = small_model(2, (3,), groups=groups)
    assert model.groups == names
    assert model.weight_prior.grouping.index.bincount().tolist() == sizes


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: lb.Prior(alpha=-1.0), "alpha must be a positive"),
        (lambda: lb.Gaussian(beta=0), "beta must be a positive"),
        (lambda: lb.Prior(groups="layers"), "Choose one of.*'layer'"),
        (lambda: small_model(alpha=[1, 2, 3], groups="layer"), "3 values.*2 groups"),
        (lambda: small_model(groups={"a": "fc*"}), "matches no free parameter"),
        (lambda: small_model(groups={"a": "0.*"}), "in no group"),
        (lambda: lb.mlp(2, 3, 1, activation="swish"), "Unknown activation"),
        (lambda: lb.Laplace(curvature="hessian"), "Unknown curvature"),
        (lambda: lb.Laplace(structure="dense"), "Unknown structure"),
        (lambda: lb.Laplace(optimizer="sgd"), "Unknown optimizer"),
        (lambda: lb.Evidence(keep="first"), "Unknown keep"),
        (lambda: lb.Evidence(fixed=("gamma",)), "Unknown fixed"),
        (lambda: lb.Model(nn.BatchNorm1d(2, track_running_stats=False)), "running statistics"),
    ],
)
def test_bad_options_name_the_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()


def test_only_parameters_that_require_grad_are_inferred():
    net = lb.mlp(2, 3, 1, seed=0)
    net[0].weight.requires_grad_(False)
    post = lb.fit(lb.Model(net), wave(), lb.Laplace(tune=None))
    assert len(post.model.weights) == 7
    assert torch.equal(post.model.to_module()[0].weight, net[0].weight)


class Interrupting(nn.Module):
    calls = 0

    def forward(self, x):
        Interrupting.calls += 1
        if Interrupting.calls == 40:
            raise KeyboardInterrupt
        return x.tanh_()


def test_neither_a_fit_nor_an_interrupt_changes_what_the_user_holds():
    net = nn.Sequential(Interrupting(), nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(), nn.Linear(4, 1))
    net, (x, y) = net.double(), wave()
    state, model, generator = copy.deepcopy(net.state_dict()), lb.Model(net), torch.get_rng_state()
    with pytest.raises(KeyboardInterrupt):
        lb.fit(model, (x, y))
    after_interrupt = lb.fit(model, (x, y), lb.Laplace(tune=None))
    assert torch.equal(
        after_interrupt.model.weights, lb.fit(lb.Model(net), (x, y), lb.Laplace(tune=None)).model.weights
    )
    assert net.training and all(p.grad is None and p.requires_grad for p in net.parameters())
    assert all(torch.equal(value, state[name]) for name, value in net.state_dict().items())
    assert torch.equal(x, wave()[0]) and torch.equal(generator, torch.get_rng_state())


def test_the_posterior_survives_more_training_and_a_failed_prediction():
    net, (x, y) = lb.mlp(2, 4, 1, seed=0), wave()
    post = lb.fit(lb.Model(net), (x, y), AS_GIVEN)
    before = post.predictive(x).variance
    nn.init.zeros_(net[2].weight)
    post.model.weights.zero_()
    with pytest.raises(ValueError, match="takes 2 inputs"):
        post.predictive(x[:, :1])
    assert torch.equal(post.predictive(x).variance, before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fitting_works_with_gradients_switched_off(mode):
    expected = lb.fit(small_model(), wave(), AS_GIVEN).predictive(wave()[0]).variance
    with mode():
        close(lb.fit(small_model(), wave(), AS_GIVEN).predictive(wave()[0]).variance, expected)


def test_a_network_that_ends_in_softmax_is_refused():
    with pytest.raises(ValueError, match="logits"):
        lb.fit(lb.Model(nn.Sequential(nn.Linear(2, 3), nn.Softmax(1)), lb.Categorical()), blobs(), AS_GIVEN)


def test_a_hessian_too_large_for_memory_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"Hessian of 254,001 weights.*GB"):
        lb.fit(lb.Model(lb.mlp(5, (500, 500), 1)), wave(300_000, 5))
