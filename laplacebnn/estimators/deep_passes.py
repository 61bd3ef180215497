"""The deep networks' passes in training, written out, with all their weights in one vector.

A batch is on the last axis here, so that every elementwise step runs along memory.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import silu

from laplacebnn.core.random import normal, uniform
from laplacebnn.core.torch_compat import silu_backward
from laplacebnn.estimators.deep_network import EMBEDDING, MEMBERS, WIDTH, DeepNetworks, interpolate

#: The size of the embeddings' steps in the first member and in the last, since tables differ in how rough they are.
ROUGHNESS = (0.125, 2.0)


class Weights:
    """The parameters of K networks, as views of the one vector `flat`. Those that decay come first.

    An embedding is trained as its "steps" from knot to knot. So a threshold is one weight, and decay makes it smooth.
    """

    def __init__(self, networks: DeepNetworks, parameters: dict[str, Tensor]) -> None:
        self.networks = networks
        self.flat = torch.cat([tensor.flatten() for tensor in parameters.values()])
        parts = self.flat.split([tensor.numel() for tensor in parameters.values()])
        self.views = {name: part.view(tensor.shape) for (name, tensor), part in zip(parameters.items(), parts)}
        self.decayed = self.flat[: sum(len(part) for part in parts[:4])]
        self._features = networks.features_of_inputs
        roughness = torch.logspace(math.log10(ROUGHNESS[0]), math.log10(ROUGHNESS[1]), MEMBERS)
        self._step_sizes = roughness.view(-1, 1, 1, 1) / math.sqrt(networks.knots.shape[1])

    @classmethod
    def new(cls, networks: DeepNetworks, first_outputs: Tensor, signs: Tensor) -> "Weights":
        """Return random weights whose outputs are near `first_outputs`, and depart from them with these `signs`."""
        like = networks.centre
        count, knots = networks.knots.shape

        def layer(inputs: int, outputs: int) -> Tensor:
            return (2 * uniform(like, MEMBERS, inputs, outputs) - 1) / inputs**0.5

        parameters = {
            "steps": 0.05 * normal(like, MEMBERS, count, EMBEDDING, knots),
            "weight 1": layer(len(like) + EMBEDDING * count, WIDTH),
            "weight 2": layer(WIDTH, WIDTH),
            "weight 3": 0.1 * signs.to(like) * layer(WIDTH, len(first_outputs)),
            "gate": like.new_ones(MEMBERS, len(like), 1),
            "bias 1": like.new_zeros(MEMBERS, 1, WIDTH),
            "bias 2": like.new_zeros(MEMBERS, 1, WIDTH),
            "bias 3": first_outputs.to(like).repeat(MEMBERS, 1, 1),
        }
        return cls(networks, parameters)

    def copy(self) -> "Weights":
        return Weights(self.networks, self.views)

    def _table(self) -> Tensor:
        heights = self.views["steps"].cumsum(3)
        return heights.sub_(heights.mean(3, keepdim=True)).mul_(self._step_sizes)

    def as_networks(self) -> DeepNetworks:
        """Return the networks that have these weights, in float64."""
        parameters = {name: view for name, view in self.views.items() if name != "steps"} | {"table": self._table()}
        return replace(self.networks, parameters=parameters).to(torch.float64)

    def inputs(self, x: Tensor) -> Tensor:
        """Return what `forward` takes of each row, [n, D + E]: the scaled features, and then their ranks."""
        z = self.networks.scaled(x)
        return torch.cat([z, self.networks.ranks(z).T], 1)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Callable[[Tensor, "Weights"], None]]:
        """Return the outputs [K, O, m] of each member's own `inputs` [K, m, D + E], and the backward pass.

        That takes a loss's gradient in those outputs, and writes its gradient in the weights into its second argument.
        """
        p = self.views
        features = p["gate"].shape[1]
        inputs = inputs.mT.contiguous()
        ranks = inputs[:, features:, None]
        embeddings = interpolate(self._table(), ranks)
        first = torch.cat([inputs[:, :features], embeddings.flatten(1, 2)], 1)
        # The gates are on the first layer's weights, which are fewer than its inputs.
        gates = p["gate"][:, self._features]
        gated = p["weight 1"] * gates
        before_1 = torch.baddbmm(p["bias 1"].mT, gated.mT, first)
        after_1 = silu(before_1)
        before_2 = torch.baddbmm(p["bias 2"].mT, p["weight 2"].mT, after_1)
        after_2 = silu(before_2)

        def backward(delta: Tensor, result: "Weights") -> None:
            g = result.views
            for layer, before, after in ((3, before_2, after_2), (2, before_1, after_1)):
                torch.bmm(after, delta.mT, out=g[f"weight {layer}"])
                torch.sum(delta, 2, out=g[f"bias {layer}"][:, 0])
                delta = silu_backward(p[f"weight {layer}"] @ delta, before)
            torch.sum(delta, 2, out=g["bias 1"][:, 0])
            of_gated = first @ delta.mT
            torch.mul(of_gated, gates, out=g["weight 1"])
            g["gate"].zero_().index_add_(1, self._features, of_gated.mul_(p["weight 1"]).sum(2, keepdim=True))

            delta = (gated[:, features:] @ delta).view(embeddings.shape)
            below = ranks.long().expand(delta.shape)
            upper = delta * ranks.frac()
            of_table = torch.zeros_like(p["steps"]).scatter_add_(3, below, delta.sub_(upper))
            of_table[..., 1:].scatter_add_(3, below, upper)
            # A step raises its own knot and all later ones. Centred gradients add up to 0, so that is minus the rest.
            of_table.sub_(of_table.mean(3, keepdim=True))
            torch.mul(of_table - of_table.cumsum(3), self._step_sizes, out=g["steps"])

        return torch.baddbmm(p["bias 3"].mT, p["weight 3"].mT, after_2), backward
