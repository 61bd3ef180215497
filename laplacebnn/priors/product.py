"""The product of Gaussian groups and the priors of named parameters."""

import glob
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.autograd import gradient_of
from laplacebnn.networks.network import Network
from laplacebnn.networks.slices import ParameterSlice
from laplacebnn.networks.subsets import kept_indices, matching_parameters
from laplacebnn.priors.coordinates import Coordinates
from laplacebnn.priors.gaussian import PriorAtPoints, PriorExpansion, WeightPrior
from laplacebnn.priors.named import NamedPrior
from laplacebnn.priors.prior import DEFAULT_ALPHA, Groups, Prior, find_groups, find_mean, find_named

#: A coordinate that is a logarithm or a logit starts no wider than this precision allows.
LEAST_MAPPED_PRECISION = 0.25


class ProductPrior(WeightPrior):
    """Named parameters, whose K entries are among the P weights, beside any Gaussian groups.

    Unless it `is_unconstrained`, a point holds the Gaussian weights, and then the `sampling` coordinates.

    Attributes
    ----------
    priors : list of NamedPrior
    indices, others : Tensor
        The places in the weight vector of the K entries, and of the weights that have a Gaussian prior.
    laplace, sampling : Coordinates
        The Laplace approximation is a Gaussian in the first. VI, SVGD and HMC move in the second.
    """

    is_diagonal = False

    def __init__(
        self, alpha: float | tuple[float, ...], grouping: Groups, mean: Tensor | None, named: dict[ParameterSlice, Any]
    ) -> None:
        super().__init__(alpha, grouping, mean)
        self.priors = [NamedPrior(own.name, prior, own.value.shape, own.value.device) for own, prior in named.items()]
        self.names = [prior.name for prior in self.priors]
        self.improper = [prior.name for prior in self.priors if prior.is_improper]
        self.entry_names = [name for prior in self.priors for name in prior.entry_names]
        self.has_distributions = any(prior.distribution is not None for prior in self.priors)
        is_named = grouping.index == len(grouping.names)
        self.indices = is_named.nonzero()[:, 0]
        self.others = (~is_named).nonzero()[:, 0]
        self.laplace = Coordinates(self.priors, maps_bounds=False)
        has_bounds = (self.laplace.low.isfinite() | self.laplace.high.isfinite()).any()
        self.sampling = Coordinates(self.priors, maps_bounds=True) if has_bounds else self.laplace
        self.is_unconstrained = self.sampling.is_identity
        if not self.is_unconstrained:
            self.order = torch.cat([self.others, self.indices[self.sampling.positions]]).tolist()
            self.size = len(self.order)
        self._flat_error = None if self.has_distributions else -self._named_log_prob(self.indices.double()[None])[0]

    def split(self, values: Tensor) -> dict[str, Tensor]:
        """Split the named entries [S, K] into each parameter's [S, ...]."""
        pieces = values.split([prior.shape.numel() for prior in self.priors], 1)
        return {prior.name: piece.reshape(len(values), *prior.shape) for prior, piece in zip(self.priors, pieces)}

    def by_name(self, weights: Tensor) -> dict[str, Tensor]:
        return self.split(weights[:, self.indices])

    def within_bounds(self, weights: Tensor, margins: Tensor) -> Tensor:
        """Return weights [P] that keep these margins [K] from a flat prior's bounds, or a quarter of their distance."""
        box = self.laplace
        places = self.indices[box.positions]
        margins = margins[box.positions].minimum((box.high - box.low) / 4)
        inside = weights[places].double().clamp(box.low + margins, box.high - margins)
        return weights.index_copy(0, places, inside.to(weights))

    def _named_log_prob(self, values: Tensor) -> Tensor:
        """Return the log density [S] of float64 values [S, K] that are within their ranges."""
        pieces = values.split([prior.shape.numel() for prior in self.priors], 1)
        return torch.stack([prior.log_prob(piece) for prior, piece in zip(self.priors, pieces)]).sum(0)

    def _log_prob_of_points(self, points: Tensor, coordinates: Coordinates) -> Tensor:
        values, log_det = coordinates.constrain(points)
        return self._named_log_prob(values) + log_det

    def _named_error(self, weights: Tensor) -> Tensor:
        """Return the named priors' term of E at weights [P]: -ln p of their point in the `laplace` coordinates."""
        if self._flat_error is not None and self.is_unconstrained:
            return self._flat_error
        points, inside = self.laplace.unconstrain(weights[None, self.indices].double())
        error = -self._log_prob_of_points(points, self.laplace)[0] if self._flat_error is None else self._flat_error
        return error.where(inside[0], math.inf)

    @torch.enable_grad()
    def value_and_grad(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        variable = weights.detach().requires_grad_(self.has_distributions)
        error = self._named_error(variable)
        gradient = gradient_of(error, variable)
        if not len(self.others):
            return error.detach(), gradient
        gaussian_error, gaussian_gradient = super().value_and_grad(weights)
        return gaussian_error + error.detach(), gaussian_gradient + gradient

    @torch.inference_mode(False)
    @torch.enable_grad()
    def expand(self, weights: Tensor, coordinates: Coordinates | None = None) -> PriorExpansion:
        """Expand in the `laplace` coordinates, unless others are given."""
        coordinates = coordinates or self.laplace
        weights = weights.detach()
        error = float(self._named_error(weights))
        point = coordinates.unconstrain(weights[None, self.indices].double())[0][0]
        count = len(self.indices)
        if coordinates.is_identity and not self.has_distributions:
            return PriorExpansion(error, point, torch.ones_like(point).diag(), point.new_zeros(count, count))
        _, _, tangent, hessian = self.expand_at(point[None], coordinates)
        return PriorExpansion(error, point, tangent[0], hessian[0])

    def errors_at(self, points: Tensor) -> Tensor:
        """Return the named priors' term of E [S] at points [S, size] within the bounds of the `laplace` coordinates."""
        if self._flat_error is not None:
            return self._flat_error.expand(len(points))
        return -self._log_prob_of_points(points, self.laplace)

    @torch.enable_grad()
    def expand_at(self, points: Tensor, coordinates: Coordinates | None = None) -> tuple[Tensor, ...]:
        """Return `errors_at`, its gradient [S, size], and the tangent and the Hessian of each point's expansion."""
        coordinates = coordinates or self.laplace
        count, size = len(self.indices), points.shape[1]
        # Copy i of each point is differentiated for row i of its matrices.
        copies = points[:, None].repeat(1, count, 1).requires_grad_()
        values, log_det = coordinates.constrain(copies.flatten(0, 1))
        errors = -self._named_log_prob(values) - log_det
        tangent = gradient_of(values.view(-1, count, count).diagonal(dim1=1, dim2=2).sum(), copies)
        gradient = gradient_of(errors.sum(), copies, create_graph=True)
        hessian = gradient_of(gradient.diagonal(dim1=1, dim2=2).sum(), copies)[:, :size]
        return errors.detach()[::count], gradient.detach()[:, 0], tangent, (hessian + hessian.mT) / 2

    def expand_for_sampling(self, weights: Tensor) -> PriorExpansion:
        """Expand in the `sampling` coordinates, with enough curvature that none of them starts too wide."""
        expansion = self.expand(weights, self.sampling)
        return expansion._replace(hessian=expansion.hessian + (LEAST_MAPPED_PRECISION * self.sampling.is_mapped).diag())

    def gammas(self, by_weight: Tensor) -> Tensor:
        return torch.cat([super().gammas(by_weight), by_weight[self.indices]])

    def in_own_units(self, damping: Tensor, sizes: Callable[[], Tensor]) -> Tensor:
        own = sizes()[self.indices]
        damping[self.indices] /= own.where(own > 0, 1).square()
        return damping

    @contextmanager
    def kept_inside(self, weights: Tensor) -> Iterator[None]:
        before = weights[self.indices]
        yield
        if not self._named_error(weights).isfinite():
            weights[self.indices] = before

    def constrain(self, points: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_unconstrained:
            return super().constrain(points)
        values, log_det = self.sampling.constrain(points[:, len(self.others) :])
        if not len(self.others):
            return values, log_det
        order = torch.cat([self.others, self.indices]).argsort()
        return torch.cat([points[:, : len(self.others)], values], 1)[:, order], log_det

    def unconstrain(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        if self.is_unconstrained:
            return super().unconstrain(weights)
        points, inside = self.sampling.unconstrain(weights[:, self.indices])
        return torch.cat([weights[:, self.others], points], 1), inside

    def starting_point(self, weights: Tensor) -> Tensor:
        sizes = weights[self.indices].double().abs()
        return self.unconstrain(self.within_bounds(weights, 1e-10 * sizes.where(sizes > 0, 1))[None])[0][0]

    @torch.enable_grad()
    def at(self, points: Tensor) -> PriorAtPoints:
        points = points.detach().requires_grad_()
        weights, log_det = self.constrain(points)
        log_prob = self._named_log_prob(weights[:, self.indices].double()) + log_det
        if len(self.others):
            log_prob = log_prob + self._gaussian_log_prob(self.offset(weights))

        @torch.enable_grad()
        def pull_back(gradient: Tensor) -> Tensor:
            return gradient_of((weights * gradient).sum() + log_prob.sum(), points)

        return PriorAtPoints(weights.detach(), log_prob.detach, pull_back)

    def point_precisions(self, weights: Tensor, diagonal: Tensor) -> Tensor:
        expansion = self.expand(weights, self.sampling)
        own = diagonal[self.indices] @ expansion.tangent.square() + expansion.hessian.diagonal().clamp(min=0)
        own = own + LEAST_MAPPED_PRECISION * self.sampling.is_mapped
        by_weight = diagonal + self.precision
        by_weight[self.indices[self.sampling.positions]] = own.where(own > 0, 1)
        return by_weight[self.order]


def lay_out(prior: Prior, network: Network, start: Tensor | None = None) -> WeightPrior:
    """Return the user's prior as one over this network's free weights. Refuse a `start` [P] outside its support."""
    named = find_named(prior.parameters, network)
    arguments = (prior.alpha, find_groups(prior.groups, network, named), find_mean(prior.mean, network))
    if not named:
        return WeightPrior(*arguments)
    product = ProductPrior(*arguments, named)
    if start is not None:
        for own, value in zip(product.priors, product.by_name(start[None]).values()):
            own.check_rounding()
            own.check_start(value[0])
    return product


def prior_of_subset(prior: Prior, laid_out: WeightPrior, network: Network, subset: Network) -> Prior:
    """Return the prior under which the free weights of `subset` keep the precisions and means that they had."""
    kept = kept_indices(network, subset)
    free = {parameter.name for parameter in subset.slices}
    named = {own.name: given for own, given in find_named(prior.parameters, network).items() if own.name in free}
    groups = prior.groups
    if not isinstance(groups, str):
        free -= set(named)
        patterns = {
            group: [glob.escape(own.name) for own in matching_parameters(network.slices, wanted) if own.name in free]
            for group, wanted in groups.items()
        }
        groups = {group: names for group, names in patterns.items() if names}
    alpha = DEFAULT_ALPHA if prior.alpha_is_default else prior.alpha
    if isinstance(alpha, tuple):
        grouping = find_groups(groups, subset, find_named(named, subset))
        by_group = laid_out.alpha.new_empty(len(grouping.names) + 1)
        alpha = by_group.index_copy_(0, grouping.index, laid_out.precision[kept])[:-1].tolist() or DEFAULT_ALPHA
    return Prior(alpha, groups=groups, mean=0.0 if laid_out.mean is None else laid_out.mean[kept], parameters=named)


def as_product(prior: WeightPrior) -> ProductPrior:
    """Return a prior that is known to have named parameters, as that class."""
    assert isinstance(prior, ProductPrior)
    return prior
