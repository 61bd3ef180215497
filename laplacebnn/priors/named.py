"""The priors of named parameters: flat, or any continuous distribution, perhaps cut off at bounds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import warn
from laplacebnn.core.saving.serialize import PickleOnly, State, UserCode, user_object
from laplacebnn.priors import distributions
from laplacebnn.priors.mass import log_mass
from laplacebnn.priors.ranges import UnusablePriorError, is_on_simplex, range_of

#: The share of its interquartile range by which float32 may have moved a prior with no warning.
MOST_ROUNDING = 0.02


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


def own_copy(prior: Distribution | Bounded | None) -> Distribution | Bounded | None:
    """Return a prior that the user's later changes do not reach, and that can be copied and pickled."""
    if isinstance(prior, Bounded):
        return replace(prior, prior=distributions.copied(prior.prior))
    return distributions.copied(prior)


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
        self._given = given
        self.distribution = distributions.in_float64(given, device)
        on_cpu = distributions.in_float64(given, CPU)
        self.on_simplex = given is not None and is_on_simplex(on_cpu)
        low = torch.full(shape, -math.inf, dtype=torch.float64, device=CPU)
        high = -low
        self._log_normaliser = 0.0
        try:
            if given is not None:
                self._check_shape(given)
                low, high = (self._by_entry(end) for end in range_of(on_cpu))
            if bounds is not None:
                low = low.maximum(bounds.low.cpu())
                high = high.minimum(bounds.high.cpu())
                self._log_normaliser = self._log_mass_within(on_cpu, low, high)
        except UnusablePriorError as error:
            raise ValueError(f"The prior of {name!r} {error}") from None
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
        found = log_mass(prior, low, high) if (low < high).all() else -math.inf
        if found == -math.inf:
            raise UnusablePriorError("has no mass between its bounds. Change one of them.")
        return found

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

    def check_rounding(self) -> None:
        """Warn of a prior that is narrow for its distance from 0, if torch has rounded its arguments to float32."""
        error = 0.0 if self._given is None else distributions.rounding_error(self._given)
        remedy = "Give its arguments as torch.tensor(value, dtype=torch.float64)."
        if error == math.inf:
            raise ValueError(f"The prior of {self.name!r} has an argument that is too large for float32. {remedy}")
        if error > MOST_ROUNDING:
            warn(
                f"torch holds the prior of {self.name!r} in float32, whose rounding may have moved it by "
                f"{error:.2g} times its width. {remedy}"
            )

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

    def off_the_ends(self, start: Tensor) -> Tensor:
        """Move a start just inside the range, if it is on an end that has a density, as `HalfNormal` has at 0."""
        if self.distribution is None:
            return start
        # An end that was given as the same number as the start may since have been rounded to float32.
        at_low, at_high = ((start == end) | (start.float().double() == end) for end in (self.low, self.high))
        if not (at_low | at_high).any():
            return start
        ends = self.low.where(at_low, self.high.where(at_high, start))
        if not (self.log_prob(ends.reshape(1, -1)) > -math.inf or (self.high - self.low).isfinite().all()):
            return start
        # The least of three scales: the range, the end's own size, and the prior's spread about that end.
        scale = (self.high - self.low).minimum(ends.abs().where(ends != 0, math.inf))
        if (draws := distributions.typical_values(self.distribution)) is not None:
            scale = scale.fmin(torch.stack([(self._by_entry(draw) - ends).abs() for draw in draws]).mean(0))
        margin = scale.nan_to_num(posinf=1) / 1000
        start = start.maximum(self.low + margin).where(at_low, start)
        return start.minimum(self.high - margin).where(at_high, start)


def priors_to_state(priors: Mapping[str, Any]) -> State:
    """Return the state of a `Prior`'s `parameters`. A file has only the name of a distribution that is not torch's."""
    state: State = {}
    for name, prior in priors.items():
        entry = state[name] = {}
        if isinstance(prior, Bounded):
            entry["bounds"] = [prior.low, prior.high]
            prior = prior.prior
        try:
            entry["distribution"] = prior and distributions.describe(distributions.in_float64(prior, CPU))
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
