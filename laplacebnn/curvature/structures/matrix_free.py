"""The whole Gauss-Newton posterior, held as draws that conjugate gradients finds (Antorán et al. 2023).

For standard normal e and e', A z = sqrt(alpha) e + sqrt(beta) J'B e' has a right side of covariance A. So z has A^-1.
"""

import copy
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from laplacebnn.core.errors import TooLargeError
from laplacebnn.core.memory import check_memory, memory_limit
from laplacebnn.core.random import integers, normal, seeded
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.saving.serialize import State, crc32
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.matrices import Curvature, PosteriorPrecision
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.structures.base import Structure
from laplacebnn.curvature.structures.diag import Diagonal
from laplacebnn.curvature.structures.directions import DirectionsPrecision
from laplacebnn.curvature.structures.kron import Kronecker
from laplacebnn.curvature.types import CurvatureType, SampledFisher
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.model.model import Model

#: The draws: this many, fewer where each takes passes of its own through the network, and fewer yet to fit in memory.
DRAWS = 128
COSTLY_DRAWS = 16
FEWEST_DRAWS = 4
#: The copies of the draws that a solve holds, in float64.
WORKING_COPIES = 10
MAX_STEPS = 100


class MatrixFree(Structure):
    """Keep nothing of H but draws from the posterior. Each step costs two products for each draw, over all the rows."""

    name = "matrix_free"
    takes_many_passes = True
    guides_a_search = False

    def check_options(self, curvature_type: CurvatureType, n_betas: int) -> None:
        if not curvature_type.is_ggn:
            raise ValueError(
                '"matrix_free" takes the whole Gauss-Newton matrix at any number of outputs. Use curvature="ggn".'
            )
        self.refuse_several_betas(n_betas)

    def check(self, operator: CurvatureOperator) -> None:
        network = operator.problem.network
        self.refuse_update(operator)
        what = f"{FEWEST_DRAWS} draws of {network.size:,} weights"
        check_memory(8 * WORKING_COPIES * FEWEST_DRAWS * network.size, network.device, what, 'Use structure="auto".')

    def compute(self, operator: CurvatureOperator, model: Model) -> tuple[LossStatistics, Curvature]:
        affordable = int(memory_limit(model.device) / (8 * WORKING_COPIES * model.dim))
        is_cheap = operator.prefers_jacobians(COSTLY_DRAWS) and model.dim * (operator.expected_rows or 0) < 1e7
        count = min(DRAWS if is_cheap else COSTLY_DRAWS, affordable)
        try:
            rough = CurvatureOperator(operator.problem, SampledFisher(), Kronecker()).expand(model)
        except TooLargeError:
            rough = CurvatureOperator(operator.problem, SampledFisher(1), Diagonal()).expand(model)
        rough.statistics.check_finite()
        prior_noise = normal(model.prior_precision, count, model.dim)
        system = _System(operator, model, rough.curvature, prior_noise, _data_noise(operator, model, count))
        return rough.statistics, MatrixFreeCurvature(operator.jacobians, system, None)

    def restore(self, state: State, jacobians: JacobianProvider) -> Curvature:
        return MatrixFreeCurvature(jacobians, None, _Solution(*state["solution"]))


def _data_noise(operator: CurvatureOperator, model: Model, count: int) -> Tensor:
    """Return `count` draws of J'B e', whose covariance is H."""
    seed = int(integers(2**31))
    numbers = itertools.count()

    def term(batch: Batch) -> list[Tensor]:
        # Every rank has the same seed, and their rows must not share their noise.
        with seeded(crc32(*batch.tensors, start=seed + next(numbers)), model.device):
            found = operator.problem.network.linearise(model.weights, batch.x, plain_kernels=False)
            root = terms_of(model.likelihood, batch.y).hessian_sqrt(found.output)
            noises = (root.mix(normal(found.output, len(found.output), 1, root.count)) for _ in range(count))
            return [torch.stack([found.vjp(noise) for noise in noises]).double()]

    return operator.problem.sum(term, copies=2)[0]


class _System(NamedTuple):
    """What a solve needs: the rows, a rough curvature to precondition with, and the two halves of the noise [S, P]."""

    operator: CurvatureOperator
    model: Model
    rough: Curvature
    prior_noise: Tensor
    data_noise: Tensor


class _Solution(NamedTuple):
    """Draws [S, P] at one alpha / beta, scaled to beta = 1, with the diagonal of A^-1 beta H that they give."""

    ratio: Tensor
    draws: Tensor
    gamma: Tensor
    converged: bool


