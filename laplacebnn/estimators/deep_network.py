"""Several small deep networks for a table, run as one batch. After RealMLP (Holzmüller et al. 2024)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from laplacebnn.core.random import normal, uniform

MEMBERS = 8
WIDTH = 64
#: The rows that are predicted at a time.
BATCH = 512
#: Each number gives this many waves, which are mixed down to `EMBEDDING` inputs (Gorishniy et al. 2022).
WAVES = 16
EMBEDDING = 4
#: The scale of the waves' frequencies in the first member and in the last, since tables differ in how rough they are.
FREQUENCIES = (0.1, 2.5)
#: Beyond this many numbers, none is embedded.
MOST_EMBEDDED = 128


@dataclass(frozen=True)
class DeepNetworks:
    """K networks, each with a gate on every input, periodic embeddings, and two hidden layers.

    Attributes
    ----------
    centre, spread : Tensor [D]
        The robust scaling of the features.
    embedded : Tensor [E]
        The indices of the features that take more than two values.
    parameters : dict of Tensor
        Each has the members on its first axis.
    """

    centre: Tensor
    spread: Tensor
    embedded: Tensor
    parameters: dict[str, Tensor]

    @classmethod
    def new(cls, x: Tensor, first_outputs: Tensor, signs: Tensor) -> Self:
        """Return networks in float32 for the features `x`, whose outputs start near `first_outputs`, with `signs`."""
        x = x.float()
        ordered = x.sort(0).values
        lower, median, upper = (ordered[(len(x) - 1) * quarter // 4] for quarter in (1, 2, 3))
        is_number = ((x > ordered[0]) & (x < ordered[-1])).any(0)
        spread = (upper - lower).where(upper - lower > 0.1, 2.0).where(is_number, 2.0)
        embedded = is_number.nonzero()[:, 0][: None if is_number.sum() <= MOST_EMBEDDED else 0]
        count = len(embedded)
        inputs = x.shape[1] + EMBEDDING * count

        def weights(*shape: int) -> Tensor:
            return (2 * uniform(x, MEMBERS, *shape) - 1) / shape[-2] ** 0.5

        roughness = torch.linspace(math.log(FREQUENCIES[0]), math.log(FREQUENCIES[1]), MEMBERS).exp().to(x)
        parameters = {
            "frequency": 2 * math.pi * roughness.view(-1, 1, 1, 1) * normal(x, MEMBERS, count, WAVES, 1),
            "phase": 2 * math.pi * uniform(x, MEMBERS, count, WAVES, 1),
            "mixing": weights(count, WAVES, EMBEDDING).mT.contiguous(),
            "gate": x.new_ones(MEMBERS, x.shape[1], 1),
            "weight 1": weights(inputs, WIDTH),
            "bias 1": x.new_zeros(MEMBERS, 1, WIDTH),
            "weight 2": weights(WIDTH, WIDTH),
            "bias 2": x.new_zeros(MEMBERS, 1, WIDTH),
            "weight 3": 0.1 * signs.to(x) * weights(WIDTH, len(first_outputs)),
            "bias 3": first_outputs.to(x).repeat(MEMBERS, 1, 1),
        }
        return cls(median.where(is_number, x.mean(0)), spread, embedded, parameters)

    def to(self, dtype: torch.dtype) -> Self:
        """Return a detached copy."""
        parameters = {name: tensor.detach().to(dtype, copy=True) for name, tensor in self.parameters.items()}
        return type(self)(self.centre.to(dtype), self.spread.to(dtype), self.embedded, parameters)

    def scaled(self, x: Tensor) -> Tensor:
        """Return the features as `first_inputs` takes them: centred, and clipped smoothly to 3 interquartile ranges."""
        z = (x.to(self.centre) - self.centre) / self.spread
        return z / (z / 3.0).hypot(z.new_ones(()))

    @property
    def features_of_inputs(self) -> Tensor:
        """The feature that each of `first_inputs` comes from."""
        return torch.cat([torch.arange(len(self.centre)), self.embedded.repeat_interleave(EMBEDDING)])

    def first_inputs(self, z: Tensor) -> Tensor:
        """Return the inputs [K, n, I] of the first layer, from scaled features [n, D] or [K, n, D]."""
        p = self.parameters
        z = z.expand(len(p["gate"]), -1, -1).mT
        waves = torch.addcmul(p["phase"], p["frequency"], z[:, self.embedded, None]).cos()
        embeddings = (p["mixing"] @ waves) * p["gate"][:, self.embedded, None]
        return torch.cat([z * p["gate"], embeddings.flatten(1, 2)], 1).mT

    def first_layer(self, inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.parameters["bias 1"], inputs, self.parameters["weight 1"])

    def last_inputs(self, first_layer: Tensor) -> Tensor:
        """Return the activations [K, n, WIDTH] that the outputs are linear in."""
        return silu(torch.baddbmm(self.parameters["bias 2"], silu(first_layer), self.parameters["weight 2"]))

    def last_layer(self, last_inputs: Tensor) -> Tensor:
        return torch.baddbmm(self.parameters["bias 3"], last_inputs, self.parameters["weight 3"])

    def in_batches(self, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the last layer's inputs [K, n, WIDTH + 1], the last being 1, and its outputs, for `BATCH` rows each."""
        for batch in x.split(BATCH):
            hidden = self.last_inputs(self.first_layer(self.first_inputs(self.scaled(batch))))
            yield pad(hidden, (0, 1), value=1.0), self.last_layer(hidden)

    def __call__(self, z: Tensor) -> Tensor:
        """Return the outputs [K, n, outputs] for scaled features."""
        return self.last_layer(self.last_inputs(self.first_layer(self.first_inputs(z))))
