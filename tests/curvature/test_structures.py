"""Every structure and source against the dense reference, over the table of architectures."""

import copy
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import laplacebnn as lb
from laplacebnn.core.memory import BATCH_NUMEL
from laplacebnn.curvature.jacobians import provider
from laplacebnn.curvature.operator import CurvatureOperator
from tests import reference
from tests.architectures import ARCHITECTURES, case, convolutional
from tests.problems import close, randn

pytestmark = [
    pytest.mark.filterwarnings("ignore:The smallest eigenvalue that LowRank kept"),
    pytest.mark.xdist_group("structures"),
]
RANK = 3
STRUCTURES = {"full": "full", "dual": "full", "kron": "kron", "diag": "diag", "low rank": lb.LowRank(RANK)}


def fit(model, data, structure, curvature="ggn"):
    # Rows that cannot be counted beforehand never take the dual form.
    data = iter(data) if structure == "full" and curvature != "exact" else data
    method = lb.Laplace(curvature=curvature, structure=STRUCTURES[structure], optimizer=None, tune=None)
    return lb.fit(model, data, method, seed=0)


def model_of(name, groups="tensor", likelihood=None):
    model = lb.Model(case(name).net, likelihood or case(name).likelihood, lb.Prior(groups=groups))
    return model.replace(alpha=[0.6 + 0.7 * (group % 4) for group in range(len(model.groups))])


def cut_to(structure, matrix):
    if structure == "diag":
        return matrix.diagonal().diag()
    return reference.largest_part(matrix, RANK if structure == "low rank" else None)


@cache
def expected_curvature(name, structure):
    c = case(name)
    if structure == "kron":
        return reference.kronecker(c.net, c.x, c.error, c.kron)
    if structure == "full":
        return reference.gauss_newton(c.net, c.x, c.error)
    return cut_to(structure, expected_curvature(name, "full"))


@cache
def slopes_at_test_rows(name):
    return reference.jacobian(case(name).net, case(name).x_test)


def check(post, name, curvature, tolerance=1e-8):
    c, precision, (output, slopes) = case(name), post.model.prior_precision, slopes_at_test_rows(name)
    covariance = torch.linalg.inv(curvature + precision.diag())
    close(post.covariance(), covariance, tolerance)
    close(torch.cat([std.flatten() for std in post.std().values()]), covariance.diagonal().sqrt(), tolerance)
    close(
        post.gamma,
        torch.bincount(post.model.weight_prior.grouping.index, (covariance @ curvature).diagonal()),
        tolerance,
    )
    close(post.log_evidence, reference.log_evidence(c.net, c.x, c.error, curvature, precision) + c.constant, tolerance)
    joint, pred = slopes.flatten(0, 1) @ covariance @ slopes.flatten(0, 1).T, post.predictive(c.x_test)
    close(pred.output_mean.flatten(1), output, tolerance)
    close(pred.output_variance.flatten(), joint.diagonal(), tolerance)
    close(post.output_covariance(c.x_test), joint, tolerance)


def tolerance_of(structure):
    return 1e-4 if structure == "low rank" else 1e-8  # Lanczos stops at a residual of 3e-6


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gauss_newton(name, structure):
    c = case(name)
    before = copy.deepcopy(c.net.state_dict())
    post = fit(model_of(name), c.batches, structure)
    check(post, name, expected_curvature(name, structure), tolerance_of(structure))
    targets = c.y.numel() * (1 if c.y.is_floating_point() else 2)
    assert ("dual form" in repr(post)) == (structure == "dual" and targets < len(post.model.weights))
    for net in (c.net, post.model.to_module()):
        torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("structure", ["dual", "kron"])
@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "rows reordered"])
def test_one_row_at_a_time(name, structure, monkeypatch):
    monkeypatch.setitem(BATCH_NUMEL, "cpu", 1)
    c = case(name)
    post, slopes = fit(model_of(name), c.batches, structure), slopes_at_test_rows(name)[1]
    covariance = torch.linalg.inv(expected_curvature(name, structure) + post.model.prior_precision.diag())
    close(post.predictive(c.x_test).output_variance.flatten(1), (slopes @ covariance * slopes).sum(-1))


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name != "reentrant checkpoint"])
def test_exact_hessian(name):
    c = case(name)
    # The padding's embedding moves the output, but its gradient is defined to be zero.
    hessian = (reference.hessian if name == "padded embedding" else reference.hessian_by_differences)(
        c.net, c.x, c.error
    )
    post = fit(model_of(name), [(c.x, c.y)], "full", "exact")
    close(post.eigenvalues, torch.linalg.eigvalsh(hessian).flip(0), 1e-6)
    check(post, name, reference.largest_part(hessian), 1e-6)


