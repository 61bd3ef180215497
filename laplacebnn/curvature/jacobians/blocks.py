"""A batch's Jacobian, stored block by block, each block in its cheapest form.

A block covers an [O, I] matrix of weights. The package's docstring explains the letters in the shapes.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from laplacebnn.likelihoods.hessian_sqrt import HessianSqrt, IdentitySqrt

#: The least width of the strips in which `symmetric_product` works, and about how many strips a large product has.
_MIN_STRIP_WIDTH = 128
_STRIPS = 8


def symmetric_product(rows: Tensor) -> Tensor:
    """Return ``rows.T @ rows``.

    For a large matrix, only the upper triangle is computed, in strips, and then mirrored. That saves nearly half
    of the work, as BLAS's syrk would if torch offered it.
    """
    size = rows.shape[1]
    if size < 2 * _MIN_STRIP_WIDTH or len(rows) < _MIN_STRIP_WIDTH // 2:
        return rows.T @ rows
    product = rows.new_empty(size, size)
    width = max(_MIN_STRIP_WIDTH, size // _STRIPS)
    for start in range(0, size, width):
        stop = start + width
        torch.mm(rows[:, start:stop].T, rows[:, start:], out=product[start:stop, start:])
        product[stop:, start:stop] = product[start:stop, stop:].T
    return product


def grouped_product(left: Tensor, right: Tensor, group: int) -> Tensor:
    """Return the diagonal blocks [n, K / group, group, group] of ``left @ right.mT``, where both are [n, K, p]."""
    if group == 1:
        return (left * right).sum(-1)[..., None, None]
    return left.unflatten(1, (-1, group)) @ right.unflatten(1, (-1, group)).mT


def split_by_beta(values: Tensor, n_betas: int) -> Tensor:
    """Rearrange [n, K, ...] as [n_betas, n, K / n_betas, ...]. Direction k belongs to beta number k mod n_betas."""
    return values.unflatten(1, (-1, n_betas)).movedim(2, 0)


class Block(ABC):
    """The Jacobian J by one [O, I] matrix of weights. A subclass overrides what it can do without `dense()`.

    Attributes
    ----------
    indices : Tensor [O, I]
        The index of each of these weights in the flat vector.
    """

    indices: Tensor

    @abstractmethod
    def dense(self) -> Tensor:
        """Return every entry of J, [n, K, O, I]."""

    @abstractmethod
    def to(self, dtype: torch.dtype) -> "Block":
        """Return the same block in another dtype."""

    def write(self, out: Tensor) -> None:
        """Write `dense()` into `out`."""
        out.copy_(self.dense())

    def gram_diagonal(self, n_betas: int) -> Tensor:
        """Return the diagonal of J'J for each beta, [n_betas, O, I]."""
        return split_by_beta(self.dense().square(), n_betas).sum((1, 2))

    def jvp(self, vectors: Tensor) -> Tensor:
        """Return J v [S, n, K] for vectors [S, O, I]."""
        values = self.dense()
        return (vectors.flatten(1) @ values.flatten(2).flatten(0, 1).T).view(-1, *values.shape[:2])

    def vjp(self, vectors: Tensor) -> Tensor:
        """Return J'u [S, O, I] for vectors [S, n, K]."""
        return (vectors.flatten(1) @ self.dense().flatten(2).flatten(0, 1)).view(-1, *self.indices.shape)

    def covariance(self, variances: Tensor, left: Tensor | None, right: Tensor | None, group: int) -> Tensor:
        """Return the diagonal blocks [n, K / group, group, group] of each row's J V J'.

        V is the covariance of the weights ``left @ Z @ right.T``, where the entries of Z are independent.

        Parameters
        ----------
        variances : Tensor [O, I]
            The variance of each entry of Z.
        left, right : Tensor [O, O] and Tensor [I, I], or both None
            The eigenvectors of the two Kronecker factors. None stands for the identity.
        group : int
            The size of the diagonal blocks: 1 for variances alone, and K for the whole covariance.
        """
        values = self.dense()
        if left is not None and right is not None:
            values = left.T @ values @ right
        return grouped_product((values * variances).flatten(2), values.flatten(2), group)


class DenseBlock(Block):
    """A block that stores every entry, as `values` [n, K, O, I]."""

    def __init__(self, indices: Tensor, values: Tensor) -> None:
        self.indices = indices
        self.values = values

    def dense(self) -> Tensor:
        return self.values

    def to(self, dtype: torch.dtype) -> Block:
        return DenseBlock(self.indices, self.values.to(dtype))


