"""The few training rows that a posterior keeps, by which an update sees whether it has forgotten the others."""

import torch
from torch import Tensor

from laplacebnn.calibration.held_out import predict_rows
from laplacebnn.core.errors import TooLargeError
from laplacebnn.core.random import permutation
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.data.batch import Batch, concatenate, row_shapes
from laplacebnn.data.inputs import byte_size
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.prediction.linearised import Linearised

#: The most rows, and the most bytes of them, that a posterior keeps for replay.
REPLAY_ROWS = 1024
REPLAY_BYTES = 2**16
#: More rows cannot widen an error bar, so an update that multiplies the earlier rows' by this much has failed.
LARGEST_WIDENING = 1.5


def sample_replay_rows(problem: Problem, earlier: Batch | None = None, earlier_share: float = 0.0) -> Batch | None:
    """Return a small random sample of all rows so far, of which `earlier_share` came before this problem's.

    A linear model's quadratic expansion holds far from the mode. It keeps rows only while it can keep them all, since a
    few may have misled the evidence, and a refit on them all costs little.
    """
    example = problem.example_batch
    count = min(REPLAY_ROWS, REPLAY_BYTES * len(example.y) // byte_size(*example.tensors))
    if problem.linear and not _can_keep_all(problem, count, earlier, earlier_share):
        return None
    new = None if count < 8 else problem.data.sample_rows(count)
    if new is None:
        return earlier
    if earlier is None:
        return new.take(torch.arange(len(new.y), device=new.y.device))  # a copy, where a view would keep all the rows
    if row_shapes(earlier) != row_shapes(new):
        return earlier
    kept = min(len(earlier.y), max(round(count * earlier_share), count - len(new.y)))
    chosen = permutation(len(earlier.y), new.y.device)[:kept]
    return concatenate([earlier.take(chosen), new.take(slice(count - kept))])


def _can_keep_all(problem: Problem, count: int, earlier: Batch | None, earlier_share: float) -> bool:
    if problem.before_features or problem.data.one_shot or (earlier is None and earlier_share > 0):
        return False
    return problem.data.has_full_batch and problem.data.rows + (0 if earlier is None else len(earlier.y)) <= count


def has_forgotten(previous: LocalQuadratic, model: Model, replay_rows: Batch) -> bool:
    """Return whether these few rows' error rose by more than twice what the expansion predicts for all earlier rows."""

    def error_at(weights: Tensor) -> Tensor:
        return -terms_of(model.likelihood, replay_rows.y).log_prob(model.function(weights, replay_rows.x)).sum()

    rise = error_at(model.weights) - error_at(previous.model.weights)
    step = (model.weights - previous.model.weights).double()
    curvature = previous.curvature.clipped(previous.curvature_scale)
    predicted_rise = step @ curvature.matvec(step[None], previous.curvature_scale)[0] / 2
    return not rise < 2 * predicted_rise + 3


def has_widened(previous: LocalQuadratic, current: LocalQuadratic, replay_rows: Batch) -> bool:
    """Return whether these rows' error bars grew, as they do once the stored curvature is out of date."""

    def mean_std(quadratic: LocalQuadratic) -> Tensor:
        linearised = Linearised(quadratic)
        predictions = predict_rows(linearised, [replay_rows], linearised.route(replay_rows.x))
        return torch.cat([mixture.output_variance() for mixture, _ in predictions]).sqrt().mean()

    try:
        return bool(mean_std(current) > LARGEST_WIDENING * mean_std(previous))
    except TooLargeError:  # such a posterior has no linearised error bars
        return False


@torch.no_grad()
def has_left_expansion(previous: LocalQuadratic, model: Model, problem: Problem) -> bool:
    """Return whether the outputs at the model's weights stray from the earlier linearisation by well over their band.

    The rows of `problem` stand in for the earlier ones, of which none is at hand.
    """
    start = previous.model.weights
    size = torch.finfo(model.dtype).eps ** (1 / 3)
    nudge = size * (model.weights - start)
    squares = 0.0
    count = 1e-300
    for batch in (piece for whole in problem.sample(256) for piece in problem.split(whole, 64)):
        ahead, behind, output = (problem.network(own, batch.x) for own in (start + nudge, start - nudge, model.weights))
        stray = (ahead + behind) / 2 + (ahead - behind) / (2 * size) - output
        log_prob = terms_of(model.likelihood, batch.y).log_prob
        # The second difference is the stray's square in units of the noise, under any likelihood.
        squares += float((2 * log_prob(output) - log_prob(output + stray) - log_prob(output - stray)).abs().sum())
        count += float(batch.y.entry_weights.sum())
    # In those units, the squares of the band add up to gamma over the earlier rows.
    ratio = squares / count * float(previous.statistics.count.sum()) / max(1.0, float(previous.all_gammas.sum()))
    return not ratio <= LARGEST_WIDENING**2