@pytest.mark.parametrize("name", ["mlp regression", "layer norm", "padded embedding", "attention"])
def test_low_rank_of_the_exact_hessian(name):
    c = case(name)
    post = fit(model_of(name), c.batches, "low rank", "exact")
    check(post, name, cut_to("low rank", reference.hessian(c.net, c.x, c.error)), 1e-4)


@pytest.mark.parametrize("name", ["pixels", "padded embedding", "weight norm", "lstm", "old autograd function"])
def test_low_rank_by_products_as_for_many_outputs(name, monkeypatch):
    monkeypatch.setattr("laplacebnn.curvature.operator.DIRECTIONS_PER_VECTOR", 0)
    monkeypatch.setattr(CurvatureOperator, "sum", lambda *_: pytest.fail("multiplied by Jacobians"))
    check(fit(model_of(name), case(name).batches, "low rank"), name, expected_curvature(name, "low rank"), 1e-4)


@pytest.mark.parametrize("structure", ["full", "dual", "diag", "low rank"])
@pytest.mark.parametrize("name", ["mlp regression", "batch norm", "tied", "tokens, last layer", "pixels"])
def test_empirical_fisher(name, structure):
    c = case(name)
    gradients = reference.row_gradients(c.net, c.x, c.error)
    post = fit(model_of(name), c.batches, structure, "empirical_fisher")
    check(post, name, cut_to(structure, gradients.T @ gradients), tolerance_of(structure))


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
@pytest.mark.parametrize("name", ["mlp", "mlp regression", "pixels", "tokens, last layer", "image regression"])
def test_sampled_fisher_is_gauss_newton_on_average(name, structure):
    c, copies = case(name), 2000
    data = [(torch.cat([c.x] * copies), torch.cat([c.y] * copies))]
    post = fit(model_of(name), data, structure, lb.SampledFisher(1))
    found = (torch.linalg.inv(post.covariance()) - post.model.prior_precision.diag()) / copies
    close(found, expected_curvature(name, structure), 0.04)
    assert not torch.allclose(found, expected_curvature(name, structure), atol=1e-6)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("groups", ["all", "ard"])
@pytest.mark.parametrize("name", ["mlp regression", "conv, groups"])
def test_one_alpha_and_an_alpha_per_input(name, groups, structure):
    c, curvature, tolerance = case(name), expected_curvature(name, structure), tolerance_of(structure)
    post = fit(model_of(name, groups), c.batches, structure)
    check(post, name, curvature, tolerance)
    close(post.eigenvalues, torch.linalg.eigvalsh(curvature).flip(0), tolerance)
    expected = reference.log_evidence(c.net, c.x, c.error, curvature, 3 * post.model.prior_precision) + c.constant
    close(post.log_evidence_at(alpha=3 * post.alpha), expected, tolerance)


@pytest.mark.parametrize("structure", ["full", "dual", "kron", "diag"])
@pytest.mark.parametrize("name", ["mlp regression", "layer norm", "values per token, last layer"])
def test_a_beta_per_output(name, structure):
    c, betas = case(name), torch.tensor([4.0, 0.5, 9.0], dtype=torch.float64)

    def curvature(beta):
        error = reference.squared_error(c.y, beta.expand(c.y.shape[1:]).flatten())
        if structure == "kron":
            return reference.kronecker(c.net, c.x, error, c.kron)
        return cut_to(structure, reference.gauss_newton(c.net, c.x, error))

    post = fit(model_of(name, "ard", lb.Gaussian(betas)), c.batches, structure)
    covariance = torch.linalg.inv(curvature(betas) + post.model.prior_precision.diag())
    close(post.covariance(), covariance)
    close(post.predictive(c.x_test).output_variance.flatten(1), reference.output_variance(c.net, c.x_test, covariance))
    close(post.quadratic.gamma_by_beta, [(covariance @ curvature(one)).trace() for one in betas.diag()])


