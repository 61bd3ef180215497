"""Coordinates in which a posterior is roughly a standard normal, so that one step size serves every problem."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from laplacebnn.core.random import normal
from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.diag import Diagonal
from laplacebnn.curvature.structures.full import Full
from laplacebnn.curvature.structures.named import DenseCurvature, NamedPrecision
from laplacebnn.curvature.types import GGN, SampledFisher
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.optimize import as_optimizer
from laplacebnn.optimize.gauss_newton import CG
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.solvers import lbfgs

#: The most weights of a network for which a whitening may be a full matrix.
MAX_DENSE_WEIGHTS = 2000
#: The most coordinates of a density for which a whitening may be a full matrix.
MAX_DENSE_COORDINATES = 500
#: The most coordinates for which finite differences stand in for a missing gradient.
MAX_DIFFERENCED_COORDINATES = 50
#: With more outputs to a row than this, one sampled Fisher direction stands in for the Gauss-Newton matrix.
MAX_EXACT_OUTPUTS = 100
#: The first descent of a network's error takes at most this many steps, and reads at most this many rows in all.
DESCENT_STEPS = 200
DESCENT_ROWS = 2_000_000
#: The share of their own size by which the weights of a network with hidden units keep moving.
REACH_SHARE = 0.4
#: A coordinate that is a logarithm or a logit starts no wider than this precision allows.
LEAST_MAPPED_PRECISION = 0.25


class Whitening(nn.Module):
    """The affine map w = loc + scale u, from whitened coordinates u [S, P] to points w [S, P].

    It also stands for the Gaussian N(loc, scale scale'), which is the image of a standard normal u.

    Attributes
    ----------
    loc : Tensor [P]
    scale : Tensor [P] or [P, P]
        Standard deviations, or a square root of the covariance.
    reach : Tensor [P]
        How far each coordinate may have to travel during a fit, in units of its scale. It is 1 by default.
    log_det : Tensor
        ln |det scale|.
    """

    loc: Tensor
    scale: Tensor
    reach: Tensor
    log_det: Tensor

    def __init__(self, loc: Tensor, scale: Tensor, reach: Tensor | None = None) -> None:
        super().__init__()
        if reach is None:
            reach = torch.ones_like(loc)
        log_det = scale.double().log().sum() if scale.ndim == 1 else torch.linalg.slogdet(scale.double()).logabsdet
        self.register_buffer("loc", loc)
        self.register_buffer("scale", scale.to(loc))
        self.register_buffer("reach", reach.to(loc))
        self.register_buffer("log_det", log_det.to(loc))

    @classmethod
    def from_covariance(cls, loc: Tensor, covariance: Tensor) -> "Whitening":
        """Return the whitening of N(loc, covariance).

        It diagonalises the correlation matrix, which stays accurate when the variances are far apart.
        """
        std = covariance.diagonal().sqrt()
        eigenvalues, eigenvectors = torch.linalg.eigh(covariance / std / std[:, None])
        return cls(loc, std[:, None] * eigenvectors * eigenvalues.clamp(min=1e-15).sqrt())

    @property
    def dense(self) -> bool:
        """Whether `scale` is a matrix."""
        return self.scale.ndim == 2

    def forward(self, u: Tensor) -> Tensor:
        """Return the points loc + scale u."""
        if self.dense:
            return torch.addmm(self.loc, u, self.scale.T)
        return torch.addcmul(self.loc, u, self.scale)

    def inverse(self, points: Tensor) -> Tensor:
        """Return the whitened coordinates u of points [S, P]."""
        offset = points - self.loc
        return torch.linalg.solve(self.scale, offset.T).T if self.dense else offset / self.scale

    def jvp(self, u: Tensor) -> Tensor:
        """Return scale u, the step in the points for a step u [S, P]."""
        return u @ self.scale.T if self.dense else u * self.scale

    def vjp(self, gradient: Tensor) -> Tensor:
        """Turn a gradient [S, P] with respect to the points into one with respect to u."""
        return gradient @ self.scale if self.dense else gradient * self.scale

    def noise(self, count: int, paired: bool = False) -> Tensor:
        """Draw standard normal u [count, P]. With `paired`, the draws are antithetic: they come as u and -u."""
        if not paired or count == 1:
            return normal(self.loc, count, len(self.loc))
        half = self.noise((count + 1) // 2)
        return torch.cat([half, -half])[:count]

    def log_normal(self, u: Tensor) -> Tensor:
        """Return the log density [S] of N(loc, scale scale') at the points whose whitened coordinates are u."""
        return -0.5 * u.square().sum(-1) - (self.log_det + u.shape[-1] * math.log(2 * math.pi) / 2)


def find_whitening(log_joint: LogJoint, dense: bool) -> Whitening:
    """Return a rough Gaussian fit to the posterior, as a whitening.

    Parameters
    ----------
    dense : bool
        Undo correlations too, where that is affordable and safe.
    """
    if log_joint.problem is not None:
        return _from_curvature(log_joint, log_joint.problem, dense)
    return _from_elbo(log_joint, dense, log_joint.start)


def _from_curvature(log_joint: LogJoint, problem: Problem, dense: bool) -> Whitening:
    """Whiten a network by its Gauss-Newton curvature at the mode, or on the way to the mode."""
    model = log_joint.model
    if model.named_priors is not None:
        return _with_named_priors(log_joint, problem, dense)
    many_outputs = problem.example_output[0].numel() > MAX_EXACT_OUTPUTS and len(model.betas) == 1
    diagonal = CurvatureOperator(problem, SampledFisher(1) if many_outputs else GGN(), Diagonal())
    statistics = problem.statistics(model.likelihood, model.weights)
    statistics.check_not_empty()
    if not statistics.total.isfinite().all():
        raise ValueError("The log-likelihood is NaN or infinite at the start. Check the network, and the data's scale.")
    if not log_joint.nonlinear and model.dim <= MAX_DENSE_WEIGHTS:
        objective = Objective(CurvatureOperator(problem, GGN(), Full()))
        mode = CG().start(objective, lambda: None).minimize(objective.expand_ggn(model)).quadratic
        model = mode.model
        if dense:
            identity = model.prior_precision.new_ones(model.dim).diag()
            return Whitening.from_covariance(model.weights, mode.precision.solve(identity))
    else:
        model = _first_descent(model, problem, diagonal)
    std = diagonal.expand(model).precision.variances().sqrt()
    reach = _reach(model, std) if log_joint.nonlinear else None
    return Whitening(model.weights, std, reach)


def _with_named_priors(log_joint: LogJoint, problem: Problem, dense: bool) -> Whitening:
    """Whiten a model that has named priors, in the coordinates in which they have no bounds."""
    model = log_joint.model
    if log_joint.nonlinear or model.dim > MAX_DENSE_WEIGHTS:
        return _after_descent(log_joint, problem)
    objective = Objective(CurvatureOperator(problem, GGN(), Full()))
    mode = as_optimizer("auto", problem).start(objective, lambda: None).minimize(objective.expand_ggn(model)).quadratic
    named = model.named_priors
    # The mode may lie on a bound, and the bulk of the posterior then lies about one standard deviation inside.
    weights = mode.model.weights
    std = _curvature_diagonal(mode).rsqrt().nan_to_num(posinf=1.0)
    weights = named.within_bounds(weights, std[named.indices])
    expansion = named.expand(weights, named.sampling)
    expansion = expansion._replace(
        hessian=expansion.hessian + (LEAST_MAPPED_PRECISION * named.sampling.is_mapped).diag()
    )
    assert isinstance(mode.curvature, DenseCurvature)
    precision = NamedPrecision(
        mode.curvature, model, named.sampling, expansion, model.prior_precision, mode.curvature_scale
    )
    root = precision.root if dense else precision.upper.norm(dim=0).reciprocal()
    if model.is_unconstrained:  # then the points are the weights, in their own order
        root = root[torch.cat([named.others, named.indices]).argsort()]
    return Whitening(model.unconstrain(weights[None])[0][0], root)


def _curvature_diagonal(quadratic: LocalQuadratic) -> Tensor:
    identity = quadratic.model.prior_precision.new_ones(quadratic.model.dim).diag()
    return quadratic.curvature.matvec(identity, quadratic.curvature_scale).diagonal()


def _after_descent(log_joint: LogJoint, problem: Problem) -> Whitening:
    """Whiten a network with named priors by its diagonal curvature, after some L-BFGS steps towards the mode."""
    model = log_joint.model
    named = model.named_priors
    diagonal = CurvatureOperator(problem, GGN(), Diagonal())

    def std_at(point: Tensor) -> Tensor:
        quadratic = diagonal.expand(model.at_point(point))
        precision = quadratic.matvec(torch.ones_like(model.prior_precision)) + model.prior_precision
        expansion = named.expand(quadratic.model.weights, named.sampling)
        own = precision[named.indices] @ expansion.tangent.square() + expansion.hessian.diagonal().clamp(min=0)
        own = own + LEAST_MAPPED_PRECISION * named.sampling.is_mapped
        own = own.where(own > 0, 1)
        if model.is_unconstrained:
            return precision.index_copy(0, named.indices, own).rsqrt()
        return torch.cat([precision[named.others], own]).rsqrt()

    def loss_and_grad(point: Tensor) -> tuple[float, Tensor]:
        value, gradient = log_joint.value_and_grad(point[None].to(log_joint.start))
        return -float(value.nan_to_num(-math.inf, neginf=-math.inf)), -gradient[0].double()

    is_named = model.prior_precision == 0
    if not model.is_unconstrained:
        is_named = torch.arange(len(log_joint.start), device=model.device) >= len(named.others)
    variances = std_at(log_joint.start).square()
    step_sizes = variances.where(is_named, variances[~is_named].min()) if len(named.others) else variances
    steps = min(DESCENT_STEPS, DESCENT_ROWS // problem.data.rows)
    point = lbfgs(loss_and_grad, log_joint.start.double(), step_sizes.mul, steps).point.to(log_joint.start)
    std = std_at(point)
    reach = torch.ones_like(std)
    if log_joint.nonlinear:
        by_weight = _reach(model.at_point(point), torch.ones_like(model.prior_precision), least=0)
        reach[~is_named] = (by_weight[named.others] / std[~is_named]).clamp(min=1)
    return Whitening(point, std, reach)


def _first_descent(model: Model, problem: Problem, diagonal: CurvatureOperator) -> Model:
    """Return the model after a limited number of L-BFGS steps towards the mode."""
    objective = Objective(diagonal)
    steps = min(DESCENT_STEPS, DESCENT_ROWS // problem.data.rows)
    # One step size for all weights, since a unit that is idle at the start has no curvature to go by.
    step_size = diagonal.expand(model).precision.variances().min()
    result = lbfgs(partial(objective.value_and_grad, model), model.weights.double(), step_size.mul, steps)
    return model.replace(weights=result.point)


def _reach(model: Model, std: Tensor, least: float = 1) -> Tensor:
    """Return how far each weight [P] may have to travel, in units of `std`.

    Hidden units keep moving by a share of their own size, however sharp the posterior is around them.
    """
    tensors = model.function.split(model.weights)
    root_mean_square = torch.cat([tensor.square().mean().sqrt().expand(len(tensor)) for tensor in tensors])
    return (REACH_SHARE * root_mean_square / std).clamp(min=least)


def _from_elbo(log_joint: LogJoint, dense: bool, start: Tensor) -> Whitening:
    """Whiten a density by the Gaussian with the best ELBO. Unlike a mode, that exists in a funnel and on a kink."""
    size = len(start)
    n_discrete = len(log_joint.model.discrete_ranges)
    if n_discrete or (not log_joint.has_gradient and size > MAX_DIFFERENCED_COORDINATES):
        continuous = start[: size - n_discrete]
        return Whitening(continuous, torch.ones_like(continuous))
    whitening = _best_diagonal_gaussian(log_joint, start)
    max_dense = MAX_DENSE_COORDINATES if log_joint.has_gradient else MAX_DIFFERENCED_COORDINATES
    if dense and 1 < size <= max_dense:
        return _with_correlations(log_joint, whitening)
    return whitening


def nearest_bulk(log_joint: LogJoint, start: Tensor) -> Tensor:
    """Return a point in the bulk of a density that a rough search from `start` reaches."""
    return _best_diagonal_gaussian(log_joint, start, pairs=4, tolerance=0.01).loc


def _best_diagonal_gaussian(log_joint: LogJoint, start: Tensor, pairs: int = 32, tolerance: float = 1e-8) -> Whitening:
    """Maximise the ELBO on a few fixed draws, by rounds of L-BFGS over the mean and the log standard deviations."""
    negative_elbo = partial(_negative_elbo, log_joint, _balanced_noise(start, pairs))
    parameters = _finite_start(negative_elbo, start)
    loss, gradient = negative_elbo(parameters)
    mean, log_std = parameters.chunk(2)
    total_steps = 0
    for steps in (10, 10, 20, 40, 80, 160, 320):
        # The inverse Fisher information of the Gaussian, shrunk where the gradient is steep.
        preconditioner = torch.cat([(2 * log_std).exp(), torch.full_like(start, 0.5)])
        shrinkage = float((gradient * preconditioner.sqrt()).abs().max().clamp(min=1))
        preconditioner /= shrinkage
        previous_loss = loss

        def converged(gradient: Tensor, preconditioned: Tensor, shrinkage: float = shrinkage) -> bool:
            return shrinkage * float(gradient @ preconditioned) < tolerance

        parameters, loss, gradient = lbfgs(negative_elbo, parameters, preconditioner.mul, steps, converged)
        mean, log_std = parameters.chunk(2)
        total_steps += steps
        if log_std.max() > 40 or mean.abs().max() > 1e20:
            raise RuntimeError(
                f"The search for the density's scale diverged by step {total_steps}, so it seems not to be "
                "normalisable. Check the sign of log_prob, give every coordinate a proper prior, and pass support= "
                "for bounded ones."
            )
        if previous_loss - loss < 1e-4 and total_steps > 40:
            break
    return Whitening(mean, log_std.exp())


def _negative_elbo(log_joint: LogJoint, noise: Tensor, parameters: Tensor) -> tuple[float, Tensor]:
    """Return minus the ELBO, up to a constant, and its gradient. `parameters` [2P] is the mean, then ln std."""
    mean, log_std = parameters.chunk(2)
    std = log_std.exp()
    offsets = noise * std
    value, gradient = _value_and_any_grad(log_joint, mean + offsets, std)
    loss = -float(value.mean() + log_std.sum())
    loss_gradient = -torch.cat([gradient.mean(0), (gradient * offsets).mean(0) + 1])
    if not (math.isfinite(loss) and loss_gradient.isfinite().all()):
        return math.inf, loss_gradient
    return loss, loss_gradient


def _finite_start(negative_elbo: Callable[[Tensor], tuple[float, Tensor]], mean: Tensor) -> Tensor:
    """Return the parameters of a Gaussian at `mean` that is narrow enough to have a finite ELBO."""
    for attempt in range(12):
        parameters = torch.cat([mean, torch.full_like(mean, -2.0 * attempt)])
        loss, _ = negative_elbo(parameters)
        if loss < math.inf:
            return parameters
    raise ValueError("log_prob or its gradient is NaN or infinite right beside the start. Pass init= or support=.")


def _with_correlations(log_joint: LogJoint, diagonal: Whitening) -> Whitening:
    """Add correlations to a diagonal whitening, from the mean Hessian, with the damping that gives the best ELBO."""
    noise = _balanced_noise(diagonal.loc, pairs=max(64, 2 * len(diagonal.loc)))
    _, gradient = _value_and_any_grad(log_joint, diagonal(noise), diagonal.scale)
    # Stein's identity: for standard normal u, the mean Hessian of f is E[grad f(u) u'].
    hessian = -diagonal.vjp(gradient).T @ noise / len(noise)
    if not hessian.isfinite().all():
        return diagonal
    eigenvalues, eigenvectors = torch.linalg.eigh((hessian + hessian.T) / 2)
    candidates = [diagonal]
    for damping in (0, 1e-4, 1e-3, 0.01, 0.1, 1):
        if eigenvalues[0] + damping > 0:
            scale = diagonal.scale[:, None] * eigenvectors * (eigenvalues + damping).rsqrt()
            candidates.append(Whitening(diagonal.loc, scale))

    def elbo(candidate: Whitening) -> float:
        return float((log_joint.log_prob(candidate(noise)).mean() + candidate.log_det).nan_to_num(-math.inf))

    return max(candidates, key=elbo)


def _balanced_noise(like: Tensor, pairs: int) -> Tensor:
    """Draw antithetic noise [2 pairs, P] with exactly unit variance, and with no correlation if pairs >= P."""
    noise = normal(like, pairs, len(like))
    noise = torch.linalg.qr(noise).Q if pairs >= len(like) else noise / noise.norm(dim=0)
    return torch.cat([noise, -noise]) * math.sqrt(pairs)


def _value_and_any_grad(log_joint: LogJoint, points: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """Return ln p [S] and its gradient [S, P]: autograd's, or else central differences in proportion to `std`."""
    if log_joint.has_gradient:
        return log_joint.value_and_grad(points)
    steps = (1e-3 * std).diag()
    ahead = log_joint.log_prob((points[:, None] + steps).flatten(0, 1))
    behind = log_joint.log_prob((points[:, None] - steps).flatten(0, 1))
    return log_joint.log_prob(points), (ahead - behind).view(points.shape) / (2e-3 * std)
