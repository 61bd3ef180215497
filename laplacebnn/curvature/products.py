"""Products of the curvature with vectors, and the exact Hessian, by a network's passes.

Forward mode is silently wrong on padded embeddings, and `torch.func.hessian` on affine normalisation layers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from laplacebnn.core.autograd import gradient_of
from laplacebnn.core.checks import agree, fixed_direction, ignore_vmap_warning
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.torch_compat import has_custom_backward
from laplacebnn.curvature.jacobians.autograd import autograd_vjp
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.types import CurvatureType
from laplacebnn.data.batch import Batch
from laplacebnn.data.inputs import Inputs, map_inputs
from laplacebnn.likelihoods.general.reading import check_shapes
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem

Matvec: TypeAlias = Callable[[Tensor], Tensor]
#: The rows of the exact Hessian that one batched backward pass computes.
HESSIAN_CHUNK = 8


def _hessian_product(problem: Problem, model: Model, weights: Tensor, batch: Batch, beta_index: int | None) -> Matvec:
    """Return v -> beta H v for a batch's exact Hessian or, given `beta_index`, the H v of that beta's outputs."""
    terms = terms_of(model.likelihood, batch.y)
    output = problem.network.run(batch.x)
    check_shapes(model.likelihood, output, batch.y.values)
    error = -terms.log_prob(output).sum() if beta_index is None else terms.error_per_beta(output, beta_index)
    gradient = gradient_of(error, weights, create_graph=True)
    return lambda vector: gradient_of(gradient, weights, vector)


def _product_by_jacobian(
    jacobians: JacobianProvider, model: Model, curvature_type: CurvatureType, batch: Batch
) -> Matvec:
    """Return the same product from the batch's Jacobian, which needs no derivative of a backward pass."""
    directions = partial(curvature_type.hessian_sqrt, terms_of(model.likelihood, batch.y))
    _, jacobian = jacobians(model.weights, batch.x, directions)
    scale = curvature_type.scale(model).to(jacobian.dtype).repeat(jacobian.count // len(model.betas))
    return lambda vector: jacobian.vjp(jacobian.jvp(vector[None]) * scale)[0]


@contextmanager
def curvature_product(
    problem: Problem, model: Model, curvature_type: CurvatureType, jacobians: JacobianProvider
) -> Iterator[Matvec]:
    """Yield v -> beta H v over all rows, in float64, for one vector [P] or several [S, P].

    The network may keep the model's weights until the context ends.
    """
    weights = model.weights.requires_grad_()

    @contextmanager
    def batch_product(batch: Batch) -> Iterator[Matvec]:
        if curvature_type.is_exact:
            with problem.network.use_weights(weights, plain_kernels=True):
                yield _hessian_product(problem, model, weights, batch, None)
        elif problem.network_info.custom_backward:
            yield _product_by_jacobian(jacobians, model, curvature_type, batch)
        else:
            found = problem.linearise(model.likelihood, weights, batch, plain_kernels=True)
            hessian_sqrt = curvature_type.hessian_sqrt(terms_of(model.likelihood, batch.y), found.output)
            scale = curvature_type.scale(model).to(found.output).expand(found.output.shape[1:]).flatten()
            with found.held():
                yield lambda vector: found.vjp(hessian_sqrt.matvec(found.jvp(vector).flatten(1)) * scale)

    def for_each(product: Matvec, vectors: Tensor) -> Tensor:
        vectors = vectors.to(weights.dtype)
        return (product(vectors) if vectors.ndim == 1 else torch.stack([product(row) for row in vectors])).double()

    def term(vectors: Tensor, batch: Batch) -> list[Tensor]:
        with batch_product(batch) as product:
            return [for_each(product, vectors)]

    table = problem.data.full_batch
    if table is not None and len(table.y) <= 4 * batch_rows(problem.row_numel, weights.device):
        with batch_product(table) as product:  # one graph serves every vector
            yield partial(for_each, product)
    else:
        yield lambda vectors: problem.sum(partial(term, vectors), copies=3)[0]


def exact_hessian(problem: Problem, model: Model) -> Tensor:
    """Return the exact H of all rows without beta, [n_betas, P, P]."""
    return problem.sum(lambda batch: [_batch_hessian(problem, model, batch)], copies=HESSIAN_CHUNK)[0]


def _batch_hessian(problem: Problem, model: Model, batch: Batch) -> Tensor:
    weights = model.weights.requires_grad_()
    eye = torch.eye(len(weights), dtype=weights.dtype, device=weights.device)
    with problem.network.use_weights(weights, plain_kernels=True):
        products = (_hessian_product(problem, model, weights, batch, index) for index in range(len(model.betas)))
        hessians = weights.new_empty(len(model.betas), *eye.shape, dtype=torch.float64)
        for hessian, product in zip(hessians, products):
            hessian.copy_(_matrix_of(product, eye))
    return (hessians + hessians.mT) / 2


def _matrix_of(product: Matvec, eye: Tensor) -> Tensor:
    """Return the products with the rows of `eye`: by vmap if that agrees with one plain product, or else by a loop."""
    direction = fixed_direction(eye)
    expected = product(direction)
    with suppress(RuntimeError), ignore_vmap_warning():
        matrix = torch.func.vmap(product, chunk_size=HESSIAN_CHUNK)(eye)
        if agree((direction @ matrix), expected, expected.norm()):
            return matrix
    return torch.stack([product(unit) for unit in eye])


# A user's `autograd.Function` may lack a second derivative, which autograd can silently take for zero.


def _unit_direction(like: Tensor) -> Tensor:
    """Return a fixed tensor of about unit norm, with no entry that is zero."""
    return torch.arange(1, like.numel() + 1, device=like.device).to(like).sin().view(like.shape) / like.numel() ** 0.5


def check_second_derivatives(problem: Problem, model: Model) -> None:
    """Refuse a custom backward pass under which a Hessian-vector product disagrees with finite differences."""
    if not problem.network_info.custom_backward:
        return
    batch = problem.example_batch
    weights = model.weights.requires_grad_()
    direction = _unit_direction(weights)
    try:
        with problem.network.use_weights(weights, plain_kernels=True):
            found = _hessian_product(problem, model, weights, batch, None)(direction)
    except RuntimeError:
        found = torch.full_like(direction, torch.nan)
    step = torch.finfo(weights.dtype).eps ** (1 / 3)
    ahead = -problem.grad(model.likelihood, weights + step * direction, batch)
    behind = -problem.grad(model.likelihood, weights - step * direction, batch)
    expected = (ahead - behind) / (2 * step)
    if not (found - expected).norm() <= 10 * step * expected.norm():
        raise ValueError(
            'The network has a custom backward pass with no second derivative, which curvature="exact" needs. '
            'Use curvature="ggn".'
        )


def check_input_derivatives(model: Model, example_inputs: Inputs) -> None:
    """Refuse a custom backward pass under which the Jacobian's derivative by x disagrees with finite differences."""
    network = model.function
    weights = model.weights
    zero = weights.new_zeros((), requires_grad=True)

    def shifted_inputs(shift: Tensor | float) -> Inputs:
        return map_inputs(lambda x: x + shift * _unit_direction(x) if x.is_floating_point() else x, example_inputs)

    output = network(weights.requires_grad_(), shifted_inputs(zero))
    if not has_custom_backward(output):
        return
    directions = _unit_direction(output).flatten(1)[:, None]

    def weight_gradient(shift: Tensor | float, create_graph: bool = False) -> Tensor:
        return autograd_vjp(network, weights, network.slices, shifted_inputs(shift), directions, create_graph)[0]

    step = torch.finfo(weights.dtype).eps ** (1 / 3)
    expected = (weight_gradient(step) - weight_gradient(-step)) / (2 * step)
    try:
        found = gradient_of(weight_gradient(zero, create_graph=True), zero, expected)
    except RuntimeError:
        found = torch.full_like(zero, torch.nan)
    if not (found - expected @ expected).abs() <= 10 * step * (expected @ expected):
        raise ValueError(
            "The network has a custom backward pass with no second derivative, which the gradient of a variance "
            "by x needs. Detach x, or predict by sampled weights, with samples=."
        )
