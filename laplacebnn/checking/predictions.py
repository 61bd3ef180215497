"""Judging a network by its predictions. In weight space every approximation fails, which says nothing about those."""

import math
from typing import Any

from laplacebnn.checking.report import Report
from laplacebnn.diagnostics.underfitting import CHANCE_NATS, MAX_LOSS, loss_beyond_chance, mode_weights
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.likelihoods.general.terms import terms_of
from laplacebnn.model.model import standardised
from laplacebnn.model.problem import Problem

_SCOPE = (
    "That does not test its error bars away from the data. For those, run a short HMC from its own weights, as "
    "lb.fit(posterior.model, data, lb.HMC(warmup=100, samples=100)), and pass both to lb.compare."
)


def check_predictions(posterior: Any, problem: Problem) -> Report:
    """Compare the training rows' log-likelihood under the posterior's predictive with that at the mode."""
    if not posterior.converged:
        return Report(ok=False, verdict="Its fit did not converge. See the warning that it gave.")
    model = standardised(posterior.model)
    # Fewer rows are predicted where each has many outputs.
    batches = problem.sample(max(4, min(1000, 2**14 // problem.example_output[0].numel())))
    if not batches:
        return Report.unjudged("no training row could be sampled.")
    is_laplace = isinstance(posterior, LaplacePosterior)
    mode = model.weights if is_laplace else mode_weights(model, problem)
    loss = count = 0.0
    for batch in batches:
        at_mode = terms_of(model.likelihood, batch.y).log_prob(problem.output_at(model.likelihood, mode, batch)).sum()
        log_probs = posterior.predictive(batch.x, progress=False).log_prob(batch.y)
        loss += float(at_mode - log_probs.double() @ batch.y.row_weights.double())
        count += float(batch.y.entry_weights.sum())
    found = f"Its predictions of the training rows trail the mode's by {loss / count:.2f} nats a target"
    fails = loss > max(MAX_LOSS * count, CHANCE_NATS)
    if fails and is_laplace:
        # It shares the mode's mean. Under Gaussian noise, the whole curvature at most doubles the variance.
        fails = loss > count * math.log(2) / 2
    elif fails:  # the mode may have overfitted, so it must also be ahead on rows that it has not seen
        statistics = problem.statistics(model.likelihood, mode)
        error = float(model.likelihood.error(statistics)) + loss / count * float(statistics.count.sum())
        fails = loss_beyond_chance(model, problem, error, statistics) is not None
    if fails:
        remedy = "Use a richer method or structure, or tune it on validation rows."
        return Report(ok=False, verdict=f"{found}, so it underfits or is too wide. {remedy}")
    return Report(ok=True, verdict=f"{found}, which is no sign of underfitting. {_SCOPE}")
