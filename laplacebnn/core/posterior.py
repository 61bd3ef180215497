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
    """Return a summary's words for whether a run converged."""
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
        The result of `check` on the training rows, once it is known.
    seconds : float or None
        How long the fit took.
    """

    problem: Any = None
    report: Any = None
    seconds: float | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Provenance":
        return replace(self, problem=None)


class Posterior(Immutable, Stateful):
    """A distribution q(w) over a model's P weights, which approximates p(w | D), proportional to p(D | w) p(w).

    A subclass gives `sample`, `predictive` and `_summary`, and for saving a `kind`, `to_state` and `from_state`.
    It is immutable: no question changes it.

    Attributes
    ----------
    model : Model or Density
        The model, at the hyperparameters and the central weights that the method ended with.
    converged : bool
        Whether the method met its own stopping rule. If not, the fit gave a `ConvergenceWarning`.
    history : sequence
        The method's record of its progress, with one entry for each step or round.
    """

    model: Any
    converged: bool
    history: Sequence[Any]
    #: Whether there is a `covariance()`.
    gaussian = False
    #: Whether the fit's rows had links, and those of them that `predictive` takes: "group" and "position".
    has_dependent_rows = False
    links: tuple[str, ...] = ()

    @cached_property
    def provenance(self) -> Provenance:
        """The training rows, the result of `check` and the time of the fit, where they are known."""
        return Provenance()

    @property
    def alpha(self) -> Tensor:
        """The prior precision of each group, [groups]. A weight in group g has the prior variance 1 / alpha[g]."""
        return self.model.alpha

    @property
    def beta(self) -> float | Tensor | None:
        """The noise precision 1 / sigma^2: a number, one per output, or None where the likelihood has none."""
        return self.model.beta

    @property
    def has_evidence(self) -> bool:
        """Whether an estimate of ln Z that it gives means anything."""
        return not self.model.why_no_evidence

    @differentiable()
    def to(self, device: torch.device | str | int) -> Self:
        """Return this posterior on another device, in the same dtype.

        Parameters
        ----------
        device : torch.device, str or int
            Such as "cuda" or "cpu".

        Returns
        -------
        Posterior
            A copy, or itself if it is already there. The training rows stay behind, so a copy's `elbo` needs `data=`.
        """
        device = as_device(device)
        if device == self.model.device:
            return self
        return copy_to_device(self, device, self.model.copies_on(device))

    @abstractmethod
    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """Draw weights w ~ q(w).

        Parameters
        ----------
        n : int
            The number of draws.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.

        Returns
        -------
        Tensor [n, P]
            Each row is laid out as `model.weights` is.
        """

    @abstractmethod
    def predictive(
        self,
        x: Any,
        *,
        trials: Any = None,
        exposure: Any = None,
        group: Any = None,
        position: Any = None,
        samples: int | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Any:
        """Return the distribution of the targets, p(y | x, D) = integral of p(y | x, w) q(w) dw (PRML 5.168).

        Parameters
        ----------
        x : array [N, ...]
            The inputs, in any form that `fit` takes.
        trials, exposure : optional
            Those of each row, as in `Targets`. By default they are 1, for which the mean is a probability or a rate.
        group, position : optional
            After a Laplace fit that was given these, the prediction is conditioned on the training rows of each
            row's group, and on those near its position. With no label, or an unseen one, the row is of a new group.
        samples : int, optional
            The number of draws of w that stand in for the integral. By default the method chooses.
        seed : int
            The seed of the draws.
        progress : bool
            Show a bar once the work has lasted more than a moment.

        Returns
        -------
        Predictive
            Its `mean` and `variance` are [N, outputs].
        """

    def sums(self, question: Any) -> Any:
        """Return the `Gaussians` of a `Question`, which is a weighted sum over rows."""
        raise TypeError(f"A {type(self).__name__} gives no effects or totals. Fit with lb.Laplace(), VI, SVGD or HMC.")

    def left_out(self, data: Any) -> Any:
        """Return the `LeftOut` of the training rows."""
        raise TypeError(
            f"Leaving rows out without a refit takes the curvature at a mode, which a {type(self).__name__} lacks. "
            "Fit with lb.Laplace()."
        )

    def require_independent_rows(self, what: str) -> None:
        """Refuse `what` if the fit's rows depend on each other."""
        if self.has_dependent_rows:
            raise ValueError(
                f"{what} takes the rows as independent, and this fit's have a group, a position or a covariance. "
                "Use lb.fit on all the rows, its predictive, and lb.compare."
            )

    def check_links(self, **links: Any) -> None:
        """Refuse a group or a position that the fit was not given."""
        for name, value in links.items():
            if value is not None and name not in self.links:
                raise ValueError(
                    f"The fit was given no {name}, so it cannot predict by one. Fit with lb.Targets(y, {name}=...) "
                    f"and lb.Laplace(), or leave {name} out."
                )

    def gaussian_moments(self) -> tuple[Tensor, Tensor]:
        """Return the mean [P] and the covariance [P, P] of a posterior that is `gaussian` over its model's points."""
        return self._central_point, self.covariance()  # type: ignore[attr-defined]

    def points_and_log_q(self, count: int) -> tuple[Tensor, Tensor | None]:
        """Return about `count` unconstrained points [S, P], and their log density [S] if there is one."""
        return self.model.unconstrain(self.sample(count))[0], None

    @abstractmethod
    def _summary(self) -> tuple[str, dict[str, str]]:
        """Return the method's name, and the labelled lines of the `repr`."""

    def __repr__(self) -> str:
        method, lines = self._summary()
        lines |= self.model.adaptations()
        details = [f"  {line}".rstrip() for line in self._details()]
        return "\n".join([summary(f"{method} posterior of {self.model.description}", lines), *details])

    def _details(self) -> list[str]:
        """Return the lines that follow the labelled ones."""
        return []

    def to_state(self) -> State:
        return super().to_state() | {"model": self.model.to_state(), "seconds": self.provenance.seconds}


class Method(ABC):
    """An inference method: the options that `fit` runs with.

    A subclass is a frozen dataclass, which checks its options as it is made and holds nothing of any fit.
    """

    @property
    def chooses_beta(self) -> bool:
        """Whether it estimates the noise itself. If not, and the user gave no beta, the evidence chooses one first."""
        return False

    def check_model(self, model: Any) -> None:  # noqa: B027
        """Refuse, before any work, a model that these options cannot fit."""

    @abstractmethod
    def run(self, model: Any, data: Any, progress: bool) -> Posterior:
        """Fit the model. The caller, `fit`, has enabled autograd and entered `core.random.seeded`.

        Parameters
        ----------
        model : Model or Density
            It must be left unchanged.
        data : (x, y), a re-iterable of such batches, a Shard, or None
            As the user gave it. `make_log_joint(model, data)` turns both into ln p(D, w) over a flat vector.
        progress : bool
            Whether a progress bar may be shown.

        Returns
        -------
        Posterior
            If its `converged` is False, the method has also issued a `ConvergenceWarning`.
        """
