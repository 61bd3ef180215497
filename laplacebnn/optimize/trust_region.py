"""A trust-region Levenberg-Marquardt search (Moré 1978), for a few parameters in any units and with bounds.

It runs B searches at once, each of which takes the steps that it would alone, and leaves the others when it is done.
scipy's `least_squares` needs every residual in memory and a sum of squares. This needs only a square root of the
curvature, which adds up over batches and machines, and it takes any likelihood.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy import ndarray

#: By default a search goes on until a step would gain less than this many nats: to 1e-7 standard deviations.
FINE_TOLERANCE = 1e-14
#: A failed step is blamed on any parameter that it changed by more than this many times its size.
WILD_STEP = 1e3
#: With columns of unit length, R'R keeps eight digits if its determinant is above this.
LEAST_DETERMINANT = 1e-8


class LinearSystem(NamedTuple):
    """E around each of B points.

    Attributes
    ----------
    point, gradient : ndarray [B, P]
    value, rounding : ndarray [B]
        E, which is infinite where anything was not finite, and how much of it is rounding.
    root : ndarray [B, K, P]
        R, where R'R stands for the Hessian. Its first P rows are the data's part.
    """

    point: ndarray
    value: ndarray
    rounding: ndarray
    gradient: ndarray
    root: ndarray

    def take(self, index: ndarray) -> "LinearSystem":
        return LinearSystem(*(array[index] for array in self))

    def put(self, index: ndarray, other: "LinearSystem") -> None:
        for array, values in zip(self, other):
            array[index] = values

    @property
    def column_norms(self) -> ndarray:
        return np.sqrt(np.einsum("bkp,bkp->bp", self.root, self.root))

    def gain(self, step: ndarray) -> ndarray:
        """Return the fall in E [B] that the quadratic model predicts for steps [B, P]."""
        change = np.einsum("bkp,bp->bk", self.root, step)
        return -_dot(self.gradient, step) - _dot(change, change) / 2


class SearchResult(NamedTuple):
    """Where each search ended, what a Gauss-Newton step would still gain there in nats [B], and its steps [B]."""

    system: LinearSystem
    remaining: ndarray
    steps: ndarray

    def put(self, index: ndarray, other: "SearchResult") -> None:
        self.system.put(index, other.system)
        self.remaining[index] = other.remaining
        self.steps[index] = other.steps


#: Maps points [b, P], and the searches [b] that they belong to, to E around them.
Linearise: TypeAlias = Callable[[ndarray, ndarray], LinearSystem]
Bounds: TypeAlias = tuple[ndarray, ndarray]


def _dot(first: ndarray, second: ndarray) -> ndarray:
    return np.einsum("bp,bp->b", first, second)


def _damped(root: ndarray, gradient: ndarray, radius: ndarray | float) -> ndarray:
    """Return the steps s [B, P] of length at most `radius` that minimise g's + |R s|^2 / 2."""
    _, singular_values, directions = np.linalg.svd(root, full_matrices=False)
    # The columns have unit length, so a direction with less is lost in the Jacobian's error.
    kept = singular_values > 1e-9 * singular_values[:, :1]
    curvatures = np.where(kept, singular_values**2, 1)
    slopes = np.einsum("bkp,bp->bk", directions, gradient) * kept
    for _ in range(30):
        step = slopes / curvatures
        length = np.sqrt(_dot(step, step))
        is_long = length > 1.1 * radius
        if not is_long.any():
            break
        damping = (length / radius - 1) * length**2 / _dot(step, step / curvatures)  # Newton, on 1 / |s|
        curvatures += np.where(is_long, damping, 0)[:, None]
    return -np.einsum("bk,bkp->bp", step, directions)


