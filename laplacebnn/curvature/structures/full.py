"""The whole P x P curvature, in float64."""

from functools import cached_property

import torch
from torch import Tensor

from laplacebnn.curvature.jacobians.blocks import Jacobian, grouped_product, split_by_beta, symmetric_product
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.structures.base import Curvature, PosteriorPrecision


def cholesky_of_identity_plus(matrix: Tensor) -> Tensor:
    """The lower factor of I + matrix, for a matrix that is positive semidefinite but for rounding."""
    shifted = matrix.clone()
    shifted.diagonal().add_(1)
    lower, failed = torch.linalg.cholesky_ex(shifted)
    if not failed:
        return lower
    # Eigenvalues span more than 1e16, so rounding has pushed the smallest below -1.
    values, vectors = torch.linalg.eigh(matrix)
    upper = torch.linalg.qr((vectors * (1 + values.clamp(min=0)).sqrt()).T, mode="r").R
    return upper.T * upper.diagonal().sign()


def outer_products(jacobian: Jacobian, parts: int) -> Tensor:
    """J'J [parts, P, P], in the blocks' order."""
    products = [symmetric_product(rows.flatten(0, 1)) for rows in split_by_beta(jacobian.matrix(), parts)]
    return products[0][None] if parts == 1 else torch.stack(products)


class Full(Curvature):
    """Matrices [parts, P, P] over the weights in `order`.

    An exact Hessian may be `indefinite`. Its negative eigenvalues are then taken as zero.
    """

    description, complete = "full", True

    def __init__(self, jacobians: JacobianProvider, matrices: Tensor, order: Tensor, indefinite: bool = False) -> None:
        self.jacobians, self.matrices, self.order, self.indefinite = jacobians, matrices, order, indefinite
        self._clipped: tuple[Tensor, Tensor] | None = None

    def _parts(self, scale: Tensor) -> Tensor:
        if not self.indefinite:
            return self.matrices
        mix = scale / scale.sum()
        if self._clipped is None or not torch.equal(self._clipped[0], mix):
            values, vectors = torch.linalg.eigh(torch.tensordot(mix, self.matrices, 1))
            kept = vectors[:, values > 0]
            self._clipped = mix, kept @ (kept.T @ self.matrices @ kept) @ kept.T
        return self._clipped[1]

    def factor(self, precision: Tensor, scale: Tensor) -> PosteriorPrecision:
        return FullFactor(self._parts(scale), self.order, precision, scale)

    @cached_property
    def _eigenvalues(self) -> Tensor:
        return torch.linalg.eigvalsh(self.matrices[0])

    def signed_spectrum(self, scale: Tensor) -> Tensor:
        if len(scale) == 1:
            return scale * self._eigenvalues
        return torch.linalg.eigvalsh(torch.tensordot(scale, self.matrices, 1))

    def spectrum(self, scale: Tensor) -> Tensor:
        return self.signed_spectrum(scale).clamp(min=0)

    def matvec(self, vectors: Tensor, scale: Tensor) -> Tensor:
        product = torch.tensordot(scale, vectors[:, self.order] @ self._parts(scale), 1)
        return torch.empty_like(product).index_copy_(1, self.order, product)

    def positive(self, scale: Tensor) -> Curvature:
        return Full(self.jacobians, self._parts(scale), self.order)

    def plus(self, other: Curvature) -> Curvature:
        if not isinstance(other, Full):
            return other.plus(self)
        indefinite = self.indefinite or other.indefinite
        return Full(self.jacobians, self.matrices + other.matrices, self.order, indefinite)


class FullFactor(PosteriorPrecision):
    """A = D^1/2 L L' D^1/2 with D the prior precision, so that alphas far apart cost no accuracy."""

    def __init__(self, matrices: Tensor, order: Tensor, precision: Tensor, scale: Tensor) -> None:
        self._matrices, self._order, self._scale = matrices, order, scale
        self._restore = order.argsort()
        self._width = precision[order].rsqrt()
        self._lower = cholesky_of_identity_plus(sum(map(self._whitened, range(1, len(scale))), self._whitened(0)))

    def _whitened(self, part: int) -> Tensor:
        return (self._matrices[part] * (self._scale[part] * self._width)).mul_(self._width[:, None])

    def log_det_ratio(self) -> Tensor:
        return 2 * self._lower.diagonal().log().sum()

    def gamma(self) -> tuple[Tensor, Tensor]:
        inverse = torch.cholesky_inverse(self._lower).T
        by_weight = torch.stack([self._whitened(part).mul_(inverse).sum(1) for part in range(len(self._scale))])
        return by_weight.sum(0)[self._restore], by_weight.sum(1)

    def _unwhiten(self, indices: Tensor) -> Tensor:
        solved = torch.linalg.solve_triangular(self._lower.T, indices, upper=True)
        return (solved.T * self._width)[:, self._restore]

    def solve(self, vectors: Tensor) -> Tensor:
        scaled = vectors[:, self._order] * self._width
        return self._unwhiten(torch.linalg.solve_triangular(self._lower, scaled.T, upper=False))

    def sample(self, count: int) -> Tensor:
        return self._unwhiten(self._width.new_empty(count, len(self._width)).normal_().T)

    def variances(self) -> Tensor:
        return (torch.cholesky_inverse(self._lower).diagonal() * self._width.square())[self._restore]

    def output_covariance(self, jacobian: Jacobian, group: int) -> Tensor:
        scaled = jacobian.matrix().flatten(0, 1) * self._width
        whitened = torch.linalg.solve_triangular(self._lower, scaled.T, upper=False).T
        whitened = whitened.reshape(jacobian.rows, jacobian.count, -1)
        return grouped_product(whitened, whitened, group)

    def direction_floats(self) -> int:
        return 3 * len(self._width)
