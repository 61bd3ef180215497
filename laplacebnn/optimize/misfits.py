"""How far the outputs of many curves are from their targets, each curve under its own parameters of the likelihood."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from laplacebnn.core.saving.serialize import is_option
from laplacebnn.curvature.structures.square_root import triangular
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates
from laplacebnn.likelihoods.general.terms import Terms, terms_of
from laplacebnn.likelihoods.noise import as_noise, has_gaussian_noise, target_transform
from laplacebnn.optimize.trust_region import LEAST_DETERMINANT


class Expansion(NamedTuple):
    """-ln p(y | w) of b curves [b], the size [b] of its terms, its gradient [b, P], and a root [b, P, P] of beta H."""

    error: ndarray
    magnitude: ndarray
    gradient: ndarray
    root: ndarray


def of_curves(tensor: Tensor, which: ndarray) -> Tensor:
    """Return the rows `which` of a tensor that has one for each curve. A row that all share is not copied."""
    if tensor.shape[0] > 1 and tensor.stride(0):
        return tensor.index_select(0, torch.from_numpy(which).to(tensor.device))
    return tensor if tensor.shape[0] == len(which) else tensor[:1].expand(len(which), *tensor.shape[1:])


class Misfit(ABC):
    """The likelihood of B curves' targets `y` [B, n, ...].

    The methods take the curves `which` [b], and their outputs [b, M] with the n points flattened.

    Parameters
    ----------
    shape : torch.Size
        That of one point's output.
    coordinates : LikelihoodCoordinates
        It has the likelihood, and names those of its parameters that differ between the curves.
    points : Tensor [B, k]
        Their coordinates.
    """

    #: Whether it takes many curves in one call.
    is_vectorised = True

    def __init__(self, y: Targets, shape: torch.Size, coordinates: LikelihoodCoordinates, points: Tensor) -> None:
        self.y = y
        self.shape = shape
        self.coordinates = coordinates
        self.points = points

    @abstractmethod
    def errors(self, outputs: Tensor, which: ndarray) -> ndarray:
        """Return -ln p(y | w), [b]."""

    @abstractmethod
    def expand(self, linearised: Tensor, which: ndarray) -> Expansion:
        """Expand the errors, given the result of `Curves.linearise`, which it may overwrite."""

    @abstractmethod
    def residuals(self, outputs: Tensor, which: ndarray) -> tuple[Tensor, Tensor]:
        """Return the residuals [b, M] in units of their noise, and the factors that put outputs in those units."""

    def as_rows(self, outputs: Tensor) -> Tensor:
        return outputs.reshape(-1, *self.shape)

    def terms(self, which: ndarray, points: Tensor | None = None) -> Terms:
        """Return the terms of these curves' points as rows, at their own parameters or at other `points` [b, k]."""
        rows = self.y.map(lambda tensor: of_curves(tensor, which).flatten(0, 1))
        return terms_of(self.likelihood(of_curves(self.points, which) if points is None else points), rows)

    def likelihood(self, points: Tensor) -> Likelihood:
        """Return the likelihood of the rows of curves with these parameters [b, k]."""
        coordinates = self.coordinates
        if not coordinates.names:
            return coordinates.likelihood
        if len(points) == 1:
            return coordinates.at(points[0])
        by_row = points.repeat_interleave(self.y.shape[1], 0)
        return coordinates.by_row(by_row.view(len(by_row), *[1] * (len(self.shape) - 1), -1))


def misfit_of(y: Targets, shape: torch.Size, coordinates: LikelihoodCoordinates, points: Tensor) -> Misfit:
    likelihood = coordinates.likelihood
    is_least_squares = has_gaussian_noise(likelihood) and is_option(likelihood) and y.censored is None
    return (LeastSquares if is_least_squares else AnyLikelihood)(y, shape, coordinates, points)


def _root(rows: Tensor, gram: ndarray) -> ndarray:
    """Return a triangular root of the `gram` matrices of the first P `rows` [b, :, K], by QR where they lost digits."""
    norms = np.sqrt(np.einsum("bii->bi", gram))
    is_singular = ~(np.linalg.det(gram / norms[:, None] / norms[..., None]) > LEAST_DETERMINANT)
    is_singular |= norms.min(1) < 1e-140  # the square has underflowed
    if not is_singular.any():
        return np.linalg.cholesky(gram).transpose(0, 2, 1)
    root = np.linalg.cholesky(np.where(is_singular[:, None, None], np.eye(gram.shape[1]), gram)).transpose(0, 2, 1)
    root[is_singular] = triangular(of_curves(rows[:, : gram.shape[1]], is_singular.nonzero()[0]).mT).cpu().numpy()
    return root


