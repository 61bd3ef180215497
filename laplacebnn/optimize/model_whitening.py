"""A rough Gaussian fit to the posterior of a `Model`, from its curvature at the mode or on the way there."""

import math

import torch
from torch import Tensor

from laplacebnn.curvature.operator import CurvatureOperator
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.auto import diagonal_operator
from laplacebnn.curvature.structures.full import Full
from laplacebnn.curvature.structures.named import DenseCurvature, NamedPrecision
from laplacebnn.curvature.types import GGN
from laplacebnn.model.log_joint import LogJoint
from laplacebnn.model.problem import Problem
from laplacebnn.optimize import as_optimizer
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.solvers import lbfgs
from laplacebnn.optimize.whitening import Whitening
from laplacebnn.priors.product import ProductPrior

#: The most weights for which a whitening may be a full matrix.
MAX_DENSE_WEIGHTS = 2000
#: The first descent of a network's error takes at most this many steps.
DESCENT_STEPS = 200


def whiten_model(log_joint: LogJoint, problem: Problem, dense: bool) -> Whitening:
    """Whiten by the Gauss-Newton curvature. `dense` asks for correlations, which only a true mode gives."""
    model = log_joint.model
    statistics = problem.statistics(model.likelihood, model.weights)
    statistics.check_not_empty()
    if not statistics.total.isfinite().all():
        raise ValueError("The log-likelihood is NaN or infinite at the start. Check the network, and the data's scale.")
    if log_joint.nonlinear or model.dim > MAX_DENSE_WEIGHTS:
        return _after_descent(log_joint, problem)

    objective = Objective(CurvatureOperator(problem, GGN(), Full()))
    mode = as_optimizer("auto", problem).start(objective, lambda: None).minimize(objective.expand_ggn(model)).quadratic
    identity = model.prior_precision.new_ones(model.dim).diag()
    if isinstance(model.weight_prior, ProductPrior):
        diagonal = mode.curvature.matvec(identity, mode.curvature_scale).diagonal()
        return _without_bounds(mode, model.weight_prior, diagonal, dense)
    if dense:
        return Whitening.from_covariance(mode.model.weights, mode.precision.solve(identity))
    variances = diagonal_operator(problem, samples=1).expand(mode.model).precision.variances()
    return Whitening(mode.model.weights, variances.sqrt())


def _without_bounds(mode: LocalQuadratic, prior: ProductPrior, diagonal: Tensor, dense: bool) -> Whitening:
    """Whiten in the coordinates in which named parameters have no bounds. `diagonal` is that of beta H."""
    # The mode may lie on a bound, and the bulk of the posterior then lies about one standard deviation inside.
    weights = prior.within_bounds(mode.model.weights, diagonal.rsqrt().nan_to_num(posinf=1.0)[prior.indices])
    expansion = prior.expand_for_sampling(weights)
    assert isinstance(mode.curvature, DenseCurvature)
    precision = NamedPrecision(
        mode.curvature, mode.model, prior.sampling, expansion, prior.precision, mode.curvature_scale
    )
    root = precision.root if dense else precision.upper.norm(dim=0).reciprocal()
    if prior.is_unconstrained:  # then the points are the weights, in their own order
        root = root[torch.cat([prior.others, prior.indices]).argsort()]
    return Whitening(prior.unconstrain(weights[None])[0][0], root)


def _after_descent(log_joint: LogJoint, problem: Problem) -> Whitening:
    """Whiten by the diagonal curvature, after some L-BFGS steps towards the mode."""
    model = log_joint.model
    operator = diagonal_operator(problem, samples=1)

    def variances_at(point: Tensor) -> Tensor:
        quadratic = operator.expand(model.at_point(point))
        diagonal = quadratic.matvec(torch.ones_like(model.prior_precision))
        return model.weight_prior.point_precisions(quadratic.model.weights, diagonal).reciprocal()

    def loss_and_grad(point: Tensor) -> tuple[float, Tensor]:
        value, gradient = log_joint.value_and_grad(point[None].to(log_joint.start))
        return -float(value.nan_to_num(-math.inf, neginf=-math.inf)), -gradient[0].double()

    # One step size for all the Gaussian weights, since a unit that is idle at the start has no curvature to go by.
    step_sizes = variances_at(log_joint.start)
    in_group = (model.prior_precision > 0)[model.point_order]
    step_sizes = step_sizes.where(~in_group, step_sizes.where(in_group, math.inf).min())
    steps = min(DESCENT_STEPS, 2_000_000 // problem.data.rows)  # the most rows to read in all
    point = lbfgs(loss_and_grad, log_joint.start.double(), step_sizes.mul, steps).point.to(log_joint.start)
    return Whitening(point, variances_at(point).sqrt())
