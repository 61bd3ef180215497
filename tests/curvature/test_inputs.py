"""Awkward networks, sizes and options: each gives the right answer, or an error that names the way out."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

import laplacebnn as lb
from tests import reference
from tests.architectures import Net, OldSine, case, mlp, two_layers
from tests.problems import blobs, close, randn, wave

pytestmark = pytest.mark.filterwarnings("ignore:The smallest eigenvalue that LowRank kept")
STRUCTURES = ["full", "kron", "diag", lb.LowRank(3)]


def fit(model, data, structure, curvature="ggn"):
    return lb.fit(model, data, lb.Laplace(curvature=curvature, structure=structure, optimizer=None, tune=None))


class LargestTensor(TorchDispatchMode):
    floats = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.floats = max(self.floats, result.untyped_storage().nbytes() // result.element_size())
        return result


def probed_only(net):
    """A copy on which any work beyond a probe of three rows fails the test."""
    net = copy.deepcopy(net)
    net.register_forward_pre_hook(lambda _, inputs: pytest.fail("work began") if len(inputs[0]) > 3 else None)
    return net


@pytest.mark.parametrize("structure", STRUCTURES, ids=str)
def test_an_output_scaled_by_ten_has_a_hundred_times_the_variance(structure):
    plain, x, y = two_layers(lambda m, x: m.head(m.body(x).tanh())).double(), randn(20, 2), randn(20, 3, seed=1)
    scaled = copy.deepcopy(plain)
    scaled.function = lambda m, x: 10 * m.head(m.body(x).tanh()) + 5
    structure = lb.LowRank(6) if isinstance(structure, lb.LowRank) else structure  # eigenvalues come in threes
    one = fit(lb.Model(plain, lb.Gaussian(4.0)).restrict("last_layer"), (x, y), structure)
    ten = fit(lb.Model(scaled, lb.Gaussian(0.04)).restrict("last_layer"), (x, 10 * y + 5), structure)
    close(ten.predictive(x + 1).variance, 100 * one.predictive(x + 1).variance, 1e-5)


@pytest.mark.parametrize(
    ("name", "layers"), [("batch norm", "'1'"), ("lstm", "'cell'"), ("used outside its layer", "'body'"), ("mlp", "")]
)
def test_the_summary_names_the_layers_with_a_diagonal_block(name, layers):
    c = case(name)
    summary = repr(fit(lb.Model(c.net, c.likelihood), c.batches, "kron"))
    assert "Kronecker factors" + (f", with diagonal blocks for {layers}\n" if layers else "\n") in summary


@pytest.mark.parametrize("structure", STRUCTURES, ids=str)
def test_a_loader_that_shuffles_gives_the_same_curvature(structure):
    model, data = lb.Model(mlp(nn.Tanh()).double(), lb.Categorical()), blobs(22)
    loader = DataLoader(TensorDataset(*data), batch_size=7, shuffle=True)
    close(fit(model, loader, structure).covariance(), fit(model, data, structure).covariance(), 1e-5)


@pytest.mark.parametrize("rows", [60, 400])
@pytest.mark.parametrize("structure", STRUCTURES, ids=str)
def test_float32_at_a_large_beta_and_a_small_alpha(structure, rows):
    x, y = wave(rows)
    model = lb.Model(lb.mlp(2, 50, 1, dtype=torch.float32, seed=0), lb.Gaussian(1e4), lb.Prior(0.01))
    with pytest.warns(lb.FitWarning, match="double") if structure == "kron" else nullcontext():
        post = fit(model, (x, y), structure)
    exact = fit(lb.Model(model.to_module().double(), model.likelihood, model.prior), (x, y), structure)
    variance = post.predictive(x).output_variance
    assert math.isfinite(post.log_evidence) and (variance > 0).all()
    ratio = variance / exact.predictive(x).output_variance
    # Float32 factors lose their smallest eigenvalues, which must not narrow the error bars.
    assert ratio.min() > 0.99 and (structure == "kron" or ratio.max() < 1.01)


@pytest.mark.parametrize("structure", ["kron", "diag"])
def test_tuning_recovers_two_noise_levels(structure):
    x, net = randn(1000, 2), lb.mlp(2, 4, 2, seed=0)
    noise = torch.tensor([0.1, 2.0], dtype=torch.float64)
    data = x, net(x).detach() + noise * randn(1000, 2, seed=1)
    post = lb.fit(lb.Model(net, lb.Gaussian([1.0, 1.0])), data, lb.Laplace(structure=structure, optimizer=None))
    close(post.beta.rsqrt() / noise, [1.0, 1.0], 0.06)


@pytest.mark.parametrize("structure", ["kron", "diag"])
@pytest.mark.parametrize("task", ["classes", "values"])
def test_a_large_image_as_the_output_is_refused_at_once_or_sampled(task, structure):
    net, x = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.Tanh(), nn.Conv2d(2, 3, 1)), randn(4, 1, 64, 64)
    y = randn(4, 3, 64, 64, seed=1)
    likelihood, y = (lb.Categorical(), y.argmax(1)) if task == "classes" else (lb.Gaussian(), y)
    model = lb.Model(net, likelihood)
    with pytest.raises(ValueError, match=r"(8,192|12,288) output directions.*sampled_fisher"):
        fit(lb.Model(probed_only(net), likelihood), (x, y), structure)
    post = fit(model, (x, y), structure, "sampled_fisher")
    assert post.predictive(x[:1], samples=4).output_variance.shape == (1, 3, 64, 64)
    if task == "classes":
        variance = fit(model.restrict("last_layer"), (x, y), structure).predictive(x[:1]).output_variance
        assert variance.shape == (1, 3, 64, 64) and (variance > 0).all()


def test_a_head_of_3100_classes_needs_no_tensor_per_row_and_class_pair():
    net, x, y = nn.Linear(128, 3100), randn(40, 128).float(), torch.arange(40)
    with LargestTensor() as largest:
        variance = fit(lb.Model(net, lb.Categorical()), (x, y), "diag").predictive(x).output_variance
    assert largest.floats < 3100**2
    p, squares = net(x).softmax(1).detach().double(), torch.cat([x, torch.ones(40, 1)], 1).double().square()
    close(variance, squares @ (1 / (1 + squares.T @ (p * (1 - p)))), 1e-5)


def test_100000_test_rows_are_taken_in_batches():
    x, y = wave(300)
    post, many = fit(lb.Model(lb.mlp(2, 30, 1, seed=0)), (x, y), "full"), randn(100_000, 2)
    with LargestTensor() as largest:
        variance = post.predictive(many).variance
    assert largest.floats < len(many) * len(post.model.weights) / 4
    close(variance[-5:], post.predictive(many[-5:]).variance)


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
def test_a_small_subset_of_a_large_network_takes_little_memory(structure):
    net, (x, y) = lb.mlp(2, (300, 300), 3, seed=0), blobs(12)
    model = lb.Model(net, lb.Categorical())
    size = len(model.weights)
    index = torch.arange(0, size, size // 20)
    with LargestTensor() as largest:
        post = fit(model.restrict(index), (x, y), structure)
        variance = post.predictive(x).output_variance
    assert largest.floats <= 2 * size
    output, slopes = reference.jacobian(net, x)
    slopes, outer = slopes[..., index], reference.output_hessians(output, reference.cross_entropy(y))
    curvature = torch.einsum("ncp,ncd,ndq->pq", slopes, outer, slopes)
    curvature = curvature if structure == "full" else curvature.diagonal().diag()
    close(variance, (slopes @ torch.linalg.inv(curvature + torch.eye(len(index))) * slopes).sum(-1))


@pytest.mark.parametrize(
    ("curvature", "structure", "beta", "remedy"),
    [
        ("exact", "kron", 1.0, 'Use curvature="ggn", or structure="full"'),
        ("exact", "diag", 1.0, 'Use curvature="ggn", or structure="full"'),
        ("sampled_fisher", lb.LowRank(2), 1.0, 'Use curvature="ggn"'),
        ("ggn", lb.LowRank(2), [1.0, 2.0, 3.0], "Use one beta"),
        ("empirical_fisher", "diag", [1.0, 2.0, 3.0], "Use one beta"),
        ("ggn", "kfac", 1.0, "'full', 'kron', 'diag'"),
        ("fisher", "kron", 1.0, "'sampled_fisher', 'empirical_fisher'"),
    ],
)
def test_a_combination_that_does_not_exist_is_refused_before_any_work(curvature, structure, beta, remedy):
    data = randn(5, 2), randn(5, 3)
    with pytest.raises(ValueError, match=remedy):
        fit(lb.Model(probed_only(mlp(nn.Tanh())), lb.Gaussian(beta)), data, structure, curvature)


@pytest.mark.parametrize("optimizer", [None, "cg", "adam"])
@pytest.mark.parametrize(
    ("structure", "remedy"), [("full", '"kron" or "diag"'), ("kron", '"diag"'), (lb.LowRank(500), "Lower the rank")]
)
def test_a_job_too_large_for_memory_is_refused_before_any_work(structure, remedy, optimizer, monkeypatch):
    monkeypatch.setenv("LAPLACEBNN_MEMORY_GB", "0.01")
    net, data = lb.mlp(2, 1000, 1, seed=0), wave(600)
    with pytest.raises(MemoryError, match=f"GB of memory.*{remedy}"):
        lb.fit(lb.Model(probed_only(net)), data, lb.Laplace(structure=structure, optimizer=optimizer))
    assert math.isfinite(fit(lb.Model(net), data, "diag").log_evidence)


@pytest.mark.parametrize(
    "method",
    [lb.Laplace(structure=lb.LowRank(2), optimizer=None), lb.Laplace(curvature="exact", optimizer=None), lb.Laplace()],
)
def test_a_one_shot_iterator_is_refused_where_a_second_pass_is_needed(method):
    c = case("mlp")
    with pytest.raises(ValueError, match=r"one-shot iterator.*list of its batches"):
        lb.fit(lb.Model(c.net, c.likelihood), iter(c.batches), method)


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
def test_a_one_shot_iterator_serves_for_curvature_and_tuning(structure):
    c, method = case("mlp"), lb.Laplace(structure=structure, optimizer=None)
    once, listed = (lb.fit(lb.Model(c.net, c.likelihood), data, method) for data in (iter(c.batches), c.batches))
    close(once.covariance(), listed.covariance(), 1e-6)


class SineOnce(OldSine):
    @staticmethod
    def backward(ctx, slope):
        return slope * ctx.saved_tensors[0].detach().cos()


@pytest.mark.parametrize(
    "net", [case("reentrant checkpoint").net, two_layers(lambda m, x: m.head(SineOnce.apply(m.body(x)))).double()]
)
def test_a_backward_pass_with_no_derivative_of_its_own_is_refused_where_one_is_needed(net):
    model, (x, y) = lb.Model(net, lb.Categorical()), blobs(6)
    with pytest.raises(ValueError, match=r'no second derivative.*curvature="ggn"'):
        fit(model, (x, y), "full", "exact")
    with pytest.raises(ValueError, match="no second derivative"):
        fit(model, (x, y), "full").predictive(x.requires_grad_())


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: mlp(nn.BatchNorm1d(4, track_running_stats=False)), "no running statistics"),
        (lambda: mlp(Net(lambda m, x: nn.functional.dropout(x))), "changes from call to call"),
        (lambda: mlp(Net(lambda m, x: x - x.mean(0))), "rest of its batch"),
        (lambda: mlp(Net(lambda m, x: x.detach())), "No gradient reaches 0.weight"),
    ],
)
def test_a_network_without_a_jacobian_per_row_is_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        fit(lb.Model(build(), lb.Categorical()), blobs(6), "kron")


def test_a_layer_that_passes_the_probe_but_fails_later_gets_a_diagonal_block():
    c, (x, y) = case("rows reordered"), blobs(9)
    x[:3] = x[:3].sort(0).values
    model = lb.Model(c.net, c.likelihood)
    post = fit(model, (x, y), "kron")
    expected = reference.kronecker(c.net, x, reference.cross_entropy(y), ["head"])
    close(post.covariance(), torch.linalg.inv(expected + torch.eye(len(expected))))
    assert "diagonal blocks for 'body'" in repr(post)
    with pytest.raises(ValueError, match=r"no Kronecker form.*diag"):
        fit(model, iter([(x, y)]), "kron")
    post = fit(model, (x[:3], y[:3]), "kron")
    close(post.predictive(x).output_variance, reference.output_variance(c.net, x, post.covariance()))


def test_a_parameter_with_no_axes():
    net = two_layers(lambda m, x: m.gain * m.head(m.body(x).tanh()), gain=nn.Parameter(torch.ones(()))).double()
    x, y = blobs(6)
    expected = 1 / (1 + reference.gauss_newton(net, x, reference.cross_entropy(y))[0, 0])
    close(fit(lb.Model(net, lb.Categorical()), (x, y), "kron").std()["gain"], expected.sqrt())


def test_a_network_that_ends_in_a_sigmoid_is_refused():
    x, y = blobs(6, 2)
    with pytest.raises(ValueError, match="logits are expected"):
        fit(lb.Model(nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()), lb.Bernoulli()), (x, y), "kron")
