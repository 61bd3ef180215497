"""Prediction by the network linearised at w_MAP: outputs N(y(x, w_MAP), J A^-1 J') (PRML 5.168 to 5.173)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.memory import cache_rows, check_memory, memory_limit
from laplacebnn.core.runtime import differentiable
from laplacebnn.curvature.jacobians.blocks import FactoredCovariance, Jacobian
from laplacebnn.curvature.jacobians.products import ProductJacobian
from laplacebnn.curvature.operator import MAX_BACKWARD_PASSES
from laplacebnn.curvature.products import check_input_derivatives
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.inputs import Inputs, count_rows
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.classification import ClassLikelihood, has_separate_labels
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.hessian_sqrt import IdentitySqrt
from laplacebnn.likelihoods.general.mixture import OutputMixture, check_finite_outputs, mixture_of
from laplacebnn.networks.inspection.tracing import example_rows
from laplacebnn.prediction.input_batches import InputBatches
from laplacebnn.prediction.predictive import CompactBatch, Predictive, predict_in_batches

#: A product with a Jacobian holds about this many tensors of the outputs' size.
PRODUCT_COPIES = 8

#: With more classes or outputs than this, a prediction has their variances and not their covariance.
LARGEST_COVARIANCE_BLOCK = 300


def covariance_block(likelihood: Likelihood, output: Tensor) -> int:
    """Return how many neighbouring outputs a prediction needs the joint covariance of."""
    is_joint = output.shape[-1] <= LARGEST_COVARIANCE_BLOCK and not has_separate_labels(likelihood)
    return output.shape[-1] if is_joint else 1


def linearised_inputs(quadratic: LocalQuadratic, x: Any, grad_enabled: bool) -> InputBatches:
    """Read `x`, and check that the network's Jacobian can be differentiated by it, if that is wanted."""
    inputs = InputBatches(quadratic.model, x, grad_enabled)
    if inputs.needs_graph:
        check_input_derivatives(quadratic.model, inputs.example_inputs)
    return inputs


def predicts_by_products(quadratic: LocalQuadratic, x: Inputs, n_outputs: int) -> bool:
    """Return whether rows like those of `x` have too many outputs for a backward pass each.

    Their covariance then comes from the Jacobian's products with the precision's `directions`.
    """
    network = quadratic.curvature.jacobians.network
    if network.is_formula:
        return False
    passes = n_outputs
    if network.rows_interact:
        passes = min(count_rows(x) * n_outputs, 2 * network.size)
        if 32 * count_rows(x) * n_outputs * network.size > memory_limit(network.device):
            return True
    elif not quadratic.curvature.jacobians.numel(quadratic.model.weights, x).per_direction:
        return False  # a last layer takes no backward pass
    held = quadratic.precision.n_directions
    return passes > (MAX_BACKWARD_PASSES if held is None else 2 * held)


def linearise(
    quadratic: LocalQuadratic, x: Inputs, by_products: bool, needs_graph: bool = False
) -> tuple[Tensor, Jacobian | ProductJacobian]:
    """Return the output on a batch, and its Jacobian."""
    jacobians = quadratic.curvature.jacobians
    if not by_products:
        return jacobians(quadratic.model.weights, x, IdentitySqrt, needs_graph)
    products = ProductJacobian(jacobians.network, quadratic.model.weights, x, needs_graph)
    return products.output, products


def covariance_numel(quadratic: LocalQuadratic, example_inputs: Inputs, n_outputs: int) -> int:
    """Return the size of one row's Jacobian and covariance, in float64 numbers. Refuse a row too large for memory."""
    jacobians = quadratic.curvature.jacobians
    if predicts_by_products(quadratic, example_inputs, n_outputs):
        return PRODUCT_COPIES * n_outputs
    numel = jacobians.numel(quadratic.model.weights, example_inputs)
    block_size = n_outputs // numel.positions
    # A wide last layer under a block-diagonal structure gives its variances with no C x C matrix.
    if block_size > LARGEST_COVARIANCE_BLOCK and numel.per_direction == quadratic.precision.numel_per_output == 0:
        block_size = 1
    per_output = numel.per_direction + numel.diagonal_workspace + quadratic.precision.numel_per_output
    total = numel.inputs + n_outputs * (2 * per_output + block_size)
    what = f"The Jacobian of one row's {n_outputs:,} outputs"
    check_memory(16 * total, jacobians.network.device, what, "Predict by sampled weights, with samples=.")
    # As in a fit, float32 uses its saving on larger batches. What the precision holds is float64 in any case.
    in_float64 = 2 * n_outputs * quadratic.precision.numel_per_output
    return in_float64 + math.ceil((total - in_float64) * jacobians.network.dtype.itemsize / 8)


