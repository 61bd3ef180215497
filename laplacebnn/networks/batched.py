"""Running a network at many weight vectors at once."""

import torch
from torch import Tensor

from laplacebnn.core.checks import differ, ignore_vmap_warning, nearby
from laplacebnn.core.memory import batch_rows
from laplacebnn.data.inputs import Inputs, count_rows
from laplacebnn.networks.last_layer import example_features, features
from laplacebnn.networks.network import FEATURES, Network
from laplacebnn.networks.perceptron import Perceptron


class BatchedNetwork:
    """A network as a function of S weight vectors, run in the fastest way that agrees with a loop over them.

    A plain perceptron uses batched matrix products, and other networks use vmap. The loop is the fallback.
    Where only the last layer is free, the layers below it run once for all S vectors.

    Parameters
    ----------
    network : Network
    weights : Tensor [P]
        Typical weights, at which the fast paths are checked.
    example_x : Inputs
        A few rows, on which the fast paths are checked.
    row_numel : int
        The activations of one row at one weight vector, which sets how many vectors fit in memory together.
    """

    def __init__(self, network: Network, weights: Tensor, example_x: Inputs, row_numel: int) -> None:
        self.network = network
        self._row_numel = row_numel
        head_inputs = None if _is_features(example_x) else example_features(network, weights, example_x)
        self._computes_features = head_inputs is not None
        if head_inputs is not None:
            example_x = head_inputs
        self._perceptron = Perceptron.of(network, weights, example_x)
        self._vmap_works = self._perceptron is None and self._vmap_agrees_with_loop(weights, example_x)

    @property
    def is_batched(self) -> bool:
        """Whether many weight vectors run as one call, and not in a loop."""
        return self._perceptron is not None or self._vmap_works

    def __call__(self, weights: Tensor, x: Inputs) -> Tensor:
        """Return the outputs [S, n, ...] at `weights` [S, P], for n rows of inputs."""
        if self._computes_features:
            x = features(self.network, weights[0].detach(), x) or x
            if not _is_features(x):
                return self._by_loop(weights, x)
        chunk_size = batch_rows(count_rows(x) * self._row_numel, weights.device)
        if self._perceptron is not None and self._perceptron.accepts(x):
            outputs = [self._perceptron(chunk, x).output for chunk in weights.split(chunk_size)]
        elif self._vmap_works and min(chunk_size, len(weights)) > 1:
            outputs = [self._by_vmap(chunk, x) for chunk in weights.split(chunk_size)]
        else:
            return self._by_loop(weights, x)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @torch.no_grad()
    def _vmap_agrees_with_loop(self, weights: Tensor, example_x: Inputs) -> bool:
        # Three vectors for the three example rows, since some batching rules go wrong only when those sizes match.
        weights = (
            nearby(weights) if self.network.is_formula else torch.stack([weights, weights.roll(1), weights.roll(2)])
        )
        try:
            expected = self._by_loop(weights, example_x)
            found = self._by_vmap(weights, example_x)
            return expected.shape == found.shape and not differ(expected, found)
        except Exception:  # batching can fail in many ways, and the loop will raise any error that is the network's
            return False

    def _by_loop(self, weights: Tensor, x: Inputs) -> Tensor:
        return torch.stack([self.network(vector, x) for vector in weights])

    def _by_vmap(self, weights: Tensor, x: Inputs) -> Tensor:
        def output(vector: Tensor) -> Tensor:
            with self.network.use_weights(vector, plain_kernels=True):
                return self.network.run(x)

        with ignore_vmap_warning():
            return torch.func.vmap(output)(weights)


def _is_features(x: Inputs) -> bool:
    return isinstance(x, dict) and FEATURES in x
