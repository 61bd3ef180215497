"""The estimates and intervals of the spreads between groups, and of the noise's correlation."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy import special

from laplacebnn.dependence.effects import Layout
from laplacebnn.likelihoods.correlations import Correlation

DRAWS = 20_000
#: The probability within one standard deviation of a Gaussian's mean.
CENTRAL = math.erf(0.5**0.5)


class Spreads(NamedTuple):
    """What the groups show of the pooled effects' covariance S.

    The groups' own estimates have the covariance S + `sampling`, and the estimate of that sum is about Wishart. Taking
    `sampling` off its interval gives one for S that is skewed, and that still has a width at 0 (Williams 1962).

    Attributes
    ----------
    covariance, sampling : ndarray [q, q]
    dofs : ndarray [q]
    """

    covariance: ndarray
    sampling: ndarray
    dofs: ndarray

    def summarise(self, layout: Layout, level: float) -> tuple[list[str], ndarray]:
        """Return the name of each entry, and its estimate, standard deviation and interval [4, entries]."""
        names = layout.names[: layout.n_pooled]
        ends, central = self._sd_interval(level), self._sd_interval(CENTRAL)
        columns = np.stack([np.sqrt(self.covariance.diagonal()), (central[1] - central[0]) / 2, *ends])
        pairs = list(combinations(range(len(names)), 2)) if layout.is_correlated else []
        draws = self._draws() if pairs else np.zeros(0)
        for a, b in pairs:
            possible = draws[(draws[:, a, a] > 0) & (draws[:, b, b] > 0)]
            values = _correlation(possible, a, b) if len(possible) > 100 else np.linspace(-1, 1, 100)
            columns = np.column_stack([columns, _from_draws(_correlation(self.covariance, a, b), values, level)])
        return [f"sd({name})" for name in names] + [f"corr({names[a]}, {names[b]})" for a, b in pairs], columns

    def _sd_interval(self, level: float) -> ndarray:
        factors = self.dofs / special.chdtri(self.dofs, np.array([[1 - level], [1 + level]]) / 2)
        variances, sampling = self.covariance.diagonal(), self.sampling.diagonal()
        ends = ((variances + sampling) * factors - sampling).clip(min=0)
        return np.sqrt([np.minimum(ends[0], variances), ends[1]])

    def _draws(self) -> ndarray:
        """Draw S [DRAWS, q, q], by Bartlett's factor of a Wishart matrix. It need not be positive."""
        size = len(self.dofs)
        dof = max(float(self.dofs.min()), size)
        random = np.random.default_rng(0)
        factors = np.tril(random.normal(size=(DRAWS, size, size)), -1)
        factors += np.sqrt(random.chisquare(dof - np.arange(size), (DRAWS, size)))[:, None] * np.eye(size)
        values, vectors = np.linalg.eigh(self.covariance + self.sampling)
        roots = vectors * np.sqrt(dof * values.clip(min=0)) @ np.linalg.inv(factors).swapaxes(1, 2)
        return roots @ roots.swapaxes(1, 2) - self.sampling


def _correlation(covariances: ndarray, a: int, b: int) -> ndarray:
    scale = np.sqrt(covariances[..., a, a] * covariances[..., b, b]).clip(min=1e-300)
    return (covariances[..., a, b] / scale).clip(-1, 1)


def _from_draws(estimate: ndarray, draws: ndarray, level: float) -> ndarray:
    """Return the four columns. The standard deviation is half the central 68%, since a length may have no moments."""
    low, high, below, above = np.quantile(draws, (1 + np.array([-level, level, -CENTRAL, CENTRAL])) / 2, axis=0)
    return np.array([estimate, (above - below) / 2, np.minimum(low, estimate), np.maximum(high, estimate)])


def summarise_correlation(correlation: Correlation, point: ndarray, root: ndarray, level: float) -> ndarray:
    """Return the four columns [4, c] of a correlation's parameters, whose point has the covariance `root` `root`'."""
    random = np.random.default_rng(0)
    noise = random.normal(size=(DRAWS // 2, root.shape[1]))
    draws = correlation.values(point + np.concatenate([noise, -noise]) @ root.T)
    return _from_draws(correlation.values(point), draws, level)
