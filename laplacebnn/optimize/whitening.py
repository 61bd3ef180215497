"""Coordinates in which a target is roughly a standard normal, so that one step size serves every problem."""

import math

import torch
from torch import Tensor, nn

from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.types import SampledFisher, Source
from laplacebnn.model.log_joint import LogJoint, NetworkLogJoint
from laplacebnn.optimize.adam import CG
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.solvers import lbfgs

#: Up to this size a frame may be a full matrix.
LARGEST_DENSE = 2000
#: The first descent of a network's error takes at most this many steps, and reads at most this many rows in all.
DESCENT_STEPS, DESCENT_ROWS = 200, 2_000_000


class Whitening(nn.Module):
    """The affine map u -> centre + root u, where `root` is a vector of scales or a matrix.

    `reach` is how far each coordinate may have to travel, in units of its scale.
    """

    centre: Tensor
    root: Tensor
    reach: Tensor
    log_det: Tensor

    def __init__(self, centre: Tensor, root: Tensor, reach: Tensor | None = None) -> None:
        super().__init__()
        log_det = root.double().log().sum() if root.ndim == 1 else torch.linalg.slogdet(root.double()).logabsdet
        reach = torch.ones_like(centre) if reach is None else reach
        for name, value in (("centre", centre), ("root", root), ("reach", reach), ("log_det", log_det)):
            self.register_buffer(name, value.to(centre))

    @classmethod
    def of_covariance(cls, centre: Tensor, covariance: Tensor) -> "Whitening":
        """Along the principal axes of the correlation, which scales far apart cannot blur."""
        scale = covariance.diagonal().sqrt()
        values, vectors = torch.linalg.eigh(covariance / scale / scale[:, None])
        return cls(centre, scale[:, None] * vectors * values.clamp(min=1e-15).sqrt())

    @property
    def dense(self) -> bool:
        return self.root.ndim == 2

    def stretch(self, u: Tensor) -> Tensor:
        return u @ self.root.T if self.dense else u * self.root

    def forward(self, u: Tensor) -> Tensor:
        return torch.addmm(self.centre, u, self.root.T) if self.dense else torch.addcmul(self.centre, u, self.root)

    def inverse(self, points: Tensor) -> Tensor:
        offset = points - self.centre
        return torch.linalg.solve(self.root, offset.T).T if self.dense else offset / self.root

    def vjp(self, gradient: Tensor) -> Tensor:
        """A gradient by the points, as one by u."""
        return gradient @ self.root if self.dense else gradient * self.root

    def noise(self, count: int, paired: bool = False) -> Tensor:
        """Standard normal u. Opposite pairs cancel the odd part of whatever is averaged over them."""
        noise = self.centre.new_empty((count + 1) // 2 if paired else count, len(self.centre)).normal_()
        return torch.cat([noise, -noise])[:count] if paired else noise

    def log_normal(self, noise: Tensor) -> Tensor:
        """The log density of the point to which this frame takes a standard normal draw."""
        return -0.5 * noise.square().sum(-1) - (self.log_det + noise.shape[-1] * math.log(2 * math.pi) / 2)


def find_whitening(target: LogJoint, dense: bool, start: Tensor | None = None) -> Whitening:
    """With `dense`, the frame undoes correlations too, where that is affordable and safe."""
    if isinstance(target, NetworkLogJoint):
        return _network_frame(target, dense)
    return _density_frame(target, dense, target.start if start is None else start)


def _network_frame(target: NetworkLogJoint, dense: bool) -> Whitening:
    """At the mode, or on the way to it, with the scales of the Gauss-Newton curvature there."""
    problem, model = target.problem, target.model
    many_outputs = problem.example_output[0].numel() > 100 and len(model.betas) == 1
    meter = CurvatureOperator(problem, SampledFisher(1) if many_outputs else Source(), "diag")
    if not problem.misfit(model.likelihood, model.weights).total.isfinite().all():
        raise ValueError("The log-likelihood is NaN or infinite at the start. Check the network, and the data's scale.")
    if not target.hidden and model.function.size <= LARGEST_DENSE:
        objective = Objective(CurvatureOperator(problem, Source(), "full"))
        mode = CG().start(objective, lambda: None).finish(objective.guide(model)).expansion
        model = mode.model
        if dense:
            return Whitening.of_covariance(
                model.weights, mode.factor.solve(model.prior_precision.new_ones(len(target.start)).diag())
            )
    else:
        objective, steps = Objective(meter), min(DESCENT_STEPS, DESCENT_ROWS // problem.data.rows)
        # One scale for all weights, since a unit that is idle at the start has no curvature to go by.
        scale = meter(model).factor.variances().min()
        found = lbfgs(lambda w: objective.slope(model, w), model.weights.double(), scale.mul, steps, lambda *_: False)
        model = model.replace(weights=found.point)
    weights, scales = model.weights, meter(model).factor.variances().sqrt()
    if not target.hidden:
        return Whitening(weights, scales)
    # Hidden units keep moving by a share of their own size, however sharp the posterior is around them.
    sizes = torch.cat([part.square().mean().sqrt().expand(len(part)) for part in model.function.split(weights)])
    return Whitening(weights, scales, (0.4 * sizes / scales).clamp(min=1))


def _balanced_noise(like: Tensor, pairs: int) -> Tensor:
    """Opposite pairs with unit variance, and with no correlation if there are enough of them."""
    noise = like.new_empty(pairs, len(like)).normal_()
    noise = torch.linalg.qr(noise).Q if pairs >= len(like) else noise / noise.norm(dim=0)
    return torch.cat([noise, -noise]) * math.sqrt(pairs)


def _any_slope(target: LogJoint, points: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    if target.smooth:
        return target.slope(points)
    steps = (1e-3 * scales).diag()
    ahead, behind = (target.log_prob((points[:, None] + sign * steps).flatten(0, 1)) for sign in (1, -1))
    return target.log_prob(points), (ahead - behind).view(points.shape) / (2e-3 * scales)


def _density_frame(target: LogJoint, dense: bool, start: Tensor) -> Whitening:
    """The best diagonal Gaussian on a few fixed draws. Unlike a mode, that exists in a funnel and on a kink."""
    size, space = len(start), target.model.space
    if space.ranges or not (target.smooth or size <= 50):
        return Whitening(start[: space.continuous], start.new_ones(space.continuous))
    noise = _balanced_noise(start, 32)

    def slope(state: Tensor) -> tuple[float, Tensor]:
        mean, log_scale = state.chunk(2)
        spread = noise * log_scale.exp()
        value, gradient = _any_slope(target, mean + spread, log_scale.exp())
        error = -float(value.mean() + log_scale.sum())
        both = -torch.cat([gradient.mean(0), (gradient * spread).mean(0) + 1])
        return error if math.isfinite(error) and both.isfinite().all() else math.inf, both

    trials = (torch.cat([start, torch.full_like(start, -2.0 * shrink)]) for shrink in range(12))
    state = next((trial for trial in trials if slope(trial)[0] < math.inf), None)
    if state is None:
        raise ValueError("log_prob or its gradient is NaN or infinite right beside the start. Pass init= or support=.")
    (error, gradient), taken = slope(state), 0
    for steps in (10, 10, 20, 40, 80, 160, 320):
        metric = torch.cat([(2 * state[size:]).exp(), torch.full_like(start, 0.5)])
        metric /= (gradient * metric.sqrt()).abs().max().clamp(min=1)
        state, now, gradient = lbfgs(slope, state, metric.mul, steps, lambda *_: False)
        taken += steps
        if state[size:].max() > 40 or state[:size].abs().max() > 1e20:
            raise RuntimeError(
                f"The search for the density's scale diverged by step {taken}, so it seems not to be normalisable. "
                "Check the sign of log_prob, give every coordinate a proper prior, and pass support= for bounded ones."
            )
        if error - now < 1e-4 and taken > 40:
            break
        error = now
    frame = Whitening(state[:size], state[size:].exp())
    return _with_correlations(target, frame) if dense and 1 < size <= (500 if target.smooth else 50) else frame


def _with_correlations(target: LogJoint, frame: Whitening) -> Whitening:
    """From the mean Hessian, by Stein's identity, damped as far as raises the ELBO."""
    noise = _balanced_noise(frame.centre, max(64, 2 * len(frame.centre)))
    bend = -frame.vjp(_any_slope(target, frame(noise), frame.root)[1]).T @ noise / len(noise)
    if not bend.isfinite().all():
        return frame
    values, vectors = torch.linalg.eigh((bend + bend.T) / 2)
    dampings = (0, 1e-4, 1e-3, 0.01, 0.1, 1)
    roots = (frame.root[:, None] * vectors * (values + d).rsqrt() for d in dampings if values[0] + d > 0)

    def bound(trial: Whitening) -> float:
        return float((target.log_prob(trial(noise)).mean() + trial.log_det).nan_to_num(-math.inf))

    return max([frame, *(Whitening(frame.centre, root) for root in roots)], key=bound)
