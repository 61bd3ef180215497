"""What the two estimators share: reading a table, fitting a committee to it, and predicting from that."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from laplacebnn.calibration.sample import GRID_STEPS
from laplacebnn.core.buffers import concatenate
from laplacebnn.core.devices import CPU, on_cpu
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.runtime import differentiable, progress_bar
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
from laplacebnn.estimators.stacking import Stacker
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.prediction.measurements import Measurements
from laplacebnn.prediction.mixture import Mixture
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.stacked import StackedPredictive


@dataclasses.dataclass(eq=False, repr=False)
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

    hidden: Any = "auto"
    _: dataclasses.KW_ONLY
    activation: str = "tanh"
    n_members: int | None = None
    structure: Any = "auto"
    calibrate: bool = True
    n_jobs: int | None = None
    verbose: bool = True
    random_state: Any = None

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
        self._encoder, x = Encoder.fit([values.rows(kept.numpy()) for values in table], y.row_weights, y)
        rows = distinct_rows(x, y, is_discrete=not scales(y)[0].has_noise)
        stacker = Stacker(rows, self, check_random_state(self.random_state))
        self._scale = stacker.choose_scale(scales(rows.y))

        evidence, other, weight = stacker.fit(self._scale)
        # A kind of member that earned no weight is not kept.
        self.posteriors_: list[LaplacePosterior] = list(evidence.posteriors) if weight < 1 else []
        self.calibration_: Calibration = evidence.calibration if weight < 1 else UNCALIBRATED
        self._deep = other if weight > 0 and isinstance(other, DeepMembers) else None
        self._deep_weight = weight if self._deep else 0.0
        self._wide = other if weight > 0 and isinstance(other, EvidenceMembers) else None
        self._wide_weight = weight if self._wide else 0.0
        # Rounded outwards, since the least and the greatest value each belong to a training row.
        ranges = ((GRID_STEPS * x.amin(0)).floor() / GRID_STEPS, (GRID_STEPS * x.amax(0)).ceil() / GRID_STEPS)
        self._ranges = ranges if stacker.has_deep else None
        self._effects = self._measure_effects(rows.x[stacker.order[:SHUFFLED_ROWS]])

    @property
    def _mixture(self) -> Mixture:
        """The kinds of member that have any weight."""
        evidence = EvidenceMembers(self.posteriors_, self.calibration_) if self.posteriors_ else None
        kinds = (evidence, self._deep, self._wide)
        weights = (1 - self._deep_weight - self._wide_weight, self._deep_weight, self._wide_weight)
        used = [index for index, weight in enumerate(weights) if weight > 0]
        return Mixture([kinds[index] for index in used], [weights[index] for index in used])

    @torch.no_grad()
    def _measure_effects(self, x: Any) -> Effects:
        """Return the kinds' effects, averaged with their weights."""
        arguments = (x, self._encoder.owners, len(self._encoder.columns), self._scale)
        kinds = zip(self._mixture.members, self._mixture.weights)
        weighted = [[weight * part for part in kind.effects(*arguments)] for kind, weight in kinds]
        return Effects(*(torch.stack(parts).sum(0) for parts in zip(*weighted)))

    # Results

    @property
    def relevance_(self) -> dict[str, float]:
        """By column: how far the predictions move when it is shuffled, from 0 to 1 for the column that moves most."""
        check_is_fitted(self, "posteriors_")
        effects = self._effects.on_mean.sqrt()
        shares = effects / effects.max().clamp(min=1e-300)
        return {column.name: share for column, share in zip(self._encoder.columns, shares.tolist())}

    def _read_table(self, X: Any) -> list[Values]:
        """Return X's columns, in the order of the fit's."""
        check_is_fitted(self, "posteriors_")
        table = read_columns(X)
        has_names = column_names(X) is not None
        if has_names and self._columns:
            return self._encoder.by_name(table)
        validate_data(self, X if has_names else np.empty((0, len(table))), reset=False, skip_check_array=True)
        return table

    def _features(self, X: Any) -> Features:
        table = self._read_table(X)
        return self._encoder(table)

    def _in_batches(self, X: Any, answer: Callable[[Predictive], Tensor], in_user_units: bool = True) -> Tensor:
        """Return the answer [rows, ...] of X's predictive, which is never held for more than a batch of rows."""
        table = self._read_table(X)
        rows = len(table[0].array)
        step = batch_rows(4 * len(self._encoder.owners) + 64 * self._scale.outputs, CPU)
        is_long = rows > step
        batches = self._encoder.batches(table, step)
        bar = progress_bar("Predicting", self.verbose and is_long, batches, total=math.ceil(rows / step))
        return concatenate((answer(self._predictive(own, not is_long, in_user_units)) for own in bar), rows)

    def standardise(self, X: Any) -> Tensor:
        """Return a table as the networks of `posteriors_` take it.

        Parameters
        ----------
        X : data frame or array [rows, columns]

        Returns
        -------
        Tensor [rows, features]
            Standardised, in float64. A category, a date or a column with missing values gives several features.
        """
        return self._features(X).x

    def predictive(self, X: Any) -> Predictive:
        """Return the whole distribution of the targets, as a mixture over the members.

        Parameters
        ----------
        X : data frame or array [rows, columns]
            A frame's columns are matched to the fit's by name.

        Returns
        -------
        Predictive
            In the units of y. Classes are indices into `classes_`.
        """
        return self._predictive(self._features(X), progress=True)

    @on_cpu()
    def measurements(self, X: Any) -> list[tuple[float, Measurements]]:
        """Return what `select` needs: the possible measurements at X, of each member with its weight."""
        return self._mixture.measurements(self.standardise(X))

    @on_cpu()
    def _predictive(self, features: Features, progress: bool, in_user_units: bool = True) -> Predictive:
        scale = self._scale
        variances = novelty(features, self._encoder.owners, self._ranges).square() @ self._effects.on_outputs

        def finished(mixture: OutputMixture, rows: slice) -> OutputMixture:
            mixture = mixture.widened(variances[rows])
            return scale.in_user_units(mixture) if in_user_units else mixture

        predictive = self._mixture.predictive(features.x, progress and bool(self.verbose))
        predictive = predictive.mapped(finished, scale.user_likelihood if in_user_units else None)
        stops_at_zero = in_user_units and scale.never_negative
        return StackedPredictive([predictive], [1.0], stops_at_zero) if stops_at_zero else predictive

    @property
    def member_likelihood(self) -> Likelihood:
        """The kind of likelihood that the members were fitted with, on the scale of their own targets."""
        return self._scale.likelihood

    @property
    def has_class_labels(self) -> bool:
        """Whether y was one column of labels, for which `predictive` gives indices into `classes_`."""
        return hasattr(self, "classes_") and self._label_type is None

    def __str__(self) -> str:
        if not hasattr(self, "posteriors_"):
            return repr(self)
        kinds = []
        if self.posteriors_:
            kinds.append((f"{len(self.posteriors_)} tuned by the evidence", 1 - self._deep_weight - self._wide_weight))
        if self._deep is not None:
            kinds.append((f"{len(self._deep.roots)} deep", self._deep_weight))
        if self._wide is not None:
            kinds.append(("1 wide", self._wide_weight))
        members = ", ".join(kind + f" (weight {weight:.2f})" * (len(kinds) > 1) for kind, weight in kinds)
        lines = [repr(self), f"  target    {self._scale}", f"  networks  {members}", "  columns, with their relevance"]
        names = [repr(column.name) for column in self._encoder.columns]
        width = max(map(len, names))
        for name, relevance, column in zip(names, self.relevance_.values(), self._encoder.columns):
            lines.append(f"    {name:<{width}}  {relevance:.2f}  {column}")
        return "\n".join(lines)

    # Saving

    def to_state(self) -> State:
        check_is_fitted(self, "posteriors_")
        scale = {name: tuple(value) if isinstance(value, tuple) else value for name, value in vars(self._scale).items()}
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
        fitted = {name: value for name, value in state["fitted"].items() if name not in ("inputs", "targets")}
        estimator = super().from_state(state | {"fitted": fitted}, user_code)
        estimator.restore_members(state, user_code)
        return estimator

    def restore_members(self, state: State, user_code: UserCode) -> None:
        """Read the entries that `to_state` adds to the parameters and the plain fitted attributes."""
        self.posteriors_ = [restore(member, user_code) for member in state["members"]]
        self._deep = state.get("deep") and DeepMembers.from_state(state["deep"])
        posterior, calibration, self._wide_weight = state.get("wide") or (None, UNCALIBRATED, 0.0)
        self._wide = posterior and EvidenceMembers([restore(posterior, {})], calibration)
        if "inputs" in state["fitted"]:
            self._complete_format_1(Standardizer(*state["fitted"]["inputs"]), state["fitted"].get("targets"))
            return
        name, scale = state["scale"]
        if "standardizer" in scale:
            scale = scale | {"standardizer": Standardizer(*scale["standardizer"])}
        self._encoder = Encoder.from_state(state["encoder"])
        self._scale = SCALES[name](**scale)
        self._effects = Effects(*state["effects"])

    def _complete_format_1(self, inputs: Standardizer, targets: Any) -> None:
        """Fill in what an estimator of format 1 lacks. Its columns are numbers, and its members of one kind."""
        names = self._columns or [f"x{index}" for index in range(len(inputs.mean))]
        columns = [NumberColumn(name, (mean,)) for name, mean in zip(names, inputs.mean.tolist())]
        self._encoder = Encoder(columns, inputs)
        if targets is not None:
            self._scale = Real(len(targets[0]), Standardizer(*targets))
        else:
            self._scale = (Classes if self.has_class_labels else Labels)(len(self.classes_))
        self._deep_weight = 0.0
        self._ranges = None
        effects = self._measure_effects(None)
        self._effects = effects._replace(on_mean=effects.on_mean * (inputs.scale != 0))
