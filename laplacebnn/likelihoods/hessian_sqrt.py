"""Roots B of a likelihood's curvature BB' in the network's outputs, one per row.

A root is K directions among a row's C outputs. The special forms avoid the [rows, K, C] tensor where
a last layer needs only sums of it.
"""

import copy

import torch
from torch import Tensor


class HessianSqrt:
    """Directions given one by one, of shape [rows, K, C]."""

    def __init__(self, directions: Tensor) -> None:
        self._directions = directions
        self.count = directions.shape[1]

    def dense(self) -> Tensor:
        return self._directions

    def mix(self, noise: Tensor) -> Tensor:
        """Combinations [rows, S, K] of the directions, as [rows, S, C]."""
        return noise @ self.dense()

    def take(self, rows: list[int]) -> "HessianSqrt":
        root = copy.copy(self)
        vars(root).update({name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)})
        return root

    def by_position(self, positions: int) -> "HessianSqrt | None":
        """The same with each token or pixel as a row of its own, if no direction spans two of them."""
        return None

    def matvec(self, vectors: Tensor) -> Tensor:
        """BB' v of each row, [rows, C]."""
        return self.mix((self.dense() @ vectors[..., None]).mT)[:, 0]

    def total(self) -> Tensor:
        """BB' summed over the rows, [C, C]."""
        flat = self.dense().flatten(0, 1)
        return flat.T @ flat

    def diagonal(self) -> Tensor:
        """The diagonal of each row's BB', [rows, C]."""
        return self.dense().square().sum(1)


class DiagonalSqrt(HessianSqrt):
    """One direction per output, with the given lengths."""

    def __init__(self, lengths: Tensor) -> None:
        self._lengths = lengths.flatten(1)
        self.count = self._lengths.shape[1]

    def dense(self) -> Tensor:
        return torch.diag_embed(self._lengths)

    def mix(self, noise: Tensor) -> Tensor:
        return noise * self._lengths[:, None]

    def by_position(self, positions: int) -> HessianSqrt:
        return type(self)(self._lengths.reshape(len(self._lengths) * positions, -1))

    def matvec(self, vectors: Tensor) -> Tensor:
        return vectors * self.diagonal()

    def total(self) -> Tensor:
        return self.diagonal().sum(0).diag()

    def diagonal(self) -> Tensor:
        return self._lengths.square()


class IdentitySqrt(DiagonalSqrt):
    """The outputs themselves, whose Jacobian is the plain one."""

    def __init__(self, output: Tensor) -> None:
        super().__init__(output.new_ones(()).expand(len(output), output.shape[1:].numel()))


class SoftmaxSqrt(HessianSqrt):
    """diag(p) - pp' at each counted position, by its C - 1 directions. `probs` is [rows, positions, C]."""

    def __init__(self, probs: Tensor, counted: Tensor) -> None:
        self._probs = probs * counted[..., None]
        self.count = probs.shape[1] * (probs.shape[2] - 1)

    def dense(self) -> Tensor:
        eye = torch.eye(self.count, dtype=self._probs.dtype, device=self._probs.device)
        return self.mix(eye.expand(len(self._probs), -1, -1))

    def mix(self, noise: Tensor) -> Tensor:
        # A Householder reflection takes the first C - 1 axes to a basis orthogonal to sqrt(p).
        roots = self._probs.sqrt()[:, None]
        noise = noise.unflatten(2, (roots.shape[2], -1))
        along = (noise * roots[..., :-1]).sum(-1, keepdim=True)
        reflected = torch.cat([noise - along * roots[..., :-1] / (1 + roots[..., -1:]), -along], -1)
        return (roots * reflected).flatten(2)

    def by_position(self, positions: int) -> HessianSqrt:
        probs = self._probs.reshape(len(self._probs) * positions, -1, self._probs.shape[2])
        return SoftmaxSqrt(probs, probs.new_ones(()))

    def matvec(self, vectors: Tensor) -> Tensor:
        weighted = self._probs * vectors.view(self._probs.shape)
        return (weighted - self._probs * weighted.sum(-1, keepdim=True)).flatten(1)

    def total(self) -> Tensor:
        probs = self._probs.transpose(0, 1)
        total = torch.block_diag(*-(probs.mT @ probs))
        total.diagonal().copy_(self.diagonal().sum(0))
        return total

    def diagonal(self) -> Tensor:
        return (self._probs * (1 - self._probs)).flatten(1)
