"""What every inference method and every posterior offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from laplacebnn.core.devices import as_device, copy_to_device
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.saving.serialize import State, Stateful


def listed(values: Tensor) -> str:
    """Format the first few values for a summary."""
    text = ", ".join(f"{value:.4g}" for value in values[:8].tolist())
    return f"{text}, ..." if len(values) > 8 else text


def outcome(converged: bool) -> str:
    return "converged" if converged else "NOT converged"


def summary(title: str, lines: dict[str, str]) -> str:
    """Format a title, and under it one aligned line for each label."""
    width = max(map(len, lines))
    return "\n".join([title, *(f"  {label:<{width}}  {text}" for label, text in lines.items())])


class Immutable:
    """An object whose public attributes are set once. Private ones may change, to cache results."""

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_") and (name in self.__dict__ or hasattr(type(self), name)):
            raise AttributeError(f"{type(self).__name__} is immutable, so {name} cannot be changed.")
        super().__setattr__(name, value)


@dataclass
class Provenance:
    """What is known of the fit behind a posterior, beside its result.

    Attributes
    ----------
    problem : Problem or None
        The training rows, which `elbo` and `check` need. They are not saved, copied or moved.
    report : Report or None
        The result of `check` on those rows, once it is known.
    seconds : float or None
        How long the fit took.
    """

    problem: Any = None
    report: Any = None
    seconds: float | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Provenance":
        return replace(self, problem=None)


class Posterior(Immutable, Stateful):
    """A distribution over a model's weights.

    Attributes
    ----------
    model : Model
        The model, at the hyperparameters and the central weights that the method ended with.
    converged : bool
    history : sequence
        The method's record of its progress.
    """

    model: Any
    converged: bool
    history: Sequence[Any]
    #: Whether there is a `covariance()`.
    gaussian = False

    @cached_property
    def provenance(self) -> Provenance:
        return Provenance()

    @property
    def alpha(self) -> Tensor:
        """The prior precision of each group."""
        return self.model.alpha

    @property
    def beta(self) -> float | Tensor | None:
        """The noise precision: a number, one per output, or None where the likelihood has none."""
        return self.model.beta

    @property
    def _has_evidence(self) -> bool:
        """Whether an estimate of ln Z that it gives means anything."""
        return not self.model.why_no_evidence

    @differentiable()
    def to(self, device: torch.device | str | int) -> Self:
        """Return this posterior on another device. Its training rows stay behind, so `elbo` then needs `data=`."""
        device = as_device(device)
        if device == self.model.device:
            return self
        return copy_to_device(self, device, self.model.copies_on(device))

    @abstractmethod
    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """Draw weights, of shape [n, P]."""

    @abstractmethod
    def predictive(self, x: Any, *, samples: int | None = None, seed: int = 0, progress: bool = True) -> Any:
        """Return the distribution of the targets at `x`."""

    def gaussian_moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean [P] and the covariance [P, P] of a posterior that is `gaussian` over its model's points."""
        return self._central_point, self.covariance()  # type: ignore[attr-defined]

    def _points_and_log_q(self, count: int) -> tuple[Tensor, Tensor | None]:
        """Return about `count` unconstrained points [S, P], and their log density [S] if there is one."""
        return self.model.unconstrain(self.sample(count))[0], None

    @abstractmethod
    def _summary(self) -> tuple[str, dict[str, str]]:
        """Return the method's name, and the labelled lines of the `repr`."""

    def __repr__(self) -> str:
        method, lines = self._summary()
        details = [f"  {line}".rstrip() for line in self._details()]
        return "\n".join([summary(f"{method} posterior of {self.model.description}", lines), *details])

    def _details(self) -> list[str]:
        """Return the lines that follow the labelled ones."""
        return []

    def to_state(self) -> State:
        return super().to_state() | {"model": self.model.to_state(), "seconds": self.provenance.seconds}


class Method(ABC):
    """An inference method: the options that `fit` runs with."""

    @abstractmethod
    def run(self, model: Any, data: Any, progress: bool) -> Posterior:
        """Fit the model, and return its posterior. The caller has entered `core.random.seeded`."""
