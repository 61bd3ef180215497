"""How good an approximate posterior is, measured against its own target."""

from typing import Any

from laplacebnn.checking.parameters import MOST_COORDINATES, check_points
from laplacebnn.checking.predictions import check_predictions
from laplacebnn.checking.report import Report
from laplacebnn.core.posterior import Posterior
from laplacebnn.core.runtime import differentiable
from laplacebnn.data.distributed import ShardedData, synchronized
from laplacebnn.mcmc.posterior import HMCPosterior
from laplacebnn.model.distributed import read_problem
from laplacebnn.model.joints import make_log_joint


@differentiable()
def check(posterior: Any, data: Any = None) -> Report:
    """Measure an approximation against its own target, and give a verdict in words.

    A density, a curve or a linear model is judged in its parameters: by Stein's identity, by short chains of HMC from
    its draws, and by Pareto-smoothed importance sampling. A network, or a part of one, is judged by its predictions of
    the training rows, and HMC by whether it converged. No test can see a mode that the approximation never visits.

    Parameters
    ----------
    posterior : a result of `fit`
    data : optional
        The training rows. They are needed once the posterior no longer holds them, as after `load` or `update`.

    Returns
    -------
    Report
        Where the posterior cannot be judged, `ok` is False and the verdict says why.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = 2 * x + 0.1 * torch.sin(50 * x)
    >>> post = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (x, y))
    >>> lb.check(post).ok
    True
    """
    if not isinstance(posterior, Posterior):
        raise TypeError(f"check needs a result of lb.fit, not a {type(posterior).__name__}.")
    if data is not None:
        return _judge(posterior, data)
    if posterior.provenance.report is None:
        posterior.provenance.report = _judge(posterior, None)
    return posterior.provenance.report


def verdict_label(posterior: Posterior) -> str:
    """Return the verdict in one word, without a sum over a `Shard`, which every rank would have to ask for."""
    if posterior.provenance.problem is not None and isinstance(posterior.provenance.problem.data, ShardedData):
        return "unjudged" if posterior.provenance.report is None else posterior.provenance.report.label
    return check(posterior).label


def _judge(posterior: Posterior, data: Any) -> Report:
    model = posterior.model
    if isinstance(posterior, HMCPosterior):
        return _of_chains(posterior)
    if hasattr(posterior, "members"):
        return Report.unjudged("it mixes several posteriors. Check each of its members.")
    if posterior.has_dependent_rows:
        return Report.unjudged("its rows depend on each other, and these tests take them as independent.")
    with synchronized(data, 0, model.device, "check"):
        if not model.has_predictive:
            return check_points(posterior, make_log_joint(model, data))
        problem = posterior.provenance.problem if data is None else read_problem(model, data)
        if problem is None:
            return Report.unjudged("it does not hold its training rows. Pass them all as data=.")
        problem.data.require_second_pass("a check")
        is_last_layer = len(problem.network.slices) < len(problem.network.trainable)
        hides_weights = problem.has_hidden_units or is_last_layer or model.dim > MOST_COORDINATES
        if hides_weights and "predictions" in model.defaults.checks:
            return check_predictions(posterior, problem)
        return check_points(posterior, make_log_joint(model, problem))


def _of_chains(posterior: HMCPosterior) -> Report:
    health = posterior.health
    found = (
        f"R-hat is at most {health.worst_r_hat:.3f} and the effective sample size at least {health.least_ess:,.0f} "
        f"over the {health.judged}, with {health.divergences:,} divergences."
    )
    if posterior.converged:
        return Report(ok=True, verdict=f"The chains converged: {found} They may all have missed a mode.")
    order = posterior.r_hat.argsort(descending=True)[:3].tolist() if health.judged == "coordinates" else []
    worst = tuple(posterior.model.entry_names[index] for index in order)
    return Report(ok=False, verdict=f"The chains did not converge: {found}", worst=worst)
