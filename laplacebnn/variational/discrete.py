"""Independent factors for discrete coordinates: categorical on a finite range, and Poisson on an unbounded one."""

import math

import torch
from torch import Tensor

from laplacebnn.core.random import generator_on
from laplacebnn.priors.support import Range

MAX_CATEGORIES = 10_000


class Factors:
    """The distributions of `n_coordinates` discrete coordinates, as functions of parameters [..., n_parameters].

    The parameters are the categorical logits, then the Poisson log rates. Each categorical coordinate has as many
    logits as the widest one needs, and the logit of its first value is fixed at 0.
    """

    def __init__(self, ranges: list[Range]) -> None:
        self._lows = [span.low for span in ranges]
        self._categorical = [index for index, span in enumerate(ranges) if span.high < math.inf]
        self._poisson = [index for index, span in enumerate(ranges) if span.high == math.inf]
        self._n_logits = [int(ranges[index].high) - ranges[index].low for index in self._categorical]
        self._max_logits = max(self._n_logits, default=0)
        if self._max_logits > MAX_CATEGORIES:
            raise ValueError(f"A discrete coordinate may take {MAX_CATEGORIES:,} values. Use nonnegative_integer.")
        # Where each coordinate stands, when the categorical ones are listed before the Poisson ones.
        self._positions = sorted(range(len(ranges)), key=(self._categorical + self._poisson).__getitem__)
        self.n_coordinates = len(ranges)
        self.n_parameters = len(self._categorical) * self._max_logits + len(self._poisson)

    def _unpack(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log probabilities [..., categorical coordinates, values] and the log rates [..., Poisson ones]."""
        logits, log_rates = parameters.split([self.n_parameters - len(self._poisson), len(self._poisson)], -1)
        logits = logits.reshape(*logits.shape[:-1], len(self._categorical), self._max_logits)
        logits = torch.nn.functional.pad(logits, (1, 0))
        unused = torch.arange(self._max_logits + 1, device=logits.device) > logits.new_tensor(self._n_logits)[:, None]
        return logits.masked_fill(unused, -torch.inf).log_softmax(-1), log_rates

    def _above_lowest(self, values: Tensor) -> Tensor:
        return values - values.new_tensor(self._lows)

    def initial_parameters(self, values: Tensor) -> Tensor:
        """Return parameters that are uniform on the finite ranges, and near `values` [n_coordinates] on the others."""
        counts = self._above_lowest(values)[self._poisson]
        return torch.cat([values.new_zeros(self.n_parameters - len(counts)), counts.clamp(min=1).log()])

    def features(self, values: Tensor) -> Tensor:
        """Return values [..., n_coordinates] on a scale of about 1, as inputs for a network."""
        return self._above_lowest(values).log1p()

    @torch.no_grad()
    def sample(self, parameters: Tensor) -> Tensor:
        """Draw values [..., n_coordinates], one for each row of parameters."""
        log_probs, log_rates = self._unpack(parameters)
        # The Gumbel-max trick.
        generator = generator_on(log_probs.device)
        categories = (log_probs - torch.empty_like(log_probs).exponential_(generator=generator).log()).argmax(-1)
        counts = torch.poisson(log_rates.clamp(max=30).exp(), generator=generator)  # a larger rate would overflow
        above_lowest = torch.cat([categories, counts], -1)[..., self._positions]
        return above_lowest + above_lowest.new_tensor(self._lows)

    def log_probs(self, parameters: Tensor, values: Tensor) -> Tensor:
        """Return the log probability of each of values [..., n_coordinates]. The leading axes broadcast."""
        log_probs, log_rates = self._unpack(parameters)
        above_lowest = self._above_lowest(values)
        shape = torch.broadcast_shapes(values.shape[:-1], parameters.shape[:-1])
        categories = above_lowest[..., self._categorical].long().expand(*shape, -1)
        counts = above_lowest[..., self._poisson]
        categorical = log_probs.expand(*shape, -1, -1).gather(-1, categories[..., None]).squeeze(-1)
        poisson = counts * log_rates - log_rates.exp() - (counts + 1).lgamma()
        return torch.cat([categorical, poisson], -1)[..., self._positions]
