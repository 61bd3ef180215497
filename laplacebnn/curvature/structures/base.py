"""What every structure offers: a curvature H, and from it the factorised A = diag(alpha) + beta H."""

from abc import ABC, abstractmethod

from torch import Tensor

from laplacebnn.curvature.jacobians.blocks import Jacobian
from laplacebnn.curvature.jacobians.provider import JacobianProvider


class PosteriorPrecision(ABC):
    """The posterior precision A, factorised. Vectors are the rows of float64 tensors [S, P]."""

    @abstractmethod
    def log_det_ratio(self) -> Tensor:
        """ln det A less the prior's ln det."""

    @abstractmethod
    def gamma(self) -> tuple[Tensor, Tensor]:
        """diag(A^-1 beta H) by weight, and its trace by beta. Only sums over a prior group are meaningful."""

    @abstractmethod
    def solve(self, vectors: Tensor) -> Tensor:
        """A^-1 v."""

    @abstractmethod
    def sample(self, count: int) -> Tensor:
        """Draws from N(0, A^-1)."""

    @abstractmethod
    def variances(self) -> Tensor:
        """The diagonal of A^-1."""

    @abstractmethod
    def output_covariance(self, jacobian: Jacobian, group: int) -> Tensor:
        """The diagonal blocks [n, K / group, group, group] of each row's J A^-1 J'."""

    @abstractmethod
    def direction_floats(self) -> int:
        """The working numbers that `output_covariance` takes for each direction of each row."""


class Curvature(ABC):
    """H, without beta. With a beta per output it is kept in parts, and `scale` has an entry for each.

    Attributes
    ----------
    description : str
    complete : bool
        Whether the structure drops nothing of H.
    """

    jacobians: JacobianProvider
    description: str
    complete = False

    @abstractmethod
    def factor(self, precision: Tensor, scale: Tensor) -> PosteriorPrecision:
        """Factorise A, given the prior precision of each weight."""

    @abstractmethod
    def spectrum(self, scale: Tensor) -> Tensor:
        """The eigenvalues of beta H in any order, with some that are zero left out."""

    @abstractmethod
    def matvec(self, vectors: Tensor, scale: Tensor) -> Tensor:
        """beta H v."""

    @abstractmethod
    def plus(self, other: "Curvature") -> "Curvature":
        """The curvature of both sets of rows."""

    def positive(self, scale: Tensor) -> "Curvature":
        """The same, with any clipping of negative eigenvalues made final."""
        return self
