"""A curvature J'J kept as J, and factorised in the space of J's rows.

With fewer targets than weights this is the full structure, exactly. A low-rank curvature has the same form.
"""

from functools import cached_property

import torch
from torch import Tensor

from laplacebnn.curvature.jacobians.blocks import Block, DenseBlock, Jacobian, LayerBlock, grouped_product
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.structures.base import Curvature, PosteriorPrecision
from laplacebnn.curvature.structures.full import Full, cholesky_of_identity_plus, outer_products


def _factors(block: Block) -> tuple[Tensor, Tensor] | None:
    """a [n, I] and g [n, K, O], where the block is their outer product."""
    return (block.a[:, 0], block.g[:, :, 0]) if isinstance(block, LayerBlock) and block.single else None


def compact(jacobian: Jacobian) -> Jacobian:
    """The form in which rows are kept: float64, with a layer's positions summed."""
    blocks = [b if _factors(b) else DenseBlock(b.indices, b.dense()) for b in jacobian.to(torch.float64).blocks]
    return Jacobian(blocks, jacobian.rows, jacobian.count)


def stacked(jacobians: list[Jacobian]) -> Jacobian:
    """The rows of several compact Jacobians."""
    if len(jacobians) == 1:
        return jacobians[0]
    alike = len({jacobian.count for jacobian in jacobians}) == 1
    blocks: list[Block] = []
    for pieces in zip(*(jacobian.blocks for jacobian in jacobians)):
        factors = [pair for pair in map(_factors, pieces) if pair]
        if alike and len(factors) == len(pieces):
            a, g = map(torch.cat, zip(*factors))
            blocks.append(LayerBlock(pieces[0].indices, a[:, None], g[:, :, None]))
        else:
            values = [piece.dense() if alike else piece.dense().flatten(0, 1)[:, None] for piece in pieces]
            blocks.append(DenseBlock(pieces[0].indices, torch.cat(values)))
    rows = sum(jacobian.rows * (1 if alike else jacobian.count) for jacobian in jacobians)
    return Jacobian(blocks, rows, jacobians[0].count if alike else 1)


def _gram(first: Jacobian, second: Jacobian, variance: Tensor) -> Tensor:
    """J1 diag(variance) J2'. Within a layer the prior varies only from input to input."""
    gram = variance.new_zeros(first.rows, first.count, second.rows, second.count)
    for one, other in zip(first.blocks, second.blocks):
        left, right = _factors(one), _factors(other)
        if left and right:
            inputs = (left[0] * variance[one.indices[0]]) @ right[0].T
            outputs = left[1].flatten(0, 1) @ right[1].flatten(0, 1).T
            gram.addcmul_(outputs.view(gram.shape), inputs[:, None, :, None])
        else:
            pushed = other.jvp((one.dense() * variance[one.indices]).flatten(0, 1))
            gram += pushed.reshape(gram.shape)
    return gram.view(first.rows * first.count, -1)


