"""The dual form: H = J'J is kept as J, and A is factorised through the Gram matrix J J' (PRML section 6.1).

With fewer targets than weights this is the full structure, exactly, and far cheaper. `LowRank` has the same form.
"""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from laplacebnn.core.errors import TooLargeError
from laplacebnn.core.memory import check_memory
from laplacebnn.core.random import normal
from laplacebnn.core.saving.serialize import State
from laplacebnn.curvature.jacobians.blocks import Block, DenseBlock, Jacobian, LayerBlock, grouped_product
from laplacebnn.curvature.jacobians.joining import concatenate_jacobians, outer_factors
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.matrices import Curvature, PosteriorPrecision
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.structures.base import WORKING_COPIES, cholesky_of_identity_plus
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.model.model import Model

#: A Jacobian of up to so many numbers is cheap to hold as one matrix.
DENSE_NUMEL = 2**20
#: The rows of a prediction whose Jacobian has up to so many take fewer operations as one matrix.
FEW_NUMEL = 2**13
#: A dual form that would be larger than this without its rows is not saved.
LARGEST_ROTATED_BYTES = 2**29


def dual_size(operator: CurvatureOperator) -> int:
    """Return the side of the Gram matrix, with the rows of any earlier curvature."""
    size = (operator.expected_rows or 0) * operator.n_directions
    if isinstance(operator.previous, DualCurvature):
        size += operator.previous.size
    return size


def dual_bytes(operator: CurvatureOperator) -> int:
    """Return the memory that the Gram matrix and the Jacobian take."""
    numel = operator.jacobian_numel
    workspace = operator.problem.network.size if numel.diagonal_workspace else operator.n_outputs
    per_row = numel.inputs + operator.n_directions * (numel.per_direction + workspace)
    return 8 * (WORKING_COPIES * dual_size(operator) ** 2 + 2 * (operator.expected_rows or 0) * per_row)


def compute_dual(operator: CurvatureOperator, model: Model) -> tuple[LossStatistics, Curvature]:
    """Return the loss statistics and the curvature, which keeps every batch's Jacobian."""
    row_numel = operator.n_directions * (operator.jacobian_numel.diagonal_workspace + operator.n_outputs)
    statistics, batches = operator.sum(model, lambda jacobian: [[jacobian.to(torch.float64).compact()]], row_numel)
    return statistics, DualCurvature(operator.jacobians, concatenate_jacobians(batches))


def _gram(first: Jacobian, second: Jacobian, prior_variance: Tensor) -> Tensor:
    """Return J1 diag(prior_variance) J2'. Within a layer, the prior may vary only from input to input."""
    gram = prior_variance.new_zeros(first.rows, first.count, second.rows, second.count)
    for first_block, second_block in zip(first.blocks, second.blocks):
        left = outer_factors(first_block)
        right = outer_factors(second_block)
        variance = prior_variance[first_block.indices[0] if left and right else first_block.indices]
        if left and right:
            inputs = (left[0] * variance) @ right[0].T
            outputs = left[1].flatten(0, 1) @ right[1].flatten(0, 1).T
            gram.addcmul_(outputs.view(gram.shape), inputs[:, None, :, None])
            continue
        if right and first.rows * first.count > right[0].shape[1]:  # a product with each row would hold more
            second_block = DenseBlock(second_block.indices, second_block.dense())
        gram += second_block.jvp((first_block.dense() * variance).flatten(0, 1)).reshape(gram.shape)
    return gram.view(first.rows * first.count, -1)


