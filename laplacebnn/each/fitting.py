"""The entry point for many curves."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from laplacebnn.core.devices import CPU, copy_to_device
from laplacebnn.core.errors import ConvergenceWarning, FitWarning, check_count, warn
from laplacebnn.core.memory import batch_rows, reuse_freed_memory
from laplacebnn.core.runtime import differentiable, progress_bar
from laplacebnn.curvature.structures import as_structure
from laplacebnn.curvature.types import as_curvature_type
from laplacebnn.data.distributed import Shard, synchronized
from laplacebnn.data.inputs import Inputs, map_inputs
from laplacebnn.data.loaders import is_empty
from laplacebnn.data.targets import Targets
from laplacebnn.each.batches import FIRST_DOUBT, VERDICTS, Results, fit_batch
from laplacebnn.each.modes import counts, first_points
from laplacebnn.each.reading import CurveData, are_constant, are_finite, are_possible, prepared, read_starts
from laplacebnn.each.results import CurveFits, checksums, estimated_coordinates
from laplacebnn.laplace.method import Laplace
from laplacebnn.model.model import Model
from laplacebnn.model.problem import Problem
from laplacebnn.networks.curves import quickest_curves
from laplacebnn.networks.formula import FormulaNetwork
from laplacebnn.optimize.curves import CurveObjective
from laplacebnn.optimize.misfits import misfit_of, of_curves
from laplacebnn.priors.product import as_product

#: The formula is checked on the first of so many curves that a fit would accept.
TRIED_CURVES = 16
#: A few doubtful curves are to be expected among many, so only this share of them gives a warning.
MANY_DOUBTS = 0.01
#: No curve's likelihood takes more rounds.
MOST_ROUNDS = 100


def fit_each(
    model: Model,
    data: Any,
    method: Laplace | None = None,
    *,
    start: Any = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> CurveFits:
    """Fit one formula to many curves, each with its own parameters, noise, error bars, evidence and verdict.

    Each curve gets the result that `fit` would give it, from one search that runs on a whole batch of curves. A curve
    that fails is marked, and affects no other.

    Parameters
    ----------
    model : Model
        From `curve`, with any bounds, priors and likelihood.
    data : (x, Y), or a Shard of that
        Y is [curves, points], or `Targets` of that shape. A NaN or a masked entry in it is a missing point. x, or each
        array in a tuple or a dict, is either [points, ...] for all the curves, or [curves, points, ...]. With a `Shard`
        each process passes its own curves, and gets the results of all, in the order of the ranks.
    method : Laplace, optional
        Its `tune` says which of the likelihood's parameters are estimated. By default all are.
    start : dict of str to array [curves, ...], optional
        Each curve's own start for some of the parameters. One that is NaN or outside its range is left out.
    batch_size : int, optional
        How many curves are read and fitted at a time, which sets the memory.
    progress : bool
        Show a bar once the work has lasted more than a moment.

    Returns
    -------
    CurveFits

    Examples
    --------
    >>> model = lb.curve(lambda t, height, rate: height * torch.exp(-rate * t), {"height": 1.0, "rate": 1.0})
    >>> t = np.linspace(0, 5, 30)
    >>> Y = 2 * np.exp(-np.array([[0.5], [1.5]]) * t) + np.random.default_rng(0).normal(0, 0.01, (2, 30))
    >>> fits = lb.fit_each(model, (t, Y))
    >>> fits.estimate["rate"].round(1), fits.converged
    (array([0.5, 1.5]), array([ True,  True]))
    """
    method = Laplace() if method is None else method
    _check_options(model, method)
    if batch_size is not None:
        check_count("batch_size", batch_size)
    local = data.data if isinstance(data, Shard) else data
    with differentiable(), synchronized(data, 0, model.device, (repr(model), model.weights.tolist(), method)):
        curves = None if isinstance(data, Shard) and (local is None or is_empty(local[1])) else CurveData(local)
        results = None
        if curves is not None:
            if curves.device not in (CPU, model.device):
                model = copy_to_device(model, curves.device, model.copies_on(curves.device))
            results = _Job(model, method, curves, start, batch_size).run(progress)
        own = None if curves is None else (results, curves.labels)
        shards = data.communicator.all_gather(own) if isinstance(data, Shard) else [own]
        rank = data.communicator.rank if isinstance(data, Shard) else 0
        fits = CurveFits.of_shards(model, method, shards, rank, curves)
    _warn_of_verdicts(fits)
    return fits


def _check_options(model: Any, method: Any) -> None:
    if not (isinstance(model, Model) and isinstance(model.function, FormulaNetwork) and model.defaults.square_root):
        raise TypeError("fit_each takes a model from lb.curve. For a network, call lb.fit on each set of data.")
    if model.by_group is not None or getattr(model.likelihood, "correlation", None) is not None:
        raise ValueError("fit_each takes every point as independent. For by_group or correlated noise, use lb.fit.")
    is_usual = isinstance(method, Laplace) and method.optimizer == "auto" and as_curvature_type(method.curvature).is_ggn
    if not (is_usual and as_structure(method.structure).is_full):
        raise ValueError(
            "fit_each takes lb.Laplace() with no option but tune. For another method, call lb.fit on each."
        )


def _warn_of_verdicts(fits: CurveFits) -> None:
    failed = int((~fits.converged).sum())
    if failed or (fits.verdict != "ok").mean() > MANY_DOUBTS:
        warn(
            f"Of {len(fits):,} curves: {fits.tally()}. `verdict` says which, and fits[i] gives one curve's warnings.",
            ConvergenceWarning if failed else FitWarning,
        )


class _Job:
    """One process's curves."""

    def __init__(self, model: Model, method: Laplace, data: CurveData, start: Any, batch_size: int | None) -> None:
        self._model = model
        self._method = method
        self._data = data
        self._starts = read_starts(model, start, data.count)
        self._batch_size = batch_size or batch_rows(2 * data.points + 8 * model.dim**2, model.device)
        self._coordinates = estimated_coordinates(model, method)
        prior = as_product(model.weight_prior)
        self._n_flat = sum(own.shape.numel() for own in prior.priors if own.distribution is None)

    def _batches(self) -> Iterator[tuple[int, Inputs, Targets, Tensor]]:
        """Yield the first curve of each batch, its data, and each curve's verdict so far, from its data alone."""
        for first in range(0, self._data.count, self._batch_size):
            x, y = self._data.read(slice(first, first + self._batch_size), self._model.device)
            needs_spare = "beta" in self._coordinates.names and y.options.keys() <= {"weight"}
            count = counts(y)
            is_short = (count < self._n_flat) | (count == self._n_flat) & needs_spare | (count == 0)
            # A dead or saturated pixel shows no noise, so its error bars would be those of rounding.
            verdict = torch.where(are_constant(y) & needs_spare, VERDICTS.index("constant"), VERDICTS.index("ok"))
            verdict = verdict.where(~is_short, VERDICTS.index("too few points"))
            yield first, x, y, verdict.where(are_finite(x, y), VERDICTS.index("invalid data"))

    def _checked_problem(self) -> Problem:
        """Return the problem of one curve, on which the function and the likelihood have passed the checks of a fit."""
        usable = (first + (verdict >= FIRST_DOUBT).nonzero()[:, 0] for first, _, _, verdict in self._batches())
        candidates = next((own for own in usable if len(own)), torch.zeros(1, dtype=torch.int64))
        errors = []
        for index in candidates[:: max(1, len(candidates) // TRIED_CURVES)].tolist():
            try:
                model = self._model.replace(weights=self._starts[index])
                problem = Problem(model, self._data.one(index, model.device)).cached()
                self._method.check_noise(problem)
                return problem
            except ValueError as error:
                errors.append(error)
        raise errors[0]

    def run(self, progress: bool) -> Results:
        problem = self._checked_problem()
        model = problem.model
        network = model.function
        assert isinstance(network, FormulaNetwork) and problem.data.full_batch is not None
        curves = quickest_curves(network, model.weights, problem.data.full_batch.x, are_many=True)
        coordinates = estimated_coordinates(model, self._method)
        rounds = min(self._method.tune.max_rounds, MOST_ROUNDS) if self._method.tune else 1
        results = self._empty_results(len(coordinates.start))
        reuse_freed_memory()
        with progress_bar("Fitting", progress, total=self._data.count, unit=" curves") as bar:
            for first, x, y, verdict in self._batches():
                span = slice(first, first + len(y))
                results.checksum[span] = checksums(y)
                results.verdict[span] = verdict.cpu().numpy()
                which, targets = _possible(problem, y, results.verdict[span])
                if targets is not None:
                    points, ceilings = first_points(targets, coordinates)
                    misfit = misfit_of(targets, problem.example_output.shape[1:], coordinates, points)
                    inputs = map_inputs(lambda tensor, which=which: of_curves(tensor, which), x)
                    objective = CurveObjective(model, curves, inputs, misfit, is_tolerant=True)
                    starts = objective.points(self._starts[span][objective.as_tensor(which)])
                    found = fit_batch(objective, starts, ceilings, rounds)
                    results.put(first + which, found._replace(checksum=results.checksum[first + which]))
                bar.update(len(y))
        return results

    def _empty_results(self, estimated: int) -> Results:
        laplace = as_product(self._model.weight_prior).laplace
        side = laplace.size if (laplace.low.isfinite() | laplace.high.isfinite()).any() else 0
        shapes = [(self._model.dim,), (self._model.dim,), (estimated,), (), (side, side), ()]
        count = self._data.count
        return Results(np.zeros(count, dtype=np.int8), *(np.full((count, *shape), np.nan) for shape in shapes))


def _possible(problem: Problem, y: Targets, verdict: np.ndarray) -> tuple[np.ndarray, Targets | None]:
    """Return the curves that can be fitted, and their prepared targets. Mark in `verdict` any that cannot."""
    for _ in range(2):
        (which,) = (verdict >= FIRST_DOUBT).nonzero()
        if not len(which):
            break
        own = y if len(which) == len(y) else y[torch.from_numpy(which).to(y.device)]
        try:
            return which, prepared(problem, own)
        except ValueError:
            verdict[which[~np.array(are_possible(problem, own))]] = VERDICTS.index("invalid data")
    return which, None
