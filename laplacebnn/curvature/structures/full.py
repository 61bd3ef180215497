"""The full structure: the whole P x P curvature, in float64."""

from functools import cached_property

import torch
from torch import Tensor

from laplacebnn.core.memory import check_memory
from laplacebnn.core.random import normal
from laplacebnn.core.saving.serialize import State
from laplacebnn.curvature.jacobians.blocks import Jacobian, grouped_product, split_by_beta, symmetric_product
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.matrices import Curvature, PosteriorPrecision
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.products import exact_hessian
from laplacebnn.curvature.structures.base import WORKING_COPIES, Structure, cholesky_of_identity_plus
from laplacebnn.curvature.structures.dual import DualCurvature, compute_dual, dual_bytes, dual_size
from laplacebnn.curvature.structures.named import DenseCurvature, ToPoints, with_ridge
from laplacebnn.curvature.structures.square_root import (
    SquareRootCurvature,
    compute_square_root,
    positive_root,
    triangular,
)
from laplacebnn.curvature.types import CurvatureType
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model


class Full(Structure):
    """Keep all of H: as a matrix, or in the dual form where there are fewer targets than weights."""

    name = "full"
    is_full = True

    def check_options(self, curvature_type: CurvatureType, n_betas: int) -> None:
        """Accept every option."""

    def check_model(self, model: Model) -> None:
        """Accept every model."""

    def check(self, operator: CurvatureOperator) -> None:
        size = operator.problem.network.size
        if _dual_is_smaller(operator):
            needed = dual_bytes(operator)
        else:
            needed = 8 * (WORKING_COPIES + 2 * operator.n_betas - 2) * size**2
        what = f"The full Hessian of {size:,} weights ({size:,} x {size:,})"
        remedy = 'Use structure="auto", "kron" or "diag" with curvature="ggn", or restrict the model to fewer weights.'
        check_memory(needed, operator.problem.network.device, what, remedy)
        if not operator.curvature_type.is_exact:
            operator.check_jacobian_size()

    def compute(self, operator: CurvatureOperator, model: Model) -> tuple[LossStatistics, Curvature]:
        if operator.curvature_type.is_exact:
            statistics = operator.problem.statistics(model.likelihood, model.weights)
            order = operator.jacobians.order
            hessians = exact_hessian(operator.problem, model)
            if _keeps_square_root(operator):
                return statistics, SquareRootCurvature(operator.jacobians, positive_root(hessians))
            return statistics, FullCurvature(operator.jacobians, hessians[:, order][:, :, order], indefinite=True)
        if _keeps_square_root(operator):
            return compute_square_root(operator, model)
        if _dual_is_smaller(operator):
            return compute_dual(operator, model)
        statistics, matrices = operator.sum(
            model, lambda jacobian: [_outer_products(jacobian, operator.n_betas)], operator.n_directions * model.dim
        )
        return statistics, FullCurvature(operator.jacobians, matrices)

    def restore(self, state: State, jacobians: JacobianProvider) -> Curvature:
        if state["form"] == DualCurvature.form:
            return DualCurvature.from_state(state, jacobians)
        if state["form"] == SquareRootCurvature.form:
            return SquareRootCurvature(jacobians, state["roots"])
        return FullCurvature(jacobians, state["matrices"], state["indefinite"])


def _keeps_square_root(operator: CurvatureOperator) -> bool:
    if operator.previous is None:
        return operator.problem.model.defaults.square_root
    return isinstance(operator.previous, SquareRootCurvature)


def _dual_is_smaller(operator: CurvatureOperator) -> bool:
    if operator.expected_rows is None or operator.curvature_type.is_exact:
        return False
    # The dual form needs each weight's prior variance, which a flat prior lacks.
    if isinstance(operator.previous, FullCurvature) or not operator.problem.model.weight_prior.is_diagonal:
        return False
    return dual_size(operator) < operator.problem.network.size


def _outer_products(jacobian: Jacobian, n_betas: int) -> Tensor:
    """Return J'J [n_betas, P, P], with the weights in the order of the Jacobian's blocks."""
    if n_betas == 1:
        return jacobian.gram()[None]
    return torch.stack([symmetric_product(rows.flatten(0, 1)) for rows in split_by_beta(jacobian.matrix(), n_betas)])


