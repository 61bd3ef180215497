"""Noise that differs between outputs or varies from row to row, found from the residuals of rows left out.

Each departure from one level must pass a test on the residuals' ranks, which holds whatever their tails.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from scipy import special
from torch import Tensor

from laplacebnn.calibration.fitting import CLEAR_GAIN
from laplacebnn.calibration.sample import on_grid
from laplacebnn.likelihoods.general.calibration import UNCALIBRATED, Calibration, Noise, NoiseTerm, hat_functions

#: The chance that even noise is taken to vary.
FALSE_ALARMS = 1e-3
#: An outlier drags the fit away from its neighbours, which then look noisy. So some term needs this smaller chance
#: if, after all terms, the residuals' variance is more than so many times what their bulk shows.
AMID_OUTLIERS = 1e-7
HEAVY_TAILS = 1.2
#: The most terms for one output, and the fewest rows for any.
MOST_TERMS = 3
LEAST_ROWS = 30
#: A term's knots are this many quantiles of its column in the test, and up to this many once it is accepted.
TEST_KNOTS = 4
MOST_KNOTS = 8
#: The prior precision of the change in a term from one knot to the next.
SMOOTHING = 1.0
#: The degrees of freedom of the Student-t by which terms are fitted, so that an outlier makes no bump.
DOF = 8.0
#: The largest share of a trained network's variance that is taken as epistemic.
MOST_EPISTEMIC = 0.5
#: The nats for each target that a trained network's rescaling must gain.
WORTHWHILE = 0.01


class Residuals(NamedTuple):
    """Training rows, each predicted as if left out. All but `x` are [n, C].

    Attributes
    ----------
    x : Tensor [n, D] or None
        The inputs, if they are a table.
    outputs : Tensor
        The network's own outputs.
    squares, variances : Tensor
        The squared residuals, and the variances J A^-1 J' of the predictions.
    weights : Tensor
    """

    x: Tensor | None
    outputs: Tensor
    squares: Tensor
    variances: Tensor
    weights: Tensor

    def mean(self, values: Tensor, dim: int | None = None) -> Tensor:
        """Return the weighted mean of values [n, C], over the rows or over all."""
        return (self.weights * values.where(self.weights > 0, 0)).sum(dim) / self.weights.sum(dim)

    def predicted_squares(self, calibration: Calibration) -> Tensor:
        """Return the variance of each residual under a calibration that has a noise."""
        scale, _, noise = calibration.at(self.x, self.outputs)
        assert noise is not None
        return noise + scale.square() * self.variances

    def loss(self, calibration: Calibration) -> float:
        """Return the mean negative log-likelihood of a residual, but for a constant."""
        predicted = self.predicted_squares(calibration)
        return float(self.mean(predicted.log() + self.squares / predicted)) / 2

    def by_output(self, values: Tensor) -> list[Tensor]:
        """Return each output's column of values [n, C], without the targets that do not count."""
        return [column[weights > 0] for column, weights in zip(values.T, self.weights.T)]


def fit_noise(residuals: Residuals, noise: Tensor, leverage: float | None) -> Calibration:
    """Return the noise and the epistemic factor that the residuals plainly call for, if any.

    Parameters
    ----------
    noise : Tensor [1] or [C]
        1/beta.
    leverage : float or None
        A trained network's mean leverage. Only such a network's variance is rescaled as a whole.
    """
    sizes = residuals.mean(residuals.squares, 0)
    if not (sizes > 0).all():
        return UNCALIBRATED
    textbook = _with_levels(noise.expand(len(sizes)))
    calibration = textbook
    ratios = residuals.squares / residuals.predicted_squares(textbook)
    if len(noise) == 1 and _outputs_differ(residuals.by_output(ratios)):
        calibration = _with_levels(noise * sizes / residuals.mean(residuals.squares))
    if leverage is not None:
        trial = _rescaled(residuals, _divided(residuals, calibration, min(leverage, MOST_EPISTEMIC)))
        least_gain = max(WORTHWHILE, CLEAR_GAIN / int(residuals.weights.count_nonzero()))
        if residuals.loss(trial) < residuals.loss(calibration) - least_gain:
            return _rescaled(residuals, _with_terms(residuals, trial))
    calibration = _with_terms(residuals, calibration)
    return UNCALIBRATED if calibration == textbook else calibration


def _with_levels(levels: Tensor, epistemic: float = 1.0) -> Calibration:
    return Calibration(noise=Noise(tuple(levels.tolist())), epistemic=epistemic)


def _divided(residuals: Residuals, calibration: Calibration, share: float) -> Calibration:
    """Return levels and a factor by which this share of a typical row's variance is epistemic.

    In a linear model that share is the row's leverage.
    """
    assert calibration.noise is not None
    levels = residuals.squares.new_tensor(calibration.noise.levels)
    typical = float(torch.cat(residuals.by_output(residuals.variances / levels)).median())
    return _with_levels((1 - share) * levels, share / typical if typical > 0 else 1.0)


def _rescaled(residuals: Residuals, calibration: Calibration) -> Calibration:
    """Return the calibration with all its variances times the likeliest factor."""
    return scaled(calibration, float(residuals.mean(residuals.squares / residuals.predicted_squares(calibration))))


