"""The posterior precision of a model with named priors, whose curvature may be zero, negative or not diagonal."""

import copy
import math
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from scipy import special
from torch import Tensor

from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.devices import CPU
from laplacebnn.core.random import normal, permutation, uniform
from laplacebnn.curvature.jacobians.blocks import Jacobian, grouped_product
from laplacebnn.curvature.matrices import Curvature, PosteriorPrecision
from laplacebnn.curvature.truncation import TruncatedGaussian
from laplacebnn.model.model import Model
from laplacebnn.priors.coordinates import Coordinates
from laplacebnn.priors.gaussian import PriorExpansion
from laplacebnn.priors.product import as_product

#: Turns derivatives [..., P] by the weights into derivatives by the coordinates of a point.
ToPoints: TypeAlias = Callable[[Tensor], Tensor]
#: The most scales of a Student-t with bounds, where each takes a factorisation.
BOUNDED_STRATA = 100
#: The precision of a coordinate of which neither the data nor a prior says anything.
NO_PRECISION = 1e-60
#: A parameter between two bounds has a standard deviation of at most so many times their distance.
WIDEST_BETWEEN_BOUNDS = 1e4
#: About the relative error of a numerical Jacobian.
ROOT_ERROR = 1e-10


def with_ridge(diagonal: Tensor, ridge: Tensor) -> Tensor:
    """Return a diagonal that is positive, so that what nothing determines has a vast variance and not an error."""
    diagonal = diagonal + ridge
    return diagonal.where(diagonal > 0, NO_PRECISION)


def _stratified(count: int) -> np.ndarray:
    """Draw one number from each of `count` equal parts of (0, 1), in rising order."""
    return (np.arange(count) + uniform(torch.ones((), dtype=torch.float64, device=CPU), count).numpy()) / count


def student_noise(gaussian: TruncatedGaussian, dof: float, count: int, strata: int) -> tuple[Tensor, Tensor]:
    """Draw Student-t z [count, size] whose `gaussian.points` are within the bounds, and the scale [count] of each.

    A Student-t is a Gaussian of random scale. The draws share at most `strata` scales.
    """
    center = gaussian.center
    if dof == math.inf:
        return gaussian.noise(count), center.new_ones(count)
    scales = center.new_tensor(np.sqrt(dof / special.chdtri(dof, _stratified(min(count, strata)))))
    order = permutation(count, CPU).to(center.device)
    if not (gaussian.low.isfinite() | gaussian.high.isfinite()).any():
        scales = scales[order % len(scales)]
        return scales[:, None] * normal(center, count, len(center)), scales
    # Each scale takes a share of the draws in proportion to the mass that the bounds leave it.
    scales = center.new_tensor(np.sqrt(dof / special.chdtri(dof, _stratified(min(strata, BOUNDED_STRATA)))))
    parts = [TruncatedGaussian(center, scale * gaussian.root, gaussian.low, gaussian.high) for scale in scales]
    noise = fixed_noise(center, 128, len(center))
    shares = special.softmax([float(part.log_mass(noise)) if part.is_truncated else 0.0 for part in parts])
    counts = np.bincount(np.searchsorted(shares.cumsum()[:-1], _stratified(count)), minlength=len(parts)).tolist()
    draws = torch.cat([scale * part.noise(size) for scale, part, size in zip(scales, parts, counts) if size])
    return draws[order], scales.repeat_interleave(order.new_tensor(counts))[order]


