"""Several posteriors of one task, side by side: on test rows, or by their evidence."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.posterior import Posterior
from laplacebnn.core.runtime import progress_bar
from laplacebnn.core.table import Table
from laplacebnn.data.dataset import Data
from laplacebnn.data.distributed import Shard, synchronized
from laplacebnn.data.inputs import row_size
from laplacebnn.fitting import fit
from laplacebnn.laplace.method import Laplace
from laplacebnn.likelihoods.categorical import Bernoulli, Categorical
from laplacebnn.model.model import Model
from laplacebnn.model.problem import check_columns
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.scores import calibration_error, labelled_probs


def _task(name: str, posterior: Any, x: Any) -> str:
    if not isinstance(posterior, Posterior) or not isinstance(posterior.model, Model):
        raise ValueError(
            f"{name!r} is not the posterior of a Model, so it has no task to predict. Pass lb.fit's results."
        )
    try:
        predictive = posterior.predictive(x, progress=False)
    except ValueError as error:
        raise ValueError(f"{name!r} cannot predict these inputs, so it may be of a different task: {error}") from error
    likelihood, shape = posterior.model.likelihood, tuple(predictive.mean.shape[1:])
    if isinstance(likelihood, Bernoulli | Categorical):
        labels = isinstance(likelihood, Bernoulli) and shape != (1,)
        return f"labels of shape {shape}" if labels else f"{max(2, predictive._example.shape[-1])} classes"
    support = likelihood.distribution(predictive._example).support
    return f"{'counts' if support is not None and support.is_discrete else 'real targets'} of shape {shape}"


def _check_one_task(posteriors: Mapping[str, Any], rows: Data) -> None:
    tasks = {name: _task(name, posterior, rows.first.take(slice(2)).x) for name, posterior in posteriors.items()}
    if len(set(tasks.values())) > 1:
        listed = "; ".join(f"{name!r} predicts {task}" for name, task in tasks.items())
        raise ValueError(f"The posteriors are of different tasks: {listed}. Compare those of one task.")


def _scored_parts(model: Model, predictive: Predictive, y: Tensor) -> dict[str, Tensor]:
    """What the scores need, flat, so that batches of any shape join."""
    parts = {"log_prob": predictive.log_prob(y)}
    if isinstance(model.likelihood, Bernoulli | Categorical):
        parts["probs"], parts["labels"] = labelled_probs(predictive, y)
    else:
        (lower, upper), y = predictive.interval(0.95), predictive.targets(y)
        each = {"mean": predictive.mean, "variance": predictive.variance, "y": y, "inside": (lower <= y) & (y <= upper)}
        parts |= {name: value.flatten() for name, value in each.items()}
    return {name: value.detach().cpu() for name, value in parts.items()}


def _scores(parts: dict[str, Tensor]) -> dict[str, Any]:
    scores = {"log_likelihood": float(parts["log_prob"].mean())}
    if "probs" in parts:
        accuracy = float((parts["probs"].argmax(1) == parts["labels"]).double().mean())
        return scores | {"accuracy": accuracy, "calibration_error": calibration_error(parts["probs"], parts["labels"])}
    rmse = float((parts["mean"] - parts["y"]).square().mean().sqrt())
    return scores | {"rmse": rmse, "coverage": float(parts["inside"].double().mean())}


def _divergence(reference: dict[str, Tensor], other: dict[str, Tensor]) -> float:
    if "probs" in reference:
        p, q = (parts["probs"].double().clamp(min=1e-30) for parts in (reference, other))
        return float((p * (p / q).log()).sum(1).mean())
    ratio, shift = reference["variance"] / other["variance"], (reference["mean"] - other["mean"]).square()
    return float((ratio - 1 - ratio.log() + shift / other["variance"]).mean()) / 2


def compare(posteriors: Mapping[str, Any], data: Any, *, reference: str | None = None, progress: bool = True) -> Table:
    """Score posteriors of one task on test rows.

    Parameters
    ----------
    posteriors : dict of names to the results of `fit`
    data : (x, y), or batches of them
    reference : str, optional
        The name of the posterior to measure the others against, usually HMC's.

    Returns
    -------
    Table
        A row for each: the mean `log_likelihood` of a test row; `rmse` and the `coverage` of the 95% interval, or
        `accuracy` and `calibration_error`; `ln_z`, with its `kind`, Laplace's evidence or an ELBO; the fit's
        `seconds`; whether it `converged`; and the `distance` KL(reference || it) of a target, for numbers by their
        first two moments.
    """
    if not isinstance(posteriors, Mapping) or not posteriors:
        raise TypeError('posteriors must be a dict of at least one name and posterior, such as {"laplace": post}.')
    if reference is not None and reference not in posteriors:
        raise ValueError(f"Unknown reference={reference!r}. Choose one of: {', '.join(map(repr, posteriors))}.")
    rows = Data(data)
    _check_one_task(posteriors, rows)
    pieces: dict[str, list[dict[str, Tensor]]] = {name: [] for name in posteriors}
    for posterior in posteriors.values():
        check_columns(posterior.model, rows.columns)
    for x, y in rows.batches(batch_rows(row_size(rows.first.x), CPU)):
        for name, posterior in posteriors.items():
            pieces[name].append(_scored_parts(posterior.model, posterior.predictive(x, progress=progress), y))
    parts = {name: {key: torch.cat([one[key] for one in some]) for key in some[0]} for name, some in pieces.items()}
    table = {}
    for name, posterior in posteriors.items():
        evidence, elbo = getattr(posterior, "log_evidence", None), getattr(posterior, "final_elbo", None)
        kind = "evidence" if evidence is not None else "ELBO" if elbo is not None else None
        table[name] = _scores(parts[name]) | {"ln_z": elbo if evidence is None else evidence, "kind": kind}
        table[name] |= {"seconds": posterior._seconds, "converged": posterior.converged}
        if reference is not None:
            table[name]["distance"] = _divergence(parts[reference], parts[name])
    return Table("method", table)


class Ranking(Table):
    """A table, best first, with the fitted `posteriors` by name and the name of the `best`."""

    def __init__(self, rows: Mapping[str, dict[str, Any]], posteriors: dict[str, Any]) -> None:
        super().__init__("model", rows)
        self.posteriors, self.best = posteriors, next(iter(rows))


def rank_models(
    models: Mapping[str, Model],
    data: Any,
    method: Laplace | None = None,
    *,
    seed: int | None = 0,
    progress: bool = True,
) -> Ranking:
    """Fit candidate architectures or priors to the same training rows, and rank them by their evidence.

    Returns
    -------
    Ranking
        A row for each: `log_evidence`, how far it is `behind` the best, `gamma`, its number of `weights`, and whether
        it `converged`. Another start can move a network's evidence by several nats, so read small gaps as ties.
    """
    if not isinstance(models, Mapping) or not models or not all(isinstance(m, Model) for m in models.values()):
        raise TypeError('models must be a dict of names and lb.Model objects, such as {"small": lb.Model(net)}.')
    if method is not None and not isinstance(method, Laplace):
        raise TypeError(f"Only lb.Laplace gives the evidence, and method is a {type(method).__name__}.")
    rows = None if isinstance(data, Shard) else Data(data)
    if rows is not None:
        rows.require_second_pass("ranking several models")
    else:
        with synchronized(data, 0, CPU, list(models)):
            if isinstance(data.data, Iterator):
                Data(data.data).require_second_pass("ranking several models")
    candidates = progress_bar("Models", progress, models.items(), unit=" models")
    fitted = {name: fit(model, data, method, seed=seed, progress=progress) for name, model in candidates}
    if rows is not None:
        _check_one_task(fitted, rows)
    fitted = dict(sorted(fitted.items(), key=lambda item: -item[1].log_evidence))
    best = next(iter(fitted.values())).log_evidence
    table = {
        name: {
            "log_evidence": post.log_evidence,
            "behind": best - post.log_evidence,
            "gamma": float(post.gamma.sum()),
            "weights": post.model.function.size,
            "converged": post.converged,
        }
        for name, post in fitted.items()
    }
    return Ranking(table, fitted)
