"""The low-rank structure: the largest eigenpairs of H, found from its products with vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, check_count, warn
from laplacebnn.core.memory import check_memory
from laplacebnn.core.saving.serialize import State, loadable_option
from laplacebnn.curvature.jacobians.blocks import Block, DenseBlock, Jacobian
from laplacebnn.curvature.jacobians.joining import concatenate_jacobians
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.matrices import Curvature
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.structures.base import Structure
from laplacebnn.curvature.structures.dual import DualCurvature
from laplacebnn.curvature.types import CurvatureType
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model


@loadable_option
@dataclass(frozen=True)
class LowRank(Structure):
    """Keep the `rank` largest eigenpairs of H. Every other direction keeps the prior's variance.

    A = diag(alpha) + beta V' diag(lambda) V, for the eigenvectors V [rank, P] and their eigenvalues lambda. Lanczos's
    method finds them from products with H, in several passes over the data.

    Parameters
    ----------
    rank : int
        The eigenpairs to keep. The fit warns if the smallest of them is still above alpha.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = (2 * x).sin() + 0.1 * (40 * x).cos()
    >>> model = lb.Model(lb.mlp(1, 3, 1, seed=0))
    >>> post = lb.fit(model, (x, y), lb.Laplace(structure=lb.LowRank(6), optimizer=None, tune=None))
    >>> post.predictive(x).std.shape
    torch.Size([20, 1])
    """

    rank: int
    name = "low_rank"
    takes_many_passes = True

    def __post_init__(self) -> None:
        check_count("rank", self.rank)

    @property
    def block_size(self) -> int:
        """The number of vectors that one pass over the data multiplies."""
        return min(self.rank + 4, 32)

    @property
    def basis_size(self) -> int:
        """The most vectors that the Lanczos iteration holds."""
        return 2 * self.rank + 3 * self.block_size

    def check_options(self, curvature_type: CurvatureType, n_betas: int) -> None:
        if curvature_type.is_random:
            raise ValueError(
                'LowRank needs the same curvature on every pass, and not a sampled one. Use curvature="ggn".'
            )
        self.refuse_several_betas(n_betas)

    def check(self, operator: CurvatureOperator) -> None:
        network = operator.problem.network
        needed = 32 * network.size * min(network.size, self.basis_size)
        what = f"A search for {self.rank:,} eigenvectors of {network.size:,} weights"
        check_memory(needed, network.device, what, 'Lower the rank, or use "kron".')

    def compute(self, operator: CurvatureOperator, model: Model) -> tuple[LossStatistics, Curvature]:
        statistics = operator.problem.statistics(model.likelihood, model.weights)
        statistics.check_finite()
        with operator.matvec(model, self.block_size) as matvec:
            rows = self._lanczos(matvec, model.weights)
        return statistics, LowRankCurvature.of_rows(operator.jacobians, rows)

    def restore(self, state: State, jacobians: JacobianProvider) -> Curvature:
        return LowRankCurvature.from_state(state, jacobians)

    def _lanczos(self, matvec: Callable[[Tensor], Tensor], weights: Tensor) -> Tensor:
        """Return R [rank, P], where R'R is the best approximation to H of that rank.

        This is block Lanczos with thick restarts. scipy's Lanczos takes a pass over the data for each vector, and
        misses the copies of a repeated eigenvalue.
        """
        size = len(weights)
        rank = min(self.rank, size)
        eps = torch.finfo(weights.dtype).eps
        generator = torch.Generator().manual_seed(0)
        # An orthonormal basis, its products with H, and the vectors that are to extend it.
        basis = products = candidates = weights.new_empty(0, size, dtype=torch.float64)
        for _ in range(50 * self.basis_size // self.block_size):  # about 50 restarts
            room = min(self.block_size, size - len(basis))
            candidates = candidates[:room]
            if len(basis) < rank or not len(candidates):
                random = torch.randn(room - len(candidates), size, generator=generator, device="cpu")
                candidates = torch.cat([candidates, random.to(basis)])
            added = _orthonormalise(candidates, basis)
            basis = torch.cat([basis, added])
            products = torch.cat([products, matvec(added)])

            # The Ritz pairs, largest first. The residuals of those that have not converged extend the basis.
            values, coefficients = torch.linalg.eigh(basis @ products.T)
            values = values.flip(0)
            coefficients = coefficients.T.flip(0)
            vectors = coefficients[:rank] @ basis
            residuals = coefficients[:rank] @ products - values[:rank, None] * vectors
            tolerance = eps**0.35 * values[:rank].abs() + 20 * eps * values.abs().max()
            candidates = residuals[residuals.norm(dim=1) > tolerance]
            if len(basis) == size or (len(basis) >= rank and not len(candidates)):
                break
            if len(basis) + self.block_size > self.basis_size:
                kept = coefficients[: rank + self.block_size]
                basis = kept @ basis
                products = kept @ products
        else:
            warn('The eigenvectors of LowRank did not converge. Try another rank, or "kron".', ConvergenceWarning)
        return vectors * values[:rank, None].clamp(min=0).sqrt()


def _orthonormalise(vectors: Tensor, basis: Tensor) -> Tensor:
    """Return orthonormal rows that span the part of `vectors` outside `basis`."""
    for _ in range(3):  # a vector that the basis nearly spans leaves only rounding, which must be projected again
        vectors = torch.linalg.qr((vectors - vectors @ basis.T @ basis).T).Q.T
    return vectors


class LowRankCurvature(DualCurvature):
    """H = R'R, in the dual form with R [rank, P] in the place of the Jacobian."""

    is_full = False
    form = "low_rank"
    is_rotated = True

    def __init__(self, jacobians: JacobianProvider, jacobian: Jacobian) -> None:
        super().__init__(jacobians, jacobian)
        self.description = f"rank {self.size}"

    @classmethod
    def of_rows(cls, jacobians: JacobianProvider, rows: Tensor) -> Self:
        blocks: list[Block] = [DenseBlock(indices, rows[:, None, indices]) for indices in jacobians.indices]
        return cls(jacobians, Jacobian(blocks, len(rows), 1))

    def __add__(self, other: "LowRankCurvature") -> Curvature:
        """Return the sum, cut back to this rank."""
        both = DualCurvature(self.jacobians, concatenate_jacobians([self.jacobian, other.jacobian]))
        largest = torch.linalg.eigh(both.gram).eigenvectors.T[-self.size :]
        return self.of_rows(self.jacobians, both.jacobian.vjp(largest[..., None]))

    def warnings(self, model: Model, betas: Tensor) -> list[str]:
        if self.size >= model.dim:
            return []
        smallest = float(self.eigenvalues(betas).min())
        alpha = float(model.alpha.min())
        if smallest <= alpha:
            return []
        return [
            f"The smallest eigenvalue that LowRank kept is {smallest:.3g}, above alpha = {alpha:.3g}, so it may have "
            'dropped directions that the data determine. That widens the error bars. Raise the rank, or use "kron".'
        ]
