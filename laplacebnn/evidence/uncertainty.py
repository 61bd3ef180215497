"""The uncertainty of a likelihood's own parameters h, and how the weights depend on them (Kass and Steffey 1989).

h has the covariance S, the inverse of minus the log evidence's Hessian. The mode follows it by D = dw/dh, so the
weights' covariance is A^-1 + D S D'. A network's alpha stays out of this, so that its predictive is the textbook's.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import special
from torch import Tensor

from laplacebnn.core.errors import warn
from laplacebnn.core.random import normal
from laplacebnn.core.saving.serialize import State
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.evidence.likelihood_derivatives import LikelihoodDerivatives, Marginal, least_share
from laplacebnn.evidence.updates import chosen
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates, Rising, constraint_of
from laplacebnn.likelihoods.noise import has_gaussian_noise
from laplacebnn.model.problem import Problem
from laplacebnn.optimize.profiles import Profile

#: A coordinate with a larger standard deviation may be near its limit, so its interval follows its profile.
POORLY_DETERMINED = 0.7
#: The spacing of such a profile, and how far it goes.
PROFILE_STEP = 0.5
PROFILE_LENGTH = 25.0
#: No node of a prediction is further than this from the estimate, in a logarithm or a logit.
FARTHEST_NODE = 2.0


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """A Gaussian over the k coordinates of the estimated parameters.

    Attributes
    ----------
    names : tuple of str
    root : Tensor [k, k]
        R, with S = R R'.
    slopes : Tensor [k, P] or None
        D', or None for a noise level that the weights all but ignore, as they do without limits.
    dof : float
        The degrees of freedom of the weights' variances, by Satterthwaite's rule.
    profiles : tuple of Profile
        Both sides of each poorly determined coordinate. Their `equivalents` are in standard deviations.
    """

    names: tuple[str, ...]
    root: Tensor
    slopes: Tensor | None = None
    dof: float = math.inf
    profiles: tuple[Profile, ...] = ()

    @classmethod
    def of_betas(cls, quadratic: LocalQuadratic) -> Self:
        """Return that of PRML 5.180's betas, each of which has N - gamma degrees of freedom."""
        dofs = (quadratic.statistics.count - quadratic.gamma_by_beta).clamp(min=0.5)
        return cls(("beta",), (2 / dofs).sqrt().diag(), dof=float(dofs.min()))

    @property
    def directions(self) -> Tensor | None:
        """U [k, P], with U'U = D S D'."""
        return None if self.slopes is None else self.root.T @ self.slopes

    def coordinates(self, likelihood: Likelihood) -> LikelihoodCoordinates:
        return LikelihoodCoordinates(likelihood, self.names, self.root.device)

    def nodes(self, likelihood: Likelihood) -> tuple[list[float], list[Likelihood], Tensor]:
        """Return 2 k + 1 points with the Gaussian's moments: their weights, likelihoods, and shifts of the weights.

        For one coordinate they are the Gauss-Hermite rule. The first is the estimate.
        """
        size = len(self.root)
        central = max(1 - size / 3, 1 / (2 * size + 1))
        steps = math.sqrt(size / (1 - central)) * torch.cat([0 * self.root[:1], self.root.T, -self.root.T])
        points, shifts = self._moved(likelihood, steps)
        likelihoods = [likelihood, *map(self.coordinates(likelihood).at, points[1:])]
        return [central, *[(1 - central) / (2 * size)] * (2 * size)], likelihoods, shifts

    def draws(self, likelihood: Likelihood, count: int) -> tuple[Tensor, Tensor]:
        """Draw points [count, k], and the shift [count, P] of the weights that goes with each."""
        return self._moved(likelihood, normal(self.root, count, len(self.root)) @ self.root.T)

    def _moved(self, likelihood: Likelihood, steps: Tensor) -> tuple[Tensor, Tensor]:
        assert self.slopes is not None
        coordinates = self.coordinates(likelihood)
        near = steps.where(coordinates.are_locations, steps.clamp(-FARTHEST_NODE, FARTHEST_NODE))
        return coordinates.start + near, steps @ self.slopes

    def summarise(self, likelihood: Likelihood, level: float) -> tuple[list[str], Tensor]:
        """Return the name of each entry, and its estimate, standard deviation and interval [4, k]."""
        coordinates = self.coordinates(likelihood)

        def entries(points: Tensor) -> Tensor:
            return torch.cat([own.reshape(len(points), -1) for own in coordinates.named_values(points).values()], 1)

        jacobian = torch.autograd.functional.jacobian(lambda point: entries(point[None])[0], coordinates.start)
        (estimate,) = entries(coordinates.start[None])
        std = (jacobian @ self.root).norm(dim=1)
        ends = entries(self._ends(coordinates, level)).sort(0).values
        # A rising vector's entries depend on several coordinates each.
        is_joint = [isinstance(constraint_of(likelihood, name), Rising) for name in coordinates.owners]
        reach = special.ndtri((1 + level) / 2) * std
        ends = torch.stack([estimate - reach, estimate + reach]).where(std.new_tensor(is_joint).bool(), ends)
        # Beside a limit the slope at the estimate says nothing, so the spread is read from the profile.
        central = entries(self._ends(coordinates, math.erf(0.5**0.5)))
        for index in {profile.coordinate for profile in self.profiles}:
            std[index] = (central[1, index] - central[0, index]).abs() / 2
        return coordinates.row_names, torch.stack([estimate, std, *ends])

    def _ends(self, coordinates: LikelihoodCoordinates, level: float) -> Tensor:
        """Return the ends [2, k] of each coordinate's own interval."""
        z = special.ndtri((1 + level) / 2)
        std = self.root.norm(dim=1)
        steps = torch.stack([-z * std, z * std])
        for index, name in enumerate(coordinates.owners):
            if name == "beta":  # a precision is a chi-square over its degrees of freedom
                dof = 2 / float(std[index]) ** 2
                steps[:, index] = std.new_tensor(special.chdtri(dof, [(1 + level) / 2, (1 - level) / 2]) / dof).log()
        for profile in self.profiles:
            steps[int(profile.sign > 0), profile.coordinate] = profile.sign * profile.distance(np.array([z]))[0]
        return coordinates.start + steps

    def to_state(self) -> State:
        return vars(self) | {"profiles": [list(profile) for profile in self.profiles]}

    @classmethod
    def from_state(cls, state: State) -> Self:
        profiles = tuple(Profile(*entry) for entry in state["profiles"])
        return cls(tuple(state["names"]), state["root"], state["slopes"], state["dof"], profiles)


