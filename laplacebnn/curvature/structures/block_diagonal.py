"""What the Kronecker and diagonal structures share: a curvature with no terms between its blocks.

A block covers an [O, I] matrix of weights, and its `indices` say where those are in the weight vector.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from laplacebnn.core.random import normal
from laplacebnn.core.saving.serialize import State
from laplacebnn.curvature.heads import EigenHeadCovariance, HeadCovariance
from laplacebnn.curvature.jacobians.blocks import FactoredCovariance, HeadBlock, Jacobian
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.matrices import Curvature, PosteriorPrecision
from laplacebnn.curvature.structures.base import Structure
from laplacebnn.model.model import Model


@dataclass(eq=False)
class Eigenbasis:
    """One block's posterior, as W = left Z right' with independent entries in Z [O, I].

    Attributes
    ----------
    indices : Tensor [O, I]
    ratio : Tensor [O, I]
        The data's precision of each entry of Z, divided by the prior's: lambda / alpha.
    prior_variance : Tensor or float
    left, right : Tensor [O, O] and [I, I], or None for the identity
    variances : Tensor [O, I]
        The posterior variance of each entry of Z.
    """

    indices: Tensor
    ratio: Tensor
    prior_variance: Tensor | float
    left: Tensor | None = None
    right: Tensor | None = None

    def __post_init__(self) -> None:
        self.variances = self.prior_variance / (1 + self.ratio)

    def project(self, matrices: Tensor) -> Tensor:
        """Return left' M right, for matrices [..., O, I]."""
        if self.left is None or self.right is None:
            return matrices
        return self.left.T.double() @ matrices @ self.right.double()

    def expand(self, matrices: Tensor, power: int = 1) -> Tensor:
        """Return left Z right'. With `power` 2, turn the variances of Z into those of W."""
        if self.left is None or self.right is None:
            return matrices
        return self.left.double() ** power @ matrices @ self.right.T.double() ** power


@dataclass(frozen=True, eq=False)
class CurvatureBlock(ABC):
    """One diagonal block of H, for the [O, I] weights at `indices`. Its other fields are sums over the rows."""

    indices: Tensor

    @abstractmethod
    def eigenvalues(self, betas: Tensor) -> Tensor:
        """Return the eigenvalues [O, I] of this block of beta H, at betas [n_betas]."""

    @abstractmethod
    def eigenbasis(self, prior_precision: Tensor, betas: Tensor) -> Eigenbasis:
        """Diagonalise this block of A = diag(alpha) + beta H. `prior_precision` [P] has every weight's alpha."""

    @abstractmethod
    def gamma(self, basis: Eigenbasis, prior_precision: Tensor, betas: Tensor) -> tuple[Tensor, Tensor]:
        """Return the diagonal [O, I] of A^-1 beta H, and its trace by beta [n_betas]. `basis` is its `eigenbasis`."""

    @abstractmethod
    def matvec(self, matrices: Tensor, betas: Tensor) -> Tensor:
        """Return beta H v, from [S, O, I] to [S, O, I]."""

    def tensors(self) -> list[Tensor]:
        """Return the sums over rows that define the block: its fields after `indices`."""
        return [getattr(self, field.name) for field in fields(self)[1:]]

    def warning(self, prior_precision: Tensor, betas: Tensor) -> str | None:
        """Return the reason, if any, why this block may give wrong error bars."""
        return None

    def __add__(self, other: Self) -> Self:
        sums = [own + theirs for own, theirs in zip(self.tensors(), other.tensors())]
        return type(self)(self.indices, *sums)


@dataclass(frozen=True, eq=False)
class DiagonalBlock(CurvatureBlock):
    """The `diagonal` [n_betas, O, I] of one block of H."""

    diagonal: Tensor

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


class BlockStructure(Structure):
    """A structure that keeps a `DiagonalBlock` or a `factored_block` for each block of the Jacobians."""

    factored_block: ClassVar[type[CurvatureBlock]]

    def of_sums(self, jacobians: JacobianProvider, sums: Sequence[Sequence[Tensor]], description: str) -> Curvature:
        """Return the curvature whose blocks have these `tensors()`. A diagonal block has only one."""
        blocks = [
            (DiagonalBlock if len(tensors) == 1 else self.factored_block)(indices, *tensors)
            for indices, tensors in zip(jacobians.indices, sums, strict=True)
        ]
        return BlockDiagonal(jacobians, blocks, description)

    def restore(self, state: State, jacobians: JacobianProvider) -> Curvature:
        return self.of_sums(jacobians, state["blocks"], state["description"])


