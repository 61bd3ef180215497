"""The written-out passes of a plain perceptron, against autograd."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import jacrev

import laplacebnn as lb
from laplacebnn.model.activations import WRITTEN_OUT
from laplacebnn.model.perceptron import Perceptron

ACTIVATIONS = [
    *(kind() for kind in WRITTEN_OUT),
    nn.ReLU(inplace=True),
    nn.LeakyReLU(0.3),
    nn.ELU(0.5),
    nn.Softplus(3.0, 2.0),
    nn.GELU("tanh"),
]


def network(activation, dtype=torch.float64, outputs=3):
    torch.manual_seed(0)
    hidden = nn.Sequential(nn.Linear(5, 6, bias=False), activation, nn.Dropout())
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 5), activation, hidden, nn.Linear(6, outputs)).to(dtype)


def assert_close(found, expected):
    tolerance = 100 * torch.finfo(expected.dtype).eps * float(expected.abs().max())
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def assert_passes_agree_with_autograd(model, x, n_vectors):
    function = model.function
    perceptron = Perceptron.of(function, model.weights, x[:3])
    weights, vectors = torch.randn(2, n_vectors, model.dim, dtype=x.dtype)
    outputs = torch.stack([function(vector, x) for vector in weights])
    jacobians = torch.stack([jacrev(function)(vector, x) for vector in weights])
    cotangents = torch.randn_like(outputs)
    vjp = torch.einsum("sncp,snc->sp", jacobians, cotangents)
    jvp = torch.einsum("sncp,sp->snc", jacobians, vectors)
    for chosen in (slice(None), 0):
        forward = perceptron(weights[chosen], x)
        assert_close(forward.output, outputs[chosen])
        assert_close(forward.vjp(cotangents[chosen]), vjp[chosen])
        assert_close(forward.jvp(vectors[chosen]), jvp[chosen])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_every_activation_agrees_with_autograd(activation, dtype):
    model = lb.Model(network(activation, dtype))
    assert_passes_agree_with_autograd(model, torch.randn(37, 2, 2, dtype=dtype), 3)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_layer_gradients_give_the_jacobian(activation):
    model = lb.Model(network(activation))
    x = torch.randn(7, 4, dtype=torch.float64)
    directions = torch.randn(7, 2, 3, dtype=torch.float64)
    expected = model.by_name(directions @ jacrev(model.function)(model.weights, x))
    found = Perceptron.of(model.function, model.weights, x)(model.weights, x).layer_gradients(directions)
    names = {module: name for name, module in model.function.module.named_modules()}
    assert len(found) == 3
    for module, (inputs, gradients) in found.items():
        assert_close(torch.einsum("nko,ni->nkoi", gradients, inputs), expected[f"{names[module]}.weight"])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sets(st.integers(0, 75), min_size=1), st.integers(1, 9), st.integers(1, 3))
def test_any_subset_of_the_weights_agrees_with_autograd(subset, rows, n_vectors):
    model = lb.Model(network(nn.Tanh())).restrict(sorted(subset))
    assert_passes_agree_with_autograd(model, torch.randn(rows, 4, dtype=torch.float64), n_vectors)


@pytest.mark.parametrize("subset", ["1.*", "*.bias", "3.*", "4.*", ["1.bias", "4.weight"]])
def test_whole_frozen_tensors_agree_with_autograd(subset):
    model = lb.Model(network(nn.SiLU(), torch.float32)).restrict(subset)
    assert_passes_agree_with_autograd(model, torch.randn(9, 4), 2)
