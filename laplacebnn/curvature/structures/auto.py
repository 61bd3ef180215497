"""Choosing the best structure that fits the memory and a sensible time."""

from laplacebnn.core.errors import TooLargeError
from laplacebnn.curvature.matrices import Curvature
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.structures.base import Choice, Structure
from laplacebnn.curvature.structures.diag import Diagonal
from laplacebnn.curvature.structures.full import Full
from laplacebnn.curvature.structures.kron import Kronecker
from laplacebnn.curvature.types import GGN, CurvatureType, SampledFisher
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem

#: The most floating-point operations to spend on the curvature, which take one CPU core about two minutes.
BUDGET = 4e12
#: What a factorisation costs, in cubes of its side.
FACTORISATION = 10
#: With more backward passes for each row than this, a few random directions stand for the outputs.
MOST_DIRECTIONS = 100


class _Measuring(Diagonal):
    """Refuses nothing, so that its operator can tell the sizes of any job."""

    def check_operator(self, operator: CurvatureOperator) -> None:
        pass


class Automatic(Structure):
    """The full structure where it is affordable, or else Kronecker factors, or else the diagonal."""

    name = "auto"
    is_full = True

    def check_options(self, curvature_type: CurvatureType, n_betas: int) -> None:
        """Accept every option, as the full structure does."""

    def choose(self, problem: Problem, curvature_type: CurvatureType, searches: bool) -> Choice:
        if curvature_type.is_exact or not problem.model.weight_prior.is_diagonal:
            return Choice(Full(), curvature_type, "only the full structure suits this model and curvature")
        sizes = CurvatureOperator(problem, curvature_type, _Measuring())
        reasons = []
        takes_passes = sizes.jacobian_numel.per_direction > 0
        if curvature_type.is_ggn and takes_passes and sizes.n_directions > MOST_DIRECTIONS and sizes.n_betas == 1:
            reasons.append(f"{sizes.n_directions:,} backward passes a row would take too long, so a few are sampled")
            curvature_type = SampledFisher()
            sizes = sizes.with_type(curvature_type)
        rounds = 100 if searches else 1  # about how often a search for the weights forms the curvature
        # Forming Kronecker factors costs about what any structure's pass does, so only their eigenvectors count.
        eigenvectors = sum(side**3 for side in sizes.jacobians.kronecker_sides)
        candidates = [(Full(), _full_operations(sizes)), (Kronecker(), eigenvectors)]
        is_sampled = curvature_type.is_random and sizes.n_directions < sizes.n_outputs
        if is_sampled and _jacobian_rows(sizes) < problem.network.size:
            reasons.append('"full" would have too low a rank')
            del candidates[0]
        for structure, operations in candidates:
            try:
                CurvatureOperator(problem, curvature_type, structure)
            except TooLargeError:
                reasons.append(f'"{structure.name}" would not fit in memory')
                continue
            if rounds * operations <= BUDGET:
                return Choice(structure, curvature_type, "; ".join(reasons) or "it fits the memory and the time")
            reasons.append(f'"{structure.name}" would take too long')
        return Choice(Diagonal(), curvature_type, "; ".join(reasons))

    def compute(self, operator: CurvatureOperator, model: Model) -> tuple[LossStatistics, Curvature]:
        raise TypeError("This structure only chooses another.")


def _jacobian_rows(sizes: CurvatureOperator) -> int:
    return (sizes.expected_rows or 50_000) * sizes.n_directions  # data that cannot be counted are taken to be long


def _full_operations(sizes: CurvatureOperator) -> float:
    weights = sizes.problem.network.size
    targets = _jacobian_rows(sizes)
    if targets >= weights or sizes.expected_rows is None:
        return targets * weights**2 + FACTORISATION * weights**3
    # In the dual form, a linear layer's share of the matrix costs its width and not its number of weights.
    numel = sizes.jacobian_numel
    width = weights if numel.diagonal_workspace else numel.inputs + numel.per_direction
    return 2 * targets**2 * width + FACTORISATION * targets**3


def diagonal_operator(problem: Problem, samples: int) -> CurvatureOperator:
    """Return the operator of a rough, diagonal curvature. For very many outputs it takes `samples` directions."""
    has_many_outputs = problem.example_output[0].numel() > MOST_DIRECTIONS and len(problem.model.betas) == 1
    return CurvatureOperator(problem, SampledFisher(samples) if has_many_outputs else GGN(), Diagonal())
