"""Posteriors that predict by running their draws through the network."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.devices import full_precision
from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import Posterior
from laplacebnn.core.runtime import seeded
from laplacebnn.model.density import Density
from laplacebnn.model.log_joint import DensityLogJoint, LogJoint, NetworkLogJoint, make_log_joint
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.linearised import sampled
from laplacebnn.prediction.predictive import Predictive

#: The draws behind a default prediction, and the most numbers that they may hold.
PREDICTIVE_DRAWS, PREDICTIVE_FLOATS = 1000, 2**26


class _ForNetworks:
    """A method that a `Density`'s posterior does not have."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, posterior: Any, owner: type) -> Any:
        if posterior is not None and isinstance(posterior.model, Density):
            raise AttributeError(f"The posterior of a Density has no {self._function.__name__}. Use sample().")
        return self._function.__get__(posterior, owner)


def training_log_joint(model: Any, problem: Problem | None, data: Any) -> LogJoint:
    """What an ELBO is taken over: the given rows, or else those of the fit."""
    if data is not None:
        return make_log_joint(model, data)
    if isinstance(model, Density):
        return DensityLogJoint(model)
    if problem is None:
        raise ValueError(
            "This posterior does not hold its training rows, since it was loaded, moved, updated or fitted on a "
            "one-shot iterator. Pass them all as data=."
        )
    return NetworkLogJoint(model, problem)


@full_precision()
def log_prob_of(model: Any, log_q: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
    """A log density over points, as one over values [..., dim] on the model's own scale."""
    dim = model.dim if isinstance(model, Density) else model.function.size
    if values.shape[-1] != dim:
        raise ValueError(f"The points must have shape (..., {dim}), not {tuple(values.shape)}.")
    flat = values.reshape(-1, dim)
    if not isinstance(model, Density) or model.space.plain:
        return log_q(flat).reshape(values.shape[:-1])
    points, inside = model.space.free(flat)
    return (log_q(points) - model.space.constrain(points)[1]).where(inside, -torch.inf).reshape(values.shape[:-1])


class SampledPosterior(Posterior):
    """Its points are a `Model`'s weights, or a `Density`'s unconstrained coordinates."""

    def __init__(self, model: Any, centre: Tensor, converged: bool, history: Sequence[float]) -> None:
        self.model = model if isinstance(model, Density) else model.replace(weights=centre)
        self.converged, self.history, self._centre = converged, tuple(history), centre

    @abstractmethod
    def _draw(self, count: int) -> Tensor:
        """Independent points."""

    def _values(self, points: Tensor) -> Tensor:
        return self.model.space.constrain(points)[0] if isinstance(self.model, Density) else points

    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """Draw weights, or a density's coordinates, of shape [n, P]."""
        return self._checked_draws(self._draw, n, seed)

    @torch.no_grad()
    @full_precision()
    def _checked_draws(self, draw: Callable[[int], Tensor], n: int, seed: int | None) -> Tensor:
        check_count("n", n)
        check_memory(24 * n * len(self._centre), self._centre.device, f"{n:,} samples", "Draw fewer at a time.")
        with seeded(seed, self._centre.device):
            return self._values(draw(n))

    def _default_draws(self) -> int:
        return max(20, min(PREDICTIVE_DRAWS, PREDICTIVE_FLOATS // len(self._centre)))

    def _spread(self, n: int, *, seed: int | None) -> Tensor:
        """Draws that stand for the posterior better than independent ones, where it has such."""
        return self.sample(n, seed=seed)

    @_ForNetworks
    def predictive(self, x: Any, *, samples: int | None = None, seed: int = 0, progress: bool = True) -> Predictive:
        """The distribution of the targets at `x`: a mixture over `samples` draws of the weights, by default 1,000."""
        draws = self._default_draws() if samples is None else samples
        return sampled(self.model, self._spread, x, draws, seed, progress)


class EmpiricalPosterior(SampledPosterior):
    """Equally weighted points, which `sample` draws with replacement."""

    def __init__(self, model: Any, points: Tensor, converged: bool, history: Sequence[float]) -> None:
        # The mean of networks in different modes is no network, so one of them stands for the rest.
        central = points[(points - points.mean(0)).square().sum(1).argmin()]
        super().__init__(model, central, converged, history)
        self._points = points

    def _draw(self, count: int) -> Tensor:
        return self._points[torch.randint(len(self._points), (count,), device=self._points.device)]

    def _default_draws(self) -> int:
        return min(len(self._points), 2 * super()._default_draws())

    def _spread(self, n: int, *, seed: int | None) -> Tensor:
        with seeded(seed, self._points.device):
            order = torch.randperm(len(self._points), device=self._points.device)
        return self._points[order[torch.arange(n, device=order.device) % len(order)]]
