"""The priors of named parameters: flat, or any continuous distribution, perhaps cut off at bounds."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from laplacebnn.core.devices import CPU
from laplacebnn.core.saving.serialize import PickleOnly, State, UserCode, user_object
from laplacebnn.networks.network import ParameterSlice
from laplacebnn.priors import distributions
from laplacebnn.priors.support import Support


@dataclass(frozen=True, eq=False)
class Bounded:
    """A distribution, or None for a flat prior, that is cut off outside `low` and `high`."""

    prior: Distribution | None
    low: Tensor
    high: Tensor


def check_prior_type(name: str, prior: Any) -> None:
    if not isinstance(prior, Distribution | Bounded | None):
        raise TypeError(
            f"The prior of {name} must be a torch.distributions object, such as Normal(0.0, 1.0), or None for a flat "
            f"one, but it is a {type(prior).__name__}."
        )


def entry_names(name: str, shape: torch.Size) -> list[str]:
    """Return a name for each entry of a parameter, such as "rate", "rate[0]" or "rate[0, 1]"."""
    if not shape:
        return [name]
    return [f"{name}{index}" for index in torch.ones(shape, device=CPU).nonzero().tolist()]


class NamedPrior:
    """The prior of one parameter tensor.

    Attributes
    ----------
    distribution : Distribution or None
        In float64. None is flat.
    low, high : Tensor
        The range of each entry, in the parameter's shape.
    """

    def __init__(self, name: str, prior: Distribution | Bounded | None, shape: torch.Size, device: torch.device):
        self.name = name
        self.shape = shape
        bounds = prior if isinstance(prior, Bounded) else None
        given = prior.prior if isinstance(prior, Bounded) else prior
        self.distribution = distributions.in_float64(given, device)
        self.on_simplex = given is not None and distributions.is_on_simplex(given)
        low = torch.full(shape, -math.inf, dtype=torch.float64, device=CPU)
        high = -low
        if given is not None:
            self._check_shape(given)
            low, high = (self._by_entry(end) for end in distributions.range_of(given, name))
        self._log_normaliser = 0.0
        if bounds is not None:
            low = low.maximum(bounds.low.cpu())
            high = high.minimum(bounds.high.cpu())
            self._log_normaliser = self._log_mass_within(given, low, high)
        self.low = low.to(device)
        self.high = high.to(device)

    def _check_shape(self, prior: Distribution) -> None:
        own = prior.batch_shape + prior.event_shape
        fits = len(own) <= len(self.shape) and all(a in (1, b) for a, b in zip(own[::-1], self.shape[::-1]))
        if not (fits or own.numel() == self.shape.numel() == 1) or (self.on_simplex and len(self.shape) != 1):
            raise ValueError(f"The prior of {self.name!r} has shape {tuple(own)}, but it has {tuple(self.shape)}.")

    def _by_entry(self, values: Tensor) -> Tensor:
        return (values.reshape(()) if values.numel() == 1 else values).expand(self.shape)

    def _log_mass_within(self, prior: Distribution | None, low: Tensor, high: Tensor) -> float:
        if prior is None:
            return float((high - low).log().nan_to_num(posinf=0).sum())
        if prior.event_shape:
            raise ValueError(f"The prior of {self.name!r} joins its entries, so it cannot be cut off. Drop the bounds.")
        has_room = bool((low < high).all())
        log_mass = distributions.log_mass(distributions.in_float64(prior, CPU), low, high) if has_room else -math.inf
        if log_mass == -math.inf:
            raise ValueError(f"The prior of {self.name!r} has no mass between its bounds. Change one of them.")
        return log_mass

    @property
    def entry_names(self) -> list[str]:
        return entry_names(self.name, self.shape)

    @property
    def is_improper(self) -> bool:
        return self.distribution is None and not (self.high - self.low).isfinite().all()

    def log_prob(self, values: Tensor) -> Tensor:
        """Return the log density [S] at values [S, size] that are within the range. An improper prior's is 0."""
        if self.distribution is None:
            return values.new_full((len(values),), -self._log_normaliser)
        terms = self.distribution.log_prob(values.reshape(len(values), *(self.shape or (1,))))
        return terms.reshape(len(values), -1).sum(1) - self._log_normaliser

    def check_start(self, start: Tensor) -> None:
        """Refuse a start at which the search cannot begin. Only a flat prior's may lie on an end of its range."""
        start = start.detach().double()
        inside = (self.low <= start) & (start <= self.high)
        if self.distribution is not None:
            inside &= (start != self.low) & (start != self.high)
        if self.on_simplex:
            inside = (start > 0) & ((start.sum() - 1).abs() < 1e-6)
        if not (inside.all() and self.log_prob(start.reshape(1, -1)).isfinite()):
            entry = int(inside.flatten().int().argmin())
            allowed = f"from {self.low.flatten()[entry]:g} to {self.high.flatten()[entry]:g}"
            raise ValueError(
                f"{self.entry_names[entry]!r} starts at {start.flatten()[entry]:g}, which is outside "
                f"its bounds or prior ({'positive, with a sum of 1' if self.on_simplex else allowed}). Start it inside."
            )


