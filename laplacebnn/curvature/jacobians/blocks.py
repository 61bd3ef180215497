"""A batch's Jacobian, held block by block in the cheapest form that each block has.

Throughout, n counts rows, K directions among a row's outputs, and T the positions at which a layer is
applied. A block covers an [O, I] matrix of weights, and its `columns` say where they are in the flat vector.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from laplacebnn.likelihoods.hessian_sqrt import HessianSqrt, IdentitySqrt

STRIP = 128


def symmetric_product(rows: Tensor) -> Tensor:
    """rows' rows, from the strips of its upper triangle. torch has no syrk."""
    size = rows.shape[1]
    if size < 2 * STRIP or len(rows) < STRIP // 2:
        return rows.T @ rows
    product, width = rows.new_empty(size, size), max(STRIP, size // 8)
    for start in range(0, size, width):
        stop = start + width
        torch.mm(rows[:, start:stop].T, rows[:, start:], out=product[start:stop, start:])
        product[stop:, start:stop] = product[start:stop, stop:].T
    return product


def grouped_product(left: Tensor, right: Tensor, group: int) -> Tensor:
    """The diagonal blocks [n, K / group, group, group] of each row's left right', from [n, K, p]."""
    if group == 1:
        return (left * right).sum(-1)[..., None, None]
    return left.unflatten(1, (-1, group)) @ right.unflatten(1, (-1, group)).mT


def split_by_beta(values: Tensor, parts: int) -> Tensor:
    """[n, K, ...] as [parts, n, K / parts, ...]. With a beta per output, direction k is in part k mod C."""
    return values.unflatten(1, (-1, parts)).movedim(2, 0)


class Block(ABC):
    indices: Tensor

    @abstractmethod
    def dense(self) -> Tensor:
        """[n, K, O, I]."""

    @abstractmethod
    def to(self, dtype: torch.dtype) -> "Block": ...

    def write(self, out: Tensor) -> None:
        out.copy_(self.dense())

    def squares(self, parts: int) -> Tensor:
        """The diagonal of J'J, [parts, O, I]."""
        return split_by_beta(self.dense().square(), parts).sum((1, 2))

    def jvp(self, vectors: Tensor) -> Tensor:
        """J v, from [S, O, I] to [S, n, K]."""
        values = self.dense()
        return (vectors.flatten(1) @ values.flatten(2).flatten(0, 1).T).view(-1, *values.shape[:2])

    def vjp(self, vectors: Tensor) -> Tensor:
        """J'u, from [S, n, K] to [S, O, I]."""
        return (vectors.flatten(1) @ self.dense().flatten(2).flatten(0, 1)).view(-1, *self.indices.shape)

    def covariance(self, variances: Tensor, left: Tensor | None, right: Tensor | None, group: int) -> Tensor:
        """J V J' of each row, for weights left Z right' with independent Z of these [O, I] variances."""
        values = self.dense() if left is None or right is None else left.T @ self.dense() @ right
        return grouped_product((values * variances).flatten(2), values.flatten(2), group)


class DenseBlock(Block):
    def __init__(self, indices: Tensor, values: Tensor) -> None:
        self.indices, self.values = indices, values

    def dense(self) -> Tensor:
        return self.values

    def to(self, dtype: torch.dtype) -> Block:
        return DenseBlock(self.indices, self.values.to(dtype))


class LayerBlock(Block):
    """A linear map's Jacobian: the sum over positions of g a'.

    `a` [n, T, I] is its input, with a column of ones for a bias, and `g` [n, K, T, O] is the gradient of
    each direction at its output.
    """

    def __init__(self, indices: Tensor, a: Tensor, g: Tensor, convolution: bool = False) -> None:
        self.indices, self.a, self.g, self.convolution = indices, a, g, convolution

    @property
    def single(self) -> bool:
        return self.a.shape[1] == 1

    def dense(self) -> Tensor:
        if self.single:
            return self.g.mT * self.a[:, None]
        return (self.g.mT.flatten(1, 2) @ self.a).unflatten(1, (self.g.shape[1], -1))

    def write(self, out: Tensor) -> None:
        if self.single and not self.a.requires_grad and not self.g.requires_grad:
            torch.mul(self.g.mT, self.a[:, None], out=out)
        else:
            super().write(out)

    def to(self, dtype: torch.dtype) -> Block:
        return LayerBlock(self.indices, self.a.to(dtype), self.g.to(dtype), self.convolution)

    def _output_squares(self, parts: int) -> Tensor:
        """[parts, n, T, O]."""
        return split_by_beta(self.g.square(), parts).sum(2)

    def squares(self, parts: int) -> Tensor:
        if not self.single:
            return super().squares(parts)
        return self._output_squares(parts)[:, :, 0].mT @ self.a[:, 0].square()

    def jvp(self, vectors: Tensor) -> Tensor:
        return torch.einsum("nkto,snto->snk", self.g, torch.einsum("nti,soi->snto", self.a, vectors))

    def vjp(self, vectors: Tensor) -> Tensor:
        return torch.einsum("snto,nti->soi", torch.einsum("nkto,snk->snto", self.g, vectors), self.a)

    def _output_factor(self, parts: int) -> Tensor:
        if self.convolution:
            return split_by_beta(self.g.mT @ self.g, parts).sum((1, 2))
        return torch.stack([symmetric_product(g.flatten(0, 2)) for g in split_by_beta(self.g, parts)])

    def factors(self, parts: int) -> list[Tensor]:
        """The sums of g g' [parts, O, O] and of a a' [I, I], and how many terms the second has."""
        a, outputs = self.a.flatten(0, 1), self._output_factor(parts)
        if not self.convolution:
            # Padding and ignored rows reach no output, so their inputs must not enter the mean.
            counted = self._reaches_output().flatten()
            # On a GPU, asking whether all count would wait for it.
            a = a if a.is_cpu and counted.all() else a.where(counted[:, None], 0)
            return [outputs, symmetric_product(a), counted.sum()]
        return [outputs, symmetric_product(a), a.new_full((), len(a), dtype=torch.int64)]

    def _reaches_output(self) -> Tensor:
        return (self.g.amax(-1) != 0).logical_or_(self.g.amin(-1) != 0).any(1)

    def covariance(self, variances: Tensor, left: Tensor | None, right: Tensor | None, group: int) -> Tensor:
        a = self.a if right is None else self.a @ right
        g = self.g if left is None else self.g @ left
        if not self.single:
            return Block.covariance(LayerBlock(self.indices, a, g), variances, None, None, group)
        return grouped_product(g[:, :, 0] * (a.square() @ variances.T), g[:, :, 0], group)


class HeadBlock(LayerBlock):
    """The layer whose output is the network's. Its g is the root itself, so it is seldom written out."""

    def __init__(self, indices: Tensor, a: Tensor, root: HessianSqrt) -> None:
        self.indices, self.a, self.root, self.convolution = indices, a, root, False

    @cached_property
    def g(self) -> Tensor:  # type: ignore[override]
        return self.root.dense()[:, :, None]

    def _output_squares(self, parts: int) -> Tensor:
        return self.root.diagonal()[None, :, None] if parts == 1 else super()._output_squares(parts)

    def _output_factor(self, parts: int) -> Tensor:
        return self.root.total()[None] if parts == 1 else super()._output_factor(parts)

    def _reaches_output(self) -> Tensor:
        return self.root.diagonal().amax(1) > 0

    def vjp(self, vectors: Tensor) -> Tensor:
        return self.root.mix(vectors.transpose(0, 1)).permute(1, 2, 0) @ self.a[:, 0]

    def covariance(self, variances: Tensor, left: Tensor | None, right: Tensor | None, group: int) -> Tensor:
        if not isinstance(self.root, IdentitySqrt):
            return super().covariance(variances, left, right, group)
        spread = (self.a if right is None else self.a @ right)[:, 0].square() @ variances.T
        if left is None:
            return torch.diag_embed(spread.unflatten(1, (-1, group)))
        if group == 1:
            return (spread @ left.square().T)[..., None, None]
        return ((left * spread[:, None]) @ left.T)[:, None]


@dataclass(frozen=True)
class Jacobian:
    """The derivatives [n, K, P] of K directions in each row's outputs. The blocks cover every weight once."""

    blocks: list[Block]
    rows: int
    count: int
    dtype: torch.dtype = torch.float64

    @property
    def order(self) -> Tensor:
        """The weight behind each column of `matrix`."""
        return torch.cat([block.indices.flatten() for block in self.blocks])

    @property
    def size(self) -> int:
        return sum(block.indices.numel() for block in self.blocks)

    def to(self, dtype: torch.dtype) -> "Jacobian":
        return Jacobian([block.to(dtype) for block in self.blocks], self.rows, self.count, dtype)

    def matrix(self) -> Tensor:
        """[n, K, P] in float64, with its indices in the blocks' order."""
        matrix = self.blocks[0].indices.new_empty(self.rows, self.count, self.size, dtype=torch.float64)
        start = 0
        for block in self.blocks:
            stop = start + block.indices.numel()
            block.to(torch.float64).write(matrix[:, :, start:stop].unflatten(2, block.indices.shape))
            start = stop
        return matrix

    def jvp(self, vectors: Tensor) -> Tensor:
        """J v, from [S, P] to [S, n, K]."""
        return torch.stack([block.jvp(vectors[:, block.indices]) for block in self.blocks]).sum(0)

    def vjp(self, vectors: Tensor) -> Tensor:
        """J'u, from [S, n, K] to [S, P]."""
        pulled = vectors.new_empty(len(vectors), self.size)
        for block in self.blocks:
            pulled[:, block.indices] = block.vjp(vectors)
        return pulled
