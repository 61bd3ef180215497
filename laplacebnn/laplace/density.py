"""The Laplace approximation of a `Density` (PRML 4.134 and 4.135)."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, warn
from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import listed, outcome
from laplacebnn.core.random import normal_like
from laplacebnn.core.saving.serialize import State, UserCode
from laplacebnn.model.density import Density
from laplacebnn.model.density_log_joint import DensityLogJoint
from laplacebnn.optimize.solvers import lbfgs
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.prediction.sampled import SampledPosterior

#: The search for the mode takes at most this many rounds, each of at most this many L-BFGS steps.
MAX_ROUNDS = 30
STEPS_PER_ROUND = 50
#: The search has converged if a Newton step would gain less than this many nats.
TOLERANCE = 0.01


class DensityLaplace(SampledPosterior):
    """The Gaussian q(z) = N(z0, A^-1) at the mode z0 of a `Density` f, where A is the Hessian of -ln f (PRML 4.134).

    With a `support`, the mode and the Gaussian are in the unconstrained coordinates, Jacobian included.

    Attributes
    ----------
    log_evidence : float
        The estimate ln Z = ln f(z0) + (M / 2) ln 2 pi - (1 / 2) ln det A, for M coordinates (PRML 4.135).
    history : tuple of float
        The log density after each round of the search.

    Examples
    --------
    >>> post = lb.fit(lb.Density(lambda z: -(z - 3).square().sum(1) / 8, 1))
    >>> round(post.mode.item(), 3), round(post.std().item(), 3), round(post.log_evidence, 3)
    (3.0, 2.0, 1.612)
    """

    kind = "density_laplace"
    gaussian = True

    def __init__(self, model: Density, whitening: Whitening, converged: bool, history: Sequence[float]) -> None:
        super().__init__(model, whitening.loc, converged, history)
        self._whitening = whitening
        log_q_at_mode = float(whitening.log_normal(torch.zeros_like(whitening.loc)))
        self.log_evidence = history[-1] - log_q_at_mode

    @property
    def mode(self) -> Tensor:
        """The mode [dim], on the density's own scale."""
        return self._values(self._central_point[None])[0].clone()

    def log_prob(self, weights: Any) -> Tensor:
        """Return the log density ln q of the approximation.

        Parameters
        ----------
        weights : array [..., dim]
            Points on the density's own scale.

        Returns
        -------
        Tensor [...]
            It includes the Jacobian of a `support`, and is minus infinity outside the support.
        """
        return self._log_prob_with(self._whitening.log_prob, weights)

    def covariance(self) -> Tensor:
        """Return the covariance A^-1 of the unconstrained coordinates, [dim, dim]."""
        return self._whitening.scale @ self._whitening.scale.T

    def std(self) -> Tensor:
        """Return the standard deviations sqrt(diag(A^-1)) of the unconstrained coordinates, [dim]."""
        return self._whitening.scale.norm(dim=1)

    def elbo(self, *, samples: int = 1000, seed: int | None = 0) -> float:
        """Estimate E_q[ln f(z) - ln q(z)], which is this Gaussian's lower bound on ln Z.

        Parameters
        ----------
        samples : int
            The number of draws in the mean.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.

        Returns
        -------
        float
            It is near `log_evidence` if the density is nearly Gaussian.
        """
        return DensityLogJoint(self.model).elbo(self.points_and_log_q, samples, seed)

    def points_and_log_q(self, count: int) -> tuple[Tensor, Tensor]:
        noise = self._whitening.noise(count)
        return self._whitening(noise), self._whitening.log_normal(noise)

    def _draw(self, count: int) -> Tensor:
        return self._whitening.sample(count)

    def _summary(self) -> tuple[str, dict[str, str]]:
        mode = f"{listed(self.mode)} ({outcome(self.converged)})"
        return "Laplace", {"mode": mode, "log evidence": f"{self.log_evidence:,.3f}"}

    def to_state(self) -> State:
        return super().to_state() | {"centre": self._whitening.loc, "root": self._whitening.scale}

    @classmethod
    def _parts_from_state(cls, model: Any, state: State, user_code: UserCode) -> dict[str, Any]:
        return {"whitening": Whitening(state["centre"], state["root"])}


class _LocalGaussian(NamedTuple):
    """The second-order expansion of ln p at a point, with Hessian -H."""

    point: Tensor
    log_prob: float
    #: A square root [P, P] of H^-1. Negative eigenvalues of H count by their size.
    scale: Tensor
    positive_definite: bool
    #: What a Newton step would add to ln p.
    newton_gain: float


