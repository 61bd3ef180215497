"""Several posteriors of one task, side by side: on test rows, or by their evidence."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from laplacebnn.checking import verdict_label
from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import ConvergenceWarning, collect_warnings, ignore_warning, warn
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.posterior import Posterior
from laplacebnn.core.runtime import differentiable, progress_bar
from laplacebnn.core.table import Table
from laplacebnn.data.base import BaseData
from laplacebnn.data.batch import Batch
from laplacebnn.data.dataset import Data
from laplacebnn.data.distributed import synchronized
from laplacebnn.data.inputs import class_indices, is_array, row_size
from laplacebnn.data.targets import Targets, as_targets, check_same_order, links_for
from laplacebnn.diagnostics.serial import DependenceWarning
from laplacebnn.fitting import fit
from laplacebnn.laplace.method import Laplace
from laplacebnn.likelihoods.general.reading import describe_targets
from laplacebnn.model.distributed import read_in_user_units
from laplacebnn.model.model import Model
from laplacebnn.model.problem import check_columns, check_token_labels
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.scores import calibration_error, coverage, labelled_probs, weighted_mean
from laplacebnn.questions.rows import left_out

#: What the scores need to know of each test row or target, by name. Each is flat, so that batches of any shape join.
Predictions: TypeAlias = dict[str, Tensor]


def _is_estimator(fitted: Any) -> bool:
    return hasattr(fitted, "posteriors_")


def _predict(fitted: Any, batch: Batch, progress: bool) -> Predictive:
    """Return the predictive of one batch, whose column names have been checked and dropped."""
    x, y = batch
    if not _is_estimator(fitted):
        return fitted.predictive(x, progress=progress, **links_for(fitted, y))
    with ignore_warning("X does not have valid feature names"):
        return fitted.predictive(x)


def _with_class_indices(data: Any, estimators: list[Any]) -> Any:
    """Return the data with the labels that classifiers were fitted on replaced by their indices."""
    classes = {tuple(estimator.classes_.tolist()) for estimator in estimators if estimator.has_class_labels}
    if not classes:
        return data
    if len(classes) > 1:
        raise ValueError("The classifiers are of different tasks: their classes_ differ. Compare those of one task.")
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError("To compare a classifier, data must be a pair (X, y).")
    x, y = data
    if isinstance(y, Targets):
        indices = class_indices(y.values.where(y.entry_weights > 0, y.values[y.entry_weights > 0][0]), classes.pop())
        return x, Targets(indices, weight=y.weight)
    return x, class_indices(y, classes.pop())


def _describe_task(name: str, posterior: Any, batch: Batch) -> str:
    """Return a phrase for what this posterior predicts of a batch, such as "3 classes"."""
    if not (_is_estimator(posterior) or (isinstance(posterior, Posterior) and posterior.model.has_predictive)):
        raise ValueError(
            f"{name!r} is not the posterior of a Model, so it has no task to predict. Pass lb.fit's results, or "
            "fitted estimators."
        )
    try:
        predictive = _predict(posterior, batch, progress=False)
    except ValueError as error:
        raise ValueError(f"{name!r} cannot predict these inputs, so it may be of a different task: {error}") from error
    return describe_targets(predictive.likelihood, predictive.example_output)


def _rows_interact(posteriors: Mapping[str, Any]) -> bool:
    models = [getattr(posterior, "model", None) for posterior in posteriors.values()]
    return any(isinstance(model, Model) and model.function.rows_interact for model in models)


def _tasks(posteriors: Mapping[str, Any], rows: BaseData) -> dict[str, str]:
    batch = rows.first if _rows_interact(posteriors) else rows.first.take(slice(2))
    return {name: _describe_task(name, posterior, batch) for name, posterior in posteriors.items()}


def _check_one_task(tasks: Mapping[str, str]) -> None:
    if len(set(tasks.values())) > 1:
        each = "; ".join(f"{name!r} predicts {task}" for name, task in tasks.items())
        raise ValueError(f"The posteriors are of different tasks: {each}. Compare those of one task.")


def _batch_predictions(predictive: Predictive, y: Targets) -> Predictions:
    predictions = {"log_prob": predictive.log_prob(y), "row_weight": y.row_weights.double()}
    if predictive.likelihood.is_classification:
        predictions["probs"], predictions["labels"], predictions["weight"] = labelled_probs(predictive, y)
    else:
        predictions["covered"], predictions["weight"] = coverage(predictive, y, 0.95)
        y = predictive.read_targets(y)
        predictive = predictive.given(y.conditions)
        predictions["y"] = y.values.flatten()
        predictions["measured"] = predictions["weight"] * y.is_measured.flatten()
        predictions["mean"] = predictive.mean.flatten()
        predictions["variance"] = predictive.variance.flatten()
    return {name: value.detach().cpu() for name, value in predictions.items()}


def _predict_all(posteriors: Mapping[str, Any], rows: Data, progress: bool) -> dict[str, Predictions]:
    """Return each posterior's predictions, from one pass over the rows."""
    batches: dict[str, list[Predictions]] = {name: [] for name in posteriors}
    for batch in rows.batches(batch_rows(row_size(rows.first.x), CPU)):
        for name, posterior in posteriors.items():
            batches[name].append(_batch_predictions(_predict(posterior, batch, progress), batch.y))
    return {name: {key: torch.cat([batch[key] for batch in own]) for key in own[0]} for name, own in batches.items()}