def find_uncertainty(quadratic: LocalQuadratic, problem: Problem | None, fixed: tuple[str, ...]) -> Uncertainty | None:
    """Return the uncertainty of the parameters that are not `fixed`. It is None without rows, or for `of_betas`."""
    likelihood = quadratic.model.likelihood
    names = [name for name in chosen(quadratic.model, fixed) if name != "alpha"]
    has_formula = names == ["beta"] and has_gaussian_noise(likelihood) and quadratic.statistics.hold_at_any_beta
    if not names or has_formula or problem is None or problem.data.one_shot:
        return None
    derivatives = LikelihoodDerivatives(quadratic, problem, names)
    _, hessian = derivatives.of_error()
    gradient, cross = derivatives.by_weights()
    if not (hessian.isfinite().all() and cross.isfinite().all()):
        return None
    slopes = -quadratic.precision.solve(cross)
    marginal = Marginal.of(hessian, -cross @ slopes.T, least_share(quadratic))
    if marginal.least_share < 3 * least_share(quadratic) and quadratic.model.weight_prior.improper:
        warn(
            f"The data cannot tell the likelihood's {', '.join(names)} from the parameters, as where a function has an "
            "intercept beside Ordinal's cuts. Their error bars are vast. Remove such a parameter, or centre x."
        )
    # The weights' variances go as the inverse of H, so their relative change is its elasticity.
    variance = float((derivatives.elasticities(slopes).T @ marginal.root).square().sum(1).max())
    dof = max(0.5, 2 / variance) if variance > 1e-8 else math.inf
    coordinates = derivatives.coordinates
    is_loose = (marginal.root.norm(dim=1) > POORLY_DETERMINED) & ~coordinates.are_locations
    loose = is_loose.nonzero()[:, 0].tolist()
    scalars = [index for index in loose if not isinstance(constraint_of(likelihood, coordinates.owners[index]), Rising)]
    profiles = tuple(_profile(derivatives, gradient, index, sign) for index in scalars for sign in (-1, 1))
    matters = names != ["beta"] or problem.has_limits()
    return Uncertainty(tuple(names), marginal.root, slopes if matters else None, dof, profiles)


def _profile(derivatives: LikelihoodDerivatives, gradient: Tensor, index: int, sign: int) -> Profile:
    """Follow one side of a coordinate's profile likelihood, to 4 standard deviations or until it is level."""
    unit = torch.ones_like(derivatives.coordinates.start).diag()[index]
    last = at_estimate = derivatives.profile_error(0 * unit, gradient)
    distances = [0.0]
    taus = [0.0]
    last_rise = 0.0
    for distance in np.arange(PROFILE_STEP, PROFILE_LENGTH, PROFILE_STEP).tolist():
        error = derivatives.profile_error(sign * distance * unit, gradient)
        tau = math.sqrt(2 * max(error - at_estimate, 0)) if math.isfinite(error) else 8.0
        if tau > taus[-1] + 1e-6:
            distances.append(distance)
            taus.append(tau)
        rise = abs(error - last)
        if tau > 4 or rise < min(last_rise, 1e-3):
            break
        last, last_rise = error, rise
    return Profile(index, sign, distances, taus, taus[-1] <= 4)
