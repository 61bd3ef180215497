"""The error bars of named parameters under the Laplace approximation."""

import math

import numpy as np
import torch
from numpy import ndarray
from scipy import special
from torch import Tensor

from laplacebnn.core.random import seeded
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.named import NamedPrecision, student_noise
from laplacebnn.curvature.truncation import TruncatedGaussian
from laplacebnn.evidence.dof import satterthwaite
from laplacebnn.evidence.uncertainty import Uncertainty
from laplacebnn.laplace.fit_info import FitInfo
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates, likelihood_values
from laplacebnn.optimize.profiles import Profile
from laplacebnn.prediction.parameters import DerivedFunction, NamedValues, defined_draws, flattened, summarise_draws
from laplacebnn.priors.product import as_product

#: The step of a derived quantity's differences, in standard deviations.
STEP = 1e-3
#: The draws that check its interval.
CHECKING_DRAWS = 2000


class NamedMarginal:
    """The named parameters' posterior: a Student-t in their coordinates, within bounds.

    The intervals of the coordinates that have profiles follow those. `uncertainty` is that of the likelihood.

    Attributes
    ----------
    dofs : ndarray [size]
        The degrees of freedom of each coordinate.
    """

    def __init__(self, quadratic: LocalQuadratic, info: FitInfo, uncertainty: Uncertainty | None) -> None:
        given = quadratic.precision
        assert isinstance(given, NamedPrecision) and quadratic.prior_expansion is not None
        directions = None if uncertainty is None else uncertainty.directions
        precision = given if directions is None else given.widened(directions)
        self._model = quadratic.model
        self._named = as_product(quadratic.model.weight_prior)
        self._gaussian = precision.named_gaussian
        self._is_unknown = precision.is_unknown
        # A profile is traced at the fitted likelihood. It keeps its shape, in units of the standard deviation.
        factors = (self._gaussian.std / given.named_gaussian.std).tolist()
        self._profiles = [profile.stretched(factors[profile.coordinate]) for profile in info.profiles]
        #: A square root [K, size] of the covariance of the values, to first order.
        self._root = quadratic.prior_expansion.tangent @ self._gaussian.root
        self._info = info
        self.dofs = self._dofs_of(torch.ones_like(self._root[:, 0]).diag()[self._named.laplace.positions])
        #: Those of the draws.
        self._dof = float(self.dofs.min())

    def _dofs_of(self, gradients: Tensor) -> ndarray:
        """Return the degrees of freedom [n] of quantities with these gradients [n, K] by the values (Satterthwaite)."""
        dofs = np.full(len(gradients), self._info.dof)
        if self._info.variance_slopes is None:
            return dofs
        slopes = torch.einsum("na,dab,nb->dn", gradients, self._info.variance_slopes, gradients)
        variances = (gradients @ self._root).square().sum(1)
        return np.minimum(dofs, satterthwaite(variances.cpu().numpy(), slopes.cpu().numpy()))

    def _by_name(self, entries: Tensor) -> NamedValues:
        return self._model.function.with_constants(self._named.split(entries), self._model.weights)

    def _named_values(self, points: Tensor) -> NamedValues:
        return self._by_name(self._named.laplace.constrain(points)[0])

    def draws(self, count: int, dof: float | None = None) -> NamedValues:
        """Return draws [about count, ...] of each named parameter, which are the same on every call."""
        with seeded(0, self._model.device):
            noise, _ = student_noise(self._gaussian, dof or self._dof, count, strata=count)
        return self._named_values(self._gaussian.points(noise))

    def _along(self, profile: Profile, level: float, count: int) -> Tensor:
        """Return `count` values of the profile's coordinate, from the end of its interval towards the estimate."""
        gaussian = self._gaussian
        index = profile.coordinate
        reach = float(gaussian.std[index]) * special.stdtrit(self.dofs[index], (1 + level) / 2)
        distances = gaussian.center.new_tensor(profile.distance(np.linspace(reach, 0, count)))
        return (gaussian.center[index] + profile.sign * distances).clamp(gaussian.low[index], gaussian.high[index])

    def _interval(self, level: float) -> Tensor:
        """Return the ends [2, size] of each coordinate's interval. Beside a bound, it reaches to the estimate."""
        gaussian = self._gaussian
        bounds = (torch.stack([gaussian.low, gaussian.high]) - gaussian.center) / gaussian.std
        first, last = special.stdtr(self.dofs, bounds.cpu().numpy())  # at an infinite dof, that of a Gaussian
        z = special.stdtrit(self.dofs, first + (last - first) * np.array([[1 - level], [1 + level]]) / 2)
        z = np.stack([z[0].clip(max=0), z[1].clip(min=0)])
        ends = (gaussian.center + gaussian.std * gaussian.std.new_tensor(z)).clamp(gaussian.low, gaussian.high)
        for profile in self._profiles:
            ends[int(profile.sign > 0), profile.coordinate] = self._along(profile, level, 1)[0]
        return ends.where(~self._is_unknown, torch.stack([gaussian.low, gaussian.high]))

    def summarise(self, level: float) -> tuple[list[str], Tensor]:
        """Return the name of each entry, and its estimate, standard deviation and interval [4, entries]."""
        coordinates = self._named.laplace
        estimate = self._model.weights[self._named.indices].double()
        std = self._root.norm(dim=1)
        # Between two bounds, no spread is wider than that of the uniform prior.
        std[coordinates.positions] = std[coordinates.positions].minimum((coordinates.high - coordinates.low) / 12**0.5)
        ends = coordinates.constrain(self._interval(level))[0].sort(0).values
        names, columns = flattened(self._by_name(torch.stack([estimate, std, *ends])))
        columns = columns.cpu()
        is_free = torch.tensor([name in set(self._named.entry_names) for name in names], device="cpu")
        columns[1, ~is_free] = 0
        if coordinates.n_scalars < len(estimate):
            # An entry of a simplex depends on several coordinates, so its interval is read from draws.
            joint = {name for prior in self._named.priors if prior.on_simplex for name in prior.entry_names}
            entries = [index for index, name in enumerate(names) if name in joint]
            columns[2:, entries] = summarise_draws(flattened(self.draws(10 * CHECKING_DRAWS))[1], level)[2:, entries]
        return names, columns

    def correlations(self) -> tuple[list[str], Tensor]:
        """Return the names of the K free entries, and their correlations [K, K]."""
        rows = self._root / self._root.norm(dim=1, keepdim=True)
        return self._named.entry_names, rows @ rows.T

    def summarise_derived(self, function: DerivedFunction, level: float) -> Tensor:
        """Return the estimate, standard deviation and interval [4, n] of a derived quantity.

        The standard deviation is the delta method's. The interval's ends are the function's values along the direction
        in which it changes fastest, so a monotone function of one parameter has exactly the image of that one's
        interval. Where draws show this to be wrong, as at a turning point of the function, they give both.
        """
        gaussian = self._gaussian

        def at(noise: Tensor) -> Tensor:
            return function(self._named_values(gaussian.points(noise.to(gaussian.center))))

        steps = STEP * torch.ones_like(gaussian.center).diag()
        (estimate,) = at(0 * steps[:1])
        if not estimate.isfinite().all():
            raise ValueError("The function is NaN or infinite at the parameters' estimates.")
        # On a bound only one of the two steps moves its parameter, and the draws then take over.
        gradient = (at(steps) - at(-steps)) / (2 * STEP)
        std = gradient.norm(dim=0)
        dof = self._dof_of_derived(function)
        reach = float(special.stdtrit(dof, (1 + level) / 2)) * (gradient / std).nan_to_num(0).T
        lower = at(-reach).diagonal()
        upper = at(reach).diagonal()
        drawn = summarise_draws(defined_draws(function(self.draws(CHECKING_DRAWS, dof))), level)
        tolerance = 0.12 * (drawn[3] - drawn[2])  # by which an end may differ from that of the draws
        holds = ((lower - drawn[2]).abs() <= tolerance) & ((upper - drawn[3]).abs() <= tolerance)
        from_draws = torch.stack([estimate, drawn[1], drawn[2].minimum(estimate), drawn[3].maximum(estimate)])
        columns = torch.stack([estimate, std, lower, upper]).where(holds, from_draws)
        for index in {profile.coordinate for profile in self._profiles}:
            # A function of this coordinate alone changes fastest in the same direction as the coordinate does.
            cosines = (gaussian.root[index] / gaussian.std[index]).cpu() @ (gradient / std)
            if (is_alone := cosines.abs() > 1 - 1e-8).any():
                columns[2:] = self._image(function, index, level).where(is_alone, columns[2:])
        return columns

    def _dof_of_derived(self, function: DerivedFunction) -> float:
        """Return the least degrees of freedom among a function's values."""
        if self._info.variance_slopes is None or function.needs_hyperparameters:
            return self._dof
        values = self._model.weights[self._named.indices].double()
        steps = STEP * self._root.norm(dim=1)
        ahead, behind = (function(self._by_name(values + sign * steps.diag())).to(steps) for sign in (1, -1))
        gradients = ((ahead - behind).T / (2 * steps)).nan_to_num(0, 0, 0)
        return float(self._dofs_of(gradients).min())

    def _image(self, function: DerivedFunction, index: int, level: float) -> Tensor:
        """Return the least and the greatest value [2, n] of a function over one coordinate's profile interval."""
        values = torch.cat([self._along(side, level, 20) for side in self._profiles if side.coordinate == index])
        points = self._gaussian.center.repeat(len(values), 1)
        points[:, index] = values
        results = function(self._named_values(points)).numpy()
        return torch.from_numpy(np.stack([np.fmin.reduce(results), np.fmax.reduce(results)]))