def _scores(predictions: Predictions) -> dict[str, Any]:
    weight = predictions["weight"]
    scores = {"log_likelihood": weighted_mean(predictions["log_prob"], predictions["row_weight"])}
    if "probs" in predictions:
        scores["accuracy"] = weighted_mean((predictions["probs"].argmax(1) == predictions["labels"]).double(), weight)
        scores["calibration_error"] = calibration_error(predictions["probs"], predictions["labels"], weight)
    else:
        squares = (predictions["mean"] - predictions["y"]).square()
        scores["rmse"] = weighted_mean(squares, predictions["measured"]) ** 0.5
        scores["coverage"] = weighted_mean(predictions["covered"], weight)
    return scores


def _about_fit(fitted: Any) -> dict[str, Any]:
    """Return the columns that do not depend on the test rows."""
    row = dict.fromkeys(["ln_z", "kind", "seconds", "converged", "verdict"])
    if _is_estimator(fitted):
        return row | {"converged": all(member.converged for member in fitted.posteriors_)}
    for attribute, kind in (("final_elbo", "ELBO"), ("log_evidence", "evidence")):
        if fitted.has_evidence and hasattr(fitted, attribute):
            row |= {"ln_z": getattr(fitted, attribute), "kind": kind}
    return row | {"seconds": fitted.provenance.seconds, "converged": fitted.converged, "verdict": verdict_label(fitted)}


def _divergence(reference: Predictions, other: Predictions) -> float:
    """Return the mean KL(reference || other) of a target: between class probabilities, or between Gaussians."""
    if "probs" in reference:
        p = reference["probs"].double().clamp(min=1e-30)
        q = other["probs"].double().clamp(min=1e-30)
        return weighted_mean((p * (p / q).log()).sum(1), reference["weight"])
    ratio = reference["variance"] / other["variance"]
    squared_shift = (reference["mean"] - other["mean"]).square()
    return weighted_mean(ratio - 1 - ratio.log() + squared_shift / other["variance"], reference["weight"]) / 2


