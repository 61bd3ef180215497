"""Student-t noise, and its predictive density."""

import math
from dataclasses import KW_ONLY, dataclass

import torch
from scipy import special
from torch import Tensor, distributions
from torch.distributions import Distribution

from laplacebnn.core.errors import check_positive
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.hessian_sqrt import DiagonalSqrt, HessianSqrt
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.likelihoods.general.quadrature import (
    NODES,
    covariance_sqrt,
    sobol_normal,
    standard_normal_log_prob,
    student_log_prob,
)
from laplacebnn.likelihoods.general.statistics import LossStatistics
from laplacebnn.likelihoods.general.tails import by_scipy, log_of_tail
from laplacebnn.likelihoods.noise import NoiseLikelihood


@loadable_option
@dataclass(frozen=True)
class StudentT(NoiseLikelihood):
    """Noise with heavy tails, which outliers sway far less. Its curvature is the Fisher information.

    p(y | output) is proportional to (1 + beta (y - output)^2 / dof)^(-(dof + 1) / 2). Both are [n, C].

    Parameters
    ----------
    beta : float or sequence of float
        The inverse of the squared scale, as in `Gaussian`. The noise variance is dof / (dof - 2) / beta.
    dof : float
        The degrees of freedom, which stay fixed.

    Examples
    --------
    >>> likelihood = lb.StudentT(beta=4.0, dof=4.0)
    >>> likelihood.distribution(torch.zeros(1, 1)).variance.item()
    0.5
    """

    _: KW_ONLY
    dof: float = 4.0
    elementwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("dof", self.dof)

    def distribution(self, output: Tensor) -> Distribution:
        scale = self.beta_like(output).rsqrt()
        return distributions.StudentT(output.new_full((), self.dof), output, scale, validate_args=False)

    def score(self, output: Tensor, y: Tensor) -> Tensor:
        residual = y - output
        return (self.dof + 1) * residual / (self.dof / self.beta_like(output) + residual.square())

    def hessian_sqrt(self, output: Tensor, y: Tensor) -> HessianSqrt:
        return DiagonalSqrt(torch.full_like(output, math.sqrt((self.dof + 1) / (self.dof + 3))))

    def cdf(self, output: Tensor, y: Tensor) -> Tensor:
        z = (y - output) * self.beta_like(output).sqrt()
        return by_scipy(special.stdtr, self.dof, z).to(z)

    def log_tail(self, output: Tensor, y: Tensor, upper: Tensor) -> Tensor:
        z = (y - output.double()) * self.beta_like(output).sqrt()
        z = z.where(~upper, -z)
        probability = by_scipy(special.stdtr, self.dof, z)
        return log_of_tail(z, probability, lambda z: student_log_prob(z.square(), 0 * z, 1, self.dof).exp())

    def statistics(self, output: Tensor, y: Tensor) -> LossStatistics:
        squares = (output - y).double().square().reshape(-1, self.n_betas)
        total = 0 * squares.sum(0)  # zero, unless an output is NaN
        return LossStatistics(total, torch.full_like(total, len(squares)), [squares])

    def weighted_statistics(self, output: Tensor, y: Tensor, weight: Tensor) -> LossStatistics:
        plain = self.statistics(output, y)
        (squares,) = plain.rows
        return LossStatistics(
            plain.total, self.sum_by_beta(weight), [torch.stack([squares, weight.reshape_as(squares)])]
        )

    def error(self, statistics: LossStatistics) -> Tensor:
        squares, weights = _squares_and_weights(statistics)
        return statistics.total.sum() - (weights * self.log_probs(squares.sqrt(), torch.zeros_like(squares))).sum()

    def error_per_beta(self, output: Tensor, y: Tensor, index: int) -> Tensor:
        terms = -self.distribution(output).log_prob(y) / self.beta_like(output)
        return terms.reshape(-1, self.n_betas)[:, index].sum()

    def sum_of_squares(self, statistics: LossStatistics) -> Tensor:
        """Return the sum of squared errors with the weights of the EM algorithm, which discount outliers."""
        squares, weights = _squares_and_weights(statistics)
        return (weights * (self.dof + 1) * squares / (self.dof + self.beta_like(squares) * squares)).sum(0)

    def predictive(self, means: Tensor, covariances: Tensor | None, calibration: Calibration) -> OutputMixture:
        return StudentTMixture(self, means, covariances, calibration)


