"""Running a network at many weight vectors at once."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor, nn

from laplacebnn.core.checks import differ, ignore_vmap_warning
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.torch_compat import has_hooks
from laplacebnn.data.inputs import Inputs, count_rows
from laplacebnn.model.last_layer import example_features, features
from laplacebnn.model.mlp import ACTIVATIONS
from laplacebnn.model.network import FEATURES, Network

#: Maps weights [S, P] and n rows of inputs to outputs [S, n, ...].
_Forward: TypeAlias = Callable[[Tensor, Inputs], Tensor]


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
        module = network.head if _is_features(example_x) else network.module
        self._layers = list(module) if type(module) is nn.Sequential else [module]
        self._fast_path = self._choose_fast_path(module, weights, example_x)

    def __call__(self, weights: Tensor, x: Inputs) -> Tensor:
        """Return the outputs [S, n, ...] at `weights` [S, P], for n rows of inputs."""
        if self._computes_features:
            x = features(self.network, weights[0].detach(), x) or x
            if not _is_features(x):
                return self._by_loop(weights, x)
        chunk_size = batch_rows(count_rows(x) * self._row_numel, weights.device)
        one_at_a_time = min(chunk_size, len(weights)) < 2
        if self._fast_path is None or (self._fast_path == self._by_vmap and one_at_a_time):
            return self._by_loop(weights, x)
        if len(weights) <= chunk_size:
            return self._fast_path(weights, x)
        return torch.cat([self._fast_path(chunk, x) for chunk in weights.split(chunk_size)])

    def _choose_fast_path(self, module: nn.Module, weights: Tensor, example_x: Inputs) -> _Forward | None:
        candidates = [self._by_matmul, self._by_vmap] if self._is_perceptron(module) else [self._by_vmap]
        # Three vectors for the three example rows, since some batching rules go wrong only when those sizes match.
        trial_weights = torch.stack([weights, weights.roll(1), weights.roll(2)]).detach()
        for candidate in candidates:
            if self._agrees_with_loop(candidate, trial_weights, example_x):
                return candidate
        return None

    def _is_perceptron(self, module: nn.Module) -> bool:
        """Return whether the module has only linear layers and activations, no hooks, and no partly free tensor."""
        plain_layers = all(type(layer) in (nn.Linear, *ACTIVATIONS.values()) for layer in self._layers)
        whole_tensors = all(parameter.index is None for parameter in self.network.slices)
        return plain_layers and whole_tensors and not has_hooks(module)

    @torch.no_grad()
    def _agrees_with_loop(self, candidate: _Forward, weights: Tensor, example_x: Inputs) -> bool:
        try:
            expected = self._by_loop(weights, example_x)
            found = candidate(weights, example_x)
            return expected.shape == found.shape and not differ(expected, found)
        except Exception:  # batching can fail in many ways, and the loop will raise any error that is the network's
            return False

    def _by_loop(self, weights: Tensor, x: Inputs) -> Tensor:
        return torch.stack([self.network(vector, x) for vector in weights])

    def _by_matmul(self, weights: Tensor, x: Inputs) -> Tensor:
        """Run a perceptron by batched matrix products."""
        n_vectors = len(weights)
        parameters = self.network.slices
        pieces = weights.to(self.network.dtype).split_with_sizes([parameter.size for parameter in parameters], 1)
        free = {owner: piece for parameter, piece in zip(parameters, pieces) for owner in parameter.owners}
        table = x[FEATURES] if isinstance(x, dict) else x
        assert isinstance(table, Tensor) and table.ndim == 2
        # [S, width, n]: with the rows last, the products of narrow layers work on long contiguous runs.
        values = table.T.expand(n_vectors, -1, -1)
        for layer in self._layers:
            if not isinstance(layer, nn.Linear):
                values = layer.forward(values.clone() if getattr(layer, "inplace", False) else values)
                continue
            matrix = free.get((layer, "weight"), layer.weight)
            matrix = matrix.reshape(-1, layer.out_features, layer.in_features).expand(n_vectors, -1, -1)
            bias = free.get((layer, "bias"), layer.bias)
            values = matrix @ values if bias is None else torch.baddbmm(bias[..., None], matrix, values)
        return values.mT

    def _by_vmap(self, weights: Tensor, x: Inputs) -> Tensor:
        def output(vector: Tensor) -> Tensor:
            with self.network.use_weights(vector, plain_kernels=True):
                return self.network.run(x)

        with ignore_vmap_warning():
            return torch.func.vmap(output)(weights)


def _is_features(x: Inputs) -> bool:
    return isinstance(x, dict) and FEATURES in x
