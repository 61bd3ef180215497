"""The largest eigenpairs of a curvature, found from its products with vectors."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, check_count, warn
from laplacebnn.curvature.jacobians.blocks import Block, DenseBlock, Jacobian
from laplacebnn.curvature.jacobians.provider import JacobianProvider
from laplacebnn.curvature.structures.base import Curvature
from laplacebnn.curvature.structures.dual import Dual, stacked

MAX_RESTARTS = 50


@dataclass(frozen=True)
class LowRank:
    """Keep the `rank` largest eigenpairs of H. Every other direction keeps the prior's variance."""

    rank: int

    def __post_init__(self) -> None:
        check_count("rank", self.rank)

    @property
    def block(self) -> int:
        """The vectors that one pass over the data multiplies."""
        return min(self.rank + 4, 32)

    @property
    def basis(self) -> int:
        """The most vectors that the search holds."""
        return 2 * self.rank + 3 * self.block


def _extension(basis: Tensor, vectors: Tensor) -> Tensor:
    for _ in range(3):  # a vector that the basis nearly spans leaves only rounding, which must be projected again
        vectors = torch.linalg.qr((vectors - vectors @ basis.T @ basis).T).Q.T
    return vectors


def lanczos(times: Callable[[Tensor], Tensor], options: LowRank, weights: Tensor) -> Tensor:
    """Rows R [rank, P] with R'R the best approximation of that rank, by block Lanczos with thick restarts.

    scipy's takes one vector for each pass over the data, and misses the copies of a repeated eigenvalue.
    """
    size, eps = len(weights), torch.finfo(weights.dtype).eps
    rank, generator = min(options.rank, size), torch.Generator().manual_seed(0)
    basis = images = waiting = weights.new_empty(0, size, dtype=torch.float64)
    for _ in range(MAX_RESTARTS * options.basis // options.block):
        missing = min(options.block, size - len(basis))
        waiting = waiting[:missing]
        if len(basis) < rank or not len(waiting):
            fresh = torch.randn(missing - len(waiting), size, generator=generator, device="cpu")
            waiting = torch.cat([waiting, fresh.to(basis)])
        added = _extension(basis, waiting)
        basis, images = torch.cat([basis, added]), torch.cat([images, times(added)])
        values, mixes = torch.linalg.eigh(basis @ images.T)
        values, mixes = values.flip(0), mixes.T.flip(0)
        vectors = mixes[:rank] @ basis
        residuals = mixes[:rank] @ images - values[:rank, None] * vectors
        waiting = residuals[residuals.norm(dim=1) > eps**0.35 * values[:rank].abs() + 20 * eps * values.abs().max()]
        if len(basis) == size or (len(basis) >= rank and not len(waiting)):
            break
        if len(basis) + options.block > options.basis:
            kept = mixes[: rank + options.block]
            basis, images = kept @ basis, kept @ images
    else:
        warn('The eigenvectors of LowRank did not converge. Try another rank, or "kron".', ConvergenceWarning)
    return vectors * values[:rank, None].clamp(min=0).sqrt()


class Truncated(Dual):
    complete = False

    @classmethod
    def of(cls, jacobians: JacobianProvider, rows: Tensor) -> "Truncated":
        blocks: list[Block] = [DenseBlock(indices, rows[:, None, indices]) for indices in jacobians.indices]
        return cls(jacobians, Jacobian(blocks, len(rows), 1))

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"rank {self.rows.rows}"

    def plus(self, other: Curvature) -> Curvature:
        assert isinstance(other, Truncated)
        both = Dual(self.jacobians, stacked([self.rows, other.rows]))
        mixes = torch.linalg.eigh(both._plain_gram).eigenvectors.T[-self.rows.rows :]
        return self.of(self.jacobians, both.rows.vjp(mixes[..., None]))