def _squares_and_weights(statistics: LossStatistics) -> Tensor:
    """Return every row's squared residuals and their weights, [2, N, n_betas]. Plain rows keep only the first."""
    pairs = [rows if rows.ndim == 3 else torch.stack([rows, torch.ones_like(rows)]) for rows in statistics.rows]
    return torch.cat(pairs, 1)


class StudentTMixture(OutputMixture):
    """Student-t noise is Gaussian with a random precision, so `log_prob` integrates over that and not the outputs."""

    likelihood: StudentT

    def row_numel(self, method: str) -> int:
        if method == "log_prob" and self.covariances is not None:
            return super().row_numel(method) * self.covariances.shape[-1]
        return super().row_numel(method)

    def _component_log_probs(self, covariances: Tensor, y: Targets) -> Tensor:
        if y.options:
            return super()._component_log_probs(covariances, y)
        block_size = covariances.shape[-1]
        residuals = y.values - self.means.double()
        betas = self.likelihood.beta_like(residuals).expand_as(residuals).reshape(-1, block_size)
        sqrt = covariance_sqrt(covariances)
        semidefinite = (sqrt @ sqrt.mT).flatten(0, 2)
        log_probs = _log_marginal(residuals.reshape(-1, block_size), semidefinite, 1 / betas, self.likelihood.dof)
        return log_probs.view(covariances.shape[:3]).sum(2)


def _log_marginal(residual: Tensor, covariance: Tensor, squared_scale: Tensor, dof: float) -> Tensor:
    """Return ln p [n] of residuals [n, D] that are N(0, covariance) plus independent Student-t noise.

    Each output's noise is Gaussian with variance squared_scale / exp(u), where exp(u) is gamma distributed. u is
    integrated on a grid. With several outputs, importance sampling picks combinations of their grids' points.
    """
    shape = dof / 2
    with torch.no_grad():
        low = -(residual.square() / squared_scale / dof).log1p() - 30 / (dof + 1) - 8 / dof**0.5
        high = math.log1p(30 / dof + 8 / dof**0.5)
        spacing = (high - low)[..., None] / NODES
        u = low[..., None] + spacing * torch.arange(NODES, device=low.device)
        log_prior = shape * (u - u.exp() + math.log(shape)) - math.lgamma(shape) + spacing.log()
    noise_variance = squared_scale[..., None] * (-u).exp()
    variance = covariance.diagonal(dim1=1, dim2=2)[..., None] + noise_variance
    log_joint = log_prior - (residual[..., None].square() / variance + (2 * math.pi * variance).log()) / 2
    if residual.shape[1] == 1:
        return log_joint[:, 0].logsumexp(1)

    # The proposal for each output's u is its posterior given that output alone.
    log_proposal = log_joint.detach().log_softmax(2)
    uniform = torch.special.ndtr(sobol_normal(residual.shape[1], residual.device).T).expand_as(u).contiguous()
    picks = torch.searchsorted(log_proposal.exp().cumsum(2), uniform).clamp(max=NODES - 1)
    lower = torch.linalg.cholesky(covariance[:, None] + noise_variance.gather(2, picks).mT.diag_embed())
    whitened = torch.linalg.solve_triangular(lower, residual[:, None, :, None], upper=False)[..., 0]
    log_likelihood = standard_normal_log_prob(whitened) - lower.diagonal(dim1=2, dim2=3).log().sum(2)
    log_weights = (log_prior - log_proposal).gather(2, picks).sum(1)
    return (log_likelihood + log_weights).logsumexp(1) - math.log(NODES)
