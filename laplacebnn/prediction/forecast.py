"""The predictive distribution of some rows under any likelihood, by quadrature over the network's outputs."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.gaussian import HeteroscedasticGaussian, StudentT
from laplacebnn.prediction.marginal import Integrand, student_log_marginal

NODES = 1024
DRAWS = 256
LARGEST_INTEGRAL = 300


@dataclass(frozen=True)
class Calibration:
    """A temperature on class logits; or, for Gaussian noise, a Student-t's squared scale and degrees of freedom."""

    temperature: float = 1.0
    spread: float = 1.0
    dof: float = math.inf

    def __str__(self) -> str:
        if self.temperature != 1:
            return f"logits times {self.temperature:.3g}"
        tails = "Gaussian tails" if self.dof == math.inf else f"Student-t with {self.dof:.3g} degrees of freedom"
        return tails + (f", squared scale times {self.spread:.3g}" if self.spread != 1 else "")


def covariance_root(covariance: Tensor) -> Tensor:
    """R with R R' = covariance, which may be singular."""
    lower, failed = torch.linalg.cholesky_ex(covariance)
    if not failed.any():
        return lower
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp(min=0).sqrt()[..., None, :]


def sobol_normal(size: int, device: torch.device) -> Tensor:
    """Evenly spread points [NODES, size] of a standard normal, in opposite pairs."""
    with CPU:
        engine = torch.quasirandom.SobolEngine(min(size, 4096), scramble=True, seed=0)
        uniform = engine.draw(NODES // 2, dtype=torch.float64).clamp(1e-9, 1 - 1e-9).to(device)
    noise = torch.special.ndtri(uniform)[:, torch.arange(size, device=device) % 4096]
    return torch.cat([noise, -noise])


def invert(cdf: Callable[[Tensor], Tensor], level: float, low: Tensor, high: Tensor, steps: int) -> Tensor:
    """The least y with cdf(y) >= level, elementwise, starting from a guess at a bracket."""
    for _ in range(200):
        below, above = cdf(low) >= level, cdf(high) < level
        if not (below | above).any():
            break
        width = (high - low).clamp(min=1e-12)
        low, high = low - 2 * width * below, high + 2 * width * above
    for _ in range(steps):
        middle = (low + high) / 2
        reached = cdf(middle) >= level
        low, high = low.where(reached, middle), middle.where(reached, high)
    return high


class Forecast:
    """An equal mixture of M Gaussians, or of M points, over the outputs of n rows.

    Parameters
    ----------
    centre : Tensor [M, n, ...]
    covariance : Tensor [M, n, G, g, g] or None
        A row's outputs, flattened, fall into G groups of g. The groups are taken as independent.
    """

    #: The questions that are answered by quadrature, and so take far more memory for each row.
    integrated: tuple[str, ...] = ("mean", "parts", "log_prob", "quantile", "entropy", "mutual_information")

    def __init__(
        self, likelihood: Likelihood, centre: Tensor, covariance: Tensor | None, calibration: Calibration
    ) -> None:
        self.likelihood, self.calibration = likelihood, calibration
        self.centre, self.covariance = centre, covariance

    @property
    def rows(self) -> int:
        return self.centre.shape[1]

    def take(self, rows: slice) -> Self:
        part = copy.copy(self)
        part.centre = self.centre[:, rows]
        part.covariance = None if self.covariance is None else self.covariance[:, rows]
        return part

    def floats(self, question: str) -> int:
        """The working numbers that a question takes for each row."""
        nodes = NODES if self.covariance is not None and question in self.integrated else 1
        if question == "log_prob" and self.covariance is not None and isinstance(self.likelihood, StudentT):
            nodes *= self.covariance.shape[-1]
        return self.centre[:, 0].numel() * nodes

    def component_variance(self) -> Tensor:
        if self.covariance is None:
            return torch.zeros_like(self.centre)
        return self.covariance.diagonal(dim1=-2, dim2=-1).clamp(min=0).reshape(self.centre.shape)

    def output_mean(self) -> Tensor:
        return self.centre.mean(0)

    def output_variance(self) -> Tensor:
        return (self.component_variance() + (self.centre - self.centre.mean(0)).square()).mean(0)

    def _displacements(self, noise: Tensor) -> Tensor:
        """Standard normal `noise` [S, M or 1, n or 1, G, g] with each component's covariance, [S, M, n, ...]."""
        assert self.covariance is not None
        moved = torch.einsum("mngij,smngj->smngi", covariance_root(self.covariance.double()), noise)
        return moved.reshape(len(noise), *self.centre.shape)

    def _sobol_outputs(self, centre: Tensor) -> Tensor:
        """Equally weighted outputs [S, n, ...] that stand for the mixture."""
        if self.covariance is None:
            return centre.double()
        shape = self.covariance.shape[2:4]
        noise = sobol_normal(shape.numel(), centre.device)
        return (centre + self._displacements(noise.view(NODES, 1, 1, *shape))).flatten(0, 1)

    def _nodes(self, count: int = NODES) -> tuple[Tensor, Tensor]:
        """Outputs [S, n, ...] and their weights [S], with which each target's marginal is right."""
        first = self.centre[0]
        separate = first[0].numel() == 1 or self.likelihood.elementwise
        if self.covariance is None or not separate:
            outputs = self._sobol_outputs(self.centre)
            return outputs, outputs.new_full((len(outputs),), 1 / len(outputs))
        # The trapezoid rule converges geometrically under a Gaussian weight, and reaches far into the tails.
        z = torch.linspace(-10, 10, count, dtype=torch.float64, device=first.device)
        outputs = self.centre + z.view(-1, *[1] * self.centre.ndim) * self.component_variance().sqrt()
        return outputs.flatten(0, 1), (-z.square() / 2).repeat_interleave(len(self.centre)).softmax(0)

    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        outputs, weights = self._nodes()
        distribution = self.likelihood.distribution(outputs.flatten(0, 1))
        means, variances = (v.unflatten(0, (len(outputs), -1)) for v in (distribution.mean, distribution.variance))
        mean = torch.tensordot(weights, means, 1)
        return (
            mean,
            torch.tensordot(weights, (means - mean).square(), 1),
            torch.tensordot(weights, variances, 1),
        )

    def mean(self) -> Tensor:
        return self._moments()[0]

    def parts(self) -> Tensor:
        """The epistemic and the aleatoric variance, on a last axis."""
        return torch.stack(self._moments()[1:], -1)

    def probs(self) -> Tensor:
        raise AttributeError(f"probs is for classes, and the likelihood is {self.likelihood!r}. Use mean.")

    def _log_likelihoods(self, outputs: Tensor, y: Tensor) -> Tensor:
        y = y.expand(*outputs.shape[:2], *y.shape[y.ndim - self._target_axes() :]).flatten(0, 1)
        return self.likelihood.log_prob(outputs.flatten(0, 1), y.to(outputs)).view(len(outputs), -1)

    def _target_axes(self) -> int:
        return len(self.likelihood.target_shape(self.centre[0, :1])) - 1

    def log_prob(self, y: Tensor) -> Tensor:
        if self.covariance is None:
            each = self._log_likelihoods(self.centre.double(), y)
        else:
            each = self._log_marginals(self.covariance.double(), y.double())
        return each.logsumexp(0) - math.log(len(each))

    def _log_marginals(self, covariance: Tensor, y: Tensor) -> Tensor:
        """ln p(y) [M, n] under each component; or, for too many outputs that act together, at equal nodes."""
        likelihood, centre, (groups, size) = self.likelihood, self.centre.double(), covariance.shape[2:4]
        root, y = covariance_root(covariance), y.expand(len(centre), *y.shape)
        if isinstance(likelihood, StudentT):
            residual, scale = (v.reshape(-1, size) for v in (y - centre, likelihood.precision(y).expand_as(y)))
            square, noise = (root @ root.mT).flatten(0, 2), sobol_normal(size, root.device)
            each = student_log_marginal(residual, square, 1 / scale, likelihood.dof, noise)
            return each.view(covariance.shape[:3]).sum(2)
        if likelihood.elementwise or (isinstance(likelihood, HeteroscedasticGaussian) and size > 1):
            root = root.flatten(0, 2)
            centre, y = centre.reshape(len(root), -1), y.reshape(len(root), -1)
        elif groups * size <= LARGEST_INTEGRAL:
            blocks = torch.einsum("mngij,gh->mngihj", root, torch.eye(groups, device=root.device).to(root))
            root, centre, y = blocks.reshape(-1, groups * size, groups * size), centre.flatten(0, 1), y.flatten(0, 1)
        else:
            return self._log_likelihoods(self._sobol_outputs(self.centre), y[0])
        each = Integrand(likelihood, centre, root, y).log_integral(sobol_normal(root.shape[1], root.device))
        return each.view(*covariance.shape[:2], -1).sum(2)

    def _picked(self, values: Tensor, components: Tensor) -> Tensor:
        """From `values` [M, n, ...], the entries of `components` [S, n]."""
        return values[components, torch.arange(self.rows, device=values.device)]

    def _components(self, count: int) -> Tensor:
        return torch.randint(len(self.centre), (count, self.rows), device=self.centre.device)

    def _noise(self, covariance: Tensor, components: Tensor) -> Tensor:
        """Draws [S, n, ...] of mean zero, from the chosen components of `covariance`."""
        roots = covariance_root(covariance.double())
        noise = roots.new_empty(len(components), *roots.shape[1:-1]).normal_()
        drawn = torch.zeros_like(noise)
        for index, root in enumerate(roots):
            drawn = drawn.where(components[..., None, None] != index, torch.einsum("ngij,sngj->sngi", root, noise))
        return drawn.reshape(len(components), *self.centre.shape[1:])

    def _draw(self, count: int) -> tuple[Tensor, Tensor]:
        """Outputs [S, n, ...], and a target for each."""
        components = self._components(count)
        outputs = self._picked(self.centre, components).double()
        if self.covariance is not None:
            outputs = outputs + self._noise(self.covariance, components)
        return outputs, self.likelihood.distribution(outputs.flatten(0, 1)).sample().unflatten(0, (count, -1))

    def sample(self, count: int) -> Tensor:
        """[n, count, ...]."""
        return self._draw(count)[1].transpose(0, 1)

    def quantile(self, level: float) -> Tensor:
        outputs, weights = self._nodes(count=NODES // 4)
        flat = outputs.flatten(0, 1)
        support = self.likelihood.distribution(flat[:1]).support
        discrete = support is not None and support.is_discrete

        def cdf(y: Tensor) -> Tensor:
            y = (y.floor() if discrete else y).expand(len(outputs), *y.shape).flatten(0, 1)
            return torch.tensordot(weights, self.likelihood.cdf(flat, y).unflatten(0, (len(outputs), -1)), 1)

        draws = self._draw(DRAWS)[1].double()
        try:
            found = invert(cdf, level, draws.amin(0) - int(discrete), draws.amax(0), steps=36)
        except (NotImplementedError, ValueError):  # no cdf, or one that refuses values off its support
            return self._draw(16 * NODES)[1].kthvalue(math.ceil(level * 16 * NODES), 0).values
        return found.floor() if discrete else found

    def _information(self) -> tuple[Tensor, Tensor]:
        """The mutual information, and the mean entropy given the outputs, both by Monte Carlo."""
        outputs, y = self._draw(DRAWS)
        given = self._log_likelihoods(outputs, y)
        information = (given - torch.stack([self.log_prob(targets) for targets in y])).mean(0).clamp(min=0)
        try:
            entropies = self.likelihood.distribution(outputs.flatten(0, 1)).entropy()
        except NotImplementedError:
            return information, -given.mean(0)
        return information, entropies.reshape(DRAWS, self.rows, -1).sum(2).mean(0)

    def mutual_information(self) -> Tensor:
        return self._information()[0]

    def entropy(self) -> Tensor:
        return torch.add(*self._information())
