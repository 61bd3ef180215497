"""A batch's Jacobian, stored block by block, each block in its cheapest form.

A block covers an [O, I] matrix of weights. The package's docstring explains the letters in the shapes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.memory import cache_rows
from laplacebnn.likelihoods.general.hessian_sqrt import HessianSqrt, IdentitySqrt

#: The width of the strips in which `symmetric_product` works is a multiple of this, which fills BLAS's registers.
_STRIP_UNIT = 48
#: With fewer rows than this, mirroring the strips costs more than they save.
_MIN_STRIP_ROWS = 128


def symmetric_product(rows: Tensor) -> Tensor:
    """Return ``rows.T @ rows``.

    For a large matrix, only the lower triangle is computed, in strips, and then mirrored. That saves nearly half
    of the work, as BLAS's syrk would if torch offered it.
    """
    size = rows.shape[1]
    if size < 2 * _STRIP_UNIT or len(rows) < _MIN_STRIP_ROWS:
        return rows.T @ rows
    product = rows.new_empty(size, size)
    width = _STRIP_UNIT * math.ceil(size / (_STRIP_UNIT * 8))  # at most 8 strips
    strips = [slice(start, start + width) for start in range(0, size, width)]
    # Every strip reads the rows again, so they are taken in pieces that stay in the cache.
    # But each piece is a pass over the product, so none is very short.
    for index, piece in enumerate(rows.split(max(768, cache_rows(size // 2, rows.device)))):
        for strip in strips:
            out = product[strip.start :, strip]
            torch.addmm(out, piece[:, strip.start :].T, piece[:, strip], beta=min(index, 1), out=out)
    for strip in strips:
        product[strip, strip.stop :] = product[strip.stop :, strip].T
    return product


def _pair_products(columns: Tensor) -> Tensor:
    """Return the products [m (m // 2 + 1), n] of each unordered pair of the m `columns` [K, m, n], summed over K.

    Row d m + i pairs column i with column i + d, counted round in a circle.
    """
    size = columns.shape[1]
    circle = torch.cat([columns, columns[:, : size // 2]], 1)
    shifted = circle.unfold(1, size, 1).mT
    products = torch.mul(shifted[0], circle[0, :size], out=circle.new_empty(shifted.shape[1:]))
    for later, own in zip(shifted[1:], circle[1:, :size]):
        products.addcmul_(later, own)
    return products.flatten(0, 1)


def _pair_rows(size: int, device: torch.device) -> Tensor:
    """Return the row of `_pair_products` for each ordered pair of `size` columns, [size * size]."""
    first = torch.arange(size, device=device)
    distance = (first - first[:, None]) % size
    rows = distance * size + first[:, None]
    return rows.minimum(rows.T).flatten()


def grouped_product(left: Tensor, right: Tensor, group: int) -> Tensor:
    """Return the diagonal blocks [n, K / group, group, group] of ``left @ right.mT``, where both are [n, K, p]."""
    if group == 1:
        return (left * right).sum(-1)[..., None, None]
    return left.unflatten(1, (-1, group)) @ right.unflatten(1, (-1, group)).mT


def split_by_beta(values: Tensor, n_betas: int) -> Tensor:
    """Rearrange [n, K, ...] as [n_betas, n, K / n_betas, ...]. Direction k belongs to beta number k mod n_betas."""
    return values.unflatten(1, (-1, n_betas)).movedim(2, 0)


class FactoredCovariance(NamedTuple):
    """The covariances of rows whose O outputs are independent in one basis, which all the rows share.

    Attributes
    ----------
    variances : Tensor [n, O]
        The variances along the basis vectors.
    basis : Tensor [O, O], or None for the identity
    """

    variances: Tensor
    basis: Tensor | None

    def blocks(self, group: int) -> Tensor:
        """Return the diagonal blocks [n, O / group, group, group] of each row's covariance. `group` is 1 or O."""
        if self.basis is None:
            return torch.diag_embed(self.variances.unflatten(1, (-1, group)))
        if group == 1:
            return (self.variances @ self.basis.square().T)[..., None, None]
        return ((self.basis * self.variances[:, None]) @ self.basis.T.contiguous())[:, None]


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
    def map(self, function: Callable[[Tensor], Tensor]) -> "Block":
        """Return the block with `function` applied to each of its tensors [n, ...], as to cast them or take rows."""

    def write(self, out: Tensor) -> None:
        """Write `dense()` into `out` [n, K, O, I]."""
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

    def map(self, function: Callable[[Tensor], Tensor]) -> Block:
        return DenseBlock(self.indices, function(self.values))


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

    def map(self, function: Callable[[Tensor], Tensor]) -> Block:
        return LayerBlock(self.indices, function(self.a), function(self.g), self.convolution)

    @property
    def has_quick_gram(self) -> bool:
        """Whether `gram` is quicker than multiplying out the block's Jacobian."""
        if not self.has_one_position or min(self.indices.shape) < 8:  # forming pairs would cost more than it saves
            return False
        # Putting the entries in order takes a few passes over the result, which only many rows repay.
        return 256 <= self.indices.numel() <= self.g.shape[:2].numel()

    def gram(self) -> Tensor:
        """Return J'J as [O, I, O, I], for a block with one position.

        It is the sum of the Kronecker products of g g' and a a'. Both are symmetric, so only a quarter of its
        entries are distinct, and the directions can be summed before the product.
        """
        n_outputs, n_inputs = self.indices.shape
        device = self.a.device
        step = max(_MIN_STRIP_ROWS, cache_rows((n_outputs**2 + n_inputs**2) // 4, device))
        pieces = zip(self.g[:, :, 0].permute(1, 2, 0).split(step, 2), self.a.permute(1, 2, 0).split(step, 2))
        distinct = self.a.new_zeros(n_inputs * (n_inputs // 2 + 1), n_outputs * (n_outputs // 2 + 1))
        for g, a in pieces:
            torch.addmm(distinct, _pair_products(a), _pair_products(g).T, out=distinct)
        by_output_pair = distinct.index_select(0, _pair_rows(n_inputs, device)).T.contiguous()
        every = by_output_pair.index_select(0, _pair_rows(n_outputs, device))
        return every.view(n_outputs, n_outputs, n_inputs, n_inputs).transpose(1, 2)

    def gram_diagonal(self, n_betas: int) -> Tensor:
        if self.has_one_position:
            return self._output_squares(n_betas)[:, :, 0].mT @ self.a[:, 0].square()
        count = self.g.shape[1]
        n_outputs, n_inputs = self.indices.shape
        step = cache_rows(count * n_outputs * n_inputs, self.a.device)
        total = self.a.new_zeros(n_inputs, count * n_outputs)
        for a, g in zip(self.a.split(step), self.g.split(step)):
            total += (a.mT @ g.transpose(1, 2).flatten(2)).square_().sum(0)
        return total.view(n_inputs, -1, n_betas, n_outputs).sum(1).permute(1, 2, 0).contiguous()

    def jvp(self, vectors: Tensor) -> Tensor:
        return torch.einsum("nkto,snto->snk", self.g, torch.einsum("nti,soi->snto", self.a, vectors))

    def vjp(self, vectors: Tensor) -> Tensor:
        return torch.einsum("snto,nti->soi", torch.einsum("nkto,snk->snto", self.g, vectors), self.a)

    def kronecker_factors(self, n_betas: int, row_weights: Tensor | None = None) -> list[Tensor]:
        """Return this batch's terms of the Kronecker factors.

        They are the sum of g g' [n_betas, O, O], the sum of a a' [I, I], and the number of terms in the second sum.
        """
        a = self.a.flatten(0, 1)
        output_factor = self._output_factor(n_betas)
        if row_weights is not None:
            weights = row_weights.to(a).repeat_interleave(self.a.shape[1])
            if not self.convolution:
                weights = weights * self._affects_output().flatten()
            return [output_factor, symmetric_product(a * weights.sqrt()[:, None]), weights.sum(dtype=torch.float64)]
        if self.convolution:
            return [output_factor, symmetric_product(a), a.new_full((), len(a), dtype=torch.float64)]
        # Padding and ignored rows affect no output, so their inputs must not enter the mean of a a'.
        counted = self._affects_output().flatten()
        # A GPU always masks, because reading `counted.all()` would wait for the device.
        if not (a.is_cpu and counted.all()):
            a = a.where(counted[:, None], 0)
        return [output_factor, symmetric_product(a), counted.sum(dtype=torch.float64)]

    def covariance(self, variances: Tensor, left: Tensor | None, right: Tensor | None, group: int) -> Tensor:
        if not self.has_one_position:
            values = self._rotated(left, right)
            return grouped_product((values * variances).flatten(2), values.flatten(2), group)
        a = self.a if right is None else self.a @ right
        g = self.g if left is None else self.g @ left
        return grouped_product(g[:, :, 0] * (a.square() @ variances.T), g[:, :, 0], group)

    def _rotated(self, left: Tensor | None, right: Tensor | None) -> Tensor:
        """Return ``left.T @ dense() @ right``. Each side acts on a factor or on the product, whichever is smaller."""
        if left is None or right is None:
            return self.dense()
        _, count, positions, n_outputs = self.g.shape
        right_first = positions < count * n_outputs
        left_first = positions < self.a.shape[2]
        a = self.a @ right if right_first else self.a
        g = (left.T @ self.g.mT).mT if left_first else self.g
        values = LayerBlock(self.indices, a, g).dense()
        values = values if right_first else values @ right
        if left_first:
            return values
        # For a thin layer, such as an adapter, one product for all the rows reads `left` only once.
        return (values.mT.contiguous() @ left).mT if values.shape[-1] < n_outputs else left.T @ values

    def _output_squares(self, n_betas: int) -> Tensor:
        """Return the squares of g, summed over each beta's directions, [n_betas, n, T, O]."""
        first, *others = split_by_beta(self.g, n_betas).unbind(2)
        total = first.square()
        for g in others:
            total.addcmul_(g, g)
        return total

    def _output_factor(self, n_betas: int) -> Tensor:
        """Return the sum of g g' for each beta, [n_betas, O, O]."""
        if self.convolution:
            return split_by_beta(self.g.mT @ self.g, n_betas).sum((1, 2))
        return torch.stack([symmetric_product(g.flatten(0, 2)) for g in split_by_beta(self.g, n_betas)])

    def _affects_output(self) -> Tensor:
        """Return whether each position of each row has any gradient that is not zero."""
        first = self.g[:, 0].abs().amax(-1) != 0
        if first.is_cpu and first.all():  # as is usual, which saves reading the other directions
            return first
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
        return self.factored_covariance(variances, left, right).blocks(group)

    def factored_covariance(self, variances: Tensor, left: Tensor | None, right: Tensor | None) -> FactoredCovariance:
        """Return the covariance of each row's outputs, whatever the directions. See `Block.covariance`."""
        a = self.a if right is None else self.a @ right
        return FactoredCovariance(a[:, 0].square() @ variances.T, left)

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

    def map(self, function: Callable[[Tensor], Tensor]) -> Block:
        return ImageHeadBlock(self.indices, function(self.a), function(self.scales))

    def gram_diagonal(self, n_betas: int) -> Tensor:
        return Block.gram_diagonal(self, n_betas)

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
    row_weights : Tensor [n] or None
        How often each row counts, for a mean over the rows. The directions have their square roots already.
    """

    blocks: list[Block]
    rows: int
    count: int
    dtype: torch.dtype = torch.float64
    row_weights: Tensor | None = None

    @property
    def order(self) -> Tensor:
        """For each column of `matrix()`, the index of its weight in the flat vector, [P]."""
        return torch.cat([block.indices.flatten() for block in self.blocks])

    @property
    def size(self) -> int:
        """The number of weights, P."""
        return sum(block.indices.numel() for block in self.blocks)

    @property
    def numel(self) -> int:
        """The numbers that a `compact` one holds."""
        held = ([own.a, own.g] if isinstance(own, LayerBlock) else [own.dense()] for own in self.blocks)
        return sum(tensor.numel() for tensors in held for tensor in tensors)

    def to(self, dtype: torch.dtype) -> "Jacobian":
        return replace(self, blocks=[block.map(lambda tensor: tensor.to(dtype)) for block in self.blocks], dtype=dtype)

    def compact(self) -> "Jacobian":
        """Return the Jacobian with every block either one outer product or dense, as is quickest to multiply by."""
        blocks = [
            block if getattr(block, "has_one_position", False) else DenseBlock(block.indices, block.dense())
            for block in self.blocks
        ]
        return Jacobian(blocks, self.rows, self.count, self.dtype)

    def grouped(self, size: int) -> "Jacobian":
        """Return the Jacobian in which each `size` consecutive rows are the directions of one row."""
        if size == 1:
            return self
        rows = self.rows // size
        blocks: list[Block] = [
            DenseBlock(b.indices, b.dense().reshape(rows, -1, *b.indices.shape)) for b in self.blocks
        ]
        return Jacobian(blocks, rows, size * self.count, self.dtype)

    def matrix(self) -> Tensor:
        """Return every entry, [n, K, P] in float64. The columns are in the blocks' order, which `order` gives."""
        matrix = self.blocks[0].indices.new_empty(self.rows, self.count, self.size, dtype=torch.float64)
        start = 0
        for block in self.blocks:
            stop = start + block.indices.numel()
            block.map(Tensor.double).write(matrix[:, :, start:stop].unflatten(2, block.indices.shape))
            start = stop
        return matrix

    def gram(self) -> Tensor:
        """Return J'J [P, P] in float64, summed over the rows and directions, in the order of `matrix()`."""
        rows = self.matrix().flatten(0, 1)
        if not any(isinstance(block, LayerBlock) and block.has_quick_gram for block in self.blocks):
            return symmetric_product(rows)
        product = rows.new_empty(self.size, self.size)
        start = 0
        for block in self.to(torch.float64).blocks:
            stop = start + block.indices.numel()
            own = product[start:stop, start:stop]
            if isinstance(block, LayerBlock) and block.has_quick_gram:
                own.view(*block.indices.shape, *block.indices.shape).copy_(block.gram())
            else:
                own.copy_(symmetric_product(rows[:, start:stop]))
            torch.mm(rows[:, stop:].T, rows[:, start:stop], out=product[stop:, start:stop])
            product[start:stop, stop:] = product[stop:, start:stop].T
            start = stop
        return product

    def jvp(self, vectors: Tensor) -> Tensor:
        """Return J v [S, n, K] for vectors [S, P]."""
        return torch.stack([block.jvp(vectors[:, block.indices]) for block in self.blocks]).sum(0)

    def vjp(self, vectors: Tensor) -> Tensor:
        """Return J'u [S, P] for vectors [S, n, K]."""
        products = vectors.new_empty(len(vectors), self.size)
        for block in self.blocks:
            products[:, block.indices] = block.vjp(vectors)
        return products
