"""A rough Gaussian fit to the posterior of a `Model`, from its curvature at the mode or on the way there."""

import math
from functools import partial

import torch
from torch import Tensor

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
from laplacebnn.optimize.whitening import Whitening

#: The most weights of a network for which a whitening may be a full matrix.
MAX_DENSE_WEIGHTS = 2000
#: With more outputs to a row than this, one sampled Fisher direction stands in for the Gauss-Newton matrix.
MAX_EXACT_OUTPUTS = 100
#: The first descent of a network's error takes at most this many steps, and reads at most this many rows in all.
DESCENT_STEPS = 200
DESCENT_ROWS = 2_000_000
#: A coordinate that is a logarithm or a logit starts no wider than this precision allows.
LEAST_MAPPED_PRECISION = 0.25


def whiten_model(log_joint: LogJoint, problem: Problem, dense: bool) -> Whitening:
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
    return Whitening(model.weights, std)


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
    return Whitening(point, std)


def _first_descent(model: Model, problem: Problem, diagonal: CurvatureOperator) -> Model:
    """Return the model after a limited number of L-BFGS steps towards the mode."""
    objective = Objective(diagonal)
    steps = min(DESCENT_STEPS, DESCENT_ROWS // problem.data.rows)
    # One step size for all weights, since a unit that is idle at the start has no curvature to go by.
    step_size = diagonal.expand(model).precision.variances().min()
    result = lbfgs(partial(objective.value_and_grad, model), model.weights.double(), step_size.mul, steps)
    return model.replace(weights=result.point)