def scaled(calibration: Calibration, factor: float) -> Calibration:
    """Return the noise and the epistemic factor of a calibration, both times `factor`."""
    assert calibration.noise is not None
    noise = replace(calibration.noise, levels=tuple(factor * level for level in calibration.noise.levels))
    return Calibration(noise=noise, epistemic=factor * calibration.epistemic)


def _with_terms(residuals: Residuals, calibration: Calibration) -> Calibration:
    """Return the calibration with any terms that each output's noise has."""
    assert calibration.noise is not None
    ratios = residuals.squares / residuals.predicted_squares(calibration)
    terms = []
    for output, counted in enumerate(residuals.weights.T > 0):
        columns: dict[int | None, Tensor] = {} if residuals.x is None else dict(enumerate(residuals.x[counted].T))
        columns[None] = residuals.outputs[counted, output]
        terms += _fit_terms(ratios[counted, output], columns, output, ratios.shape[1])
    return replace(calibration, noise=replace(calibration.noise, terms=tuple(terms)))


def _scores(squares: Tensor) -> Tensor:
    """Return the ranks of squared residuals [n] as half-normal scores, with mean 0 and variance 1."""
    _, groups, ties = squares.unique(return_inverse=True, return_counts=True)
    ranks = (ties.cumsum(0) - (ties - 1) / 2)[groups].double()
    scores = torch.special.ndtri((1 + ranks / (len(ranks) + 1)) / 2)
    return (scores - scores.mean()) / scores.std().clamp(min=1e-9)


def _p_value(scores: Tensor, basis: Tensor) -> float:
    """Return the chance that a basis [n, K], which spans the constant, explains so much of scores in random order."""
    sums = scores @ basis
    explained = sums @ torch.linalg.pinv(basis.T @ basis, hermitian=True) @ sums
    return float(special.chdtrc(basis.shape[1] - 1, max(0.0, float(explained))))


def _knots(values: Tensor, count: int) -> Tensor:
    """Return up to so many distinct quantiles. The outer ones have rows beyond them, so that none rests on a few."""
    levels = torch.linspace(0.02, 0.98, count, dtype=values.dtype, device=values.device)
    return on_grid(values.quantile(levels, interpolation="nearest"), values).unique()


def _outputs_differ(squares: list[Tensor]) -> bool:
    """Return whether the outputs, with these squared residuals, plainly differ in their noise."""
    if len(squares) == 1:
        return False
    basis = torch.block_diag(*(torch.ones_like(own)[:, None] for own in squares))
    return _p_value(_scores(torch.cat(squares)), basis) < FALSE_ALARMS


def _fit_terms(squares: Tensor, columns: dict[int | None, Tensor], output: int, outputs: int) -> list[NoiseTerm]:
    """Return the terms of the log variance of one of several outputs. There are none unless it plainly varies.

    Parameters
    ----------
    squares : Tensor [n]
        The squared residuals, each divided by the variance that even noise would give it.
    columns : dict
        The values [n] that a term may follow, by `NoiseTerm.column`.
    """
    if len(squares) < LEAST_ROWS or not squares.median() > 0:
        return []
    knots = {name: _knots(values, TEST_KNOTS) for name, values in columns.items()}
    candidates = {name: hat_functions(columns[name], own) for name, own in knots.items() if len(own) > 1}
    squares = squares / squares.mean()
    remaining = squares
    bases: dict[int | None, Tensor] = {}
    values = squares[:0]
    least_chance = 1.0
    while candidates and len(bases) < MOST_TERMS:
        scores = _scores(remaining)
        p_values = {name: _p_value(scores, basis) for name, basis in candidates.items()}
        best = min(p_values, key=p_values.__getitem__)
        chance = p_values[best] * len(candidates) * outputs
        if chance > FALSE_ALARMS:
            break
        least_chance = min(least_chance, chance)
        del candidates[best]
        knots[best] = _knots(columns[best], min(MOST_KNOTS, max(TEST_KNOTS, round(len(squares) ** 0.4))))
        bases[best] = hat_functions(columns[best], knots[best])
        values = _regress(squares, list(bases.values()))
        remaining = squares / (torch.cat(list(bases.values()), 1) @ values).exp()
    bulk = remaining.quantile(0.75) / special.chdtri(1, 0.25)
    if not bases or (least_chance > AMID_OUTLIERS and remaining.mean() > HEAVY_TAILS * bulk):
        return []
    values = values + math.log(remaining.mean()) / len(bases)  # from the Student-t's scale to the variance
    by_term = zip(bases, values.split([basis.shape[1] for basis in bases.values()]))
    return [NoiseTerm(output, name, tuple(knots[name].tolist()), tuple(own.tolist())) for name, own in by_term]


def _regress(squares: Tensor, bases: list[Tensor]) -> Tensor:
    """Return the most probable values at all the knots, for a log squared scale that is the sum of the terms."""
    design = torch.cat(bases, 1)
    changes = torch.block_diag(*(torch.ones_like(basis[0]).diag().diff(dim=0) for basis in bases))
    prior = SMOOTHING * changes.T @ changes
    # Fisher scoring. The terms share their constant, so the curvature is singular.
    covariance = torch.linalg.pinv(design.T @ design / 2 + prior, hermitian=True)
    values = design.new_zeros(design.shape[1])
    for _ in range(40):
        ratios = squares / (design @ values).exp()
        score = ((DOF + 1) * ratios / (DOF + ratios) - 1) / 2
        values = values + covariance @ (score @ design - prior @ values)
    return values
