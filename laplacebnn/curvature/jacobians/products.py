"""A Jacobian that is never formed. A product with it costs a few passes, whatever the number of outputs."""

from collections.abc import Iterator

import torch
from torch import Tensor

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
        if self._network.runs_user_code:
            found.check_jvp(vectors[0])
        return map(found.jvp, vectors)

    def jvp(self, vectors: Tensor) -> Tensor:
        """Return J v [S, n, C] for vectors [S, P]."""
        return torch.stack([tangent.flatten(1) for tangent in self.tangents(vectors)]).to(vectors)

    def vjp(self, vectors: Tensor) -> Tensor:
        """Return J'u [S, P] for vectors [S, n, C]."""
        found = self._network.linearise(self._weights, self._x, self._create_graph, plain_kernels=self._create_graph)
        return torch.stack([found.vjp(vector.to(self.output)) for vector in vectors]).to(vectors)
