"""The Nyström approximation of the tangent kernel, which is ELLA (Deng, Zhou and Zhu 2022)."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import batch_rows, check_memory
from laplacebnn.core.random import seeded
from laplacebnn.core.saving.serialize import State, loadable_option
from laplacebnn.curvature.jacobians.blocks import Jacobian
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.matrices import Curvature, PosteriorPrecision
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.structures.base import Structure, cholesky_of_identity_plus
from laplacebnn.curvature.structures.directions import DirectionsPrecision
from laplacebnn.curvature.types import CurvatureType, mixed_at_random
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model

#: The subspace iteration carries this many spare vectors (Halko et al. 2011).
SPARE_VECTORS = 8


@loadable_option
@dataclass(frozen=True)
class Nystrom(Structure):
    """Keep the posterior only along the `rank` directions in which the weights move the training outputs most.

    For orthonormal directions V [rank, P], the covariance is V'(V A V')^-1 V. The prior's variance in every other
    direction is dropped, so the error bars are too narrow, whereas `LowRank` errs wide. Tune it on validation rows.

    Parameters
    ----------
    rank : int
        The directions to keep.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = (2 * x).sin() + 0.1 * (40 * x).cos()
    >>> model = lb.Model(lb.mlp(1, 3, 1, seed=0))
    >>> post = lb.fit(model, (x, y), lb.Laplace(structure=lb.Nystrom(4), optimizer=None, tune=None))
    >>> int(torch.linalg.matrix_rank(post.covariance()))
    4
    """

    rank: int = 20
    name = "nystrom"
    takes_many_passes = True
    guides_a_search = False

    def __post_init__(self) -> None:
        check_count("rank", self.rank)

    def check_options(self, curvature_type: CurvatureType, n_betas: int) -> None:
        super().check_options(curvature_type, n_betas)
        self.refuse_several_betas(n_betas)

    def check(self, operator: CurvatureOperator) -> None:
        network = operator.problem.network
        self.refuse_update(operator)
        needed = 40 * network.size * min(network.size, self.rank + SPARE_VECTORS)
        what = f"{self.rank:,} directions among {network.size:,} weights"
        check_memory(needed, network.device, what, 'Lower the rank, or use structure="auto".')

    def compute(self, operator: CurvatureOperator, model: Model) -> tuple[LossStatistics, Curvature]:
        basis = self._basis(operator, model)
        if operator.prefers_jacobians(len(basis)):

            def term(jacobian: Jacobian) -> list[Tensor]:
                projected = jacobian.jvp(basis.to(jacobian.dtype)).flatten(1).double()
                return [projected @ projected.T]

            statistics, hessian = operator.sum(model, term, len(basis) * operator.jvp_numel)
        else:
            statistics = operator.problem.statistics(model.likelihood, model.weights)
            with operator.matvec(model, len(basis)) as matvec:
                hessian = matvec(basis) @ basis.T
        return statistics, NystromCurvature(operator.jacobians, basis, (hessian + hessian.T) / 2)

    def _basis(self, operator: CurvatureOperator, model: Model) -> Tensor:
        """Return orthonormal rows [rank, P] that span the top eigenvectors of J'J on a sample of rows and outputs."""
        problem = operator.problem
        pairs = max(2000, 4 * self.rank)  # of a row and an output, which make the kernel
        batches = problem.sample(pairs)
        per_row = max(1, pairs // max(1, sum(len(batch.y) for batch in batches)))
        n_outputs = problem.example_output[0].numel()
        per_row = n_outputs if per_row >= n_outputs else min(per_row, 16)  # a few rows must not give all the pairs
        width = min(model.dim, self.rank + SPARE_VECTORS)
        numel = operator.jacobian_numel
        jacobian_numel = numel.inputs + per_row * (numel.per_direction + n_outputs)
        products_numel = width * operator.jvp_numel // operator.n_directions
        step = batch_rows(problem.row_numel + jacobian_numel + products_numel, model.device)
        parts = [part for batch in batches for part in problem.split(batch, step)]

        def directions(batch: Batch, output: Tensor) -> HessianSqrt:
            # Outputs whose targets are missing or ignored take no part.
            counted = getattr(model.likelihood, "counted", torch.ones_like)(batch.y.values)
            scales = model.likelihood.by_output((batch.y.entry_weights * counted).sqrt(), output).to(output)
            return mixed_at_random(DiagonalSqrt(scales.expand(output.shape)), per_row, output)

        def kernel_times(vectors: Tensor) -> Tensor:
            total = torch.zeros_like(vectors)
            with seeded(0, model.device):
                for part in parts:
                    _, jacobian = operator.jacobians(model.weights, part.x, partial(directions, part))
                    total += jacobian.vjp(jacobian.jvp(vectors.to(jacobian.dtype)))
            return total

        basis = fixed_noise(model.prior_precision, width, model.dim)
        for _ in range(2):  # passes of the subspace iteration
            basis = torch.linalg.svd(kernel_times(basis).T, full_matrices=False).U.T
        return basis[: self.rank].contiguous()

    def restore(self, state: State, jacobians: JacobianProvider) -> Curvature:
        return NystromCurvature(jacobians, state["basis"], state["hessian"])


class NystromCurvature(Curvature):
    """H within the span of the orthonormal rows V of `basis` [K, P], as `hessian` = V H V'."""

    form = "nystrom"

    def __init__(self, jacobians: JacobianProvider, basis: Tensor, hessian: Tensor) -> None:
        self.jacobians = jacobians
        self.basis = basis
        self.hessian = hessian
        self.description = f"Nyström, rank {len(basis)}"
        if len(basis) < basis.shape[1]:
            self.description += " (no variance outside those directions, so it errs narrow)"
            self.lacks = ("log_prob",)

    def factor(self, prior_precision: Tensor, betas: Tensor) -> PosteriorPrecision:
        prior = torch.linalg.cholesky(self.basis * prior_precision @ self.basis.T)
        whitening = torch.linalg.solve_triangular(prior, torch.ones_like(prior[0]).diag(), upper=False)
        lower = cholesky_of_identity_plus(betas * whitening @ self.hessian @ whitening.T)
        root = torch.linalg.solve_triangular(lower, whitening, upper=False)
        directions = root @ self.basis
        gamma = (directions * (betas * root @ self.hessian @ self.basis)).sum(0)
        return DirectionsPrecision(directions, gamma, 2 * lower.diagonal().log().sum())

    def eigenvalues(self, betas: Tensor) -> Tensor:
        return betas * torch.linalg.eigvalsh(self.hessian).clamp(min=0)

    def matvec(self, vectors: Tensor, betas: Tensor) -> Tensor:
        return betas * vectors @ self.basis.T @ self.hessian @ self.basis

    def to_state(self) -> State:
        return {"form": self.form, "basis": self.basis, "hessian": self.hessian}
