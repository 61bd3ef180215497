"""How the Jacobian of a linearised network is computed for inputs of one shape, and how much memory it takes."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from laplacebnn.core.memory import check_memory, memory_limit
from laplacebnn.curvature.jacobians.blocks import Jacobian
from laplacebnn.curvature.jacobians.products import ProductJacobian
from laplacebnn.curvature.jacobians.provider import JacobianNumel
from laplacebnn.curvature.operator import MAX_BACKWARD_PASSES
from laplacebnn.curvature.products import check_input_derivatives
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.inputs import Inputs, count_rows
from laplacebnn.likelihoods.general.hessian_sqrt import IdentitySqrt
from laplacebnn.model.problem import Problem
from laplacebnn.networks.network import Network
from laplacebnn.prediction.input_batches import InputBatches

#: With more classes or outputs than this, a prediction has their variances and not their covariance.
LARGEST_COVARIANCE_BLOCK = 300


class Route(NamedTuple):
    """The choice between a backward pass for each output and products with the Jacobian, made once for all batches.

    It holds for every posterior of the same network and structure, whatever its weights, alpha and beta.

    Attributes
    ----------
    network : Network
    by_products : bool
        Whether the Jacobian is never formed. A covariance then comes from its products with the precision's
        `directions`.
    row_numel : int
        The float64 numbers that one row needs while its covariance is computed. It sets the size of a batch.
    kept : JacobianNumel
        What one row's Jacobian takes while it is kept.
    needs_graph : bool
        Whether the results are to be differentiable by the inputs.
    """

    network: Network
    by_products: bool
    row_numel: int
    kept: JacobianNumel
    needs_graph: bool = False

    @classmethod
    def of(cls, quadratic: LocalQuadratic, example: Inputs, n_outputs: int, activations: int = 0) -> Self:
        """Return the route for rows like `example`, of which each has so many outputs and activations.

        A row whose Jacobian is too large for memory is refused with a `TooLargeError`.
        """
        model = quadratic.model
        jacobians = quadratic.curvature.jacobians
        if _needs_products(quadratic, example, n_outputs):
            # A product holds about 8 tensors of the outputs' size, and nothing is kept of it.
            return cls(jacobians.network, True, activations + 8 * n_outputs, JacobianNumel(0, 0, 0, n_outputs))
        numel = jacobians.numel(model.weights, example)
        of_precision = quadratic.precision.numel_per_output
        block_size = n_outputs // numel.positions
        # A wide last layer under a block-diagonal structure gives its variances with no C x C matrix.
        if block_size > LARGEST_COVARIANCE_BLOCK and numel.per_direction == of_precision == 0:
            block_size = 1
        per_output = numel.per_direction + numel.diagonal_workspace + of_precision
        total = numel.inputs + n_outputs * (2 * per_output + block_size)
        what = f"The Jacobian of one row's {n_outputs:,} outputs"
        check_memory(16 * total, model.device, what, "Predict by sampled weights, with samples=.")
        # As in a fit, float32 uses its saving on larger batches. What the precision holds is float64 in any case.
        in_float64 = 2 * n_outputs * of_precision
        total = in_float64 + math.ceil((total - in_float64) * model.dtype.itemsize / 8)
        return cls(jacobians.network, False, activations + total, numel)

    @classmethod
    def of_problem(cls, quadratic: LocalQuadratic, problem: Problem) -> Self:
        """Return the route for the rows of `problem`."""
        return cls.of(quadratic, problem.example_batch.x, problem.example_output[0].numel(), problem.row_numel)

    @property
    def batch_rows(self) -> int:
        """The number of rows to put in a batch."""
        return self.network.batch_rows(self.row_numel)

    def linearise(self, quadratic: LocalQuadratic, x: Inputs) -> tuple[Tensor, Jacobian | ProductJacobian]:
        """Return the output [n, ...] at w_MAP on one batch, and its Jacobian [n, C, P] in factored form."""
        jacobians = quadratic.curvature.jacobians
        with torch.set_grad_enabled(self.needs_graph):
            if not self.by_products:
                return jacobians(quadratic.model.weights, x, IdentitySqrt, self.needs_graph)
            products = ProductJacobian(jacobians.network, quadratic.model.weights, x, self.needs_graph)
            return products.output, products


def read_inputs(quadratic: LocalQuadratic, x: Any, grad_enabled: bool) -> tuple[InputBatches, Route]:
    """Return the user's `x` as batches, and their route. Refuse a gradient by `x` that the network cannot give."""
    inputs = InputBatches(quadratic.model, x, grad_enabled)
    if inputs.needs_graph:
        check_input_derivatives(quadratic.model, inputs.example_inputs)
    routes = inputs.form.routes
    if quadratic not in routes:
        routes[quadratic] = Route.of(quadratic, inputs.example_inputs, inputs.n_outputs, inputs.row_numel)
    route = routes[quadratic]
    return inputs, route._replace(needs_graph=True) if inputs.needs_graph else route


def _needs_products(quadratic: LocalQuadratic, x: Inputs, n_outputs: int) -> bool:
    """Return whether rows like `x` have too many outputs for a backward pass each."""
    network = quadratic.curvature.jacobians.network
    if network.has_few_weights:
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
