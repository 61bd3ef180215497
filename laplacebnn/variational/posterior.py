"""The result of variational inference."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import Posterior, listed, outcome
from laplacebnn.core.saving.serialize import (
    PickleOnly,
    State,
    UserCode,
    check_claimed_size,
    load_weights,
    restore,
    user_object,
)
from laplacebnn.data.inputs import as_tensor
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.prediction.parameters import DRAWN_NUMEL, DRAWS
from laplacebnn.prediction.sampled import SampledPosterior, log_prob_of_values, training_log_joint
from laplacebnn.variational.auxiliary import AuxiliaryApproximation
from laplacebnn.variational.family import Approximation, Family
from laplacebnn.variational.flows import Flow, FlowApproximation
from laplacebnn.variational.gaussian import GaussianApproximation
from laplacebnn.variational.refining import GivenBase
from laplacebnn.variational.saved_names import from_saved_names, to_saved_names
from laplacebnn.variational.training import Run

#: The most points that q draws at once, and the most numbers that they may hold.
CHUNK_DRAWS = 8192
CHUNK_NUMEL = 2**22


class VariationalPosterior(SampledPosterior):
    """A fitted member of a variational family.

    Attributes
    ----------
    model : Model or Density
        A `Model` holds the mean weights, and the learned beta if there is one.
    history : tuple of float
        Each step's estimate of the ELBO.
    final_elbo : float
        An estimate of the ELBO from fresh draws at the end of the fit.
    """

    kind = "vi"

    def __init__(self, model: Any, family: Family, q: Approximation, mean: Tensor, run: Run, final_elbo: float) -> None:
        super().__init__(model, mean, run.converged, run.history)
        self.family = family
        self.final_elbo = final_elbo
        self._q = q.requires_grad_(False)

    def elbo(self, *, samples: int = 1000, seed: int | None = 0, data: Any = None) -> float:
        """Return a Monte Carlo estimate of a lower bound on ln Z, over all the training rows, or those of `data`."""
        return training_log_joint(self.model, self.provenance.problem, data).elbo(self._q.draw, samples, seed)

    def log_prob(self, weights: Any) -> Tensor:
        """Return ln q at points of shape [..., P]. A flow finds it by a numerical inverse."""
        values = as_tensor(weights, "weights").to(self._central_point)
        return log_prob_of_values(self.model, lambda points: self._q.log_probs(points).sum(1), values)

    @property
    def gaussian(self) -> bool:  # type: ignore[override]
        return isinstance(self._q, GaussianApproximation)

    def covariance(self) -> Tensor:
        """Return the covariance [P, P] of a Gaussian family.

        With a `Density`'s `support`, it is in unconstrained coordinates. Where named priors have ranges, it is that of
        the weights themselves, estimated from draws.
        """
        size = len(self._central_point)
        check_memory(24 * size**2, self._central_point.device, f"The covariance of {size:,} weights", "Use std().")
        q = self._require_gaussian("covariance")
        return self._weight_draws().T.cov().reshape(self.model.dim, -1) if self._has_ranges else q.covariance()

    def std(self) -> Any:
        """Return the standard deviations of a Gaussian family.

        For a `Model` they are a dict by parameter name. For a `Density` they are a vector, as in `covariance`.
        """
        q = self._require_gaussian("std")
        return self.model.by_name(self._weight_draws().std(0) if self._has_ranges else q.variances().sqrt())

    @property
    def _has_ranges(self) -> bool:
        return bool(self.model.has_predictive and not self.model.is_unconstrained)

    def _weight_draws(self) -> Tensor:
        return self._low_variance_sample(max(100, min(DRAWS, DRAWN_NUMEL // self.model.dim)), seed=0)

    @property
    def flow(self) -> Flow:
        """A flow family's map, in standardised coordinates: `forward(z) -> (z, log_det)` and `inverse(z)`."""
        if not isinstance(self._q, FlowApproximation):
            raise AttributeError(f"The {self.family.name} family has no flow.")
        return self._q.flow

    def _require_gaussian(self, wanted: str) -> GaussianApproximation:
        if not isinstance(self._q, GaussianApproximation):
            raise ValueError(f"This posterior is not a Gaussian, so it has no exact {wanted}. Estimate it by sample().")
        return self._q

    def _draw(self, count: int, paired: bool = False) -> Tensor:
        chunk = max(2, min(CHUNK_DRAWS, CHUNK_NUMEL // len(self._central_point)))
        return torch.cat([self._q.draw(min(chunk, count - done), paired).points for done in range(0, count, chunk)])

    def _points_and_log_q(self, count: int) -> tuple[Tensor, Tensor | None]:
        points, log_q = self._q.draw(count)
        return points, None if isinstance(self._q, AuxiliaryApproximation) else log_q

    def _low_variance_sample(self, n: int, *, seed: int | None) -> Tensor:
        return self._sample_with(partial(self._draw, paired=True), n, seed)

    def _summary(self) -> tuple[str, dict[str, str]]:
        lines = {"family": repr(self.family), "training": f"{len(self.history):,} steps, {outcome(self.converged)}"}
        if self.model.has_predictive and self.model.likelihood.has_beta and self.model.groups:
            lines["beta"] = listed(self.model.betas)
        lines["ELBO"] = f"{self.final_elbo:,.2f}"
        return "Variational", lines

    def to_state(self) -> State:
        state = super().to_state() | {
            "family": self.family,
            "state": to_saved_names(self._q.state_dict()),
            "centre": self._central_point,
            "elbo": self.final_elbo,
        }
        if isinstance(self._q, FlowApproximation) and isinstance(self._q.base, GivenBase):
            state |= _base_to_state(self._q.base.given)
        return state

    @classmethod
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        model = restore(state["model"], user_code)
        tensors = from_saved_names(state["state"])
        whitening = Whitening(tensors["whitening.loc"], tensors["whitening.scale"])
        check_claimed_size(state["family"].least_numel(len(whitening.loc)), tensors)
        q = state["family"].build(whitening, model.discrete_ranges)
        load_weights(q, tensors, "net" if model.has_predictive else "density")
        if "base" in state:
            q.base = GivenBase(_base_from_state(state, user_code), model, state["centre"])
        run = Run(tuple(state["history"].tolist()), state["converged"])
        posterior = cls(model, state["family"], q, state["centre"], run, state["elbo"])
        posterior.provenance.seconds = state["seconds"]
        return posterior


def _base_to_state(base: Any) -> State:
    """Return the entries for a flow's base. A file holds one of the library's posteriors, and None for any other."""
    if isinstance(base, Posterior) and type(base).__module__.startswith("laplacebnn."):
        return {"base": base.to_state()}
    return {"base": None, "user_code": PickleOnly({"base": base})}


def _base_from_state(state: State, user_code: UserCode) -> Any:
    if state["base"] is not None:
        return restore(state["base"], user_code)
    return user_object(state.get("user_code", {}), user_code, "base", "the flow's base")