def fit_density(log_joint: DensityLogJoint, search: bool) -> DensityLaplace:
    """Return the Laplace approximation at the mode, or at the starting point if `search` is false.

    The search runs rounds of L-BFGS, each preconditioned by the exact Hessian where the last one ended.
    """
    log_joint.require_gradient("Laplace")
    size = len(log_joint.start)
    check_memory(48 * size**2, log_joint.start.device, f"The Hessian of {size:,} coordinates", "Use lb.VI().")
    local = _expand(log_joint, log_joint.start)
    history = [local.log_prob]
    for _ in range(MAX_ROUNDS if search else 0):
        stalled = len(history) > 1 and history[-1] <= history[-2]
        if local.positive_definite and (local.newton_gain < 1e-16 or stalled):
            break
        local = _expand(log_joint, _search_round(log_joint, local))
        history.append(local.log_prob)
    if not local.positive_definite:
        raise ValueError(
            f"The density has no peak with a finite width where the search ended, at {local.point[:8].tolist()}: it is "
            "flat, kinked or unbounded there. Pass another init=, or use lb.VI or lb.HMC, which need no mode."
        )
    converged = local.newton_gain < TOLERANCE or not search
    if not converged:
        warn(
            f"The search for the mode stopped {local.newton_gain:.2g} nats short, at step {len(history) - 1}. "
            "Pass init=.",
            ConvergenceWarning,
        )
    elif not _is_roughly_gaussian(log_joint, local):
        warn("The density is far from Gaussian within one standard deviation of the mode. Use lb.VI or lb.HMC.")
    return DensityLaplace(log_joint.model, Whitening(local.point, local.scale), converged, history)


def _loss_and_grad(log_joint: DensityLogJoint, point: Tensor) -> tuple[float, Tensor]:
    """Return -ln p at one point [P], and its gradient. The loss is infinite if either is not finite."""
    value, gradient = log_joint.value_and_grad(point[None])
    if not (value.isfinite() and gradient.isfinite().all()):
        return math.inf, -gradient[0]
    return -float(value), -gradient[0]


def _expand(log_joint: DensityLogJoint, point: Tensor) -> _LocalGaussian:
    loss, gradient = _loss_and_grad(log_joint, point)
    hessian = torch.autograd.functional.hessian(lambda z: -log_joint.model.unconstrained_log_prob(z[None])[0], point)
    hessian = hessian.nan_to_num(0, 0, 0)
    # Scaled to a unit diagonal, the eigenvalues do not depend on the units of the coordinates.
    diagonal = hessian.diagonal().abs()
    units = diagonal.where(diagonal > 1e-100, 1).rsqrt()
    eigenvalues, eigenvectors = torch.linalg.eigh(hessian * units * units[:, None])
    positive_definite = bool(eigenvalues[0] > 1e-13) and math.isfinite(loss)
    floor = 1e-14 if positive_definite else 1e-3
    scale = units[:, None] * eigenvectors * eigenvalues.abs().clamp(min=floor).rsqrt()
    newton_gain = float((gradient @ scale).square().sum()) / 2
    return _LocalGaussian(point, -loss, scale, positive_definite, newton_gain)


def _search_round(log_joint: DensityLogJoint, local: _LocalGaussian) -> Tensor:
    """Return the point that one round of L-BFGS reaches from `local.point`."""
    point = local.point
    if not local.positive_definite and not local.newton_gain > 1e-8:
        # Step off a saddle, or off a point with no gradient, such as the centre of a ring.
        point = point + 0.01 * local.scale @ normal_like(point)
    preconditioner = local.scale @ local.scale.T
    if 1 < local.newton_gain < math.inf:
        # Far from the mode a Newton step can be vast, so the first is cut to about one standard deviation.
        preconditioner = preconditioner / math.sqrt(local.newton_gain)
    return lbfgs(partial(_loss_and_grad, log_joint), point, preconditioner.mv, STEPS_PER_ROUND).point


def _is_roughly_gaussian(log_joint: DensityLogJoint, mode: _LocalGaussian) -> bool:
    """Return whether ln p falls, one standard deviation along each axis, by anything like a Gaussian's half a nat."""
    neighbours = mode.point + torch.cat([mode.scale.T, -mode.scale.T])
    falls = mode.log_prob - log_joint.log_prob(neighbours).view(2, -1).mean(0)
    return bool(((falls > 0.01) & (falls < 100)).all())