class LayerBlock(Block):
    """The block of a linear layer or a convolution, which is the sum over positions of the outer products g a'.

    Attributes
    ----------
    a : Tensor [n, T, I]
        The layer's input, with a last column of ones if the bias is free.
    g : Tensor [n, K, T, O]
        The gradient of each direction by the layer's output.
    convolution : bool
        Whether the positions are those of a convolution.
    """

    def __init__(self, indices: Tensor, a: Tensor, g: Tensor, convolution: bool = False) -> None:
        self.indices = indices
        self.a = a
        self.g = g
        self.convolution = convolution

    @property
    def has_one_position(self) -> bool:
        """Whether there is one position, so that each row and direction has just one outer product."""
        return self.a.shape[1] == 1

    def dense(self) -> Tensor:
        if self.has_one_position:
            return self.g.mT * self.a[:, None]
        return (self.g.mT.flatten(1, 2) @ self.a).unflatten(1, (self.g.shape[1], -1))

    def write(self, out: Tensor) -> None:
        if self.has_one_position and not self.a.requires_grad and not self.g.requires_grad:
            torch.mul(self.g.mT, self.a[:, None], out=out)
        else:
            super().write(out)

    def to(self, dtype: torch.dtype) -> Block:
        return LayerBlock(self.indices, self.a.to(dtype), self.g.to(dtype), self.convolution)

    def gram_diagonal(self, n_betas: int) -> Tensor:
        if not self.has_one_position:
            return super().gram_diagonal(n_betas)
        return self._output_squares(n_betas)[:, :, 0].mT @ self.a[:, 0].square()

    def jvp(self, vectors: Tensor) -> Tensor:
        return torch.einsum("nkto,snto->snk", self.g, torch.einsum("nti,soi->snto", self.a, vectors))

    def vjp(self, vectors: Tensor) -> Tensor:
        return torch.einsum("snto,nti->soi", torch.einsum("nkto,snk->snto", self.g, vectors), self.a)

    def kronecker_factors(self, n_betas: int) -> list[Tensor]:
        """Return this batch's terms of the Kronecker factors.

        They are the sum of g g' [n_betas, O, O], the sum of a a' [I, I], and the number of terms in the second sum.
        """
        a = self.a.flatten(0, 1)
        output_factor = self._output_factor(n_betas)
        if self.convolution:
            return [output_factor, symmetric_product(a), a.new_full((), len(a), dtype=torch.int64)]
        # Padding and ignored rows affect no output, so their inputs must not enter the mean of a a'.
        counted = self._affects_output().flatten()
        # A GPU always masks, because reading `counted.all()` would wait for the device.
        if not (a.is_cpu and counted.all()):
            a = a.where(counted[:, None], 0)
        return [output_factor, symmetric_product(a), counted.sum()]

    def covariance(self, variances: Tensor, left: Tensor | None, right: Tensor | None, group: int) -> Tensor:
        a = self.a if right is None else self.a @ right
        g = self.g if left is None else self.g @ left
        if not self.has_one_position:
            return Block.covariance(LayerBlock(self.indices, a, g), variances, None, None, group)
        return grouped_product(g[:, :, 0] * (a.square() @ variances.T), g[:, :, 0], group)

    def _output_squares(self, n_betas: int) -> Tensor:
        """Return the squares of g, summed over each beta's directions, [n_betas, n, T, O]."""
        return split_by_beta(self.g.square(), n_betas).sum(2)

    def _output_factor(self, n_betas: int) -> Tensor:
        """Return the sum of g g' for each beta, [n_betas, O, O]."""
        if self.convolution:
            return split_by_beta(self.g.mT @ self.g, n_betas).sum((1, 2))
        return torch.stack([symmetric_product(g.flatten(0, 2)) for g in split_by_beta(self.g, n_betas)])

    def _affects_output(self) -> Tensor:
        """Return whether each position of each row has any gradient that is not zero."""
        return (self.g.amax(-1) != 0).logical_or_(self.g.amin(-1) != 0).any(1)


