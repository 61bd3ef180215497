"""The predictive distribution of a batch under any likelihood, by quadrature over the network's outputs."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from laplacebnn.core.random import integers, normal, redirected, seeded, uniform
from laplacebnn.data.targets import Targets
from laplacebnn.likelihoods.base import Likelihood, cdf_anywhere, is_discrete
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration, RowCorrections
from laplacebnn.likelihoods.general.quadrature import (
    NODES,
    MarginalLikelihood,
    covariance_sqrt,
    invert_cdf,
    mean_and_variance,
    sobol_normal,
)
from laplacebnn.likelihoods.general.quantiles import Marginal, mixture_quantiles
from laplacebnn.likelihoods.general.terms import terms_of

#: The number of draws behind a Monte Carlo estimate.
DRAWS = 256


def check_finite_outputs(means: Tensor, covariances: Tensor | None) -> None:
    """Refuse a prediction that holds NaN or infinity."""
    # The sum is the quicker test, but it can overflow where every entry is finite.
    finite_means = math.isfinite(means.sum().item()) or means.isfinite().all()
    if not (finite_means and (covariances is None or math.isfinite(covariances.sum().item()))):
        raise ValueError("The network's output or its gradient is NaN or infinite on some rows. Check x.")


class OutputMixture:
    """A mixture of M Gaussians, or of M points, over the outputs of n rows, passed through a likelihood.

    A linearised network gives one Gaussian, a committee one for each member, and sampled weights one point each.
    The methods are those of `Predictive`, for one batch. A likelihood with closed forms overrides them in a subclass.

    Parameters
    ----------
    likelihood : Likelihood
    means : Tensor [M, n, ...]
    covariances : Tensor [M, n, G, g, g], or None for points
        A row's flattened outputs fall into G blocks of g, and the blocks are taken as independent.
    calibration : Calibration
    """

    #: The methods that use quadrature, and so take far more memory for each row.
    by_quadrature: tuple[str, ...] = (
        "cdf",
        "mean",
        "variance_components",
        "log_prob",
        "quantile",
        "entropy",
        "mutual_information",
    )
    #: Each component's own beta, [M, 1 or C] or by row [M, n, C], where they differ from the likelihood's.
    betas: Tensor | None = None
    #: The log probability [M, n] of each component, where they are not equal. Only Gaussian noise takes it.
    log_weights: Tensor | None = None
    #: The trials or the exposure of each target, [n, ...].
    conditions: Mapping[str, Tensor] = MappingProxyType({})

    def __init__(
        self, likelihood: Likelihood, means: Tensor, covariances: Tensor | None, calibration: Calibration
    ) -> None:
        check_finite_outputs(means, covariances)
        self.likelihood = likelihood
        self.means = means
        self.covariances = covariances
        self.calibration = calibration

    @staticmethod
    def of_members(members: Sequence["OutputMixture"]) -> "OutputMixture":
        """Return the equal mixture of several linearised networks' predictions. Their betas may differ."""
        first = members[0]
        if len(members) == 1:
            return first
        means = torch.cat([member.means for member in members])
        covariances = torch.cat([member.covariances for member in members if member.covariances is not None])
        mixture = mixture_of(first.likelihood, means, covariances, first.calibration)
        mixture.betas = torch.stack([member.likelihood.betas(means.device) for member in members])
        return mixture

    @property
    def rows(self) -> int:
        """The number of rows, n."""
        return self.means.shape[1]

    def take(self, rows: slice) -> Self:
        """Return the mixture of these rows."""
        part = copy.copy(self)
        part.means = self.means[:, rows]
        if self.covariances is not None:
            part.covariances = self.covariances[:, rows]
        if self.betas is not None and self.betas.ndim > 2:
            part.betas = self.betas[:, rows]
        if self.log_weights is not None:
            part.log_weights = self.log_weights[:, rows]
        if isinstance(self.calibration.dof, Tensor):
            part.calibration = replace(self.calibration, dof=self.calibration.dof[rows])
        return part

    def apart(self, members: int) -> Self:
        """Return the mixture of `members` n rows: the n of each member in turn, with only its own components."""
        if members == 1:
            return self

        def as_rows(values: Tensor) -> Tensor:
            return values.unflatten(0, (members, -1)).transpose(0, 1).flatten(1, 2)

        result = copy.copy(self)
        result.means = as_rows(self.means)
        if self.covariances is not None:
            result.covariances = as_rows(self.covariances)
        if self.betas is not None:
            by_row = self.betas if self.betas.ndim > 2 else self.betas[:, None]
            result.betas = as_rows(by_row.expand(len(self.means), self.rows, -1))
        if self.log_weights is not None:
            result.log_weights = as_rows(self.log_weights).log_softmax(0)
        result.conditions = {name: torch.cat([own] * members) for name, own in self.conditions.items()}
        return result

    def under(self, likelihood: Likelihood) -> "OutputMixture":
        """Return the same components under another likelihood."""
        mixture = mixture_of(likelihood, self.means, self.covariances, self.calibration)
        mixture.betas = self.betas
        mixture.log_weights = self.log_weights
        return mixture

    def average(self, values: Tensor) -> Tensor:
        """Return the mean of `values` [M, n, ...] over the components."""
        if self.log_weights is None:
            return values[0] if values.shape[0] == 1 else values.mean(0)
        return (self.log_weights.exp().view(*values.shape[:2], *[1] * (values.ndim - 2)) * values).sum(0)

    def log_average(self, log_values: Tensor) -> Tensor:
        """Return the log of the `average` of exp(`log_values`) [M, n]."""
        if self.log_weights is None:
            return log_values.logsumexp(0) - math.log(len(log_values))
        return (log_values + self.log_weights).logsumexp(0)

    def _given(self, count: int) -> Likelihood:
        """Return the likelihood of `count` copies of the rows, one after another."""
        if not self.conditions:
            return self.likelihood
        return self.likelihood.given(self._as_targets(self.means[0]).repeated(count))

    def _as_targets(self, values: Tensor) -> Targets:
        return Targets.unchecked(values, dict(self.conditions))

    def widened(self, variances: Tensor) -> Self:
        """Return a linearised mixture with these variances [n, C] added to those of its outputs."""
        assert self.covariances is not None
        result = copy.copy(self)
        result.covariances = self.covariances + variances.reshape(self.covariances.shape[1:-1]).diag_embed()
        return result

    def corrected(self, corrections: RowCorrections) -> Self:
        """Return a linearised mixture of one component with these corrections to its rows."""
        assert self.covariances is not None
        scale = corrections.scale.reshape(self.covariances.shape[1:-1]).to(self.covariances)
        result = copy.copy(self)
        result.covariances = self.covariances * scale[..., None] * scale[..., None, :]
        if corrections.noise is not None:
            result.betas = 1 / corrections.noise[None]
        return result.widened(corrections.basis.square().sum(-1).to(self.covariances))

    def row_numel(self, method: str) -> int:
        """Return about how many numbers the named method holds for each row, which sets the size of a batch."""
        nodes = NODES if self.covariances is not None and method in self.by_quadrature else 1
        return self.means[:, 0].numel() * nodes

    # Moments

    def component_variances(self) -> Tensor:
        """Return the variance of each output within each component, in the shape of `means`."""
        if self.covariances is None:
            return torch.zeros_like(self.means)
        return self.covariances.diagonal(dim1=-2, dim2=-1).clamp(min=0).reshape(self.means.shape)

    def output_mean(self) -> Tensor:
        """Return E[f] [n, ...] of the outputs f."""
        return self.average(self.means)

    def output_variance(self) -> Tensor:
        """Return Var[f] [n, ...]: the mean of the components' variances, plus the variance of their means."""
        if self.means.shape[0] == 1:
            return self.component_variances()[0]
        return self.average(self.component_variances() + (self.means - self.output_mean()).square())

    def mean(self) -> Tensor:
        """Return E[y] of each target, [n, ...]."""
        return self._moments()[0]

    def variance_components(self) -> Tensor:
        """Return [n, ..., 2]: the epistemic variance Var[E[y | f]], and the aleatoric one E[Var[y | f]]."""
        return torch.stack(self._moments()[1:], -1)

    def probs(self) -> Tensor:
        """Return the probability of each class, [n, ..., classes], or of the label 1 where each has one logit."""
        raise AttributeError(f"probs is for classes, and the likelihood is {self.likelihood!r}. Use mean.")

    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return E[E[y | f]], Var[E[y | f]] and E[Var[y | f]], over the outputs f."""
        outputs, weights = self._quadrature_rule()
        means, variances = mean_and_variance(self._distribution(outputs), outputs.device)
        means = means.unflatten(0, (len(outputs), -1))
        variances = variances.unflatten(0, (len(outputs), -1))
        mean = torch.tensordot(weights, means, 1)
        epistemic = torch.tensordot(weights, (means - mean).square(), 1)
        aleatoric = torch.tensordot(weights, variances, 1)
        return mean, epistemic, aleatoric

    def _distribution(self, outputs: Tensor) -> Distribution:
        """Return the distribution of S n rows' targets, at outputs [S, n, ...]."""
        return self._given(len(outputs)).distribution(outputs.flatten(0, 1))

    def _quadrature_rule(self, nodes: int = NODES) -> tuple[Tensor, Tensor]:
        """Return outputs [S, n, ...] and weights [S] that give each target's marginal distribution."""
        one_dimensional = self.means[0, 0].numel() == 1 or self.likelihood.elementwise
        if self.covariances is None or not one_dimensional:
            outputs = self._sobol_outputs(self.means)
            return outputs, outputs.new_full((len(outputs),), 1 / len(outputs))
        # The trapezoid rule converges geometrically under a Gaussian weight, and reaches far into the tails.
        z = torch.linspace(-10, 10, nodes, dtype=torch.float64, device=self.means.device)
        outputs = self.means + z.view(-1, *[1] * self.means.ndim) * self.component_variances().sqrt()
        weights = (-z.square() / 2).repeat_interleave(len(self.means)).softmax(0)
        return outputs.flatten(0, 1), weights

    def _sobol_outputs(self, means: Tensor) -> Tensor:
        """Return equally weighted, quasi-random outputs [S, n, ...] of the mixture, centred on `means`."""
        if self.covariances is None:
            return means.double()
        blocks = self.covariances.shape[2:4]
        noise = sobol_normal(blocks.numel(), means.device).view(NODES, 1, 1, *blocks)
        offsets = torch.einsum("mngij,smngj->smngi", covariance_sqrt(self.covariances.double()), noise)
        return (means + offsets.reshape(NODES, *means.shape)).flatten(0, 1)

    # Densities

    def log_prob_of(self, y: Targets) -> Tensor:
        """Return ln p of each row's targets, [n]. A target of weight 0 is left out, and other weights do nothing."""
        if not y.options:
            return self.log_prob(y.values)
        if y.needs_each_term:
            return self.log_prob_of_targets(y.unweighted())
        return self.log_prob(y.values).where(y.row_weights > 0, 0)

    def log_prob(self, y: Tensor) -> Tensor:
        """Return ln E[p(y | f)] [n] of plain targets [n, ...], over the outputs f."""
        return self._integrated_log_prob(self._as_targets(y))

    def log_prob_of_targets(self, y: Targets) -> Tensor:
        """Return `log_prob_of` targets with gaps, a sigma or limits, whose weights are 0 or 1."""
        return self._integrated_log_prob(y.entrywise())

    def _integrated_log_prob(self, y: Targets) -> Tensor:
        y = y.map(lambda tensor: tensor if tensor.dtype == torch.bool else tensor.double())
        if self.covariances is None:
            log_probs = self._log_likelihoods(self.means.double(), y.repeated(len(self.means)))
        else:
            log_probs = self._component_log_probs(self.covariances.double(), y)
        return log_probs.logsumexp(0) - math.log(len(log_probs))

    def _log_likelihoods(self, outputs: Tensor, y: Targets) -> Tensor:
        """Return ln p(y | output) [S, n] at outputs [S, n, ...], given targets [S n, ...]."""
        return terms_of(self.likelihood, y).log_prob(outputs.flatten(0, 1)).view(len(outputs), -1)

    def cdf(self, y: Targets) -> Tensor:
        """Return each target's own probability of being at most its value, with its sigma, [n, ...]."""
        outputs, weights = self._quadrature_rule(NODES // 4)
        each = y.repeated(len(outputs)).cast(torch.float64)
        try:
            below = cdf_anywhere(self.likelihood.given(each), outputs.flatten(0, 1), each.values.double())
        except NotImplementedError:
            return (self._draw(16 * NODES)[1] <= y.values).double().mean(0)
        return torch.tensordot(weights, below.unflatten(0, (len(outputs), -1)), 1)

    def _factorises_over_blocks(self, block_size: int) -> bool:
        """Return whether each target depends on the outputs of one covariance block alone."""
        return self.likelihood.elementwise

    def _component_log_probs(self, covariances: Tensor, y: Targets) -> Tensor:
        """Return ln p(y) [M, n] under each component, or at each quasi-random output if the integral is too large."""
        blocks, block_size = covariances.shape[2:4]
        dim = blocks * block_size
        means = self.means.double()
        sqrt = covariance_sqrt(covariances)
        each_component = y.repeated(len(means))
        if self._factorises_over_blocks(block_size):
            sqrt = sqrt.flatten(0, 2)
            means = means.reshape(len(sqrt), -1)
            each_component = each_component.map(lambda tensor: tensor.reshape(len(sqrt), -1))
        elif dim <= 300:  # beyond that, the search for the integrand's peak costs too much
            eye = torch.eye(blocks, device=sqrt.device).to(sqrt)
            sqrt = torch.einsum("mngij,gh->mngihj", sqrt, eye).reshape(-1, dim, dim)
            means = means.flatten(0, 1)
        else:
            outputs = self._sobol_outputs(self.means)
            return self._log_likelihoods(outputs, y.repeated(len(outputs)))
        log_probs = MarginalLikelihood(self.likelihood, means, sqrt, each_component).log_integral()
        return log_probs.view(*covariances.shape[:2], -1).sum(2)

    # Samples, and what is estimated from them

    def sample(self, count: int) -> Tensor:
        """Draw targets, [n, count, ...]."""
        return self._draw(count)[1].transpose(0, 1)

    def _draw_components(self, count: int) -> Tensor:
        """Draw the index of a component for each sample and row, [S, n]."""
        if self.log_weights is None:
            return integers(len(self.means), count, self.rows, device=self.means.device)
        edges = self.log_weights[:-1].exp().cumsum(0).T.contiguous()
        return torch.searchsorted(edges, uniform(edges, self.rows, count)).T

    def _of_components(self, values: Tensor, components: Tensor) -> Tensor:
        """Return the entries [S, n, ...] of `values` [M, n, ...] that belong to `components` [S, n]."""
        return values[components, torch.arange(self.rows, device=values.device)]

    def _draw_noise(self, covariances: Tensor, components: Tensor) -> Tensor:
        """Draw zero-mean Gaussians [S, n, ...] with the covariances of `components` [S, n]."""
        sqrts = covariance_sqrt(covariances.double())
        standard = normal(sqrts, len(components), *sqrts.shape[1:-1])
        noise = torch.zeros_like(standard)
        for index, sqrt in enumerate(sqrts):
            noise = noise.where(components[..., None, None] != index, torch.einsum("ngij,sngj->sngi", sqrt, standard))
        return noise.reshape(len(components), *self.means.shape[1:])

    def _draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Draw outputs [S, n, ...], and a target for each."""
        components = self._draw_components(count)
        outputs = self._of_components(self.means, components).double()
        if self.covariances is not None:
            outputs = outputs + self._draw_noise(self.covariances, components)
        with redirected():
            targets = self._distribution(outputs).sample()
        return outputs, targets.unflatten(0, (count, -1))

    def marginal(self) -> Marginal | None:
        """Return each target's distribution, if its components have their cdf and quantiles in closed form."""
        return None

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """Return the least values [n, Q, ...] at which each target's `cdf` reaches the Q `levels`."""
        if marginal := self.marginal():
            return mixture_quantiles([marginal], [1.0], levels)
        found = []
        for level in levels:
            with seeded(0, self.means.device):
                found.append(self.quantile(level))
        return torch.stack(found, 1)

    def quantile(self, level: float) -> Tensor:
        """Return the `quantiles` [n, ...] of one level, where there is no `marginal`."""
        outputs, weights = self._quadrature_rule(NODES // 4)
        flat = outputs.flatten(0, 1)
        discrete = is_discrete(self.likelihood, flat)
        given = self._given(len(outputs))

        def cdf(y: Tensor) -> Tensor:
            if discrete:
                y = y.floor()
            y = y.expand(len(outputs), *y.shape).flatten(0, 1)
            return torch.tensordot(weights, given.cdf(flat, y).unflatten(0, (len(outputs), -1)), 1)

        draws = self._draw(DRAWS)[1].double()
        try:
            quantile = invert_cdf(cdf, level, draws.amin(0) - int(discrete), draws.amax(0), 36, discrete)
        except (NotImplementedError, ValueError):  # no cdf, or one that refuses values off its support
            return self._draw(16 * NODES)[1].kthvalue(math.ceil(level * 16 * NODES), 0).values
        return quantile.floor() if discrete else quantile

    def mutual_information(self) -> Tensor:
        """Return I(y; f) = H(y) - E[H(y | f)] of each row, [n]."""
        return self._entropy_terms()[0]

    def entropy(self) -> Tensor:
        """Return H(y) = -E[ln p(y)] of each row, [n]."""
        return torch.add(*self._entropy_terms())

    def _entropy_terms(self) -> tuple[Tensor, Tensor]:
        """Return I(y; f) and H(y | f) for the outputs f, by Monte Carlo. They add up to the entropy of y."""
        outputs, y = self._draw(DRAWS)
        conditional = self._log_likelihoods(
            outputs, self._as_targets(y[0]).repeated(DRAWS).with_values(y.flatten(0, 1).to(outputs))
        )
        marginal = torch.stack([self.log_prob(targets) for targets in y])
        information = (conditional - marginal).mean(0).clamp(min=0)
        try:
            entropies = self._distribution(outputs).entropy()
        except NotImplementedError:
            return information, -conditional.mean(0)
        return information, entropies.reshape(DRAWS, self.rows, -1).sum(2).mean(0)


def mixture_of(
    likelihood: Likelihood, means: Tensor, covariances: Tensor | None, calibration: Calibration = UNCALIBRATED
) -> OutputMixture:
    """Return the distribution of the targets, given Gaussians over the outputs as `OutputMixture` describes."""
    closed_form = likelihood.predictive(means, covariances, calibration)
    return closed_form or OutputMixture(likelihood, means, covariances, calibration)
