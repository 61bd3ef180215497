"""The hyperparameters h of dependent rows as one point: the likelihood's, the correlation's, and the spreads' L."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray

from laplacebnn.core.devices import CPU
from laplacebnn.dependence.effects import Layout
from laplacebnn.evidence.updates import chosen
from laplacebnn.likelihoods.base import Likelihood
from laplacebnn.likelihoods.correlations import Correlation
from laplacebnn.likelihoods.general.coordinates import LikelihoodCoordinates
from laplacebnn.model.model import Model


class Components(NamedTuple):
    """What a point h stands for: a likelihood, a point [c] of the correlation, and L [q, q]."""

    likelihood: Likelihood
    correlation: ndarray
    root: ndarray


class ComponentSpace:
    """The map from points h [d] to `Components`. A model holds the likelihood, and the rest of h as its `dependence`.

    L is `basis` times a triangle whose entries are sinh(h). They may be 0 or negative, so a spread of 0 is an ordinary
    minimum, and far from it h is a logarithm.

    Attributes
    ----------
    coordinates : LikelihoodCoordinates
        Those of the likelihood's parameters that are not held. They come first.
    n_noise : int
        How many coordinates the likelihood and the correlation have together.
    basis : ndarray [q, q]
    highest : ndarray [d]
        The greatest value of each coordinate. Without one, beta would rise until rounding decides the fit.
    """

    def __init__(
        self, model: Model, fixed: tuple[str, ...], correlation: Correlation | None, layout: Layout, ceiling: float
    ) -> None:
        names = [name for name in chosen(model, fixed) if name in model.likelihood.hyperparameters()]
        self.coordinates = LikelihoodCoordinates(model.likelihood, names, CPU)
        self.correlation = correlation
        self.layout = layout
        self.n_likelihood = len(self.coordinates.start)
        self.n_noise = self.n_likelihood + (len(correlation.names) if correlation else 0)
        self.size = self.n_noise + int(layout.pattern.max(initial=-1)) + 1
        self.basis = np.eye(layout.n_pooled)
        rest = self.size - self.n_likelihood
        self.are_locations = np.append(self.coordinates.are_locations.numpy(), np.zeros(rest, dtype=bool))
        self.highest = np.where(self.are_locations, np.inf, 200.0)
        self.highest[: self.n_likelihood][[name == "beta" for name in self.coordinates.owners]] = math.log(ceiling)

    def point_of(self, model: Model) -> ndarray:
        assert model.dependence is not None
        coordinates = LikelihoodCoordinates(model.likelihood, self.coordinates.names, CPU)
        return np.append(coordinates.start.numpy(), model.dependence.cpu().numpy())

    def with_point(self, model: Model, point: ndarray) -> Model:
        dependence = torch.tensor(point[self.n_likelihood :], device=model.device)
        return model.changed(likelihood=self.at(point).likelihood, dependence=dependence)

    def at(self, point: ndarray) -> Components:
        own = np.clip(point, -200, self.highest)[: self.n_likelihood]
        own = np.where(self.are_locations[: self.n_likelihood], point[: self.n_likelihood], own)
        likelihood = self.coordinates.at(torch.from_numpy(own))
        return Components(likelihood, point[self.n_likelihood : self.n_noise], self.root(point))

    def root(self, point: ndarray) -> ndarray:
        return self.basis @ np.append(np.sinh(point[self.n_noise :]), 0)[self.layout.pattern]

    def scale_to(self, information: ndarray) -> None:
        """Measure L by the `information` [q, q] that an average row has about the pooled effects."""
        diagonal = information.diagonal()
        if len(set(self.layout.pattern.diagonal())) < len(diagonal):
            diagonal = np.full_like(diagonal, diagonal.mean())
        units = np.where(diagonal > 0, diagonal, 1) ** -0.5
        self.basis = np.diag(units) / 10
        if self.layout.is_correlated:  # so that an intercept and a slope on years are as easy as on centred ones
            correlation = units[:, None] * information * units + 1e-12 * np.eye(len(units))
            correlation[np.diag_indices_from(correlation)] = 1 + 1e-12
            self.basis = self.basis @ np.linalg.inv(np.linalg.cholesky(correlation)).T

    def spreads(self, size: float) -> ndarray:
        """Return the end of a point at which each effect moves an average row by `size` times its noise."""
        values = np.zeros(self.size - self.n_noise)
        values[self.layout.pattern.diagonal()] = math.asinh(10 * size)
        return values
