"""Square roots B of a likelihood's Hessian BB' in the network's outputs, one for each row.

The columns of B are K directions among a row's C outputs. The Gauss-Newton matrix is the sum of J'BB'J, so it takes
one backward pass for each direction. The special forms never build the [rows, K, C] tensor unless asked to.
"""

import copy

import torch
from torch import Tensor


class HessianSqrt:
    """Any B, given as its `directions` [rows, K, C]. `count` is K."""

    def __init__(self, directions: Tensor) -> None:
        self._directions = directions
        self.count = directions.shape[1]

    def dense(self) -> Tensor:
        """Return the directions, [rows, K, C]."""
        return self._directions

    def mix(self, coefficients: Tensor) -> Tensor:
        """Return S linear combinations of each row's directions, from [rows, S, K] to [rows, S, C]."""
        return coefficients @ self.dense()

    def take(self, rows: list[int]) -> "HessianSqrt":
        """Return the B of these rows."""
        subset = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(subset, name, value[rows])
        return subset

    def scaled(self, factors: Tensor) -> "HessianSqrt":
        """Return diag(factors) B, for factors [rows, C] that are equal among the outputs of one target."""
        return HessianSqrt(self.dense() * factors[:, None])

    def by_position(self, positions: int) -> "HessianSqrt | None":
        """Return B with each token or pixel as a row of its own, or None if a direction may span two of them."""
        return None

    def matvec(self, vectors: Tensor) -> Tensor:
        """Return BB'v of each row, from [rows, C] to [rows, C]."""
        return self.mix((self.dense() @ vectors[..., None]).mT)[:, 0]

    def total(self) -> Tensor:
        """Return the sum of BB' over the rows, [C, C]."""
        flat = self.dense().flatten(0, 1)
        return flat.T @ flat

    def diagonal(self) -> Tensor:
        """Return the diagonal of each row's BB', [rows, C]."""
        return self.dense().square().sum(1)


class DiagonalSqrt(HessianSqrt):
    """A diagonal B, given as its diagonal `entries` in the shape of the output."""

    def __init__(self, entries: Tensor) -> None:
        self._entries = entries.flatten(1)
        self.count = self._entries.shape[1]

    def dense(self) -> Tensor:
        return torch.diag_embed(self._entries)

    def mix(self, coefficients: Tensor) -> Tensor:
        return coefficients * self._entries[:, None]

    def scaled(self, factors: Tensor) -> HessianSqrt:
        return DiagonalSqrt(self._entries * factors)

    def by_position(self, positions: int) -> HessianSqrt:
        return type(self)(self._entries.reshape(len(self._entries) * positions, -1))

    def matvec(self, vectors: Tensor) -> Tensor:
        return vectors * self.diagonal()

    def total(self) -> Tensor:
        return self.diagonal().sum(0).diag()

    def diagonal(self) -> Tensor:
        return self._entries.square()


class IdentitySqrt(DiagonalSqrt):
    """B = I, so that B'J is the plain Jacobian of `output`."""

    def __init__(self, output: Tensor) -> None:
        super().__init__(output.new_ones(()).expand(len(output), output.shape[1:].numel()))


def hessian_blocks(hessian_sqrt: HessianSqrt, like: Tensor) -> Tensor:
    """Return the diagonal blocks of each row's BB', in the shape [rows, G, g, g] of `like`. It must have no others."""
    rows, blocks, block_size = like.shape[:3]
    eye = torch.eye(block_size, device=like.device).to(like)
    # Column k of every block, from one product with the k-th unit vector of every block.
    units = eye.repeat(1, blocks)[:, None].expand(-1, rows, -1)
    return torch.stack([hessian_sqrt.matvec(unit) for unit in units], -1).view(like.shape)