def _newton(system: LinearSystem, norms: ndarray, low: ndarray, high: ndarray) -> ndarray:
    """Return the full step in the parameters that no bound holds. `norms` are those of the columns."""
    free = (np.where(system.gradient > 0, low, high) != system.point) & (norms > 0)
    units = np.where(free, 1 / norms, 0)
    root = system.root * units[:, None]
    gradient = system.gradient * units
    gram = root.transpose(0, 2, 1) @ root
    gram.reshape(len(gram), -1)[:, :: gram.shape[1] + 1] = 1
    is_singular = ~(np.linalg.det(gram) > LEAST_DETERMINANT)
    if not is_singular.any():
        return np.linalg.solve(gram, gradient[..., None])[..., 0] * -units
    # The decomposition takes ten times as long, so it is kept for these.
    gram[is_singular] = np.eye(gram.shape[1])
    step = -np.linalg.solve(gram, gradient[..., None])[..., 0]
    step[is_singular] = _damped(root[is_singular], gradient[is_singular], np.inf)
    return step * units


def _room(point: ndarray, scale: ndarray, low: ndarray, high: ndarray) -> ndarray:
    """Return how far a step may go down and up, [2, B, P]."""
    room = np.array([low, high]) - point
    # Unless it is very near, stop short of a bound: a width of 0 would leave other parameters no gradient.
    return np.where(abs(room) * scale > 1e-3, 0.9 * room, room)


def _limited(system: LinearSystem, scale: ndarray, radius: ndarray, room: ndarray) -> ndarray:
    """Return steps within the radius and the room. Parameters that would cross a bound stop, and the rest adapt."""
    free = np.where(system.gradient > 0, room[0], room[1]) != 0
    step = np.zeros_like(scale)
    for _ in range(scale.shape[1]):
        units = free / scale
        moved = np.einsum("bkp,bp->bk", system.root, step * ~free)
        gradient = system.gradient + np.einsum("bk,bkp->bp", moved, system.root)
        step = np.where(free, _damped(system.root * units[:, None], gradient * units, radius) * units, step)
        crosses = (step < room[0]) | (step > room[1])
        if not crosses.any():
            break
        step = step.clip(*room)
        free &= ~crosses
    return step


def holding(held: ndarray, point: ndarray, bounds: Bounds) -> Bounds:
    """Return bounds that keep the `held` coordinates where `point` has them."""
    return np.where(held, point, bounds[0]), np.where(held, point, bounds[1])


