"""The Laplace approximation of a `Density` (PRML 4.134 and 4.135)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, warn
from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import listed, outcome
from laplacebnn.data.inputs import as_tensor
from laplacebnn.model.density import Density
from laplacebnn.model.log_joint import DensityLogJoint
from laplacebnn.optimize.solvers import lbfgs
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.prediction.sampled import SampledPosterior, log_prob_of

ROUNDS = 30


class DensityLaplace(SampledPosterior):
    """A Gaussian at the mode. With a `support`, both are in the unconstrained coordinates, Jacobian included.

    Attributes
    ----------
    log_evidence : float
        The estimate of ln Z.
    history : tuple of float
        The log density after each round of the search.
    """

    gaussian = True

    def __init__(self, model: Density, frame: Whitening, converged: bool, history: Sequence[float]) -> None:
        super().__init__(model, frame.centre, converged, history)
        self._frame = frame
        self.log_evidence = history[-1] - float(frame.log_normal(torch.zeros_like(frame.centre)))

    @property
    def mode(self) -> Tensor:
        """On the density's own scale."""
        return self._values(self._centre[None])[0].clone()

    def _draw(self, count: int) -> Tensor:
        return self._frame(self._frame.noise(count))

    def _log_q(self, points: Tensor) -> Tensor:
        return self._frame.log_normal(self._frame.inverse(points))

    def log_prob(self, weights: Any) -> Tensor:
        """The log density at points of shape [..., dim]."""
        return log_prob_of(self.model, self._log_q, as_tensor(weights, "weights").to(self._centre))

    def covariance(self) -> Tensor:
        """[dim, dim], of the unconstrained coordinates."""
        return self._frame.root @ self._frame.root.T

    def std(self) -> Tensor:
        """[dim], of the unconstrained coordinates."""
        return self._frame.root.norm(dim=1)

    def elbo(self, *, samples: int = 1000, seed: int | None = 0) -> float:
        """A Monte Carlo estimate of this Gaussian's lower bound on ln Z."""

        def draw(count: int) -> tuple[Tensor, Tensor]:
            noise = self._frame.noise(count)
            return self._frame(noise), self._frame.log_normal(noise)

        return DensityLogJoint(self.model).elbo(draw, samples, seed)

    def _summary(self) -> tuple[str, dict[str, str]]:
        mode = f"{listed(self.mode)} ({outcome(self.converged)})"
        return "Laplace", {"mode": mode, "log evidence": f"{self.log_evidence:,.3f}"}


def _axes(target: DensityLogJoint, point: Tensor) -> tuple[Tensor, Tensor]:
    """The Hessian of -ln p as V^-T diag(values) V^-1, with each coordinate first scaled by its own curvature."""
    hessian = torch.autograd.functional.hessian(lambda z: -target.value(z[None])[0], point).nan_to_num(0, 0, 0)
    diagonal = hessian.diagonal().abs()
    scale = diagonal.where(diagonal > 1e-100, 1).rsqrt()
    values, vectors = torch.linalg.eigh(hessian * scale * scale[:, None])
    return values, scale[:, None] * vectors


def fit_density(target: DensityLogJoint, search: bool) -> DensityLaplace:
    """Rounds of L-BFGS, each preconditioned by the exact Hessian where the last one ended."""
    target.require_gradient("Laplace")
    point, history = target.start, []
    check_memory(48 * len(point) ** 2, point.device, f"The Hessian of {len(point):,} coordinates", "Use lb.VI().")

    def slope(z: Tensor) -> tuple[float, Tensor]:
        value, gradient = target.slope(z[None])
        return -float(value) if value.isfinite() and gradient.isfinite().all() else math.inf, -gradient[0]

    for rounds in range(ROUNDS + 1):
        (error, gradient), (values, axes) = slope(point), _axes(target, point)
        history.append(-error)
        curved = bool(values[0] > 1e-13) and math.isfinite(error)
        root = axes * values.abs().clamp(min=1e-14 if curved else 1e-3).rsqrt()
        remaining = float((gradient @ root).square().sum()) / 2
        stalled = len(history) > 1 and history[-1] <= history[-2]
        if not search or rounds == ROUNDS or (curved and (remaining < 1e-16 or stalled)):
            break
        if not curved and not remaining > 1e-8:  # a saddle, or a point with no gradient, such as the centre of a ring
            point = point + 0.01 * root @ torch.randn_like(point)
        # Far from the mode a Newton step can be vast, so the first is at most one width long.
        metric = root @ root.T / max(1, math.sqrt(remaining) if remaining < math.inf else 1)
        point = lbfgs(slope, point, metric.mv, 50, lambda *_: False).point
    if not curved:
        raise ValueError(
            f"The density has no peak with a finite width where the search ended, at {point[:8].tolist()}: it is flat, "
            "kinked or unbounded there. Pass another init=, or use lb.VI or lb.HMC, which need no mode."
        )
    found, frame = remaining < 0.01 or not search, Whitening(point, root)
    if not found:
        warn(
            f"The search for the mode stopped {remaining:.2g} nats short, at step {rounds}. Pass init=.",
            ConvergenceWarning,
        )
    # One width from a Gaussian's peak the density has fallen by half a nat.
    falls = -error - target.log_prob(point + torch.cat([root.T, -root.T])).view(2, -1).mean(0)
    if found and not ((falls > 0.01) & (falls < 100)).all():
        warn("The density is far from Gaussian within one standard deviation of the mode. Use lb.VI or lb.HMC.")
    return DensityLaplace(target.model, frame, found, history)
