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
from laplacebnn.optimize.least_squares import THE_CURVE, point_objective
from laplacebnn.optimize.objective import Objective
from laplacebnn.optimize.points import PointObjective
from laplacebnn.optimize.trust_region import holding, search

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
    precision = quadratic.precision
    assert isinstance(precision, NamedPrecision)
    gaussian = precision.named_gaussian
    center, root = (own[None].cpu().numpy() for own in (gaussian.center, gaussian.root))
    profiler = Profiler(
        point_objective(objective, quadratic.model), THE_CURVE, center, root, np.array([quadratic.error])
    )
    usual, highest = special.stdtrit(dof, [0.975, (1 + HIGHEST_LEVEL) / 2])
    (is_skewed,) = profiler.are_skewed(usual, 1 - LEAST_DIFFERENCE, 1 + LEAST_DIFFERENCE)
    skewed = sorted({*always, *np.flatnonzero(is_skewed).tolist()})
    return tuple(profiler.trace(index, sign, highest) for index in skewed for sign in (-1, 1))


class Profiler:
    """The profiles of the curves `which` [B] of an objective.

    Parameters
    ----------
    centers : ndarray [B, size]
        Their modes.
    roots : ndarray [B, size, size]
        Square roots of their covariances.
    at_modes : ndarray [B]
        E at the modes.
    """

    def __init__(
        self, objective: PointObjective, which: ndarray, centers: ndarray, roots: ndarray, at_modes: ndarray
    ) -> None:
        self._objective = objective
        self._which = which
        self._centers = centers
        self._at_modes = at_modes
        covariances = roots @ roots.transpose(0, 2, 1)
        self._std = np.sqrt(np.einsum("bii->bi", covariances))
        #: How the Gaussian's best point moves for each standard deviation of each coordinate, [B, size, size].
        self._directions = covariances / self._std[..., None]
        #: The distances to the lower and the upper bounds, in standard deviations, [2, B, size].
        self._rooms = abs(np.array(objective.bounds)[:, None] - centers) / self._std

    def _taus(self, values: ndarray, curves: ndarray) -> ndarray:
        return np.sqrt(2 * np.maximum(values - self._at_modes[curves], 0))

    def _best(self, curves: ndarray, held: ndarray, guesses: ndarray, previous: ndarray) -> tuple[ndarray, ndarray]:
        """Return the best points that have the `held` coordinate [b] of the `guesses`, and their taus.

        `previous` has a second start for each.
        """
        objective = self._objective
        which = self._which[curves]
        guesses = guesses.clip(*objective.bounds)
        is_held = held[:, None] == np.arange(guesses.shape[1])
        start = objective.linearise(guesses, which)
        if (fails := start.value == math.inf).any():
            start.put(fails, objective.linearise(np.where(is_held, guesses, previous)[fails], which[fails]))
        sizes = np.maximum(10 * self._std[curves], abs(guesses - previous))
        bounds = holding(is_held, guesses, objective.bounds)
        found = search(objective.of_curves(which), start, sizes, bounds, 30, tolerance=0.005).system
        return found.point, self._taus(found.value, curves)

    def are_skewed(self, quantile: float, least: float, most: float) -> ndarray:
        """Return for which coordinates [B, size] tau over the Gaussian's is below `least` or above `most`.

        It is taken at `quantile` standard deviations on either side, or short of a bound.
        """
        reaches = np.minimum(quantile, 0.9 * self._rooms)
        # Within rounding of the mode nothing can be seen.
        sides, curves, held = ((reaches >= 1) & (self._std >= 1e-12 * abs(self._centers))).nonzero()
        skewed = np.zeros(self._std.shape, dtype=bool)
        if not len(curves):
            return skewed
        reach = reaches[sides, curves, held]
        points = self._centers[curves] + ((2 * sides - 1) * reach)[:, None] * self._directions[curves, held]
        clipped = points.clip(*self._objective.bounds)
        is_inside = (points == clipped).all(1)
        # One value of E on the straight line clears most coordinates. A valley that bends needs the search.
        ratios = self._taus(self._objective.values(clipped, self._which[curves]), curves) / reach
        (unclear,) = (~(is_inside & (ratios > (1 + least) / 2) & (ratios < (1 + most) / 2))).nonzero()
        if len(unclear):
            curves, held = curves[unclear], held[unclear]
            ratios = self._best(curves, held, points[unclear], self._centers[curves])[1] / reach[unclear]
            # Another parameter's bound makes a profile steeper, without any skew in the posterior.
            differs = (ratios < least) | (is_inside[unclear] & (ratios > most))
            skewed[curves[differs], held[differs]] = True
        return skewed

    def trace(self, index: int, sign: int, highest: float) -> Profile:
        """Follow one side of the first curve's profile until tau is `highest`, by steps that raise it moderately."""
        end = min(self._rooms[int(sign > 0), 0, index], FARTHEST)
        direction = sign * self._directions[:1, index]
        point = self._centers[:1]
        distances = [0.0]
        taus = [0.0]
        done = tau = 0.0
        step = 0.5
        for _ in range(80):
            if done >= end or taus[-1] >= highest:
                break
            step = min(step, end - done)
            wanted = max(0.6, 0.3 * tau)
            found, (next_tau,) = self._best(THE_CURVE, np.array([index]), point + step * direction, point)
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
        std = float(self._std[0, index])
        equivalents = [float(std * value) for value in taus]
        return Profile(index, sign, [float(std * value) for value in distances], equivalents, bool(taus[-1] < highest))
