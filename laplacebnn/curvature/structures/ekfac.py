"""Kronecker factors with corrected eigenvalues (George et al. 2018)."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from laplacebnn.curvature.jacobians.blocks import Block, DenseBlock, Jacobian, LayerBlock
from laplacebnn.curvature.matrices import Curvature
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.structures.block_diagonal import BlockDiagonal, DiagonalBlock, Eigenbasis
from laplacebnn.curvature.structures.kron import Kronecker
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model


@dataclass(frozen=True, eq=False)
class RotatedBlock(DiagonalBlock):
    """One layer's block of H, which is `diagonal` [n_betas, O, I] in the basis of `left` [O, O] and `right` [I, I]."""

    left: Tensor
    right: Tensor

    def eigenbasis(self, prior_precision: Tensor, betas: Tensor) -> Eigenbasis:
        prior_variance = 1 / prior_precision[self.indices[0, 0]]
        return Eigenbasis(self.indices, self.eigenvalues(betas) * prior_variance, prior_variance, self.left, self.right)

    def gamma(self, basis: Eigenbasis, prior_precision: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
        by_beta = super().gamma(basis, prior_precision, betas)[1]
        return (by_beta.sum() / self.indices.numel()).expand(self.indices.shape), by_beta

    def matvec(self, matrices: Tensor, betas: Tensor) -> Tensor:
        basis = Eigenbasis(self.indices, self.eigenvalues(betas), 1.0, self.left, self.right)
        return basis.expand(basis.project(matrices) * basis.ratio)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.indices, self.diagonal + other.diagonal, self.left, self.right)


class EigenvalueCorrected(Kronecker):
    """Keep the Kronecker factors' eigenvectors, and measure the diagonal of H in that basis in a second pass."""

    name = "ekfac"
    factored_block = RotatedBlock
    takes_many_passes = True

    def check(self, operator: CurvatureOperator) -> None:
        super().check(operator)
        index = operator.problem.model.weight_prior.grouping.index
        for layer in operator.jacobians.layers:
            if layer.has_kronecker_factors and any(len(index[own[0]].unique()) > 1 for own in layer.indices):
                raise ValueError(
                    f'"ekfac" needs one alpha for all of a layer, but {layer.name!r} has several. '
                    'Use groups="all" or "layer", or structure="kron".'
                )

    def compute(self, operator: CurvatureOperator, model: Model) -> tuple[LossStatistics, Curvature]:
        # An update keeps the earlier rows' eigenvectors, so that the diagonals add.
        factors = operator.previous or Kronecker().compute(operator, model)[1]
        assert isinstance(factors, BlockDiagonal)
        bases = [block.eigenbasis(model.prior_precision, model.betas) for block in factors.blocks]

        def term(jacobian: Jacobian) -> list[Tensor]:
            return [
                _rotated(block, basis).gram_diagonal(operator.n_betas) for block, basis in zip(jacobian.blocks, bases)
            ]

        numel = operator.jacobian_numel
        per_direction = numel.per_direction or operator.n_outputs * numel.positions
        statistics, *diagonals = operator.sum(model, term, numel.inputs + operator.n_directions * per_direction)
        eigenvectors = [[side for side in (basis.left, basis.right) if side is not None] for basis in bases]
        blocks = [[diagonal, *sides] for diagonal, sides in zip(diagonals, eigenvectors)]
        description = factors.description
        if operator.previous is None:
            description = description.replace("Kronecker factors", "Kronecker factors with corrected eigenvalues")
        return statistics, self.of_sums(operator.jacobians, blocks, description)


def _rotated(block: Block, basis: Eigenbasis) -> Block:
    """Return the Jacobian by the entries of Z, where the weights are left Z right'."""
    if basis.left is None or basis.right is None:
        return block
    if isinstance(block, LayerBlock):
        return LayerBlock(block.indices, block.a @ basis.right, block.g @ basis.left, block.convolution)
    return DenseBlock(block.indices, basis.left.T @ block.dense() @ basis.right)