def block_conjugate_gradients(
    matvec: Callable[[Tensor], Tensor],
    diagonal: Tensor,
    targets: Tensor,
    start: Tensor,
    precondition: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Tensor, bool]:
    """Solve (H + diag(diagonal)) z = t for all `targets` [S, P] in one Krylov space (Ji and Li 2017).

    Return the solutions, the mean of z * H z, and whether they converged.
    """
    solutions = start.clone()
    residuals = targets - matvec(solutions) - diagonal * solutions
    directions = products = targets[:0]
    for step in range(MAX_STEPS + 1):
        preconditioned = precondition(residuals)
        gamma = (solutions * (targets - residuals - diagonal * solutions)).mean(0)
        # The error, in the norm of A, is then about this share of gamma.
        converged = bool((residuals * preconditioned).sum(1).mean() < 2e-3 * gamma.sum().clamp(min=1))
        if converged or step == MAX_STEPS:
            break
        if step:
            preconditioned -= torch.linalg.solve(directions @ products.T, products @ preconditioned.T).T @ directions
        directions = torch.linalg.qr(preconditioned.T).Q.T
        products = matvec(directions) + diagonal * directions
        lengths = torch.linalg.solve(directions @ products.T, directions @ residuals.T).T
        solutions += lengths @ directions
        residuals -= lengths @ products
    return solutions, gamma, converged


class MatrixFreeCurvature(Curvature):
    """The means to solve for draws at any alpha and beta while the rows are at hand, and one `solution` to keep."""

    form = "matrix_free"
    lacks = ("log_evidence", "eigenvalues", "log_prob")
    is_costly = True
    tuning_tolerance = 0.03  # gamma is only an estimate

    def __init__(self, jacobians: JacobianProvider, system: _System | None, solution: _Solution | None) -> None:
        self.jacobians = jacobians
        self._system = system
        self._solution = solution
        #: The next solve starts from this one.
        self._latest = solution

    @property
    def description(self) -> str:  # type: ignore[override]
        assert self._solution is not None
        count = len(self._solution.draws)
        return f"matrix-free, as {count} draws (each standard deviation is good to {(2 * count) ** -0.5:.0%})"

    def _solved(self, prior_precision: Tensor, betas: Tensor) -> _Solution:
        ratio = prior_precision / betas
        for known in (self._solution, self._latest):
            if known is not None and torch.allclose(known.ratio, ratio, rtol=1e-9, atol=0):
                return known
        if self._system is None:
            raise ValueError(
                'A "matrix_free" posterior needs its training rows for another alpha or beta, and holds none once it '
                'is loaded or moved. Tune it first, or use structure="kron".'
            )
        operator, model, rough, prior_noise, data_noise = self._system
        precondition = rough.factor(ratio, torch.ones_like(betas)).solve
        targets = ratio.sqrt() * prior_noise + data_noise
        start = torch.zeros_like(targets) if self._latest is None else self._latest.draws
        with differentiable(), ExitStack() as stack:
            count = len(targets)
            matvec = operator.kept_matvec(model, count) or stack.enter_context(operator.matvec(model, count))
            self._latest = _Solution(ratio, *block_conjugate_gradients(matvec, ratio, targets, start, precondition))
        return self._latest

    def factor(self, prior_precision: Tensor, betas: Tensor) -> PosteriorPrecision:
        solution = self._solved(prior_precision, betas)
        return DirectionsPrecision(solution.draws / (len(solution.draws) * betas).sqrt(), solution.gamma)

    def kept_at(self, prior_precision: Tensor, betas: Tensor) -> Curvature:
        return MatrixFreeCurvature(self.jacobians, self._system, self._solved(prior_precision, betas))

    def warnings(self, model: Model, betas: Tensor) -> list[str]:
        if self._solved(model.prior_precision, betas).converged:
            return []
        return [
            f"Conjugate gradients stopped short, after {MAX_STEPS} steps, so the error bars may be too narrow where "
            'the data say little. Tune on validation rows, raise alpha, or use structure="kron".'
        ]

    def eigenvalues(self, betas: Tensor) -> Tensor:
        raise ValueError('"matrix_free" keeps no eigenvalues. Use structure="kron" or "full".')

    def matvec(self, vectors: Tensor, betas: Tensor) -> Tensor:
        raise ValueError('"matrix_free" keeps no curvature. Use structure="kron" or "full".')

    def to_state(self) -> State:
        assert self._solution is not None
        return {"form": self.form, "solution": list(self._solution)}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy it without the training rows, as a posterior is."""
        return type(self)(copy.deepcopy(self.jacobians, memo), None, copy.deepcopy(self._solution, memo))