class Dual(Curvature):
    description, complete = "full, in the dual form", True

    def __init__(self, jacobians: JacobianProvider, rows: Jacobian) -> None:
        self.jacobians, self.rows = jacobians, rows

    @cached_property
    def _plain_gram(self) -> Tensor:
        ones = self.rows.order.new_ones(self.rows.size, dtype=torch.float64)
        return _gram(self.rows, self.rows, ones)

    @cached_property
    def _eigenvalues(self) -> Tensor:
        return torch.linalg.eigvalsh(self._plain_gram)

    def _row_scale(self, scale: Tensor) -> Tensor:
        return scale.repeat(self.rows.rows * self.rows.count // len(scale))

    def _scaled_gram(self, precision: Tensor, roots: Tensor) -> Tensor:
        if (precision == precision[0]).all():
            return (self._plain_gram * (roots / precision[0])).mul_(roots[:, None])
        return _gram(self.rows, self.rows, 1 / precision).mul_(roots).mul_(roots[:, None])

    def factor(self, precision: Tensor, scale: Tensor) -> PosteriorPrecision:
        roots = self._row_scale(scale).sqrt()
        return DualFactor(self.rows, self._scaled_gram(precision, roots), precision, roots, len(scale))

    def spectrum(self, scale: Tensor) -> Tensor:
        if len(scale) == 1:
            return scale * self._eigenvalues.clamp(min=0)
        gram = self._scaled_gram(scale.new_ones(1), self._row_scale(scale).sqrt())
        return torch.linalg.eigvalsh(gram).clamp(min=0)

    def matvec(self, vectors: Tensor, scale: Tensor) -> Tensor:
        return self.rows.vjp(self.rows.jvp(vectors) * self._row_scale(scale).view(self.rows.rows, -1))

    def as_full(self, parts: int) -> Full:
        return Full(self.jacobians, outer_products(self.rows, parts), self.rows.order)

    def plus(self, other: Curvature) -> Curvature:
        if isinstance(other, Dual):
            return Dual(self.jacobians, stacked([self.rows, other.rows]))
        assert isinstance(other, Full)
        return other.plus(self.as_full(len(other.matrices)))


class DualFactor(PosteriorPrecision):
    """By Woodbury's identity, from the factor L of I + beta J D^-1 J', with D the prior precision."""

    def __init__(self, rows: Jacobian, gram: Tensor, precision: Tensor, roots: Tensor, parts: int) -> None:
        self._rows, self._gram, self._roots, self._parts = rows, gram, roots, parts
        self._variance = 1 / precision
        self._lower = cholesky_of_identity_plus(gram)

    def log_det_ratio(self) -> Tensor:
        return 2 * self._lower.diagonal().log().sum()

    def gamma(self) -> tuple[Tensor, Tensor]:
        inverse = torch.cholesky_inverse(self._lower).T
        split_by_beta = (inverse * self._gram).sum(1).view(-1, self._parts).sum(0)
        inverse = inverse.mul_(self._roots).mul_(self._roots[:, None])
        by_weight = torch.empty_like(self._variance)
        rows, count = self._rows.rows, self._rows.count
        for block in self._rows.blocks:
            if factors := _factors(block):
                a, g = factors[0], factors[1].flatten(0, 1)
                mixed = (g @ g.T).mul_(inverse).reshape(rows, count, rows, count).sum((1, 3))
                by_weight[block.indices] = ((mixed @ a) * a).sum(0) / len(block.indices)
            else:
                values = block.dense().reshape(rows * count, -1)
                by_weight[block.indices] = ((inverse @ values) * values).sum(0).view(block.indices.shape)
        return by_weight * self._variance, split_by_beta

    @cached_property
    def _matrix(self) -> Tensor | None:
        """J itself, where it is small: a search solves thousands of times, and one product beats many blocks."""
        if len(self._roots) * len(self._variance) > 2**20:
            return None
        return self._rows.matrix().flatten(0, 1)[:, self._rows.order.argsort()]

    def _pull(self, vectors: Tensor) -> Tensor:
        if self._matrix is not None:
            return (vectors * self._roots) @ self._matrix
        return self._rows.vjp((vectors * self._roots).reshape(len(vectors), self._rows.rows, -1))

    def _explained(self, vectors: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        pushed = self._rows.jvp(vectors).flatten(1) if self._matrix is None else vectors @ self._matrix.T
        pushed = pushed * self._roots + noise
        half = torch.linalg.solve_triangular(self._lower, pushed.T, upper=False)
        return self._pull(torch.linalg.solve_triangular(self._lower.T, half, upper=True).T) * self._variance

    def solve(self, vectors: Tensor) -> Tensor:
        vectors = vectors * self._variance
        return vectors - self._explained(vectors)

    def _chunk(self) -> int:
        widest = max(len(block.indices) for block in self._rows.blocks)
        return max(1, 2**22 // max(len(self._variance), self._rows.rows * widest))

    def sample(self, count: int) -> Tensor:
        # Matheron's rule: a prior draw, less what noisy observations of it would explain.
        draws = self._variance.new_empty(count, len(self._variance)).normal_().mul_(self._variance.sqrt())
        for chunk in draws.split(self._chunk()):
            chunk -= self._explained(chunk, chunk.new_empty(len(chunk), len(self._roots)).normal_())
        return draws

    def variances(self) -> Tensor:
        eye = torch.eye(len(self._lower), dtype=torch.float64, device=self._lower.device)
        inverse = torch.linalg.solve_triangular(self._lower, eye, upper=False)
        explained = sum(self._pull(chunk).square().sum(0) for chunk in inverse.split(self._chunk()))
        return (self._variance - explained * self._variance.square()).clamp(min=0)

    def output_covariance(self, jacobian: Jacobian, group: int) -> Tensor:
        jacobian = compact(jacobian)
        prior = sum(b.covariance(self._variance[b.indices], None, None, group) for b in jacobian.blocks)
        cross = _gram(self._rows, jacobian, self._variance) * self._roots[:, None]
        whitened = torch.linalg.solve_triangular(self._lower, cross, upper=False).T
        whitened = whitened.reshape(jacobian.rows, jacobian.count, -1)
        return prior - grouped_product(whitened, whitened, group)

    def direction_floats(self) -> int:
        return 2 * len(self._roots)
