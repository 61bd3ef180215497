"""A network run at many weight vectors at once."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from laplacebnn.core.checks import differ
from laplacebnn.core.memory import batch_rows
from laplacebnn.data.inputs import Inputs, count_rows
from laplacebnn.model.last_layer import example_features, features
from laplacebnn.model.mlp import ACTIVATIONS
from laplacebnn.model.network import FEATURES, Network


class BatchedNetwork:
    """Maps weights [S, P] and inputs to outputs [S, n, ...], by the fastest way that agrees with a loop."""

    def __init__(self, network: Network, weights: Tensor, probe: Inputs, row_numel: int) -> None:
        self.network, self._row_numel = network, row_numel
        given_features = isinstance(probe, dict) and FEATURES in probe
        found = None if given_features else example_features(network, weights, probe)
        self._by_features, probe = found is not None, probe if found is None else found
        module = network.head if given_features or self._by_features else network.module
        self._layers = list(module) if type(module) is nn.Sequential else [module]
        # Three vectors for three rows, since some batching rules go wrong only when those sizes match.
        trial = torch.stack([weights, weights.roll(1), weights.roll(2)]).detach()
        ways = [self._stacked, self._vmap] if self._is_perceptron(module) else [self._vmap]
        self._together = next((way for way in ways if self._agrees(way, trial, probe)), None)

    def _is_perceptron(self, module: nn.Module) -> bool:
        plain = all(type(layer) in (nn.Linear, *ACTIVATIONS.values()) for layer in self._layers)
        hooked = any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())
        return plain and not hooked and all(slot.index is None for slot in self.network.slices)

    @torch.no_grad()
    def _agrees(self, way: Callable[[Tensor, Inputs], Tensor], trial: Tensor, probe: Inputs) -> bool:
        try:
            expected, found = self._loop(trial, probe), way(trial, probe)
            return expected.shape == found.shape and not differ(expected, found)
        except Exception:  # what cannot be batched fails in many ways, and the loop will say if it is real
            return False

    def _loop(self, weights: Tensor, x: Inputs) -> Tensor:
        return torch.stack([self.network(vector, x) for vector in weights])

    def _stacked(self, weights: Tensor, x: Inputs) -> Tensor:
        """Batched matrix products, with the rows last so that narrow layers stay contiguous."""
        count, slots = len(weights), self.network.slices
        pieces = weights.to(self.network.dtype).split_with_sizes([slot.size for slot in slots], 1)
        free = {owner: piece for slot, piece in zip(slots, pieces) for owner in slot.owners}
        table = x[FEATURES] if isinstance(x, dict) else x
        assert isinstance(table, Tensor) and table.ndim == 2
        values = table.T.expand(count, -1, -1)
        for layer in self._layers:
            if not isinstance(layer, nn.Linear):
                values = layer.forward(values.clone() if getattr(layer, "inplace", False) else values)
                continue
            matrix, bias = (free.get((layer, name), getattr(layer, name)) for name in ("weight", "bias"))
            matrix = matrix.reshape(-1, layer.out_features, layer.in_features).expand(count, -1, -1)
            values = matrix @ values if bias is None else torch.baddbmm(bias[..., None], matrix, values)
        return values.mT

    def _vmap(self, weights: Tensor, x: Inputs) -> Tensor:
        def output(vector: Tensor) -> Tensor:
            with self.network.use_weights(vector, plain_kernels=True):
                return self.network.run(x)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.func.vmap(output)(weights)

    def __call__(self, weights: Tensor, x: Inputs) -> Tensor:
        if self._by_features:
            x = features(self.network, weights[0].detach(), x) or x
            if not (isinstance(x, dict) and FEATURES in x):
                return self._loop(weights, x)
        together = batch_rows(count_rows(x) * self._row_numel, weights.device)
        if self._together is None or (self._together == self._vmap and min(together, len(weights)) < 2):
            return self._loop(weights, x)
        if len(weights) <= together:
            return self._together(weights, x)
        return torch.cat([self._together(chunk, x) for chunk in weights.split(together)])
