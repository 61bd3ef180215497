"""Prediction by the network linearised at w_MAP: outputs N(y(x, w_MAP), J A^-1 J') (PRML 5.168 to 5.173)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.memory import check_memory
from laplacebnn.core.runtime import differentiable
from laplacebnn.curvature.jacobians.blocks import Jacobian
from laplacebnn.curvature.products import check_input_derivatives
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.inputs import Inputs
from laplacebnn.likelihoods.base import LARGEST_COVARIANCE_BLOCK
from laplacebnn.likelihoods.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.hessian_sqrt import IdentitySqrt
from laplacebnn.likelihoods.mixture import OutputMixture
from laplacebnn.prediction.input_batches import InputBatches
from laplacebnn.prediction.predictive import Predictive, predict_in_batches


def linearised_inputs(quadratic: LocalQuadratic, x: Any, grad_enabled: bool) -> InputBatches:
    """Read `x`, and check that the network's Jacobian can be differentiated by it, if that is wanted."""
    inputs = InputBatches(quadratic.model, x, grad_enabled)
    if inputs.needs_graph:
        check_input_derivatives(quadratic.model, inputs.example_inputs)
    return inputs


def covariance_numel(quadratic: LocalQuadratic, example_inputs: Inputs, n_outputs: int) -> int:
    """Return the numbers that one row's Jacobian and covariance take. Refuse a row that does not fit in memory."""
    jacobians = quadratic.curvature.jacobians
    numel = jacobians.numel(quadratic.model.weights, example_inputs)
    block_size = n_outputs // numel.positions
    # A wide last layer under a block-diagonal structure gives its variances with no C x C matrix.
    if block_size > LARGEST_COVARIANCE_BLOCK and numel.per_direction == quadratic.precision.numel_per_output == 0:
        block_size = 1
    per_output = numel.per_direction + numel.diagonal_workspace + quadratic.precision.numel_per_output
    total = numel.inputs + n_outputs * (2 * per_output + block_size)
    what = f"The Jacobian of one row's {n_outputs:,} outputs"
    check_memory(16 * total, jacobians.network.device, what, "Predict by sampled weights, with samples=.")
    return total


def mixture_from_jacobian(
    quadratic: LocalQuadratic, output: Tensor, jacobian: Jacobian, calibration: Calibration = UNCALIBRATED
) -> OutputMixture:
    """Return the predictive distribution of a batch, given its output and the Jacobian of that."""
    likelihood = quadratic.model.likelihood
    block_size = likelihood.covariance_block(output)
    covariance = quadratic.precision.output_covariance(jacobian, block_size)
    covariance = covariance.reshape(1, len(output), -1, block_size, block_size)
    return likelihood.predictive(output[None], covariance, calibration)


def linearised_mixture(
    quadratic: LocalQuadratic, x: Inputs, calibration: Calibration = UNCALIBRATED, needs_graph: bool = False
) -> OutputMixture:
    """Return the predictive distribution of one batch of inputs."""
    with torch.set_grad_enabled(needs_graph):
        output, jacobian = quadratic.curvature.jacobians(quadratic.model.weights, x, IdentitySqrt, needs_graph)
        return mixture_from_jacobian(quadratic, output, jacobian, calibration)


def linearised_predictive(
    members: Sequence[LocalQuadratic],
    x: Any,
    progress: bool,
    calibration: Calibration = UNCALIBRATED,
    transform: Callable[[Any], OutputMixture] = lambda mixture: mixture,
) -> Predictive:
    """Return the equal mixture of one or more linearised networks of one shape.

    `transform` is applied to each batch's mixture, for example to change its units.
    """
    grad_enabled = torch.is_grad_enabled()
    with differentiable():
        inputs = linearised_inputs(members[0], x, grad_enabled)
        needs_graph = inputs.needs_graph

        def predict(batch: Inputs) -> OutputMixture:
            mixtures = [linearised_mixture(member, batch, calibration, needs_graph) for member in members]
            return transform(OutputMixture.of_members(mixtures))

        n_outputs = inputs.example_output[0].numel()
        row_numel = inputs.row_numel + covariance_numel(members[0], inputs.example_inputs, n_outputs)
        return predict_in_batches(members[0].model.likelihood, inputs, predict, row_numel, progress)
