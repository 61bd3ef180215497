"""Stein variational gradient descent (Liu and Wang 2016)."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.errors import check_count
from laplacebnn.core.memory import check_memory
from laplacebnn.core.posterior import Method, outcome
from laplacebnn.model.density import Density
from laplacebnn.model.log_joint import make_log_joint
from laplacebnn.optimize.whitening import Whitening, find_whitening
from laplacebnn.prediction.sampled import EmpiricalPosterior
from laplacebnn.variational.training import Schedule, check_options, train, with_gradient


def stein_direction(points: Tensor, gradients: Tensor) -> Tensor:
    """The mean over j of k(x_j, x_i) grad ln p(x_j) + grad_j k(x_j, x_i), with the median heuristic's bandwidth."""
    count, centred = len(points), points - points.mean(0)
    gram = centred @ centred.T
    squares = (gram.diagonal() + gram.diagonal()[:, None]).sub_(gram, alpha=2).clamp_(min=0)
    width = squares.median().clamp(min=1e-12) / math.log(count + 1) if count > 2 else squares.max().clamp(min=1e-12)
    kernel = (-squares / width).exp()
    repulsion = (kernel.sum(1, keepdim=True) * centred - kernel @ centred) * (2 / width)
    return torch.addmm(repulsion, kernel, gradients) / count


class SVGDPosterior(EmpiricalPosterior):
    """The particles, equally weighted. `history` is their mean log density at each step."""

    @property
    def particles(self) -> Tensor:
        """[particles, P]."""
        return self._values(self._points).clone()

    def _summary(self) -> tuple[str, dict[str, str]]:
        count, size = self._points.shape
        caution = ", so few that they understate the variance" if count < 30 * size else ""
        training = f"{len(self.history):,} steps, {outcome(self.converged)}"
        return "SVGD", {"particles": f"{count:,} in {size:,} dimensions{caution}", "training": training}


@dataclass(frozen=True)
class SVGD(Method):
    """Particles that climb the log density and repel each other. In many dimensions they spread too little.

    Parameters
    ----------
    particles : int
    batch_size, steps, learning_rate : optional
        As in `VI`.
    """

    particles: int = 20
    _: KW_ONLY
    batch_size: int | None = None
    steps: int | None = None
    learning_rate: float | None = None

    def __post_init__(self) -> None:
        check_count("particles", self.particles, minimum=2)
        check_options(self.learning_rate, batch_size=self.batch_size, steps=self.steps)

    def run(self, model: Any, data: Any, progress: bool) -> SVGDPosterior:
        target, count = make_log_joint(model, data, self.batch_size), self.particles
        target.require_gradient("SVGD")
        needed = 8 * count * (12 * len(target.start) + 4 * count)
        check_memory(needed, target.start.device, f"SVGD with {count:,} particles", "Use fewer, or restrict the model.")
        frame = find_whitening(target, dense=True)
        if target.hidden:
            frame = Whitening(frame.centre, frame.root * frame.reach)
        # Particles fall into a mode far more readily than they climb out of one, so they start wide.
        u = 2 * frame.noise(count, paired=True)
        if isinstance(model, Density) and len(starts := model.starts) > 1:
            u = frame.inverse(starts[torch.arange(count, device=u.device) % len(starts)]) + 0.01 * u
        u.requires_grad_()

        def objective(step: int) -> Tensor:
            value, gradient = target.slope(frame(u.detach()), minibatch=True)
            return with_gradient(value.mean(), (u * stein_direction(u.detach(), frame.vjp(gradient))).sum())

        schedule = Schedule(
            rate=self.learning_rate or 0.05,
            steps=self.steps,
            least=1000,
            most=10_000,
            cooling=max(500, min(10_000, int(10 * target.batches))),
            tolerance=0.01 + 0.002 * len(target.start),
            two_sided=True,
        )
        run = train("SVGD", [([u], 1.0)], objective, schedule, progress)
        return SVGDPosterior(target.model, frame(u.detach()), run.converged, run.history)