class FullCurvature(DenseCurvature):
    """H as matrices [n_betas, P, P], with the weights in the order of the Jacobians' blocks.

    An exact Hessian may be `indefinite`. Its negative eigenvalues are then taken as zero.
    """

    def __init__(self, jacobians: JacobianProvider, matrices: Tensor, indefinite: bool = False) -> None:
        self.jacobians = jacobians
        self.matrices = matrices
        self.indefinite = indefinite
        self._order = jacobians.order
        # The ratios of the betas at which the matrices were last clipped, and the result.
        self._clipping: tuple[Tensor, Tensor] | None = None

    def _clipped_matrices(self, betas: Tensor) -> Tensor:
        """Return the matrices, projected on the eigenvectors of beta H that have positive eigenvalues."""
        if not self.indefinite:
            return self.matrices
        ratios = betas / betas.sum()
        if self._clipping is None or not torch.equal(self._clipping[0], ratios):
            eigenvalues, eigenvectors = torch.linalg.eigh(torch.tensordot(ratios, self.matrices, 1))
            kept = eigenvectors[:, eigenvalues > 0]
            self._clipping = (ratios, kept @ (kept.T @ self.matrices @ kept) @ kept.T)
        return self._clipping[1]

    def clipped(self, betas: Tensor) -> Curvature:
        return FullCurvature(self.jacobians, self._clipped_matrices(betas))

    def factor(self, prior_precision: Tensor, betas: Tensor) -> PosteriorPrecision:
        return FullPrecision(self._clipped_matrices(betas), self._order, prior_precision, betas)

    def upper_factor(self, to_points: ToPoints, diagonal: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
        own_order = self._order.argsort()
        matrix = torch.tensordot(betas, self._clipped_matrices(betas), 1)[own_order][:, own_order]
        matrix = to_points(to_points(matrix).T)
        diagonal = with_ridge(diagonal, 1e-14 * matrix.diagonal())  # about the rounding of J'J
        upper, failed = torch.linalg.cholesky_ex(matrix + diagonal.diag(), upper=True)
        if failed:
            upper = triangular(torch.cat([positive_root(matrix), diagonal.sqrt().diag()]))
        return upper, diagonal

    @cached_property
    def _unscaled_eigenvalues(self) -> Tensor:
        return torch.linalg.eigvalsh(self.matrices[0])

    def unclipped_eigenvalues(self, betas: Tensor) -> Tensor:
        if len(betas) == 1:
            return betas * self._unscaled_eigenvalues
        return torch.linalg.eigvalsh(torch.tensordot(betas, self.matrices, 1))

    def eigenvalues(self, betas: Tensor) -> Tensor:
        return self.unclipped_eigenvalues(betas).clamp(min=0)

    def matvec(self, vectors: Tensor, betas: Tensor) -> Tensor:
        product = torch.tensordot(betas, vectors[:, self._order] @ self._clipped_matrices(betas), 1)
        return torch.empty_like(product).index_copy_(1, self._order, product)

    def __add__(self, other: "FullCurvature | DualCurvature") -> Curvature:
        if isinstance(other, DualCurvature):
            other = FullCurvature(self.jacobians, _outer_products(other.jacobian, len(self.matrices)))
        return FullCurvature(self.jacobians, self.matrices + other.matrices, self.indefinite or other.indefinite)

    def to_state(self) -> State:
        return {"form": "full", "matrices": self.matrices, "indefinite": self.indefinite}


class FullPrecision(PosteriorPrecision):
    """A = D^1/2 L L' D^1/2, where D = diag(alpha) and L L' = I + D^-1/2 beta H D^-1/2.

    Scaling by the prior first means that alphas far apart cost no accuracy.
    """

    def __init__(self, matrices: Tensor, order: Tensor, prior_precision: Tensor, betas: Tensor) -> None:
        self._matrices = matrices
        self._betas = betas
        self._order = order
        self._inverse_order = order.argsort()
        self._prior_std = prior_precision[order].rsqrt()
        self.numel_per_output = 3 * len(order)
        whitened = self._whitened(0)
        for index in range(1, len(betas)):
            whitened += self._whitened(index)
        self._lower = cholesky_of_identity_plus(whitened)

    def _whitened(self, index: int) -> Tensor:
        """Return D^-1/2 beta H D^-1/2 for one beta's term of H."""
        return (self._matrices[index] * (self._betas[index] * self._prior_std)).mul_(self._prior_std[:, None])

    def _unwhiten(self, columns: Tensor) -> Tensor:
        """Return D^-1/2 L'^-1 times `columns` [P, S], as rows [S, P] in the weights' own order."""
        solved = torch.linalg.solve_triangular(self._lower.T, columns, upper=True)
        return (solved.T * self._prior_std).index_select(1, self._inverse_order)

    def log_det_ratio(self) -> Tensor:
        return 2 * self._lower.diagonal().log().sum()

    def gamma(self) -> tuple[Tensor, Tensor]:
        inverse = torch.cholesky_inverse(self._lower).T
        diagonals = torch.stack([self._whitened(index).mul_(inverse).sum(1) for index in range(len(self._betas))])
        return diagonals.sum(0)[self._inverse_order], diagonals.sum(1)

    def solve(self, vectors: Tensor) -> Tensor:
        scaled = vectors.index_select(1, self._order).mul_(self._prior_std)
        return self._unwhiten(torch.linalg.solve_triangular(self._lower, scaled.T, upper=False))

    def sample(self, count: int) -> Tensor:
        return self._unwhiten(normal(self._prior_std, count, len(self._prior_std)).T)

    def covariance_root(self) -> Tensor:
        return self._unwhiten(torch.ones_like(self._prior_std).diag()).T

    def variances(self) -> Tensor:
        return (torch.cholesky_inverse(self._lower).diagonal() * self._prior_std.square())[self._inverse_order]

    def output_covariance(self, jacobian: Jacobian, block_size: int) -> Tensor:
        scaled = jacobian.matrix().flatten(0, 1) * self._prior_std
        whitened = torch.linalg.solve_triangular(self._lower.T, scaled, upper=True, left=False)
        whitened = whitened.reshape(jacobian.rows, jacobian.count, -1)
        return grouped_product(whitened, whitened, block_size)
