"""What the two estimators share: reading a table, fitting a committee to it, and predicting from that."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from laplacebnn.core.devices import on_cpu
from laplacebnn.core.runtime import differentiable
from laplacebnn.core.saving.estimator_state import StatefulEstimator
from laplacebnn.core.saving.serialize import State, UserCode, restore
from laplacebnn.data.inputs import column_names
from laplacebnn.data.targets import Targets
from laplacebnn.data.weights import ALL_ZERO
from laplacebnn.estimators.columns import NumberColumn
from laplacebnn.estimators.deep import DeepMembers
from laplacebnn.estimators.encoder import Encoder, Features
from laplacebnn.estimators.evidence import EvidenceMembers
from laplacebnn.estimators.frames import Values, read_columns
from laplacebnn.estimators.preprocessing import Standardizer
from laplacebnn.estimators.relevance import SHUFFLED_ROWS, Effects, novelty
from laplacebnn.estimators.rows import distinct_rows
from laplacebnn.estimators.scales import SCALES, Classes, Labels, Real, Scale
from laplacebnn.estimators.stacking import Stack, Stacker
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.likelihoods.general.calibration import Calibration
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.prediction.measurements import Measurements
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.stacked import StackedPredictive


class Committee(StatefulEstimator, BaseEstimator):
    """The base class of the regressor and the classifier, which document its parameters."""

    saved_attributes: ClassVar[Mapping[str, str]] = {
        "calibration": "calibration_",
        "columns": "_columns",
        "flat": "_flat",
        "classes": "classes_",
        "label_type": "_label_type",
        "ranges": "_ranges",
        "deep_weight": "_deep_weight",
    }
    separately_saved = ("posteriors_", "_deep", "_wide", "_wide_weight", "_encoder", "_scale", "_effects")

    def __init__(
        self,
        hidden: Any = "auto",
        *,
        activation: str = "tanh",
        n_members: int | None = None,
        structure: Any = "auto",
        calibrate: bool = True,
        n_jobs: int | None = None,
        verbose: bool = True,
        random_state: Any = None,
    ) -> None:
        self.hidden = hidden
        self.activation = activation
        self.n_members = n_members
        self.structure = structure
        self.calibrate = calibrate
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    # Fitting

    def _read_training_table(self, X: Any, y: Any) -> list[Values]:
        """Return X's columns, and record their names."""
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        table = read_columns(X, min_rows=2)
        self._columns = column_names(X)
        validate_data(self, X if self._columns else np.empty((0, len(table))), skip_check_array=True)
        return table

    @differentiable()
    @on_cpu()
    def _fit_committee(self, table: list[Values], y: Targets, scales: Callable[[Targets], Sequence[Scale]]) -> None:
        """Fit to the rows that have any weight. `scales` gives the scales that may be tried for their targets."""
        if len(y) != len(table[0].array):
            raise ValueError(f"X and y have inconsistent numbers of samples: {len(table[0].array)} and {len(y)} rows.")
        kept = y.row_weights.nonzero()[:, 0]
        if not len(kept):
            raise ValueError(f"{ALL_ZERO} All sample weights are zero.")
        y = y[kept]
        self._encoder, x = Encoder.fit([values.rows(kept.numpy()) for values in table], y.row_weights)
        rows = distinct_rows(x, y, is_discrete=not scales(y)[0].has_noise)
        stacker = Stacker(rows, self, check_random_state(self.random_state))
        self._scale = stacker.choose_scale(scales(rows.y))

        stack = stacker.fit(self._scale)
        self.posteriors_: list[LaplacePosterior] = list(stack.evidence.posteriors)
        self.calibration_: Calibration = stack.evidence.calibration
        self._deep = stack.deep
        self._deep_weight = stack.deep_weight
        self._wide = stack.wide
        self._wide_weight = stack.wide_weight
        self._ranges = None if stack.deep is None else (x.amin(0), x.amax(0))
        self._effects = self._measure_effects(rows.x[stacker.order[:SHUFFLED_ROWS]])

    @property
    def _stack(self) -> Stack:
        evidence = EvidenceMembers(self.posteriors_, self.calibration_)
        return Stack(evidence, self._deep, self._deep_weight, self._wide, self._wide_weight)

    @torch.no_grad()
    def _measure_effects(self, x: Any) -> Effects:
        """Return the kinds' effects, averaged with their weights."""
        arguments = (x, self._encoder.owners, len(self._encoder.columns), self._scale)
        weighted = [[weight * part for part in kind.effects(*arguments)] for kind, weight in self._stack.kinds]
        return Effects(*(torch.stack(parts).sum(0) for parts in zip(*weighted)))

    # Results

    @property
    def relevance_(self) -> dict[str, float]:
        """By column: how far the predictions move when it is shuffled, from 0 to 1 for the column that moves most."""
        check_is_fitted(self, "posteriors_")
        effects = self._effects.on_mean.sqrt()
        shares = effects / effects.max().clamp(min=1e-300)
        return {column.name: share for column, share in zip(self._encoder.columns, shares.tolist())}

    def _features(self, X: Any) -> Features:
        check_is_fitted(self, "posteriors_")
        table = read_columns(X)
        has_names = column_names(X) is not None
        if has_names and self._columns:
            return self._encoder(self._encoder.by_name(table))
        validate_data(self, X if has_names else np.empty((0, len(table))), reset=False, skip_check_array=True)
        return self._encoder(table)

    def standardise(self, X: Any) -> Tensor:
        """Return X as the networks of `posteriors_` take it."""
        return self._features(X).x

    def _novelty(self, features: Features) -> Tensor:
        return novelty(features, self._encoder.owners, self._ranges)

    def predictive(self, X: Any) -> Predictive:
        """Return the whole distribution of the targets, in the units of `fit`. Classes are indices into `classes_`."""
        return self._predictive(self._features(X))

    @on_cpu()
    def _measurements(self, X: Any) -> list[tuple[float, Measurements]]:
        """Return what `select` needs: the possible measurements at X, of each member with its weight."""
        x = self._features(X).x
        return [(weight * share, own) for kind, weight in self._stack.kinds for share, own in kind.measurements(x)]

    def _predictive_of_table(self, table: Any) -> Predictive:
        """Return `predictive` of a table whose column names the caller has checked and dropped."""
        columns = read_columns(table)
        if len(columns) != self.n_features_in_:
            raise ValueError(f"X has {len(columns)} columns, but the fit had {self.n_features_in_}.")
        return self._predictive(self._encoder(columns))

    @on_cpu()
    def _predictive(self, features: Features, in_user_units: bool = True) -> Predictive:
        scale = self._scale
        variances = self._novelty(features).square() @ self._effects.on_outputs

        def finished(mixture: OutputMixture, rows: slice) -> OutputMixture:
            mixture = mixture.widened(variances[rows])
            return scale.in_user_units(mixture) if in_user_units else mixture

        parts = []
        for kind, _ in self._stack.kinds:
            part = kind.predictive(features.x, bool(self.verbose))
            parts.append(part._mapped(finished, scale.user_likelihood if in_user_units else None))
        weights = [weight for _, weight in self._stack.kinds]
        stops_at_zero = in_user_units and scale.stops_at_zero
        return StackedPredictive(parts, weights, stops_at_zero) if len(parts) > 1 or stops_at_zero else parts[0]

    @property
    def _has_class_labels(self) -> bool:
        """Whether y was one column of labels, for which `predictive` gives indices into `classes_`."""
        return hasattr(self, "classes_") and self._label_type is None

    def __str__(self) -> str:
        if not hasattr(self, "posteriors_"):
            return repr(self)
        members = f"{len(self.posteriors_)} tuned by the evidence"
        if self._deep is not None or self._wide is not None:
            members += f" (weight {1 - self._deep_weight - self._wide_weight:.2f})"
        if self._deep is not None:
            members += f", {len(self._deep.roots)} deep (weight {self._deep_weight:.2f})"
        if self._wide is not None:
            members += f", 1 wide (weight {self._wide_weight:.2f})"
        lines = [repr(self), f"  target    {self._scale}", f"  networks  {members}", "  columns, with their relevance"]
        names = [repr(column.name) for column in self._encoder.columns]
        width = max(map(len, names))
        for name, relevance, column in zip(names, self.relevance_.values(), self._encoder.columns):
            lines.append(f"    {name:<{width}}  {relevance:.2f}  {column}")
        return "\n".join(lines)

    # Saving

    def to_state(self) -> State:
        check_is_fitted(self, "posteriors_")
        scale = {
            field.name: tuple(value) if isinstance(value := getattr(self._scale, field.name), tuple) else value
            for field in dataclasses.fields(self._scale)
        }
        return super().to_state() | {
            "members": [posterior.to_state() for posterior in self.posteriors_],
            "deep": self._deep and self._deep.to_state(),
            "wide": self._wide and (self._wide.posteriors[0].to_state(), self._wide.calibration, self._wide_weight),
            "encoder": self._encoder.to_state(),
            "scale": (self._scale.name, scale),
            "effects": tuple(self._effects),
        }

    @classmethod
    @on_cpu()
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        fitted = dict(state["fitted"])
        inputs = fitted.pop("inputs", None)
        targets = fitted.pop("targets", None)
        estimator = super().from_state(state | {"fitted": fitted}, user_code)
        estimator.posteriors_ = [restore(member, user_code) for member in state["members"]]
        estimator._wide = None
        estimator._wide_weight = 0.0
        if state.get("wide"):
            posterior, calibration, estimator._wide_weight = state["wide"]
            estimator._wide = EvidenceMembers([restore(posterior, {})], calibration)
        if inputs is not None:
            estimator._complete_format_1(Standardizer(*inputs), targets)
            return estimator
        name, scale = state["scale"]
        if "standardizer" in scale:
            scale = scale | {"standardizer": Standardizer(*scale["standardizer"])}
        estimator._deep = state["deep"] and DeepMembers.from_state(state["deep"])
        estimator._encoder = Encoder.from_state(state["encoder"])
        estimator._scale = SCALES[name](**scale)
        estimator._effects = Effects(*state["effects"])
        return estimator

    def _complete_format_1(self, inputs: Standardizer, targets: Any) -> None:
        """Fill in what an estimator of format 1 lacks. Its columns are numbers, and its members of one kind."""
        names = self._columns or [f"x{index}" for index in range(len(inputs.mean))]
        self._encoder = Encoder(
            [NumberColumn(name, (mean,)) for name, mean in zip(names, inputs.mean.tolist())], inputs
        )
        if targets is not None:
            self._scale = Real(len(targets[0]), Standardizer(*targets))
        else:
            self._scale = (Classes if self._has_class_labels else Labels)(len(self.classes_))
        self._deep = None
        self._deep_weight = 0.0
        self._ranges = None
        effects = self._measure_effects(None)
        self._effects = effects._replace(on_mean=effects.on_mean * (inputs.scale != 0))
