"""Posteriors that predict by running their draws through the network."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy import special
from torch import Tensor

from laplacebnn.core.devices import CPU, full_precision
from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import listed
from laplacebnn.core.random import integers, permutation, redirected_if_foreign, seeded
from laplacebnn.core.saving.serialize import State, UserCode, restore
from laplacebnn.data.inputs import as_tensor
from laplacebnn.data.targets import in_order_of
from laplacebnn.likelihoods.general.coordinates import likelihood_values
from laplacebnn.likelihoods.general.quadrature import covariance_sqrt, sobol_normal, standard_normal_log_prob
from laplacebnn.model.base import BaseModel
from laplacebnn.model.joints import make_log_joint
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.draws import Draws, sampled_predictive
from laplacebnn.prediction.parameters import (
    DERIVED_DRAWS,
    DRAWS,
    DerivedFunction,
    NamedValues,
    PosteriorWithParameters,
    affordable_draws,
    defined_draws,
    flattened,
    summarise_draws,
)
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.sums import Gaussians, Question, Sum, Term

#: The most numbers that the draws of a default prediction may hold.
PREDICTIVE_NUMEL = 2**26


class _OnlyWithPredictive:
    """Decorates a method that exists only where the model predicts targets, so that `hasattr` tells the truth."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __get__(self, posterior: Any, owner: type) -> Any:
        if posterior is not None and not posterior.model.has_predictive:
            model_class = type(posterior.model).__name__
            raise AttributeError(f"The posterior of a {model_class} has no {self._function.__name__}. Use sample().")
        return self._function.__get__(posterior, owner)


def training_log_joint(model: Any, problem: Problem | None, data: Any) -> LogJoint:
    """Return the log joint over which a posterior takes its ELBO: that of `data`, or else of the fit's `problem`."""
    if data is None and problem is None and model.has_predictive:
        raise ValueError(
            "This posterior does not hold its training rows, since it was loaded, moved, updated or fitted on a "
            "one-shot iterator. Pass them all as data=."
        )
    return make_log_joint(model, problem if data is None else data)