def compare(posteriors: Mapping[str, Any], data: Any, *, reference: str | None = None, progress: bool = True) -> Table:
    """Score posteriors of one task on test rows.

    Parameters
    ----------
    posteriors : dict of names to the results of `fit`, or to fitted estimators
    data : (x, y), or batches of them
        With a classifier among them, y holds its own labels. The weights of `Targets` enter every mean, their sigma
        enters `log_likelihood` and `coverage`, and `rmse` leaves out their limits. A posterior that was fitted with a
        group or a position is given those of the test rows.
    reference : str, optional
        The name of the posterior to measure the others against, usually HMC's.
    progress : bool
        Show a bar once a prediction has lasted more than a moment.

    Returns
    -------
    Table
        One row for each posterior, with these columns:

        - `log_likelihood`: the mean over the test rows.
        - `rmse` and the `coverage` of the 95% interval, or for classes `accuracy` and `calibration_error`.
        - `ln_z`, and its `kind`: Laplace's evidence, or an ELBO.
        - `seconds` that the fit took, and whether it `converged`.
        - `verdict` of `check` on its training rows: "ok", "FAILS" or "unjudged". An estimator has none.
        - `distance`, given a reference: the mean KL divergence from its prediction of a target to this one's.
          Numbers are compared by their means and variances.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = 2 * x + 0.1 * torch.sin(50 * x)
    >>> post = lb.fit(lb.Model(lb.mlp(1, (), 1, seed=0)), (x, y))
    >>> table = lb.compare({"line": post}, (x, y))
    >>> round(table["line"]["rmse"], 1), table["line"]["coverage"]
    (0.1, 1.0)
    """
    if not isinstance(posteriors, Mapping) or not posteriors:
        raise TypeError('posteriors must be a dict of at least one name and posterior, such as {"laplace": post}.')
    if reference is not None and reference not in posteriors:
        raise ValueError(f"Unknown reference={reference!r}. Choose one of: {', '.join(map(repr, posteriors))}.")
    estimators = {name: value for name, value in posteriors.items() if _is_estimator(value)}
    # An estimator reads a raw table itself. Batches are numbers, so there it is one of the others.
    is_table = isinstance(data, tuple | list) and len(data) == 2 and is_array(data[0])
    if is_table:
        check_same_order(*data)
    data = _with_class_indices(data, list(estimators.values()))
    whole = {name: estimator.predictive(data[0]) for name, estimator in estimators.items() if is_table}
    tasks = {name: describe_targets(own.likelihood, own.example_output) for name, own in whole.items()}
    predictions = {}
    if others := {name: posterior for name, posterior in posteriors.items() if name not in whole}:
        rows = Data(data)
        rows.weights_are_frequencies = False
        rows.keeps_batches = _rows_interact(others)
        _check_one_task(tasks | _tasks(others, rows))
        for name, posterior in others.items():
            fitted_on = (
                list(getattr(posterior, "feature_names_in_", ())) if name in estimators else posterior.model.columns
            )
            check_columns(fitted_on, rows.columns)
            if name not in estimators:
                check_token_labels(posterior.model, rows.first)
        predictions = _predict_all(others, rows, progress)
    _check_one_task(tasks)
    predictions |= {name: _batch_predictions(predictive, as_targets(data[1])) for name, predictive in whole.items()}
    table = {}
    for name, posterior in posteriors.items():
        table[name] = _scores(predictions[name]) | _about_fit(posterior)
        if reference is not None:
            table[name]["distance"] = _divergence(predictions[reference], predictions[name])
    note = ""
    if reference is not None and not table[reference]["converged"]:
        note = f"The reference {reference!r} has not converged, so each distance is only a rough guide."
        warn(note, ConvergenceWarning)
    return Table("method", table, note)


class Ranking(Table):
    """The table that `rank_models` returns, with the best model first.

    Attributes
    ----------
    posteriors : dict of str to LaplacePosterior
        Each model's fit, in the order of the rows.
    best : str
        The name of the model with the highest evidence.
    """

    def __init__(self, rows: Mapping[str, dict[str, Any]], posteriors: dict[str, Any]) -> None:
        super().__init__("model", rows)
        self.posteriors = posteriors
        self.best = next(iter(rows))


