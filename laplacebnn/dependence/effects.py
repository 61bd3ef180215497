"""What varies by group, and its prior. A group has k effects: first the q pooled ones, and then the separate ones."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from scipy import special
from torch import Tensor

from laplacebnn.core.autograd import gradient_of
from laplacebnn.core.devices import CPU
from laplacebnn.curvature.structures.square_root import positive_root
from laplacebnn.dependence.blocks import EffectPrior
from laplacebnn.model.model import Model
from laplacebnn.priors.coordinates import Coordinates
from laplacebnn.priors.named import NamedPrior, entry_names


class Layout(NamedTuple):
    """The k effects. A pooled one is added to its weight, and a separate one takes its place.

    Attributes
    ----------
    names : list of str
    weights : list of int
        The weight that each belongs to. It is empty where the effects are offsets, which are added to the outputs.
    n_pooled : int
    pattern : ndarray [q, q]
        Which hyperparameter each entry of L is, or -1 for a zero. The pooled effects have the covariance L L'.
    """

    names: list[str]
    weights: list[int]
    n_pooled: int
    pattern: ndarray

    @classmethod
    def of(cls, model: Model, outputs: int, has_groups: bool) -> "Layout":
        spec = model.by_group
        if spec is None:
            count = outputs * has_groups
            # Classes are alike, and only their differences show, so they share one spread.
            own = np.arange(count) * (not model.likelihood.is_classification)
            names = entry_names("offset", torch.Size([outputs] * (outputs > 1)))[:count]
            return cls(names, [], count, np.where(np.eye(count), own, -1))
        indices = model.by_name(torch.arange(model.dim, device=CPU))
        if frozen := [name for name in spec.names if name not in indices]:
            raise ValueError(f"{frozen[0]!r} varies by group, so it cannot be left out by restrict.")
        names = [entry for name in spec.names for entry in entry_names(name, indices[name].shape)]
        weights = [index for name in spec.names for index in indices[name].flatten().tolist()]
        count = sum(indices[name].numel() for name in spec.pooled)
        is_free = np.tri(count, dtype=bool) if spec.correlated else np.eye(count, dtype=bool)
        return cls(names, weights, count, np.where(is_free, is_free.cumsum().reshape(count, count) - 1, -1))

    @property
    def separate(self) -> list[int]:
        """The weights that stand for the means of the separate parameters."""
        return self.weights[self.n_pooled :]

    @property
    def is_correlated(self) -> bool:
        return bool((np.tril(self.pattern + 1, -1) > 0).any())


class Effects:
    """The prior of each group's effects, over points [G, k].

    A pooled vector is L u with u ~ N(0, I), so that L may be singular. A separate parameter has the coordinates in
    which the Laplace approximation would take it if it were shared.

    Attributes
    ----------
    low, high : ndarray [k]
        The bounds on a point.
    """

    def __init__(self, model: Model, layout: Layout) -> None:
        self.layout = layout
        shapes = {name: value.shape for name, value in model.by_name(model.weights).items()}
        separate = model.by_group.separate if model.by_group else {}
        self._priors = [NamedPrior(name, prior, shapes[name], CPU) for name, prior in separate.items()]
        self._start = model.weights[layout.separate].cpu().double()
        self.low = np.full(len(layout.names), -np.inf)
        self.high = -self.low
        if self._priors:
            self._coordinates = Coordinates(self._priors, maps_bounds=False)
            self.low[layout.n_pooled :] = self._coordinates.low.numpy()
            self.high[layout.n_pooled :] = self._coordinates.high.numpy()

    def start(self, groups: int) -> ndarray:
        """Return the first effects [groups, k]."""
        return np.tile(np.append(np.zeros(self.layout.n_pooled), self._start.numpy()), (groups, 1))

    def points(self, effects: ndarray, root: ndarray) -> ndarray:
        """Return the points that come nearest to these effects [G, k] where L is `root`."""
        count = self.layout.n_pooled
        units = np.linalg.norm(root, axis=1).clip(min=1e-150)
        pooled = effects[:, :count] / units @ np.linalg.pinv(root / units[:, None], rcond=1e-4).T
        if not self._priors:
            return pooled
        return np.hstack([pooled, self._coordinates.unconstrain(torch.from_numpy(effects[:, count:]))[0].numpy()])

    def expand(self, points: ndarray, root: ndarray) -> EffectPrior:
        """Return the prior around these points. Its errors leave out the factors that the Laplace integral cancels."""
        count = self.layout.n_pooled
        u = np.asfortranarray(points[:, :count])
        pooled = EffectPrior((root @ u.T).T, root[None], (u * u).sum(1) / 2, u, np.eye(count)[None])
        if not self._priors:
            return pooled
        separate = self._expand_separate(torch.from_numpy(points[:, count:].copy()))
        return EffectPrior(
            np.hstack([pooled.effects, separate.effects]),
            _block_diagonal(pooled.tangent, separate.tangent),
            pooled.errors + separate.errors,
            np.hstack([u, separate.gradient]),
            _block_diagonal(pooled.precision, separate.precision),
        )

    def with_root(self, prior: EffectPrior, root: ndarray) -> EffectPrior:
        """Return the expansion around the same points, for another L."""
        count = self.layout.n_pooled
        effects = prior.effects.copy(order="F")
        effects[:, :count] = (root @ prior.gradient[:, :count].T).T
        tangent = prior.tangent.copy()
        tangent[:, :count, :count] = root
        return prior._replace(effects=effects, tangent=tangent)

    @torch.enable_grad()
    def _expand_separate(self, points: Tensor) -> EffectPrior:
        size = points.shape[1]
        values, log_det = self._coordinates.constrain(points.requires_grad_())
        pieces = values.split([prior.shape.numel() for prior in self._priors], 1)
        log_prob = torch.stack([prior.log_prob(piece) for prior, piece in zip(self._priors, pieces)]).sum(0)
        errors = -log_prob - log_det - size * math.log(math.tau) / 2
        gradient = gradient_of(errors.sum(), points, create_graph=True)
        tangent, hessian = (
            torch.stack([gradient_of(column.sum(), points, create_graph=True) for column in own.T], 1).detach()
            for own in (values, gradient)
        )
        root = positive_root(hessian.nan_to_num(0, 0, 0))
        # As for a shared parameter, the standard deviation is at most 1e4 times the distance between two bounds.
        floor = (1e4 * (self._coordinates.high - self._coordinates.low)) ** -2
        parts = (values, tangent, errors, gradient, root.mT @ root + floor.diag())
        return EffectPrior(*(part.detach().numpy() for part in parts))

    def log_mass(self, points: ndarray, inverse: ndarray) -> float:
        """Return the log of the mass within the bounds of Gaussians at `points`, with the covariances `inverse`."""
        if not (np.isfinite(self.low) | np.isfinite(self.high)).any():
            return 0.0
        std = np.sqrt(np.einsum("gaa->ga", inverse))
        return float(np.log(special.ndtr((self.high - points) / std) - special.ndtr((self.low - points) / std)).sum())

    @property
    def ranges(self) -> ndarray:
        """The least and the greatest value [2, k] of each effect."""
        ends = [torch.stack([prior.low, prior.high]).reshape(2, -1).numpy() for prior in self._priors]
        return np.hstack([np.full((2, self.layout.n_pooled), np.inf) * [[-1], [1]], *ends])


def _block_diagonal(pooled: ndarray, separate: ndarray) -> ndarray:
    count = pooled.shape[1]
    matrices = np.pad(separate, ((0, 0), (count, 0), (count, 0)))
    matrices[:, :count, :count] = pooled
    return matrices
