"""What the two estimators share: a few networks, each fitted by the evidence, and calibrated together."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from joblib import Parallel, delayed, effective_n_jobs
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from laplacebnn.core.devices import CPU
from laplacebnn.core.errors import ConvergenceWarning, check_count, warn
from laplacebnn.core.runtime import differentiable, progress_bar
from laplacebnn.data.inputs import column_names
from laplacebnn.estimators.preprocessing import Standardizer, read_inputs
from laplacebnn.fitting import fit
from laplacebnn.laplace.method import Laplace
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.laplace.tuning import calibrate_left_out
from laplacebnn.laplace.updates import Evidence, Rule, tune_at_fixed_weights
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.model.mlp import mlp
from laplacebnn.model.model import Model
from laplacebnn.model.prior import Prior
from laplacebnn.optimize.adam import CG, LBFGS, Adam
from laplacebnn.prediction.forecast import Calibration, Forecast
from laplacebnn.prediction.linearised import UNCALIBRATED, committee
from laplacebnn.prediction.predictive import Predictive

#: The members take these priors in turn.
GROUPS = ("ard", "all", "tensor")
#: A member this many nats a target behind the ARD member is misled by useless columns, and is fitted again with ARD.
TRAILING = 0.25
#: With fewer rows to a column than this, ARD gains that much by fitting chance, and its lead means nothing.
ROWS_PER_COLUMN = 5
#: The full structure serves while its matrix has at most this side, and costs at most this many products to form.
FULL_SIDE, FULL_COST = 1300, 2e10
#: Beyond this many columns Kronecker factors give way to a diagonal, and beyond this many rows whole passes to Adam.
WIDE, LONG = 1500, 50_000
#: Beyond this cost the search is cut short. On a table with hardly any noise it would otherwise gain for an hour.
COSTLY = 5e9
BRIEF = Laplace(optimizer=CG(max_steps=20), tune=Evidence(max_rounds=100))
CUT_SHORT = (
    "The table is large, so the search stopped at its budget while it was still gaining. The fit is usable, and "
    "lb.fit on a lb.Model would take it further."
)


def method_for(weights: int, rows: int, columns: int, outputs: int, structure: Any, smooth: bool) -> Laplace:
    side, length = sorted([weights, rows * outputs])
    if structure == "auto":
        # With fewer targets than weights, a layer's share of the matrix costs its width and not its weights.
        cost = side**2 * (length if side == weights else columns + side)
        structure = "full" if side <= FULL_SIDE and cost <= FULL_COST else "kron" if columns <= WIDE else "diag"
        if structure == "full" and smooth and cost > COSTLY:
            return BRIEF
    if structure == "full" or not smooth:
        return Laplace(structure=structure)
    return Laplace(structure=structure, optimizer=Adam(batch_size=512) if rows > LONG else LBFGS())


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _fit_member(model: Model, data: tuple[Tensor, Tensor], method: Laplace, progress: bool) -> tuple[Any, list[Any]]:
    """The warnings come back with the result, since another process cannot raise them."""
    # One thread is as fast on a small table, and its rounding does not depend on n_jobs or the machine's cores.
    small = len(data[0]) * model.function.size < 2e6
    with warnings.catch_warnings(record=True) as caught, _threads(1 if small else torch.get_num_threads()):
        warnings.simplefilter("always")
        posterior = fit(model, data, method, progress=progress)
    posterior._problem = None
    return posterior, [(str(warning.message), warning.category) for warning in caught]


class Committee(BaseEstimator):
    def __init__(
        self,
        hidden: Any = (50,),
        *,
        activation: str = "tanh",
        n_members: int | None = None,
        structure: Any = "auto",
        calibrate: bool = True,
        n_jobs: int | None = None,
        verbose: bool = True,
        random_state: Any = None,
    ) -> None:
        self.hidden, self.activation, self.n_members, self.structure = hidden, activation, n_members, structure
        self.calibrate, self.n_jobs, self.verbose, self.random_state = calibrate, n_jobs, verbose, random_state

    def _default_groups(self, small: bool) -> tuple[str, ...]:
        return GROUPS

    def _read_training_inputs(self, X: Any, y: Any) -> Tensor:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        table = read_inputs(self, X, None, reset=True)
        self._columns, self._inputs = column_names(X), Standardizer.of(table)
        return self._inputs.for_fitting(table)

    @differentiable()
    def _fit_members(self, x: Tensor, y: Tensor, outputs: int, likelihood: Likelihood) -> None:
        (rows, columns), random = x.shape, check_random_state(self.random_state)

        def network() -> torch.nn.Module:
            with CPU:
                return mlp(columns, self.hidden, outputs, activation=self.activation, seed=random.randint(2**31 - 1))

        first = network()
        weights = sum(parameter.numel() for parameter in first.parameters())
        method = method_for(weights, rows, columns, outputs, self.structure, self.activation != "relu")
        priors = self._default_groups(method.structure == "full")
        if self.n_members is not None:
            check_count("n_members", self.n_members)
            priors = (GROUPS * self.n_members)[: self.n_members]
        models = [Model(network() if k else first, likelihood, Prior(groups=g)) for k, g in enumerate(priors)]
        members = self._fitted(models, (x, y), method)
        least = members[0][0].log_evidence - TRAILING * y.numel() if rows >= ROWS_PER_COLUMN * columns else -math.inf
        lost = [k for k, (post, _) in enumerate(members) if priors[k] != priors[0] and post.log_evidence < least]
        for k, again in zip(
            lost, self._fitted([models[k].replace(prior=models[0].prior) for k in lost], (x, y), method)
        ):
            members[k] = again
        caught = [warning for _, some in members for warning in some]
        if method is BRIEF:
            caught = [(CUT_SHORT if kind is ConvergenceWarning else message, kind) for message, kind in caught]
        for message, category in dict.fromkeys(caught):
            warn(message, category)
        self.posteriors_: list[LaplacePosterior] = [posterior for posterior, _ in members]
        self.calibration_: Calibration = self._calibration(x, y) if self.calibrate else UNCALIBRATED

    def _fitted(self, models: list[Model], data: tuple[Tensor, Tensor], method: Laplace) -> list[Any]:
        jobs, shown = max(1, min(len(models), effective_n_jobs(self.n_jobs))), bool(self.verbose)
        tasks = (delayed(_fit_member)(model, data, method, shown and jobs == 1) for model in models)
        results = Parallel(jobs, return_as="generator")(tasks)
        return list(progress_bar("Networks", shown, results, total=len(models), unit=" networks"))

    def _calibration(self, x: Tensor, y: Tensor) -> Calibration:
        return calibrate_left_out([posterior._state for posterior in self.posteriors_], (x, y), bool(self.verbose))

    @property
    def relevance_(self) -> dict[str, float]:
        """By column: the prior width that ARD gave its weights, from 0 to 1 for the widest."""
        check_is_fitted(self, "posteriors_")
        state = max(self.posteriors_, key=lambda post: (post.model.grouping.inputs, post.log_evidence))._state
        if not state.model.grouping.inputs:  # its one alpha is split at its weights, which tells inputs apart less well
            model = state.model.replace(prior=Prior(float(state.model.alpha), groups="ard"))
            state = tune_at_fixed_weights(replace(state, model=model), Rule(("beta",)), [])[0]
        widths = state.model.alpha[: self.n_features_in_].rsqrt() * (self._inputs.scale != 0)
        names = self._columns or [f"x{column}" for column in range(self.n_features_in_)]
        return dict(zip(names, (widths / widths.max().clamp(min=1e-300)).tolist()))

    def standardise(self, X: Any) -> Tensor:
        """X as the networks of `posteriors_` take it."""
        check_is_fitted(self, "posteriors_")
        return self._inputs(read_inputs(self, X, self._columns, reset=False))

    def _in_given_units(self, forecast: Forecast) -> Forecast:
        return forecast

    def predictive(self, X: Any) -> Predictive:
        """The whole distribution of the targets, in the units of `fit`. Classes are indices into `classes_`."""
        x, states = self.standardise(X), [posterior._state for posterior in self.posteriors_]
        return committee(states, x, bool(self.verbose), self.calibration_, self._in_given_units)
