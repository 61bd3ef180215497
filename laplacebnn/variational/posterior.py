"""The result of variational inference."""

from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import listed, outcome
from laplacebnn.data.inputs import as_tensor
from laplacebnn.model.density import Density
from laplacebnn.prediction.sampled import SampledPosterior, log_prob_of, training_log_joint
from laplacebnn.variational.family import Approximation, Family
from laplacebnn.variational.flows import Flow, FlowApproximation
from laplacebnn.variational.gaussian import GaussianApproximation
from laplacebnn.variational.training import Run


class VariationalPosterior(SampledPosterior):
    """A fitted member of a variational family.

    Attributes
    ----------
    model : Model or Density
        A `Model` holds the mean weights, and the learned beta if there is one.
    history : tuple of float
        Each step's estimate of the ELBO.
    final_elbo : float
        An estimate from fresh draws at the end of the fit.
    """

    def __init__(
        self, model: Any, family: Family, q: Approximation, centre: Tensor, run: Run, final_elbo: float
    ) -> None:
        super().__init__(model, centre, run.converged, run.history)
        self.family, self.final_elbo, self._q = family, final_elbo, q.requires_grad_(False)

    def _draw(self, count: int, paired: bool = False) -> Tensor:
        together = max(2, min(8192, 2**22 // len(self._centre)))
        return torch.cat(
            [self._q.draw(min(together, count - done), paired).points for done in range(0, count, together)]
        )

    def _spread(self, n: int, *, seed: int | None) -> Tensor:
        return self._checked_draws(lambda count: self._draw(count, paired=True), n, seed)

    def elbo(self, *, samples: int = 1000, seed: int | None = 0, data: Any = None) -> float:
        """A Monte Carlo estimate of a lower bound on ln Z, over all the training rows, or those of `data`."""
        target = training_log_joint(self.model, self._problem, data)
        return target.elbo(self._q.draw, samples, seed)

    def log_prob(self, weights: Any) -> Tensor:
        """The log density at points of shape [..., P]. A flow finds it by a numerical inverse."""
        values = as_tensor(weights, "weights").to(self._centre)
        return log_prob_of(self.model, lambda points: self._q.log_probs(points).sum(1), values)

    @property
    def gaussian(self) -> bool:  # type: ignore[override]
        return isinstance(self._q, GaussianApproximation)

    def _gaussian(self, wanted: str) -> GaussianApproximation:
        if not isinstance(self._q, GaussianApproximation):
            raise ValueError(f"This posterior is not a Gaussian, so it has no exact {wanted}. Estimate it by sample().")
        return self._q

    def covariance(self) -> Tensor:
        """[P, P] of a Gaussian family. With a `support`, it is that of the unconstrained coordinates."""
        size = len(self._centre)
        check_memory(24 * size**2, self._centre.device, f"The covariance of {size:,} weights", "Use std().")
        return self._gaussian("covariance").covariance()

    def std(self) -> Any:
        """The standard deviations of a Gaussian family: by parameter name, or a density's as in `covariance`."""
        widths = self._gaussian("std").variances().sqrt()
        return widths if isinstance(self.model, Density) else self.model.by_name(widths)

    @property
    def flow(self) -> Flow:
        """A flow family's map, in standardised coordinates: `forward(z) -> (z, log_det)` and `inverse(z)`."""
        if not isinstance(self._q, FlowApproximation):
            raise AttributeError(f"The {self.family.name} family has no flow.")
        return self._q.flow

    def _summary(self) -> tuple[str, dict[str, str]]:
        lines = {"family": repr(self.family), "training": f"{len(self.history):,} steps, {outcome(self.converged)}"}
        if not isinstance(self.model, Density) and self.beta is not None:
            lines["beta"] = listed(self.model.betas)
        return "Variational", lines | {"ELBO": f"{self.final_elbo:,.2f}"}
