"""The rounds of likelihood-free VI. Each trains the ratio r on a proposal, fits q(theta), and moves the proposal.

The proposal and q are Gaussians over unconstrained theta, each held as a `Whitening`. Throughout, u is theta in the
proposal's whitened coordinates.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from laplacebnn.core.errors import ConvergenceWarning, warn
from laplacebnn.optimize.solvers import lbfgs
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.variational.ratios import LocalSampler, Ratio
from laplacebnn.variational.simulation import Simulator, UnconstrainedPrior, quasi_random_normal, robust_whitening
from laplacebnn.variational.training import Schedule, train

#: The proposal's radius, in standard deviations of the posterior from a single row.
PROPOSAL_RADIUS = 0.6
#: The full rounds narrow it by this factor each, down to this radius. r then spends itself on the thetas near q.
NARROWING = 0.7
LEAST_RADIUS = 0.3
#: A rough r's errors would outweigh the prior, so the short rounds count the data as this many rows, in turn.
TEMPERED_ROWS = (10, 40)
#: The most short rounds that look for the posterior.
MAX_SHORT_ROUNDS = 20
#: The lengths of the full rounds that then measure it, as shares of `steps`. Each doubles the training so far, since r
#: learns a weak parameter too slowly for a fixed further length to show it.
FULL_ROUND_SHARES = (0.5, 0.5, 1, 2, 4)
#: q has settled once a round moves no mean by this many standard deviations, nor any of those by this factor.
MEAN_TOLERANCE = 0.3
STD_TOLERANCE = 1.2
#: A round shorter than this may leave q where it was only because r learned nothing.
MIN_SETTLING_STEPS = 200
#: The proposal has arrived if a short or a full round moves it by less than this, as `_move_proposal` measures it.
SHORT_ROUND_TOLERANCE = 1.0
FULL_ROUND_TOLERANCE = 1.5
#: How far q's mean may go from the proposal's, in its standard deviations. Further out, r has seen too little.
MAX_SHIFT = 1.6
#: The rows that a network or the simulator is given at once, outside training.
CHUNK_ROWS = 4096
#: The simulations from which x's scale and r's normaliser are estimated.
PILOT_ROWS = 1024

#: Estimates r's error [S] for one row, from u [S, size] and r's coefficients there.
_Correction = Callable[[Tensor, Tensor], Tensor]


def _fixed_length(rate: float, steps: int) -> Schedule:
    """Return the schedule of a run whose objective need not level off."""
    return Schedule(rate=rate, steps=max(100, steps), is_done=lambda: True)


def _widened(q: Whitening) -> Whitening:
    """Return a Gaussian that covers q with a margin."""
    return Whitening(q.loc, 1.5 * q.scale)


def agree(first: Whitening, second: Whitening) -> bool:
    """Return whether two Gaussians, with matrices as scales, give every coordinate about the same mean and width."""
    first_std = first.scale.norm(dim=1)
    second_std = second.scale.norm(dim=1)
    shift = ((second.loc - first.loc) / second_std).abs().max()
    log_factor = (second_std / first_std).log().abs().max()
    return bool(shift < MEAN_TOLERANCE and log_factor < math.log(STD_TOLERANCE))


@dataclass
class Rounds:
    """One likelihood-free fit to the flat rows x [N, columns]. `LikelihoodFree` describes the options.

    Attributes
    ----------
    history : list of float
        The ratio's objective at each step of every round so far.
    """

    prior: UnconstrainedPrior
    simulate: Simulator
    x: Tensor
    samples: int
    steps: int
    learning_rate: float
    progress: bool

    def __post_init__(self) -> None:
        self._size = self.prior.support.size
        self._prior_gaussian = self.prior.rough_gaussian()
        self._proposal = self._prior_gaussian
        self._ratio = Ratio(self._size, self.x.shape[1])
        self._noise = quasi_random_normal(self._size, 256)
        self.history: list[float] = []

    def fit_global(self) -> tuple[Whitening, float, bool]:
        """Return q(theta), the value of its objective, and whether the rounds converged."""
        self._find_posterior()
        rows = len(self.x)
        radius = PROPOSAL_RADIUS
        previous = None
        has_arrived = False
        for share in FULL_ROUND_SHARES:
            if not has_arrived:
                self._standardise_x()
            steps = int(share * self.steps)
            is_finite = self._train_ratio(self.learning_rate, steps)
            rough_q, _ = self._fit_q(rows, self._normaliser_correction())
            q, objective = self._fit_q(rows, self._score_correction(rough_q))
            radius = max(LEAST_RADIUS, NARROWING * radius)
            has_arrived = self._move_proposal(q, rows, radius) < FULL_ROUND_TOLERANCE
            has_settled = has_arrived and steps >= MIN_SETTLING_STEPS and previous is not None and agree(previous, q)
            if has_settled:
                break
            previous = q
        else:
            warn(
                "Likelihood-free VI did not converge: the posterior had not settled by the last round. "
                "Raise steps, and check that the prior and the simulator can produce the data.",
                ConvergenceWarning,
            )
        self._check_coverage(q)
        return q, objective, has_settled and is_finite

    def fit_local(self, local: LocalSampler, q: Whitening) -> bool:
        """Train the sampler of the local variables on thetas around q, and return whether the training converged."""
        proposal = _widened(q)
        ratio = local.new_ratio()
        local.fit_regression(self.simulate(proposal, CHUNK_ROWS))

        def objective(step: int) -> Tensor:
            return local.objective(ratio, self.simulate(proposal, self.samples // 2))

        schedule = _fixed_length(self.learning_rate, self.steps // 2)
        groups = [(ratio.parameters(), 1.0), (local.parameters(), 0.3)]
        return train("Local posterior", groups, objective, schedule, self.progress).converged

    def _find_posterior(self) -> None:
        """Move the proposal from the prior to the posterior, by short rounds on tempered data."""
        stages = sorted({min(rows, len(self.x)) for rows in TEMPERED_ROWS})
        for _ in range(MAX_SHORT_ROUNDS):
            self._standardise_x()
            self._train_ratio(2 * self.learning_rate, self.steps // 8)
            q, _objective = self._fit_q(stages[0], self._normaliser_correction())
            if self._move_proposal(q, stages[0], PROPOSAL_RADIUS) < SHORT_ROUND_TOLERANCE:
                stages.pop(0)
            if not stages:
                break

    def _standardise_x(self) -> None:
        """Fit r's scale for x to the proposal. That undoes r's fine detail, so it stops once the proposal arrives."""
        self._ratio.x_whitening = robust_whitening(self.simulate(self._proposal, PILOT_ROWS).x)

    def _train_ratio(self, rate: float, steps: int) -> bool:
        """Train r on simulations from the proposal, and return whether its late steps were all finite."""

        def objective(step: int) -> Tensor:
            batch = self.simulate(self._proposal, self.samples)
            return self._ratio.objective(batch.x, self._proposal.inverse(batch.points))

        schedule = _fixed_length(rate, steps)
        run = train("Likelihood-free VI", [(self._ratio.parameters(), 1.0)], objective, schedule, self.progress)
        self.history += run.history
        return run.converged

    def _fit_q(self, rows: int, correction: _Correction) -> tuple[Whitening, float]:
        """Return the q that maximises E[ln p(theta) - ln q(theta) + sum_n r(x_n, theta)], and the maximum.

        The expectation is over fixed draws. `correction` is subtracted from r, and the data count as `rows` rows.
        """
        size = self._size
        radius = math.sqrt(size) + 2
        log_joint = self._estimated_log_joint(rows, correction, radius)

        def unpack(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            """Return the mean and the Cholesky factor of q(u), and the factor's log diagonal up to a constant."""
            mean, log_diagonal, lower = parameters.split([size, size, size**2])
            unit_lower = lower.view(size, size).tril(-1) + torch.eye(size)
            return mean / math.sqrt(rows), log_diagonal.exp()[:, None] * unit_lower / math.sqrt(rows), log_diagonal

        def loss_and_grad(parameters: Tensor) -> tuple[float, Tensor]:
            parameters = parameters.detach().requires_grad_()
            mean, cholesky, log_diagonal = unpack(parameters)
            u = mean + self._noise @ cholesky.T
            if not u.abs().max() < 10 * radius:
                return math.inf, torch.zeros_like(parameters)
            shift_penalty = 10 * rows * (mean.norm() - MAX_SHIFT).relu().square()
            loss = shift_penalty - log_joint(u).mean() - log_diagonal.sum()
            (gradient,) = torch.autograd.grad(loss, parameters)
            return float(loss.detach().nan_to_num(math.inf, math.inf)), gradient

        def converged(gradient: Tensor, _: Tensor) -> bool:
            return bool(gradient.abs().max() < 1e-3)

        start = torch.cat([self.x.new_zeros(size), self.x.new_full((size,), -1.0), self.x.new_zeros(size**2)])
        parameters, loss, _ = lbfgs(loss_and_grad, start, lambda gradient: gradient / 10, 60 + 10 * size, converged)
        mean, cholesky, _ = unpack(parameters)
        entropy_constant = float(self._proposal.log_det) + size * math.log(2 * math.pi * math.e / rows) / 2
        q = Whitening(self._proposal(mean[None])[0], self._proposal.scale @ cholesky)
        return q, entropy_constant - loss

    def _estimated_log_joint(self, rows: int, correction: _Correction, radius: float) -> Callable[[Tensor], Tensor]:
        """Return the function of u [S, size] that gives ln p(theta) plus `rows` times the data's mean corrected r."""
        ratio = copy.deepcopy(self._ratio).double().requires_grad_(False)
        statistics = torch.stack([ratio.statistics(chunk).sum(0) for chunk in self.x.split(CHUNK_ROWS)]).sum(0)

        def log_joint(u: Tensor) -> Tensor:
            # Beyond the radius r would be an extrapolation, so it keeps the value that it has at the radius.
            clipped = u * (radius / u.norm(dim=1, keepdim=True).clamp(min=radius))
            coefficients = ratio.coefficients(clipped)
            mean_ratio = coefficients @ statistics / len(self.x) - correction(clipped, coefficients)
            return rows * mean_ratio + self.prior.log_prob(self._proposal(u))

        return log_joint

    def _normaliser_correction(self) -> _Correction:
        """Return the correction ln E_m[exp r], which is zero for a true ratio.

        Without it, q seeks thetas at which r is too high for every x.
        """
        statistics = self._ratio.statistics(self.simulate(self._proposal, PILOT_ROWS).x).detach()

        def correction(u: Tensor, coefficients: Tensor) -> Tensor:
            logits = coefficients.float() @ statistics.T
            # The floor keeps exp off subnormal numbers, which are slow.
            floor = logits.detach().amax(1, keepdim=True) - 30
            return logits.maximum(floor).logsumexp(1) - math.log(len(statistics))

        return correction

    def _score_correction(self, q: Whitening) -> _Correction:
        """Return the quadratic correction near q that gives r's score, its gradient in theta, a mean of zero.

        A true score has mean zero at the theta that made the row, and the N rows multiply any bias. The bias is
        estimated by regressing the score on theta. With 800 simulations for each row of the data, the noise of that
        estimate moves q by 0.035 of its standard deviation.
        """
        region = _widened(q)
        gram = q.loc.new_zeros(self._size + 1, self._size + 1)
        cross = q.loc.new_zeros(self._size + 1, self._size)
        for _ in range(min(250, 2 + 800 * len(self.x) // CHUNK_ROWS)):
            batch = self.simulate(region, CHUNK_ROWS)
            offsets = region.inverse(batch.points).requires_grad_()
            coefficients = self._ratio.coefficients(self._proposal.inverse(region(offsets)))
            summed_ratio = (self._ratio.statistics(batch.x).detach() * coefficients).sum()
            (scores,) = torch.autograd.grad(summed_ratio, offsets)
            design = nn.functional.pad(offsets.detach(), (1, 0), value=1.0)
            gram = gram + design.T @ design
            cross = cross + design.T @ scores
        gradient, hessian = torch.linalg.solve(gram, cross).split([1, self._size])

        def correction(u: Tensor, coefficients: Tensor) -> Tensor:
            offsets = region.inverse(self._proposal(u))
            return (offsets * (gradient + offsets @ hessian / 2)).sum(1)

        return correction

    def _move_proposal(self, q: Whitening, rows: int, radius: float) -> float:
        """Make a widened q the proposal, and return how far it moved.

        A move of 1 is a shift by one standard deviation, or a change of scale by a factor of two.
        """
        old = self._proposal
        shift = float(old.inverse(q.loc[None]).norm())
        # One row says little about theta, so r can be learned only over a range that one row can tell apart.
        prior_scale = self._prior_gaussian.scale
        axes, stds, _ = torch.linalg.svd(torch.linalg.solve(prior_scale, q.scale))
        widening = max(2, radius * math.sqrt(rows / self._size))
        stds = (stds * widening).minimum((1.5 * stds).clamp(min=1))
        axes, change, _ = torch.linalg.svd(torch.linalg.solve(old.scale, prior_scale @ (axes * stds)))
        # After the largest shift the data lie further on, and a narrow proposal would be slow to reach them.
        min_change = 0.7 if shift > MAX_SHIFT else 0.1
        # The symmetric square root leaves u's axes where they were, so r's weights remain a good start.
        self._proposal = Whitening(q.loc, old.scale @ (axes * change.clamp(min_change, 2)) @ axes.T)
        return max(shift, float(change.log2().abs().max()))

    def _check_coverage(self, q: Whitening) -> None:
        """Warn if many rows of the data lie outside the range of the simulations from q."""
        low, high = self.simulate(q, CHUNK_ROWS).x.aminmax(dim=0)
        outside = ((self.x < low) | (self.x > high)).sum(0)
        if outside.max() > 1 + 0.02 * len(self.x):
            warn(
                f"{int(outside.max()):,} rows of x lie outside all that the fitted simulator produces, in column "
                f"{int(outside.argmax())}. The ratio is a guess there. Check the simulator, the prior and x's units."
            )
