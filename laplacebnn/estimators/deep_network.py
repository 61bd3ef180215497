"""Several small deep networks for a table, run as one batch. After RealMLP (Holzmüller et al. 2024)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from laplacebnn.core.saving.serialize import State

MEMBERS = 8
WIDTH = 64
#: The rows that are predicted at a time.
BATCH = 512
#: Each number gives this many further inputs, which are piecewise linear in its rank (Gorishniy et al. 2022).
EMBEDDING = 4
#: The fewest and the most knots of those, and the rows for each.
KNOTS = (48, 128)
ROWS_PER_KNOT = 64
#: Beyond this many numbers, none is embedded.
MOST_EMBEDDED = 128


@dataclass(frozen=True)
class DeepNetworks:
    """K networks, each with a gate on every input, embeddings of the numbers, and two hidden layers.

    Attributes
    ----------
    centre, spread : Tensor [D]
        The robust scaling of the features.
    embedded : Tensor [E]
        The indices of the features that take more than two values.
    parameters : dict of Tensor
        Each has the members on its first axis. "table" [K, E, EMBEDDING, G] has the embeddings at the knots.
    knots : Tensor [E, G]
        Evenly spaced quantiles of those features, once scaled.
    used : Tensor [D]
        The index of each of the D features among the table's.
    """

    centre: Tensor
    spread: Tensor
    embedded: Tensor
    parameters: dict[str, Tensor]
    knots: Tensor
    used: Tensor

    @classmethod
    def for_features(cls, table: Tensor, used: Tensor) -> Self:
        """Return networks in float32 that suit the `used` features of a table, and have no parameters yet."""
        x = table[:, used].float()
        ordered = x.sort(0).values
        lower, median, upper = (ordered[(len(x) - 1) * quarter // 4] for quarter in (1, 2, 3))
        is_number = ((x > ordered[0]) & (x < ordered[-1])).any(0)
        spread = (upper - lower).where(upper - lower > 0.1, 2.0).where(is_number, 2.0)
        embedded = is_number.nonzero()[:, 0][: None if is_number.sum() <= MOST_EMBEDDED else 0]
        networks = cls(median.where(is_number, x.mean(0)), spread, embedded, {}, x[:0], used)
        count = min(max(len(x) // ROWS_PER_KNOT, KNOTS[0]), KNOTS[1])
        quantiles = networks._clipped(ordered[torch.linspace(0, len(x) - 1, count).round().long()])
        # Rounded, since each is a value of a training row.
        return replace(networks, knots=(1024 * quantiles[:, embedded].T.contiguous()).round() / 1024)

    def to(self, dtype: torch.dtype) -> Self:
        """Return a detached copy."""
        parameters = {name: tensor.detach().to(dtype, copy=True) for name, tensor in self.parameters.items()}
        others = {name: getattr(self, name).to(dtype) for name in ("centre", "spread", "knots")}
        return replace(self, parameters=parameters, **others)

    def with_last_layer(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Return networks whose outputs are an affine `function` of these ones', along the last axis."""
        weight, bias = self.parameters["weight 3"], self.parameters["bias 3"]
        last = {"weight 3": function(weight) - function(0 * bias), "bias 3": function(bias).contiguous()}
        return replace(self, parameters=self.parameters | last)

    def scaled(self, x: Tensor) -> Tensor:
        """Return a table's features as `first_inputs` takes them."""
        return self._clipped(x[:, self.used].to(self.centre))

    def _clipped(self, x: Tensor) -> Tensor:
        """Return the used features centred, and clipped smoothly to 3 interquartile ranges."""
        z = (x - self.centre) / self.spread
        return z / (z / 3.0).hypot(z.new_ones(()))

    @cached_property
    def _ranks_of_knots(self) -> Tensor:
        """Equal knots share their mean rank."""
        knots = self.knots
        return (torch.searchsorted(knots, knots) + torch.searchsorted(knots, knots, right=True) - 1).to(knots) / 2

    def ranks(self, z: Tensor) -> Tensor:
        """Return where scaled features [n, D] lie among their knots, [E, n], from 0 to just below G - 1."""
        knots = self.knots
        last = knots.shape[1] - 1
        numbers = z[:, self.embedded].T.contiguous()
        of_knots = self._ranks_of_knots
        above = torch.searchsorted(knots, numbers).clamp(1, last)
        low, high = knots.gather(1, above - 1), knots.gather(1, above)
        shares = ((numbers - low) / (high - low).clamp(min=1e-9)).clamp(0, 1)
        return of_knots.gather(1, above - 1).lerp(of_knots.gather(1, above), shares).clamp(max=last - 1e-3)

    def embeddings(self, z: Tensor) -> Tensor:
        """Return the embeddings [K, E, EMBEDDING, n] of scaled features [n, D]."""
        return interpolate(self.parameters["table"], self.ranks(z)[None, :, None])

    @property
    def features_of_inputs(self) -> Tensor:
        """The feature that each of `first_inputs` comes from."""
        return torch.cat([torch.arange(len(self.centre)), self.embedded.repeat_interleave(EMBEDDING)])

    def first_inputs(self, z: Tensor) -> Tensor:
        """Return the inputs [K, n, I] of the first layer, from scaled features [n, D]."""
        gate = self.parameters["gate"]
        embeddings = self.embeddings(z) * gate[:, self.embedded, None]
        return torch.cat([z.T * gate, embeddings.flatten(1, 2)], 1).mT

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

    @staticmethod
    def from_state(state: State) -> "DeepNetworks":
        if "table" in state["parameters"]:
            return DeepNetworks(**state)
        centre = state["centre"]
        added: State = {"knots": centre[:0], "used": torch.arange(len(centre))}
        return PeriodicNetworks(**(state | added))


class PeriodicNetworks(DeepNetworks):
    """The networks of format 2, whose embeddings are sums of waves."""

    def embeddings(self, z: Tensor) -> Tensor:
        p = self.parameters
        return p["mixing"] @ torch.addcmul(p["phase"], p["frequency"], z.T[self.embedded, None]).cos()


def interpolate(table: Tensor, ranks: Tensor) -> Tensor:
    """Return a table [K, E, EMBEDDING, G] at these `ranks` [K or 1, E, 1, n] along its last axis."""
    below = ranks.long().expand(*table.shape[:3], -1)
    return table.gather(3, below).lerp(table[..., 1:].gather(3, below), ranks.frac())
