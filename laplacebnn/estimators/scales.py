"""The scales on which a target is modelled: real numbers, logarithms, counts, classes or several labels.

Each says what the networks are fitted to, in which forms the deep members are trained, and what a prediction means in
the user's units.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from laplacebnn.calibration.sample import GRID_STEPS
from laplacebnn.core.saving.serialize import State
from laplacebnn.data.targets import Targets
from laplacebnn.estimators.fingerprints import Fingerprints
from laplacebnn.estimators.forms import MODES, Form, Head, OneMode, SeveralModes
from laplacebnn.estimators.preprocessing import Standardizer, canonical_sign, on_grid
from laplacebnn.estimators.ranges import Range
from laplacebnn.estimators.rows import Rows
from laplacebnn.estimators.series import Series
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.bernoulli import Bernoulli
from laplacebnn.likelihoods.categorical import Categorical
from laplacebnn.likelihoods.gaussian import Gaussian, GaussianMixture, noise_scale
from laplacebnn.likelihoods.general.mixture import OutputMixture
from laplacebnn.likelihoods.log_normal import LogScale
from laplacebnn.likelihoods.negative_binomial import NegativeBinomial
from laplacebnn.likelihoods.shaped import Shaped, shifted_logarithms


@dataclass(frozen=True)
class Scale:
    """The base class. By default the networks are fitted to the targets as they are."""

    outputs: int
    #: The name that the regressor's `target` and its summary use.
    name: ClassVar[str]
    #: Whether the targets are real numbers with a noise level.
    has_noise: ClassVar[bool] = False
    #: The likelihood of `for_fitting`'s targets.
    likelihood: ClassVar[Any]
    #: Whether intervals stop at 0 and the mean does not, as in format 2.
    never_negative = False

    def __str__(self) -> str:
        return f"{self.outputs} {self.name}"

    def for_fitting(self, rows: Rows) -> Rows:
        return rows

    def in_user_units(self, mixture: OutputMixture, cells: Tensor) -> OutputMixture:
        """Return the distribution of the user's targets at rows with these `cells`, given that of the fitted ones."""
        return mixture

    def at_unit_size(self) -> tuple["Scale", Standardizer]:
        """Return a scale whose results cannot overflow, and the shift and the factor that turn them into this one's."""
        return self, Standardizer(*torch.tensor([0.0, 1.0], dtype=torch.float64, device="cpu"))

    def output_signs(self, y: Targets) -> Tensor:
        """Return the signs [C] of a network's first outputs, as `Head` has them."""
        return torch.ones(self.outputs)

    def first_outputs(self, y: Targets) -> Tensor:
        """Return the constant outputs that a deep member starts from."""
        return torch.zeros(self.outputs)

    def heads(self, y: Targets) -> list[Head]:
        """Return the forms that the deep members are trained in, for `for_fitting`'s targets."""
        return [Head(Form(self.likelihood), self.first_outputs(y), self.output_signs(y))]

    def mean(self, output: Tensor) -> Tensor:
        """Return the mean of the fitted targets, given outputs [..., C]."""
        return output

    def to_state(self) -> State:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(**state)


@dataclass(frozen=True)
class Classes(Scale):
    name = "classes"
    likelihood = Categorical()

    def first_outputs(self, y: Targets) -> Tensor:
        counts = y.values.bincount(y.row_weights, self.outputs) + 1
        return (counts.log() - counts.log().mean()).float()

    def mean(self, output: Tensor) -> Tensor:
        return output.softmax(-1)


@dataclass(frozen=True)
class Labels(Scale):
    name = "labels"
    likelihood = Bernoulli()

    def mean(self, output: Tensor) -> Tensor:
        return output.sigmoid()


@dataclass(frozen=True)
class Counts(Scale):
    """Counts, with a negative binomial likelihood."""

    name = "count"
    # The deep members are trained at this dispersion, and then choose their own out of fold.
    likelihood = NegativeBinomial(5.0)

    def __str__(self) -> str:
        return "count, with a negative binomial likelihood"

    def for_fitting(self, rows: Rows) -> Rows:
        values = rows.y.values
        _refuse((values < 0) | (values % 1 != 0), rows.y, 'target="count" needs whole numbers from 0')
        return rows

    def first_outputs(self, y: Targets) -> Tensor:
        weight = y.entry_weights
        return (((weight * y.values).sum(0) + 1) / weight.sum(0)).log().float()

    def mean(self, output: Tensor) -> Tensor:
        return output.exp()


