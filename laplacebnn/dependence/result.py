"""What a posterior keeps of a fit to dependent rows, once the hyperparameters h have been chosen."""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy import ndarray
from scipy import linalg
from torch import Tensor

from laplacebnn.core.errors import ConvergenceWarning, warn
from laplacebnn.core.saving.serialize import State
from laplacebnn.curvature.quadratic import LocalQuadratic
from laplacebnn.dependence import search
from laplacebnn.dependence.conditioned import NODE_STEP, Conditioned, slopes_of
from laplacebnn.dependence.intervals import Spreads
from laplacebnn.dependence.marginal import MarginalError, Node
from laplacebnn.dependence.objective import DependentObjective, Mode
from laplacebnn.dependence.residuals import Residuals
from laplacebnn.dependence.whitening import is_markov, known_variances
from laplacebnn.evidence.dof import satterthwaite
from laplacebnn.evidence.uncertainty import Uncertainty
from laplacebnn.likelihoods.noise import target_transform
from laplacebnn.model.model import Model
from laplacebnn.optimize.base import TOLERANCE
from laplacebnn.priors.product import as_product


class Dependence(NamedTuple):
    """The posterior of all that the rows share.

    Attributes
    ----------
    conditioned : Conditioned
    spreads : Spreads
    correlation_root : ndarray [c, d]
        A root of the covariance of the correlation's point.
    directions : ndarray [d', P]
        How the weights move over a standard deviation of h, in the directions that leave the likelihood as it is.
    """

    conditioned: Conditioned
    spreads: Spreads
    correlation_root: ndarray
    directions: ndarray

    def to_state(self) -> State:
        return self._asdict() | {"conditioned": self.conditioned.to_state(), "spreads": list(self.spreads)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        parts: State = {
            "conditioned": Conditioned.from_state(state["conditioned"]),
            "spreads": Spreads(*state["spreads"]),
        }
        return cls(**(state | parts))


class Result(NamedTuple):
    """`uncertainty` and `variance_slopes` are as a `FitInfo` holds them."""

    dependence: Dependence
    uncertainty: Uncertainty | None
    variance_slopes: Tensor | None


def conclude(objective: DependentObjective, quadratic: LocalQuadratic, guess: ndarray) -> Result:
    """Return the result of a fit that ended at `quadratic`. `guess` is the last search's root of h's covariance."""
    model = quadratic.model
    space = objective.space
    rows = objective.rows
    error = MarginalError(objective, quadratic)
    root = search.covariance_root(error, error.point, guess, space.are_locations)
    nodes = [error.node(error.point + NODE_STEP * step) for step in (0 * error.point, *root.T)]
    links = ("group",) * bool(rows.labels) + ("position",) * (rows.position is not None)
    conditioned = Conditioned(
        space.layout,
        [label for own in rows.data.all_gather([rows.labels]) for label in own],
        links,
        error.root,
        nodes,
        objective.effects.ranges,
        objective.axes,
        _is_linear(objective, model, error.mode, nodes[0].spread),
        space.correlation,
        _residuals(objective, model, error) if space.correlation else None,
        rows.total(float(error.mode.sums.errors.sum()))[0],
    )
    _check_separate(conditioned, objective, error.mode)
    directions = slopes_of([node.shift for node in nodes]) @ error.root.T
    # The root is triangular, so its first columns alone move the likelihood.
    count = space.n_likelihood
    dependence = Dependence(
        conditioned, _spreads(objective, error.mode, nodes), root[count : space.n_noise], directions[count:]
    )

    def as_tensor(values: ndarray) -> Tensor:
        return torch.tensor(values, device=model.device)

    uncertainty = None
    if count:
        slopes = np.linalg.solve(root[:count, :count].T, directions[:count])
        uncertainty = Uncertainty(space.coordinates.names, as_tensor(root[:count, :count]), as_tensor(slopes))
    if not (model.has_named_parameters and len(root)):
        return Result(dependence, uncertainty, None)
    named = error.root[as_product(model.weight_prior).indices.cpu().numpy()]
    covariances = [named @ node.covariance @ named.T + _of_separate_means(conditioned, node, model) for node in nodes]
    return Result(dependence, uncertainty, as_tensor(slopes_of(covariances)))


def _of_separate_means(conditioned: Conditioned, node: Node, model: Model) -> ndarray | float:
    """Return the covariance [P, P] that the separate parameters' means have, given the other weights."""
    layout = conditioned.layout
    if not layout.separate:
        return 0.0
    own = slice(layout.n_pooled, None)
    covariance = np.zeros((model.dim, model.dim))
    mean = node.effect_covariances[:, own, own].mean(0)
    covariance[np.ix_(layout.separate, layout.separate)] = mean / len(node.effects)
    return covariance


def _spreads(objective: DependentObjective, mode: Mode, nodes: list[Node]) -> Spreads:
    layout = objective.space.layout
    pooled = slice(layout.n_pooled)
    zz = mode.sums.zz
    # Z'V^-1 Z, which is the inverse of the covariance of a group's own estimate.
    precision, groups = objective.rows.total((zz - zz @ mode.covariances @ zz).sum(0)[pooled, pooled], len(zz))
    if not layout.is_correlated:
        precision = np.diag(precision.diagonal())
    units = precision.diagonal().clip(min=1e-300) ** -0.5
    total = groups * units[:, None] * np.linalg.pinv(units[:, None] * precision * units, 1e-14, hermitian=True) * units
    spread = nodes[0].spread
    sampling = total - spread
    sampling[np.diag_indices_from(sampling)] = sampling.diagonal().clip(min=0)
    dofs = satterthwaite(total.diagonal(), slopes_of([node.spread.diagonal() for node in nodes]))
    return Spreads(spread, sampling, dofs.clip(max=groups - 1))


def _is_linear(objective: DependentObjective, model: Model, mode: Mode, spread: ndarray) -> bool:
    """Return whether a step of one standard deviation in every pooled effect moves the outputs as their slopes say."""
    if not (objective.space.layout.weights and len(spread)):
        return True
    step = np.pad(np.sqrt(spread.diagonal()), (0, mode.points.shape[1] - len(spread)))
    output, _ = objective.outputs(model.weights, mode.prior.effects + step)
    change = mode.columns[..., : len(step)] @ step
    is_linear = (
        np.linalg.norm(output - mode.output - change) <= 1e-4 * np.linalg.norm(change) + 1e-12 * abs(output).sum()
    )
    return all(objective.rows.data.all_gather([bool(is_linear)]))


def _residuals(objective: DependentObjective, model: Model, error: MarginalError) -> Residuals:
    rows = objective.rows
    assert rows.position is not None
    order = np.lexsort([rows.position[:, 0], rows.groups])
    residuals = target_transform(model.likelihood).inv(rows.y.values).numpy() - error.mode.output
    values = np.concatenate([residuals[..., None], error.columns], 2)
    values, position, sizes = rows.joined(values[order], rows.position[order], np.diff(rows.starts))
    known = known_variances(rows)
    if rows.covariance is not None:
        known = linalg.block_diag(*rows.data.all_gather([rows.covariance[np.ix_(order, order)]]))
    elif known is not None:
        (known,) = rows.joined(known[order])
    return Residuals(
        values, position, np.append(0, sizes.cumsum()), known, is_markov(objective.space.correlation, rows)
    )


def _check_separate(conditioned: Conditioned, objective: DependentObjective, mode: Mode) -> None:
    """Warn of a separate parameter that some group's rows do not determine, or that did not settle there."""
    layout = conditioned.layout
    gradient, curvature = mode.prior.with_rows(mode.sums)
    inflation = np.einsum("gaa,gaa->ga", curvature, mode.eliminated.inverse)
    is_loose = (inflation > 1e12) | (np.einsum("gaa->ga", curvature) < 1e-50)
    on_bound = (mode.points == objective.effects.low) | (mode.points == objective.effects.high)
    is_loose, on_bound, gains = objective.rows.joined(
        is_loose, on_bound, -(gradient * mode.eliminated.steps).sum(1) / 2
    )
    for faults, message in (
        (is_loose, "is not determined by the rows of the group {!r}. Add rows, give it a prior, or pool it."),
        (on_bound, "ended on a bound in the group {!r}, where its error bar is only rough. Widen the bound."),
    ):
        if faults.any():
            group, effect = np.argwhere(faults)[0]
            warn(f"{layout.names[effect]!r} {message.format(conditioned.labels[group])}")
    if (gains > TOLERANCE).any():
        label = conditioned.labels[gains.argmax()]
        warn(f"The search for the group {label!r} did not converge. Try a start nearer to it.", ConvergenceWarning)
