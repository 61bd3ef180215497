"""Profiles of a curve's error E: its least value over the other coordinates, as one of them leaves the mode.

Where E has risen by tau^2 / 2, the coordinate is as unlikely as a Gaussian at tau standard deviations. An interval
ends where tau is the Student-t quantile. With flat priors and an estimated beta, that is the interval of the F test.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy import interpolate, special

from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.curvature.structures.named import NamedPrecision
from laplacebnn.optimize.least_squares import PointObjective, holding, search
from laplacebnn.optimize.objective import Objective

#: A coordinate is profiled if tau, at an end of its symmetric 95% interval, is off by more than this share.
LEAST_DIFFERENCE = 0.1
#: A profile is traced to the end of the interval of this level, or until it is so many standard deviations long.
HIGHEST_LEVEL = 0.999
FARTHEST = 1e4


class Profile(NamedTuple):
    """One side of one coordinate's profile.

    Attributes
    ----------
    coordinate, sign : int
    distances : sequence of float
        Rising distances from the mode, from 0.
    equivalents : sequence of float
        tau times the standard deviation: the distances at which a Gaussian falls as far. Unlike tau, these do not
        change with beta where the priors are flat.
    is_open : bool
        Whether E stopped rising, or a bound was met, so that nothing limits a wider interval.
    """

    coordinate: int
    sign: int
    distances: Sequence[float]
    equivalents: Sequence[float]
    is_open: bool

    def stretched(self, factor: float) -> "Profile":
        """Return the profile of the same shape, whose standard deviation is `factor` times as large."""
        distances, equivalents = factor * np.array([self.distances, self.equivalents])
        return self._replace(distances=distances.tolist(), equivalents=equivalents.tolist())

    def distance(self, equivalents: ndarray) -> ndarray:
        """Return how far the profile goes to fall as a Gaussian does at these distances."""
        known = np.array(self.equivalents)
        if len(known) == 1:
            return np.where(equivalents > 0, math.inf, 0)
        curve = interpolate.PchipInterpolator(known / known[-1], self.distances)
        shares = equivalents / known[-1]
        beyond = math.inf if self.is_open else self.distances[-1] + curve(1, nu=1) * (shares - 1)
        return np.where(shares <= 1, curve(shares.clip(max=1)), beyond)


def find_profiles(
    quadratic: LocalQuadratic, objective: Objective, dof: float, always: Sequence[int]
) -> tuple[Profile, ...]:
    """Return both sides of the coordinates in `always`, and of any whose profile interval is not its symmetric one."""
    profiler = _Profiler(quadratic, objective)
    usual, highest = special.stdtrit(dof, [0.975, (1 + HIGHEST_LEVEL) / 2])
    skewed = [index for index in range(len(profiler.std)) if index in always or profiler.is_skewed(index, usual)]
    return tuple(profiler.trace(index, sign, highest) for index in skewed for sign in (-1, 1))


class _Profiler:
    def __init__(self, quadratic: LocalQuadratic, objective: Objective) -> None:
        precision = quadratic.precision
        assert isinstance(precision, NamedPrecision)
        self._objective = PointObjective(objective, quadratic.model)
        self._center = self._objective.start
        self._at_mode = self._objective.value(self._center)
        self._root = precision.named_gaussian.root.cpu().numpy()
        self.std = np.linalg.norm(self._root, axis=1)

    def _direction(self, index: int, sign: int) -> ndarray:
        """Return how the Gaussian's best point moves, for each standard deviation of this coordinate."""
        return sign * self._root @ (self._root[index] / self.std[index])

    def _room(self, index: int, sign: int) -> float:
        """Return the distance to the bound, in standard deviations."""
        return abs(self._objective.bounds[sign > 0][index] - self._center[index]) / self.std[index]

    def _tau(self, value: float) -> float:
        return math.sqrt(2 * max(value - self._at_mode, 0)) if value < math.inf else math.inf

    def _best(self, index: int, guess: ndarray, previous: ndarray) -> tuple[ndarray, float]:
        """Return the best point that has this coordinate of `guess`, and its tau. `previous` is a second start."""
        bounds = self._objective.bounds
        guess = guess.clip(*bounds)
        is_held = np.arange(len(guess)) == index
        if is_held.all():
            return guess, self._tau(self._objective.value(guess))
        start = self._objective.linearise(guess)
        if start.value == math.inf:
            start = self._objective.linearise(np.where(is_held, guess, previous))
        if start.value == math.inf:
            return guess, math.inf
        sizes = np.maximum(10 * self.std, abs(guess - previous))
        found = search(self._objective.linearise, start, sizes, holding(is_held, guess, bounds), 30, tolerance=0.005)
        return found.system.point, self._tau(found.system.value)

    def is_skewed(self, index: int, quantile: float) -> bool:
        """Return whether tau differs from the Gaussian's at this many standard deviations, on either side."""
        if self.std[index] < 1e-12 * abs(self._center[index]):  # within rounding of the mode nothing can be seen
            return False
        for sign in (-1, 1):
            reach = min(quantile, 0.9 * self._room(index, sign))
            if reach < 1:
                continue
            point = self._center + reach * self._direction(index, sign)
            is_inside = (point == point.clip(*self._objective.bounds)).all()
            # One value of E on the straight line clears most coordinates. A valley that bends needs the search.
            if is_inside and abs(self._tau(self._objective.value(point)) / reach - 1) < LEAST_DIFFERENCE / 2:
                continue
            excess = self._best(index, point, self._center)[1] / reach - 1
            # Another parameter's bound makes a profile steeper, without any skew in the posterior.
            if excess < -LEAST_DIFFERENCE or (is_inside and excess > LEAST_DIFFERENCE):
                return True
        return False

    def trace(self, index: int, sign: int, highest: float) -> Profile:
        """Follow one side of a profile until tau is `highest`, by steps that each raise it by a moderate amount."""
        end = min(self._room(index, sign), FARTHEST)
        direction = self._direction(index, sign)
        point = self._center
        distances = [0.0]
        taus = [0.0]
        done = tau = 0.0
        step = 0.5
        for _ in range(80):
            if done >= end or taus[-1] >= highest:
                break
            step = min(step, end - done)
            wanted = max(0.6, 0.3 * tau)
            found, next_tau = self._best(index, point + step * direction, point)
            if next_tau > tau + 2 * wanted and step > 1e-3 * done:
                # With almost no slope at the mode, a standard deviation can be vastly too long a step.
                step /= 1e6 if next_tau == math.inf and not done else 3
                continue
            # The function may end here, as a root or a logarithm does. That limits every interval.
            next_tau = min(next_tau, 2 * highest)
            direction = (found - point) / step
            point = found
            done += step
            if next_tau > taus[-1] + 1e-6:
                distances.append(done)
                taus.append(next_tau)
            gain = next_tau - tau
            step *= 4 if gain < 0.01 else min(2, wanted / gain)
            tau = next_tau
        std = float(self.std[index])
        equivalents = [float(std * value) for value in taus]
        return Profile(index, sign, [float(std * value) for value in distances], equivalents, bool(taus[-1] < highest))