@dataclass(frozen=True)
class Real(Scale):
    """Real numbers, standardised, and then perhaps again within each `series`. Only format 2 lacks a `range`."""

    standardizer: Standardizer
    never_negative: bool = False
    range: Range | None = None
    series: Series | None = None
    name = "real"
    has_noise = True

    @classmethod
    def of(cls, y: Targets, target_range: Range, **fields: Any) -> Self:
        unscaled = cls(y.shape[1], Standardizer(y.values[0], y.values[0]), range=target_range, **fields)
        values = unscaled.transformed(y).values
        return replace(unscaled, standardizer=Standardizer.of(values, signed=False, weight=y.entry_weights))

    def transformed(self, y: Targets) -> Targets:
        return y

    @property
    def likelihood(self) -> Likelihood:
        return Gaussian([10.0] * self.outputs)

    def __str__(self) -> str:
        series = "" if self.series is None else f", which each of {len(self.series.means) - 1:,} series has for itself"
        stop = "; never negative, so intervals stop at 0" * self.never_negative
        return f"real, on the plain scale{series}{stop}{self.range or ''}"

    # Fitting

    def for_fitting(self, rows: Rows) -> Rows:
        assert self.range is not None
        y = self.transformed(self.range.with_limits(rows.y))
        shifts, factors = (0, 1) if self.series is None else self.series.at(rows.cells)[:2]
        fields = y.options
        if y.sigma is not None:
            fields["sigma"] = on_grid(self.standardizer._replace(mean=0 * self.standardizer.mean)(y.sigma) / factors)
        values = on_grid((self.standardizer(y.values) - shifts) / factors)
        return rows._replace(y=Targets.unchecked(values, fields, y.may_have_gaps))

    def log_jacobian(self, rows: Rows) -> Tensor:
        """Return ln |d fitted / d y| of each target."""
        factors = 1 if self.series is None else self.series.at(rows.cells)[1]
        return -(noise_scale(*self.standardizer) * factors).log().expand(rows.y.shape)

    def output_signs(self, y: Targets) -> Tensor:
        values = y.values
        return canonical_sign(values, y.entry_weights / y.entry_weights.sum(0)).where(values.any(0), 1).float()

    def heads(self, y: Targets) -> list[Head]:
        signs = self.output_signs(y)
        ends = on_grid(self._standard_ends()).tolist()
        low, high = ((-math.inf,), (math.inf,)) if self.series else map(tuple, ends)
        single = OneMode(
            self.likelihood, low, high, widest=max(1.0, math.ceil(float(y.values.max() - y.values.min()) / 2))
        )
        heads = [Head(single, torch.zeros(2 * self.outputs), torch.cat([signs, signs.abs()]))]
        if self.outputs == 1:
            heads.append(SeveralModes.head(single, y, signs))
        return heads

    def _standard_ends(self) -> Tensor:
        """Return the ends [2, C] of the range, transformed and standardised."""
        assert self.range is not None
        ends = self.range.ends
        standard = self.standardizer(self.transformed(Targets.unchecked(ends)).values)
        return standard.where(self.standardizer.scale != 0, ends.new_tensor([[-math.inf], [math.inf]]))

    # Predicting

    def in_user_units(self, mixture: OutputMixture, cells: Tensor) -> OutputMixture:
        assert isinstance(mixture, GaussianMixture)
        if self.series is not None:
            shifts, factors, is_unknown = self.series.at(cells)
            mixture = mixture.widened(is_unknown.double()).rescaled(shifts, factors)
        if self.range is not None:
            # A mean beyond a bound that no row reached is wrong by that much at least. The clip alone would hide it.
            mean = mixture.output_mean()
            ends = self._standard_ends().where(~self.range.is_on, mean.new_tensor([[-math.inf], [math.inf]]))
            mixture = mixture.widened((mean - mean.clamp(*ends)).square())
        modes = 1 if mixture.log_weights is None else MODES
        return mixture.rescaled(*self.standardizer).under(self._user_likelihood(modes))

    def _user_likelihood(self, modes: int) -> Likelihood:
        if self.range is None or (modes == 1 and self.range.ends.isinf().all()):
            return Gaussian()
        return self._shaped(modes)

    def _shaped(self, modes: int, **of_logs: Any) -> Likelihood:
        assert self.range is not None
        low, high = map(tuple, self.range.ends.tolist())
        return Shaped(low=low, high=high, is_stated=self.range.is_stated, modes=modes, **of_logs)

    def at_unit_size(self) -> tuple[Scale, Standardizer]:
        unit = Standardizer(0 * self.standardizer.mean, torch.ones_like(self.standardizer.scale))
        standard_range = self.range and self.range._replace(ends=self._standard_ends())
        return replace(self, standardizer=unit, range=standard_range), self.standardizer

    def to_state(self) -> State:
        series = self.series and (self.series.levels.to_state(), *self.series[1:])
        parts = {"standardizer": tuple(self.standardizer), "range": self.range and tuple(self.range), "series": series}
        return vars(self) | parts

    @classmethod
    def from_state(cls, state: State) -> Self:
        parts: State = {"standardizer": Standardizer(*state["standardizer"])}
        if state.get("range"):
            parts["range"] = Range(*state["range"])
        if state.get("series"):
            levels, *others = state["series"]
            parts["series"] = Series(Fingerprints(*levels), *others)
        return cls(**(state | parts))


