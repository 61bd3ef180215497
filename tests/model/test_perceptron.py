"""The written-out passes of a plain perceptron, against autograd."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import jacrev

import laplacebnn as lb
from laplacebnn.curvature.products import curvature_product
from laplacebnn.curvature.types import GGN
from laplacebnn.model.joints import make_log_joint
from laplacebnn.model.problem import Problem
from laplacebnn.networks.activations import WRITTEN_OUT
from laplacebnn.networks.network import Network
from laplacebnn.networks.perceptron import Perceptron
from tests import reference
from tests.extensions.gamma import Gamma
from tests.problems import AS_GIVEN, close, randn, small_model, wave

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


def likelihood_cases():
    real = randn(11, 4, seed=1)
    labels = torch.arange(11) % 4
    return {
        "Gaussian": (lb.Gaussian(3.0), real),
        "a beta per output": (lb.Gaussian([0.5, 2.0, 3.0, 7.0]), real),
        "Student-t": (lb.StudentT([0.5, 2.0, 3.0, 7.0], dof=5), real),
        "heteroscedastic": (lb.HeteroscedasticGaussian(), real[:, :2]),
        "Bernoulli": (lb.Bernoulli(), real > 0),
        "Categorical": (lb.Categorical(), labels),
        "ignored labels": (lb.Categorical(), labels.where(labels != 2, -100)),
        "Poisson": (lb.Poisson(), real.square().round()),
        "a user's own": (Gamma(2.0), real.exp()),
        "a changed Gaussian": (Tempered(), real),
    }


class Tempered(lb.Gaussian):
    def log_prob(self, output, y):
        return 0.3 * super().log_prob(output, y)


def assert_log_joint_agrees_with_autograd(model, data, is_fast):
    log_joint = make_log_joint(model, data)
    problem = log_joint.problem
    assert problem.passes.is_written_out == is_fast
    x, y = problem.data.full_batch
    points = (model.weights + 0.3 * torch.randn(3, model.dim, dtype=model.dtype)).requires_grad_()
    prior = torch.distributions.Normal(0.0, model.prior_precision.rsqrt()).log_prob(points).sum(1)
    values = prior + torch.stack(
        [model.likelihood.log_prob(problem.network(point, x), y.values).sum() for point in points]
    )
    (gradients,) = torch.autograd.grad(values.sum(), points)
    for chosen in (slice(None), slice(1)):
        value, gradient = log_joint.value_and_grad(points[chosen])
        assert_close(value.to(model.dtype), values[chosen].detach().to(model.dtype))
        assert_close(gradient, gradients[chosen])
        assert_close(log_joint.grad(points[chosen]), gradients[chosen])


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("subset", ["*", "last_layer", list(range(3, 60, 4))], ids=["all", "last layer", "entries"])
@pytest.mark.parametrize("case", likelihood_cases())
def test_every_likelihood_agrees_with_autograd(case, subset, dtype):
    likelihood, y = likelihood_cases()[case]
    model = lb.Model(network(nn.Tanh(), dtype, outputs=4), likelihood, lb.Prior(0.7)).restrict(subset)
    assert_log_joint_agrees_with_autograd(model, (randn(11, 4), y), is_fast=True)


@pytest.mark.parametrize("case", likelihood_cases())
def test_gauss_newton_products_agree_with_the_general_path(case, monkeypatch):
    likelihood, y = likelihood_cases()[case]
    model = lb.Model(network(nn.GELU(), outputs=4), likelihood)
    vector = randn(model.dim)

    def product():
        with curvature_product(Problem(model, (randn(11, 4), y)).cached(), model, GGN(), None) as matvec:
            return matvec(vector)

    fast = product()
    monkeypatch.setattr(Perceptron, "of", lambda *_: None)
    assert_close(fast, product())


@pytest.mark.filterwarnings("ignore::laplacebnn.FitWarning")
@pytest.mark.parametrize(
    "method",
    [
        lambda steps: lb.Laplace(structure="diag", optimizer=lb.CG(max_steps=steps), tune=None),
        lambda steps: lb.Laplace(optimizer=lb.LBFGS(max_steps=steps), tune=None),
        lambda steps: lb.Laplace(optimizer=lb.Adam(steps=steps, max_steps=1), tune=None),
        lambda steps: lb.VI("mean_field", steps=steps),
        lambda steps: lb.SVGD(3, steps=steps),
        lambda steps: lb.HMC(warmup=steps, samples=8, max_leapfrog=3),
    ],
    ids=["cg", "lbfgs", "adam", "vi", "svgd", "hmc"],
)
def test_no_step_of_any_method_runs_the_module(method, monkeypatch):
    calls = []
    run = Network.call
    monkeypatch.setattr(Network, "call", lambda *arguments: calls.append(1) or run(*arguments))
    counts = []
    for steps in (1, 5):
        calls.clear()
        lb.fit(small_model(), wave(30), method(steps))
        counts.append(len(calls))
    assert counts[0] == counts[1]


class DoubledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Clipped(nn.Tanh):
    """It is tanh on the example rows, and differs only for large inputs."""

    def forward(self, x):
        return x.tanh().clamp(max=0.999)


def chain():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))


def changed(change):
    net = chain()
    change(net)
    return net


def tie(net):
    net[2].weight = net[0].weight


def replace_forward(net):
    net[1].forward = torch.sin


NOT_PLAIN = {
    "a subclass of Linear": lambda: nn.Sequential(DoubledLinear(3, 3), nn.Tanh(), nn.Linear(3, 3)),
    "a subclass of Sequential": lambda: Residual(*chain()),
    "an inner subclass of Sequential": lambda: nn.Sequential(Residual(*chain()), nn.Linear(3, 3)),
    "a subclass of an activation": lambda: nn.Sequential(nn.Linear(3, 3), Clipped(), nn.Linear(3, 3)),
    "a replaced forward": lambda: changed(replace_forward),
    "a hook": lambda: changed(lambda net: net[0].register_forward_hook(lambda module, x, y: y.square())),
    "a pre-hook": lambda: changed(lambda net: net.register_forward_pre_hook(lambda module, x: x[0] + 1)),
    "a parametrisation": lambda: changed(lambda net: nn.utils.parametrizations.weight_norm(net[0])),
    "tied weights": lambda: changed(tie),
    "one layer twice": lambda: changed(lambda net: net.append(net[0])),
    "another layer": lambda: changed(lambda net: net.insert(1, nn.LayerNorm(3))),
}


@pytest.mark.parametrize("case", NOT_PLAIN)
def test_any_other_network_takes_the_general_path_and_is_right(case):
    net = NOT_PLAIN[case]().double()
    x, y = randn(9, 3), randn(9, 3, seed=1)
    model = lb.Model(net, lb.Gaussian(2.0))
    assert Perceptron.unchecked(model.function, model.weights, x) is None
    assert_log_joint_agrees_with_autograd(model, (x, y), is_fast=False)
    jacobian = reference.jacobian(net, x)[1].reshape(-1, model.dim)
    precision = model.prior_precision.diag() + 2 * jacobian.T @ jacobian
    close(lb.fit(model, (x, y), AS_GIVEN).covariance(), precision.inverse())


def test_backward_and_global_hooks_are_seen():
    model = lb.Model(changed(lambda net: net[2].register_full_backward_hook(lambda *_: None)))
    assert Perceptron.unchecked(model.function, model.weights, torch.randn(3, 3)) is None
    model = lb.Model(chain())
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert Perceptron.unchecked(model.function, model.weights, torch.randn(3, 3)) is None


@pytest.mark.parametrize("wrong", ["forward", "backward"])
def test_a_formula_that_disagrees_with_autograd_is_not_used(wrong, monkeypatch):
    monkeypatch.setitem(WRITTEN_OUT, nn.Tanh, WRITTEN_OUT[nn.Tanh]._replace(**{wrong: lambda module, z, *_: z}))
    model = lb.Model(chain().double())
    assert_log_joint_agrees_with_autograd(model, (randn(9, 3), randn(9, 3, seed=1)), is_fast=False)


def test_rows_with_positions_go_through_the_module():
    model = lb.Model(chain().double())
    assert_log_joint_agrees_with_autograd(model, (randn(9, 1, 3), randn(9, 1, 3, seed=1)), is_fast=False)
    assert not Perceptron.of(model.function, model.weights, randn(3, 3)).accepts(randn(3, 1, 3))


def test_the_hooks_of_another_threads_pass_do_not_turn_the_fast_path_off():
    network = Network(lb.mlp(2, 3, 1, seed=0))
    weights = network.starting_weights()
    with ThreadPoolExecutor(1) as pool:
        with network.use_weights(weights), network.head.register_forward_hook(lambda *arguments: None):
            found = pool.submit(Perceptron.unchecked, network, weights, torch.zeros(3, 2, dtype=weights.dtype))
            wait([found], timeout=0.1)
        assert found.result() is not None