class _Searches:
    """The searches that are not yet done. Every array has one row for each."""

    def __init__(self, linearise: Linearise, system: LinearSystem, sizes: ndarray, bounds: Bounds) -> None:
        self._linearise = linearise
        self._is_bounded = bool(np.isfinite(bounds).any())
        self.which = np.arange(len(system.point))
        self.system = system
        self.low, self.high, self.sizes = (np.zeros_like(system.point) + array for array in (*bounds, sizes))
        norms = system.column_norms
        self.newton = _newton(system, norms, self.low, self.high)
        self.remaining = np.where(system.value < np.inf, system.gain(self.newton), np.inf)
        self.is_stuck = system.value == np.inf
        self.has_rescaled = np.zeros_like(self.is_stuck)
        # The trust region is a ball once each parameter is multiplied by the largest norm that its column has had.
        self.scale = np.where(norms > 0, norms, 1)
        reach = norms * self.sizes
        self.radius = np.sqrt(np.maximum(_dot(reach, reach), 1e-4 * self.remaining))

    def keep(self, kept: ndarray) -> None:
        vars(self).update({name: array[kept] for name, array in vars(self).items() if isinstance(array, ndarray)})
        self.system = self.system.take(kept)

    def _proposal(self) -> ndarray:
        """Return the full step wherever the trust region and the bounds allow it."""
        scaled = self.scale * self.newton
        is_far = ~(_dot(scaled, scaled) <= (1.1 * self.radius) ** 2)
        if not (self._is_bounded or is_far.any()):
            return self.newton
        room = _room(self.system.point, self.scale, self.low, self.high)
        is_far |= ((self.newton < room[0]) | (self.newton > room[1])).any(1)
        step = self.newton.copy()
        if is_far.any():
            step[is_far] = _limited(self.system.take(is_far), self.scale[is_far], self.radius[is_far], room[:, is_far])
        return step

    def _at(self, step: ndarray, index: ndarray | slice = slice(None)) -> LinearSystem:
        point = self.system.point[index] + step
        return self._linearise(
            point.clip(self.low[index], self.high[index]) if self._is_bounded else point, self.which[index]
        )

    def _tamed(self, step: ndarray, trial: LinearSystem) -> ndarray:
        """Try again without any parameter that leapt, in the searches whose step failed. It changes `trial` in place.

        A parameter with almost no effect leaps at any radius, so shrinking that would only stop the others.
        """
        system = self.system
        is_wild = abs(step) > WILD_STEP * np.maximum(abs(system.point), np.where(self.sizes > 0, self.sizes, 1))
        (index,) = (is_wild.any(1) & ~(trial.value < system.value)).nonzero()
        if not len(index):
            return step
        own = system.take(index)
        bounds = holding(is_wild[index], own.point, (self.low[index], self.high[index]))
        tame = _limited(own, self.scale[index], self.radius[index], _room(own.point, self.scale[index], *bounds))
        gains = own.gain(tame) > own.rounding
        step = step.copy()
        if gains.any():
            step[index[gains]] = tame[gains]
            trial.put(index[gains], self._at(tame[gains], index[gains]))
        return step

    def step(self) -> None:
        """Try one step in each search, and take those that gain."""
        system = self.system
        step = self._proposal()
        trial = self._at(step)
        if not (trial.value < system.value).all():
            step = self._tamed(step, trial)
        predicted = self.remaining if step is self.newton else system.gain(step)
        actual = system.value - trial.value
        norms = trial.column_norms
        newton = _newton(trial, norms, self.low, self.high)
        left = np.where(actual > -system.rounding, trial.gain(newton), np.inf)

        # E cannot show so small a gain, but its gradient can.
        is_fine = abs(predicted) < system.rounding
        accepted = np.where(is_fine, left < self.remaining, actual > 0)
        scaled = self.scale * step
        length = np.sqrt(_dot(scaled, scaled))
        grown = np.where(actual > 0.75 * predicted, np.maximum(self.radius, 2 * length), self.radius)
        radius = np.where(actual > 0.25 * abs(predicted), grown, np.fmin(self.radius, length) / 4)
        self.radius = np.where(is_fine, self.radius, radius)
        if (stalls := is_fine & (left > 0.99 * self.remaining)).any():
            self._rescale(stalls)
            accepted &= ~self.is_stuck

        scale = np.maximum(self.scale, norms)
        if not accepted.all():
            rejected = ~accepted
            trial.put(rejected, system.take(rejected))
            for new, old in ((newton, self.newton), (left, self.remaining), (scale, self.scale)):
                new[rejected] = old[rejected]
        self.system, self.newton, self.remaining, self.scale = trial, newton, left, scale

    def _rescale(self, stalls: ndarray) -> None:
        """Give searches that stall one new start, since a column that was once far larger may hold them back."""
        self.is_stuck = stalls & (self.has_rescaled | (self.remaining < self.system.rounding))
        self.has_rescaled |= stalls
        norms = self.system.column_norms
        self.scale = np.where(stalls[:, None] & (norms > 0), norms, self.scale)
        self.radius = np.where(stalls, np.sqrt(self.remaining), self.radius)


@np.errstate(all="ignore")
def search(
    linearise: Linearise,
    start: LinearSystem,
    sizes: ndarray,
    bounds: Bounds,
    max_steps: int,
    tolerance: float = FINE_TOLERANCE,
) -> SearchResult:
    """Minimise E from each point of `start`. The first step changes the parameters by about their `sizes` at most.

    It goes on until a step would gain less than `tolerance` nats. `sizes` and the `bounds` are [P] or [B, P].
    """
    searches = _Searches(linearise, start, sizes, bounds)
    result = SearchResult(start.take(searches.which), searches.remaining.copy(), np.zeros_like(searches.which))
    for steps in range(max_steps + 1):
        goes_on = (searches.remaining > tolerance) & ~searches.is_stuck & (steps < max_steps)
        if not goes_on.all():
            done = ~goes_on
            result.put(
                searches.which[done],
                SearchResult(searches.system.take(done), searches.remaining[done], np.array(steps)),
            )
            if not goes_on.any():
                break
            searches.keep(goes_on)
        searches.step()
    return result