class BlockDiagonal(Curvature):
    """H as one `CurvatureBlock` for each block of the Jacobians."""

    def __init__(self, jacobians: JacobianProvider, blocks: Sequence[CurvatureBlock], description: str) -> None:
        self.jacobians = jacobians
        self.blocks = blocks
        self.description = description

    def factor(self, prior_precision: Tensor, betas: Tensor) -> PosteriorPrecision:
        return BlockDiagonalPrecision(self.blocks, prior_precision, betas)

    def eigenvalues(self, betas: Tensor) -> Tensor:
        return torch.cat([block.eigenvalues(betas).flatten() for block in self.blocks])

    def matvec(self, vectors: Tensor, betas: Tensor) -> Tensor:
        product = torch.empty_like(vectors)
        for block in self.blocks:
            product[:, block.indices] = block.matvec(vectors[:, block.indices], betas)
        return product

    def __add__(self, other: "BlockDiagonal") -> Curvature:
        blocks = [own + theirs for own, theirs in zip(self.blocks, other.blocks)]
        return BlockDiagonal(self.jacobians, blocks, self.description)

    def warnings(self, model: Model, betas: Tensor) -> list[str]:
        for block in self.blocks:
            if message := block.warning(model.prior_precision, betas):
                return [message]
        return []

    def to_state(self) -> State:
        return {"form": "blocks", "blocks": [block.tensors() for block in self.blocks], "description": self.description}


class BlockDiagonalPrecision(PosteriorPrecision):
    """A, with each block diagonalised on its own."""

    def __init__(self, blocks: Sequence[CurvatureBlock], prior_precision: Tensor, betas: Tensor) -> None:
        self._blocks = blocks
        self._prior_precision = prior_precision
        self._betas = betas
        self._bases = [block.eigenbasis(prior_precision, betas) for block in blocks]

    def _assemble(self, pieces: Sequence[Tensor]) -> Tensor:
        """Return vectors [..., P] from one piece [..., O, I] for each block."""
        whole = self._prior_precision.new_empty(*pieces[0].shape[:-2], len(self._prior_precision))
        for basis, piece in zip(self._bases, pieces):
            whole[..., basis.indices] = piece
        return whole

    def log_det_ratio(self) -> Tensor:
        return torch.stack([basis.ratio.log1p().sum() for basis in self._bases]).sum()

    def gamma(self) -> tuple[Tensor, Tensor]:
        gammas = [
            block.gamma(basis, self._prior_precision, self._betas) for block, basis in zip(self._blocks, self._bases)
        ]
        by_weight, by_beta = zip(*gammas)
        return self._assemble(by_weight), torch.stack(by_beta).sum(0)

    def solve(self, vectors: Tensor) -> Tensor:
        pieces = [basis.expand(basis.project(vectors[:, basis.indices]) * basis.variances) for basis in self._bases]
        return self._assemble(pieces)

    def sample(self, count: int) -> Tensor:
        draws = (normal(basis.variances, count, *basis.indices.shape) * basis.variances.sqrt() for basis in self._bases)
        return self._assemble([basis.expand(draw) for basis, draw in zip(self._bases, draws)])

    def variances(self) -> Tensor:
        return self._assemble([basis.expand(basis.variances, 2) for basis in self._bases])

    def output_covariance(self, jacobian: Jacobian, block_size: int) -> Tensor:
        def cast(tensor: Tensor | None) -> Any:
            return None if tensor is None else tensor.to(jacobian.dtype)

        terms = (
            block.covariance(cast(basis.variances), cast(basis.left), cast(basis.right), block_size)
            for block, basis in zip(jacobian.blocks, self._bases)
        )
        return sum(terms, next(terms))

    def factored_output_covariance(self, jacobian: Jacobian) -> FactoredCovariance | None:
        head, *others = jacobian.blocks
        if others or not isinstance(head, HeadBlock):
            return None
        basis = self._bases[0]
        return head.factored_covariance(basis.variances.to(jacobian.dtype), basis.left, basis.right)

    def head_covariance(self, indices: Tensor, has_bias: bool, dtype: torch.dtype) -> HeadCovariance:
        (basis,) = self._bases
        return EigenHeadCovariance(basis.variances, basis.left, basis.right, has_bias, dtype)
