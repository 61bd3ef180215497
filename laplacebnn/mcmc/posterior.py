"""The draws of Hamiltonian Monte Carlo, with their diagnostics."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from laplacebnn.core.posterior import outcome
from laplacebnn.core.saving.serialize import State, UserCode
from laplacebnn.mcmc.diagnostics import effective_size, r_hat
from laplacebnn.prediction.sampled import EmpiricalPosterior


class ChainDiagnostics(NamedTuple):
    """The diagnostics of a run of HMC.

    Attributes
    ----------
    judged : {"coordinates", "outputs"}
        The quantities over which `worst_r_hat` and `least_ess` were taken.
    worst_r_hat, least_ess : float
        The largest R-hat, and the smallest effective sample size.
    divergences : int
        The paths that diverged after the warm-up.
    acceptance, step_size : float
        The mean probability of acceptance, and the median step size of the chains.
    leapfrogs : int
        The leapfrog steps of one chain, including the warm-up.
    """

    judged: str
    worst_r_hat: float
    least_ess: float
    divergences: int
    acceptance: float
    step_size: float
    leapfrogs: int


class HMCPosterior(EmpiricalPosterior):
    """The draws of `HMC` after its warm-up, equally weighted.

    Attributes
    ----------
    health : ChainDiagnostics
        A network with hidden units is judged by its outputs on training rows, since chains may agree on the
        function and still order the units differently. `r_hat` of single weights is then large, and harmless.
    history : tuple of float
        The chains' mean log density at each draw.
    """

    kind = "hmc"

    def __init__(
        self,
        model: Any,
        draws: Tensor,
        health: ChainDiagnostics,
        converged: bool,
        history: Sequence[float],
        statistics: dict[str, Tensor] | None,
    ) -> None:
        super().__init__(model, draws.flatten(0, 1), converged, history)
        self.health = health
        self.divergences = health.divergences
        self._chains = len(draws)
        #: What each transition did, [chains, draws], by ArviZ's names.
        self.statistics = statistics

    @property
    def draws(self) -> Tensor:
        """The draws on the model's own scale, [chains, draws, P]."""
        return self._values(self._points).unflatten(0, (self._chains, -1)).clone()

    @cached_property
    def r_hat(self) -> Tensor:
        """The rank-normalised split R-hat of each coordinate, [P] (Vehtari et al. 2021).

        It is sqrt(total variance / variance within a chain), so it tends to 1 as the chains come to agree.
        """
        return r_hat(self.draws)

    @cached_property
    def ess(self) -> Tensor:
        """The bulk effective sample size of each coordinate, [P].

        It is S / (1 + 2 sum_t rho_t), for S draws in all whose autocorrelation at lag t is rho_t.
        """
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

    def to_state(self) -> State:
        draws = self._points.unflatten(0, (self._chains, -1))
        return super().to_state() | {"draws": draws, "health": self.health._asdict(), "statistics": self.statistics}

    @classmethod
    def _parts_from_state(cls, model: Any, state: State, user_code: UserCode) -> dict[str, Any]:
        health = ChainDiagnostics(**state["health"])
        return {"draws": state["draws"], "health": health, "statistics": state.get("statistics")}
