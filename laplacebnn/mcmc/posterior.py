"""The draws of Hamiltonian Monte Carlo, with their diagnostics."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from laplacebnn.core.posterior import outcome
from laplacebnn.mcmc.diagnostics import effective_size, r_hat
from laplacebnn.prediction.sampled import EmpiricalPosterior


class ChainDiagnostics(NamedTuple):
    """How a run went. The worst R-hat and the least effective size are over the quantities that it was `judged` by."""

    judged: str
    worst_r_hat: float
    least_ess: float
    divergences: int
    acceptance: float
    step_size: float
    leapfrogs: int


class HMCPosterior(EmpiricalPosterior):
    """The draws after warm-up, equally weighted.

    Attributes
    ----------
    health : ChainDiagnostics
        A network with hidden units is judged by its outputs on training rows, since chains may agree on the
        function and still order the units differently. `r_hat` of single weights is then large, and harmless.
    history : tuple of float
        The chains' mean log density at each draw.
    """

    def __init__(
        self, model: Any, draws: Tensor, health: ChainDiagnostics, converged: bool, history: Sequence[float]
    ) -> None:
        super().__init__(model, draws.flatten(0, 1), converged, history)
        self.health, self.divergences, self._chains = health, health.divergences, len(draws)

    @property
    def draws(self) -> Tensor:
        """[chains, draws, P]."""
        return self._values(self._points).unflatten(0, (self._chains, -1)).clone()

    @cached_property
    def r_hat(self) -> Tensor:
        """The rank-normalised split R-hat of each coordinate, [P]."""
        return r_hat(self.draws)

    @cached_property
    def ess(self) -> Tensor:
        """The bulk effective sample size of each coordinate, [P]."""
        return effective_size(self.draws)

    def _summary(self) -> tuple[str, dict[str, str]]:
        health = self.health
        return "HMC", {
            "draws": f"{self._chains} chains of {len(self._points) // self._chains:,}, {outcome(self.converged)}",
            "R-hat": f"at most {health.worst_r_hat:.3f} over the {health.judged}",
            "ESS": f"at least {health.least_ess:,.0f}",
            "divergences": f"{health.divergences:,}",
            "steps": f"size {health.step_size:.3g}, acceptance {health.acceptance:.2f}, {health.leapfrogs:,} leapfrogs",
        }
