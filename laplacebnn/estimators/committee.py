"""What the two estimators share: reading a table, fitting a committee to it, and predicting from that."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from laplacebnn.calibration.sample import GRID_STEPS
from laplacebnn.core.buffers import concatenate
from laplacebnn.core.checks import fixed_noise
from laplacebnn.core.devices import CPU, on_cpu
from laplacebnn.core.errors import collect_warnings
from laplacebnn.core.memory import batch_rows
from laplacebnn.core.runtime import differentiable, progress_bar
from laplacebnn.core.saving.estimator_state import StatefulEstimator
from laplacebnn.core.saving.serialize import State, UserCode
from laplacebnn.data.inputs import column_names
from laplacebnn.data.labels import in_order_of_rows
from laplacebnn.data.targets import Targets
from laplacebnn.data.weights import ALL_ZERO
from laplacebnn.estimators.columns import DateColumn, NumberColumn
from laplacebnn.estimators.dates import DATE
from laplacebnn.estimators.deep_training import new_group_steps
from laplacebnn.estimators.encoder import Encoder, Features
from laplacebnn.estimators.fingerprints import Fingerprints
from laplacebnn.estimators.frames import Values, read_columns
from laplacebnn.estimators.groups import Grouping, find_grouping, given_grouping, read_groups
from laplacebnn.estimators.marks import marked, unmarked
from laplacebnn.estimators.mean_matching import GAP_ROWS, with_mean_matched
from laplacebnn.estimators.new_groups import NewGroups, anonymous
from laplacebnn.estimators.preprocessing import Standardizer
from laplacebnn.estimators.questions import AskedTable
from laplacebnn.estimators.relevance import SHUFFLED_ROWS, novelty
from laplacebnn.estimators.rows import Rows, distinct_rows
from laplacebnn.estimators.scales import Classes, Labels, Real, Scale
from laplacebnn.estimators.stack import Stack
from laplacebnn.estimators.stacking import Stacker, is_automatic
from laplacebnn.laplace.posterior import LaplacePosterior
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration
from laplacebnn.prediction.measurements import Measurements
from laplacebnn.prediction.predictive import Predictive
from laplacebnn.prediction.routed import RoutedPredictive, in_given_order

#: Gives the scales that may be tried for some rows.
Scales = Callable[[Rows], Sequence[Scale]]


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
    }
    separately_saved = ("posteriors_", "_encoder", "_stack", "_groups")

    # With metadata routing on, groups that a splitter is given reach the fit too.
    __metadata_request__fit: ClassVar[Mapping[str, bool]] = {"groups": True}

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

    @property
    def _has_discrete_targets(self) -> bool:
        """Whether equal targets arise by chance."""
        return True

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
    def _fit_committee(self, table: list[Values], y: Targets, groups: Any, scales: Scales) -> None:
        """Fit to the rows that have any weight."""
        if len(y) != len(table[0].array):
            raise ValueError(f"X and y have inconsistent numbers of samples: {len(table[0].array)} and {len(y)} rows.")
        kept = y.row_weights.nonzero()[:, 0]
        if not len(kept):
            raise ValueError(f"{ALL_ZERO} All sample weights are zero.")
        codes = None if groups is None else in_order_of_rows(read_groups(groups, len(y))[kept])
        y = y[kept]
        table = [values.rows(kept.numpy()) for values in table]
        self._encoder, features = Encoder.fit(table, y.row_weights, y, is_automatic(self))
        rows = distinct_rows(features, y, codes, self._has_discrete_targets)
        grouping = find_grouping(rows, self._encoder) if codes is None else given_grouping(rows, self._encoder.columns)
        random = check_random_state(self.random_state)

        has_known_groups = grouping is None or bool(grouping.key)
        self._stack, has_deep = self._fit_stack(
            rows._replace(groups=None) if has_known_groups else rows, scales, random
        )
        self._groups = grouping and self._fit_new_groups(rows, grouping, scales, random)
        self._show_evidence_members()
        # Rounded outwards, since the least and the greatest value each belong to a training row.
        ranges = ((GRID_STEPS * rows.x.amin(0)).floor() / GRID_STEPS, (GRID_STEPS * rows.x.amax(0)).ceil() / GRID_STEPS)
        self._ranges = ranges if has_deep else None

    def _fit_stack(self, rows: Rows, scales: Scales, random: Any, steps: int | None = None) -> tuple[Stack, bool]:
        """Return the members for these rows, and whether deep ones were tried."""
        long_columns = [own for own in self._encoder.long_columns if rows.cells[:, own.column].any()]
        stacker = Stacker(rows, self, random, long_columns)
        shuffled = rows.take(stacker.order[:SHUFFLED_ROWS])
        candidates = scales(rows)
        stack = stacker.fit(candidates, steps).with_effects(shuffled.x, shuffled.cells, self._encoder.owners)
        stack = stack.with_average_effects(self._encoder.constant_columns)
        if not self.calibrate:
            return stack, stacker.has_deep
        stack, has_right_mean = with_mean_matched(stack, rows.take(stacker.order[:GAP_ROWS]))
        plain = [scale for scale in candidates if scale.name == "real"]
        if has_right_mean or stack.scale.name == "real" or not plain:
            return stack, stacker.has_deep
        # The logarithms had the better density, but their upper tail is wrong.
        return self._fit_stack(rows, lambda _: plain, random, steps)

    def _fit_new_groups(self, rows: Rows, grouping: Grouping, scales: Scales, random: Any) -> NewGroups:
        groups = NewGroups(int(grouping.codes.max()) + 1, grouping.was_given)
        if not grouping.key:
            return groups
        x, _, cells = anonymous(rows.features, self._encoder, grouping.key)
        with collect_warnings():  # the first stack has given those that the table calls for
            stack = self._fit_stack(
                rows._replace(x=x, cells=cells, groups=grouping.codes), scales, random, new_group_steps()
            )[0]
        return dataclasses.replace(groups, known=Fingerprints.of(grouping.key, rows.cells), stack=stack)

    def _show_evidence_members(self) -> None:
        evidence = self._stack.evidence
        self.posteriors_: list[LaplacePosterior] = list(evidence.posteriors) if evidence else []
        self.calibration_: Calibration = evidence.calibration if evidence else UNCALIBRATED

    # Results

    @property
    def relevance_(self) -> dict[str, float]:
        """By column: how far the predictions move when it is shuffled, from 0 to 1 for the column that moves most."""
        check_is_fitted(self, "posteriors_")
        effects = self._stack.effects.on_mean.sqrt()
        shares = effects / effects.max().clamp(min=1e-300)
        return {column.name: share for column, share in zip(self._encoder.columns, shares.tolist())}

    def _read_table(self, X: Any) -> list[Values]:
        """Return X's columns, in the order of the fit's."""
        check_is_fitted(self, "posteriors_")
        table = read_columns(X)
        has_names = column_names(X) is not None
        if has_names and self._columns:
            return self._encoder.by_name(table)
        if has_names or self._columns or len(table) != self.n_features_in_:
            validate_data(self, X if has_names else np.empty((0, len(table))), reset=False, skip_check_array=True)
        return table

    def _features(self, X: Any) -> Features:
        table = self._read_table(X)
        return self._encoder(table)

    def _routes(self, features: Features) -> tuple[list[tuple[Stack, Features, Tensor]], Tensor]:
        """Return each stack that has any rows, with those and their newness, and which rows [n] are of new groups."""
        groups = self._groups
        is_new = groups.is_new(features) if groups else torch.zeros(len(features.x), dtype=torch.bool, device=CPU)
        parts = [(self._stack, features)]
        if groups and groups.known and groups.stack and is_new.any():
            new = anonymous(features.take(is_new), self._encoder, groups.known.columns)
            parts = [(self._stack, features.take(~is_new)), (groups.stack, new)][bool(is_new.all()) :]
        return [(stack, own, novelty(own, self._encoder.owners, self._ranges)) for stack, own in parts], is_new

    @on_cpu()
    def _by_row(self, features: Features, answer: Callable[[Stack, Features, Tensor], Tensor]) -> Tensor:
        """Return the answer [n, ...] that its own stack gives for each row."""
        routes, is_new = self._routes(features)
        answers = [answer(*route) for route in routes]
        return answers[0] if len(answers) == 1 else in_given_order(answers, is_new)

    def _in_batches(self, X: Any, answer: Callable[..., Tensor]) -> Tensor:
        """Return `_by_row` for X, a batch of rows at a time. `answer` is also given `progress`."""
        table = self._read_table(X)
        rows = len(table[0].array)
        step = batch_rows(4 * len(self._encoder.owners) + 256 * self._stack.scale.outputs, CPU)
        is_long = rows > step
        batches = self._encoder.batches(table, step)
        bar = progress_bar("Predicting", self.verbose and is_long, batches, total=math.ceil(rows / step))
        progress = bool(self.verbose) and not is_long
        return concatenate((self._by_row(own, partial(answer, progress=progress)) for own in bar), rows)

    def _from_predictive(self, X: Any, answer: Callable[[Predictive], Tensor]) -> Tensor:
        """Return the answer [rows, ...] of X's predictive, which is never held for more than a batch of rows."""
        return self._in_batches(X, lambda stack, *rows, progress: answer(stack.predictive(*rows, progress)))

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
        features = self._features(X)
        with on_cpu():
            return marked(self._encoder, features)

    def on_standardised(self, x: Tensor) -> list[Tensor]:
        """Return what `export`'s module does for `standardise(X)`, by steps that do not depend on the values."""

        def answers(stack: Stack, features: Features) -> list[Tensor]:
            newness = novelty(features, self._encoder.owners, self._ranges)
            if stack.scale.likelihood.is_classification:
                return [stack.predictive(features, newness, False).probs]
            return list(stack.moments(features, newness, False, with_std=True).unbind(1))

        features = unmarked(self._encoder, x)
        found = answers(self._stack, features)
        groups = self._groups
        if not (groups and groups.known and groups.stack):
            return found
        of_new = answers(groups.stack, anonymous(features, self._encoder, groups.known.columns))
        return [new.where(groups.is_new(features)[:, None], known) for new, known in zip(of_new, found)]

    def probe_rows(self, count: int) -> Tensor:
        """Return arbitrary standardised rows, inside the training rows' range and beyond it."""
        check_is_fitted(self, "posteriors_")
        noise = fixed_noise(self._encoder.standardizer.mean, count, len(self._encoder.owners))
        return noise * torch.linspace(0.2, 3, count, device=CPU)[:, None]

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
        with on_cpu():
            routes, is_new = self._routes(self._features(X))
            parts = [stack.predictive(own, newness, bool(self.verbose)) for stack, own, newness in routes]
        return RoutedPredictive(parts, is_new) if len(parts) > 1 else parts[0]

    @on_cpu()
    def measurements(self, X: Any) -> list[tuple[float, Measurements]]:
        """Return what `select` needs: the possible measurements at X, of each member with its weight."""
        return self._stack.mixture.measurements(self._features(X))

    def asked(self, X: Any, options: dict[str, Any]) -> AskedTable:
        """Return what `effect` and `total` need of the rows of X."""
        table = self._read_table(X)
        asked = AskedTable(X, table, options, self._encoder, self._stack, self._groups, self._ranges)
        asked.labels = self.classes_.tolist() if self.has_class_labels else None
        return asked

    def read_dates(self, x: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """If the fit's only column held dates, return those of `x` [n], and `x` as an array [n, 1] of objects."""
        column, *others = self._encoder.columns
        if others or not isinstance(column, DateColumn):
            return None
        cells = np.asarray(x)
        cells = (cells.astype(DATE) if cells.dtype.kind == "M" else cells).astype(object).reshape(len(cells), -1)
        return column.read(read_columns(cells)[0]._replace(name=column.name)).array, cells

    @property
    def member_likelihood(self) -> Likelihood:
        """The kind of likelihood that the members were fitted with, on the scale of their own targets."""
        return self._stack.scale.likelihood

    @property
    def has_class_labels(self) -> bool:
        """Whether y was one column of labels, for which `predictive` gives indices into `classes_`."""
        return hasattr(self, "classes_") and self._label_type is None

    def __str__(self) -> str:
        if not hasattr(self, "posteriors_"):
            return repr(self)
        lines = [repr(self), f"  target    {self._stack.scale}", f"  networks  {self._stack}"]
        if self._groups is not None:
            lines.append(f"  groups    {self._groups.describe(self._encoder)}")
        lines.append("  columns, with their relevance")
        with_effects = [levels.column for levels in getattr(self._stack.other, "levels", ())]
        names = [repr(column.name) for column in self._encoder.columns]
        width = max(map(len, names))
        for index, (relevance, column) in enumerate(zip(self.relevance_.values(), self._encoder.columns)):
            effects = "; each level has an effect of its own" * (index in with_effects)
            lines.append(f"    {names[index]:<{width}}  {relevance:.2f}  {column}{effects}")
        return "\n".join(lines)

    # Saving

    def to_state(self) -> State:
        check_is_fitted(self, "posteriors_")
        parts = {"encoder": self._encoder.to_state(), "groups": self._groups and self._groups.to_state()}
        return super().to_state() | self._stack.to_state() | parts

    @classmethod
    @on_cpu()
    def from_state(cls, state: State, user_code: UserCode) -> Self:
        fitted = {
            name: own for name, own in state["fitted"].items() if name not in ("inputs", "targets", "deep_weight")
        }
        estimator = super().from_state(state | {"fitted": fitted}, user_code)
        estimator.restore_members(state, user_code)
        return estimator

    def restore_members(self, state: State, user_code: UserCode) -> None:
        """Read the entries that `to_state` adds to the parameters and the plain fitted attributes."""
        # Formats 1 and 2 have these among the fitted attributes alone.
        state = {"calibration": self.calibration_, "deep_weight": state["fitted"].get("deep_weight")} | state
        self._groups = state.get("groups") and NewGroups.from_state(state["groups"], user_code)
        if "inputs" in state["fitted"]:
            self._restore_format_1(state, user_code)
        else:
            self._encoder = Encoder.from_state(state["encoder"])
            self._stack = Stack.from_state(state, user_code)
        self._show_evidence_members()

    def _restore_format_1(self, state: State, user_code: UserCode) -> None:
        """Fill in what an estimator of format 1 lacks. Its columns are numbers, and its members of one kind."""
        inputs = Standardizer(*state["fitted"]["inputs"])
        names = self._columns or [f"x{index}" for index in range(len(inputs.mean))]
        columns = [NumberColumn(name, (mean,)) for name, mean in zip(names, inputs.mean.tolist())]
        self._encoder = Encoder(columns, inputs)
        self._ranges = None
        if (targets := state["fitted"].get("targets")) is not None:
            scale: Scale = Real(len(targets[0]), Standardizer(*targets))
        else:
            scale = (Classes if self.has_class_labels else Labels)(len(self.classes_))
        stack = Stack.from_state(state | {"scale": (scale.name, scale.to_state()), "effects": None}, user_code)
        self._stack = stack.with_effects(None, inputs.mean[None], self._encoder.owners)
        self._stack.effects.on_mean.mul_(inputs.scale != 0)
