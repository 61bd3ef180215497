"""Hamiltonian Monte Carlo, as a method for `fit`."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, check_count, warn
from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import Method
from laplacebnn.core.runtime import progress_bar
from laplacebnn.core.saving.serialize import loadable_option
from laplacebnn.diagnostics.underfitting import check_fit
from laplacebnn.mcmc.chains import Chains, Transition
from laplacebnn.mcmc.collapsed_log_joint import CollapsedLogJoint
from laplacebnn.mcmc.diagnostics import effective_size, folded_effective_size, r_hat
from laplacebnn.mcmc.posterior import ChainDiagnostics, HMCPosterior
from laplacebnn.model.joints import make_log_joint
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.optimize.density_whitening import nearest_bulk
from laplacebnn.optimize.starting import find_whitening
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.prediction.sampled import resample

FEWEST_CHAINS = 4
#: The longest path where the output layer is integrated out, in standard deviations of the prior. The outputs
#: decorrelate sooner than the weights.
COLLAPSED_PATH = 2.0
#: A run has converged if it stays within these limits.
MAX_R_HAT = 1.05
MIN_ESS = 100
MAX_DIVERGENT_SHARE = 0.005
#: The most starts on a density from which a mode is sought before the chains begin.
MAX_SEARCHES = 16


class _Goal(NamedTuple):
    """When chains of no given length stop: at this effective sample size and R-hat, or after `max_draws`.

    They grow by `block` draws at a time.
    """

    ess: int
    r_hat: float
    max_draws: int
    block: int


_DEFAULT_GOAL = _Goal(ess=2000, r_hat=1.01, max_draws=4000, block=250)
#: A network's draws cost far more, and its predictions average over many directions at once.
_NONLINEAR_GOAL = _Goal(ess=200, r_hat=MAX_R_HAT, max_draws=1000, block=100)


@loadable_option
@dataclass(frozen=True, kw_only=True)
class HMC(Method):
    """Hamiltonian Monte Carlo on the whole data, with an adapted step size, mass matrix and path length.

    Each transition draws a momentum r, follows H(w, r) = -ln p(D, w) + r' M^-1 r / 2 by leapfrog steps, and accepts the
    end with probability min(1, exp(H_start - H_end)) (PRML 11.5). It is slow, and exact in the limit of many draws.
    Under Gaussian noise a perceptron's output layer is integrated out, and then drawn exactly for each sample.

    Parameters
    ----------
    chains : int, optional
        The number of chains. They run together, as one batch. By default there are as many as cost little more,
        from 4 to 64. With `samples` given, or on a network with hidden units, there are 4.
    warmup : int, optional
        The first iterations, which adapt, and are then dropped. By default there are 160 to 400.
    samples : int, optional
        The draws of each chain. By default the chains run until the effective sample size is large enough, or until
        a limit.
    acceptance : float
        The acceptance rate that the step size aims for. Raise it if paths diverge.
    max_leapfrog : int
        The most leapfrog steps in one path.

    Examples
    --------
    >>> target = lb.Density(lambda z: -(z - 3).square().sum(1) / 2, 2)
    >>> post = lb.fit(target, method=lb.HMC(warmup=50, samples=150))
    >>> post.draws.shape, post.draws.mean((0, 1)).round().tolist()
    (torch.Size([4, 150, 2]), [3.0, 3.0])
    """

    chains: int | None = None
    warmup: int | None = None
    samples: int | None = None
    acceptance: float = 0.85
    max_leapfrog: int = 128

    def __post_init__(self) -> None:
        check_count("max_leapfrog", self.max_leapfrog)
        for name, minimum in (("chains", 1), ("warmup", 0), ("samples", 8)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), minimum)
        if not 0 < self.acceptance < 1:
            raise ValueError(f"acceptance must lie strictly between 0 and 1, but it is {self.acceptance!r}.")

    def check_model(self, model: Any) -> None:
        point = torch.empty(model.dim, dtype=model.dtype, device=model.device)
        _check_memory(point, self.chains or FEWEST_CHAINS, self.samples or _NONLINEAR_GOAL.max_draws)

    def run(self, model: Any, data: Any, progress: bool) -> HMCPosterior:
        log_joint = make_log_joint(model, data)
        log_joint.require_gradient("HMC")
        collapsed = CollapsedLogJoint.of(log_joint)
        count = self.chains or (FEWEST_CHAINS if self.samples or log_joint.nonlinear else log_joint.free_chains)
        goal = _NONLINEAR_GOAL if log_joint.nonlinear else _DEFAULT_GOAL
        # More chains are given fewer draws each.
        max_draws = self.samples or max(goal.max_draws * FEWEST_CHAINS // max(count, FEWEST_CHAINS), 1000)
        warmup = self.warmup
        if warmup is None:
            # Many chains share what they learn, and a collapsed network starts with its mass matrix.
            warmup = 160 if collapsed or count >= 16 else 400
        _check_memory(log_joint.start, count, max(max_draws, warmup))
        whitening = find_whitening(log_joint, dense=True)
        points = self._initial_points(log_joint, whitening, count)
        if collapsed is None:
            chains = Chains(log_joint, whitening, points, self.max_leapfrog)
        else:
            hidden = slice(len(collapsed.start))
            # What is left is about as wide as its prior, which a short warm-up would take long to find out.
            prior = Whitening(whitening.loc[hidden], log_joint.model.prior_precision[hidden].rsqrt())
            chains = Chains(collapsed, prior, points[:, hidden], self.max_leapfrog, COLLAPSED_PATH)

        kept: list[Tensor] = []
        transitions: list[Transition] = []
        with progress_bar("HMC", progress, total=warmup + max_draws, unit=" iterations") as bar:
            chains.warm_up(warmup, self.acceptance, bar.update)
            while len(kept) < max_draws:
                for _ in range(self.samples or min(goal.block, max_draws - len(kept))):
                    transitions.append(chains.advance())
                    kept.append(chains.log_joint.complete(chains.points))
                    bar.update()
                draws = torch.stack(kept, 1)
                statistics = Transition(*(torch.stack(column, 1) for column in zip(*transitions)))
                health = _diagnose(log_joint, chains, draws, statistics)
                if health.least_ess >= goal.ess and health.worst_r_hat < goal.r_hat:
                    break
        converged = _check_convergence(health, statistics.diverging)
        history = statistics.lp.mean(0).tolist()
        if converged:
            draw = partial(resample, draws.flatten(0, 1))
            check_fit("HMC", log_joint, draw, whitening.loc, "Raise warmup, or use Laplace.")
        return HMCPosterior(log_joint.model, draws, health, converged, history, statistics._asdict())

    def _initial_points(self, log_joint: LogJoint, whitening: Whitening, count: int) -> Tensor:
        """Return a point for each chain, [chains, P]. They lie apart, so that R-hat can show a second mode."""
        means = self._initial_means(log_joint, whitening, count)
        spread = whitening.reach if log_joint.nonlinear else 2
        offsets = whitening.jvp(whitening.noise(count)) * spread
        for halvings in range(30):
            points = means + offsets / 2**halvings
            log_prob, gradient = log_joint.value_and_grad(points)
            if log_prob.isfinite().all() and gradient.isfinite().all():
                return points
        raise ValueError("The log density or its gradient is NaN or infinite at the start. Pass init= or support=.")

    def _initial_means(self, log_joint: LogJoint, whitening: Whitening, count: int) -> Tensor:
        """Return the point around which each chain starts. The chains take the bulks near a few starts in turn."""
        given = log_joint.starts
        if given is None:
            return whitening.loc.repeat(count, 1)
        searches = min(count, MAX_SEARCHES, max(FEWEST_CHAINS, len(given), self.chains or 0))
        means = whitening.loc.repeat(searches, 1)
        starts = given[torch.arange(searches, device=given.device) % len(given)]
        jitter = 2.0 if len(given) == 1 else 0.0
        starts = starts + jitter * whitening.noise(searches, paired=True)
        usable = log_joint.log_prob(starts).isfinite().nonzero()[:, 0]
        for chain in usable.tolist():
            means[chain] = nearest_bulk(log_joint, starts[chain])
        return means[torch.arange(count, device=means.device) % searches]


def _check_memory(point: Tensor, count: int, max_draws: int) -> None:
    what = f"{count} chains of {max_draws:,} draws of {len(point):,} weights"
    check_memory(3 * count * max_draws * point.nbytes, point.device, what, "Lower samples, or restrict the model.")


def _diagnose(log_joint: LogJoint, chains: Chains, draws: Tensor, statistics: Transition) -> ChainDiagnostics:
    """Summarise draws [chains, n, P], with the statistics [chains, n] of each."""
    monitored = log_joint.monitored(draws.flatten(0, 1)).unflatten(0, draws.shape[:2])
    # A constant has no R-hat.
    varies = (monitored != monitored[0, 0]).flatten(0, 1).any(0)
    if varies.any():
        monitored = monitored[..., varies]
    return ChainDiagnostics(
        judged="outputs" if log_joint.nonlinear else "coordinates",
        worst_r_hat=float(r_hat(monitored).max()),
        least_ess=float(effective_size(monitored).minimum(folded_effective_size(monitored)).min()),
        divergences=int(statistics.diverging.sum()),
        acceptance=float(statistics.acceptance_rate.mean()),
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
