"""Stein variational gradient descent (Liu and Wang 2016)."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import Method, outcome
from laplacebnn.core.saving.serialize import State, UserCode, loadable_option
from laplacebnn.diagnostics.underfitting import check_fit
from laplacebnn.model.base import BaseModel
from laplacebnn.model.joints import make_log_joint
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.optimize.starting import find_whitening
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.prediction.sampled import EmpiricalPosterior, resample
from laplacebnn.variational.training import Schedule, check_options, cooling_steps, train


def stein_direction(points: Tensor, gradients: Tensor) -> Tensor:
    """Return the direction [n, P] in which each particle x_i moves, given the points and grad ln p at them.

    It is the mean over j of k(x_j, x_i) grad ln p(x_j) + grad_j k(x_j, x_i). The kernel k is a Gaussian, with the
    median heuristic's bandwidth.
    """
    count = len(points)
    centred = points - points.mean(0)
    gram = centred @ centred.T
    squared_distances = (gram.diagonal() + gram.diagonal()[:, None]).sub_(gram, alpha=2).clamp_(min=0)
    if count > 2:
        bandwidth = squared_distances.median().clamp(min=1e-12) / math.log(count + 1)
    else:  # the median would be a zero of the diagonal
        bandwidth = squared_distances.max().clamp(min=1e-12)
    kernel = (-squared_distances / bandwidth).exp()
    repulsion = (kernel.sum(1, keepdim=True) * centred - kernel @ centred) * (2 / bandwidth)
    return torch.addmm(repulsion, kernel, gradients) / count


class SVGDPosterior(EmpiricalPosterior):
    """The particles of `SVGD`, equally weighted.

    Attributes
    ----------
    history : tuple of float
        The particles' mean log density at each step.
    """

    kind = "svgd"

    @property
    def particles(self) -> Tensor:
        """The particles on the model's own scale, [particles, P]."""
        return self._values(self._points).clone()

    def _summary(self) -> tuple[str, dict[str, str]]:
        count, size = self._points.shape
        particles = f"{count:,} in {size:,} dimensions"
        if count < 30 * size:
            particles += ", so few that they understate the variance"
        return "SVGD", {"particles": particles, "training": f"{len(self.history):,} steps, {outcome(self.converged)}"}

    def to_state(self) -> State:
        return super().to_state() | {"points": self._points}

    @classmethod
    def _parts_from_state(cls, model: Any, state: State, user_code: UserCode) -> dict[str, Any]:
        return {"points": state["points"]}


@loadable_option
@dataclass(frozen=True)
class SVGD(Method):
    """Stein variational gradient descent: particles that climb the log density and repel each other.

    Particle i moves along the mean over j of k(w_j, w_i) grad ln p(D, w_j) + grad_j k(w_j, w_i), where k is a Gaussian
    kernel (Liu and Wang 2016). In many dimensions the particles spread too little.

    Parameters
    ----------
    particles : int
        The number of particles.
    batch_size : int, optional
        The rows of one step. By default it follows from the problem.
    steps : int, optional
        The length of the run. By default it stops once the particles' mean log density is level.
    learning_rate : float, optional
        Adam's step size in standardised coordinates, by default 0.05.

    Examples
    --------
    >>> target = lb.Density(lambda z: -(z - 3).square().sum(1) / 2, 2)
    >>> post = lb.fit(target, method=lb.SVGD(60, steps=800))
    >>> post.particles.shape, post.particles.mean(0).round().tolist()
    (torch.Size([60, 2]), [3.0, 3.0])
    """

    particles: int = 20
    _: KW_ONLY
    batch_size: int | None = None
    steps: int | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        check_count("particles", self.particles, minimum=2)
        check_options(self.learning_rate, batch_size=self.batch_size, steps=self.steps)

    def check_model(self, model: Any) -> None:
        self._check_memory(model, activation_numel=0)

    def run(self, model: Any, data: Any, progress: bool) -> SVGDPosterior:
        log_joint = make_log_joint(model, data, self.batch_size)
        log_joint.require_gradient("SVGD")
        self._check_memory(model, log_joint.activation_numel)
        whitening = find_whitening(log_joint, dense=True)
        if log_joint.nonlinear:
            whitening = Whitening(whitening.loc, whitening.scale * whitening.reach)
        u = self._initial_particles(log_joint, whitening).contiguous()

        def objective(step: int) -> Tensor:
            """Return the mean log density, and set the Stein direction as the particles' gradient."""
            log_p, gradient = log_joint.value_and_grad(whitening(u), minibatch=True)
            u.grad = stein_direction(u, whitening.vjp(gradient).to(u.dtype))
            return log_p.mean()

        run = train("SVGD", [([u], 1.0)], objective, self._schedule(log_joint), progress)
        points = whitening(u)
        posterior = SVGDPosterior(log_joint.model, points, run.converged, run.history)
        posterior.provenance.problem = log_joint.problem
        if run.converged:
            remedy = "Lower learning_rate, or use Laplace or HMC."
            check_fit("SVGD", log_joint, partial(resample, points), whitening.loc, remedy)
        return posterior

    def _check_memory(self, model: BaseModel, activation_numel: int) -> None:
        needed = 8 * self.particles * (12 * model.dim + 4 * self.particles)
        needed += self.particles * activation_numel * model.dtype.itemsize
        what = f"SVGD with {self.particles:,} particles"
        check_memory(needed, model.device, what, "Use fewer, or restrict the model.")

    def _initial_particles(self, log_joint: LogJoint, whitening: Whitening) -> Tensor:
        """Return the first particles [particles, P], in whitened coordinates."""
        # Particles fall into a mode far more readily than they climb out of one, so they start wide.
        noise = 2 * whitening.noise(self.particles, paired=True)
        starts = log_joint.starts
        if starts is None or len(starts) == 1:
            return noise
        in_turn = torch.arange(self.particles, device=noise.device) % len(starts)
        return whitening.inverse(starts[in_turn]) + 0.01 * noise

    def _schedule(self, log_joint: LogJoint) -> Schedule:
        return Schedule(
            rate=self.learning_rate or 0.05,
            steps=self.steps,
            least=1000,
            most=10_000,
            cooling=cooling_steps(500, log_joint.n_batches),
            tolerance=0.01 + 0.002 * len(log_joint.start),
            two_sided=True,
        )
