"""J A^-1 J' of a last layer, straight from its input a [..., I], in a few matrix products.

The code has no branch on a tensor and reads no shape, so `torch.fx` can trace it.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import linear


class HeadCovariance(ABC):
    """The covariance of the C outputs W a + b of a linear layer, under the posterior of W and b.

    Attributes
    ----------
    dtype : torch.dtype
        That of its own tensors, and of the `a` that it takes.
    of_squares : Tensor [C, K], and Tensor [C] or None
        The layer that gives the outputs' variances from the squares of the `coordinates`.
    """

    dtype: torch.dtype
    of_squares: tuple[Tensor, Tensor | None]

    @abstractmethod
    def coordinates(self, a: Tensor) -> Tensor:
        """Return z [..., K]."""

    @abstractmethod
    def covariance(self, z: Tensor) -> Tensor:
        """Return the whole covariance, [..., C, C]."""


def _as_layer(matrix: Tensor, has_bias: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Split a matrix whose last column is for a bias, if there is one, into the arguments of `linear`."""
    matrix = matrix.to(dtype)
    return (matrix[:, :-1].contiguous(), matrix[:, -1].contiguous()) if has_bias else (matrix.contiguous(), None)


class RootHeadCovariance(HeadCovariance):
    """From a `root` [C, I, r] of the covariance of the weights: they are their mean plus root z, for r standard z."""

    def __init__(self, root: Tensor, has_bias: bool, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._outputs = len(root)
        self._whitening = _as_layer(root.mT.flatten(0, 1), has_bias, dtype)
        eye = torch.eye(len(root), dtype=dtype, device=root.device)
        self.of_squares = (eye.repeat_interleave(root.shape[2], 1), None)

    def coordinates(self, a: Tensor) -> Tensor:
        return linear(a, *self._whitening)

    def covariance(self, z: Tensor) -> Tensor:
        z = z.unflatten(-1, (self._outputs, -1))
        return z @ z.transpose(-1, -2)


class EigenHeadCovariance(HeadCovariance):
    """From weights left Z right', where the entries of Z have the `variances` [C, I]. None is the identity."""

    def __init__(
        self, variances: Tensor, left: Tensor | None, right: Tensor | None, has_bias: bool, dtype: torch.dtype
    ) -> None:
        self.dtype = dtype
        self._rotation = None if right is None else _as_layer(right.T, has_bias, dtype)
        # Unless it is rotated, the bias's input of 1 is its own square.
        adds_bias = has_bias and right is None
        self._along_basis = _as_layer(variances, adds_bias, dtype)
        self.of_squares = _as_layer(variances if left is None else left.double().square() @ variances, adds_bias, dtype)
        self._left = None if left is None else left.to(dtype)

    def coordinates(self, a: Tensor) -> Tensor:
        return a if self._rotation is None else linear(a, *self._rotation)

    def covariance(self, z: Tensor) -> Tensor:
        variances = linear(z * z, *self._along_basis)
        if self._left is None:
            return variances.diag_embed()
        return linear(variances.unsqueeze(-2) * self._left, self._left)
