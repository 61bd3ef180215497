"""Hierarchical variational models, and the variational Gaussian process."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from laplacebnn.core.errors import check_choice, check_count
from laplacebnn.core.random import normal
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.priors.support import Range
from laplacebnn.variational.auxiliary import HIDDEN_UNITS, AuxiliaryApproximation
from laplacebnn.variational.family import Approximation, Family
from laplacebnn.variational.flows import FlowFamily, Planar, Radial


def _output_scale(n_parameters: int) -> float:
    """Return the factor on a prior's output that keeps its norm bounded, however many parameters there are."""
    return min(1, 8 / n_parameters) ** 0.5


class LinearPrior(AuxiliaryApproximation):
    """A prior in which each component adds a linear map of xi, or of a flow of xi, to the factors' parameters."""

    def __init__(
        self, whitening: Whitening, ranges: list[Range], components: int, latent: int, flow: FlowFamily | None
    ) -> None:
        super().__init__(whitening, ranges, components, latent)
        like = whitening.loc
        self.flow = flow
        self.loadings = nn.Parameter(normal(like, components, self.latent, self.n_parameters, std=0.1))
        self.raw = None if flow is None else nn.Parameter(flow.identity(like.new_empty(self.latent)))

    def perturbation(self, component: Tensor, xi: Tensor) -> tuple[Tensor, None]:
        if self.flow is not None and self.raw is not None:
            xi, _ = self.flow.forward(self.raw, xi)  # r is a density over the flow's input, so no determinant enters
        by_component = torch.nn.functional.one_hot(component, len(self.loadings))[..., None] * xi[:, None]
        return by_component.flatten(1) @ self.loadings.flatten(0, 1) * _output_scale(self.n_parameters), None


class ProcessPrior(AuxiliaryApproximation):
    """A prior in which each parameter is a Gaussian process at xi, conditioned on learned inputs and outputs.

    `outputs` are kept whitened: the process's values at `inputs` are L outputs, where L L' is the kernel matrix.
    """

    def __init__(self, whitening: Whitening, ranges: list[Range], points: int, latent: int) -> None:
        super().__init__(whitening, ranges, 1, latent)
        like = whitening.loc
        self.inputs = nn.Parameter(normal(like, points, self.latent, std=1.5))
        self.outputs = nn.Parameter(normal(like, points, self.n_parameters, std=0.2))
        self.log_lengths = nn.Parameter(like.new_full((self.latent,), 1.0))
        self.log_amplitude = nn.Parameter(like.new_zeros(()))

    def _kernel(self, xi: Tensor) -> Tensor:
        """Return the squared-exponential kernel [S, points] between xi and the learned inputs, at unit amplitude."""
        offsets = (xi[:, None] - self.inputs).double() / self.log_lengths.exp()
        return (-0.5 * offsets.square().sum(2)).exp()

    def perturbation(self, component: Tensor, xi: Tensor) -> tuple[Tensor, Tensor]:
        gram = self._kernel(self.inputs)
        # A jitter on the diagonal ensures a Cholesky factor.
        cholesky = torch.linalg.cholesky_ex(gram + 1e-6 * torch.ones_like(gram[0]).diag()).L
        weights = torch.linalg.solve_triangular(cholesky.T, self._kernel(xi), upper=True, left=False)
        unexplained = (1 - weights.square().sum(1, keepdim=True)).clamp(min=1e-12)
        amplitude = self.log_amplitude.exp()
        mean = weights.to(xi) @ self.outputs * (amplitude * _output_scale(self.n_parameters))
        return mean, amplitude.square() * unexplained.to(xi)


class _AuxiliaryFamily(Family):
    """The training that suits the families with an auxiliary bound."""

    dense_whitening = False
    supports_discrete = True
    learning_rate = 0.02
    max_draws = 128
    min_steps = 2000
    annealing_steps = 500


@loadable_option
@dataclass(frozen=True)
class Hierarchical(_AuxiliaryFamily):
    """Mean-field factors with a prior over their parameters (Ranganath et al. 2016).

    Integrating out the parameters l gives q(w) = integral of q(l) prod_i q(w_i | l_i) dl, which can have correlations
    and several modes. It has no density in closed form, so the fit maximises a lower bound on the ELBO.

    Parameters
    ----------
    prior : {"mixture", "planar", "radial"}, or a flow such as `Planar(16)`
        The form of q(l): a mixture of Gaussians, or a flow of Gaussian noise.
    components : int
        The number of Gaussians, when the prior is a mixture.
    latent : int
        The most directions in which the prior, or one of its components, varies.

    Examples
    --------
    >>> method = lb.VI(lb.variational.Hierarchical(components=2))  # for lb.fit(model, data, method)
    >>> method.family
    Hierarchical(prior='mixture', components=2, latent=8)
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

    def numel(self, size: int) -> int:
        return size * (HIDDEN_UNITS + 3 * self.components * (self.latent + 1))

    def least_numel(self, size: int) -> int:
        latent = min(self.latent, size)
        components = self.components if self.prior == "mixture" else 1
        flow_numel = self.prior.least_numel(latent) if isinstance(self.prior, FlowFamily) else 0
        return components * (latent * size + 1) + flow_numel

    def build(self, whitening: Whitening, ranges: list[Range]) -> Approximation:
        if self.prior == "mixture":
            return LinearPrior(whitening, ranges, self.components, self.latent, flow=None)
        flow = {"planar": Planar(), "radial": Radial()}.get(self.prior, self.prior)
        return LinearPrior(whitening, ranges, 1, self.latent, flow)


@loadable_option
@dataclass(frozen=True)
class GaussianProcess(_AuxiliaryFamily):
    """Mean-field factors whose parameters come from a Gaussian process with an ARD kernel (Tran et al. 2016).

    A draw takes xi ~ N(0, I), then l ~ GP(xi) given the learned pairs, then w ~ prod_i q(w_i | l_i). The family has no
    density in closed form, so the fit maximises a lower bound on the ELBO.

    Parameters
    ----------
    points : int
        The number of learned input-output pairs on which the process is conditioned.
    latent : int
        The most dimensions of the process's input.

    Examples
    --------
    >>> method = lb.VI(lb.variational.GaussianProcess(32))  # for lb.fit(model, data, method)
    >>> method.family
    GaussianProcess(points=32, latent=4)
    """

    points: int = 16
    _: KW_ONLY
    latent: int = 4
    name = "gp"

    def __post_init__(self) -> None:
        check_count("points", self.points)
        check_count("latent", self.latent)

    def numel(self, size: int) -> int:
        return size * (HIDDEN_UNITS + self.points + 2 * self.latent + 3) + self.points**2 * self.latent

    def least_numel(self, size: int) -> int:
        return self.points * (size + 1) + min(self.latent, size) * size

    def build(self, whitening: Whitening, ranges: list[Range]) -> Approximation:
        return ProcessPrior(whitening, ranges, self.points, self.latent)
