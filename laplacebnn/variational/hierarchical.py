"""Hierarchical variational models, and the variational Gaussian process."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from laplacebnn.core.errors import check_choice, check_count
from laplacebnn.model.support import Range
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.variational.auxiliary import HIDDEN, AuxiliaryApproximation
from laplacebnn.variational.family import Approximation, Family
from laplacebnn.variational.flows import FlowFamily, Planar, Radial


class LinearPrior(AuxiliaryApproximation):
    """Each component loads xi, or its image under a flow, onto the factors' parameters."""

    def __init__(
        self, frame: Whitening, ranges: list[Range], components: int, latent: int, flow: FlowFamily | None
    ) -> None:
        super().__init__(frame, ranges, components, latent)
        like, self.flow = frame.centre, flow
        self.loadings = nn.Parameter(like.new_empty(components, self.latent, self.width).normal_(std=0.1))
        self.raw = None if flow is None else nn.Parameter(flow.identity(like.new_empty(self.latent)))

    def spread(self, component: Tensor, xi: Tensor) -> tuple[Tensor, None]:
        if self.flow is not None and self.raw is not None:
            xi = self.flow.forward(self.raw, xi)[0]  # r covers the flow's input, so no determinant enters
        placed = torch.nn.functional.one_hot(component, len(self.loadings))[..., None] * xi[:, None]
        return placed.flatten(1) @ self.loadings.flatten(0, 1) * min(1, 8 / self.width) ** 0.5, None


class ProcessPrior(AuxiliaryApproximation):
    """Each parameter is a Gaussian process at xi, conditioned on learned data. `outputs` are kept whitened."""

    def __init__(self, frame: Whitening, ranges: list[Range], points: int, latent: int) -> None:
        super().__init__(frame, ranges, 1, latent)
        like = frame.centre
        self.inputs = nn.Parameter(like.new_empty(points, self.latent).normal_(std=1.5))
        self.outputs = nn.Parameter(like.new_empty(points, self.width).normal_(std=0.2))
        self.log_lengths = nn.Parameter(like.new_full((self.latent,), 1.0))
        self.log_amplitude = nn.Parameter(like.new_zeros(()))

    def _kernel(self, points: Tensor) -> Tensor:
        offsets = (points[:, None] - self.inputs).double() / self.log_lengths.exp()
        return (-0.5 * offsets.square().sum(2)).exp()

    def spread(self, component: Tensor, xi: Tensor) -> tuple[Tensor, Tensor]:
        gram = self._kernel(self.inputs)
        lower = torch.linalg.cholesky_ex(gram + 1e-6 * torch.ones_like(gram[0]).diag()).L
        whitened = torch.linalg.solve_triangular(lower.T, self._kernel(xi), upper=True, left=False)
        left = (1 - whitened.square().sum(1, keepdim=True)).clamp(min=1e-12)
        amplitude = self.log_amplitude.exp()
        mean = whitened.to(xi) @ self.outputs * (amplitude * min(1, 8 / self.width) ** 0.5)
        return mean, amplitude.square() * left.to(xi)


class _Auxiliary(Family):
    dense, discrete, rate, draws, least, annealing = False, True, 0.02, 128, 2000, 500


@dataclass(frozen=True)
class Hierarchical(_Auxiliary):
    """Mean-field factors with a prior over their parameters (Ranganath et al. 2016).

    Parameters
    ----------
    prior : {"mixture", "planar", "radial"}, or a flow such as `Planar(16)`
    components : int
        Of the Gaussian mixture.
    latent : int
        The most directions in which the prior, or one of its components, varies.
    """

    prior: Any = "mixture"
    _: KW_ONLY
    components: int = 4
    latent: int = 8
    name = "hierarchical"

    def __post_init__(self) -> None:
        if not isinstance(self.prior, FlowFamily):
            check_choice("prior", self.prior, ("mixture", "planar", "radial"), "or a flow such as Planar(16)")
        check_count("components", self.components)
        check_count("latent", self.latent)

    def floats(self, size: int) -> int:
        return size * (HIDDEN + 3 * self.components * (self.latent + 1))

    def build(self, frame: Whitening, ranges: list[Range]) -> Approximation:
        flow = {"mixture": None, "planar": Planar(), "radial": Radial()}.get(self.prior, self.prior)
        return LinearPrior(frame, ranges, self.components if flow is None else 1, self.latent, flow)


@dataclass(frozen=True)
class GaussianProcess(_Auxiliary):
    """Mean-field factors whose parameters come from a Gaussian process with an ARD kernel (Tran et al. 2016).

    Parameters
    ----------
    points : int
        The size of the learned variational data.
    latent : int
        The most dimensions of the process's input.
    """

    points: int = 16
    _: KW_ONLY
    latent: int = 4
    name = "gp"

    def __post_init__(self) -> None:
        check_count("points", self.points)
        check_count("latent", self.latent)

    def floats(self, size: int) -> int:
        return size * (HIDDEN + self.points + 2 * self.latent + 3) + self.points**2 * self.latent

    def build(self, frame: Whitening, ranges: list[Range]) -> Approximation:
        return ProcessPrior(frame, ranges, self.points, self.latent)