class JointMarginal(NamedMarginal):
    """The named parameters together with the likelihood's own, for a quantity that is derived from both."""

    def __init__(self, quadratic: LocalQuadratic, info: FitInfo, uncertainty: Uncertainty | None) -> None:
        super().__init__(quadratic, info, uncertainty)
        likelihood = quadratic.model.likelihood
        names = uncertainty.names if uncertainty else ()
        self._estimated = LikelihoodCoordinates(likelihood, names, quadratic.model.device)
        self._size = len(self._gaussian.center)
        if uncertainty is None:
            return
        precision = quadratic.precision
        assert isinstance(precision, NamedPrecision)
        given = precision.named_gaussian
        root = torch.block_diag(given.root, uncertainty.root)
        if uncertainty.directions is not None:
            root[: self._size, self._size :] = precision.steps_of_points(uncertainty.directions)[:, -self._size :].T
        center = self._estimated.start
        ends = torch.full_like(center, math.inf)
        self._gaussian = TruncatedGaussian(
            torch.cat([given.center, center]), root, torch.cat([given.low, -ends]), torch.cat([given.high, ends])
        )

    def _named_values(self, points: Tensor) -> NamedValues:
        held = likelihood_values(self._model.likelihood, len(points))
        estimated = self._estimated.named_values(points[:, self._size :])
        return held | estimated | dict(super()._named_values(points[:, : self._size]))
