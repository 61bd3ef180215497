"""Products of a curvature with vectors, with no matrix, by reverse-mode derivatives alone.

Forward mode is silently wrong on padded embeddings, and `torch.func.hessian` on affine normalisation layers.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

import torch
from torch import Tensor

from laplacebnn.core.checks import agree
from laplacebnn.core.memory import batch_rows
from laplacebnn.curvature.jacobians.autograd import autograd_vjp
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.types import Source
from laplacebnn.data.batch import Batch
from laplacebnn.data.inputs import Inputs, map_inputs
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.model.tracing import has_custom_backward

Product: TypeAlias = Callable[[Tensor], Tensor]
HESSIAN_CHUNK = 8


def _gradient(output: Tensor, source: Tensor, cotangent: Tensor | None = None, graph: bool = False) -> Tensor:
    if not output.requires_grad:
        return torch.zeros_like(source)
    return torch.autograd.grad(output, source, cotangent, True, graph, materialize_grads=True)[0]


def _output_scale(model: Model, source: Source, output: Tensor) -> Tensor:
    return (model.betas**source.power).to(output).expand(output.shape[1:]).flatten()


def _hessian_product(problem: Problem, model: Model, weights: Tensor, batch: Batch, part: int | None) -> Product:
    """Of the batch's error, or of one beta's part of it without that beta."""
    likelihood = model.likelihood
    output = problem.output(likelihood, batch)
    error = -likelihood.log_prob(output, batch.y).sum() if part is None else likelihood.part(output, batch.y, part)
    slope = _gradient(error, weights, graph=True)
    return lambda vector: _gradient(slope, weights, vector)


def _gauss_newton_product(problem: Problem, model: Model, source: Source, weights: Tensor, batch: Batch) -> Product:
    output = problem.output(model.likelihood, batch)
    root, scale = (
        source.root(model.likelihood, output.detach(), batch.y),
        _output_scale(model, source, output),
    )
    # J'u is linear in u, so its derivative by u gives J v.
    cotangent = torch.zeros_like(output, requires_grad=True)
    pulled = _gradient(output, weights, cotangent, graph=True)

    def product(vector: Tensor) -> Tensor:
        pushed = _gradient(pulled, cotangent, vector).flatten(1)
        return _gradient(output, weights, (root.matvec(pushed) * scale).view(output.shape))

    return product


def _product_by_blocks(jacobians: JacobianProvider, model: Model, source: Source, batch: Batch) -> Product:
    _, jacobian = jacobians(model.weights, batch.x, lambda out: source.root(model.likelihood, out, batch.y))
    scale = (model.betas**source.power).to(jacobian.dtype).repeat(jacobian.count // len(model.betas))
    return lambda vector: jacobian.vjp(jacobian.jvp(vector[None]) * scale)[0]


def _spread(like: Tensor) -> Tensor:
    """A fixed direction of about unit length, with some of every entry."""
    return torch.arange(1, like.numel() + 1, device=like.device).to(like).sin().view(like.shape) / like.numel() ** 0.5


def check_input_derivatives(model: Model, probe: Inputs) -> None:
    """Refuse a custom backward pass that would silently spoil the derivative of the Jacobian by the inputs."""
    network, weights = model.function, model.weights
    shift = weights.new_zeros((), requires_grad=True)

    def moved(by: Tensor | float) -> Inputs:
        return map_inputs(lambda x: x + by * _spread(x) if x.is_floating_point() else x, probe)

    def slope(by: Tensor | float, graph: bool = False) -> Tensor:
        return autograd_vjp(network, weights, network.slices, moved(by), _spread(output).flatten(1)[:, None], graph)[0]

    output = network(weights.requires_grad_(), moved(shift))
    if not has_custom_backward(output):
        return
    step = torch.finfo(weights.dtype).eps ** (1 / 3)
    expected = (slope(step) - slope(-step)) / (2 * step)
    try:
        found = _gradient(slope(shift, graph=True), shift, expected)
    except RuntimeError:
        found = torch.full_like(shift, torch.nan)
    if not (found - expected @ expected).abs() <= 10 * step * (expected @ expected):
        raise ValueError(
            "The network has a custom backward pass with no second derivative, which the gradient of a variance "
            "by x needs. Detach x, or predict by sampled weights, with samples=."
        )


def check_second_derivatives(problem: Problem, model: Model) -> None:
    """A custom backward pass may be missing its own derivative, which autograd can take for zero."""
    if not problem.network_info.custom_backward:
        return
    weights = model.weights.requires_grad_()
    step = torch.finfo(weights.dtype).eps ** (1 / 3)
    direction = _spread(weights)
    try:
        with problem.network.use_weights(weights, plain_kernels=True):
            found = _hessian_product(problem, model, weights, problem.example_batch, None)(direction)
    except RuntimeError:
        found = torch.full_like(direction, torch.nan)
    ahead, behind = (
        problem.batch_error(model.likelihood, weights + s * direction, problem.example_batch) for s in (step, -step)
    )
    expected = (ahead[1] - behind[1]) / (2 * step)
    if not (found - expected).norm() <= 10 * step * expected.norm():
        raise ValueError(
            'The network has a custom backward pass with no second derivative, which curvature="exact" needs. '
            'Use curvature="ggn".'
        )


@contextmanager
def curvature_product(problem: Problem, model: Model, source: Source, jacobians: JacobianProvider) -> Iterator[Product]:
    """v -> beta H v at the model's weights, in float64. It holds the network until the context ends."""
    weights = model.weights.requires_grad_()

    def prepare(batch: Batch) -> Product:
        if source.exact:
            return _hessian_product(problem, model, weights, batch, None)
        if problem.network_info.custom_backward:
            return _product_by_blocks(jacobians, model, source, batch)
        return _gauss_newton_product(problem, model, source, weights, batch)

    with problem.network.use_weights(weights, plain_kernels=True):
        table = problem.data.table
        small = table is not None and len(table.y) <= 4 * batch_rows(problem.row_numel, weights.device)
        kept = prepare(table) if table is not None and small else None

        def product(vector: Tensor) -> Tensor:
            vector = vector.to(weights.dtype)
            return (kept(vector) if kept else problem.sum(lambda batch: [prepare(batch)(vector)], 3)[0]).double()

        yield product


def exact_hessian(problem: Problem, model: Model, batch: Batch) -> Tensor:
    """One batch's H [parts, P, P], without beta."""
    weights = model.weights.requires_grad_()
    hessians = weights.new_empty(len(model.betas), len(weights), len(weights), dtype=torch.float64)
    eye = torch.eye(len(weights), dtype=weights.dtype, device=weights.device)
    with problem.network.use_weights(weights, plain_kernels=True):
        for part, hessian in enumerate(hessians):
            product = _hessian_product(problem, model, weights, batch, part)
            if not _fill_by_vmap(hessian, product, eye):
                for row, unit in zip(hessian, eye):
                    row.copy_(product(unit))
    return (hessians + hessians.mT) / 2


def _fill_by_vmap(hessian: Tensor, product: Product, eye: Tensor) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            for rows, units in zip(hessian.split(HESSIAN_CHUNK), eye.split(HESSIAN_CHUNK)):
                rows.copy_(torch.func.vmap(product)(units))
    except RuntimeError:
        return False
    mix = torch.arange(1, len(eye) + 1, device=eye.device).to(eye).square().sin()
    expected = product(mix)
    return agree((mix.double() @ hessian).to(eye), expected, expected.norm())
