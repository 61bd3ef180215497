"""A Jacobian that is never formed. A product with it costs a few passes, whatever the number of outputs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from laplacebnn.core.checks import fixed_noise
from laplacebnn.curvature.jacobians.autograd import autograd_vjp, inner_product
from laplacebnn.data.inputs import Inputs
from laplacebnn.networks.network import Network

#: The two ways to compute u'J v must agree to this share of its typical size.
TOLERANCE = 0.02


class ProductJacobian:
    """The Jacobian [n, C, P] of one batch's outputs, as its products with vectors.

    With `create_graph`, they and the `output` can be differentiated by `x`.
    """

    def __init__(self, network: Network, weights: Tensor, x: Inputs, create_graph: bool = False) -> None:
        self._network = network
        self._weights = weights
        self._x = x
        self._create_graph = create_graph
        with torch.set_grad_enabled(create_graph):
            self.output = network(weights, x)
        self.rows = len(self.output)
        self.count = self.output[0].numel()

    def to(self, dtype: torch.dtype) -> "ProductJacobian":
        return self

    def tangents(self, vectors: Tensor) -> Iterator[Tensor]:
        """Yield J v in the shape of the output, for each of the vectors [S, P]."""
        weights = self._weights.detach().requires_grad_()
        with torch.enable_grad(), self._network.use_weights(weights, plain_kernels=True):
            output = self._network.run(self._x)
            # J'u is linear in u, so its derivative by u gives J v. Forward mode is wrong on some layers.
            u = fixed_noise(output, *output.shape).requires_grad_()
            (vjp,) = torch.autograd.grad(inner_product(output, u), weights, create_graph=True)
        for index, vector in enumerate(vectors):
            with torch.enable_grad():
                product = inner_product(vjp, vector.to(vjp))
                tangent = torch.zeros_like(u)
                if product.requires_grad:
                    (tangent,) = torch.autograd.grad(
                        product, u, retain_graph=True, create_graph=self._create_graph, materialize_grads=True
                    )
            if index == 0:
                _check_tangent(tangent, u, product)
            yield tangent

    def jvp(self, vectors: Tensor) -> Tensor:
        """Return J v [S, n, C] for vectors [S, P]."""
        return torch.stack([tangent.flatten(1) for tangent in self.tangents(vectors)]).to(vectors)

    def vjp(self, vectors: Tensor) -> Tensor:
        """Return J'u [S, P] for vectors [S, n, C]."""
        directions = vectors.transpose(0, 1).to(self.output)
        network = self._network
        return autograd_vjp(network, self._weights, network.slices, self._x, directions, self._create_graph).to(vectors)


def _check_tangent(tangent: Tensor, u: Tensor, product: Tensor) -> None:
    """Refuse a J v that does not give the u'J v of the backward pass."""
    typical_size = tangent.norm() + product.abs() / 100
    if (inner_product(tangent, u) - product).abs() > TOLERANCE * typical_size:
        raise ValueError(
            "The network has a custom backward pass with no derivative, which the error bars of so many "
            "outputs need. Predict by sampled weights, with samples=."
        )


def jacobian_of_joined_rows(
    network: Network, weights: Tensor, x: Inputs, directions: Tensor, rows: Tensor, create_graph: bool
) -> Tensor:
    """Return the Jacobian [r, K, P] of some `rows` along `directions` [n, K, C], where the rows affect each other.

    Each direction of each row then takes a backward pass through the whole batch, or each weight one product.
    """
    count = directions.shape[1]
    if len(weights) < len(rows) * count / 2:
        products = ProductJacobian(network, weights, x, create_graph)
        units = torch.ones_like(weights).diag()
        columns = [directions[rows] @ tangent.flatten(1)[rows, :, None] for tangent in products.tangents(units)]
        return torch.cat(columns, 2)
    weights = weights.detach().requires_grad_()
    with torch.enable_grad(), network.use_weights(weights, plain_kernels=create_graph):
        projected = (directions[rows] @ network.run(x).flatten(1)[rows, :, None]).flatten()
        gradients = [
            torch.autograd.grad(entry, weights, retain_graph=True, create_graph=create_graph)[0] for entry in projected
        ]
    return torch.stack(gradients).view(len(rows), count, -1)
