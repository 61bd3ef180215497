"""Leaving out each of a posterior's independent rows by one Newton step, and how much that would move the fit."""

from typing import Any

import torch
from torch import Tensor

from laplacebnn.calibration.leave_one_out import LeaveOneOut
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.targets import Targets, join
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.hessian_sqrt import hessian_blocks
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.model.adapting import without_copies
from laplacebnn.model.distributed import read_in_user_units
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.left_out import LeftOut, check_own_rows
from laplacebnn.prediction.predictive import Chunk, Predictive


def rows_left_out(quadratic: LocalQuadratic, calibration: Calibration, data: Any, searched: bool) -> LeftOut:
    """Return the result for the fit's own `data`. `searched` is as in `LeaveOneOut`."""
    problem = read_in_user_units(quadratic.model, data)
    if problem.links:
        raise ValueError(f"data is not the fit's own: it has a {problem.links[0]}, and the fit had none. Fit with it.")
    problem = problem.with_data(problem.data.cached(ordered=False))
    problem.data.require_second_pass("leaving rows out")
    _check_own(quadratic, problem)
    leaving = LeaveOneOut(quadratic, problem, searched)
    batches, fitted = leaving.predicted(problem.data.batches(problem.data.rows))
    chunks = []
    influence = []
    for batch, (before, y), (after, _) in zip(batches, fitted, leaving.left_out(batches, fitted)):
        influence.append(_influence(quadratic, before, after, y))
        after.calibration = calibration.of_targets
        is_corrected = calibration.corrects_rows
        chunks.append(Chunk.of(after.corrected(calibration.at(batch.x, before.means[0])) if is_corrected else after))
    y = join([batch.y for batch in batches])
    predictive = Predictive(quadratic.model.likelihood, chunks, problem.example_output[:1], False, y.conditions)
    return LeftOut(predictive, y, torch.cat(influence).cpu(), torch.arange(len(y), device="cpu"))


def _check_own(quadratic: LocalQuadratic, problem: Problem) -> None:
    model = quadratic.model
    found = (without_copies(problem) if model.copies else problem).statistics(model.likelihood, model.weights)
    counts = float(found.count.sum()), float(quadratic.statistics.count.sum())
    errors = float(model.likelihood.error(found)), float(model.likelihood.error(quadratic.statistics))
    check_own_rows(counts, errors, max(1e-6, torch.finfo(model.dtype).eps ** 0.6))


def _influence(quadratic: LocalQuadratic, before: OutputMixture, after: OutputMixture, y: Targets) -> Tensor:
    """Return the leverage tr(S L), the residual and Cook's distance [n, 3], in the terms of `Linearised.held_out`.

    The squared residual is g'(L^-1 + S*) g. Cook's distance is d'A d / gamma, for the step d of the weights.
    """
    assert before.covariances is not None and after.covariances is not None
    output, covariance, widened = (own[0].double() for own in (before.means, before.covariances, after.covariances))
    terms = terms_of(before.likelihood, y.at_most_once().cast(torch.float64))
    betas = before.likelihood.betas(output.device).expand(output.shape).reshape(covariance.shape[:-1])
    hessian = hessian_blocks(terms.hessian_sqrt(output), covariance) * betas[..., None]
    score = terms.score(output).reshape(*covariance.shape[:-1], 1)

    def by_row(values: Tensor) -> Tensor:
        return values.flatten(1).sum(1)

    # The softmax's Hessian is singular, along a direction in which the score has nothing.
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)
    ridge = (1e-13 * diagonal.amax(-1, keepdim=True) + 1e-300).expand_as(diagonal).diag_embed()
    residual = by_row(score * (torch.linalg.solve(hessian + ridge, score) + widened @ score)).clamp(min=0).sqrt()
    if score[0].numel() == 1:
        residual = residual * score.flatten().sign()
    force = score + hessian @ widened @ score
    cook = by_row(force * (covariance @ force)) / quadratic.all_gammas.sum()
    return torch.stack([by_row(covariance * hessian), residual, cook], 1)
