"""Hamiltonian Monte Carlo, as a method for `fit`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, check_count, warn
from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import Method
from laplacebnn.core.runtime import progress_bar
from laplacebnn.mcmc.chains import Chains
from laplacebnn.mcmc.diagnostics import effective_size, r_hat, spread_size
from laplacebnn.mcmc.posterior import ChainDiagnostics, HMCPosterior
from laplacebnn.model.log_joint import LogJoint, NetworkLogJoint, make_log_joint
from laplacebnn.optimize.whitening import Whitening, find_whitening

#: With no `samples` given, chains grow by a block at a time, to an effective size or to a limit. A network's draws
#: cost far more, and its predictions average over many directions at once.
BLOCK = 250
GOALS = {False: (2000, 4000), True: (200, 1000)}
WORST_R_HAT, LEAST_ESS, MOST_DIVERGENT = 1.05, 100, 0.005


@dataclass(frozen=True, kw_only=True)
class HMC(Method):
    """Batched chains on the whole data, with paths of random length and an adapted step size and mass matrix.

    Parameters
    ----------
    chains : int
    warmup : int
        The iterations that adapt, and are dropped.
    samples : int, optional
        The draws of each chain. By default they go on until there are enough, or until a limit.
    acceptance : float
        The rate that the step size aims for. Raise it against divergences.
    max_leapfrog : int
        The most steps in one path.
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

    def _start(self, target: LogJoint) -> tuple[Whitening, Tensor]:
        """Chains start apart, so that R-hat can show a second mode."""
        frame = find_whitening(target, dense=True)
        centres = frame.centre.repeat(self.chains, 1)
        if not isinstance(target, NetworkLogJoint):
            given = target.model.starts
            starts = given[torch.arange(self.chains, device=given.device) % len(given)]
            starts = starts + 2 * frame.noise(self.chains, paired=True) * (len(given) == 1)
            for chain in target.log_prob(starts).isfinite().nonzero()[:16, 0].tolist():
                centres[chain] = find_whitening(target, dense=False, start=starts[chain]).centre
        spread = frame.stretch(frame.noise(self.chains)) * (frame.reach if target.hidden else 2)
        for shrink in range(30):
            points = centres + spread / 2**shrink
            if all(part.isfinite().all() for part in target.slope(points)):
                return frame, points
        raise ValueError("The log density or its gradient is NaN or infinite at the start. Pass init= or support=.")

    def run(self, model: Any, data: Any, progress: bool) -> HMCPosterior:
        target = make_log_joint(model, data)
        target.require_gradient("HMC")
        enough, most = GOALS[target.hidden]
        most = self.samples or most
        needed = 3 * self.chains * max(most, self.warmup) * target.start.nbytes
        what = f"{self.chains} chains of {most:,} draws of {len(target.start):,} weights"
        check_memory(needed, target.start.device, what, "Lower samples, or restrict the model.")
        chains = Chains(target, *self._start(target), self.max_leapfrog)
        points, records = list[Tensor](), list[Tensor]()
        with progress_bar("HMC", progress, total=self.warmup + most, unit=" iterations") as bar:
            chains.warm_up(self.warmup, self.acceptance, bar.update)
            while len(points) < most:
                for _ in range(self.samples or BLOCK):
                    records.append(torch.stack([*chains.advance(), chains.value]))
                    points.append(chains.points)
                    bar.update()
                draws, record = torch.stack(points, 1), torch.stack(records, 2)
                health = _health(chains, draws, record)
                if health.least_ess >= enough and health.worst_r_hat < (WORST_R_HAT if target.hidden else 1.01):
                    break
        return HMCPosterior(target.model, draws, health, _verdict(health, record[1]), record[2].mean(0).tolist())


def _health(chains: Chains, draws: Tensor, record: Tensor) -> ChainDiagnostics:
    target, (accepted, diverged, _) = chains.target, record
    if isinstance(target, NetworkLogJoint) and target.hidden:
        draws = target.monitored_outputs(draws.flatten(0, 1)).unflatten(0, draws.shape[:2])
    moving = (draws != draws[0, 0]).flatten(0, 1).any(0)
    draws = draws[..., moving] if moving.any() else draws
    return ChainDiagnostics(
        "outputs" if target.hidden else "coordinates",
        float(r_hat(draws).max()),
        float(effective_size(draws).minimum(spread_size(draws)).min()),
        int(diverged.sum()),
        float(accepted.mean()),
        float(chains.step_size.median()),
        chains.leapfrogs,
    )


def _verdict(health: ChainDiagnostics, diverged: Tensor) -> bool:
    faults = []
    if health.divergences > MOST_DIVERGENT * diverged.numel():
        faults.append(
            f"{health.divergences:,} of {diverged.numel():,} paths diverged, first at step "
            f"{int(diverged.any(0).nonzero()[0]) + 1}. Raise acceptance, reparameterise, or pass support=."
        )
    if not (health.worst_r_hat < WORST_R_HAT and health.least_ess >= LEAST_ESS):
        faults.append(
            f"R-hat is up to {health.worst_r_hat:.3f} and the effective sample size down to {health.least_ess:.0f} "
            f"over the {health.judged}. Raise samples or max_leapfrog; the chains may also be in different modes."
        )
    if faults:
        warn("HMC did not converge: " + " ".join(faults), ConvergenceWarning)
    return not faults
