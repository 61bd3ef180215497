"""Running a network at many weight vectors at once."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor

from laplacebnn.core.checks import differ, fixed_noise, ignore_vmap_warning, nearby
from laplacebnn.core.memory import batch_rows
from laplacebnn.data.inputs import Inputs, count_rows
from laplacebnn.networks.fastest import FastestPass
from laplacebnn.networks.last_layer import example_features, features
from laplacebnn.networks.network import FEATURES, Network
from laplacebnn.networks.passes import AutogradPass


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
        self._example = (weights, example_x)
        head_inputs = None if _is_features(example_x) else example_features(network, weights, example_x)
        self._computes_features = head_inputs is not None
        if head_inputs is not None:
            example_x = head_inputs
        self._fastest = FastestPass(network, weights, example_x)
        self._vmap_works = not self._fastest.is_written_out and self._vmap_agrees_with_loop(weights, example_x)

    @property
    def is_batched(self) -> bool:
        """Whether many weight vectors run as one call, and not in a loop."""
        return self._fastest.is_written_out or self._vmap_works

    def __call__(self, weights: Tensor, x: Inputs) -> Tensor:
        """Return the outputs [S, n, ...] at `weights` [S, P], for n rows of inputs."""
        if self._computes_features:
            x = features(self.network, weights[0].detach(), x) or x
            if not _is_features(x):
                return self._by_loop(weights, x)
        chunk_size = batch_rows(count_rows(x) * self._row_numel, weights.device)
        chunks = weights.split(chunk_size)
        if self._vmap_works and len(chunks[0]) > 1:
            outputs = [self._by_vmap(chunk, x) for chunk in chunks]
        else:
            outputs = [found.output for chunk in chunks if (found := self._fastest.written_out(chunk, x))]
        if not outputs:
            return self._by_loop(weights, x)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def linearise(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the outputs [S, n, ...] at `weights` [S, P], and the map from u of that shape to J'u [S, P]."""
        if len(weights) > 1 and (found := self._fastest.written_out(weights, x)):
            return found.output, found.vjp
        if len(weights) > 1 and self._stacked_gradient_works:
            stacked = AutogradPass(partial(self, x=x), weights)
            return stacked.output, lambda u: self.network.mended(stacked.vjp(u), weights, x, u)
        return self._linearise_each(weights, x)

    def _linearise_each(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        passes = [self._fastest(vector, x) for vector in weights]

        def vjp(cotangents: Tensor) -> Tensor:
            gradients = torch.stack([found.vjp(cotangent) for found, cotangent in zip(passes, cotangents)])
            return self.network.mended(gradients.to(weights), weights, x, cotangents)

        return torch.stack([found.output for found in passes]), vjp

    @cached_property
    def _stacked_gradient_works(self) -> bool:
        """Whether one backward pass serves all S vectors. It fails if a checkpointed block reads its weights again."""
        weights, x = self._example
        shrunk = torch.stack([weights, 0.9 * weights, 0.8 * weights + 0.01])  # which keeps them in their ranges
        weights = nearby(weights) if self.network.has_few_weights else shrunk
        output, vjp = self._linearise_each(weights, x)
        cotangents = fixed_noise(output, *output.shape)
        try:
            found = AutogradPass(partial(self, x=x), weights).vjp(cotangents)
        except RuntimeError:
            return False
        found = self.network.mended(found, weights, x, cotangents)
        return not differ(vjp(cotangents).nan_to_num(0, 0, 0), found.nan_to_num(0, 0, 0))

    @torch.no_grad()
    def _vmap_agrees_with_loop(self, weights: Tensor, example_x: Inputs) -> bool:
        # Three vectors for the three example rows, since some batching rules go wrong only when those sizes match.
        weights = self.network.trial_weights(weights)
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
