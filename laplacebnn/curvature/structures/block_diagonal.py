"""Curvatures with no terms between layers: each block is a Kronecker product, or diagonal."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.curvature.jacobians.blocks import Jacobian
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.structures.base import Curvature, PosteriorPrecision


def _eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenpairs in the matrix's dtype, with dead inputs and outputs split off first.

    Rounding would give those a curvature of eps times the largest, and LAPACK can fail on so many zeros.
    """
    live = matrix.diagonal().nonzero()[:, 0]
    if len(live) == len(matrix):
        values, vectors = torch.linalg.eigh(matrix)
        return values.double().clamp(min=0), vectors
    values, vectors = (
        matrix.new_zeros(len(matrix), dtype=torch.float64),
        torch.diag(matrix.new_ones(len(matrix))),
    )
    values[live], vectors[live[:, None], live] = _eigh(matrix[live][:, live])
    return values, vectors


class Basis(NamedTuple):
    """One block's weights as left Z right', with independent Z. None stands for the identity.

    `ratio` [O, I] is the data's precision in Z over the prior's, and `prior` is the prior's variance.
    """

    indices: Tensor
    ratio: Tensor
    prior: Tensor | float
    left: Tensor | None = None
    right: Tensor | None = None

    @property
    def variances(self) -> Tensor:
        return self.prior / (1 + self.ratio)

    def inward(self, vectors: Tensor) -> Tensor:
        if self.left is None or self.right is None:
            return vectors
        return self.left.T.double() @ vectors @ self.right.double()

    def outward(self, vectors: Tensor, power: int = 1) -> Tensor:
        if self.left is None or self.right is None:
            return vectors
        return self.left.double() ** power @ vectors @ self.right.T.double() ** power