def mixture_from_jacobian(
    quadratic: LocalQuadratic,
    output: Tensor,
    jacobian: Jacobian | ProductJacobian,
    calibration: Calibration = UNCALIBRATED,
) -> OutputMixture:
    """Return the predictive distribution of a batch, given its output and the Jacobian of that."""
    likelihood = quadratic.model.likelihood
    if isinstance(jacobian, ProductJacobian):
        return _mixture(likelihood, output, _covariance_by_products(quadratic, output, jacobian), calibration)
    block_size = covariance_block(likelihood, output)
    return _mixture(likelihood, output, quadratic.precision.output_covariance(jacobian, block_size), calibration)


def _covariance_by_products(quadratic: LocalQuadratic, output: Tensor, jacobian: ProductJacobian) -> Tensor:
    """Return the blocks [n, G, g, g] of J Z'Z J', without holding more than one product at a time."""
    likelihood = quadratic.model.likelihood
    block_size = covariance_block(likelihood, output)
    if jacobian.count > LARGEST_COVARIANCE_BLOCK and not likelihood.is_classification:
        block_size = 1  # so few directions say little about the covariances of so many pixels
    total = output.new_zeros(())
    for tangent in jacobian.tangents(quadratic.precision.directions):
        if block_size == 1 and isinstance(likelihood, ClassLikelihood):
            tangent = likelihood.without_idle_shift(tangent, output)
        blocks = tangent.reshape(len(output), -1, block_size, 1)
        total = torch.addcmul(total, blocks, blocks.mT)
    return total


def _mixture(likelihood: Likelihood, output: Tensor, blocks: Tensor, calibration: Calibration) -> OutputMixture:
    """Return the predictive distribution of a batch, given its output and the blocks [..., g, g] of its covariance."""
    return mixture_of(likelihood, output[None], blocks.reshape(1, len(output), -1, *blocks.shape[-2:]), calibration)


def _compact_if_possible(
    quadratic: LocalQuadratic, x: Inputs, calibration: Calibration
) -> OutputMixture | CompactBatch:
    """Predict one batch, with no graph. A last layer's covariances stay factored until they are needed."""
    likelihood = quadratic.model.likelihood
    with torch.no_grad():
        output, jacobian = quadratic.curvature.jacobians(quadratic.model.weights, x, IdentitySqrt)
        block_size = covariance_block(likelihood, output)
        factored = quadratic.precision.factored_output_covariance(jacobian) if block_size > 1 else None
        if factored is None:
            return mixture_from_jacobian(quadratic, output, jacobian, calibration)
    check_finite_outputs(output, factored.variances)
    basis = factored.basis

    def expand(means: Tensor, variances: Tensor) -> OutputMixture:
        blocks = FactoredCovariance(variances.flatten(0, 1), basis).blocks(block_size)
        return _mixture(likelihood, means, blocks, calibration)

    by_row = factored.variances.unflatten(0, (len(output), -1))
    return CompactBatch([output, by_row], expand, cache_rows(output[0].numel() * block_size, output.device))


def linearised_mixture(
    quadratic: LocalQuadratic,
    x: Inputs,
    calibration: Calibration = UNCALIBRATED,
    needs_graph: bool = False,
    by_products: bool | None = None,
) -> OutputMixture:
    """Return the predictive distribution of one batch of inputs."""
    if by_products is None:
        network = quadratic.curvature.jacobians.network
        example = example_rows(x, network.rows_interact)
        with torch.no_grad():
            by_products = predicts_by_products(quadratic, example, network(quadratic.model.weights, example)[0].numel())
    with torch.set_grad_enabled(needs_graph):
        output, jacobian = linearise(quadratic, x, by_products, needs_graph)
        return mixture_from_jacobian(quadratic, output, jacobian, calibration)


def linearised_predictive(
    members: Sequence[LocalQuadratic],
    x: Any,
    progress: bool,
    calibration: Calibration = UNCALIBRATED,
) -> Predictive:
    """Return the equal mixture of one or more linearised networks of one shape."""
    grad_enabled = torch.is_grad_enabled()
    with differentiable():
        inputs = linearised_inputs(members[0], x, grad_enabled)
        needs_graph = inputs.needs_graph
        n_outputs = inputs.example_output[0].numel()
        by_products = predicts_by_products(members[0], inputs.example_inputs, n_outputs)

        def predict(batch: Inputs) -> OutputMixture | CompactBatch:
            if len(members) == 1 and not (needs_graph or by_products):
                return _compact_if_possible(members[0], batch, calibration)
            mixtures = [linearised_mixture(member, batch, calibration, needs_graph, by_products) for member in members]
            return OutputMixture.of_members(mixtures)

        row_numel = inputs.row_numel + covariance_numel(members[0], inputs.example_inputs, n_outputs)
        return predict_in_batches(members[0].model.likelihood, inputs, predict, row_numel, progress)
