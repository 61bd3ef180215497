"""Hamiltonian Monte Carlo, as a method for `fit`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, check_count, warn
from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import Method
from laplacebnn.core.runtime import progress_bar
from laplacebnn.core.serialize import loadable_option
from laplacebnn.mcmc.chains import Chains
from laplacebnn.mcmc.diagnostics import effective_size, folded_effective_size, r_hat
from laplacebnn.mcmc.posterior import ChainDiagnostics, HMCPosterior
from laplacebnn.model.joints import make_log_joint
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.optimize.underfitting import check_fit
from laplacebnn.optimize.whitening import Whitening, find_whitening

#: With no `samples` given, the chains grow by this many draws at a time, until they meet their goal.
BLOCK = 250
#: A run has converged if it stays within these limits.
MAX_R_HAT = 1.05
MIN_ESS = 100
MAX_DIVERGENT_SHARE = 0.005
#: The most chains on a density that each search for a mode of their own before they start.
MAX_SEARCHING_CHAINS = 16


class _Goal(NamedTuple):
    """When chains of no given length stop: at this effective sample size and R-hat, or after `max_draws`."""

    ess: int
    r_hat: float
    max_draws: int


_DEFAULT_GOAL = _Goal(ess=2000, r_hat=1.01, max_draws=4000)
#: A network's draws cost far more, and its predictions average over many directions at once.
_NONLINEAR_GOAL = _Goal(ess=200, r_hat=MAX_R_HAT, max_draws=1000)


@loadable_option
@dataclass(frozen=True, kw_only=True)
class HMC(Method):
    """Hamiltonian Monte Carlo on the whole data, with paths of random length and an adapted step size and mass matrix.

    Parameters
    ----------
    chains : int
        The number of chains. They run together, as one batch.
    warmup : int
        The first iterations, which adapt the step size and the mass matrix, and are then dropped.
    samples : int, optional
        The draws of each chain. By default the chains run until the effective sample size is large enough, or until
        a limit.
    acceptance : float
        The acceptance rate that the step size aims for. Raise it if paths diverge.
    max_leapfrog : int
        The most leapfrog steps in one path.
    """

    chains: int = 4
    warmup: int = 400
    samples: int | None = None
    acceptance: float = 0.85
    max_leapfrog: int = 128

    def __post_init__(self) -> None:
        check_count("chains", self.chains)
        check_count("warmup", self.warmup, minimum=0)
        check_count("max_leapfrog", self.max_leapfrog)
        if self.samples is not None:
            check_count("samples", self.samples, minimum=8)
        if not 0 < self.acceptance < 1:
            raise ValueError(f"acceptance must lie strictly between 0 and 1, but it is {self.acceptance!r}.")

    def run(self, model: Any, data: Any, progress: bool) -> HMCPosterior:
        log_joint = make_log_joint(model, data)
        log_joint.require_gradient("HMC")
        goal = _NONLINEAR_GOAL if log_joint.nonlinear else _DEFAULT_GOAL
        max_draws = self.samples or goal.max_draws
        self._check_memory(log_joint.start, max_draws)
        whitening = find_whitening(log_joint, dense=True)
        chains = Chains(log_joint, whitening, self._initial_points(log_joint, whitening), self.max_leapfrog)

        points: list[Tensor] = []
        statistics: list[Tensor] = []
        with progress_bar("HMC", progress, total=self.warmup + max_draws, unit=" iterations") as bar:
            chains.warm_up(self.warmup, self.acceptance, bar.update)
            while len(points) < max_draws:
                for _ in range(self.samples or BLOCK):
                    acceptance, diverged = chains.advance()
                    statistics.append(torch.stack([acceptance, diverged, chains.log_prob]))
                    points.append(chains.points)
                    bar.update()
                draws = torch.stack(points, 1)
                acceptance, diverged, log_prob = torch.stack(statistics, 2)
                health = _diagnose(chains, draws, acceptance, diverged)
                if health.least_ess >= goal.ess and health.worst_r_hat < goal.r_hat:
                    break
        converged = _check_convergence(health, diverged)
        posterior = HMCPosterior(log_joint.model, draws, health, converged, log_prob.mean(0).tolist())
        if converged:
            check_fit("HMC", log_joint, posterior._draw, whitening.loc, "Raise warmup, or use Laplace.")
        return posterior

    def _check_memory(self, point: Tensor, max_draws: int) -> None:
        needed = 3 * self.chains * max(max_draws, self.warmup) * point.nbytes
        what = f"{self.chains} chains of {max_draws:,} draws of {len(point):,} weights"
        check_memory(needed, point.device, what, "Lower samples, or restrict the model.")

    def _initial_points(self, log_joint: LogJoint, whitening: Whitening) -> Tensor:
        """Return a point for each chain, [chains, P]. They lie apart, so that R-hat can show a second mode."""
        means = self._initial_means(log_joint, whitening)
        spread = whitening.reach if log_joint.nonlinear else 2
        offsets = whitening.jvp(whitening.noise(self.chains)) * spread
        for halvings in range(30):
            points = means + offsets / 2**halvings
            log_prob, gradient = log_joint.value_and_grad(points)
            if log_prob.isfinite().all() and gradient.isfinite().all():
                return points
        raise ValueError("The log density or its gradient is NaN or infinite at the start. Pass init= or support=.")

    def _initial_means(self, log_joint: LogJoint, whitening: Whitening) -> Tensor:
        """Return the point around which each chain starts: the bulk nearest to its own start, where it has one."""
        means = whitening.loc.repeat(self.chains, 1)
        given = log_joint.starts
        if given is None:
            return means
        starts = given[torch.arange(self.chains, device=given.device) % len(given)]
        jitter = 2.0 if len(given) == 1 else 0.0
        starts = starts + jitter * whitening.noise(self.chains, paired=True)
        usable = log_joint.log_prob(starts).isfinite().nonzero()[:, 0]
        for chain in usable[:MAX_SEARCHING_CHAINS].tolist():
            means[chain] = find_whitening(log_joint, dense=False, start=starts[chain]).loc
        return means


def _diagnose(chains: Chains, draws: Tensor, acceptance: Tensor, diverged: Tensor) -> ChainDiagnostics:
    """Summarise draws [chains, n, P], with the acceptance probability and divergence [chains, n] of each."""
    monitored = chains.log_joint.monitored(draws.flatten(0, 1)).unflatten(0, draws.shape[:2])
    # A constant has no R-hat.
    varies = (monitored != monitored[0, 0]).flatten(0, 1).any(0)
    if varies.any():
        monitored = monitored[..., varies]
    return ChainDiagnostics(
        judged="outputs" if chains.log_joint.nonlinear else "coordinates",
        worst_r_hat=float(r_hat(monitored).max()),
        least_ess=float(effective_size(monitored).minimum(folded_effective_size(monitored)).min()),
        divergences=int(diverged.sum()),
        acceptance=float(acceptance.mean()),
        step_size=float(chains.step_size.median()),
        leapfrogs=chains.leapfrogs,
    )


def _check_convergence(health: ChainDiagnostics, diverged: Tensor) -> bool:
    """Return whether the chains converged, and warn if they did not."""
    faults = []
    if health.divergences > MAX_DIVERGENT_SHARE * diverged.numel():
        first_step = int(diverged.any(0).nonzero()[0]) + 1
        faults.append(
            f"{health.divergences:,} of {diverged.numel():,} paths diverged, first at step {first_step}. "
            "Raise acceptance, reparameterise, or pass support=."
        )
    if not (health.worst_r_hat < MAX_R_HAT and health.least_ess >= MIN_ESS):
        faults.append(
            f"R-hat is up to {health.worst_r_hat:.3f} and the effective sample size down to {health.least_ess:.0f} "
            f"over the {health.judged}. Raise samples or max_leapfrog; the chains may also be in different modes."
        )
    if faults:
        warn("HMC did not converge: " + " ".join(faults), ConvergenceWarning)
    return not faults
