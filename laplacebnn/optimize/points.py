"""E of a model whose every parameter has a named prior, over the coordinates of its Laplace approximation."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.curvature.structures.square_root import positive_root
from laplacebnn.model.model import Model
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.trust_region import FINE_TOLERANCE, Linearise, LinearSystem, SearchResult, search
from laplacebnn.priors.product import as_product


class PointObjective(ABC):
    """E of one curve or of many. Its methods take `points` [b, size], and say `which` curve [b] each belongs to."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.prior = as_product(model.weight_prior)
        self.coordinates = self.prior.laplace
        self.bounds = (self.coordinates.low.cpu().numpy(), self.coordinates.high.cpu().numpy())
        self.is_mapped = self.coordinates.is_mapped.cpu().numpy()

    def points(self, weights: Tensor) -> ndarray:
        """Return the points of weights [b, P]."""
        points = weights if self.coordinates.is_identity else self.coordinates.unconstrain(weights.double())[0]
        return points.double().cpu().numpy()

    def weights(self, points: ndarray) -> ndarray:
        if self.coordinates.is_identity:
            return points
        return self.coordinates.constrain(self.as_tensor(points))[0].cpu().numpy()

    def as_tensor(self, array: ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.coordinates.low.device)

    def sizes(self, points: ndarray) -> ndarray:
        """Return about how far each coordinate may have to move. A logarithm or a logit has no units."""
        return np.where(self.is_mapped, 1, abs(points))

    @abstractmethod
    def values(self, points: ndarray, which: ndarray) -> ndarray:
        """Return E [b], which is infinite where it is not finite."""

    @abstractmethod
    def linearise(self, points: ndarray, which: ndarray) -> LinearSystem:
        """Return E around the points."""

    def minimize(
        self, points: ndarray, which: ndarray, max_steps: int, tolerance: float = FINE_TOLERANCE
    ) -> SearchResult:
        """Search from each of the points."""
        start = self.linearise(points, which)
        return search(self.of_curves(which), start, self.sizes(points), self.bounds, max_steps, tolerance)

    def of_curves(self, which: ndarray) -> Linearise:
        """Return `linearise` for searches on these curves."""
        return lambda points, searches: self.linearise(points, which[searches])


def checked(system: LinearSystem) -> LinearSystem:
    """Give an infinite value, and no derivatives, to each point at which anything is not finite. It works in place."""
    if not math.isfinite(sum(float(np.vdot(array, array)) for array in (system.value, system.gradient, system.root))):
        with np.errstate(all="ignore"):
            fails = ~np.isfinite(system.value + system.gradient.sum(1) + system.column_norms.sum(1))
        system.value[fails] = np.inf
        for array in (system.rounding, system.gradient, system.root):
            array[fails] = 0
    return system


class ProblemObjective(PointObjective):
    """The one curve of an `Objective`, whose rows may be in batches or on other machines. Each point takes a pass."""

    def __init__(self, objective: Objective, model: Model) -> None:
        super().__init__(model)
        self._objective = objective

    def values(self, points: ndarray, which: ndarray) -> ndarray:
        values = np.array([self._objective.value(self.model, weights) for weights in self._each(points)])
        return np.fmin(values, np.inf)

    def linearise(self, points: ndarray, which: ndarray) -> LinearSystem:
        parts = zip(*map(self._linearise, self._each(points)))
        return checked(LinearSystem(points.copy(), *map(np.array, parts)))

    def _each(self, points: ndarray) -> Tensor:
        return self.as_tensor(self.weights(points))

    def _linearise(self, weights: Tensor) -> tuple[float, float, ndarray, ndarray]:
        value, magnitude, gradient, root = self._objective.linearise(self.model, weights)
        if self.prior.has_distributions:
            expansion = self.prior.expand(weights if math.isfinite(value) else self.model.weights)
            gradient = gradient @ expansion.tangent
            root = torch.cat([root @ expansion.tangent, positive_root(expansion.hessian.nan_to_num(0, 0, 0))])
        rounding = 4 * torch.finfo(self.model.dtype).eps * magnitude
        return value, rounding, gradient.cpu().numpy(), root.cpu().numpy()
