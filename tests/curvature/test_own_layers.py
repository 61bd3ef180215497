"""Subclasses of torch's layers, and heads whose output is an image."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import laplacebnn as lb
from laplacebnn.curvature.jacobians.products import ProductJacobian
from laplacebnn.likelihoods.general.hessian_sqrt import IdentitySqrt
from tests import reference
from tests.architectures import BODY, frozen
from tests.problems import close, randn

UNIT_NOISE = lb.Gaussian(1.0)


def fit(model, data, structure, curvature="ggn"):
    return lb.fit(model, data, lb.Laplace(curvature=curvature, structure=structure, optimizer=None, tune=None))


def subclass(base, before=lambda x: x, after=lambda x: x):
    class Changed(base):
        def forward(self, x):
            return after(super().forward(before(x)))

    return Changed


def check(post, net, x, curvature):
    covariance = torch.linalg.inv(curvature + torch.eye(len(curvature)))
    close(post.covariance(), covariance)
    close(post.predictive(x).output_variance.flatten(1), reference.output_variance(net, x, covariance))
    return covariance


#: Each layer, and the shape of a row of its input. The clipped ones change nothing on the first three rows.
LAYERS = {
    "sliced input": (lambda: subclass(nn.Linear, lambda x: x[:, :2])(2, 2), (3,)),
    "widened input": (lambda: subclass(nn.Linear, lambda x: torch.cat([x, x.sin()], 1))(6, 2), (3,)),
    "sliced output": (lambda: subclass(nn.Linear, after=lambda x: x[:, :2])(3, 4), (3,)),
    "clipped input": (lambda: subclass(nn.Linear, lambda x: x.clamp(-1, 1))(3, 2), (3,)),
    "clipped tokens": (lambda: subclass(nn.Linear, lambda x: x.clamp(-1, 1))(3, 2), (2, 3)),
    "sliced tokens": (lambda: subclass(nn.Linear, after=lambda x: x[..., :2])(3, 3), (2, 3)),
    "causal convolution": (lambda: subclass(nn.Conv1d, lambda x: functional.pad(x, (3, 0)))(1, 2, 4), (1, 3)),
    "clipped convolution": (lambda: subclass(nn.Conv1d, lambda x: x.clamp(-1, 1))(1, 1, 2), (1, 3)),
    "sliced norm": (lambda: subclass(nn.BatchNorm1d, lambda x: x[:, :2])(2), (3,)),
    "norm over channels": (lambda: subclass(nn.LayerNorm, lambda x: x.mT, lambda x: x.mT)(3), (3, 2)),
}


@pytest.mark.parametrize("place", ["head", "last layer", "inside"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_that_changes_its_input_or_output(name, place):
    build, shape = LAYERS[name]
    net, x = (
        nn.Sequential(nn.PReLU(), build(), *[nn.Tanh()] * (place == "inside")).double().eval(),
        2 * randn(6, *shape),
    )
    x[:3] = x[:3].tanh()
    y = randn(*net(x).shape)
    model = lb.Model(net, UNIT_NOISE)
    if place == "last layer":
        model = model.restrict("last_layer")
        frozen(net, "0.weight")
    curvature = reference.gauss_newton(net, x, reference.squared_error(y))
    check(fit(model, (x, y), "full"), net, x, curvature)
    check(fit(model, (x, y), "kron"), net, x, curvature.diagonal().diag())


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
@pytest.mark.parametrize(("rows", "beta"), [(1, 2.0), (4, [1.0, 2.0, 5.0])])
def test_a_head_whose_output_is_an_image(rows, beta, structure):
    net = frozen(nn.Sequential(nn.Conv2d(1, 2, 1), nn.Tanh(), nn.Conv2d(2, 2, 3, padding=1)).double(), *BODY)
    x, y = randn(rows, 1, 2, 3), randn(rows, 2, 2, 3)
    error = reference.squared_error(y, torch.tensor(beta).expand(y.shape[1:]).flatten())
    curvature = reference.gauss_newton(net, x, error)
    if structure != "full":
        curvature = reference.kronecker(net, x, error, ["2"] if structure == "kron" else [])
    post = fit(lb.Model(net, lb.Gaussian(beta)), (x, y), structure)
    covariance = check(post, net, x, curvature)
    slopes = reference.jacobian(net, x)[1].flatten(0, 1)
    close(post.output_covariance(x), slopes @ covariance @ slopes.T)


def test_the_head_of_a_large_image_needs_no_backward_passes():
    net = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Tanh(), nn.Conv2d(2, 3, 1)).double()
    x, y = randn(2, 1, 48, 48), randn(2, 3, 48, 48)
    design = functional.pad(net[:2](x).detach().movedim(1, -1), (0, 1), value=1.0)
    covariance = torch.linalg.inv(design.flatten(0, 2).T @ design.flatten(0, 2) + torch.eye(3))
    post = fit(lb.Model(net, UNIT_NOISE).restrict("last_layer"), (x, y), "kron")
    close(post.predictive(x).output_variance, (design @ covariance * design).sum(-1)[:, None].expand_as(y))


def test_a_head_that_needs_too_many_backward_passes_is_told_a_remedy_that_works():
    net = nn.Sequential(nn.Conv2d(1, 2, 1), nn.Conv2d(2, 1, 1), nn.Sigmoid()).double()
    data = randn(2, 1, 72, 72), randn(2, 1, 72, 72)
    with pytest.raises(ValueError, match="sampled_fisher") as refusal:
        fit(lb.Model(net, UNIT_NOISE), data, "full")
    assert "last layer" not in str(refusal.value)
    assert fit(lb.Model(net, UNIT_NOISE), data, "full", "sampled_fisher").covariance().isfinite().all()


class OpaqueSine(torch.autograd.Function):
    """Its backward pass is right, and has no derivative."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(context, gradient):
        return (gradient * context.saved_tensors[0].cos()).detach()


def test_products_refuse_a_backward_pass_with_no_derivative_in_a_hook():
    network = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2)).double()
    network[0].register_forward_hook(lambda module, inputs, output: OpaqueSine.apply(output))
    model = lb.Model(network)
    with pytest.raises(ValueError, match="custom backward pass with no derivative"):
        ProductJacobian(model.function, model.weights, randn(5, 2)).jvp(randn(1, model.dim))
    with pytest.raises(ValueError, match="custom backward pass with no derivative"):  # taken column by column
        model.function.jacobian(model.weights, randn(50, 2), IdentitySqrt)
