"""Sums over rows under a Laplace posterior, by the delta method."""

import copy
import math
from dataclasses import replace

from torch.distributions.transforms import identity_transform

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.evidence.uncertainty import Uncertainty
from laplacebnn.laplace.fit_info import FitInfo
from laplacebnn.likelihoods.noise import NoiseLikelihood, target_transform
from laplacebnn.model.problem import is_linear
from laplacebnn.prediction.linearised import Linearised
from laplacebnn.prediction.route import read_inputs
from laplacebnn.prediction.sums import Gaussians, Question, Sum


def laplace_sums(
    question: Question, quadratic: LocalQuadratic, info: FitInfo, uncertainty: Uncertainty | None
) -> Gaussians:
    """Return the sums, which allow for the `uncertainty` of the likelihood's parameters.

    The effects of a curve or a linear model are those at the mode, as its parameters are. All else is the predictive's.
    """
    model = quadratic.model
    calibration = info.calibration
    dof = math.inf
    if model.defaults.student_tails:  # they stand for an unknown beta, which all rows share
        calibration = replace(calibration, dof=math.inf)
        dof = info.dof
    linearised = Linearised(quadratic, calibration)
    is_additive = (
        isinstance(model.likelihood, NoiseLikelihood) and target_transform(model.likelihood) is identity_transform
    )
    shares, likelihoods, shifts = [1.0], [model.likelihood], None
    if uncertainty is not None and not (is_additive and uncertainty.slopes is None):
        unmoved = uncertainty.root.new_zeros(len(uncertainty.root), model.dim)
        uncertainty = replace(uncertainty, slopes=unmoved) if uncertainty.slopes is None else uncertainty
        shares, likelihoods, shifts = uncertainty.nodes(model.likelihood)
    sums = [Sum(question) for _ in shares]
    at_mode = None
    for term in question.terms():
        inputs, route = read_inputs(quadratic, term.x, False)
        if at_mode is None:
            has_hidden_units = model.defaults.may_have_hidden_units and not is_linear(model, inputs.example_inputs)
            at_mode = not (question.of_targets or has_hidden_units) and calibration.temperature == 1
        with_variances = not (at_mode or is_additive)
        for part in term.in_batches(inputs.batches(route.row_numel if with_variances else 2 * inputs.row_numel)):
            mixture, pull = linearised.tangent(part.x, route, with_variances)
            moves = [0] if shifts is None else linearised.products(part.x).jvp(shifts).view(-1, *mixture.means.shape)
            for own, likelihood, move in zip(sums, likelihoods, moves):
                moved = copy.copy(mixture)
                moved.means = mixture.means + move
                own.add(moved.under(likelihood), part, pull)
    nodes = [own.result(linearised.solve, dof) for own in sums]
    merged = Gaussians.mixed(nodes, shares).merged()
    return merged._replace(means=nodes[0].means) if at_mode else merged
