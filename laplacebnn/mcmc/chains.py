"""A batch of Hamiltonian chains, and their adaptation."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from laplacebnn.model.log_joint import LogJoint
from laplacebnn.optimize.whitening import Whitening

#: An error in the energy beyond this marks a divergence.
DIVERGENCE = 1000.0
LARGEST_DENSE_MASS = 100


class StepSizes:
    """Each chain's dual averaging towards an acceptance rate (Hoffman and Gelman 2014)."""

    def __init__(self, start: Tensor, acceptance: float) -> None:
        self._anchor, self._goal, self._count = (2 * start).log(), acceptance, 0
        self._shortfall, self._mean = torch.zeros_like(start), start.log()

    def next(self, accepted: Tensor) -> Tensor:
        self._count += 1
        self._shortfall = self._shortfall.lerp(self._goal - accepted.to(self._shortfall), 1 / (self._count + 10))
        log_size = self._anchor - math.sqrt(self._count) / 0.1 * self._shortfall
        self._mean = self._mean.lerp(log_size, self._count**-0.75)
        return log_size.exp()

    @property
    def final(self) -> Tensor:
        return self._mean.exp()


class Chains:
    """The frame's root R gives the inverse mass matrix R R'. Momenta are kept in the frame's coordinates."""

    def __init__(self, target: LogJoint, frame: Whitening, points: Tensor, max_leapfrog: int) -> None:
        self.target, self.frame, self.points, self._max_leapfrog = target, frame, points, max_leapfrog
        self.value, self._gradient = target.slope(points)
        self.step_size = points.new_full((len(points), 1), 0.5 * points.shape[1] ** -0.25)
        # Uniform up to half a period of the widest direction, a path leaves no correlation along it.
        self._longest, self.leapfrogs = math.pi, 0

    def _path_steps(self) -> int:
        most = min(self._max_leapfrog, self._longest / float(self.step_size.median()) + 1)
        return max(1, math.ceil(most * float(torch.rand((), device="cpu"))))

    def advance(self) -> tuple[Tensor, Tensor]:
        """One transition. Returns each chain's probability of acceptance, and whether it diverged."""
        frame, points, value, gradient = self.frame, self.points, self.value, self._gradient
        momentum, steps = frame.noise(len(points)), self._path_steps()
        size = self.step_size * torch.empty_like(self.step_size).uniform_(0.8, 1.2)
        energy = momentum.square().sum(1, dtype=torch.float64) / 2 - value
        momentum = torch.addcmul(momentum, size, frame.vjp(gradient), value=0.5)
        for step in range(1, steps + 1):
            points = torch.addcmul(points, size, frame.stretch(momentum))
            value, gradient = self.target.slope(points)
            momentum = torch.addcmul(momentum, size, frame.vjp(gradient), value=1 if step < steps else 0.5)
        error = (momentum.square().sum(1, dtype=torch.float64) / 2 - value - energy).nan_to_num(
            math.inf, math.inf, math.inf
        )
        probability = (-error).clamp(max=0).exp()
        taken = torch.rand_like(probability) < probability
        self.points, self.value = points.where(taken[:, None], self.points), value.where(taken, self.value)
        self._gradient, self.leapfrogs = gradient.where(taken[:, None], self._gradient), self.leapfrogs + steps
        return probability, error > DIVERGENCE

    def warm_up(self, iterations: int, acceptance: float, tick: Callable[[], object]) -> None:
        """A first stretch finds the step size, three that double in length the mass, and a last the step size again."""
        for stage, share in enumerate((0.15, 0.1, 0.2, 0.4, 0.15)):
            sizes, visited = StepSizes(self.step_size, acceptance), []
            for _ in range(round(share * iterations)):
                self.step_size = sizes.next(self.advance()[0][:, None])
                visited.append(self.points)
                tick()
            self.step_size = sizes.final
            if 1 <= stage <= 3 and len(visited) >= 10:
                self._adapt_mass(torch.stack(visited))

    def _adapt_mass(self, visited: Tensor) -> None:
        """From the spread within each chain, since chains may sit in different modes."""
        frame = self.frame
        u = frame.inverse(visited.flatten(0, 1)).view(visited.shape)
        u = (u - u.mean(0)).flatten(0, 1).double()
        (count, size), variances = u.shape, u.square().mean(0)
        scales = ((count * variances + 5 * variances.median().clamp(min=1e-6)) / (count + 5)).sqrt()
        u = u / scales
        if size <= LARGEST_DENSE_MASS and not self.target.hidden:
            trust = count / (count + 5 * size)
            values, vectors = torch.linalg.eigh(u.T @ u / count)
            kept = trust * values + 1 - trust
            root = (frame.root if frame.dense else frame.root.diag()) * scales @ (vectors * kept.sqrt())
            widest = float((values / kept).max())
        else:
            root, widest = frame.root * scales, float(torch.linalg.eigvalsh(u.T @ u if size < count else u @ u.T)[-1])
            # Independent draws alone would give this largest eigenvalue, by the Marchenko-Pastur law.
            widest /= count * (1 + math.sqrt(size / count)) ** 2
        self.frame, self._longest = Whitening(frame.centre, root), math.pi * math.sqrt(max(widest, 1))
        self.step_size = self.step_size / scales.log().mean().exp().to(self.step_size)
