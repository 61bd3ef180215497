"""Likelihood-free variational inference (Tran, Ranganath and Blei 2017), for models that can only be simulated."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import ConvergenceWarning, check_count, check_positive, warn
from laplacebnn.core.posterior import Immutable, listed, outcome, summary
from laplacebnn.core.runtime import differentiable, seeded
from laplacebnn.data.inputs import as_tensor
from laplacebnn.optimize.solvers import lbfgs
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.variational.ratios import LocalSampler, Ratio, unit_whitening
from laplacebnn.variational.simulation import (
    FreePrior,
    Simulator,
    centre_and_scale,
    numpy_seeded,
    read_rows,
    same_shape,
)
from laplacebnn.variational.training import Schedule, train

#: The proposal's radius, in widths of the posterior from a single row.
SPREAD = 0.6
#: A rough r's errors would outweigh the prior, so the short rounds count the data as this many rows, in turn.
TEMPERING = (10, 40)
#: The most short rounds that look for the posterior, and the most full ones that then measure it.
SHORT_ROUNDS, FULL_ROUNDS = 20, 3
#: How far q's mean may go from the proposal's, in the proposal's widths. Further out, r has seen too little.
STRIDE = 1.6
#: The rows that a network or the simulator is given at once, outside training.
CHUNK = 4096

#: An estimate of r's error, from u and r's coefficients there.
_Correction = Callable[[Tensor, Tensor], Tensor]


class FittedState(nn.Module):
    """All that a fit learns. ``FittedState(**state.sizes)`` is an empty one for `load_state_dict`."""

    history: Tensor
    objective: Tensor
    converged: Tensor
    #: The simulations that were run, and those that failed.
    counts: Tensor

    def __init__(self, size: int, x_shape: Sequence[int], z_shape: Sequence[int] | None, steps: int) -> None:
        super().__init__()
        self.sizes: dict[str, Any] = {"size": size, "x_shape": list(x_shape), "steps": steps}
        self.sizes["z_shape"] = None if z_shape is None else list(z_shape)
        self.q = unit_whitening(size, dense=True)
        with seeded(0, CPU):
            self.local = None if z_shape is None else LocalSampler(size, math.prod(x_shape), math.prod(z_shape))
        self.register_buffer("history", torch.zeros(steps, dtype=torch.float64))
        self.register_buffer("objective", torch.zeros((), dtype=torch.float64))
        self.register_buffer("converged", torch.tensor(False))
        self.register_buffer("counts", torch.zeros(2, dtype=torch.int64))


class LikelihoodFreePosterior(Immutable):
    """A Gaussian over theta in unconstrained coordinates, and a sampler of the local variables.

    Attributes
    ----------
    mean, std : Tensor
        Of theta, of shape [dim].
    objective : float
        E[ln p(theta) - ln q(theta) + sum_n r(x_n, theta)]. It estimates the ELBO only up to an unknown constant,
        so it bounds nothing and cannot compare models or fits.
    simulations, failed_simulations : int
        The rows simulated, and those among them that held NaN or infinity and were left out.
    history : tuple of float
        Minus the ratio estimator's logistic loss at each step. Chance is -2 ln 2.
    converged : bool
    """

    def __init__(self, prior: Distribution, state: FittedState) -> None:
        free = FreePrior(prior)
        self.prior, self._state, self._support = prior, state, free.support
        if self._support.size != state.sizes["size"]:
            raise ValueError(f"prior has {self._support.size} free coordinates, but the fit had {state.sizes['size']}.")
        self.history, self.objective = tuple(state.history.tolist()), float(state.objective)
        self.converged = bool(state.converged)
        self.simulations, self.failed_simulations = state.counts.tolist()
        with seeded(0, CPU):
            self._std, self._mean = torch.std_mean(
                self._support.constrain(state.q(_even_noise(self._support.size, 2**14)))[0], 0, correction=0
            )

    @property
    def mean(self) -> Tensor:
        return self._mean.clone()

    @property
    def std(self) -> Tensor:
        return self._std.clone()

    def sample(self, n: int, *, seed: int | None = None) -> Tensor:
        """Draw theta, of shape [n, dim]."""
        check_count("n", n)
        with seeded(seed, CPU):
            return self._support.constrain(self._state.q(self._state.q.noise(n)))[0]

    def log_prob(self, theta: Any) -> Tensor:
        """ln q at theta [S, dim], of shape [S]. It is minus infinity outside the prior's support."""
        values, dim = as_tensor(theta, "theta").to(CPU, torch.float64), self._support.dim
        values = values.reshape(-1, 1 if dim == 1 else len(values)) if values.ndim == 1 else values
        if values.shape[1:] != (dim,):
            raise ValueError(f"theta has shape {list(values.shape)}, but [S, {dim}] was expected.")
        if values.isnan().any():
            raise ValueError("theta holds NaN.")
        points, inside = self._support.free(values)
        density = self._state.q.log_normal(self._state.q.inverse(points)) - self._support.constrain(points)[1]
        return density.where(inside, -math.inf)

    @torch.no_grad()
    def sample_local(self, x: Any, n: int, *, seed: int | None = None) -> Tensor:
        """Draw z for each of the N rows of x, of shape [n, N, ...].

        The rows of one draw share a theta: the one that `sample` gives with the same `n` and `seed`.
        """
        state, rows = self._state, read_rows(x)
        if state.local is None:
            raise ValueError("This model has no local variables. Have the simulator return (x, z).")
        check_count("n", n)
        if not same_shape(tuple(rows.shape[1:]), tuple(state.sizes["x_shape"])):
            raise ValueError(f"x has shape {list(rows.shape)}, but rows of {state.sizes['x_shape']} were expected.")
        flat, count = rows.reshape(len(rows), -1), len(rows)
        with seeded(seed, CPU):
            points = state.q(state.q.noise(n))
            parts = [state.local(points[i // count], flat[i % count]) for i in torch.arange(n * count).split(CHUNK)]
        return torch.cat(parts).reshape(n, count, *state.sizes["z_shape"])

    def __repr__(self) -> str:
        lines = {"mean": listed(self._mean), "std": listed(self._std)}
        lines["simulations"] = f"{self.simulations:,}, of which {self.failed_simulations:,} failed"
        return summary(f"Likelihood-free posterior ({outcome(self.converged)})", lines)


@dataclass(frozen=True)
class LikelihoodFree:
    """Variational inference for independent rows x_n ~ p(x | theta), given only a simulator.

    Each round trains r(x, theta) = ln p(x | theta) / m(x) by the logistic loss, on theta from a proposal with marginal
    m(x). Then q(theta) maximises E[ln p(theta) - ln q(theta) + sum_n r(x_n, theta)], and the proposal moves to a
    widened q.

    Parameters
    ----------
    prior : torch.distributions.Distribution
        Continuous, over a number or a vector. It may be constrained.
    simulator : callable
        Maps float64 theta [S, dim] to one row of x each, [S, ...], or to a tuple (x, z) with continuous local
        variables z [S, ...]. It need not be differentiable.
    numpy : bool
        Whether the simulator takes an array instead of a tensor. It may return either.
    samples : int
        The simulations in each step.
    steps : int
        The length of a full round. The short rounds before it take an eighth of that, and the local posterior half.
    learning_rate : float
        Adam's, for the networks.
    """

    prior: Distribution
    simulator: Callable[[Any], Any]
    _: KW_ONLY
    numpy: bool = False
    samples: int = 512
    steps: int = 2000
    learning_rate: float = 0.005

    def __post_init__(self) -> None:
        FreePrior(self.prior)
        if not callable(self.simulator):
            raise TypeError(f"simulator must be a function of theta, not {type(self.simulator).__name__}.")
        check_count("samples", self.samples, minimum=16)
        check_count("steps", self.steps)
        check_positive("learning_rate", self.learning_rate)

    def fit(self, x: Any, *, seed: int | None = 0, progress: bool = True) -> LikelihoodFreePosterior:
        """Fit to the rows x [N, ...]. The seed covers torch's and numpy's global generators, and both are put back."""
        with differentiable(), seeded(seed, CPU), numpy_seeded():
            return LikelihoodFreePosterior(self.prior, _Fit(self, read_rows(x), progress).run())


class _Unjudged(Schedule):
    """For a run whose objective need not level off."""

    def level(self, means: Sequence[float]) -> bool:
        return True


def _even_noise(size: int, count: int) -> Tensor:
    """Quasi-random standard normal draws, whose mean and covariance are exact."""
    engine = torch.quasirandom.SobolEngine(size, scramble=True)
    half = torch.special.ndtri(engine.draw(max(count // 2, 4 * size), dtype=torch.float64).clamp(1e-9, 1 - 1e-9))
    half = half @ torch.linalg.inv(torch.linalg.cholesky(half.T @ half / len(half))).T
    return torch.cat([half, -half])


class _Fit:
    def __init__(self, options: LikelihoodFree, x: Tensor, progress: bool) -> None:
        self.options, self.progress, self.x = options, progress, x.reshape(len(x), -1)
        self.prior = FreePrior(options.prior)
        self.size = self.prior.support.size
        self.simulate = Simulator(options.simulator, self.prior.support, tuple(x.shape[1:]), options.numpy)
        self.proposal = self.widest = self.prior.frame()
        self.ratio, self.history = Ratio(self.size, self.x.shape[1]), list[float]()
        self.noise = _even_noise(self.size, 256)

    def run(self) -> FittedState:
        rate, steps = self.options.learning_rate, self.options.steps
        stages = sorted({min(rows, len(self.x)) for rows in TEMPERING})
        for _ in range(SHORT_ROUNDS):
            self._train_ratio(_Unjudged(rate=2 * rate, steps=max(100, steps // 8)))
            self.proposal, mismatch = self._next_proposal(self._best_q(stages[0], self._normaliser())[0], stages[0])
            if mismatch < 1 and not (stages := stages[1:]):
                break
        for _ in range(FULL_ROUNDS):
            level = self._train_ratio(Schedule(rate=rate, steps=steps))
            q, _ = self._best_q(len(self.x), lambda u, coefficients: 0 * u[:, 0])
            q, objective = self._best_q(len(self.x), self._score_error(q))
            self.proposal, mismatch = self._next_proposal(q, len(self.x))
            if mismatch < 1.5:
                break
        else:
            warn(
                "Likelihood-free VI did not converge: the posterior moved in every round. "
                "Raise steps, and check that the prior and the simulator can produce the data.",
                ConvergenceWarning,
            )
        self._check_coverage(q)
        state = FittedState(self.size, self.simulate.x_shape, self.simulate.z_shape, len(self.history))
        if state.local is not None:
            level = self._train_local(state.local, q) and level
        total, failed = self.simulate.total, self.simulate.failed
        if failed:
            warn(
                f"{failed:,} of {total:,} simulations gave NaN or infinity and were left out, so the likelihood is "
                "that of a row given that it succeeds. Keep the prior away from where the simulator always fails."
            )
        state.q, state.counts = q, torch.tensor([total, failed])
        state.history, state.objective = self.x.new_tensor(self.history), self.x.new_tensor(objective)
        state.converged = torch.tensor(level and mismatch < 1.5)
        return state.requires_grad_(False)

    def _train_ratio(self, schedule: Schedule) -> bool:
        self.ratio.axes = centre_and_scale(self.simulate(self.proposal, 1024).x)

        def objective(step: int) -> Tensor:
            batch = self.simulate(self.proposal, self.options.samples)
            return self.ratio.objective(batch.x, self.proposal.inverse(batch.points))

        run = train("Likelihood-free VI", [(self.ratio.parameters(), 1.0)], objective, schedule, self.progress)
        self.history += run.history
        return run.converged

    def _best_q(self, rows: int, correction: _Correction) -> tuple[Whitening, float]:
        """Maximise the objective on fixed draws, with `correction` taken off r and the data counted as `rows` rows."""
        ratio, size = copy.deepcopy(self.ratio).double().requires_grad_(False), self.size
        summed = torch.stack([ratio.statistics(part).sum(0) for part in self.x.split(CHUNK)]).sum(0)
        radius = math.sqrt(size) + 2

        def log_joint(u: Tensor) -> Tensor:
            # Beyond the radius r would be an extrapolation, so it keeps its value there.
            near = u * (radius / u.norm(dim=1, keepdim=True).clamp(min=radius))
            coefficients = ratio.coefficients(near)
            each = coefficients @ summed / len(self.x) - correction(near, coefficients)
            return rows * each + self.prior.log_prob(self.proposal(u))

        def unpack(state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            mean, log_scale, lower = state.split([size, size, size**2])
            unit = lower.view(size, size).tril(-1) + torch.eye(size)
            return mean / math.sqrt(rows), log_scale.exp()[:, None] * unit / math.sqrt(rows), log_scale

        def slope(state: Tensor) -> tuple[float, Tensor]:
            state = state.detach().requires_grad_()
            mean, root, log_scale = unpack(state)
            u = mean + self.noise @ root.T
            if not u.abs().max() < 10 * radius:
                return math.inf, torch.zeros_like(state)
            wall = 10 * rows * (mean.norm() - STRIDE).relu().square()
            error = wall - log_joint(u).mean() - log_scale.sum()
            return float(error.detach().nan_to_num(math.inf, math.inf)), torch.autograd.grad(error, state)[0]

        def flat(gradient: Tensor, _: Tensor) -> bool:
            return bool(gradient.abs().max() < 1e-3)

        start = torch.cat([summed.new_zeros(size), summed.new_full((size,), -1.0), summed.new_zeros(size**2)])
        state, error, _ = lbfgs(slope, start, lambda gradient: gradient / 10, 60 + 10 * size, flat)
        mean, root, _ = unpack(state)
        entropy = float(self.proposal.log_det) + size * math.log(2 * math.pi * math.e / rows) / 2
        return Whitening(self.proposal(mean[None])[0], self.proposal.root @ root), entropy - error

    def _normaliser(self) -> _Correction:
        """ln E_m[exp r], which is zero for a true ratio. Without it, q seeks thetas where r is too high for every x."""
        statistics = self.ratio.statistics(self.simulate(self.proposal, 1024).x).detach()

        def correction(u: Tensor, coefficients: Tensor) -> Tensor:
            logits = coefficients.float() @ statistics.T
            # The floor keeps exp off subnormal numbers, which are slow.
            return logits.maximum(logits.detach().amax(1, keepdim=True) - 30).logsumexp(1) - math.log(len(statistics))

        return correction

    def _score_error(self, q: Whitening) -> _Correction:
        """The quadratic whose slope is r's mean slope at the theta that made each row, near q.

        A true score has mean zero at every theta, and N multiplies what is left. With 200 simulations for each row of
        the data, the estimate's noise moves q by 0.07 of its width.
        """
        near, size = Whitening(q.centre, 1.5 * q.root), self.size
        gram, cross = q.centre.new_zeros(size + 1, size + 1), q.centre.new_zeros(size + 1, size)
        for _ in range(min(250, 2 + 200 * len(self.x) // CHUNK)):
            batch = self.simulate(near, CHUNK)
            offsets = near.inverse(batch.points).requires_grad_()
            coefficients = self.ratio.coefficients(self.proposal.inverse(near(offsets)))
            (slopes,) = torch.autograd.grad((self.ratio.statistics(batch.x).detach() * coefficients).sum(), offsets)
            design = nn.functional.pad(offsets.detach(), (1, 0), value=1.0)
            gram, cross = gram + design.T @ design, cross + design.T @ slopes
        slope, bend = torch.linalg.solve(gram, cross).split([1, size])

        def correction(u: Tensor, coefficients: Tensor) -> Tensor:
            offsets = near.inverse(self.proposal(u))
            return (offsets * (slope + offsets @ bend / 2)).sum(1)

        return correction

    def _next_proposal(self, q: Whitening, rows: int) -> tuple[Whitening, float]:
        """A widened q, and how far that is from the last proposal: 1 is a shift of one width, or a factor of two."""
        old, shift = self.proposal, float(self.proposal.inverse(q.centre[None]).norm())
        # After a full stride the data lie further on, and a narrow proposal would be slow to reach them.
        least = 0.7 if shift > STRIDE else 0.1
        # One row says little about theta, so r can be learned only over a range that one row can tell apart.
        axes, widths, _ = torch.linalg.svd(torch.linalg.solve(self.widest.root, q.root))
        widths = (widths * max(2, SPREAD * math.sqrt(rows / self.size))).minimum((1.5 * widths).clamp(min=1))
        axes, change, _ = torch.linalg.svd(torch.linalg.solve(old.root, self.widest.root @ (axes * widths)))
        # The symmetric root leaves u's axes where they were, so r's weights remain a good start.
        root = old.root @ (axes * change.clamp(least, 2)) @ axes.T
        return Whitening(q.centre, root), max(shift, float(change.log2().abs().max()))

    def _check_coverage(self, q: Whitening) -> None:
        low, high = self.simulate(q, CHUNK).x.aminmax(dim=0)
        outside = ((self.x < low) | (self.x > high)).sum(0)
        if outside.max() > 1 + 0.02 * len(self.x):
            warn(
                f"{int(outside.max()):,} rows of x lie outside all that the fitted simulator produces, in column "
                f"{int(outside.argmax())}. The ratio is a guess there. Check the simulator, the prior and x's units."
            )

    def _train_local(self, local: LocalSampler, q: Whitening) -> bool:
        near, ratio = Whitening(q.centre, 1.5 * q.root), local.new_ratio()
        local.standardise(self.simulate(near, CHUNK))

        def objective(step: int) -> Tensor:
            return local.objective(ratio, self.simulate(near, self.options.samples // 2))

        schedule = _Unjudged(rate=self.options.learning_rate, steps=max(100, self.options.steps // 2))
        groups = [(ratio.parameters(), 1.0), (local.parameters(), 0.3)]
        return train("Local posterior", groups, objective, schedule, self.progress).converged
