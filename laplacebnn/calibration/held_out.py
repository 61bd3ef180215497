"""Calibrating a Laplace posterior on its training rows, each predicted as if it had been left out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from laplacebnn.calibration.fitting import HeldOut, can_calibrate, fit_calibration
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.runtime import progress_bar
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.hessian_sqrt import hessian_blocks
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.likelihoods.general.reading import check_shapes
from laplacebnn.likelihoods.general.terms import Terms, terms_of
from laplacebnn.model.distributed import read_problem
from laplacebnn.prediction.linearised import covariance_numel, linearised_mixture

#: The linearised classifier is underconfident on its training rows, and separable rows would push on for ever.
TRAINING_TEMPERATURES = (1.0, 3.0)
#: Added in turn to I - S L. Copies of a row can be interpolated, and rounding then takes their leverage above 1.
JITTERS = (1e-9, 1e-6, 1e-4, 1e-2, 0.5)


def calibrate_by_leave_one_out(members: Sequence[LocalQuadratic], data: Any, progress: bool) -> Calibration:
    """Return the best calibration of the equal mixture of these posteriors, which were all fitted on `data`."""
    model = members[0].model
    if not can_calibrate(model.likelihood):
        raise ValueError(
            f"leave_one_out calibrates Gaussian, Bernoulli and Categorical, not {model.likelihood!r}. Use validation=."
        )
    problem = read_problem(model, data)
    n_outputs = problem.example_output[0].numel()
    row_numel = problem.row_numel + covariance_numel(members[0], problem.example_batch.x, n_outputs)
    batches = problem.data.batches(batch_rows(row_numel, model.device))
    held_out = []
    for batch in progress_bar("Calibrating", progress, batches, unit=" batches"):
        mixture = OutputMixture.of_members([leave_one_out_mixture(member, batch) for member in members])
        held_out.append(HeldOut(mixture, batch.y))
    held_out = problem.data.all_gather(held_out)
    return fit_calibration(held_out, TRAINING_TEMPERATURES)[0]


def leave_one_out_mixture(quadratic: LocalQuadratic, batch: Batch, all_copies: bool = False) -> OutputMixture:
    """Return what the linearised network would predict for each of these training rows, had it not seen that row.

    With S = J A^-1 J' and L the Hessian of the row's error in its outputs, the covariance becomes (I - S L)^-1 S.
    The output moves by that covariance times the gradient of the row's error. Of a row with a weight above 1, one copy
    is left out, or `all_copies`.
    """
    mixture = linearised_mixture(quadratic, batch.x)
    assert mixture.covariances is not None
    likelihood = mixture.likelihood
    output = mixture.means[0].double()
    covariance = mixture.covariances[0].double()
    check_shapes(likelihood, output, batch.y.values)
    terms = terms_of(likelihood, (batch.y if all_copies else batch.y.at_most_once()).cast(torch.float64))
    # Any other A does not hold L in full, so taking L out could leave a negative precision.
    if quadratic.curvature.is_full and quadratic.curvature_type.is_ggn:
        covariance = _without_own_row(quadratic, output, covariance, terms, JITTERS if all_copies else JITTERS[:1])
    shift = covariance @ -terms.score(output).reshape(*covariance.shape[:-1], 1)
    mixture.means = (output + shift.view(output.shape))[None]
    mixture.covariances = covariance[None]
    return mixture


def _without_own_row(
    quadratic: LocalQuadratic, output: Tensor, covariance: Tensor, terms: Terms, jitters: Sequence[float]
) -> Tensor:
    """Return (I - S L)^-1 S, for the blocks S [n, G, g, g] of `covariance`."""
    eye = torch.eye(covariance.shape[-1], device=output.device).to(output)
    betas = quadratic.curvature_scale.expand(output.shape).reshape(covariance.shape[:-1])
    hessian = hessian_blocks(terms.hessian_sqrt(output), covariance) * betas[..., None]
    variances = covariance.diagonal(dim1=-2, dim2=-1)
    widened = covariance
    possible = torch.zeros_like(variances[..., 0], dtype=torch.bool)
    for jitter in jitters:
        trial = torch.linalg.solve_ex((1 + jitter) * eye - covariance @ hessian, covariance).result
        widened = widened.where(possible[..., None, None], trial)
        # Leaving out a row that was in the fit can only raise its variances.
        possible = (widened.diagonal(dim1=-2, dim2=-1) >= 0.99 * variances - 1e-12).all(-1)
        if possible.all():
            break
    if (~possible).sum() > max(1, possible.numel() // 20):
        raise ValueError("leave_one_out needs the rows that the posterior was fitted on. Use validation= instead.")
    return ((widened + widened.mT) / 2).where(possible[..., None, None], covariance)
