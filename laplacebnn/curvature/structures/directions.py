"""A posterior whose covariance is Z'Z, for a few directions Z [S, P] in weight space."""

import math

from torch import Tensor

from laplacebnn.core.random import normal
from laplacebnn.curvature.jacobians.blocks import Jacobian, grouped_product
from laplacebnn.curvature.matrices import PosteriorPrecision


class DirectionsPrecision(PosteriorPrecision):
    """A^-1 as Z'Z, with the diagonal [P] of A^-1 beta H and, if it is known, `log_det_ratio`."""

    def __init__(self, directions: Tensor, gamma: Tensor, log_det_ratio: Tensor | None = None) -> None:
        self.directions = directions
        self._gamma = gamma
        self._log_det_ratio = gamma.new_tensor(math.nan) if log_det_ratio is None else log_det_ratio
        self.n_directions = len(directions)
        self.numel_per_output = 2 * len(directions)

    def log_det_ratio(self) -> Tensor:
        return self._log_det_ratio

    def gamma(self) -> tuple[Tensor, Tensor]:
        return self._gamma, self._gamma.sum().reshape(1)

    def solve(self, vectors: Tensor) -> Tensor:
        return vectors @ self.directions.T @ self.directions

    def sample(self, count: int) -> Tensor:
        return normal(self.directions, count, len(self.directions)) @ self.directions

    def variances(self) -> Tensor:
        return self.directions.square().sum(0)

    def output_covariance(self, jacobian: Jacobian, block_size: int) -> Tensor:
        tangents = jacobian.jvp(self.directions.to(jacobian.dtype)).permute(1, 2, 0)
        return grouped_product(tangents, tangents, block_size)
