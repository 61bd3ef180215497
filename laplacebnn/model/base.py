"""What the inference methods need of a `Model` or a `Density`, so that they need not tell the two apart."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from laplacebnn.core.posterior import Immutable
from laplacebnn.core.saving.serialize import Stateful
from laplacebnn.networks.units import UnitMap
from laplacebnn.priors.gaussian import WeightPrior
from laplacebnn.priors.support import Range, Support


class BaseModel(Immutable, Stateful):
    """A space of unknowns to infer.

    The methods move through unconstrained *points*. `constrain` maps those to the *values* that the user sees.
    For a `Model` both are the weight vector, unless a named prior has a range or the points are standardised weights.
    """

    #: Whether a posterior of this model can predict targets from inputs.
    has_predictive: bool
    #: The map between points and values.
    space: Support | WeightPrior | UnitMap
    #: Whether a posterior's summary lists parameters by name.
    has_named_parameters = False
    #: Whether the user's own functions of the named parameters take numpy arrays.
    uses_numpy = False
    #: The reason, if there is one, why this model has no evidence.
    why_no_evidence: str | None = None
    #: The names of any coordinates at the end of a point that are no values: a likelihood's sampled parameters.
    further_coordinates: Sequence[str] = ()

    @property
    @abstractmethod
    def dim(self) -> int:
        """The length of a vector of values."""

    @property
    @abstractmethod
    def device(self) -> torch.device:
        """The device on which the work happens."""

    @property
    @abstractmethod
    def dtype(self) -> torch.dtype:
        """The dtype of the points."""

    @property
    @abstractmethod
    def description(self) -> str:
        """A phrase for a posterior's summary, such as "a density in 3 dimensions"."""

    @property
    def unconstrained_dim(self) -> int:
        """The length of a point. It is less than `dim` on a simplex."""
        return self.space.size + len(self.further_coordinates)

    @property
    def discrete_ranges(self) -> list[Range]:
        """The range of each discrete coordinate. These come last in a point."""
        return list(self.space.ranges)

    @property
    def is_unconstrained(self) -> bool:
        """Whether points and values are the same, so that `constrain` changes nothing."""
        return self.space.is_unconstrained and not self.further_coordinates

    def has_same_points(self, other: "BaseModel") -> bool:
        """Return whether a point is known to stand for the same value in `other` as in this model."""
        if self.further_coordinates or other.further_coordinates:
            return False
        if isinstance(self.space, UnitMap) and isinstance(other.space, UnitMap):
            return all(map(torch.equal, self.space.units, other.space.units))
        # A Laplace posterior's covariance is that of the weights, whatever their ranges.
        return self.is_unconstrained and other.is_unconstrained

    def by_name(self, vector: Tensor) -> Any:
        """Split vectors [..., P] by the names of the unknowns. Where they have no names, return the vectors."""
        return vector

    @property
    @abstractmethod
    def entry_names(self) -> list[str]:
        """The name of each entry of a vector of values."""

    @property
    def point_order(self) -> Sequence[int]:
        """The index of the value that each entry of a point stands for."""
        return self.space.order

    @property
    def point_names(self) -> list[str]:
        """The name of the value that each entry of a point stands for."""
        names = self.entry_names
        return [*(names[index] for index in self.point_order), *self.further_coordinates]

    @abstractmethod
    def named_values(self, values: Tensor) -> dict[str, Tensor]:
        """Return the named parameters [S, ...] among values [S, dim]."""

    def constrain(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values [S, dim] of points [S, unconstrained_dim], and the map's log determinant [S]."""
        return self.space.constrain(points[:, : self.space.size])

    def unconstrain(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points of values [S, dim], without any further coordinates, and whether each [S] is possible."""
        return self.space.unconstrain(values)

    def can_be_saved(self) -> bool:
        return False

    def at_point(self, point: Tensor) -> Self:
        """Return the model that a posterior with this central point [unconstrained_dim] reports as its own."""
        return self

    def in_user_units(self) -> Self:
        """Return the model that the user sees, if this is the standardised one on which a fit works."""
        return self

    def adaptations(self) -> dict[str, str]:
        """Return the lines of a posterior's summary that say what its fit did about the data."""
        return {}

    @abstractmethod
    def copies_on(self, device: torch.device) -> dict[int, Any]:
        """Return a `deepcopy` memo of the parts that need their own handling in a move to `device`."""