class LeastSquares(Misfit):
    """Gaussian noise with no limits, for which the error is half a weighted sum of squares."""

    def __init__(self, y: Targets, shape: torch.Size, coordinates: LikelihoodCoordinates, points: Tensor) -> None:
        super().__init__(y, shape, coordinates, points)
        likelihood = as_noise(coordinates.likelihood)
        values = target_transform(likelihood).inv(y.values)
        beta = (
            points.exp().view(len(points), *[1] * len(shape), -1) if coordinates.names else likelihood.beta_like(values)
        )
        precision = beta if y.sigma is None else 1 / (1 / beta + y.sigma.square())
        weight = y.entry_weights
        constants = (math.tau / precision).log() / 2
        if values is not y.values:  # of logarithms, which are their own Jacobian's
            constants = constants + values
        self._values = values.flatten(1)
        self._factors = (weight * precision).sqrt().flatten(1)
        self._constants = (weight * constants).flatten(1).sum(1).cpu().numpy()
        self._sizes = torch.linalg.vector_norm(self._factors * self._values, dim=1).cpu().numpy()

    def _whitened(self, rows: Tensor, factors: Tensor) -> Tensor:
        # An output may overflow where its target is missing.
        return rows.mul_(factors).masked_fill_(factors == 0, 0) if self.y.may_have_gaps else rows.mul_(factors)

    def residuals(self, outputs: Tensor, which: ndarray) -> tuple[Tensor, Tensor]:
        factors = of_curves(self._factors, which)
        return self._whitened(of_curves(self._values, which) - outputs, factors), factors

    def errors(self, outputs: Tensor, which: ndarray) -> ndarray:
        return self.residuals(outputs, which)[0].square_().sum(1).cpu().numpy() / 2 + self._constants[which]

    def expand(self, linearised: Tensor, which: ndarray) -> Expansion:
        linearised[-1].sub_(of_curves(self._values, which))
        rows = self._whitened(linearised, of_curves(self._factors, which)).transpose(0, 1)
        gram = rows.bmm(rows.mT).cpu().numpy()
        squares = gram[:, -1, -1]
        constants = self._constants[which]
        magnitude = np.sqrt(squares) * self._sizes[which] + squares + abs(constants)
        return Expansion(constants + squares / 2, magnitude, gram[:, -1, :-1], _root(rows, gram[:, :-1, :-1]))


class AnyLikelihood(Misfit):
    """Any other likelihood, through its `Terms`."""

    @property
    def is_vectorised(self) -> bool:  # type: ignore[override]
        # A user's own likelihood need only take plain numbers.
        likelihood = self.coordinates.likelihood
        return not self.coordinates.names or (
            is_option(likelihood) and is_option(getattr(likelihood, "inner", likelihood))
        )

    def errors(self, outputs: Tensor, which: ndarray) -> ndarray:
        return -self.terms(which).log_prob(self.as_rows(outputs)).view(len(outputs), -1).sum(1).cpu().numpy()

    def residuals(self, outputs: Tensor, which: ndarray) -> tuple[Tensor, Tensor]:
        terms = self.terms(which)
        rows = self.as_rows(outputs)
        factors = terms.directions(rows).norm(dim=1).view(outputs.shape)
        return (terms.score(rows).view(outputs.shape) / factors).nan_to_num(0, 0, 0), factors

    def expand(self, linearised: Tensor, which: ndarray) -> Expansion:
        outputs = linearised[-1]
        terms = self.terms(which)
        rows = self.as_rows(outputs)
        log_probs = terms.log_prob(rows).view(len(outputs), -1)
        error = -log_probs.sum(1)
        # A likelihood may refuse to give its curvature where it has no density.
        outputs = outputs.where(error.isfinite()[:, None], 0)
        rows = self.as_rows(outputs)
        score = terms.score(rows).view(outputs.shape)
        jacobian = linearised[:-1].transpose(0, 1)
        magnitude = (score * outputs).abs().nansum(1) + log_probs.abs().sum(1)
        whitened = along(terms.directions(rows), jacobian)
        gradient = -(jacobian * score[:, None]).sum(2)
        root = _root(whitened, whitened.bmm(whitened.mT).cpu().numpy())
        return Expansion(error.cpu().numpy(), magnitude.cpu().numpy(), gradient.cpu().numpy(), root)


def along(directions: Tensor, jacobian: Tensor) -> Tensor:
    """Return B'J [b, P, n K], given each point's `directions` [b n, K, C] and the `jacobian` [b, P, n C]."""
    count, size, _ = jacobian.shape
    if directions.shape[1:] == (1, 1):
        return jacobian * directions.view(count, 1, -1)
    by_point = jacobian.reshape(count, size, -1, directions.shape[2])
    return torch.einsum("bnkc,bpnc->bpnk", directions.unflatten(0, (count, -1)), by_point).flatten(2)
