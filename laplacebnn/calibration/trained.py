"""A trained network's outputs on its training rows, had each been left out of the training.

`Linearised.held_out` takes a Newton step, which is right at a mode. Training stops short of one, so that step is far
too long. The steps here have its direction, and lengths that were measured against new rows.
"""

from typing import Any

import torch
from torch import Tensor

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch
from laplacebnn.data.targets import Targets, join
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.likelihoods.noise import as_noise, target_transform

#: The length of the step in a classifier's logits, once its gradients have the size that they would have at a mode.
CLASS_STEP = 0.33
#: No row's 1 - leverage counts as less than this share of the mean over the rows.
LEAST_FREEDOM = 0.5
#: The least factor on the squared residuals of a network that is far from its mode.
LEAST_PROGRESS = 0.4


def mean_leverage(reference: LocalQuadratic) -> float:
    """Return gamma / N, the well-determined weights for each target."""
    return float(reference.all_gammas.sum() / reference.statistics.count.sum())


def outputs_left_out(reference: LocalQuadratic, batches: list[Batch], parts: list[Any]) -> Tensor:
    """Return the outputs [n, C] had each row been left out, given the `reference`'s predictions with their targets."""
    outputs = torch.cat([mixture.means[0] for mixture, _ in parts]).double()
    covariances = torch.cat([mixture.covariances[0] for mixture, _ in parts]).double()
    y = join([y for _, y in parts]).at_most_once().cast(torch.float64)
    model = reference.model
    if model.likelihood.is_classification:
        return outputs - _step_in_logits(reference, outputs, covariances, y)
    leverages = covariances.diagonal(dim1=-2, dim2=-1).flatten(1) * model.betas * y.entry_weights
    values = target_transform(model.likelihood).inv(y.values)
    return values - (values - outputs) * _growth_of_squares(reference, batches, leverages).sqrt()


def _step_in_logits(reference: LocalQuadratic, outputs: Tensor, covariances: Tensor, y: Targets) -> Tensor:
    """Return a multiple of S g, for each row's covariance S and the gradient g of its log-likelihood."""
    gradients = terms_of(reference.model.likelihood, y).score(outputs)
    steps = (covariances @ gradients.reshape(*covariances.shape[:-1], 1)).view(outputs.shape)
    # At a mode the mean of g'Sg is the leverage. Long training shrinks the gradients far below that.
    found = float((gradients * steps).sum() / y.entry_weights.sum())
    return steps * (CLASS_STEP * (mean_leverage(reference) / found) ** 0.5 if found > 0 else 0.0)


def _growth_of_squares(reference: LocalQuadratic, batches: list[Batch], leverages: Tensor) -> Tensor:
    """Return the factor on each squared residual, given its leverage h. A Newton step would give 1 / (1 - h)^2."""
    mean = min(mean_leverage(reference), 1 - 1e-4)
    if not reference.curvature.is_full:
        # Kronecker factors can give a leverage above 1, so 1 / (1 - h) is taken to first order. The evidence holds
        # their mean leverage near 1 however closely the rows are fitted, which the power makes up for.
        return (1 + leverages) ** (1 + 2 * mean**2)
    progress = max(LEAST_PROGRESS, _progress(reference, batches, mean))
    return progress / (1 - leverages).clamp(min=LEAST_FREEDOM * (1 - mean))


def _progress(reference: LocalQuadratic, batches: list[Batch], leverage: float) -> float:
    """Return how near training has come to the mode: about 1 / (1 - leverage) there, and 1 for random residuals.

    It is (1 - q) / (1 - leverage). q = g'A^-1 g / (beta r'r) is the share of the residuals' error that lies along the
    well-determined directions, where g is its gradient by the weights. A mere sample of the rows cannot give g.
    """
    model = reference.model
    squares = model.betas @ as_noise(model.likelihood).sum_of_squares(reference.statistics)
    targets = sum(float(y.entry_weights.sum()) for _, y in batches)
    if targets < 0.999 * float(reference.statistics.count.sum()) or not squares > 0:
        return 1.0
    gradient = torch.zeros_like(model.prior_precision)
    for x, y in batches:
        found = model.function.linearise(model.weights, x)
        gradient += found.vjp(terms_of(model.likelihood, y).score(found.output.detach()))
    share = float(gradient @ reference.precision.solve(gradient[None])[0] / squares)
    return (1 - share) / (1 - leverage)