class DenseCurvature(Curvature):
    """A curvature that can be factorised together with named priors."""

    description = "full"
    is_full = True

    @abstractmethod
    def upper_factor(self, to_points: ToPoints, diagonal: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
        """Return a triangular U [size, size] with U'U = T' beta H T + diag(d), and d [size].

        Parameters
        ----------
        to_points : callable
            Multiplies rows [..., P] by T [P, size], the derivative of the weights by the coordinates of a point.
        diagonal : Tensor [size]
            The prior's precision of each coordinate. d is this plus a ridge.
        betas : Tensor [n_betas]
        """

    def factor_with_block(
        self, model: Model, expansion: PriorExpansion, prior_precision: Tensor, betas: Tensor
    ) -> "NamedPrecision":
        return NamedPrecision(self, model, as_product(model.weight_prior).laplace, expansion, prior_precision, betas)


class NamedPrecision(PosteriorPrecision):
    """A = U'U over points, which hold the weights with a Gaussian prior and then the named parameters' coordinates.

    The methods of `PosteriorPrecision` are for the weights, through the map's tangent T: their covariance is T A^-1 T'.
    """

    def __init__(
        self,
        curvature: DenseCurvature,
        model: Model,
        coordinates: Coordinates,
        expansion: PriorExpansion,
        prior_precision: Tensor,
        betas: Tensor,
    ) -> None:
        self._curvature = curvature
        self._model = model
        self._named = as_product(model.weight_prior)
        self._coordinates = coordinates
        self._expansion = expansion
        self._betas = betas
        self._n_gaussian = len(self._named.others)
        self._is_identity = coordinates.is_identity and not self._n_gaussian
        self.numel_per_output = 3 * model.dim

        positive = expansion.hessian.diagonal().clamp(min=0)
        named_diagonal = positive + prior_precision[self._named.indices] @ expansion.tangent.square()
        named_diagonal += (WIDEST_BETWEEN_BOUNDS * (coordinates.high - coordinates.low)) ** -2
        diagonal = torch.cat([prior_precision[self._named.others], named_diagonal])
        self.upper, self._diagonal = curvature.upper_factor(self.to_points, diagonal, betas)
        #: The part of the named priors' Hessian that is in A and not in `_diagonal`.
        self._rest = self._include(expansion.hessian - positive.diag())

    def _include(self, rest: Tensor) -> Tensor | None:
        """Add the rest of the Hessian to A, unless A would not be positive, as it need not be far from the mode."""
        if not rest.any():
            return None
        # The named coordinates come last, so only the last block of U changes.
        block = self.upper[self._n_gaussian :, self._n_gaussian :]
        identity = torch.ones_like(block[0]).diag()
        inverse = torch.linalg.solve_triangular(block, identity, upper=True)
        middle, failed = torch.linalg.cholesky_ex(identity + inverse.T @ rest @ inverse, upper=True)
        if failed:
            return None
        block.copy_(middle @ block)
        return rest

    def to_points(self, derivatives: Tensor) -> Tensor:
        """Turn derivatives [..., P] by the weights into derivatives [..., size] by the coordinates of a point."""
        if self._is_identity:
            return derivatives
        named = derivatives[..., self._named.indices] @ self._expansion.tangent
        return torch.cat([derivatives[..., self._named.others], named], -1)

    def _to_weights(self, steps: Tensor) -> Tensor:
        """Turn steps [S, size] in the points into steps [S, P] in the weights."""
        if self._is_identity:
            return steps
        result = steps.new_empty(len(steps), self._model.dim)
        result[:, self._named.others] = steps[:, : self._n_gaussian]
        result[:, self._named.indices] = steps[:, self._n_gaussian :] @ self._expansion.tangent.T
        return result

    def steps_of_points(self, steps: Tensor) -> Tensor:
        """Turn steps [S, P] in the weights into steps [S, size] in the points."""
        tangent = self._expansion.tangent
        lengths = tangent.norm(dim=0).clamp(min=1e-300)  # the parameters may differ vastly in size
        named = steps[:, self._named.indices] @ torch.linalg.pinv(tangent / lengths).T / lengths
        return torch.cat([steps[:, self._named.others], named], 1)

    def widened(self, directions: Tensor) -> "NamedPrecision":
        whitened = self.steps_of_points(directions) @ self.upper.T
        _, lengths, basis = torch.linalg.svd(whitened, full_matrices=False)
        shrinkage = 1 - (1 + lengths.square()).rsqrt()
        result = copy.copy(self)
        result.upper = torch.linalg.qr(self.upper - basis.T * shrinkage @ basis @ self.upper, mode="r").R
        for cached in ("root", "named_gaussian", "log_mass", "directions"):
            vars(result).pop(cached, None)
        return result

    @cached_property
    @torch.inference_mode(False)
    def root(self) -> Tensor:
        """U^-1, a square root of the covariance of the points."""
        return torch.linalg.solve_triangular(self.upper, torch.ones_like(self.upper[0]).diag(), upper=True)

    @cached_property
    @torch.inference_mode(False)
    def named_gaussian(self) -> TruncatedGaussian:
        """The marginal of the named parameters' coordinates, cut off at the bounds of any flat prior."""
        root = self.root[self._n_gaussian :, self._n_gaussian :]
        return TruncatedGaussian(self._expansion.point, root, self._coordinates.low, self._coordinates.high)

    @cached_property
    def log_mass(self) -> float:
        """The log of the mass that the uncut Gaussian has inside the flat priors' bounds."""
        gaussian = self.named_gaussian
        if not gaussian.is_truncated:
            return 0.0
        return float(gaussian.log_masses())

    def log_det_ratio(self) -> Tensor:
        """Return ln det A - ln det diag(alpha) - size ln(2 pi) - 2 `log_mass`, so that the evidence keeps its form.

        alpha covers only the Gaussian weights. For the `size` named coordinates, E has their priors' normalisers.
        """
        log_det = 2 * self.upper.diagonal().abs().log().sum()
        log_prior = self._model.prior_precision[self._named.others].log().sum()
        return log_det - log_prior - self._coordinates.size * math.log(math.tau) - 2 * self.log_mass

    def gamma(self) -> tuple[Tensor, Tensor]:
        # diag(A^-1 beta H) = 1 - diag(A^-1 prior), which stays exact where H is nearly singular.
        by_point = 1 - self.root.square().sum(1) * self._diagonal
        if self._rest is not None:
            root = self.named_gaussian.root
            by_point[self._n_gaussian :] -= (root @ root.T * self._rest).sum(1)
        places = torch.cat([self._named.others, self._named.indices[self._coordinates.positions]])
        by_weight = by_point.new_zeros(self._model.dim).index_copy_(0, places, by_point)
        if len(self._betas) == 1:
            return by_weight, by_point.sum().reshape(1)
        steps = self._to_weights(self.root.T)
        traces = torch.stack([(self._curvature.matvec(steps, betas) * steps).sum() for betas in self._betas.diag()])
        return by_weight, by_point.sum() * traces.abs() / traces.abs().sum()

    def solve(self, vectors: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(self.upper, self.to_points(vectors), upper=True, left=False)
        return self._to_weights(torch.linalg.solve_triangular(self.upper, half.T, upper=True).T)

    def sample(self, count: int) -> Tensor:
        return self._to_weights(normal(self.upper, count, len(self.upper)) @ self.root.T)

    def sample_weights(self, model: Model, count: int) -> Tensor:
        """Draw weights [count, P] that respect every bound, as the linear steps of `sample` need not."""
        return self.sample_with_tails(count, math.inf, 1)[0]

    def sample_with_tails(self, count: int, dof: float, strata: int) -> tuple[Tensor, Tensor]:
        """Draw such weights from a Student-t. Return too each draw's noise level [count], as a share of the fit's."""
        gaussian = self.named_gaussian
        named_noise, scales = student_noise(gaussian, dof, count, strata)
        noise = torch.cat([scales[:, None] * normal(self.upper, count, self._n_gaussian), named_noise], 1)
        weights = self._model.weights.double().repeat(count, 1)
        weights[:, self._named.others] += noise @ self.root[: self._n_gaussian].T
        weights[:, self._named.indices] = self._coordinates.constrain(gaussian.points(named_noise))[0]
        return weights, scales

    @property
    def is_unknown(self) -> Tensor:
        """Whether nothing at all limits each named coordinate."""
        return self._diagonal[self._n_gaussian :] == NO_PRECISION

    @property
    def feels_ranges(self) -> bool:
        """Whether a bound is within reach, or a prior's range bends its parameter's coordinate."""
        return self.named_gaussian.is_truncated or not self._coordinates.is_identity

    def log_prob(self, model: Model, matvec: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
        """Return the log density [S] at weights [S, P] of the distribution that `sample_weights` draws from."""
        points, inside = self._coordinates.unconstrain(weights[:, self._named.indices])
        offsets = torch.cat([(weights - self._model.weights)[:, self._named.others], points - self._expansion.point], 1)
        log_det = (self.upper.diagonal().square() / math.tau).log().sum()
        log_q = (log_det - (offsets @ self.upper.T).square().sum(1)) / 2
        return (log_q - self.log_mass - self._coordinates.constrain(points)[1]).where(inside, -torch.inf)

    def variances(self) -> Tensor:
        return self._to_weights(self.root.T).square().sum(0)

    def covariance_root(self) -> Tensor:
        return self._to_weights(self.root.T).T

    def output_covariance(self, jacobian: Jacobian, block_size: int) -> Tensor:
        rows = self.to_points(jacobian.matrix()[..., jacobian.order.argsort()].flatten(0, 1))
        whitened = torch.linalg.solve_triangular(self.upper, rows, upper=True, left=False)
        whitened = whitened.reshape(jacobian.rows, jacobian.count, -1)
        return grouped_product(whitened, whitened, block_size)
