"""A likelihood's own parameters as one unconstrained point, and their names in a table."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from laplacebnn.core.devices import CPU
from laplacebnn.likelihoods.base import Likelihood


class Rising(constraints.Constraint):
    """Vectors whose entries rise."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return (value.diff() > 0).all(-1) & value.isfinite().all(-1)


class _FromGaps(Transform):
    """The map from the first entry, and the logarithms of the gaps after it, to a rising vector."""

    bijective = True
    domain = constraints.real_vector
    codomain = Rising()

    def _call(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., :1], x[..., 1:].exp()], -1).cumsum(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.cat([y[..., :1], y.diff().log()], -1)


biject_to.register(Rising, lambda constraint: _FromGaps())


def constraint_of(likelihood: Likelihood, name: str) -> Any:
    return likelihood.constraints.get(name, constraints.positive)


class LikelihoodCoordinates:
    """Some of a likelihood's `hyperparameters`, each mapped to the whole real line: a positive one by its logarithm.

    Attributes
    ----------
    start : Tensor [k]
        The point of the likelihood's own values.
    owners : list of str
        The parameter that each coordinate belongs to.
    """

    def __init__(self, likelihood: Likelihood, names: Sequence[str], device: torch.device) -> None:
        self.likelihood = likelihood
        self.names = tuple(names)
        own = likelihood.hyperparameters()
        self._transforms = {name: biject_to(constraint_of(likelihood, name)) for name in names}
        self._is_vector = {name: isinstance(own[name], tuple) for name in names}
        values = {name: torch.tensor(own[name], dtype=torch.float64, device=device).reshape(-1) for name in names}
        pieces = [self._transforms[name].inv(value) for name, value in values.items()]
        self._sizes = [len(piece) for piece in pieces]
        self.owners = [name for name, size in zip(names, self._sizes) for _ in range(size)]
        self.start = torch.cat([torch.empty(0, dtype=torch.float64, device=device), *pieces])

    def are(self, constraint: Any) -> Tensor:
        """Return whether each coordinate's parameter has this constraint, [k]."""
        flags = [constraint_of(self.likelihood, name) is constraint for name in self.owners]
        return self.start.new_tensor(flags).bool()

    @cached_property
    def are_locations(self) -> Tensor:
        """Whether each coordinate is in the user's own units, and is no logarithm or logit, [k]."""
        rising = [name for name in self.names if isinstance(constraint_of(self.likelihood, name), Rising)]
        flags = self.are(constraints.real)
        flags[[self.owners.index(name) for name in rising]] = True
        return flags

    def values(self, points: Tensor) -> dict[str, Tensor]:
        """Return each parameter's values [..., entries] at points [..., k]."""
        pieces = points.split(self._sizes, -1) if self.names else ()
        return {name: self._transforms[name](piece) for name, piece in zip(self.names, pieces)}

    def at(self, point: Tensor) -> Likelihood:
        """Return the likelihood at a point [k]."""
        return self.likelihood.with_hyperparameters(self.values(point))

    def by_row(self, points: Tensor) -> Likelihood:
        """Return the likelihood of rows that each have a point, [n, ..., k] with as many axes as the outputs."""
        values = self.values(points)
        vectors = [name for name in values if self._is_vector[name] and name != "beta"]
        return self.likelihood.with_hyperparameters(values | {name: values[name].unsqueeze(-2) for name in vectors})

    def named_values(self, points: Tensor) -> dict[str, Tensor]:
        """Return the values [S, ...] at points [S, k] as the user sees them: beta as the standard deviation "noise"."""
        values = {name: own if self._is_vector[name] else own[:, 0] for name, own in self.values(points).items()}
        return dict(("noise", own.rsqrt()) if name == "beta" else (name, own) for name, own in values.items())

    @property
    def row_names(self) -> list[str]:
        """The name of each entry of `named_values`. Cuts count from 1, as the levels above them do."""
        rows = []
        for name, size in zip(self.names, self._sizes):
            first = int(isinstance(constraint_of(self.likelihood, name), Rising))
            shown = "noise" if name == "beta" else name
            rows += [f"{shown}[{first + index}]" for index in range(size)] if self._is_vector[name] else [shown]
        return rows


def all_coordinates(likelihood: Likelihood) -> LikelihoodCoordinates:
    return LikelihoodCoordinates(likelihood, list(likelihood.hyperparameters()), CPU)


def likelihood_values(likelihood: Likelihood, count: int) -> dict[str, Tensor]:
    """Return `count` copies of the `named_values` of all the likelihood's parameters."""
    coordinates = all_coordinates(likelihood)
    return coordinates.named_values(coordinates.start.expand(count, -1))