@dataclass(frozen=True, eq=False)
class Diagonal:
    """The diagonal [parts, O, I] of one block."""

    indices: Tensor
    squares: Tensor

    def spectrum(self, scale: Tensor) -> Tensor:
        return torch.tensordot(scale, self.squares.double(), 1)

    def basis(self, precision: Tensor, scale: Tensor) -> Basis:
        prior = 1 / precision[self.indices]
        return Basis(self.indices, self.spectrum(scale) * prior, prior)

    def gamma(self, basis: Basis, precision: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        split_by_beta = scale[:, None, None] * self.squares * basis.variances
        return split_by_beta.sum(0), split_by_beta.sum((1, 2))

    def matvec(self, vectors: Tensor, scale: Tensor) -> Tensor:
        return vectors * self.spectrum(scale)

    def plus(self, other: "Diagonal") -> "Diagonal":
        return Diagonal(self.indices, self.squares + other.squares)


@dataclass(frozen=True, eq=False)
class Kronecker:
    """One layer's block, as the sum of g g' [parts, O, O] times the mean of a a' (Martens and Grosse 2015)."""

    indices: Tensor
    outputs: Tensor
    inputs: Tensor
    count: Tensor

    @cached_property
    def _input_mean(self) -> Tensor:
        return self.inputs / self.count.clamp(min=1)

    @cached_property
    def _input_pairs(self) -> tuple[Tensor, Tensor]:
        return _eigh(self._input_mean)

    @cached_property
    def _output_pairs(self) -> tuple[Tensor, Tensor]:
        return _eigh(self.outputs[0])

    def _scaled_outputs(self, scale: Tensor) -> tuple[Tensor, Tensor]:
        if len(scale) == 1:
            return scale * self._output_pairs[0], self._output_pairs[1]
        return _eigh(torch.tensordot(scale.to(self.outputs), self.outputs, 1))

    def spectrum(self, scale: Tensor) -> Tensor:
        return torch.outer(self._scaled_outputs(scale)[0], self._input_pairs[0])

    def largest(self, scale: Tensor) -> float:
        """About the largest eigenvalue, and never less, with no factorisation."""
        return float(scale @ self.outputs.flatten(1).norm(dim=1).double() * self._input_mean.norm())

    def basis(self, precision: Tensor, scale: Tensor) -> Basis:
        output_values, left = self._scaled_outputs(scale)
        prior = 1 / precision[self.indices[0]]
        if (prior == prior[0]).all():
            input_values, right = self._input_pairs
            return Basis(self.indices, torch.outer(output_values * prior[0], input_values), prior[0], left, right)
        # Standardizer the input factor by the prior gives an alpha per input with no further approximation.
        width = prior.sqrt()
        input_values, right = _eigh(self._input_mean * width * width[:, None])
        right = (right * width[:, None]).to(left)
        return Basis(self.indices, torch.outer(output_values, input_values), 1.0, left, right)

    def gamma(self, basis: Basis, precision: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        assert basis.left is not None and basis.right is not None
        determined = basis.ratio / (1 + basis.ratio)
        overlap = basis.right.double().square() * (basis.prior * precision[self.indices[0], None])
        by_input = overlap @ determined.sum(0) / len(self.indices)
        if len(scale) == 1:
            return by_input.expand(self.indices.shape), determined.sum().reshape(1)
        shares = (scale[:, None] * ((self.outputs @ basis.left) * basis.left).sum(1)).clamp(min=1e-300)
        return by_input.expand(self.indices.shape), shares / shares.sum(0) @ determined.sum(1)

    def matvec(self, vectors: Tensor, scale: Tensor) -> Tensor:
        return torch.tensordot(scale, self.outputs.double(), 1) @ vectors @ self._input_mean.double()

    def plus(self, other: "Kronecker") -> "Kronecker":
        sums = self.outputs + other.outputs, self.inputs + other.inputs, self.count + other.count
        return Kronecker(self.indices, *sums)


class Blockwise(Curvature):
    def __init__(self, jacobians: JacobianProvider, pieces: list[Diagonal | Kronecker], description: str) -> None:
        self.jacobians, self.pieces, self.description = jacobians, pieces, description

    def factor(self, precision: Tensor, scale: Tensor) -> PosteriorPrecision:
        return BlockwiseFactor(self.pieces, precision, scale)

    def spectrum(self, scale: Tensor) -> Tensor:
        return torch.cat([piece.spectrum(scale).flatten() for piece in self.pieces])

    def matvec(self, vectors: Tensor, scale: Tensor) -> Tensor:
        product = torch.empty_like(vectors)
        for piece in self.pieces:
            product[:, piece.indices] = piece.matvec(vectors[:, piece.indices], scale)
        return product

    def plus(self, other: Curvature) -> Curvature:
        assert isinstance(other, Blockwise)
        pieces = [one.plus(two) for one, two in zip(self.pieces, other.pieces)]  # type: ignore[arg-type]
        return Blockwise(self.jacobians, pieces, self.description)


class BlockwiseFactor(PosteriorPrecision):
    def __init__(self, pieces: list[Diagonal | Kronecker], precision: Tensor, scale: Tensor) -> None:
        self._pieces, self._precision, self._scale = pieces, precision, scale
        self._bases = [piece.basis(precision, scale) for piece in pieces]
        self._variances = [basis.variances for basis in self._bases]

    def _assembled(self, pieces: list[Tensor]) -> Tensor:
        whole = self._precision.new_empty(*pieces[0].shape[:-2], len(self._precision))
        for basis, piece in zip(self._bases, pieces):
            whole[..., basis.indices] = piece
        return whole

    def log_det_ratio(self) -> Tensor:
        return torch.stack([basis.ratio.log1p().sum() for basis in self._bases]).sum()

    def gamma(self) -> tuple[Tensor, Tensor]:
        gammas = [p.gamma(basis, self._precision, self._scale) for p, basis in zip(self._pieces, self._bases)]
        return self._assembled([gamma[0] for gamma in gammas]), torch.stack([g[1] for g in gammas]).sum(0)

    def solve(self, vectors: Tensor) -> Tensor:
        pairs = zip(self._bases, self._variances)
        return self._assembled([b.outward(b.inward(vectors[:, b.indices]) * variance) for b, variance in pairs])

    def sample(self, count: int) -> Tensor:
        pairs = zip(self._bases, self._variances)
        return self._assembled([b.outward(v.new_empty(count, *v.shape).normal_() * v.sqrt()) for b, v in pairs])

    def variances(self) -> Tensor:
        return self._assembled([b.outward(variance, 2) for b, variance in zip(self._bases, self._variances)])

    def output_covariance(self, jacobian: Jacobian, group: int) -> Tensor:
        terms = (
            block.covariance(variance.to(jacobian.dtype), basis.left, basis.right, group)
            for block, basis, variance in zip(jacobian.blocks, self._bases, self._variances)
        )
        return sum(terms, next(terms))

    def direction_floats(self) -> int:
        return 0
