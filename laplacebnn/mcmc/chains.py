"""A batch of Hamiltonian chains, and the adaptation of their step sizes, mass matrix and path length."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.random import cpu_generator, uniform
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.optimize.whitening import Whitening

#: An error in the energy beyond this marks a divergence.
MAX_ENERGY_ERROR = 1000.0
#: The most coordinates for which the warm-up adapts a full mass matrix.
MAX_DENSE_MASS = 300
#: Each stage of the warm-up: its share of the iterations, and whether the mass matrix is adapted at its end.
WARMUP_STAGES = ((0.15, False), (0.1, True), (0.2, True), (0.4, True), (0.15, False))


class DualAveraging:
    """Adapts each chain's step size towards a target acceptance rate (Hoffman and Gelman 2014, section 3.2)."""

    # The paper's constants.
    GAMMA = 0.1
    T0 = 10
    KAPPA = 0.75

    def __init__(self, step_size: Tensor, target_acceptance: float) -> None:
        self._target_acceptance = target_acceptance
        self._mu = (2 * step_size).log()
        self._count = 0
        self._mean_shortfall = torch.zeros_like(step_size)
        self._mean_log_step_size = step_size.log()

    def update(self, acceptance: Tensor) -> Tensor:
        """Take the last transition's acceptance probabilities [chains, 1], and return the next step sizes."""
        self._count += 1
        shortfall = self._target_acceptance - acceptance.to(self._mean_shortfall)
        self._mean_shortfall = self._mean_shortfall.lerp(shortfall, 1 / (self._count + self.T0))
        log_step_size = self._mu - math.sqrt(self._count) / self.GAMMA * self._mean_shortfall
        self._mean_log_step_size = self._mean_log_step_size.lerp(log_step_size, self._count**-self.KAPPA)
        return log_step_size.exp()

    @property
    def final_step_size(self) -> Tensor:
        """The averaged step sizes [chains, 1], to keep once the adaptation ends."""
        return self._mean_log_step_size.exp()


class Transition(NamedTuple):
    """What one transition did in each chain, [chains], by ArviZ's names."""

    acceptance_rate: Tensor
    diverging: Tensor
    lp: Tensor
    energy: Tensor
    step_size: Tensor
    n_steps: Tensor