@dataclass(frozen=True)
class Positive(Real):
    """Positive numbers as standardised ln y, or those with zeros as ln(y + `shift`)."""

    shift: tuple[float, ...] = (0.0,)
    #: The largest logarithms.
    top: tuple[float, ...] = (math.inf,)
    name = "positive"

    @classmethod
    def of(cls, y: Targets, target_range: Range, **fields: Any) -> Self:
        scale = super().of(y, target_range, shift=tuple(map(_shift, y.values.T)))
        mean, std = scale.standardizer
        # Rounded, since it belongs to a training row.
        steps = (GRID_STEPS * scale.standardizer.for_fitting(scale.transformed(y).values).amax(0)).ceil()
        return replace(scale, top=tuple((mean + std * steps / GRID_STEPS).tolist()))

    def __str__(self) -> str:
        shift = f" of y + {', '.join(f'{own:.3g}' for own in self.shift[:6])}" * any(self.shift)
        return f"positive, on the log scale{shift}{self.range or ''}"

    def transformed(self, y: Targets) -> Targets:
        return shifted_logarithms(y, y.values.new_tensor(self.shift))

    def log_jacobian(self, rows: Rows) -> Tensor:
        return super().log_jacobian(rows) - self.transformed(rows.y).values

    def _user_likelihood(self, modes: int) -> Likelihood:
        return LogScale() if self.range is None else self._shaped(modes, shift=self.shift, top=self.top)

    def at_unit_size(self) -> tuple[Scale, Standardizer]:
        return Scale.at_unit_size(self)


def _refuse(faults: Tensor, y: Targets, need: str) -> None:
    if faults.any():
        raise ValueError(f"{need}, but y holds {y.values[faults][0]:g}. Choose another target.")


TARGETS = ("auto", "real", "positive", "count")
SCALES: dict[str, type[Scale]] = {scale.name: scale for scale in (Classes, Labels, Counts, Real, Positive)}


def candidate_scales(target: str, bounds: Any, rows: Rows) -> Sequence[Scale]:
    """Return the scales that the regressor's `target` and `bounds` allow for these rows."""
    y = rows.y
    if target == "count":
        return [Counts(y.shape[1])]
    target_range = Range.of(y, bounds, infers=target == "auto")
    if target == "positive":
        _refuse(y.values <= 0, y, 'target="positive" needs values above 0')
        return [Positive.of(y, target_range)]
    real = Real.of(y, target_range)
    if target == "real":
        return [real]
    scales: list[Scale] = [real]
    values = y.values
    # Over less than a factor of 2, the logarithm is too nearly linear to be worth a trial.
    if y.sigma is None and (values >= 0).all() and (values.amax(0) > 2 * values.amin(0)).all():
        scales.append(Positive.of(y, target_range))
    if y.shape[1] == 1 and (series := Series.find(rows.cells, real.standardizer(values)[:, 0])):
        scales.append(replace(real, series=series))
    return scales


def _shift(values: Tensor) -> float:
    """Return 0 for positive values, or else one of the least of them, so that the zeros lie just below the rest."""
    positive = values[values > 0].sort().values
    return float(positive[len(positive) // 10]) if len(positive) < len(values) else 0.0