def _constraint(low: float, high: float) -> Any:
    if low == -math.inf:
        return None if high == math.inf else constraints.less_than(high)
    return constraints.greater_than(low) if high == math.inf else constraints.interval(low, high)


class Coordinates:
    """A map from points [S, size] to the named parameters' values [S, K], as `torch.distributions.biject_to` gives it.

    Parameters
    ----------
    maps_bounds : bool
        Whether a flat prior's bounds are mapped away too. If not, its values are their own coordinates.

    Attributes
    ----------
    low, high : Tensor [size]
        The bounds that remain on the points.
    positions : Tensor [size]
        The value that each coordinate stands for. A simplex has none for its last.
    is_mapped : Tensor [size]
        Whether a coordinate differs from its value.
    """

    def __init__(self, priors: Sequence[NamedPrior], maps_bounds: bool) -> None:
        ranges: list[tuple[float, float]] = []
        remaining: list[tuple[float, float]] = []
        scalars: list[int] = []
        simplexes = []
        whole = (-math.inf, math.inf)
        count = 0
        for prior in priors:
            entries = list(range(count, count + prior.shape.numel()))
            count += len(entries)
            if prior.on_simplex:
                simplexes.append((entries, Support(constraints.simplex, len(entries))))
                continue
            own = list(zip(prior.low.flatten().tolist(), prior.high.flatten().tolist()))
            stays = prior.distribution is None and not maps_bounds
            ranges += [whole] * len(own) if stays else own
            remaining += own if stays else [whole] * len(own)
            scalars += entries
        # One `Support` for each range keeps the coordinates in an order that is known here.
        by_range: dict[tuple[float, float], list[int]] = {}
        for entry, ends in zip(scalars, ranges):
            by_range.setdefault(ends, []).append(entry)
        self._blocks = [(own, Support(_constraint(*ends), len(own))) for ends, own in by_range.items()] + simplexes
        self.is_identity = all(support.is_unconstrained for _, support in self._blocks)
        self.n_scalars = len(scalars)
        like = priors[0].low
        positions = [entry for entries, support in self._blocks for entry in entries[: support.size]]
        mapped = [not support.is_unconstrained for _, support in self._blocks for _ in range(support.size)]
        bounds = dict(zip(scalars, remaining))
        self.size = len(positions)
        self.positions = like.new_tensor(positions, dtype=torch.int64)
        self.is_mapped = like.new_tensor(mapped, dtype=torch.bool)
        self.low, self.high = like.new_tensor([bounds.get(entry, whole) for entry in positions]).T
        in_blocks = [entry for entries, _ in self._blocks for entry in entries]
        self._inverse_order = self.positions.new_tensor(in_blocks).argsort()

    def constrain(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values [S, K] of points [S, size], and the map's log determinant [S]."""
        if self.is_identity:
            return points, points.new_zeros(len(points))
        pieces = points.split([support.size for _, support in self._blocks], 1)
        values, log_dets = zip(*(support.constrain(piece) for (_, support), piece in zip(self._blocks, pieces)))
        return torch.cat(values, 1)[:, self._inverse_order], sum(log_dets[1:], log_dets[0])

    def unconstrain(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points of values [S, K], and whether each [S] is within every range."""
        points = values
        inside = torch.ones(len(values), dtype=torch.bool, device=values.device)
        if not self.is_identity:
            pieces, insides = zip(*(support.unconstrain(values[:, entries]) for entries, support in self._blocks))
            points = torch.cat(pieces, 1)
            inside = torch.stack(insides).all(0)
        return points, inside & ((self.low <= points) & (points <= self.high)).all(1)


class PriorExpansion(NamedTuple):
    """The named priors' -ln p around a point, in some `Coordinates` and with the Jacobian of their map.

    Attributes
    ----------
    point : Tensor [size]
    tangent : Tensor [K, size]
        The derivative of the values by the point.
    hessian : Tensor [size, size]
        It need not be positive.
    """

    point: Tensor
    tangent: Tensor
    hessian: Tensor


class NamedPriors:
    """The priors of all of a model's named parameters, whose K entries are among its P weights.

    Attributes
    ----------
    indices, others : Tensor
        The places in the weight vector of those entries, and of the weights that have a Gaussian prior.
    """

    def __init__(self, priors: Mapping[ParameterSlice, Any], size: int) -> None:
        device = next(iter(priors)).value.device
        self.spans = [parameter.span for parameter in priors]
        self.priors = [NamedPrior(own.name, prior, own.value.shape, device) for own, prior in priors.items()]
        self.has_distributions = any(prior.distribution is not None for prior in self.priors)
        is_named = torch.zeros(size, dtype=torch.bool, device=device)
        for span in self.spans:
            is_named[span] = True
        self.indices = is_named.nonzero()[:, 0]
        self.others = (~is_named).nonzero()[:, 0]
        #: The coordinates in which the Laplace approximation is a Gaussian.
        self.laplace = Coordinates(self.priors, maps_bounds=False)
        self._is_constant = not (
            self.has_distributions or (self.laplace.low.isfinite() | self.laplace.high.isfinite()).any()
        )

    @cached_property
    def sampling(self) -> Coordinates:
        """The coordinates in which VI, SVGD and HMC move."""
        return Coordinates(self.priors, maps_bounds=True)

    @cached_property
    def entry_names(self) -> list[str]:
        return [name for prior in self.priors for name in prior.entry_names]

    @property
    def improper(self) -> list[str]:
        """The names of the parameters whose priors are flat without two bounds."""
        return [prior.name for prior in self.priors if prior.is_improper]

    def check_start(self, weights: Tensor) -> None:
        for prior, span in zip(self.priors, self.spans):
            prior.check_start(weights[span].view(prior.shape))

    def within_bounds(self, weights: Tensor, margins: Tensor) -> Tensor:
        """Return weights [P] that keep these margins [K] from a flat prior's bounds, or a quarter of their distance."""
        box = self.laplace
        places = self.indices[box.positions]
        margins = margins[box.positions].minimum((box.high - box.low) / 4)
        return weights.index_copy(
            0, places, weights[places].double().clamp(box.low + margins, box.high - margins).to(weights)
        )

    def by_name(self, values: Tensor) -> dict[str, Tensor]:
        """Split values [S, K] into each parameter's [S, ...]."""
        pieces = values.split([prior.shape.numel() for prior in self.priors], 1)
        return {prior.name: piece.reshape(len(values), *prior.shape) for prior, piece in zip(self.priors, pieces)}

    def constrain(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights [S, P] and the log determinant of points: the other weights, then `sampling`'s."""
        values, log_det = self.sampling.constrain(points[:, len(self.others) :])
        if not len(self.others):
            return values, log_det
        order = torch.cat([self.others, self.indices]).argsort()
        return torch.cat([points[:, : len(self.others)], values], 1)[:, order], log_det

    def unconstrain(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        points, inside = self.sampling.unconstrain(weights[:, self.indices])
        return torch.cat([weights[:, self.others], points], 1), inside

    def log_prob(self, values: Tensor) -> Tensor:
        """Return the log density [S] of float64 values [S, K] that are within their ranges."""
        pieces = values.split([prior.shape.numel() for prior in self.priors], 1)
        return torch.stack([prior.log_prob(piece) for prior, piece in zip(self.priors, pieces)]).sum(0)

    def _log_prob_of_points(self, points: Tensor, coordinates: Coordinates) -> Tensor:
        values, log_det = coordinates.constrain(points)
        return self.log_prob(values) + log_det

    @cached_property
    def _flat_error(self) -> Tensor:
        return -self.log_prob(self.indices.double()[None])[0]

    def error(self, weights: Tensor) -> Tensor:
        """Return these priors' term of E at weights [P]: -ln p of their point in the `laplace` coordinates."""
        if self._is_constant:
            return self._flat_error
        points, inside = self.laplace.unconstrain(weights[None, self.indices].double())
        error = -self._log_prob_of_points(points, self.laplace)[0] if self.has_distributions else self._flat_error
        return error.where(inside[0], math.inf)

    @torch.enable_grad()
    def error_and_grad(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return `error`, and its gradient [P] by the weights."""
        if not self.has_distributions:
            return self.error(weights), torch.zeros_like(weights)
        weights = weights.detach().requires_grad_()
        error = self.error(weights)
        return error.detach(), _gradient(error, weights)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def expand(self, weights: Tensor, coordinates: Coordinates) -> PriorExpansion:
        """Expand -ln p around weights [P]."""
        point = coordinates.unconstrain(weights[None, self.indices].detach().double())[0][0]
        count = len(self.indices)
        if coordinates.is_identity and not self.has_distributions:
            return PriorExpansion(point, torch.ones_like(point).diag(), point.new_zeros(count, count))
        # Row i of a batch of copies is differentiated for row i of each matrix.
        copies = point.repeat(count, 1).requires_grad_()
        tangent = _gradient(coordinates.constrain(copies)[0].diagonal().sum(), copies)
        gradient = _gradient(-self._log_prob_of_points(copies, coordinates).sum(), copies, create_graph=True)
        hessian = _gradient(gradient.diagonal().sum(), copies)[: len(point)]
        return PriorExpansion(point, tangent, (hessian + hessian.T) / 2)


def _gradient(scalar: Tensor, source: Tensor, create_graph: bool = False) -> Tensor:
    if not scalar.requires_grad:
        return torch.zeros_like(source)
    return torch.autograd.grad(scalar, source, create_graph=create_graph, materialize_grads=True)[0]


def priors_to_state(priors: Mapping[str, Any]) -> State:
    """Return the state of a `Prior`'s `parameters`. A file has only the name of a distribution that is not torch's."""
    state: State = {}
    for name, prior in priors.items():
        entry = state[name] = {}
        if isinstance(prior, Bounded):
            entry["bounds"] = [prior.low, prior.high]
            prior = prior.prior
        try:
            entry["distribution"] = None if prior is None else distributions.describe(prior)
        except TypeError:
            entry |= {"distribution": type(prior).__name__, "own": PickleOnly(prior)}
    return state


def priors_from_state(state: State, user_code: UserCode) -> dict[str, Any]:
    priors = {}
    for name, entry in state.items():
        prior = entry.get("own", entry["distribution"])
        if isinstance(prior, str):
            given = user_object({}, user_code, "prior", f"the model's `prior`, which has the {prior} of {name!r},")
            found = (getattr(given, "parameters", None) or {}).get(name)
            found = found.prior if isinstance(found, Bounded) else found
            if type(found).__name__ != prior:
                raise ValueError(f"prior= must be the model's lb.Prior, which has a {prior} for {name!r}.")
            prior = found
        prior = distributions.build(prior)
        priors[name] = Bounded(prior, *entry["bounds"]) if "bounds" in entry else prior
    return priors