class HeadBlock(LayerBlock):
    """The block of a linear layer whose output is the network's output.

    Here g equals the directions, so it takes no backward pass. Most sums come straight from `hessian_sqrt`, without
    forming g, which has about n C^2 entries for C classes.
    """

    def __init__(self, indices: Tensor, a: Tensor, hessian_sqrt: HessianSqrt) -> None:
        self.indices = indices
        self.a = a
        self.hessian_sqrt = hessian_sqrt
        self.convolution = False

    @cached_property
    def g(self) -> Tensor:  # type: ignore[override]
        return self.hessian_sqrt.dense()[:, :, None]

    def vjp(self, vectors: Tensor) -> Tensor:
        return self.hessian_sqrt.mix(vectors.transpose(0, 1)).permute(1, 2, 0) @ self.a[:, 0]

    def covariance(self, variances: Tensor, left: Tensor | None, right: Tensor | None, group: int) -> Tensor:
        if not isinstance(self.hessian_sqrt, IdentitySqrt):
            return super().covariance(variances, left, right, group)
        a = self.a if right is None else self.a @ right
        # [n, O]: the variances of the outputs in the basis `left`, in which they are independent.
        rotated_variances = a[:, 0].square() @ variances.T
        if left is None:
            return torch.diag_embed(rotated_variances.unflatten(1, (-1, group)))
        if group == 1:
            return (rotated_variances @ left.square().T)[..., None, None]
        return ((left * rotated_variances[:, None]) @ left.T)[:, None]

    def _output_squares(self, n_betas: int) -> Tensor:
        return self.hessian_sqrt.diagonal()[None, :, None] if n_betas == 1 else super()._output_squares(n_betas)

    def _output_factor(self, n_betas: int) -> Tensor:
        return self.hessian_sqrt.total()[None] if n_betas == 1 else super()._output_factor(n_betas)

    def _affects_output(self) -> Tensor:
        return self.hessian_sqrt.diagonal().amax(1) > 0


class ImageHeadBlock(LayerBlock):
    """The block of a convolution whose output [n, O, *pixels] is the network's, with one direction for each entry.

    A direction then reaches one row of the weights through one patch, so no backward pass and no g is needed.
    `scales` [n, O, T] has the length of each direction. There must be several pixels.
    """

    def __init__(self, indices: Tensor, a: Tensor, scales: Tensor) -> None:
        self.indices = indices
        self.a = a
        self.scales = scales
        self.convolution = True

    def dense(self) -> Tensor:
        by_channel = torch.diag_embed(self.scales.mT, dim1=1, dim2=3)  # [n, O, T, O]
        return (by_channel[..., None] * self.a[:, None, :, None]).flatten(1, 2)

    def to(self, dtype: torch.dtype) -> Block:
        return ImageHeadBlock(self.indices, self.a.to(dtype), self.scales.to(dtype))

    def jvp(self, vectors: Tensor) -> Tensor:
        return (torch.einsum("nti,soi->snot", self.a, vectors) * self.scales).flatten(2)

    def vjp(self, vectors: Tensor) -> Tensor:
        return torch.einsum("snot,nti->soi", vectors.unflatten(2, self.scales.shape[1:]) * self.scales, self.a)

    def covariance(self, variances: Tensor, left: Tensor | None, right: Tensor | None, group: int) -> Tensor:
        return Block.covariance(self, variances, left, right, group)

    def _output_factor(self, n_betas: int) -> Tensor:
        return torch.diag_embed(self.scales.square().unflatten(2, (-1, n_betas)).sum((0, 2)).T)


@dataclass(frozen=True)
class Jacobian:
    """The gradients [n, K, P] of each row's outputs along K directions.

    Attributes
    ----------
    blocks : list of Block
        Together they cover every free weight once.
    rows, count : int
        The number of rows, n, and the number of directions in each row, K.
    """

    blocks: list[Block]
    rows: int
    count: int
    dtype: torch.dtype = torch.float64

    @property
    def order(self) -> Tensor:
        """For each column of `matrix()`, the index of its weight in the flat vector, [P]."""
        return torch.cat([block.indices.flatten() for block in self.blocks])

    @property
    def size(self) -> int:
        """The number of weights, P."""
        return sum(block.indices.numel() for block in self.blocks)

    def to(self, dtype: torch.dtype) -> "Jacobian":
        return Jacobian([block.to(dtype) for block in self.blocks], self.rows, self.count, dtype)

    def matrix(self) -> Tensor:
        """Return every entry, [n, K, P] in float64. The columns are in the blocks' order, which `order` gives."""
        matrix = self.blocks[0].indices.new_empty(self.rows, self.count, self.size, dtype=torch.float64)
        start = 0
        for block in self.blocks:
            stop = start + block.indices.numel()
            block.to(torch.float64).write(matrix[:, :, start:stop].unflatten(2, block.indices.shape))
            start = stop
        return matrix

    def jvp(self, vectors: Tensor) -> Tensor:
        """Return J v [S, n, K] for vectors [S, P]."""
        return torch.stack([block.jvp(vectors[:, block.indices]) for block in self.blocks]).sum(0)

    def vjp(self, vectors: Tensor) -> Tensor:
        """Return J'u [S, P] for vectors [S, n, K]."""
        products = vectors.new_empty(len(vectors), self.size)
        for block in self.blocks:
            products[:, block.indices] = block.vjp(vectors)
        return products
