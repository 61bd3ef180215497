"""The diagonal structure (PRML section 5.4.1)."""

from torch import Tensor

from laplacebnn.curvature.jacobians.blocks import Jacobian
from laplacebnn.curvature.matrices import Curvature
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.structures.block_diagonal import BlockStructure
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model


class Diagonal(BlockStructure):
    """Keep the diagonal of H."""

    name = "diag"

    def compute(self, operator: CurvatureOperator, model: Model) -> tuple[LossStatistics, Curvature]:
        def term(jacobian: Jacobian) -> list[Tensor]:
            return [block.gram_diagonal(operator.n_betas) for block in jacobian.blocks]

        # A block with gradients is multiplied out a few rows at a time. Only an image head, which has none, is not.
        numel = operator.jacobian_numel
        workspace = 0 if numel.per_direction else numel.diagonal_workspace
        statistics, *diagonals = operator.sum(model, term, operator.n_directions * workspace)
        return statistics, self.of_sums(operator.jacobians, [[diagonal] for diagonal in diagonals], "diagonal")