class DualCurvature(Curvature):
    """H = J'J, kept as the compact `jacobian` J."""

    description = "full, in the dual form"
    is_full = True
    form = "dual"
    #: Whether the rows of J are eigenvectors of H, and no longer belong to training rows.
    is_rotated = False
    #: Whether it is as a file had it.
    was_loaded = False

    def __init__(self, jacobians: JacobianProvider, jacobian: Jacobian) -> None:
        self.jacobians = jacobians
        self.jacobian = jacobian
        #: The side of the Gram matrix.
        self.size = jacobian.rows * jacobian.count

    @cached_property
    def gram(self) -> Tensor:
        """J J'."""
        ones = self.jacobian.order.new_ones(self.jacobian.size, dtype=torch.float64)
        return _gram(self.jacobian, self.jacobian, ones)

    @cached_property
    def _unscaled_eigenvalues(self) -> Tensor:
        return torch.linalg.eigvalsh(self.gram)

    def _row_betas(self, betas: Tensor) -> Tensor:
        """Return the beta of each row of J."""
        return betas.repeat(self.size // len(betas))

    def _scaled_gram(self, prior_precision: Tensor, sqrt_betas: Tensor) -> Tensor:
        """Return beta^1/2 J diag(alpha)^-1 J' beta^1/2."""
        if (prior_precision == prior_precision[0]).all():
            return (self.gram * (sqrt_betas / prior_precision[0])).mul_(sqrt_betas[:, None])
        return _gram(self.jacobian, self.jacobian, 1 / prior_precision).mul_(sqrt_betas).mul_(sqrt_betas[:, None])

    def factor(self, prior_precision: Tensor, betas: Tensor) -> PosteriorPrecision:
        sqrt_betas = self._row_betas(betas).sqrt()
        gram = self._scaled_gram(prior_precision, sqrt_betas)
        return DualPrecision(self, gram, prior_precision, sqrt_betas, len(betas))

    def eigenvalues(self, betas: Tensor) -> Tensor:
        if len(betas) == 1:
            return betas * self._unscaled_eigenvalues.clamp(min=0)
        gram = self._scaled_gram(betas.new_ones(1), self._row_betas(betas).sqrt())
        return torch.linalg.eigvalsh(gram).clamp(min=0)

    def matvec(self, vectors: Tensor, betas: Tensor) -> Tensor:
        return self.vjp(self.jvp(vectors).mul_(self._row_betas(betas)))

    @cached_property
    def matrix(self) -> Tensor | None:
        """J as one matrix, if it is small. An optimiser multiplies thousands of times, and one product beats many."""
        if self.size * self.jacobian.size > DENSE_NUMEL:
            return None
        return self.jacobian.matrix().flatten(0, 1)

    @cached_property
    def _order(self) -> Tensor:
        return self.jacobian.order

    def jvp(self, vectors: Tensor) -> Tensor:
        """Return J v [S, size] for vectors [S, P]."""
        if self.matrix is None:
            return self.jacobian.jvp(vectors).flatten(1)
        return functional.linear(vectors.index_select(1, self._order), self.matrix)

    def vjp(self, vectors: Tensor) -> Tensor:
        """Return J'u [S, P] for vectors [S, size]."""
        if self.matrix is None:
            return self.jacobian.vjp(vectors.reshape(len(vectors), self.jacobian.rows, -1))
        product = vectors.mm(self.matrix)
        return torch.empty_like(product).index_copy_(1, self._order, product)

    def __add__(self, other: Any) -> Curvature:
        if not isinstance(other, DualCurvature):
            return other + self
        return DualCurvature(self.jacobians, concatenate_jacobians([self.jacobian, other.jacobian]))

    def kept_at(self, prior_precision: Tensor, betas: Tensor) -> Curvature:
        """A small one drops its rows at once, so that a file of it gives the very same answers."""
        is_small = self.size * self.jacobian.size <= DENSE_NUMEL
        return self.without_rows(len(betas)) if is_small and not self.was_loaded else self

    def without_rows(self, n_betas: int) -> Curvature:
        """Return H as its scaled eigenvectors U'J, for each beta. They tell what the P x P matrix would, no more."""
        if self.is_rotated:
            return self
        jacobian = self.jacobian
        needed = 8 * self.size * jacobian.size
        what = f"Without its {jacobian.rows:,} training rows, the curvature of {jacobian.size:,} weights"
        remedy = 'Keep the rows with lb.save(result, path, rows=True), or fit with structure="kron".'
        if needed > LARGEST_ROTATED_BYTES:
            raise TooLargeError(f"{what} takes {needed / 1e9:,.1f} GB, which is too much to save. {remedy}")
        check_memory(4 * needed, self._order.device, what, remedy)
        grams = torch.stack([self.gram[index::n_betas, index::n_betas] for index in range(n_betas)])
        rotations = torch.linalg.eigh(grams).eigenvectors
        blocks: list[Block] = []
        for block in jacobian.blocks:
            values = block.dense()
            rotated = torch.einsum("bnm,nbp->mbp", rotations, values.reshape(self.size // n_betas, n_betas, -1))
            blocks.append(DenseBlock(block.indices, rotated.reshape(values.shape)))
        curvature = type(self)(self.jacobians, Jacobian(blocks, jacobian.rows, jacobian.count))
        curvature.is_rotated = True
        return curvature

    def to_state(self) -> State:
        blocks = [
            [block.a, block.g] if isinstance(block, LayerBlock) else [block.dense()] for block in self.jacobian.blocks
        ]
        shape = (self.jacobian.rows, self.jacobian.count)
        return {"form": self.form, "blocks": blocks, "shape": shape, "rotated": self.is_rotated}

    @classmethod
    def from_state(cls, state: State, jacobians: JacobianProvider) -> Self:
        blocks: list[Block] = [
            LayerBlock(indices, *tensors) if len(tensors) == 2 else DenseBlock(indices, *tensors)
            for indices, tensors in zip(jacobians.indices, state["blocks"], strict=True)
        ]
        curvature = cls(jacobians, Jacobian(blocks, *state["shape"]))
        curvature.is_rotated = state.get("rotated", cls.is_rotated)
        curvature.was_loaded = True
        return curvature


class DualPrecision(PosteriorPrecision):
    """A^-1 = V - V J'(I + J V J')^-1 J V, by Woodbury's identity (PRML C.7).

    V is the prior's variance, and J has each row scaled by the square root of its beta. `gram` is J V J'.
    """

    def __init__(
        self, curvature: DualCurvature, gram: Tensor, prior_precision: Tensor, sqrt_betas: Tensor, n_betas: int
    ) -> None:
        self._curvature = curvature
        self._jacobian = curvature.jacobian
        self._gram = gram
        self._sqrt_betas = sqrt_betas
        self._n_betas = n_betas
        self._prior_variance = 1 / prior_precision
        self._lower = cholesky_of_identity_plus(gram)
        dense = [block.indices.shape for block in self._jacobian.blocks if isinstance(block, DenseBlock)]
        workspace = max((outputs * min(inputs, len(gram)) for outputs, inputs in dense), default=0)
        self.numel_per_output = 2 * len(gram) + workspace

    def log_det_ratio(self) -> Tensor:
        return 2 * self._lower.diagonal().log().sum()

    def gamma_by_beta(self) -> Tensor:
        return self._traces(torch.cholesky_inverse(self._lower).T)

    def _traces(self, inverse: Tensor) -> Tensor:
        return (inverse * self._gram).sum(1).view(-1, self._n_betas).sum(0)

    def gamma(self) -> tuple[Tensor, Tensor]:
        inverse = torch.cholesky_inverse(self._lower).T
        by_beta = self._traces(inverse)
        inverse = inverse.mul_(self._sqrt_betas).mul_(self._sqrt_betas[:, None])
        rows = self._jacobian.rows
        count = self._jacobian.count
        # The diagonal of J'(I + J V J')^-1 J.
        diagonal = torch.empty_like(self._prior_variance)
        for block in self._jacobian.blocks:
            if factors := outer_factors(block):
                a = factors[0]
                g = factors[1].flatten(0, 1)
                by_rows = (g @ g.T).mul_(inverse).reshape(rows, count, rows, count).sum((1, 3))
                diagonal[block.indices] = ((by_rows @ a) * a).sum(0) / len(block.indices)
            else:
                values = block.dense().reshape(rows * count, -1)
                diagonal[block.indices] = ((inverse @ values) * values).sum(0).view(block.indices.shape)
        return diagonal * self._prior_variance, by_beta

    def _jvp(self, vectors: Tensor) -> Tensor:
        return self._curvature.jvp(vectors).mul_(self._sqrt_betas)

    def _vjp(self, vectors: Tensor) -> Tensor:
        return self._curvature.vjp(vectors * self._sqrt_betas)

    def _regress(self, targets: Tensor) -> Tensor:
        """Return V J'(I + J V J')^-1 t: the posterior mean of the weights, had the targets been t."""
        half = torch.linalg.solve_triangular(self._lower, targets.T, upper=False)
        return self._vjp(torch.linalg.solve_triangular(self._lower.T, half, upper=True).T) * self._prior_variance

    def _chunk_size(self) -> int:
        """Return how many vectors to multiply by J at once."""
        widest = max(len(block.indices) for block in self._jacobian.blocks)
        return max(1, 2**22 // max(len(self._prior_variance), self._jacobian.rows * widest))

    def solve(self, vectors: Tensor) -> Tensor:
        vectors = vectors * self._prior_variance
        return vectors - self._regress(self._jvp(vectors))

    def sample(self, count: int) -> Tensor:
        # Matheron's rule: a draw from the prior, minus its regression on noisy observations of itself.
        draws = normal(self._prior_variance, count, len(self._prior_variance))
        draws.mul_(self._prior_variance.sqrt())
        for chunk in draws.split(self._chunk_size()):
            noise = normal(chunk, len(chunk), len(self._gram))
            chunk -= self._regress(self._jvp(chunk) + noise)
        return draws

    def variances(self) -> Tensor:
        eye = torch.eye(len(self._lower), dtype=torch.float64, device=self._lower.device)
        inverse = torch.linalg.solve_triangular(self._lower, eye, upper=False)
        explained = sum(self._vjp(chunk).square().sum(0) for chunk in inverse.split(self._chunk_size()))
        return (self._prior_variance - explained * self._prior_variance.square()).clamp(min=0)

    @cached_property
    @torch.inference_mode(False)
    def _dense_root(self) -> tuple[Tensor, Tensor] | None:
        """If J is small: the prior's deviations s [P], and R with A^-1 = s (I - R'R) s, in the blocks' order."""
        matrix = self._curvature.matrix
        if matrix is None:
            return None
        std = self._prior_variance[self._jacobian.order].sqrt()
        return std, torch.linalg.solve_triangular(self._lower, matrix * self._sqrt_betas[:, None] * std, upper=False)

    def output_covariance(self, jacobian: Jacobian, block_size: int) -> Tensor:
        if jacobian.rows * jacobian.count * jacobian.size <= FEW_NUMEL and self._dense_root is not None:
            scaled = jacobian.matrix() * self._dense_root[0]
            whitened = functional.linear(scaled, self._dense_root[1])
            return grouped_product(scaled, scaled, block_size) - grouped_product(whitened, whitened, block_size)
        jacobian = jacobian.to(torch.float64).compact()
        prior = sum(
            block.covariance(self._prior_variance[block.indices], None, None, block_size) for block in jacobian.blocks
        )
        cross = _gram(self._jacobian, jacobian, self._prior_variance) * self._sqrt_betas[:, None]
        whitened = torch.linalg.solve_triangular(self._lower, cross, upper=False).T
        whitened = whitened.reshape(jacobian.rows, jacobian.count, -1)
        return prior - grouped_product(whitened, whitened, block_size)
