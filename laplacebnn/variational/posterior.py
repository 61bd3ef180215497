"""The result of variational inference."""

from functools import partial
from typing import Any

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
from laplacebnn.networks.units import SameUnits, UnitMap
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.prediction.parameters import DRAWS, affordable_draws
from laplacebnn.prediction.sampled import SampledPosterior, training_log_joint
from laplacebnn.variational.auxiliary import AuxiliaryApproximation
from laplacebnn.variational.family import Approximation, Family
from laplacebnn.variational.flows import Flow, FlowApproximation
from laplacebnn.variational.gaussian import DiagonalGaussian, GaussianApproximation
from laplacebnn.variational.refining import GivenBase
from laplacebnn.variational.saved_names import from_saved_names, to_saved_names


class VariationalPosterior(SampledPosterior):
    """The distribution q that `VI` fitted.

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

    def __init__(
        self, model: Any, family: Family, q: Approximation, mean: Tensor, elbo: float, converged: bool, history: Any
    ) -> None:
        super().__init__(model, mean, converged, history)
        self.family = family
        self.final_elbo = elbo
        self._q = q.requires_grad_(False)

    def elbo(self, *, samples: int = 1000, seed: int | None = 0, data: Any = None) -> float:
        """Estimate the ELBO, E_q[ln p(D, w) - ln q(w)], which is a lower bound on the log evidence.

        The hierarchical families have no ln q in closed form, and give a lower bound on the ELBO itself.

        Parameters
        ----------
        samples : int
            The number of draws in the mean.
        seed : int or None
            The same seed gives the same result. None draws from torch's global generator.
        data : optional
            The rows D, in any form that `fit` takes, by default the training rows. A loaded posterior needs it.

        Returns
        -------
        float
        """
        return training_log_joint(self.model, self.provenance.problem, data).elbo(self._q.draw, samples, seed)

    def log_prob(self, weights: Any) -> Tensor:
        """Return the log density ln q. A flow finds it by a numerical inverse, and a hierarchical family has none.

        Parameters
        ----------
        weights : array [..., P]
            Points on the model's own scale, as `sample` gives.

        Returns
        -------
        Tensor [...]
        """
        return self._log_prob_with(lambda points: self._q.log_probs(points).sum(1), weights)

    @property
    def gaussian(self) -> bool:  # type: ignore[override]
        return isinstance(self._q, GaussianApproximation)

    def covariance(self) -> Tensor:
        """Return the covariance [P, P] of a Gaussian family.

        With a `Density`'s `support`, it is in unconstrained coordinates. Where named priors have ranges, it is the
        covariance of the weights themselves, estimated from draws. Other families raise a ValueError.
        """
        size = len(self._central_point)
        check_memory(24 * size**2, self._central_point.device, f"The covariance of {size:,} weights", "Use std().")
        q = self._require_gaussian("covariance")
        if self._has_ranges:
            return self._weight_draws().T.cov().reshape(self.model.dim, -1)
        covariance = self._of_values(q)
        return self._units.times(self._units.times(covariance).T).to(covariance)

    def gaussian_moments(self) -> tuple[Tensor, Tensor]:
        return self._central_point, self._require_gaussian("covariance").covariance()

    def std(self) -> Any:
        """Return the standard deviations of a Gaussian family.

        For a `Model` they are a dict by parameter name. For a `Density` they are a vector, as in `covariance`.
        """
        q = self._require_gaussian("std")
        if self._has_ranges:
            return self.model.by_name(self._weight_draws().std(0))
        variances = q.variances()[: self.model.space.size]

        def times_covariance(vectors: Tensor) -> Tensor:
            return vectors * variances if isinstance(q, DiagonalGaussian) else vectors @ self._of_values(q).double()

        return self.model.by_name(self._units.variances(variances, times_covariance).sqrt().to(variances))

    def _of_values(self, q: GaussianApproximation) -> Tensor:
        """Return the covariance of the points, without any parameters of the likelihood."""
        return q.covariance()[: self.model.space.size, : self.model.space.size]

    @property
    def _units(self) -> SameUnits:
        return self.model.space if isinstance(self.model.space, UnitMap) else SameUnits()

    @property
    def _has_ranges(self) -> bool:
        return bool(self.model.has_predictive and not self.model.weight_prior.is_unconstrained)

    def _weight_draws(self) -> Tensor:
        return self._low_variance_sample(affordable_draws(DRAWS, self.model.dim), seed=0)

    @property
    def flow(self) -> Flow:
        """A flow family's fitted map, in standardised coordinates.

        `flow.forward(z)` maps points [S, P] to their images [S, P] and ln |det Jacobian| [S]. `flow.inverse` maps back.
        """
        if not isinstance(self._q, FlowApproximation):
            raise AttributeError(f"The {self.family.name} family has no flow.")
        return self._q.flow

    def _require_gaussian(self, wanted: str) -> GaussianApproximation:
        if not isinstance(self._q, GaussianApproximation):
            raise ValueError(f"This posterior is not a Gaussian, so it has no exact {wanted}. Estimate it by sample().")
        return self._q

    def _draw(self, count: int) -> Tensor:
        return self._q.sample(count)

    def points_and_log_q(self, count: int) -> tuple[Tensor, Tensor | None]:
        points, log_q = self._q.draw(count)
        return points, None if isinstance(self._q, AuxiliaryApproximation) else log_q

    def _low_variance_points(self, n: int, seed: int | None) -> Tensor:
        return self._seeded_points(partial(self._q.sample, paired=True), n, seed)

    def _summary(self) -> tuple[str, dict[str, str]]:
        lines = {"family": repr(self.family), "training": f"{len(self.history):,} steps, {outcome(self.converged)}"}
        if self.model.has_predictive and self.model.likelihood.has_beta and not self.model.defaults.student_tails:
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
    def _parts_from_state(cls, model: Any, state: State, user_code: UserCode) -> dict[str, Any]:
        tensors = from_saved_names(state["state"])
        whitening = Whitening(tensors["whitening.loc"], tensors["whitening.scale"])
        check_claimed_size(state["family"].least_numel(len(whitening.loc)), tensors)
        q = state["family"].build(whitening, model.discrete_ranges)
        load_weights(q, tensors, "net" if model.has_predictive else "density")
        if "base" in state:
            q.base = GivenBase(_base_from_state(state, user_code), model, whitening)
        return {"family": state["family"], "q": q, "mean": state["centre"], "elbo": state["elbo"]}


def _base_to_state(base: Any) -> State:
    """Return the entries for a flow's base. A file holds one of the library's posteriors, and None for any other."""
    if isinstance(base, Posterior) and type(base).__module__.startswith("laplacebnn."):
        return {"base": base.to_state()}
    return {"base": None, "user_code": PickleOnly({"base": base})}


def _base_from_state(state: State, user_code: UserCode) -> Any:
    if state["base"] is not None:
        return restore(state["base"], user_code)
    return user_object(state.get("user_code", {}), user_code, "base", "the flow's base")