@pytest.mark.parametrize("structure", STRUCTURES)
def test_weight_samples_and_their_density(structure):
    post = fit(model_of("layer norm", "ard"), case("layer norm").batches, structure)
    precision = expected_curvature("layer norm", structure) + post.model.prior_precision.diag()
    samples = post.sample(50_000, seed=0)
    white = (samples - post.model.weights) @ torch.linalg.cholesky(precision)
    close(white.T @ white / len(white), torch.eye(len(precision)), 0.025)
    gaussian = torch.distributions.MultivariateNormal(post.model.weights, precision_matrix=precision)
    close(post.log_prob(samples[:5]), gaussian.log_prob(samples[:5]), tolerance_of(structure))


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.filterwarnings("ignore:The network is far from linear")
def test_sampled_weights_run_through_the_network(name):
    c = case(name)
    post, net, outputs = fit(model_of(name), [(c.x, c.y)], "diag"), copy.deepcopy(c.net).eval(), []
    for weights in post.sample(3, seed=0):
        nn.utils.vector_to_parameters(weights, reference.free_parameters(net))
        outputs.append(reference.run(net, c.x_test))
    close(post.predictive(c.x_test, samples=3, seed=0).output_mean.flatten(1), torch.stack(outputs).mean(0))


def check_input_gradients(name, structure):
    c = case(name)
    post = fit(model_of(name), [(c.x, c.y)], structure)
    covariance, given = post.covariance(), c.x_test
    x = given["x"] if isinstance(given, dict) else given[0] if isinstance(given, tuple) else given

    def inputs(x):
        return {**given, "x": x} if isinstance(given, dict) else (x, *given[1:]) if isinstance(given, tuple) else x

    def moments(x):
        output, slopes = reference.jacobian(c.net, inputs(x))
        return torch.stack([output, (slopes @ covariance * slopes).sum(-1)])

    direction, leaf = randn(*x.shape, seed=3), x.clone().requires_grad_()
    expected = (moments(x + 1e-6 * direction) - moments(x - 1e-6 * direction)) / 2e-6
    pred, mix = post.predictive(inputs(leaf)), randn(*expected.shape[1:], seed=4)
    for moment, slopes in zip((pred.output_mean, pred.output_variance), expected):
        found = torch.autograd.grad((moment.flatten(1) * mix).sum(), leaf, retain_graph=True)[0]
        close((found * direction).flatten(1).sum(1), (slopes * mix).sum(1), 1e-6)


@pytest.mark.parametrize(
    "name", [name for name in ARCHITECTURES if name not in ("padded embedding", "reentrant checkpoint")]
)
def test_input_gradients_equal_finite_differences(name):
    check_input_gradients(name, "kron")


@pytest.mark.parametrize("structure", ["full", "dual", "diag", "low rank"])
@pytest.mark.parametrize("name", ["mlp regression", "layer norm", "conv, groups"])
def test_input_gradients_under_each_structure(name, structure):
    check_input_gradients(name, structure)


PLAIN = ["mlp", "in-place relu", "last layer", "frozen bias", "linear on sequences", "1 x 1 conv as the head"]
PLAIN += ["conv, 32 x 1", "conv, stride and dilation", "conv, groups", "conv, same and circular", "conv, 3d"]
PLAIN += ["batch norm", "layer norm", "registered twice", "object with logits", "tokens", "pixels, last layer"]


@pytest.mark.parametrize("name", PLAIN)
def test_plain_layers_take_the_fast_path_in_float32(name, monkeypatch):
    c = case(name)
    monkeypatch.setattr(provider.JacobianProvider, "_general", lambda *_: pytest.fail("took the general path"))
    model = lb.Model(copy.deepcopy(c.net).float(), c.likelihood)
    check(fit(model, c.batches, "kron"), name, expected_curvature(name, "kron"), 1e-4)


@given(*[st.integers(1, 3)] * 3, st.integers(0, 2), st.sampled_from([1, 2]), st.booleans())
def test_any_convolution_has_autograds_diagonal(kernel, stride, dilation, padding, groups, bias):
    torch.manual_seed(0)
    layer, x = nn.Conv1d(2, 2, kernel, stride, padding, dilation, groups, bias).double(), randn(3, 2, 8)
    net, y = convolutional(layer, layer(x)[0].numel()).double(), randn(3, 3, seed=1)
    post = fit(lb.Model(net, lb.Gaussian(1.0)), (x, y), "diag")
    close(post.covariance().diagonal(), 1 / (1 + reference.jacobian(net, x)[1].square().sum((0, 1))))
    assert not post.quadratic.curvature.jacobians.other_parameters


@pytest.mark.parametrize(("structure", "name"), [("matrix_free", "matrix_free"), (lb.Nystrom(2), "nystrom")])
def test_a_curvature_refuses_what_it_lacks(structure, name):
    method = lb.Laplace(structure=structure, optimizer=None, tune=None)
    curvature = lb.fit(lb.Model(lb.mlp(2, 3, 1, seed=0)), (randn(20, 2), randn(20, 1)), method).quadratic.curvature
    with pytest.raises(ValueError, match=f'A "{name}" posterior has no log_prob. Use structure="kron" or "full".'):
        curvature.require("log_prob")
