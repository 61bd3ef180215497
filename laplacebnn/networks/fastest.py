"""Choosing the quickest pass that agrees with autograd, at one vector of weights."""

import torch
from torch import Tensor

from laplacebnn.data.inputs import Inputs
from laplacebnn.networks.network import Network
from laplacebnn.networks.passes import LayeredPass, Pass
from laplacebnn.networks.perceptron import Perceptron


class FastestPass:
    """Runs a network by its written-out passes if it is a plain perceptron, and otherwise by autograd.

    The choice is made once, and checked on `example_x` at `weights` [P].
    """

    def __init__(self, network: Network, weights: Tensor, example_x: Inputs) -> None:
        self.network = network
        self._perceptron = Perceptron.of(network, weights, example_x)

    @property
    def is_written_out(self) -> bool:
        return self._perceptron is not None

    def written_out(self, weights: Tensor, x: Inputs) -> LayeredPass | None:
        """Return the pass at weights [P] or [S, P], or None if these inputs must go through the module itself."""
        if self._perceptron is None or not self._perceptron.accepts(x):
            return None
        return self._perceptron(weights, x)

    def output(self, weights: Tensor, x: Inputs) -> Tensor:
        """Return the output [n, ...] at weights [P], with no graph."""
        with torch.no_grad():
            found = self.written_out(weights, x)
            return found.output if found else self.network(weights, x)

    def __call__(self, weights: Tensor, x: Inputs, plain_kernels: bool = False) -> Pass:
        """Return the pass at weights [P]. Its `jvp` may need `plain_kernels`."""
        weights = weights.detach() if weights.requires_grad else weights
        return self.written_out(weights, x) or self.network.linearise(weights, x, plain_kernels=plain_kernels)
