"""How Gaussian noise is correlated between rows, as a function of their positions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy import ndarray
from scipy import special

from laplacebnn.core.errors import check_count
from laplacebnn.core.saving.serialize import loadable_option

#: Maps the distances between different rows to their correlations.
Kernel: TypeAlias = Callable[[ndarray], ndarray]
#: The least share of white noise, which keeps a smooth kernel's matrix positive definite.
JITTER = 1e-9
#: An autocorrelation is taken as 0 beyond this lag.
LONGEST_LAG = 2**22


class Correlation(ABC):
    """An option for `Gaussian(correlation=)`. Its parameters are a point [c] with no bounds."""

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """The names of the c parameters, as `hyperparameters` lists them."""

    @abstractmethod
    def values(self, points: ndarray) -> ndarray:
        """Return the parameters [..., c] that `names` lists, at points [..., c]."""

    @abstractmethod
    def starts(self, spacing: float, extent: float) -> list[ndarray]:
        """Return some points to try first, for rows that are this far from their neighbours and span this `extent`."""

    @abstractmethod
    def kernel(self, point: ndarray, reach: float) -> Kernel:
        """Return the kernel at a point, for distances up to `reach`."""


@loadable_option
@dataclass(frozen=True)
class AR(Correlation):
    """Stationary autoregressive noise: e[t] = ar[1] e[t - 1] + ... + ar[p] e[t - p] + fresh noise.

    Positions are whole numbers, and may have gaps. The evidence chooses the coefficients, in time linear in the span.

    Parameters
    ----------
    order : int
        The number of coefficients, p. With 0 the noise is independent, which `rank_models` can compare with the others.

    Examples
    --------
    >>> t = np.arange(300)
    >>> y = np.convolve(np.random.default_rng(0).normal(size=400), 0.7 ** np.arange(101), "valid")
    >>> level = lb.curve(lambda t, mean: mean + 0 * t, {"mean": 0.0}, lb.Gaussian(correlation=lb.AR(1)))
    >>> round(lb.fit(level, (t, lb.Targets(y, position=t))).hyperparameters()["ar[1]"]["estimate"], 1)
    0.7
    """

    order: int = 1

    def __post_init__(self) -> None:
        check_count("order", self.order, minimum=0)
        object.__setattr__(self, "order", int(self.order))

    @property
    def names(self) -> list[str]:
        return [f"ar[{lag}]" for lag in range(1, self.order + 1)]

    def recursion(self, points: ndarray) -> tuple[ndarray, ndarray]:
        """Return the best linear prediction from each number of earlier values, from 0 to p (Durbin and Levinson).

        A point is the inverse tanh of the partial autocorrelations. The results are the coefficients [..., p + 1, p],
        and the share [..., p + 1] of the variance that each prediction leaves.
        """
        points = points.clip(-9, 9)
        partial = np.tanh(points)
        table = np.zeros((*points.shape[:-1], self.order + 1, self.order))
        for lag in range(self.order):
            earlier = table[..., lag, :lag]
            table[..., lag + 1, :lag] = earlier - partial[..., lag, None] * earlier[..., ::-1]
            table[..., lag + 1, lag] = partial[..., lag]
        return table, np.insert(np.cosh(points) ** -2, 0, 1, axis=-1).cumprod(-1)

    def values(self, points: ndarray) -> ndarray:
        return self.recursion(points)[0][..., -1, :]

    def starts(self, spacing: float, extent: float) -> list[ndarray]:
        return [first * (np.arange(self.order) == 0) for first in (0.3, 1.2)]

    def kernel(self, point: ndarray, reach: float) -> Kernel:
        from scipy import signal  # it is slow to load

        table, _ = self.recursion(point)
        first = np.ones(self.order + 1)
        for lag in range(1, self.order + 1):
            first[lag] = table[lag, :lag] @ first[:lag][::-1]
        # Beyond lag p the autocorrelations obey the process's own recursion.
        polynomial = np.append(1, -table[-1])
        impulse = np.zeros(int(min(reach, LONGEST_LAG)) + self.order + 1)
        impulse[: self.order + 1] = np.convolve(polynomial, first)[: self.order + 1]
        by_lag = np.append(signal.lfilter([1], polynomial, impulse), 0)
        return lambda distances: by_lag[np.minimum(distances, len(by_lag) - 1).astype(np.int64)]


@loadable_option
@dataclass(frozen=True)
class Matern(Correlation):
    """Noise whose correlation falls with the distance d between rows, beside a share "white" that is independent.

    With s = sqrt(2 nu) d / length, the correlation is (1 - white) 2^(1 - nu) s^nu K_nu(s) / Gamma(nu). The evidence
    chooses the length and the share. The time is cubic in a group's rows, but linear for nu = 0.5 in one dimension.

    Parameters
    ----------
    nu : float
        The smoothness. 0.5 gives exp(-d / length), 1.5 and 2.5 are smoother, and `math.inf` is the Gaussian kernel.

    Examples
    --------
    >>> t = np.random.default_rng(0).uniform(0, 40, 80)
    >>> y = np.sin(t) + np.random.default_rng(1).normal(0, 0.1, 80)
    >>> level = lb.curve(lambda t, mean: mean + 0 * t, {"mean": 0.0}, lb.Gaussian(correlation=lb.Matern(2.5)))
    >>> post = lb.fit(level, (t, lb.Targets(y, position=t)))
    >>> round(float(post.predictive([11.0], position=[11.0]).mean))
    -1
    """

    nu: float = 0.5

    def __post_init__(self) -> None:
        if not (0 < self.nu <= 50 or self.nu == math.inf):
            raise ValueError(f"nu must be above 0 and at most 50, or math.inf, but it is {self.nu!r}.")
        object.__setattr__(self, "nu", float(self.nu))

    @property
    def names(self) -> list[str]:
        return ["length", "white"]

    def values(self, points: ndarray) -> ndarray:
        # A squared sine makes a share of 0 an ordinary minimum, where a logit would run away.
        return np.stack([np.exp(points[..., 0].clip(-200, 200)), np.sin(points[..., 1]) ** 2], -1)

    def starts(self, spacing: float, extent: float) -> list[ndarray]:
        lengths = np.geomspace(spacing, max(extent / 3, spacing), 5)
        return [np.array([math.log(length), angle]) for length in lengths for angle in (0.2, 0.7)]

    def kernel(self, point: ndarray, reach: float) -> Kernel:
        length, white = self.values(point)
        return lambda distances: (1 - white) * (1 - JITTER) * self._of_scaled(distances / length)

    def _of_scaled(self, distances: ndarray) -> ndarray:
        # The floor is far below rounding. It keeps a factorisation from denormal numbers, which are very slow.
        if self.nu == math.inf:
            return np.exp(np.maximum(-(distances**2) / 2, -60))
        s = np.minimum(math.sqrt(2 * self.nu) * distances, 60 + self.nu)
        if self.nu in (0.5, 1.5, 2.5):
            return np.exp(-s) * (1 if self.nu == 0.5 else 1 + s if self.nu == 1.5 else 1 + s + s * s / 3)
        with np.errstate(all="ignore"):
            values = 2 ** (1 - self.nu) / special.gamma(self.nu) * s**self.nu * special.kv(self.nu, s)
        return np.nan_to_num(values, nan=1, posinf=1)
