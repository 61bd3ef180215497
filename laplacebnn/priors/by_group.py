"""Which of a curve's parameters take a value in each group of rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from laplacebnn.core.saving.serialize import State, UserCode
from laplacebnn.priors.named import priors_from_state, priors_to_state


class ByGroup(NamedTuple):
    """The parameters that vary by group. The model's own weight for each is its mean.

    Attributes
    ----------
    pooled : tuple of str
        Their values are Gaussian about that mean, with a covariance that the evidence chooses.
    separate : mapping
        The prior that each of these has in every group, as `Prior(parameters=)` takes it.
    correlated : bool
        Whether the pooled ones' covariance is full.
    """

    pooled: tuple[str, ...]
    separate: Mapping[str, Any]
    correlated: bool

    @property
    def names(self) -> list[str]:
        return [*self.pooled, *self.separate]

    def to_state(self) -> State:
        return self._asdict() | {"separate": priors_to_state(self.separate)}

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        return cls(tuple(state["pooled"]), priors_from_state(state["separate"], user_code), state["correlated"])