@dataclass
class Chains:
    """Hamiltonian chains that move together, each with its own step size.

    The inverse mass matrix is R R', where R is the whitening's scale. Momenta are kept in whitened coordinates.
    A given `path_length` is the longest path, and then neither it nor the mass matrix is adapted.

    Attributes
    ----------
    points : Tensor [chains, P]
    log_prob : Tensor [chains]
        The log joint at `points`.
    step_size : Tensor [chains, 1]
    leapfrogs : int
        The leapfrog steps taken so far.
    """

    log_joint: LogJoint
    whitening: Whitening
    points: Tensor
    max_leapfrog: int
    path_length: float | None = None

    def __post_init__(self) -> None:
        count, size = self.points.shape
        self.log_prob, self._gradient = self.log_joint.value_and_grad(self.points)
        self.step_size = self.points.new_full((count, 1), 0.5 * size**-0.25)
        self.leapfrogs = 0
        # Path lengths are uniform up to half a period of the widest direction, which leaves no correlation along it.
        self._max_path_length = self.path_length or math.pi

    def advance(self) -> Transition:
        """Make one transition."""
        momentum = self.whitening.noise(len(self.points))
        steps = self._draw_path_steps()
        step_size = self.step_size * uniform(self.step_size, *self.step_size.shape, low=0.8, high=1.2)
        initial_energy = _energy(momentum, self.log_prob)
        points, momentum, log_prob, gradient = self._leapfrog(momentum, step_size, steps)
        self.leapfrogs += steps

        energy_error = (_energy(momentum, log_prob) - initial_energy).nan_to_num(math.inf, math.inf, math.inf)
        probability = (-energy_error).clamp(max=0).exp()
        accepted = uniform(probability, len(probability)) < probability
        self.points = points.where(accepted[:, None], self.points)
        self.log_prob = log_prob.where(accepted, self.log_prob)
        self._gradient = gradient.where(accepted[:, None], self._gradient)
        energy = initial_energy + energy_error.where(accepted, 0)
        diverged = energy_error > MAX_ENERGY_ERROR
        n_steps = torch.full_like(diverged, steps, dtype=torch.int64)
        return Transition(probability, diverged, self.log_prob, energy, step_size[:, 0], n_steps)

    def _draw_path_steps(self) -> int:
        max_steps = min(self.max_leapfrog, self._max_path_length / float(self.step_size.median()) + 1)
        return max(1, math.ceil(max_steps * float(torch.rand((), device="cpu", generator=cpu_generator()))))

    def _leapfrog(self, momentum: Tensor, step_size: Tensor, steps: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Integrate from the present points. Return the last points and momenta, and ln p and its gradient there."""
        points = self.points
        momentum = torch.addcmul(momentum, step_size, self.whitening.vjp(self._gradient), value=0.5)
        for _ in range(steps - 1):
            points = points.addcmul(step_size, self.whitening.jvp(momentum))
            momentum.addcmul_(step_size, self.whitening.vjp(self.log_joint.grad(points)))
        points = torch.addcmul(points, step_size, self.whitening.jvp(momentum))
        log_prob, gradient = self.log_joint.value_and_grad(points)
        momentum.addcmul_(step_size, self.whitening.vjp(gradient), value=0.5)
        return points, momentum, log_prob, gradient

    def warm_up(self, iterations: int, target_acceptance: float, callback: Callable[[], object]) -> None:
        """Adapt the step sizes, the mass matrix and the path length, and call `callback` after each iteration.

        Every stage adapts the step sizes afresh. The middle three double in length, and each ends with a new mass.
        """
        for share, adapts_mass in WARMUP_STAGES:
            adaptation = DualAveraging(self.step_size, target_acceptance)
            draws = []
            for _ in range(round(share * iterations)):
                acceptance = self.advance().acceptance_rate
                self.step_size = adaptation.update(acceptance[:, None])
                draws.append(self.points)
                callback()
            self.step_size = adaptation.final_step_size
            if adapts_mass and self.path_length is None and len(draws) >= 10:
                self._adapt_mass(torch.stack(draws))

    def _adapt_mass(self, draws: Tensor) -> None:
        """Fit the whitening to the covariance of draws [n, chains, P]."""
        u = self.whitening.inverse(draws.flatten(0, 1)).view(draws.shape)
        # Each chain is centred on its own mean, since chains may sit in different modes.
        u = (u - u.mean(0)).flatten(0, 1).double()
        count, size = u.shape
        variances = u.square().mean(0)
        # Shrink each variance towards the median, with the weight of five draws.
        std = ((count * variances + 5 * variances.median().clamp(min=1e-6)) / (count + 5)).sqrt()
        if size <= MAX_DENSE_MASS and not self.log_joint.nonlinear:
            correlation_root, max_variance = _shrunk_correlation_root(u / std)
            old_scale = self.whitening.scale if self.whitening.dense else self.whitening.scale.diag()
            scale = (old_scale * std) @ correlation_root
        else:
            max_variance = _largest_variance(u / std)
            scale = self.whitening.scale * std
        self.whitening = Whitening(self.whitening.loc, scale)
        self._max_path_length = math.pi * math.sqrt(max(max_variance, 1))
        self.step_size = self.step_size / std.log().mean().exp().to(self.step_size)


def _energy(momentum: Tensor, log_prob: Tensor) -> Tensor:
    """Return the Hamiltonian [chains]: the kinetic energy minus ln p."""
    return momentum.square().sum(1, dtype=torch.float64) / 2 - log_prob


def _shrunk_correlation_root(u: Tensor) -> tuple[Tensor, float]:
    """Return a square root of the correlation of standardised draws u [n, P], shrunk towards the identity.

    The second result is the largest variance that the draws have in any direction, once whitened by that root.
    """
    count, size = u.shape
    weight = count / (count + 5 * size)
    eigenvalues, eigenvectors = torch.linalg.eigh(u.T @ u / count)
    shrunk = weight * eigenvalues + 1 - weight
    return eigenvectors * shrunk.sqrt(), float((eigenvalues / shrunk).max())


def _largest_variance(u: Tensor) -> float:
    """Estimate the largest variance in any direction, from standardised draws u [n, P]."""
    count, size = u.shape
    gram = u.T @ u if size < count else u @ u.T
    # Uncorrelated coordinates would give this largest eigenvalue by chance, by the Marchenko-Pastur law.
    by_chance = count * (1 + math.sqrt(size / count)) ** 2
    return float(torch.linalg.eigvalsh(gram)[-1]) / by_chance
