"""A Jacobian that is never formed. A product with it costs a few passes, whatever the number of outputs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from laplacebnn.core.autograd import inner_product
from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.torch_compat import has_hooks
from laplacebnn.data.inputs import Inputs
from laplacebnn.networks.network import Network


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
        """Yield J v in the shape of the output, for each of the vectors [S, P]. The graph lasts only that long."""
        found = self._network.linearise(self._weights, self._x, self._create_graph)
        for index, vector in enumerate(vectors):
            tangent = found.jvp(vector)
            if index == 0 and (self._network.has_user_classes or has_hooks(self._network.module)):
                u = fixed_noise(tangent, *tangent.shape)
                _check_tangent(tangent, u, found.vjp(u) @ vector.to(u))
            yield tangent

    def jvp(self, vectors: Tensor) -> Tensor:
        """Return J v [S, n, C] for vectors [S, P]."""
        return torch.stack([tangent.flatten(1) for tangent in self.tangents(vectors)]).to(vectors)

    def vjp(self, vectors: Tensor) -> Tensor:
        """Return J'u [S, P] for vectors [S, n, C]."""
        found = self._network.linearise(self._weights, self._x, self._create_graph, plain_kernels=self._create_graph)
        return torch.stack([found.vjp(vector.to(self.output)) for vector in vectors]).to(vectors)


def _check_tangent(tangent: Tensor, u: Tensor, product: Tensor) -> None:
    """Refuse a J v that does not give the u'J v of the backward pass, to 2% of its typical size."""
    typical_size = tangent.norm() + product.abs() / 100
    if (inner_product(tangent, u) - product).abs() > 0.02 * typical_size:
        raise ValueError(
            "The network has a custom backward pass with no derivative, which the error bars of so many "
            "outputs need. Predict by sampled weights, with samples=."
        )