class SampledPosterior(PosteriorWithParameters):
    """A posterior that can draw points: a `Model`'s weights, or a `Density`'s unconstrained coordinates.

    A subclass gives `_draw` and `_summary`. To be saved, it adds to `to_state` and gives `_parts_from_state`.
    """

    def __init__(self, model: BaseModel, central_point: Tensor, converged: bool, history: Sequence[float]) -> None:
        self.model = model.at_point(central_point).in_user_units()
        self.converged = converged
        self.history = tuple(history)
        self._central_point = central_point

    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """Draw weights, or a density's coordinates, on the model's own scale.

        Parameters
        ----------
        n : int
            The number of independent draws. Particles and chains are drawn from with replacement.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.

        Returns
        -------
        Tensor [n, P]
        """
        return self._values(self._seeded_points(self._draw, n, seed))

    @_OnlyWithPredictive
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
    ) -> Predictive:
        """Return the distribution of the targets, as the mixture p(y | x, D) = (1 / S) sum_s p(y | x, w_s).

        Each draw w_s runs through the network itself, with no linearisation. A `Density` has no predictive.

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
            The number of draws S. By default it is 1,000, or every particle or draw of a chain up to 2,000. A very
            large network takes fewer.
        seed : int
            The seed of the draws.
        progress : bool
            Show a bar once the work has lasted more than a moment.

        Returns
        -------
        Predictive
            Its `mean` and `variance` are [N, outputs].
        """
        self.check_links(group=group, position=position)
        if samples is None:
            samples = self._default_samples()
        predictive = sampled_predictive(self.model, self.joint_draws, x, samples, seed, progress)
        return predictive.given(in_order_of(x, trials=trials, exposure=exposure))

    def sums(self, question: Question) -> Gaussians:
        """Return the sums under each draw. Every call of `predictive` has the same draws."""
        sums: dict[int, Sum] = {}
        for term in question.terms():
            shares = self.predictive(term.x, progress=False).shares()
            done = 0
            for mixtures in zip(*(own for _, own in shares)):
                part = Term(None, term.weights[done : done + mixtures[0].rows], term.start + done)
                for index, mixture in enumerate(mixtures):
                    sums.setdefault(index, Sum(question, len(mixture.means))).add(mixture, part)
                done += mixtures[0].rows
        return Gaussians.mixed([own.result() for own in sums.values()], [share for share, _ in shares])

    @abstractmethod
    def _draw(self, count: int) -> Tensor:
        """Draw independent points [count, P]."""

    def _low_variance_points(self, n: int, seed: int | None) -> Tensor:
        """Draw points [n, P] for an average. A subclass may make them dependent, to lower the Monte Carlo error."""
        return self._seeded_points(self._draw, n, seed)

    def _low_variance_sample(self, n: int, *, seed: int | None) -> Tensor:
        return self._values(self._low_variance_points(n, seed))

    def joint_draws(self, n: int, seed: int | None) -> Draws:
        """Draw weights for an average, together with any sampled parameters of the likelihood."""
        return self._as_draws(self._low_variance_points(n, seed))

    def _as_draws(self, points: Tensor) -> Draws:
        return Draws(self._values(points), points[:, self.model.space.size :].double(), self.model.sampled_coordinates)

    def _likelihood_draws(self, draws: Draws) -> NamedValues:
        """Return a value [S, ...] of each of the likelihood's parameters for each of the draws."""
        model = self.model
        values = likelihood_values(model.likelihood, len(draws.points))
        values |= {name: own.cpu() for name, own in draws.coordinates.named_values(draws.points).items()}
        if dofs := model.held_dofs or (model.noise_dof,) * (model.noise_dof < math.inf):
            # An estimated precision is a chi-square over its degrees of freedom.
            with seeded(0, CPU):
                levels = (permutation(len(draws.points), CPU).numpy()[:, None] + 0.5) / len(draws.points)
            factors = torch.from_numpy(np.sqrt(dofs / special.chdtri(dofs, levels)))
            values["noise"] = values["noise"] * factors.view_as(values["noise"])
        return values

    def _summarise_hyperparameters(self, level: float) -> tuple[list[str], Tensor]:
        names, _ = super()._summarise_hyperparameters(level)
        draws = self.joint_draws(self._most_draws(affordable_draws(DRAWS, self.model.dim)), 0)
        return names, summarise_draws(flattened(self._likelihood_draws(draws))[1], level)

    def _summarise_derived(self, function: DerivedFunction, level: float) -> Tensor:
        if not function.needs_hyperparameters:
            return super()._summarise_derived(function, level)
        draws = self.joint_draws(self._most_draws(affordable_draws(DERIVED_DRAWS, self.model.dim)), 0)
        values = {**self._likelihood_draws(draws), **self.model.named_values(draws.weights)}
        return summarise_draws(defined_draws(function(values)), level)

    def _values(self, points: Tensor) -> Tensor:
        """Return points [S, P] on the model's own scale."""
        values, _ = self.model.constrain(points)
        return values

    @torch.no_grad()
    @full_precision()
    def _seeded_points(self, draw: Callable[[int], Tensor], n: int, seed: int | None) -> Tensor:
        """Check `n`, and return the points that `draw(n)` gives under the seed."""
        check_count("n", n)
        device = self._central_point.device
        check_memory(24 * n * len(self._central_point), device, f"{n:,} samples", "Draw fewer at a time.")
        with seeded(seed, device), redirected_if_foreign(self):
            return draw(n)

    @full_precision()
    def _log_prob_with(self, log_q: Callable[[Tensor], Tensor], weights: Any) -> Tensor:
        """Return the log density [...] at weights [..., dim] on the model's own scale, given `log_q` over points."""
        model = self.model
        values = as_tensor(weights, "weights").to(self._central_point)
        if values.shape[-1] != model.dim:
            raise ValueError(f"The points must have shape (..., {model.dim}), not {tuple(values.shape)}.")
        rows = values.reshape(-1, model.dim)
        if model.is_unconstrained:
            return log_q(rows).reshape(values.shape[:-1])
        points, inside = model.unconstrain(rows)
        _, log_det = model.constrain(points)
        log_probs = self._marginal(log_q, points) if model.further_coordinates else log_q(points)
        return (log_probs - log_det).where(inside, -torch.inf).reshape(values.shape[:-1])

    def _marginal(self, log_q: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
        """Return ln q [S] of the weights' points, with the likelihood's parameters integrated out by quadrature."""
        drawn = self.joint_draws(affordable_draws(1000, self.model.dim), 0).points
        root = 2 * covariance_sqrt(drawn.T.cov().reshape(drawn.shape[1], -1))
        noise = sobol_normal(len(root), root.device)
        nodes = (drawn.mean(0) + noise @ root.T).to(points)
        log_weights = root.slogdet().logabsdet - standard_normal_log_prob(noise) - math.log(len(nodes))
        by_point = [log_q(torch.cat([point.expand(len(nodes), -1), nodes], 1)) + log_weights for point in points]
        return torch.stack(by_point).logsumexp(1).to(points)

    def _default_samples(self) -> int:
        affordable = PREDICTIVE_NUMEL // len(self._central_point)
        return max(20, min(1000, affordable))

    def _details(self) -> list[str]:
        lines = super()._details()
        model = self.model
        if model.further_coordinates:
            return [*lines, "", *repr(self.hyperparameters()).split("\n")]
        if lines and model.has_predictive and model.likelihood.has_beta:
            treatment = "held fixed" if model.noise_dof == math.inf else "estimated, and integrated out"
            lines += ["", f"The noise scale, {listed(model.betas.rsqrt())}, is {treatment}."]
        return lines

    def to_state(self) -> State:
        history = torch.tensor(self.history, dtype=torch.float64, device="cpu")
        return super().to_state() | {"converged": self.converged, "history": history}

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        model = restore(state["model"], user_code)
        parts = cls._parts_from_state(model, state, user_code)
        posterior = cls(model, converged=state["converged"], history=state["history"].tolist(), **parts)
        posterior.provenance.seconds = state["seconds"]
        return posterior

    @classmethod
    def _parts_from_state(cls, model: Any, state: State, user_code: UserCode) -> dict[str, Any]:
        """Return the constructor's arguments by name, apart from `model`, `converged` and `history`."""
        return {}


def resample(points: Tensor, count: int) -> Tensor:
    """Draw `count` of the points [S, P], with replacement."""
    return points[integers(len(points), count, device=points.device)]


class EmpiricalPosterior(SampledPosterior):
    """Equally weighted points, which `sample` draws with replacement."""

    def __init__(self, model: BaseModel, points: Tensor, converged: bool, history: Sequence[float]) -> None:
        # The mean of networks in different modes fits nothing, so the point nearest to it stands for the rest.
        squared_distances = (points - points.mean(0)).square().sum(1)
        super().__init__(model, points[squared_distances.argmin()], converged, history)
        self._points = points

    def _draw(self, count: int) -> Tensor:
        return resample(self._points, count)

    def points_and_log_q(self, count: int) -> tuple[Tensor, None]:
        return self._points, None

    def _most_draws(self, count: int) -> int:
        return min(count, len(self._points))

    def _default_samples(self) -> int:
        return min(len(self._points), 2 * super()._default_samples())

    def every_draw(self) -> Draws:
        """Return all the points of a `Model`, in their own order."""
        return self._as_draws(self._points)

    def _low_variance_points(self, n: int, seed: int | None) -> Tensor:
        """Draw without replacement, and start again once every point has been used."""
        check_memory(n * self._points[0].nbytes, self._points.device, f"{n:,} samples", "Lower samples.")
        with seeded(seed, self._points.device):
            order = permutation(len(self._points), self._points.device)
        return self._points[order[torch.arange(n, device=order.device) % len(order)]]
