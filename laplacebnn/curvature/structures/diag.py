"""The diagonal structure (PRML section 5.4.1)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from laplacebnn.core.saving.serialize import State
from laplacebnn.curvature.jacobians.blocks import Jacobian
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.matrices import Curvature
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.structures.base import Structure
from laplacebnn.curvature.structures.block_diagonal import BlockDiagonal, CurvatureBlock, Eigenbasis
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model


class Diagonal(Structure):
    """Keep the diagonal of H."""

    name = "diag"

    def compute(self, operator: CurvatureOperator, model: Model) -> tuple[LossStatistics, Curvature]:
        def term(jacobian: Jacobian) -> list[Tensor]:
            return [block.gram_diagonal(operator.n_betas) for block in jacobian.blocks]

        # A block with gradients is multiplied out a few rows at a time. Only an image head, which has none, is not.
        numel = operator.jacobian_numel
        workspace = 0 if numel.per_direction else numel.diagonal_workspace
        statistics, *diagonals = operator.sum(model, term, operator.n_directions * workspace)
        blocks = [DiagonalBlock(*pair) for pair in zip(operator.jacobians.indices, diagonals)]
        return statistics, BlockDiagonal(operator.jacobians, blocks, "diagonal")

    def restore(self, state: State, jacobians: JacobianProvider) -> Curvature:
        pairs = zip(jacobians.indices, state["blocks"], strict=True)
        blocks = [DiagonalBlock(indices, *tensors) for indices, tensors in pairs]
        return BlockDiagonal(jacobians, blocks, state["description"])


@dataclass(frozen=True, eq=False)
class DiagonalBlock(CurvatureBlock):
    """The `diagonal` [n_betas, O, I] of one block of H."""

    indices: Tensor
    diagonal: Tensor

    def tensors(self) -> list[Tensor]:
        return [self.diagonal]

    def eigenvalues(self, betas: Tensor) -> Tensor:
        return torch.tensordot(betas, self.diagonal.double(), 1)

    def eigenbasis(self, prior_precision: Tensor, betas: Tensor) -> Eigenbasis:
        prior_variance = 1 / prior_precision[self.indices]
        return Eigenbasis(self.indices, self.eigenvalues(betas) * prior_variance, prior_variance)

    def gamma(self, basis: Eigenbasis, prior_precision: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
        terms = betas[:, None, None] * self.diagonal * basis.variances
        return terms.sum(0), terms.sum((1, 2))

    def matvec(self, matrices: Tensor, betas: Tensor) -> Tensor:
        return matrices * self.eigenvalues(betas)