def rank_models(
    models: Mapping[str, Model],
    data: Any,
    method: Laplace | None = None,
    *,
    seed: int | None = 0,
    progress: bool = True,
) -> Ranking:
    """Fit candidate architectures, priors or curves to the same training rows, and rank them by their evidence.

    A flat prior without two bounds has no evidence, and is refused.

    Parameters
    ----------
    models : dict of names to Model
        They all predict the same targets.
    data : as in `fit`
        It is read once for each model, so it cannot be a one-shot iterator.
    method : Laplace, default Laplace()
    seed, progress
        As in `fit`.

    Returns
    -------
    Ranking
        A row for each: `log_evidence`, how far it is `behind` the best, its posterior `probability` at equal prior
        odds, the sum of its `leave_one_out` log densities with their standard error `leave_one_out_se`, `gamma`, its
        number of `weights`, and whether it `converged`. Another start can move a network's evidence by several nats, so
        read small gaps as ties.

    Examples
    --------
    >>> x = torch.linspace(-1, 1, 20)[:, None]
    >>> y = 2 * x + 0.1 * torch.sin(50 * x)
    >>> line = lb.Model(lb.mlp(1, (), 1, seed=0))
    >>> tight = lb.Model(lb.mlp(1, (), 1, seed=0), prior=lb.Prior(alpha=100.0))
    >>> lb.rank_models({"line": line, "tight": tight}, (x, y), lb.Laplace(tune=None)).best
    'line'
    """
    if not isinstance(models, Mapping) or not models or not all(isinstance(m, Model) for m in models.values()):
        raise TypeError('models must be a dict of names and lb.Model objects, such as {"small": lb.Model(net)}.')
    if method is not None and not isinstance(method, Laplace):
        raise TypeError(f"Only lb.Laplace gives the evidence, and method is a {type(method).__name__}.")
    for name, model in models.items():
        if model.why_no_evidence:
            raise ValueError(f"The model {name!r} cannot be ranked. {model.why_no_evidence}")
    first = next(iter(models.values()))
    with differentiable(), synchronized(data, 0, first.device, list(models)):
        rows = read_in_user_units(first, data).data
        rows.require_second_pass("ranking several models")
    candidates = progress_bar("Models", progress, models.items(), unit=" models")
    posteriors = {}
    dependence = {}
    for name, model in candidates:
        with collect_warnings() as collected:
            posteriors[name] = fit(model, data, method, seed=seed, progress=progress)
        for message, category in collected:
            named = f"{message} (This is the model {name!r}.)"
            if category is DependenceWarning:
                dependence[name] = named
            else:
                warn(named, category)
    _check_one_task(_tasks(posteriors, rows))
    if len({posterior.model.copies for posterior in posteriors.values()}) > 1:
        raise ValueError(
            "Some rows are exact copies, which only some of these models count once, so their evidences are of "
            "different rows. Drop the copies, or count them all with Laplace(calibrate=False)."
        )
    posteriors = dict(sorted(posteriors.items(), key=lambda item: -item[1].log_evidence))
    winner = next(iter(posteriors))
    if winner in dependence:  # the losers are expected to miss a pattern
        warn(dependence[winner], DependenceWarning)
    best = posteriors[winner].log_evidence
    total = sum(math.exp(posterior.log_evidence - best) for posterior in posteriors.values())
    table = {
        name: {
            "log_evidence": posterior.log_evidence,
            "behind": best - posterior.log_evidence,
            "probability": math.exp(posterior.log_evidence - best) / total,
            **_leave_one_out_score(posterior, data, rows),
            "gamma": float(posterior.gamma.sum()),
            "weights": posterior.model.dim,
            "converged": posterior.converged,
        }
        for name, posterior in posteriors.items()
    }
    return Ranking(table, posteriors)


def _leave_one_out_score(posterior: Posterior, data: Any, rows: BaseData) -> dict[str, float | None]:
    """Return the sum of the left-out rows' log densities and its standard error, or None if rows cannot be left out."""
    try:
        predictive, y, _, units = left_out(posterior, data)
    except ValueError:
        return {"leave_one_out": None, "leave_one_out_se": None}
    weights = y.row_weights.to(CPU, torch.float64)
    # A row of weight 2 is two units, and a group is one.
    counts = units.bincount(weights) if y.group is None else units.bincount().clamp(max=1).double()
    totals = units.bincount(predictive.log_prob(y).to(weights) * weights)
    counts, totals = (torch.cat(rows.all_gather([own[counts > 0]])) for own in (counts, totals))
    variance = counts @ (totals / counts - totals.sum() / counts.sum()).square() / (counts.sum() - 1)
    return {"leave_one_out": float(totals.sum()), "leave_one_out_se": float((counts.sum() * variance).sqrt())}
