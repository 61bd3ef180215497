"""The joint posterior of the weights and the effects, and that of any linear function of them.

It is held at the best h, and a small step along each direction of h's covariance. The change of a mean along those adds
to its variance (Kass and Steffey 1989), and that of a variance gives its degrees of freedom (Satterthwaite 1946).
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import ndarray

from laplacebnn.core.saving.serialize import State, keeps_rows
from laplacebnn.data.labels import label_key
from laplacebnn.dependence.blocks import times, transposed
from laplacebnn.dependence.effects import Layout
from laplacebnn.dependence.marginal import Node
from laplacebnn.dependence.residuals import Residuals
from laplacebnn.evidence.dof import satterthwaite
from laplacebnn.likelihoods.correlations import Correlation

#: The step from the first node to each other one, in standard deviations of h.
NODE_STEP = 0.002


class Moments(NamedTuple):
    """Those of m rows of C linear functions.

    Attributes
    ----------
    shift : ndarray [m, C]
        What their mean has beyond their value at the mode.
    covariances : ndarray [m, C, C]
        At the best h.
    noise : ndarray [m, C]
        The variance of the noise that is left.
    slopes : ndarray [d, m, C]
        The change of the mean over one standard deviation of h, in each direction.
    variance_slopes, noise_slopes : ndarray [d, m, C]
        The same of the variance, and of the noise.
    """

    shift: ndarray
    covariances: ndarray
    noise: ndarray
    slopes: ndarray
    variance_slopes: ndarray
    noise_slopes: ndarray

    def dof(self, with_noise: bool) -> ndarray:
        """Return each row's degrees of freedom [m]: the least of its C."""
        variances = np.einsum("mcc->mc", self.covariances) + (self.slopes**2).sum(0) + with_noise * self.noise
        return satterthwaite(variances, self.variance_slopes + with_noise * self.noise_slopes).min(1)


def slopes_of(values: Sequence[ndarray]) -> ndarray:
    """Return the change [d, ...] over a standard deviation of h, given a value at each node."""
    return (np.array(values)[1:] - values[0]) / NODE_STEP


@dataclass(frozen=True, eq=False)
class Conditioned:
    """What predictions need of a fit to dependent rows.

    Attributes
    ----------
    layout : Layout
    labels : list
    links : tuple of str
        Which of "group" and "position" the fit was given.
    root : ndarray [P, size]
        The map from whitened weights to steps in the weights.
    nodes : list of Node
    ranges : ndarray [2, k]
    axes : int or None
        As `GroupedOutputs` takes it.
    is_linear : bool
        Whether the outputs are linear in the pooled effects.
    correlation : Correlation or None
    residuals : Residuals or None
        They are training rows, so a file has them only if it was asked to.
    error : float or None
        The sum of the training rows' errors at the mode, by which they are recognised.
    """

    layout: Layout
    labels: list[Any]
    links: tuple[str, ...]
    root: ndarray
    nodes: list[Node]
    ranges: ndarray
    axes: int | None
    is_linear: bool
    correlation: Correlation | None
    residuals: Residuals | None
    error: float | None = None

    @cached_property
    def _places(self) -> dict[str, int]:
        """Each group by its label, and also by that label in any letter case if no other shares it."""
        keys = [str(label) for label in self.labels]
        counts = Counter(key.casefold() for key in keys)
        folded = {key.casefold(): place for place, key in enumerate(keys) if counts[key.casefold()] == 1}
        return folded | {key: place for place, key in enumerate(keys)}

    def find(self, labels: Sequence[Any]) -> ndarray:
        """Return the group of each label, or -1 for a new one."""
        keys = map(label_key, labels)
        return np.array([self._places.get(key, self._places.get(key.casefold(), -1)) for key in keys], dtype=np.int64)

    def whitened(self, columns: ndarray) -> ndarray:
        """Turn derivatives [m, C, k + P] by the effects and the weights into those [m, C, k + size] that it takes."""
        k = len(self.layout.names)
        by_weights = columns[..., k:].reshape(-1, len(self.root)) @ self.root
        return np.concatenate([columns[..., :k], by_weights.reshape(*columns.shape[:2], -1)], 2)

    def moments(self, columns: ndarray, groups: ndarray, position: ndarray | None = None) -> Moments:
        """Return the moments of functions with these `whitened` derivatives, in these groups [m].

        With a `position` [m, D] the noise that the training residuals explain counts as part of the function.
        """
        shifts, covariances, noises = zip(*(self._at(node, columns, groups, position) for node in self.nodes))
        variances = [np.einsum("mcc->mc", own) for own in covariances]
        return Moments(shifts[0], covariances[0], noises[0], *map(slopes_of, (shifts, variances, noises)))

    def given_residuals(
        self, node: Node, columns: ndarray, groups: ndarray, position: ndarray | None
    ) -> tuple[ndarray, ndarray, ndarray]:
        """Return the shift [m, C] that the training residuals give, and the derivatives and noise that they leave."""
        shift = np.zeros(columns.shape[:2])
        noise = np.ones_like(shift) / node.betas
        if position is None or self.correlation is None:
            return shift, columns, noise
        assert self.residuals is not None
        explained, shares = self.residuals.explain(self.correlation, node.correlation, node.betas[0], groups, position)
        return shift + explained[..., 0], columns - explained[..., 1:], noise * shares[:, None]

    def _at(
        self, node: Node, columns: ndarray, groups: ndarray, position: ndarray | None
    ) -> tuple[ndarray, ndarray, ndarray]:
        shift, columns, noise = self.given_residuals(node, columns, groups, position)
        k = len(self.layout.names)
        z, x = columns[..., :k], columns[..., k:]
        shift += x @ (node.shift - self.nodes[0].shift)
        is_known = (groups >= 0)[:, None, None]
        shift += times(z * is_known, node.effects[groups] - self.nodes[0].effects[groups])
        x = x - (z * is_known) @ node.follow[groups]
        spread = np.pad(node.spread, (0, k - len(node.spread)))
        of_effects = z @ np.where(is_known, node.effect_covariances[groups], spread) @ transposed(z)
        of_weights = (x.reshape(-1, x.shape[2]) @ node.covariance).reshape(x.shape) @ transposed(x)
        return shift, of_weights + of_effects, noise

    def variance_of_sum(self, node: Node, z: ndarray, x: ndarray, groups: ndarray, with_new: bool) -> ndarray:
        """Return the variances [Q] of sums with derivatives z [G, Q, k] by the effects and x [Q, size] by the weights.

        `with_new` says whether the effects of a new one among the `groups` [G] count.
        """
        is_known = (groups >= 0)[:, None, None]
        x = x - np.einsum("gqk,gks->qs", z * is_known, node.follow[groups])
        spread = with_new * np.pad(node.spread, (0, z.shape[2] - len(node.spread)))
        of_effects = z @ np.where(is_known, node.effect_covariances[groups], spread) * z
        return (x @ node.covariance * x).sum(1) + of_effects.sum((0, 2))

    def to_state(self) -> State:
        residuals = self.residuals if keeps_rows() else None
        parts = {
            "layout": list(self.layout),
            "nodes": list(map(list, self.nodes)),
            "residuals": residuals and list(residuals),
        }
        return {own.name: getattr(self, own.name) for own in dataclasses.fields(self)} | parts

    @classmethod
    def from_state(cls, state: State) -> Self:
        parts: State = {"layout": Layout(*state["layout"]), "nodes": [Node(*node) for node in state["nodes"]]}
        parts["residuals"] = state["residuals"] and Residuals(*state["residuals"])
        return cls(**(state | parts))
