"""Corrections to the linearised predictive. They hold plain numbers, so they compare, save and move as they are."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from laplacebnn.core.saving.serialize import SAVED_IF_SET, loadable_option, option_fields


def as_columns(x: Tensor) -> Tensor:
    """Return a table of inputs in float64, with its columns on the last axis even if it has only one."""
    return (x[:, None] if x.ndim == 1 else x).double()


def hat_functions(values: Tensor, knots: Tensor) -> Tensor:
    """Return the weights [..., K] that interpolate linearly between K rising knots, and are constant beyond them."""
    passed = ((values[..., None] - knots[:-1]) / knots.diff()).clamp(0, 1)
    ones = torch.ones_like(passed[..., :1])
    return -torch.cat([ones, passed, 0 * ones], -1).diff()


@loadable_option
@dataclass(frozen=True)
class Widening:
    """Beyond each end of each input's range, each output has a further slope, which is Gaussian with mean 0.

    Attributes
    ----------
    low, high : tuple of float
        The ends of the D inputs' range over the training rows.
    slopes : tuple of tuple of float
        The standard deviations [D, C] of the slopes.
    """

    low: tuple[float, ...] = field(repr=False)
    high: tuple[float, ...] = field(repr=False)
    slopes: tuple[tuple[float, ...], ...] = field(repr=False)

    def basis(self, x: Tensor) -> Tensor:
        """Return how far each of 2 D standard normal numbers moves each output, [..., C, 2 D]. It is 0 in the range."""
        x = as_columns(x)
        distances = torch.cat([x.new_tensor(self.low) - x, x - x.new_tensor(self.high)], -1).relu()
        return distances[..., None, :] * x.new_tensor(self.slopes).repeat(2, 1).T


@loadable_option
@dataclass(frozen=True)
class NoiseTerm:
    """A term of the logarithm of one output's noise variance, piecewise linear in one input or in the output.

    Attributes
    ----------
    output : int
    column : int or None
        The input, or None for the predicted output itself.
    knots, values : tuple of float
        The term has these values at the knots, and is constant beyond them.
    """

    output: int
    column: int | None
    knots: tuple[float, ...]
    values: tuple[float, ...]

    def __call__(self, x: Any, output: Tensor) -> Tensor:
        along = output[..., self.output].double() if self.column is None else as_columns(x)[..., self.column]
        return hat_functions(along, along.new_tensor(self.knots)) @ along.new_tensor(self.values)


@loadable_option
@dataclass(frozen=True)
class Noise:
    """The variance that takes the place of 1/beta: each output's level, times the exponential of its terms."""

    levels: tuple[float, ...]
    terms: tuple[NoiseTerm, ...] = ()

    def profile(self, x: Any, output: Tensor) -> Tensor:
        """Return the factor on the levels at these rows, in the shape of their `output`."""
        logs = torch.zeros_like(output, dtype=torch.float64)
        units = torch.eye(len(self.levels), device=output.device)
        for term in self.terms:
            logs = logs + term(x, output)[..., None] * units[term.output]
        return logs.exp()

    def variances(self, x: Any, output: Tensor) -> Tensor:
        """Return the noise's variance at these rows, in the shape of their `output`."""
        return self.profile(x, output) * output.new_tensor(self.levels, dtype=torch.float64)

    def __str__(self) -> str:
        text = "noise scale " + ", ".join(f"{level**0.5:.3g}" for level in self.levels[:6])
        if len(self.levels) > 6:
            text += " and more"
        causes = ("the prediction" if term.column is None else f"input {term.column}" for term in self.terms)
        return f"{text}, varying with {' and '.join(dict.fromkeys(causes))}" if self.terms else text


class RowCorrections(NamedTuple):
    """What a calibration changes at some rows. The function becomes y(x, w_MAP) + scale J (w - w_MAP) + basis u.

    Attributes
    ----------
    scale : Tensor [n, ..., C]
    basis : Tensor [n, ..., C, K]
        Each output has K standard normal numbers u of its own, which all rows share. K may be 0.
    noise : Tensor [n, ..., C] or None
        The variance that takes the place of 1/beta.
    """

    scale: Tensor
    basis: Tensor
    noise: Tensor | None


@loadable_option
@dataclass(frozen=True)
class Calibration:
    """A correction to the linearised predictive.

    Attributes
    ----------
    temperature : float
        For classes, the factor on the logits.
    spread, dof : float
        For Gaussian noise, the predictive becomes a Student-t with `dof` degrees of freedom, whose squared scale is
        `spread` times the Gaussian's variance. In a prediction of dependent rows, `dof` has one entry for each.
    noise : Noise or None
        What takes the place of 1/beta. Where it is above its level, J A^-1 J' grows by the same factor.
    epistemic : float
        The factor on J A^-1 J'.
    widening : Widening or None
        What is added to the function's variance beyond the range of the inputs.
    """

    temperature: float = 1.0
    spread: float = 1.0
    dof: Any = math.inf
    noise: Noise | None = field(default=None, metadata=SAVED_IF_SET)
    epistemic: float = field(default=1.0, metadata=SAVED_IF_SET)
    widening: Widening | None = field(default=None, metadata=SAVED_IF_SET)

    @property
    def variance_factor(self) -> float:
        """The factor on the Gaussian's variance. A Student-t's is its squared scale times dof / (dof - 2)."""
        return self.spread / (1 - 2 / self.dof) if self.dof > 2 else math.inf

    @property
    def of_targets(self) -> "Calibration":
        """The part that an `OutputMixture` applies. The rest is in `at`."""
        return Calibration(self.temperature, self.spread, self.dof)

    @property
    def corrects_rows(self) -> bool:
        """Whether `at` changes anything."""
        return self != self.of_targets

    def at(self, x: Any, output: Tensor) -> RowCorrections:
        """Return the corrections, in float64, for a batch `x` on which the network gives `output`."""
        factor = torch.full_like(output, self.epistemic, dtype=torch.float64)
        basis = factor.new_zeros(*output.shape, 0) if self.widening is None else self.widening.basis(x)
        if self.noise is None:
            return RowCorrections(factor.sqrt(), basis, None)
        noise = self.noise.variances(x, output)
        # The fit took all rows as equally noisy. So it errs more where they are noisier, but hardly less elsewhere.
        growth = (noise / noise.new_tensor(self.noise.levels)).clamp(min=1)
        return RowCorrections((factor * growth).sqrt(), basis, noise)

    def __repr__(self) -> str:
        return f"Calibration({', '.join(f'{name}={value!r}' for name, value in option_fields(self).items())})"

    def __str__(self) -> str:
        parts = []
        if self.temperature != 1:
            parts.append(f"logits times {self.temperature:.3g}")
        if self.noise is not None:
            parts.append(str(self.noise))
        if self.epistemic != 1:
            parts.append(f"epistemic variance times {self.epistemic:.3g}")
        if self.dof < math.inf:
            parts.append(f"Student-t with {self.dof:.3g} degrees of freedom")
        if self.spread != 1 and not math.isclose(self.variance_factor, 1):
            parts.append(f"squared scale times {self.spread:.3g}")
        if self.widening is not None:
            parts.append(
                "wider beyond the inputs' range" + ("" if parts else ", and the textbook predictive within it")
            )
        return "; ".join(parts) or "none"


UNCALIBRATED = Calibration()
